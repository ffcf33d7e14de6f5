//! `rdma-health check` on fake hosts, for setups that the soft-RoCE test lab cannot reproduce.

mod containers;
mod devices;
mod distributions;
mod drivers;
mod golden;
mod launchers;
mod layouts;
mod namesakes;
mod rails;
mod rails_text;
mod runtimes;
mod schedulers;
mod setup;
mod silences;

use serde_json::Value;

use crate::host::Host;

const ACTIVE: &str = "4: ACTIVE";

/// Debian 12 with one HCA, and an sshd whose logins have no limit.
fn debian() -> Host {
    let host = Host::new();
    host.file("/proc/sys/kernel/hostname", "n004\n");
    host.file("/proc/uptime", "86400.00 1.00\n");
    host.file("/proc/meminfo", "MemTotal: 268435456 kB\n");
    host.file("/etc/os-release", "ID=debian\nVERSION_ID=\"12\"\n");
    host.file("/etc/passwd", "root:x:0:0::/:/bin/sh\nalice:x:1000:1000::/:/bin/sh\n");
    host.file("/etc/systemd/system.conf", "[Manager]\nDefaultLimitMEMLOCK=8M\n");
    host.process(1, "systemd", "34359738368");
    host.service(700, "sshd", "8388608", "ssh.service", "");
    host.file("/etc/ssh/sshd_config", "UsePAM yes\n");
    host.file("/etc/pam.d/sshd", "session required pam_limits.so\n");
    host.file("/etc/security/limits.conf", "* - memlock unlimited\n");
    host.device("mlx5_0", "0000:10:00.0", ACTIVE);
    host
}

fn slurm_node(memlock: &str, settings: &str, slurm_conf: &str) -> Host {
    let host = debian();
    host.service(812, "slurmd", memlock, "slurmd.service", settings);
    host.file("/etc/slurm/slurm.conf", slurm_conf);
    host
}

/// The status, and then each finding that bears on a status, as `severity code scope`.
fn verdict(report: &Value) -> String {
    let word = |value: &Value| value.as_str().unwrap().to_owned();
    let findings = report["findings"].as_array().unwrap().iter();
    let grave = findings.filter(|it| it["severity"] != "info" || it["leaves_unknown"] == true);
    let lines = grave.map(|it| [&it["severity"], &it["code"], &it["scope"]].map(word).join(" "));
    [word(&report["status"])].into_iter().chain(lines).collect::<Vec<_>>().join(", ")
}

fn named<'a>(list: &'a Value, key: &str, name: &str) -> &'a Value {
    let found = list.as_array().unwrap().iter().find(|item| item[key] == name);
    found.unwrap_or_else(|| panic!("no {name} in {list:#}"))
}

fn job_memlock(report: &Value, launcher: &str) -> String {
    let memlock = &named(&report["launchers"], "name", launcher)["job"]["memlock"];
    format!("{}/{}", memlock["soft"], memlock["hard"]).replace('"', "")
}

fn commands(report: &Value, code: &str) -> Vec<String> {
    let fix = &named(&report["findings"], "code", code)["fix"];
    let all = [&fix["commands"], &fix["restart"]].into_iter().flat_map(|it| it.as_array().unwrap());
    all.map(|command| command.as_str().unwrap().into()).collect()
}
