use std::path::Path;

use rdma_health_probes::Root;

use super::*;
use crate::node::facts::Hardware;
use crate::node::launchers::predict::start;
use crate::report::Limit;

/// Chooses the rails anew, for tests that edit `hardware.seen` after the host was read.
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
        ("proc/812/comm", "slurmd\n"),
        ("etc/slurm/slurm.conf", "ClusterName=alpha\n"),
        ("proc/1/status", "PPid:\t0\nUid:\t0\n"),
        ("proc/1/comm", "systemd\n"),
        ("proc/1/limits", "Max locked memory unlimited unlimited bytes\n"),
        ("etc/systemd/system.conf", "[Manager]\nDefaultLimitNOFILE=infinity\n"),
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

/// Reads `root` as the daemon does and as a job does. Each result lists the sources read.
fn read_both(root: &Path, config: &Config) -> [(Observation, Vec<String>); 2] {
    let roots =
        Roots { rootfs: Root::new(root), procfs: root.join("proc"), sysfs: root.join("sys") };
    let env = ProcessEnv { variables: BTreeMap::new(), ..process_env::read(config, &roots) };
    [Viewpoint::Host, Viewpoint::Job { env: &env, library: None }].map(|viewpoint| {
        let mut observer = Observer::new(config, roots.clone(), None);
        let observation = observer.observe_as(viewpoint, CycleOptions::once(config));
        (observation, observer.reader.log.sources.iter().map(|it| it.name.clone()).collect())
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
    assert_eq!(sources, ["host", "sysfs", "nccl_conf", "ucx_conf", "wiring", "setup"]);
}

#[test]
fn an_unreadable_port_leaves_a_gap_from_both_viewpoints() {
    let root = host();
    std::fs::write(root.path().join("sys/class/infiniband/mlx5_0/ports/1/state"), "").unwrap();
    for (observation, _) in read_both(root.path(), &Config::default()) {
        assert!(observation.facts.hardware.devices.gap.is_some());
    }
}

/// Reads the test host with `file` made unreadable.
fn without(file: &str, config: &Config) -> Observation {
    let root = host();
    std::fs::remove_file(root.path().join(file)).unwrap();
    std::fs::create_dir(root.path().join(file)).unwrap();
    let [(observation, _), _] = read_both(root.path(), config);
    observation
}

#[test]
fn a_host_whose_name_is_unreadable_may_be_a_login_node() {
    let config = Config::default();
    let roles = |file| {
        let observation = without(file, &config);
        let node = Node::new(&observation, &config);
        (node.is(Role::Compute), node.role_doubt.is_some())
    };
    assert_eq!(roles("proc/sys/fs/nr_open"), (true, false));
    assert_eq!(roles("proc/sys/kernel/hostname"), (false, true));
}

#[test]
fn a_services_nofile_is_unknown_while_its_ceiling_is_unreadable() {
    let config = Config::default();
    let nofile = |file| {
        let observation = without(file, &config);
        start::defaults_after_reboot(&Node::new(&observation, &config)).nofile.bounds().soft
    };
    assert_eq!(nofile("proc/sys/kernel/hostname"), Some(Limit::Finite(1_048_576)));
    assert_eq!(nofile("proc/sys/fs/nr_open"), None);
}
