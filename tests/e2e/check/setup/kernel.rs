//! Modules, memory and permissions.

use super::*;

#[test]
fn a_missing_rdma_ucm_warns_unless_the_kernel_will_load_it() {
    let start = || {
        let host = with_cards(1);
        host.file("/proc/misc", "235 autofs\n");
        host.file("/proc/sys/kernel/osrelease", "6.1.0-18-amd64\n");
        host
    };
    fn blacklist(host: &Host) {
        host.file("/etc/modprobe.d/cis.conf", "# CIS\nblacklist rdma_ucm\n");
    }
    assert_grades(
        "rdma_cm_missing",
        start,
        &[
            ("loaded", "", |host| host.file("/proc/misc", " 58 rdma_cm\n235 autofs\n")),
            ("on demand", "info", |_| ()),
            ("an old kernel", "warn", |host| host.file("/proc/sys/kernel/osrelease", "4.19.0\n")),
            ("locked", "warn", |host| host.file("/proc/sys/kernel/modules_disabled", "1\n")),
            ("containers", "warn", |host| {
                host.service(950, "dockerd", "unlimited", "docker.service", "")
            }),
            ("blacklisted", "warn", blacklist),
        ],
    );
    let host = start();
    blacklist(&host);
    assert_eq!(
        commands(&host.report(&[]), "rdma_cm_missing")[..2],
        ["sed -i --follow-symlinks '2s/^/#/' /etc/modprobe.d/cis.conf", "modprobe rdma_ucm"]
    );
}

#[test]
fn free_cma_beyond_its_total_is_memory_of_a_kexec_handover() {
    for (host, total, free, expected) in [
        (gpu_node(), 32_768, 9_751_000, "warn"),
        (gpu_node(), 32_768, 32_768, ""),
        (with_cards(1), 0, 9_751_000, "info"),
    ] {
        let memory = format!("MemTotal: 127000000 kB\nCmaTotal: {total} kB\nCmaFree: {free} kB\n");
        host.file("/proc/meminfo", &memory);
        assert_eq!(grades(&host, "memory_unpinnable"), expected, "{total} {free}");
    }
}

#[test]
fn yama_is_mentioned_only_under_efa() {
    for (driver, scope, expected) in [("efa", 1, "info"), ("efa", 0, ""), ("mlx5_core", 1, "")] {
        let host = with_driver(driver);
        host.file("/proc/sys/kernel/yama/ptrace_scope", &format!("{scope}\n"));
        assert_eq!(grades(&host, "ptrace_restricted"), expected, "{driver} {scope}");
    }
}
