//! The record of a node's devices: across a restart and a reboot, and when its files are unusable.

use std::fs;

use serde_json::{Value, json};

use super::daemon::{Daemon, Host, eventually};

const SECOND: &str = "root/sys/class/infiniband/mlx5_1";

pub fn node() -> Host {
    let host = Host::new();
    host.write("config.toml", "interval = '50ms'");
    host.file("/proc/sys/kernel/hostname", "n004\n");
    host.file("/etc/ssh/sshd_config", "");
    host.process(700, "sshd", "unlimited");
    host.device("mlx5_0", "0000:10:00.0", "4: ACTIVE");
    host.device("mlx5_1", "0000:20:00.0", "4: ACTIVE");
    ["state", "run"].into_iter().for_each(|folder| fs::create_dir(host.path(folder)).unwrap());
    host
}

pub fn start(host: Host) -> Daemon {
    let mut command = host.command("127.0.0.1:0");
    command.env("STATE_DIRECTORY", host.path("state")).env("RUNTIME_DIRECTORY", host.path("run"));
    host.serve_by(command)
}

pub fn stop(mut daemon: Daemon) -> Host {
    std::mem::replace(&mut daemon.host, Host::new())
}

/// Stops the daemon, makes the change, and starts it with an empty runtime directory.
pub fn reboot(daemon: Daemon, change: impl FnOnce(&Host)) -> Daemon {
    let host = stop(daemon);
    fs::remove_dir_all(host.path("run")).unwrap();
    fs::create_dir(host.path("run")).unwrap();
    change(&host);
    start(host)
}

fn remove_card(host: &Host) {
    fs::rename(host.path(SECOND), host.path("card")).unwrap();
}

fn answer(daemon: &Daemon) -> String {
    daemon.local("/v1/check").body.trim().into()
}

/// Asserts that the node fails because mlx5_1 is gone, and that the reason counts its former ports.
fn assert_gone(daemon: &Daemon) {
    let line = answer(daemon);
    assert!(line.starts_with("fail device_gone: ") && line.contains("mlx5_1"), "{line}");
    assert!(line.ends_with("The node had 2 active InfiniBand ports."), "{line}");
}

fn until(daemon: &Daemon, start: &str) {
    eventually(start, || answer(daemon).starts_with(start).then_some(()));
}

#[test]
fn a_card_that_a_reboot_loses_fails_the_node_until_it_is_forgotten() {
    let daemon = reboot(start(node()), remove_card);
    assert_gone(&daemon);
    let forget =
        |device| daemon.host.run(&["forget", device, "--directory=state", "--directory=run"]);
    assert_eq!(forget("mlx5_7").status.code(), Some(64));
    assert!(forget("mlx5_1").status.success());
    until(&daemon, "ok");
    assert!(answer(&reboot(daemon, |_| {})).starts_with("ok"));
}

#[test]
fn calls_of_forget_at_one_time_all_take_effect() {
    let host = node();
    let names: Vec<_> = (0..8).map(|number| format!("mlx5_{number}")).collect();
    let seen = names.iter().map(|name| (name.clone(), json!({"ports": {"1": true}})));
    host.write("state/seen.json", &Value::Object(seen.collect()).to_string());
    let forget = |name| {
        let mut call = host.program(&["forget", name, "--directory=state"]);
        call.stdout(std::process::Stdio::null()).spawn().unwrap()
    };
    let calls: Vec<_> = names.iter().map(String::as_str).map(forget).collect();
    assert!(calls.into_iter().all(|mut call| call.wait().unwrap().success()));
    assert_eq!(fs::read_to_string(host.path("state/seen.json")).unwrap(), "{}");
}

#[test]
fn a_setting_that_is_taken_back_has_erased_nothing() {
    const PORT: &str = "/sys/class/infiniband/mlx5_1/ports/1";
    let go_down = |host: &Host| host.file(&format!("{PORT}/state"), "1: DOWN\n");
    let flap = |host: &Host| host.file(&format!("{PORT}/counters/link_downed"), "9\n");
    let faults: [(fn(&Host), _); 3] =
        [(remove_card, "fail device_gone"), (go_down, "fail port_lost"), (flap, "fail link_flap")];
    for (fault, verdict) in faults {
        let host = node();
        host.file(&format!("{PORT}/counters/link_downed"), "0\n");
        let mut daemon = start(host);
        until(&daemon, "ok");
        fault(&daemon.host);
        until(&daemon, verdict);
        for mistake in
            ["devices.include = ['mlx4_*']", "devices.exclude = ['mlx5_1']", "rails = ['mlx5_0']"]
        {
            daemon.reload(&format!("interval = '50ms'\n{mistake}"));
            daemon = reboot(daemon, |host| host.write("config.toml", "interval = '50ms'"));
            assert!(answer(&daemon).starts_with(verdict), "{mistake}: {}", answer(&daemon));
        }
    }
}

