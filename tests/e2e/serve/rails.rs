//! Faults of a rail that show only across cycles: flaps, errors, and an address that is lost or
//! moves.

use super::daemon::{Daemon, Host, eventually};
use super::history::{node, reboot, start};

const PORT: &str = "/sys/class/infiniband/mlx5_1/ports/1";

fn set(host: &Host, file: &str, value: &str) {
    host.file(&format!("{PORT}/{file}"), &format!("{value}\n"));
}

fn until(daemon: &Daemon, query: &str, start: &str) {
    let answer = || daemon.local(&format!("/v1/check{query}")).body;
    eventually(start, || answer().starts_with(start).then_some(()));
}

#[test]
fn flaps_warn_and_then_drain_across_a_reboot_until_they_are_forgotten() {
    let host = node();
    set(&host, "counters/link_downed", "200");
    let daemon = start(host);
    until(&daemon, "", "ok");
    set(&daemon.host, "counters/link_downed", "203");
    until(
        &daemon,
        "",
        "warn link_flapping: mlx5_1 port 1 flaps: its link went down 3 times within 1h",
    );
    set(&daemon.host, "counters/link_downed", "205");
    until(&daemon, "", "fail link_flapping");

    let daemon = reboot(daemon, |host| set(host, "counters/link_downed", "0"));
    until(&daemon, "", "fail link_flapping");
    daemon.host.run(&["forget", "mlx5_1", "--directory=state", "--directory=run"]);
    until(&daemon, "", "ok");
    until(&daemon, "?drained_for=link_flapping:", "unknown link_flapping");
}

#[test]
fn flaps_count_again_when_the_window_is_widened() {
    let host = node();
    host.write("config.toml", "interval = '50ms'\nlinks.window = '3s'");
    set(&host, "counters/link_downed", "0");
    let daemon = start(host);
    until(&daemon, "", "ok");
    set(&daemon.host, "counters/link_downed", "5");
    until(&daemon, "", "fail link_flapping");
    until(&daemon, "", "ok");
    daemon.reload("interval = '50ms'");
    until(&daemon, "", "fail link_flapping");
}

#[test]
fn errors_only_warn_and_pass_with_the_window() {
    let host = node();
    host.write(
        "config.toml",
        "interval = '50ms'\nlinks = { window = '3s', warn_errors.symbol_error = 7 }",
    );
    set(&host, "counters/symbol_error", "1000");
    let daemon = start(host);
    until(&daemon, "", "ok");
    set(&daemon.host, "counters/symbol_error", "1007");
    until(&daemon, "", "warn link_errors");
    until(&daemon, "", "ok");
}

#[test]
fn an_address_that_goes_drains_and_one_that_moves_warns() {
    const EMPTY: &str = "0000:0000:0000:0000:0000:0000:0000:0000";
    const ADDRESS: &str = "0000:0000:0000:0000:0000:ffff:0a00:0004";
    let host = node();
    host.write("config.toml", "interval = '50ms'\nrails = ['mlx5_1']");
    set(&host, "link_layer", "Ethernet");
    for (index, gid) in
        ["fe80:0000:0000:0000:0000:0000:0000:0001", ADDRESS, EMPTY].iter().enumerate()
    {
        set(&host, &format!("gids/{index}"), gid);
        set(&host, &format!("gid_attrs/types/{index}"), "RoCE v2");
        set(&host, &format!("gid_attrs/ndevs/{index}"), "eth1");
    }
    let daemon = start(host);
    until(&daemon, "", "ok");
    for (index, gid, expected) in [
        (
            1,
            EMPTY,
            "fail roce_gid_missing: The RoCE port 1 of mlx5_1 has lost its address 10.0.0.4",
        ),
        (2, ADDRESS, "warn gid_index_moved"),
        (1, ADDRESS, "ok"),
    ] {
        set(&daemon.host, &format!("gids/{index}"), gid);
        until(&daemon, "", expected);
    }
}

fn roce_node() -> Host {
    let host = Host::with_rails(2);
    host.write("config.toml", "interval = '50ms'\nroles = ['compute']\njob_launchers = ['ssh']");
    ["state", "run"].into_iter().for_each(|it| std::fs::create_dir(host.path(it)).unwrap());
    host
}

#[test]
fn drops_of_a_cards_carrier_only_warn_and_its_ports_own_counter_drains() {
    let host = roce_node();
    set(&host, "counters/link_downed", "0");
    let daemon = start(host);
    daemon.host.file("/sys/class/net/eth1/carrier_down_count", "11\n");
    until(&daemon, "?fresh=1", "ok");
    daemon.host.file("/sys/class/net/eth1/carrier_down_count", "31\n");
    until(&daemon, "", "warn link_errors");
    set(&daemon.host, "counters/link_downed", "5");
    until(&daemon, "", "fail link_flapping");
}

#[test]
fn a_rail_that_comes_back_without_roce_drains_until_it_is_forgotten() {
    let daemon = start(roce_node());
    until(&daemon, "", "ok");
    let daemon = reboot(daemon, |host| host.turn_roce_off(1));
    until(&daemon, "?fresh=1", "fail roce_gid_missing: mlx5_1 port 1 has a link but no GID table");
    daemon.host.run(&["forget", "mlx5_1", "--directory=state", "--directory=run"]);
    until(&daemon, "", "warn roce_gid_missing");
}

#[test]
fn pcie_errors_warn_while_they_rise_on_the_card_or_a_bridge_above_it() {
    let host = Host::with_rails(2);
    host.write("config.toml", "interval = '50ms'\nlinks.window = '3s'");
    let count = |host: &Host, function: &str, correctable: u32, fatal: u32| {
        for (file, line) in [
            ("correctable", format!("COR {correctable}")),
            ("nonfatal", "NONFATAL 0".into()),
            ("fatal", format!("FATAL {fatal}")),
        ] {
            let file = format!("/sys/devices/pci0001:01/0001:01:01.0/{function}/aer_dev_{file}");
            host.file(&file, &format!("BadTLP 7\nTOTAL_ERR_{line}\n"));
        }
    };
    let (bridge, card) = (".", "0000:02:00.0");
    count(&host, bridge, 5000, 0);
    count(&host, card, 0, 0);
    let once = host.report(&[]);
    assert_eq!([&once["status"], &once["findings"][0]["code"]], ["ok", "pcie_errors"]);

    let daemon = host.serve();
    until(&daemon, "", "ok");
    count(&daemon.host, bridge, 5120, 0);
    until(&daemon, "", "warn pcie_errors: The PCIe function 0001:01:01.0, on the way from mlx5_1");
    until(&daemon, "", "ok");
    count(&daemon.host, card, 0, 1);
    until(&daemon, "", "warn pcie_errors: The PCIe function 0000:02:00.0");
}
