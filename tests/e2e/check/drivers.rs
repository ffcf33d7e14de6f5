//! Behaviour of real drivers and libraries that soft-RoCE cannot reproduce.

use std::fs;

use super::*;

const NCCL: &str = "/etc/nccl.conf";
const RCCL: &str = "/etc/rccl.conf";
const NO_ROCE: &str = "fail, fail roce_gid_missing node";
const MAYBE_NO_ROCE: &str = "warn, warn roce_gid_missing node";

pub fn of_card(number: u32, file: &str) -> String {
    format!("/sys/class/infiniband/mlx5_{number}/{file}")
}

fn rails(report: &Value) -> String {
    let names = report["rails"].as_array().unwrap().iter().map(|it| it["device"].as_str().unwrap());
    Vec::from_iter(names).join(" ")
}

pub fn configure(host: &Host, text: &str) {
    host.write("config.toml", &format!("roles = ['compute']\njob_launchers = ['ssh']\n{text}"));
}

fn with_nvidia(rails: u32) -> Host {
    let host = Host::with_rails(rails);
    host.file("/sys/module/nvidia/version", "580\n");
    host
}

fn with_amd(rails: u32) -> Host {
    let host = Host::with_rails(rails);
    host.file("/sys/bus/pci/drivers/amdgpu/0000:f1:00.0/vendor", "0x1002\n");
    host
}

/// The severity and code of `preflight`'s findings, without notes and the test runner's own limits.
pub fn preflight(host: &Host, variables: &[(&str, &str)]) -> String {
    let mut command = host.looking(&["preflight", "--json"]);
    let output = command.envs(variables.iter().copied()).output().unwrap();
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    let findings = result["findings"].as_array().unwrap().iter();
    let lines = findings.map(|it| format!("{} {}", it["severity"], it["code"]).replace('"', ""));
    let counts = |line: &String| !["info", "memlock", "nofile"].iter().any(|it| line.contains(it));
    Vec::from_iter(lines.filter(counts)).join(", ")
}

/// Gives a card another driver. `rate` is the port's Gb/s, and `speed` the interface's Mb/s.
fn rebrand(host: &Host, number: u32, driver: &str, id: &str, rate: u32, speed: Option<i32>) {
    let pci = of_card(number, "device");
    host.file(&format!("{pci}/vendor"), "0x14e4\n");
    host.file(&format!("{pci}/device"), &format!("{id}\n"));
    fs::remove_file(host.path(&format!("root{pci}/driver"))).unwrap();
    host.link(&format!("{pci}/driver"), &format!("../../../../bus/pci/drivers/{driver}"));
    host.file(&of_card(number, "hca_type"), "Broadcom NetXtreme-C/E RoCE Driver HCA\n");
    host.file(&of_card(number, "ports/1/rate"), &format!("{rate} Gb/sec (4X EDR)\n"));
    if let Some(speed) = speed {
        host.file(&format!("/sys/class/net/eth{number}/speed"), &format!("{speed}\n"));
    }
}

#[test]
fn a_rate_that_the_kernel_rounds_is_taken_from_the_interface() {
    for (rate, speed, expected) in [
        (100, Some(400_000), "ok"),
        (100, Some(200_000), "fail, fail port_rate_low node"),
        (100, Some(-1), "unknown, info source_unreadable node"),
        (100, None, "unknown, info source_unreadable node"),
        (400, None, "ok"),
        (25, None, "fail, fail port_rate_low node"),
    ] {
        let host = Host::with_rails(1);
        rebrand(&host, 0, "bnxt_en", "0x1760", rate, speed);
        configure(&host, "[[class]]\nname = 'gpu'\nhosts = 'n004'\nrate_gbps = 400");
        assert_eq!(verdict(&host.report(&[])), expected, "{rate} {speed:?}");
    }
}

#[test]
fn cards_of_one_model_are_told_apart_by_their_pci_ids() {
    for (id, expected_rails, expected) in [
        ("0x16d7", "mlx5_0 mlx5_1", "ok"),
        ("0x1760", "mlx5_0 mlx5_1 mlx5_2", "warn, warn rail_slow node"),
    ] {
        let host = Host::with_rails(3);
        (0..2).for_each(|number| rebrand(&host, number, "bnxt_en", "0x1760", 400, None));
        rebrand(&host, 2, "bnxt_en", id, 25, None);
        let report = host.report(&[]);
        assert_eq!((&*rails(&report), &*verdict(&report)), (expected_rails, expected));
    }
}

