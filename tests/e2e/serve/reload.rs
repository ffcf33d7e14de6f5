//! SIGHUP: what changes with the new configuration, and what state is kept.

use std::fs::{self, File};
use std::io::Write;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use rustix::process::{Pid, Signal, kill_process};

use super::daemon::{Daemon, Host, eventually, is_root};

/// A long interval, so that every cycle that a test sees comes from a reload.
const SLOW: &str = "interval = '24h'\n";
const GAUGE: &str = "config_last_reload_successful";

impl Daemon {
    fn hang_up(&self) {
        kill_process(Pid::from_child(&self.process), Signal::HUP).unwrap();
    }

    /// Returns once a cycle has run with the new configuration.
    pub fn reload(&self, config: &str) {
        let reloads = || self.log().matches("reloaded the configuration").count();
        let before = reloads();
        self.host.write("config.toml", config);
        self.hang_up();
        eventually("the reload", || (reloads() > before).then_some(()));
    }

    pub fn reload_in_vain(&self, config: &str) {
        self.host.write("config.toml", config);
        self.hang_up();
        self.await_log("keeping the old configuration");
    }

    pub fn await_log(&self, text: &str) {
        eventually(text, || self.log().contains(text).then_some(()));
    }

    fn metric(&self, name: &str) -> f64 {
        let (metrics, start) = (self.remote("/metrics").body, format!("rdma_health_{name} "));
        metrics.lines().find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
    }
}

fn slow_host() -> Host {
    let host = Host::new();
    host.write("config.toml", SLOW);
    host
}

/// Makes a read of the file block until the test writes to it.
fn make_fifo(host: &Host, name: &str) {
    fs::remove_file(host.path(name)).unwrap();
    mkfifoat(CWD, host.path(name), Mode::RWXU).unwrap();
}

fn await_reader(host: &Host, name: &str) -> File {
    let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    eventually("a reader", || rustix::fs::open(host.path(name), flags, Mode::empty()).ok()).into()
}

#[test]
fn launchers_and_the_interval_follow_and_variables_still_override() {
    let host = slow_host();
    host.process(70, "runner", "65536");
    let mut command = host.command("127.0.0.1:0");
    command.env("RDMA_HEALTH_CLUSTER", "from-variable");
    let daemon = host.serve_by(command);
    let ask = || daemon.remote("/v1/report?launcher=ours");
    assert_eq!(ask().status, 400);

    daemon.reload(&format!("{SLOW}cluster = 'a'\n[[launcher]]\nname = 'ours'\nprocess = 'runner'"));
    let report = ask().json();
    assert_eq!(report["launchers"][0]["name"], "ours");
    assert_eq!(report["cluster"], "from-variable");

    daemon.reload("interval = '50ms'");
    assert_eq!(ask().status, 400);
    assert_eq!(daemon.metric("collection_interval_seconds"), 0.05);
    eventually("more cycles", || (daemon.metric("cycles_total") > 8.0).then_some(()));
}

#[test]
fn names_and_users_follow() {
    let host = slow_host();
    host.file("/etc/passwd", "alice:x:1000:1000::/:/bin/sh\n");
    host.process(70, "runner", "65536");
    host.file("/proc/70/status", "State:\tS\nTgid:\t70\nPPid:\t1\nUid:\t1000\t1000\t1000\t1000\n");
    host.device("mlx5_0", "0000:01:00.0", "4: ACTIVE");
    let config = format!("{SLOW}[[launcher]]\nname = 'ours'\nprocess = 'runner'\nany_user = true");
    let daemon = host.serve();
    for shown in [true, false] {
        daemon.reload(&format!("show_names_on_tcp = {shown}\n{config}"));
        assert_eq!(daemon.remote("/v1/report").body.contains("alice"), shown);
    }
    if !is_root() {
        return eprintln!("skipped in part: only root may ask about another user");
    }
    assert_eq!(daemon.local("/v1/check?user=alice").status, 200);
    daemon.host.file("/etc/passwd", "");
    daemon.reload(&config);
    assert_eq!(daemon.local("/v1/check?user=alice").status, 400);
}

#[test]
fn a_bad_file_leaves_the_old_configuration_in_use() {
    let daemon = slow_host().serve();
    assert_eq!(daemon.metric(GAUGE), 1.0);
    daemon.reload_in_vain("interval = '1s'\nintervall = 2");
    assert!(daemon.log().contains("intervall"), "{}", daemon.log());
    assert_eq!(daemon.metric(GAUGE), 0.0);
    assert_eq!(daemon.metric("collection_interval_seconds"), 86400.0);
    daemon.reload(SLOW);
    assert_eq!(daemon.metric(GAUGE), 1.0);
}

#[test]
fn a_lost_device_is_still_missed() {
    let host = slow_host();
    host.device("mlx5_0", "0000:01:00.0", "4: ACTIVE");
    host.device("mlx5_1", "0000:02:00.0", "4: ACTIVE");
    let daemon = host.serve();
    fs::remove_dir_all(daemon.host.path("root/sys/class/infiniband/mlx5_1")).unwrap();
    daemon.reload(&format!("{SLOW}source_timeout = '20s'"));
    let findings = daemon.remote("/v1/report").json()["findings"].to_string();
    assert!(findings.contains("mlx5_1"), "{findings}");
}

#[test]
fn a_file_that_hangs_holds_up_neither_requests_nor_the_next_reload() {
    let daemon = slow_host().serve();
    daemon.reload(&format!("{SLOW}source_timeout = '1s'"));
    make_fifo(&daemon.host, "config.toml");
    daemon.hang_up();
    let _silent = await_reader(&daemon.host, "config.toml");
    assert_eq!(daemon.remote("/healthz").status, 200);
    daemon.await_log("could not be read in");
    assert_eq!(daemon.metric(GAUGE), 0.0);
    daemon.reload(SLOW);
}

#[test]
fn a_signal_during_the_start_is_a_reload() {
    let host = Host::new();
    make_fifo(&host, "config.toml");
    let log = File::create(host.path("log")).unwrap();
    let process = host.command("127.0.0.1:0").stderr(log).spawn().unwrap();
    let daemon = Daemon { host, process, address: ([127, 0, 0, 1], 0).into() };
    let mut first = await_reader(&daemon.host, "config.toml");
    daemon.host.write("config.toml", "cluster = 'second'");
    daemon.hang_up();
    first.write_all(b"cluster = 'first'").unwrap();
    drop(first);
    daemon.await_log("reloaded the configuration");
    assert_eq!(daemon.local("/v1/report").json()["cluster"], "second");
}
