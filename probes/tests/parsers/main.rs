//! Properties of the parsers: what a generator writes is read back, however it is laid out.

mod execd_params;
mod kernel_log;
mod layout;
mod library_conf;
mod limits_conf;
mod netlink;
mod rtnetlink;
mod slurm_conf;
mod sshd_config;

use proptest::test_runner::{Config, RngSeed};
use rdma_health_probes::Root;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn with_files<T>(files: &[(&str, &str)], read: impl FnOnce(&Root) -> T) -> T {
    let directory = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = directory.path().join(path.trim_start_matches('/'));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    read(&Root::new(directory.path()))
}