#[test]
fn a_port_whose_driver_would_log_is_not_asked_while_it_has_no_carrier() {
    for (driver, carrier, is_bonded, is_asked) in [
        ("ice", "0\n", false, false),
        ("ice", "1\n", false, true),
        ("bnxt_en", "0\n", true, true),
        ("ionic", "0\n", false, true),
    ] {
        // The port's sysfs files say "active", so "down" shows that `check` did not read them.
        let host = Host::with_rails(1);
        rebrand(&host, 0, driver, "0x159b", 25, None);
        host.file("/sys/class/net/eth0/carrier", carrier);
        if is_bonded {
            host.file("/sys/class/net/eth0/master/mtu", "9000\n");
        }
        let state = &host.report(&[])["devices"][0]["ports"][0]["state"];
        assert_eq!(state, if is_asked { "active" } else { "down" }, "{driver} {carrier}");
    }
}

#[test]
fn a_port_without_roce_fails_only_where_it_is_surely_a_rail() {
    const ALL: &str = "NCCL_IB_HCA==mlx5_0,mlx5_1,mlx5_2";
    const CLASS: &str = "[[class]]\nname = 'gpu'\nhosts = 'n004'\nactive_ports = 3";
    for (model, nccl, config, expected) in [
        ("MT4129", ALL, "", NO_ROCE),
        ("MT4127", ALL, "", NO_ROCE),
        ("MT4129", "", "rails = ['mlx5_*']", NO_ROCE),
        ("MT4129", "", "", MAYBE_NO_ROCE),
        ("MT4129", "NCCL_IB_HCA=mlx5", "", MAYBE_NO_ROCE),
        ("MT4129", "", CLASS, "fail, fail too_few_active_ports node, warn roce_gid_missing node"),
        ("MT4129", "NCCL_IB_HCA=^mlx5_2", "", "ok"),
        ("MT4129", "", "rails = ['mlx5_[01]']", "ok"),
        ("MT4127", "", "rails = ['mlx5_*']", "ok"),
        ("MT4127", "", "", "ok"),
    ] {
        let host = with_nvidia(2);
        host.roce_card(2, model, 400);
        host.turn_roce_off(2);
        host.file(NCCL, nccl);
        configure(&host, config);
        assert_eq!(verdict(&host.report(&[])), expected, "{model} {nccl} {config}");
    }
}

#[test]
fn a_named_port_without_roce_stops_a_job_but_drains_no_host_without_a_gpu() {
    let host = Host::with_rails(2);
    host.turn_roce_off(1);
    assert_eq!(preflight(&host, &[("NCCL_IB_HCA", "mlx5_0,mlx5_1")]), "fail roce_gid_missing");
    assert_eq!(preflight(&host, &[("NCCL_IB_HCA", "mlx5_0")]), "");
    host.file(NCCL, "NCCL_IB_HCA=mlx5_0,mlx5_1");
    let report = host.report(&[]);
    assert_eq!(verdict(&report), "ok");
    assert_eq!(commands(&report, "roce_gid_missing")[1], "devlink dev reload pci/0000:02:00.0");
}

#[test]
fn virtual_functions_above_a_switch_are_the_rails_even_beside_a_management_nic() {
    for has_management in [false, true] {
        let host = with_nvidia(2);
        for number in 0..2 {
            host.turn_roce_off(number);
            let function = host.roce_card(number + 2, "MT4126", 400);
            host.link(&format!("{function}/physfn"), &format!("../0000:0{}:00.0", number + 1));
        }
        if has_management {
            host.roce_card(4, "MT4127", 25);
        }
        let report = host.report(&[]);
        assert_eq!((&*rails(&report), &*verdict(&report)), ("mlx5_2 mlx5_3", "ok"));
        host.file(NCCL, "NCCL_IB_GID_INDEX=2");
        assert!(verdict(&host.report(&[])).starts_with("fail, fail gid_index_wrong"));
    }
}

