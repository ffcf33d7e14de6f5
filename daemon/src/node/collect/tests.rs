use std::path::Path;

use rdma_health_probes::Root;

use super::*;
use crate::node::facts::Hardware;

/// For tests that change the record of devices after the host was read.
pub fn choose_rails_again(hardware: &mut Hardware) {
    let Hardware { devices, library_files: files, seen, lent, .. } = &*hardware;
    let ports = rails::choose(rails::Inventory { devices, files, seen, lent }, None);
    hardware.devices = rails::mark_usable(std::mem::take(&mut hardware.devices), &ports.rails);
    (hardware.rails, hardware.other_ports) = (ports.rails, ports.others);
}

fn host() -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("proc/sys/kernel/hostname", "n004\n"),
        ("proc/sys/fs/nr_open", "1048576\n"),
        ("proc/812/status", "PPid:\t1\nUid:\t0\n"),
        ("proc/812/comm", "sshd\n"),
        ("proc/812/limits", "Max locked memory unlimited unlimited bytes\n"),
        ("sys/class/infiniband/mlx5_0/fw_ver", "28.39.1002\n"),
        ("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n"),
        ("sys/class/infiniband/mlx5_0/ports/1/link_layer", "InfiniBand\n"),
    ] {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    root
}

/// What is read from the host's viewpoint and from a job's, each with the sources that it took.
fn read_both(root: &Path, config: &Config) -> [(Observation, Vec<String>); 2] {
    let roots =
        Roots { rootfs: Root::new(root), procfs: root.join("proc"), sysfs: root.join("sys") };
    let env = ProcessEnv { variables: BTreeMap::new(), ..process_env::read(config, &roots) };
    [Viewpoint::Host, Viewpoint::Job { env: &env, library: None }].map(|viewpoint| {
        let mut observer = Observer::new(config, roots.clone(), None);
        let observation = observer.observe_as(viewpoint, CycleOptions::once(config));
        (observation, observer.log().sources.iter().map(|it| it.name.clone()).collect())
    })
}

#[test]
fn a_job_sees_the_hosts_devices_and_reads_no_launcher() {
    let [(host, _), (job, sources)] = read_both(host().path(), &Config::default());
    let seen = |observation: &Observation| {
        let Facts { host, hardware, .. } = &observation.facts;
        let rails = Vec::from_iter(hardware.rails.iter().map(|rail| rail.name()));
        (host.nr_open.clone(), format!("{:?}", hardware.devices), rails)
    };
    assert_eq!(seen(&job), seen(&host));
    assert_eq!(job.facts.hardware.usable().count(), 1);
    assert!(host.launchers.iter().any(Found::is_there) && job.launchers.is_empty());
    assert_eq!(sources, ["host", "sysfs", "nccl_conf", "ucx_conf", "wiring"]);
}

#[test]
fn an_unreadable_port_leaves_a_gap_from_both_viewpoints() {
    let root = host();
    std::fs::write(root.path().join("sys/class/infiniband/mlx5_0/ports/1/state"), "").unwrap();
    for (observation, _) in read_both(root.path(), &Config::default()) {
        assert!(observation.facts.hardware.devices.gap.is_some());
    }
}
