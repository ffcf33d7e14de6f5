//! `check-config` looks for the commands that the hooks of the host's schedulers run.

use std::fs::{Permissions, set_permissions};
use std::os::unix::fs::PermissionsExt;

use crate::host::Host;

fn install(host: &Host, folder: &str, commands: &[&str]) {
    for command in commands {
        let path = format!("{folder}/{command}");
        host.file(&path, "");
        set_permissions(host.path(&format!("root{path}")), Permissions::from_mode(0o755)).unwrap();
    }
}

fn node(daemon: &str) -> Host {
    let host = Host::new();
    host.process(812, daemon, "unlimited");
    install(&host, "/usr/bin", &["curl", "logger", "awk"]);
    host
}

/// Runs `check-config`, and returns its exit status and the commands that it reports missing.
fn check(host: &Host, settings: &str) -> (i32, Vec<String>) {
    host.write("hooks.conf", settings);
    let paths = ["--path.rootfs=root", "--path.procfs=root/proc", "--path.sysfs=root/sys"];
    let output = host.run(&[&["check-config", "--config=config.toml"], &paths[..]].concat());
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let command = |rest: &str| rest.split([' ', ',']).next().unwrap().to_owned();
    let missing: Vec<_> = text.split("the hooks need ").skip(1).map(command).collect();
    assert_eq!(text.contains("hooks.conf is valid"), missing.is_empty(), "{text}");
    (output.status.code().unwrap(), missing)
}

const ENFORCE: &str = "ENFORCE_CODES=all\n";

#[test]
fn hooks_that_cannot_find_their_schedulers_commands_are_not_valid() {
    for (daemon, commands) in [
        ("slurmd", &["sinfo", "scontrol"][..]),
        ("sge_execd", &["qhost"]),
        ("condor_startd", &["condor_status", "condor_config_val"]),
        ("pbs_mom", &["pbsnodes"]),
        ("sbatchd", &["lsload"]),
    ] {
        let host = node(daemon);
        install(&host, "/opt/site/bin", commands);
        let (status, missing) = check(&host, ENFORCE);
        assert!(status == 64 && missing == commands, "{daemon}: {status} {missing:?}");
        assert_eq!(check(&host, "ENFORCE_CODES=none"), (0, missing), "{daemon}");
        assert_eq!(check(&host, &format!("{ENFORCE}SEARCH_PATH=/opt/site/bin")), (0, vec![]));
        let uncapped = check(&host, &format!("{ENFORCE}MAX_DRAINED=unlimited"));
        assert_eq!(uncapped.0 == 0, daemon != "slurmd", "{daemon}");
    }
}

#[test]
fn the_folders_in_which_the_hooks_look_by_themselves_count() {
    let host = node("sge_execd");
    host.write("config.toml", "sge.root = '/opt/sge'\nsge.execd_params = 'none'");
    host.file("/opt/sge/default/common/act_qmaster", "head\n");
    install(&host, "/opt/sge/bin/lx-amd64", &["qhost"]);
    assert_eq!(check(&host, ENFORCE), (0, vec![]));

    let host = node("pbs_mom");
    install(&host, "/opt/pbs/bin", &["pbsnodes"]);
    assert_eq!(check(&host, ENFORCE), (0, vec![]));
}

#[test]
fn a_host_without_a_scheduler_needs_only_a_curl_that_can_be_run() {
    let host = node("sshd");
    assert_eq!(check(&host, ENFORCE), (0, vec![]));
    host.file("/usr/bin/curl", "");
    assert_eq!(check(&host, ENFORCE), (64, vec!["curl".into()]));
}
