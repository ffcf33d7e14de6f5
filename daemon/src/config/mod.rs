//! The configuration. `docs/configuration.md` and `deploy/config.toml` describe every key.

pub mod hooks;
mod load;
mod values;

use std::time::Duration;

use rdma_health_probes::packages::Version;
use serde::Deserialize;

use crate::launchers;
use crate::model::hostlist::Hostlist;
use crate::model::report::{Finding, Role};
pub use load::DEFAULT_FILE;
pub use values::{Bytes, Pattern, Trials};

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub cluster: Option<String>,
    #[serde(deserialize_with = "values::roles")]
    pub roles: Option<Vec<Role>>,
    #[serde(deserialize_with = "values::duration")]
    pub interval: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub source_timeout: Duration,
    pub trials: Trials,
    #[serde(deserialize_with = "values::duration")]
    pub trial_interval: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub trial_timeout: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub boot_grace: Duration,
    pub required_memlock: Option<Bytes>,
    pub required_memlock_per_device: Bytes,
    pub required_nofile: u64,
    pub job_launchers: Vec<String>,
    pub show_names_on_tcp: bool,
    pub devices: Devices,
    pub slurm: Slurm,
    pub sge: Sge,
    #[serde(rename = "launcher")]
    pub launchers: Vec<AddedLauncher>,
    #[serde(rename = "class")]
    pub classes: Vec<Class>,
    #[serde(rename = "silence")]
    pub silences: Vec<Silence>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            cluster: None,
            roles: None,
            interval: Duration::from_secs(30),
            source_timeout: Duration::from_secs(10),
            trials: Trials::Idle,
            trial_interval: Duration::from_secs(5 * 60),
            trial_timeout: Duration::from_secs(30),
            boot_grace: Duration::from_secs(5 * 60),
            required_memlock: None,
            required_memlock_per_device: Bytes(48 << 20),
            required_nofile: 1024,
            job_launchers: Vec::new(),
            show_names_on_tcp: false,
            devices: Devices::default(),
            slurm: Slurm::default(),
            sge: Sge::default(),
            launchers: Vec::new(),
            classes: Vec::new(),
            silences: Vec::new(),
        }
    }
}

impl Config {
    /// Whether the daemon can be asked about it. `current` is for `check` alone.
    pub fn knows_launcher(&self, name: &str) -> bool {
        name != launchers::CURRENT && launchers::all(self).any(|launcher| launcher.name == name)
    }

    /// The first class that lists the host.
    pub fn class_of(&self, host: &str) -> Option<&Class> {
        self.classes.iter().find(|class| class.hosts.contains(host))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Devices {
    /// Empty is all.
    pub include: Vec<Pattern>,
    pub exclude: Vec<Pattern>,
}

impl Devices {
    pub fn admits(&self, name: &str) -> bool {
        let included = self.include.is_empty() || self.include.iter().any(|it| it.matches(name));
        included && !self.excludes(name)
    }

    pub fn excludes(&self, name: &str) -> bool {
        self.exclude.iter().any(|pattern| pattern.matches(name))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slurm {
    pub conf: Option<String>,
    #[serde(deserialize_with = "values::version")]
    pub version: Option<Version>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sge {
    pub root: Option<String>,
    pub cell: Option<String>,
    pub execd_params: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AddedLauncher {
    pub name: String,
    pub process: Option<String>,
    pub unit: Option<String>,
    /// Whether users run it themselves, as they do mpd.
    #[serde(default)]
    pub any_user: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Class {
    pub name: String,
    #[serde(deserialize_with = "values::hostlist")]
    pub hosts: Hostlist,
    #[serde(default, deserialize_with = "values::roles")]
    pub roles: Option<Vec<Role>>,
    pub required_memlock: Option<Bytes>,
    pub active_ports: Option<usize>,
    pub rate_gbps: Option<f64>,
    #[serde(default)]
    pub gpu_peer_memory: bool,
}

impl Class {
    pub fn required_ports(&self) -> usize {
        self.active_ports.unwrap_or(self.rate_gbps.is_some().into())
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Silence {
    pub code: Option<String>,
    pub launcher: Option<String>,
    pub device: Option<Pattern>,
}

impl Silence {
    /// Every key that is given must match.
    pub fn covers(&self, finding: &Finding) -> bool {
        self.code.as_ref().is_none_or(|code| *code == finding.code)
            && (self.launcher.is_none() || self.launcher == finding.launcher)
            && self.device.as_ref().is_none_or(|pattern| {
                finding.device.as_ref().is_some_and(|device| pattern.matches(device))
            })
    }
}

#[cfg(test)]
mod tests;
