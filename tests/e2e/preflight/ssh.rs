//! `preflight --hosts`, through a stand-in for ssh that runs each command on this machine.

use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{UNKNOWN, after, failures, modest_host, result, stderr};
use crate::host::Host;

/// It notes the pid of each process that it leaves running, and greets as a login script may.
const SSH: &str = r#"#!/bin/sh
while [ "$1" != -- ]; do shift; done
echo $$ >>pids
printf 'Welcome to %s' "$2"
case $2 in
refused) echo "ssh: connect to host $2 port 22: Connection refused" >&2; exit 255 ;;
hung) /bin/sleep 600 & echo $! >>pids; : >hanging; wait ;;
low) ulimit -l 16 ;;
esac
printf '%s\n' "$3" >command
exec /bin/sh -c "$3"
"#;

fn head() -> Host {
    let host = modest_host(2);
    host.write("ssh", SSH);
    std::fs::set_permissions(host.path("ssh"), PermissionsExt::from_mode(0o755)).unwrap();
    host
}

fn start(host: &Host, script: &str, arguments: &[&str]) -> Child {
    let program = concat!("--remote-program=", env!("CARGO_BIN_EXE_rdma-health"));
    let mut command = host.looking(&["preflight", "--json", "--ssh=/bin/sh ssh", program]);
    let mut command = after(script, command.args(arguments));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn wait_for(what: &str, holds: impl Fn() -> bool) {
    let pause = || std::thread::sleep(Duration::from_millis(20));
    assert!((0..3000).any(|_| holds() || (pause(), false).1), "waited in vain for {what}");
}

fn assert_nothing_runs(host: &Host) {
    let runs =
        |pid: &str| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| !it.is_empty());
    let pids = std::fs::read_to_string(host.path("pids")).unwrap();
    wait_for("every process to end", || !pids.lines().any(runs));
}

fn hosts_with(result: &Value, code: &str) -> Vec<Value> {
    let findings = result["findings"].as_array().unwrap().iter();
    findings.filter(|it| it["code"] == code).map(|it| it["hosts"]["list"].clone()).collect()
}

#[test]
fn the_ranks_are_named_as_given_and_the_files_are_written_here() {
    let host = head();
    let options =
        ["--hosts=n[1-2],low,n1", "--bad-hosts=bad", "--good-hosts=good", "--fail-status=86"];
    let output = start(&host, ":", &options).wait_with_output().unwrap();
    assert_eq!(
        (failures(&output), output.status.code()),
        (json!([["memlock_low", [2]]]), Some(86))
    );
    let lists = ["bad", "good"].map(|file| std::fs::read_to_string(host.path(file)).unwrap());
    assert_eq!(lists, ["low\n", "n[1-2]\n"]);
    assert_nothing_runs(&host);
}

#[test]
fn a_host_that_hangs_or_refuses_is_unknown_and_leaves_no_process() {
    let host = head();
    let options = ["--hosts=refused,n1,hung", "--timeout=6s", "--fail-status=86"];
    let output = start(&host, ":", &options).wait_with_output().unwrap();
    let result = result(&output);
    assert_eq!(hosts_with(&result, "rank_missing"), ["refused", "hung"]);
    assert_eq!([&result["bad_hosts"]["list"], &result["good_hosts"]["list"]], ["", "n1"]);
    assert_eq!(output.status.code(), UNKNOWN);
    assert!(stderr(&output).contains("Connection refused"));
    assert_nothing_runs(&host);
}

#[test]
fn an_interrupted_run_leaves_no_process() {
    for signal in [Signal::TERM, Signal::HUP] {
        let host = head();
        // Two hosts that are examined in time would warn, as the stand-ins have one address.
        let run = start(&host, ":", &["--hosts=n1,hung"]);
        wait_for("the hosts", || host.path("hanging").exists() && host.path("command").exists());
        kill_process(Pid::from_child(&run), signal).unwrap();
        let output = run.wait_with_output().unwrap();
        assert_eq!(output.status.code(), UNKNOWN, "{:#}", result(&output)["findings"]);
        assert_nothing_runs(&host);
    }
}

#[test]
fn names_and_settings_stay_text() {
    let host = head();
    for name in ["n1;touch${IFS}x", "$(touch x)", "-oProxyCommand=x", "n1'"] {
        let output = start(&host, ":", &[&format!("--hosts={name}")]).wait_with_output().unwrap();
        assert_eq!((output.status.code(), host.path("pids").exists()), (Some(64), false), "{name}");
    }
    let settings = "export NCCL_IB_HCA=mlx5_1 NCCL_X='$(touch x)' SECRET=1";
    let output = start(&host, settings, &["--hosts=some-host"]).wait_with_output().unwrap();
    assert_eq!(result(&output)["rails"], json!(["mlx5_1"]));
    let command = std::fs::read_to_string(host.path("command")).unwrap();
    assert!(
        command.contains("NCCL_X") && !command.contains("SECRET") && !command.contains("some-")
    );
    assert!(!host.path("x").exists());
}

#[test]
fn each_host_takes_one_descriptor() {
    let host = head();
    let output = start(&host, "ulimit -n 64", &["--hosts=n[1-40]"]).wait_with_output().unwrap();
    assert_eq!(result(&output)["good_hosts"]["count"], 40, "{}", stderr(&output));
    let output = start(&host, "ulimit -n 32", &["--hosts=n[1-40]"]).wait_with_output().unwrap();
    assert!(stderr(&output).contains("`ulimit -H -n` must be at least 64"), "{output:?}");
    assert_nothing_runs(&host);
}
