//! The options that say where the host's files are.

use std::path::PathBuf;

use rdma_health_probes::{Root, Roots};

use crate::error::Failure;

#[derive(Debug, clap::Args)]
pub struct PathArgs {
    /// Where the host's / is
    #[arg(long = "path.rootfs", value_name = "DIRECTORY", default_value = "/")]
    rootfs: PathBuf,
    /// Where the host's /proc is
    #[arg(long = "path.procfs", value_name = "DIRECTORY", default_value = "/proc")]
    procfs: PathBuf,
    /// Where the host's /sys is; with a copy, trials and access checks are skipped
    #[arg(long = "path.sysfs", value_name = "DIRECTORY", default_value = "/sys")]
    sysfs: PathBuf,
}

impl PathArgs {
    pub fn roots(&self) -> Result<Roots, Failure> {
        let directory = |option: &str, path: &PathBuf| {
            let found = path.read_dir().and_then(|_| path.canonicalize());
            found.map_err(|error| {
                Failure::Usage(format!("--path.{option}: {}: {error}", path.display()))
            })
        };
        let rootfs = directory("rootfs", &self.rootfs)?;
        let procfs = directory("procfs", &self.procfs)?;
        let sysfs = directory("sysfs", &self.sysfs)?;
        Ok(Roots { rootfs: Root::beside(rootfs, &procfs), procfs, sysfs })
    }
}