#[test]
fn removing_either_file_forgets_too() {
    for file in ["state/seen.json", "run/seen.json"] {
        let daemon = reboot(start(node()), remove_card);
        fs::remove_file(daemon.host.path(file)).unwrap();
        until(&daemon, "ok");
    }
}

#[test]
fn ports_that_have_yet_to_come_up_after_a_reboot_are_unknown() {
    let daemon = reboot(start(node()), |host| {
        host.file("/proc/uptime", "20.00 1.00\n");
        host.file("/sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN\n");
    });
    assert!(answer(&daemon).starts_with("unknown port_lost"), "{}", answer(&daemon));
    daemon.host.file("/proc/uptime", "900.00 1.00\n");
    until(&daemon, "fail port_lost");
}

#[test]
fn a_disk_image_passes_no_device_on_to_another_node() {
    let daemon = reboot(start(node()), |host| {
        remove_card(host);
        host.file("/proc/sys/kernel/hostname", "n005\n");
    });
    assert!(answer(&daemon).starts_with("ok"));
}

#[test]
fn a_diskless_node_is_kept_out_by_its_reason_until_the_card_is_back() {
    let daemon = reboot(start(node()), |host| {
        remove_card(host);
        fs::remove_file(host.path("state/seen.json")).unwrap();
    });
    let reason = "device_gone: mlx5_1 is gone. The node had 2 active InfiniBand ports.";
    let question = format!("/v1/check?launcher=ssh&drained_for={}", reason.replace(' ', "+"));
    assert!(daemon.local(&question).body.starts_with("unknown device_gone"));
    fs::rename(daemon.host.path("card"), daemon.host.path(SECOND)).unwrap();
    eventually("the card", || daemon.local(&question).body.starts_with("ok").then_some(()));
}

#[test]
fn a_loss_shows_although_nothing_can_be_stored() {
    let host = node();
    // This makes every write fail, even when the test runs as root.
    ["state", "run"].into_iter().for_each(|it| host.write(&format!("{it}/seen.partial/x"), ""));
    let daemon = start(host);
    remove_card(&daemon.host);
    until(&daemon, "fail");
    assert_gone(&daemon);
    assert!(daemon.remote("/metrics").body.contains("source_up{source=\"history\"} 0"));
}

#[test]
fn a_damaged_file_is_rewritten_from_memory_and_is_unknown_without_it() {
    let daemon = reboot(start(node()), remove_card);
    daemon.host.write("state/seen.json", "{\"mlx");
    let stored = || fs::read_to_string(daemon.host.path("state/seen.json")).unwrap();
    eventually("the file", || stored().contains("mlx5_1").then_some(()));
    assert_gone(&daemon);

    let daemon = reboot(daemon, |host| host.write("state/seen.json", "{\"mlx"));
    assert!(answer(&daemon).starts_with("unknown source_unreadable"));
    let daemon = start(stop(daemon));
    assert!(answer(&daemon).starts_with("unknown"), "a restart must not settle it");
    assert!(daemon.host.run(&["forget", "--all", "--directory=state"]).status.success());
    until(&daemon, "ok");
}

#[test]
fn a_lost_port_is_never_ok_for_want_of_product_data() {
    for (chip, expected) in [("MT4129", "unknown port_lost"), ("MT4123", "fail port_lost")] {
        let host = node();
        host.file("/sys/class/infiniband/mlx5_1/hca_type", chip);
        host.file("/sys/devices/0000:20:00.0/vpd", "");
        let daemon = start(host);
        assert!(answer(&daemon).starts_with("ok"));
        daemon.host.file("/sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN\n");
        until(&daemon, expected);
    }
}

#[test]
fn a_passing_host_name_erases_nothing() {
    for name in ["localhost", "ip-10-0-0-4"] {
        let host = node();
        host.file("/sys/class/infiniband/mlx5_0/node_guid", "0002:c903:0000:0001\n");
        let daemon = reboot(start(host), |host| {
            remove_card(host);
            host.file("/proc/sys/kernel/hostname", &format!("{name}\n"));
        });
        assert_gone(&daemon);
    }
}