/// Makes the rail's interface a bond. Each member is its link's state and its LACP aggregator.
fn bond(host: &Host, number: u32, mode: &str, mbps: u32, members: &[(&str, u32)]) {
    let write = |interface: &str, file: &str, text: &str| {
        host.file(&format!("/sys/class/net/{interface}/{file}"), &format!("{text}\n"));
    };
    let (bond, mut names) = (format!("eth{number}"), Vec::new());
    for (index, (status, aggregator)) in members.iter().enumerate() {
        names.push(format!("p{number}{index}"));
        write(&names[index], "bonding_slave/mii_status", status);
        write(&names[index], "bonding_slave/ad_aggregator_id", &aggregator.to_string());
    }
    write(&bond, "speed", &mbps.to_string());
    write(&bond, "bonding/slaves", &names.join(" "));
    write(&bond, "bonding/mode", mode);
    write(&bond, "bonding/ad_aggregator", if mode == "802.3ad 4" { "1" } else { "" });
}

#[test]
fn a_bond_warns_when_it_carries_less_than_it_should() {
    const LACP: &str = "802.3ad 4";
    const WHOLE: &[(&str, u32)] = &[("up", 1), ("up", 1)];
    const SLOW: &str = "warn, warn rail_slow node";
    for (mode, mbps, members, expected, said) in [
        (LACP, 800_000, WHOLE, "ok", ""),
        (LACP, 400_000, &[("up", 1), ("down", 1)], SLOW, "1 of the 2 members of eth1"),
        (LACP, 400_000, &[("up", 1), ("up", 2)], SLOW, "another LACP aggregator"),
        (LACP, 400_000, &[("up", 1)], SLOW, "runs at 400 Gb/s, and similar rails at 800"),
        ("balance-xor 2", 800_000, &[("up", 1), ("up", 2)], "ok", ""),
        ("active-backup 1", 400_000, &[("up", 1), ("down", 1)], "ok", "costs it a spare"),
    ] {
        let host = Host::with_rails(3);
        configure(&host, "[[class]]\nname = 'gpu'\nhosts = 'n004'\nrate_gbps = 400");
        bond(&host, 0, LACP, 800_000, WHOLE);
        bond(&host, 1, mode, mbps, members);
        let report = host.report(&[]);
        assert_eq!(verdict(&report), expected, "{mode} {members:?}");
        assert!(report["findings"].to_string().contains(said), "{}", report["findings"]);
    }
}

#[test]
fn each_vendors_library_reads_its_own_file() {
    const WRONG: &str = "fail, fail gid_index_wrong node";
    let only_the_module = Host::with_rails(1);
    only_the_module.file("/sys/bus/pci/drivers/amdgpu/bind", "");
    let both = with_amd(1);
    both.file("/sys/module/nvidia/version", "580\n");
    for (host, file, expected) in [
        (with_amd(1), RCCL, WRONG),
        (with_amd(1), NCCL, "ok"),
        (with_nvidia(1), RCCL, "ok"),
        (both, NCCL, WRONG),
        (only_the_module, RCCL, "ok"),
    ] {
        host.file(file, "NCCL_IB_GID_INDEX=2\n");
        assert_eq!(verdict(&host.report(&[])), expected, "{file}");
    }
}

#[test]
fn a_setting_for_rccl_is_added_to_its_file() {
    let host = with_amd(2);
    host.device("mlx5_2", "0000:30:00.0", ACTIVE);
    configure(&host, "rails = ['mlx5_[01]']");
    let fix = commands(&host.report(&[]), "link_layers_mixed");
    assert!(fix[0].contains(RCCL), "{fix:?}");
}

#[test]
fn a_job_reads_the_file_under_home_and_may_keep_ucx_to_tcp() {
    for (host, own, other) in
        [(with_nvidia(1), ".nccl.conf", ".rccl.conf"), (with_amd(1), ".rccl.conf", ".nccl.conf")]
    {
        let tcp = [("NCCL_IB_HCA", "mlx5"), ("UCX_TLS", "tcp,self"), ("UCX_NET_DEVICES", "eno1")];
        assert_eq!(preflight(&host, &tcp), "");
        let home = host.path("home");
        for (file, expected) in [(other, ""), (own, "fail gid_index_wrong")] {
            host.write(&format!("home/{file}"), "NCCL_IB_GID_INDEX=2\n");
            assert_eq!(preflight(&host, &[("HOME", home.to_str().unwrap())]), expected, "{file}");
        }
    }
}

