//! The options that say where the host's files and its daemon are.

use std::path::PathBuf;
use std::time::Duration;

use rdma_health_probes::{Root, Roots};

use crate::error::Failure;
use crate::report::notice::Notice;

#[derive(Debug, clap::Args)]
pub struct SocketArg {
    /// The daemon's Unix socket
    #[arg(long = "web.socket", visible_alias = "socket", value_name = "PATH")]
    #[arg(default_value = crate::http::DEFAULT_SOCKET)]
    pub socket: PathBuf,
}

impl SocketArg {
    pub fn tell(&self, notice: &Notice) -> Result<(), Failure> {
        notice.send(&self.socket, Duration::from_secs(10)).map(drop).map_err(Failure::Other)
    }
}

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
    /// The options again, as words for another command line. Defaults are left out.
    pub fn words(&self) -> impl Iterator<Item = String> {
        let all = [
            ("rootfs", &self.rootfs, "/"),
            ("procfs", &self.procfs, "/proc"),
            ("sysfs", &self.sysfs, "/sys"),
        ];
        let given = all.into_iter().filter(|(_, path, default)| path.as_os_str() != *default);
        given.map(|(option, path, _)| format!("--path.{option}={}", path.display()))
    }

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
