//! Daemons in containers, and devices that containers have taken.

use super::{ACTIVE, commands, debian, job_memlock, named, slurm_node, verdict};
use crate::host::Host;

const PRIVILEGED: &str = "000001ffffffffff";
const DOCKERS_DEFAULT: &str = "00000000a80425fb";
const POD: &str = "/kubepods.slice/kubepods-pod0f1e2d3c_4b5a_6978_8796_a5b4c3d2e1f0.slice";

/// Adds a root process with 64 KiB of memlock, in a container that shares the host's PID namespace.
fn contained(host: &Host, pid: u32, name: &str, parent_group: &str, capabilities: &str) {
    host.process(pid, name, "65536");
    let masks = format!("CapEff:\t{capabilities}\nCapBnd:\t{capabilities}\n");
    host.file(
        &format!("/proc/{pid}/status"),
        &format!("PPid:\t1\nUid:\t0\nNSpid:\t{pid}\n{masks}"),
    );
    let group = format!("0::{parent_group}/docker-{}.scope\n", "a".repeat(64));
    host.file(&format!("/proc/{pid}/cgroup"), &group);
    host.file(&format!("/proc/{pid}/root/etc/slurm/slurm.conf"), "ClusterName=inside\n");
}

#[test]
fn a_users_container_changes_nothing_whatever_it_is_called() {
    let stopped = slurm_node("unlimited", "LimitMEMLOCK=infinity", "ClusterName=host\n");
    std::fs::remove_dir_all(stopped.path("root/proc/812")).unwrap();
    for host in [debian(), stopped] {
        let summary = || {
            let [mut all, asked] = [&[][..], &["--launcher=slurm"]].map(|it| host.report(it));
            (verdict(&all), verdict(&asked), ["roles", "launchers"].map(|it| all[it].take()))
        };
        let before = summary();
        for parent_group in ["/system.slice", POD, &format!("/../..{POD}")] {
            for (pid, name) in (2000..).zip(["slurmd", "sshd", "containerd", "sge_execd"]) {
                contained(&host, pid, name, parent_group, DOCKERS_DEFAULT);
            }
            assert_eq!(summary(), before, "{parent_group}");
        }
        contained(&host, 2000, "slurmd", POD, PRIVILEGED);
        host.file("/proc/2000/uid_map", "0 100000 65536\n");
        assert_eq!(summary(), before, "in a user namespace");
    }
}

#[test]
fn a_slurmd_in_a_privileged_pod_is_the_nodes() {
    let host = debian();
    host.file("/lib/systemd/system/slurmd.service", "[Service]\nLimitMEMLOCK=infinity\n");
    contained(&host, 2000, "slurmd", POD, PRIVILEGED);
    // Slurm knows this node by the pod's name, worker-0, and not by the host's name, n004.
    let conf =
        "ClusterName=inside\nNodeName=worker-0\nNodeName=n004\nPartitionName=a Nodes=worker-0\n";
    host.file("/proc/2000/root/etc/slurm/slurm.conf", conf);
    let report = host.report(&[]);
    assert_eq!(verdict(&report), "fail, fail memlock_low node");
    assert_eq!((&report["cluster"], &report["roles"][0]), (&"inside".into(), &"compute".into()));
    assert_eq!(commands(&report, "memlock_low"), ["prlimit --pid 2000 --memlock=unlimited"]);
    let fix = named(&report["findings"], "code", "memlock_low")["fix"].to_string();
    assert!(fix.contains("entry point") && !fix.contains("systemd"), "{fix}");
    assert!(
        named(&report["launchers"], "name", "slurm")["next_start"]["memlock"]["soft"].is_null()
    );

    std::fs::remove_dir_all(host.path("root/proc/2000/root")).unwrap();
    host.file("/etc/slurm/slurm.conf", "ClusterName=host\n");
    let report = host.report(&[]);
    assert_eq!(
        (&report["status"], &*job_memlock(&report, "slurm")),
        (&"unknown".into(), "null/null")
    );
}

#[test]
fn a_roce_card_whose_interface_a_pod_has_is_no_dead_rail() {
    let host = debian();
    std::fs::remove_dir_all(host.path("root/sys/class/infiniband")).unwrap();
    host.write("config.toml", "rails = ['mlx5_1']");
    let pci = host.device("mlx5_1", "0000:20:00.0", ACTIVE);
    let port = "/sys/class/infiniband/mlx5_1/ports/1";
    host.file(&format!("{port}/link_layer"), "Ethernet\n");
    host.file(&format!("{port}/gids/0"), "0000:0000:0000:0000:0000:0000:0000:0000\n");
    assert_eq!(host.report(&[])["status"], "fail", "it has no interface anywhere");

    std::fs::create_dir(host.path(&format!("root{pci}/net"))).unwrap();
    let report = host.report(&[]);
    assert_eq!(verdict(&report), "ok");
    named(&report["findings"], "code", "device_in_container");
}
