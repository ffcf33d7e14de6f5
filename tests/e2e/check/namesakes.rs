//! Root processes that merely have the same name as a scheduler's daemon.

use serde_json::json;

use super::{debian, slurm_node, verdict};
use crate::host::Host;

const FAILS: &str = "fail, fail memlock_low node";

#[test]
fn a_name_alone_neither_fails_a_host_nor_makes_it_a_compute_node() {
    for (name, launcher, file) in [
        ("pbs_mom", "pbs", "/etc/pbs.conf"),
        ("res", "lsf", "/etc/lsf.conf"),
        ("sbatchd", "lsf", "/etc/lsf.conf"),
        ("condor_startd", "htcondor", "/etc/condor/condor_config"),
    ] {
        let host = debian();
        host.process(800, name, "65536");
        let report = host.report(&[]);
        assert!(verdict(&report).starts_with("warn, warn memlock_low node"), "{report}");
        assert_eq!(report["roles"], json!([]), "{name}");
        assert!(report["findings"][0]["summary"].to_string().contains("job_launchers"));

        // `--launcher`, `job_launchers` or the scheduler's config file each prove the daemon real.
        assert!(verdict(&host.report(&["--launcher", launcher])).starts_with(FAILS), "{name}");
        for (config, file) in [(&*format!("job_launchers = ['{launcher}']"), "/other"), ("", file)]
        {
            host.write("config.toml", config);
            host.file(file, "");
            let report = host.report(&[]);
            assert_eq!(
                (&*verdict(&report), &report["roles"]),
                (FAILS, &json!(["compute"])),
                "{name}"
            );
        }
    }
}

/// Writes the process's auxiliary vector, with `uid` as AT_UID and root as AT_EUID.
fn started_by(host: &Host, pid: u32, uid: u64) {
    let vector = [6, 4096, 11, uid, 12, 0, 0, 0].map(u64::to_ne_bytes).concat();
    std::fs::write(host.path(&format!("root/proc/{pid}/auxv")), vector).unwrap();
}

#[test]
fn a_setuid_program_is_no_daemon_even_in_the_daemons_own_service() {
    let host = slurm_node("unlimited", "LimitMEMLOCK=infinity", "");
    host.file("/etc/pbs.conf", "");
    let seen = || {
        let mut report = host.report(&[]);
        (verdict(&report), report["launchers"].take())
    };
    let before = seen();
    for name in ["slurmd", "pbs_mom", "sshd", "sge_execd", "kubelet", "containerd", "dockerd"] {
        host.process(900, name, "65536");
        host.file("/proc/900/cgroup", "0::/system.slice/slurmd.service\n");
        started_by(&host, 900, 1000);
        assert_eq!(seen(), before, "{name}");
    }

    host.process(900, "pbs_mom", "65536");
    host.file("/proc/900/status", "State:\tS\nPPid:\t1\nUid:\t0\nGid:\t1000\n");
    started_by(&host, 900, 0);
    assert_eq!(seen().0, FAILS);
    std::fs::remove_file(host.path("root/proc/900/auxv")).unwrap();
    assert_eq!(seen(), before, "its group tells, where nothing else does");
}
