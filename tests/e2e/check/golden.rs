//! Compares whole outputs with the files in `golden/`. `UPDATE_GOLDEN=1 cargo test` rewrites them.

use std::path::Path;

use super::{ACTIVE, debian};
use crate::host::Host;

/// Grid Engine as Debian installs it, beside a limits.conf that says unlimited.
fn host() -> Host {
    let host = debian();
    host.device("mlx5_1", "0000:20:00.0", ACTIVE);
    host.file("/proc/misc", " 58 rdma_cm\n");
    std::fs::create_dir_all(host.path("root/sys/bus/pci/devices")).unwrap();
    host.service(911, "sge_execd", "8388608", "gridengine-exec.service", "");
    host.write("config.toml", "cluster = 'alpha'\n[sge]\nexecd_params = 'none'\n");
    host
}

/// Compares `text` with a golden file, ignoring times, durations and the version, which vary.
fn assert_golden(name: &str, text: &str) {
    let varies = [
        "\"collected_at\"",
        "\"seconds\"",
        "rdma_health_last_",
        "rdma_health_source_dur",
        "rdma_health_cycles",
    ];
    let kept =
        text.lines().filter(|line| !varies.iter().any(|it| line.trim_start().starts_with(it)));
    let text: String =
        kept.map(|line| line.replace(env!("BUILD_VERSION"), "VERSION") + "\n").collect();
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/e2e/check/golden").join(name);
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(&file, &text).unwrap();
    }
    let golden = std::fs::read_to_string(file).unwrap();
    let first_difference = text.lines().zip(golden.lines()).find(|(ours, kept)| ours != kept);
    assert!(text == golden, "{name} differs: {first_difference:?}");
}

#[test]
fn text() {
    assert_golden("report.txt", &String::from_utf8(host().check(&[]).stdout).unwrap());
}

#[test]
fn json() {
    assert_golden("report.json", &String::from_utf8(host().check(&["--json"]).stdout).unwrap());
}

#[test]
fn metrics() {
    assert_golden("metrics.txt", &host().serve().remote("/metrics").body);
}
