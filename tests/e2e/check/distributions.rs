//! Distributions of Kubernetes, each with its own way to start containerd and to raise its limit.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::SystemTime;

use serde_json::Value;

use super::runtimes::{daemon, kubernetes_node, with_spec};
use super::{commands, job_memlock, named, verdict};
use crate::host::Host;

#[test]
fn an_immutable_system_is_mended_through_its_own_settings() {
    for (id, setting) in [
        ("talos", "{type: RLIMIT_MEMLOCK, soft: 18446744073709551615, hard: 18446744073709551615}"),
        ("bottlerocket", "-1 under [settings.oci-defaults.resource-limits.max-locked-memory]"),
    ] {
        for rlimits in [&[][..], &[("MEMLOCK", "65536")]] {
            let host = kubernetes_node();
            host.file("/etc/os-release", &format!("ID={id}\n"));
            if id == "talos" {
                host.file("/proc/900/cgroup", "0::/podruntime/runtime\n");
            }
            with_spec(&host, rlimits);
            let report = host.report(&["--launcher=kubernetes"]);
            let finding = named(&report["findings"], "code", "memlock_low");
            assert!(finding["fix"]["summary"].as_str().unwrap().contains(setting), "{finding}");
            assert!(!finding["summary"].to_string().contains("by hand"), "{finding}");
            assert_eq!(commands(&report, "memlock_low"), [""; 0]);
        }
    }
}

const ARGS: &str = "/var/snap/microk8s/7000/args";
const UNIT: &str = "snap.microk8s.daemon-containerd.service";

/// A node with two containerds. MicroK8s's one started a minute before its config was written.
fn microk8s() -> Host {
    let host = kubernetes_node();
    let socket = "/var/snap/microk8s/common/run/containerd.sock";
    daemon(&host, 960, &format!("containerd --config {ARGS}/containerd.toml -a {socket}"), UNIT);
    let kubelite = format!("kubelite --kubelet-args-file={ARGS}/kubelet");
    daemon(&host, 990, &kubelite, "snap.microk8s.daemon-kubelite.service");
    let endpoint = "--container-runtime-endpoint=${SNAP_COMMON}/run/containerd.sock\r\n";
    host.file(&format!("{ARGS}/kubelet"), endpoint);
    host.file(&format!("{ARGS}/containerd.toml"), "version = 2\n");
    host.file(&format!("{ARGS}/containerd-env"), "# Limits\nulimit -l 16384 || true\n");
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    host.file("/proc/stat", &format!("btime {}\n", now - 60));
    host.file("/proc/960/stat", &format!("960 (containerd) S{} 0 0\n", " 0".repeat(18)));

    host.file("/run/systemd/system/.keep", "");
    let each_unit = "printf 'LoadState=loaded\\nActiveState=active\\nMainPID=0\\n\\n'";
    host.write("systemctl", &format!("#!/bin/sh\nshift 4\nfor unit; do {each_unit}; done\n"));
    std::fs::set_permissions(host.path("systemctl"), PermissionsExt::from_mode(0o755)).unwrap();
    host
}

#[test]
fn microk8s_is_mended_in_the_script_that_sets_its_limit() {
    let host = microk8s();
    let started_with = |memlock| -> Value {
        host.process(960, "containerd", memlock);
        let output = host.check_command(&["--json"]).env("PATH", host.path("")).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap()
    };
    let report = started_with("16777216");
    assert_eq!(job_memlock(&report, "kubernetes"), "16777216/16777216");
    let fix = commands(&report, "memlock_low");
    assert_eq!(fix.last().unwrap(), &format!("systemctl restart {UNIT}"));

    let edit = fix.iter().find(|it| it.starts_with("sed")).unwrap().replace(" /var", " root/var");
    let edited = Command::new("sh").current_dir(host.path("")).args(["-c", &edit]).status();
    assert!(edited.unwrap().success());
    let script = std::fs::read_to_string(host.path(&format!("root{ARGS}/containerd-env"))).unwrap();
    assert_eq!(script, "# Limits\nulimit -l unlimited || true\n");
    assert_eq!(verdict(&started_with("unlimited")), "ok");

    host.file(&format!("{ARGS}/containerd-template.toml"), "version = 2\n");
    assert_eq!(started_with("unlimited")["status"], "unknown");
}
