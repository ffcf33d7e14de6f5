//! The configuration. `docs/configuration.md` and `deploy/config.toml` describe every key.

mod fabric;
pub mod hooks;
mod load;
mod values;

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::report::{Finding, Role};
use crate::units::hostlist::Hostlist;
pub use fabric::{LinkLayer, Links, Models, PortPattern};
pub use load::{DEFAULT_FILE, Extension, MAX_FILE_MIB};
pub use values::{Bytes, PathKind, Pattern, Trials, class_hosts, version};

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub cluster: Option<String>,
    #[serde(deserialize_with = "values::roles")]
    pub roles: Option<Vec<Role>>,
    #[serde(deserialize_with = "crate::units::duration::deserialize")]
    pub interval: Duration,
    #[serde(deserialize_with = "crate::units::duration::deserialize")]
    pub source_timeout: Duration,
    #[serde(deserialize_with = "values::keyword")]
    pub trials: Trials,
    #[serde(deserialize_with = "crate::units::duration::deserialize")]
    pub trial_interval: Duration,
    #[serde(deserialize_with = "crate::units::duration::deserialize")]
    pub trial_timeout: Duration,
    #[serde(deserialize_with = "crate::units::duration::deserialize")]
    pub boot_grace: Duration,
    pub required_memlock: Option<Bytes>,
    pub required_memlock_per_device: Bytes,
    pub required_nofile: u64,
    pub job_launchers: Vec<String>,
    pub show_names_on_tcp: bool,
    pub devices: Devices,
    rails: Option<Vec<PortPattern>>,
    pub links: Links,
    pub preflight: Preflight,
    /// The tables that launchers read themselves, such as `[slurm]`, by name.
    #[serde(skip)]
    sections: BTreeMap<String, config::Value>,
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
            rails: None,
            links: Links::default(),
            preflight: Preflight::default(),
            sections: BTreeMap::new(),
            launchers: Vec::new(),
            classes: Vec::new(),
            silences: Vec::new(),
        }
    }
}

impl Config {
    pub fn has_section(&self, name: &str) -> bool {
        self.sections.contains_key(name)
    }

    /// A launcher's table, or the defaults if there is none.
    pub fn section<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, String> {
        let table = self.sections.get(name).cloned();
        table.map_or(Ok(T::default()), |it| it.try_deserialize().map_err(|error| error.to_string()))
    }

    /// Like [`Self::section`], for a table that loading has already checked.
    pub fn checked_section<T: DeserializeOwned + Default>(&self, name: &str) -> T {
        self.section(name).expect("loading has checked every table")
    }

    /// The roles of the host's class, or else the top-level `roles`.
    pub fn declared_roles<'a>(&'a self, class: Option<&'a Class>) -> Option<&'a Vec<Role>> {
        class.and_then(|class| class.roles.as_ref()).or(self.roles.as_ref())
    }

    /// The rails of the class, or else the top-level `rails`.
    pub fn listed_rails<'a>(&'a self, class: Option<&'a Class>) -> Option<&'a [PortPattern]> {
        class.and_then(|class| class.rails.as_deref()).or(self.rails.as_deref())
    }

    /// The first class that lists the host.
    pub fn class_of(&self, host: &str) -> Option<&Class> {
        self.classes.iter().find(|class| class.hosts.contains(host))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Devices {
    /// An empty list includes every device.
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
pub struct Preflight {
    /// The users besides root whose runs confirm and clear a blame.
    pub trusted_users: Vec<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AddedLauncher {
    pub name: String,
    pub process: Option<String>,
    pub unit: Option<String>,
    /// Whether users run this launcher themselves. Otherwise only root's processes count.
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
    pub rails: Option<Vec<PortPattern>>,
    pub model: Option<Models>,
    pub min_firmware: Option<String>,
    /// The RDMA MTU (256 to 4096), not the MTU of the network interface.
    pub mtu: Option<u32>,
    #[serde(default, deserialize_with = "values::some_keyword")]
    pub link_layer: Option<LinkLayer>,
}

impl Class {
    /// How many ports must be active: `active_ports`, or else 1 if the class describes its rails.
    pub fn required_ports(&self) -> usize {
        let states_a_rail = self.rate_gbps.is_some()
            || self.model.is_some()
            || self.min_firmware.is_some()
            || self.mtu.is_some()
            || self.link_layer.is_some()
            || self.rails.as_ref().is_some_and(|rails| !rails.is_empty());
        self.active_ports.unwrap_or(states_a_rail.into())
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Silence {
    pub code: Option<String>,
    pub launcher: Option<String>,
    pub device: Option<Pattern>,
    #[serde(default, deserialize_with = "values::some_hostlist")]
    pub hosts: Option<Hostlist>,
    #[serde(default, deserialize_with = "values::some_date")]
    pub until: Option<SystemTime>,
}

impl Silence {
    pub fn is_in_force(&self, host: Option<&String>, now: SystemTime) -> bool {
        self.hosts.as_ref().is_none_or(|hosts| host.is_some_and(|host| hosts.contains(host)))
            && self.until.is_none_or(|until| now < until)
    }

    /// Whether the finding matches every field that is set in this `[[silence]]` entry.
    pub fn covers(&self, finding: &Finding) -> bool {
        self.code.as_ref().is_none_or(|code| code == finding.code.as_str())
            && (self.launcher.is_none() || self.launcher == finding.launcher)
            && self.device.as_ref().is_none_or(|pattern| {
                finding.device.as_ref().is_some_and(|device| pattern.matches(device))
            })
    }
}
