//! What the daemon remembers of changes, and `rdma-health history`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::daemon::{Daemon, Host, eventually};
use super::history::{node, reboot, start, stop};

const FILE: &str = "state/events.json";

fn set_state(host: &Host, state: &str) {
    host.file("/sys/class/infiniband/mlx5_1/ports/1/state", &format!("{state}\n"));
}

fn history(daemon: &Daemon, options: &[&str]) -> String {
    let output = daemon.host.run(&[&["history", "--web.socket=http.sock"], options].concat());
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn until(daemon: &Daemon, words: &str) -> String {
    eventually(words, || Some(history(daemon, &[])).filter(|text| text.contains(words)))
}

/// Waits until whole cycles have run and have written their files.
fn settle(daemon: &Daemon) {
    let cycles = || {
        let metrics = daemon.local("/metrics").body;
        let count = metrics.lines().find_map(|it| it.strip_prefix("rdma_health_cycles_total "));
        count.unwrap().parse::<u64>().unwrap()
    };
    let before = cycles();
    eventually("three cycles", || (cycles() >= before + 3).then_some(()));
}

#[test]
fn a_port_that_goes_down_shows_everywhere_and_after_a_reboot() {
    let daemon = start(node());
    assert!(history(&daemon, &[]).starts_with("n004: 0 events\n"));
    set_state(&daemon.host, "1: DOWN");
    assert!(until(&daemon, " UTC  mlx5_1 went down\n").contains("was raised"));
    settle(&daemon);
    let events = daemon.remote("/v1/report").json()["events"].clone();
    assert_eq!((&events[0]["device"], &events[0]["after"]), (&"mlx5_1".into(), &"down".into()));
    let json =
        |since| serde_json::from_str::<Value>(&history(&daemon, &["--json", "--since", since]));
    assert_eq!(json("-2h").unwrap()["events"], events);
    assert_eq!(json("2999-01-01").unwrap()["events"], Value::Array(vec![]));
    assert!(history(&daemon, &["--since=2h"]).contains("Before that, events may be missing"));

    let daemon = reboot(daemon, |host| set_state(host, "4: ACTIVE"));
    let text = history(&daemon, &[]);
    let places =
        ["went down", "rdma-health started", "came up, at some time since", "no longer reported"]
            .map(|words| text.find(words).unwrap_or_else(|| panic!("{text}")));
    assert!(places.is_sorted(), "{text}");
}

#[test]
fn the_file_is_written_for_a_change_and_at_a_stop() {
    let mut daemon = start(node());
    settle(&daemon);
    let (file, read) = (daemon.host.path(FILE), |file| fs::read_to_string(file).unwrap());
    let (first, written) = (read(&file), file.metadata().unwrap().mtime_nsec());
    settle(&daemon);
    assert_eq!((&read(&file), file.metadata().unwrap().mtime_nsec()), (&first, written));
    kill_process(Pid::from_child(&daemon.process), Signal::TERM).unwrap();
    assert!(daemon.process.wait().unwrap().success());
    assert_ne!(read(&file), first);
}

#[test]
fn a_damaged_file_costs_nothing_but_its_events() {
    let daemon = start(node());
    set_state(&daemon.host, "1: DOWN");
    settle(&daemon);
    let verdict = daemon.local("/v1/check").body;
    let host = stop(daemon);
    host.write(FILE, "{\"serial\":");
    let daemon = start(host);
    assert!(history(&daemon, &[]).contains("mlx5_1 went down"), "the other copy has it");

    let daemon = reboot(daemon, |host| host.write(FILE, "\0\0\0"));
    assert!(history(&daemon, &[]).starts_with("n004: 0 events\n"));
    assert_eq!(daemon.local("/v1/check").body, verdict);
    settle(&daemon);
    assert!(fs::read_to_string(daemon.host.path(FILE)).unwrap().contains("mlx5_1"));
}

#[test]
fn a_file_that_cannot_be_written_or_never_answers_changes_no_verdict() {
    let unwritable: fn(&Host) = |it| fs::create_dir(it.path("state/events.partial")).unwrap();
    let hanging: fn(&Host) = |host| {
        host.write("config.toml", "interval = '50ms'\nsource_timeout = '2s'");
        rustix::fs::mkfifoat(rustix::fs::CWD, host.path(FILE), 0o600.into()).unwrap();
    };
    for spoil in [unwritable, hanging] {
        let host = node();
        spoil(&host);
        let daemon = start(host);
        until(&daemon, "may lose it");
        assert!(daemon.local("/v1/check").body.starts_with("ok"));
        set_state(&daemon.host, "1: DOWN");
        settle(&daemon);
        assert!(history(&start(stop(daemon)), &[]).contains("mlx5_1 went down\n"));
    }
}

#[test]
fn history_says_when_there_is_no_daemon_or_no_such_time() {
    let host = Host::new();
    for (option, status, words) in
        [("--json", 3, "no daemon answers on none.sock"), ("--since=3", 64, "is not a time")]
    {
        let output = host.run(&["history", "--web.socket=none.sock", option]);
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(status), &b""[..]));
        assert!(String::from_utf8_lossy(&output.stderr).contains(words), "{output:?}");
    }
}