#[test]
fn only_the_network_of_sockets_keeps_a_job_off_the_rails() {
    let host = with_nvidia(1);
    for (name, expected) in [("socket", "fail no_active_port"), ("IB", ""), ("AWS Libfabric", "")] {
        assert_eq!(preflight(&host, &[("NCCL_NET", name)]), expected, "{name}");
    }
}

#[test]
fn a_job_fails_only_for_a_value_that_the_current_nccl_fails_with() {
    let host = with_nvidia(1);
    for (name, value, expected) in [
        ("NCCL_IB_GID_INDEX", "1 # IPv4", ""),
        ("NCCL_IB_GID_INDEX", "7 # IPv4", "warn setting_misread"),
        ("NCCL_IB_PKEY_VALUE", "0xffff", ""),
        ("NCCL_IB_PKEY_VALUE", "0x8001", "fail setting_refused"),
        ("NCCL_IB_TIMEOUT", "32", ""),
        ("NCCL_NET", "'IB'", "fail setting_refused, warn setting_misread"),
    ] {
        assert_eq!(preflight(&host, &[(name, value)]), expected, "{name}={value}");
    }
}

#[test]
fn the_class_that_the_driver_forces_replaces_nccls() {
    let host = with_nvidia(1);
    host.file(NCCL, "NCCL_IB_TC=160\n");
    host.file(&of_card(0, "tc/1/traffic_class"), "Global tclass=106\n");
    assert_eq!(host.report(&[])["rails"][0]["nccl"]["traffic_class"], 106);
}

/// An AMD GPU and the card `mlx5_1` under one PCIe switch, whose ports have ACS redirect on.
pub fn amd_behind_a_switch() -> Host {
    const SWITCH: &str = "0000:00:01.0/0000:01:00.0";
    let host = Host::with_rails(0);
    host.device("mlx5_1", "0000:03:00.0", ACTIVE);
    let (card, gpu) = ("0000:02:00.0/0000:03:00.0", "0000:02:01.0/0000:04:00.0");
    let paths = ["0000:02:00.0", "0000:02:01.0", card, gpu].map(|it| format!("{SWITCH}/{it}"));
    for path in paths.iter().map(String::as_str).chain([SWITCH, "0000:00:01.0"]) {
        let write =
            |file: &str, text: &str| host.file(&format!("/sys/devices/{path}/{file}"), text);
        for end in ["current", "max"] {
            write(&format!("{end}_link_width"), "16");
            write(&format!("{end}_link_speed"), "32.0 GT/s PCIe");
        }
        write("config", &format!("{}\r\0\x01\0\x7f\0\x1d\0", "\0".repeat(256)));
        let address = path.rsplit('/').next().unwrap();
        host.link(&format!("/sys/bus/pci/devices/{address}"), &format!("../../../devices/{path}"));
    }
    fs::remove_file(host.path(&format!("root{}", of_card(1, "device")))).unwrap();
    host.link(&of_card(1, "device"), &format!("../../../devices/{SWITCH}/{card}"));
    host.link("/sys/bus/pci/drivers/amdgpu/0000:04:00.0", "../../devices/0000:04:00.0");
    host
}

#[test]
fn a_job_learns_of_acs_by_itself_or_else_from_the_daemon() {
    let host = amd_behind_a_switch();
    assert_eq!(verdict(&host.report(&[])), "warn, warn acs_redirect node");
    assert_eq!(preflight(&host, &[]), "warn acs_redirect");
    assert_eq!(preflight(&host, &[("UCX_NET_DEVICES", "mlx5_1:1")]), "");

    let daemon = host.serve();
    let host = &daemon.host;
    // For users other than root, the kernel gives only the first 64 bytes of PCI config space.
    for bridge in ["0000:02:00.0", "0000:02:01.0"] {
        host.file(&format!("/sys/bus/pci/devices/{bridge}/config"), &"\0".repeat(64));
    }
    assert_eq!(preflight(host, &[]), "");
    fs::create_dir_all(host.path("root/run/rdma-health")).unwrap();
    fs::hard_link(host.path("http.sock"), host.path("root/run/rdma-health/http.sock")).unwrap();
    assert_eq!(preflight(host, &[]), "warn acs_redirect");
}
