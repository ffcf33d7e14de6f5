//! The configuration of rails and their links.

use std::collections::BTreeMap;
use std::time::Duration;

use rdma_health_probes::pci::AER_COUNTERS;
use serde::Deserialize;
use strum::{EnumString, IntoStaticStr, VariantNames};

use super::Pattern;
use super::load::require;

/// `DEVICE[:PORT]`, where the device is a shell pattern.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct PortPattern {
    pub written: String,
    device: Pattern,
    port: Option<u32>,
}

impl PortPattern {
    pub fn matches(&self, device: &str, port: u32) -> bool {
        self.device.matches(device) && self.port.is_none_or(|wanted| wanted == port)
    }
}

impl TryFrom<String> for PortPattern {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let problem = || {
            format!(
                "{written:?}: give each rail as an item of its own, such as \"mlx5_0:1\" or \"mlx5_[0-7]\""
            )
        };
        let (device, port) = match written.split_once(':') {
            Some((device, port)) => {
                (device, Some(port.parse().ok().filter(|&it| it > 0).ok_or_else(problem)?))
            }
            None => (written.as_str(), None),
        };
        if device.is_empty() || device.starts_with(['^', '=']) || device.contains([',', ' ']) {
            return Err(problem());
        }
        Ok(Self { device: device.to_owned().try_into()?, port, written })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum LinkLayer {
    Infiniband,
    Ethernet,
}

impl LinkLayer {
    /// The link layer's spelling in a report.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The device model that a class requires, or a list of the models that it accepts.
#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = "a model such as \"MT4129\", or a list of them")]
pub enum Models {
    One(String),
    Any(Vec<String>),
}

impl Models {
    pub fn all(&self) -> &[String] {
        match self {
            Self::One(model) => std::slice::from_ref(model),
            Self::Any(models) => models,
        }
    }
}

/// How many flaps and errors within `window` make a link bad. 0 turns a threshold off.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Links {
    #[serde(deserialize_with = "crate::units::duration::deserialize")]
    pub window: Duration,
    pub warn_flaps: u64,
    pub fail_flaps: u64,
    warn_errors: BTreeMap<String, u64>,
}

impl Default for Links {
    fn default() -> Self {
        Self {
            window: Duration::from_secs(3600),
            warn_flaps: 3,
            fail_flaps: 5,
            warn_errors: BTreeMap::new(),
        }
    }
}

const WARN_ERRORS: [(&str, u64); 10] = [
    ("symbol_error", 120),
    ("link_error_recovery", 10),
    ("port_rcv_errors", 1000),
    ("local_link_integrity_errors", 1),
    ("excessive_buffer_overrun_errors", 1),
    ("rx_crc_errors", 120),
    (AER_COUNTERS[0], 120),
    (AER_COUNTERS[1], 1),
    (AER_COUNTERS[2], 1),
    // This threshold is high because scripts that tune an interface drop the carrier a few times.
    ("carrier_down_count", 30),
];

impl Links {
    /// The stored record of a rail keeps this many flaps, so no threshold can be higher.
    pub const MAX_FLAPS: u64 = 100;

    pub fn warn_errors(&self, counter: &str) -> Option<u64> {
        let usual = WARN_ERRORS.iter().find(|(name, _)| *name == counter).map(|it| it.1);
        self.warn_errors.get(counter).copied().or(usual).filter(|&threshold| threshold > 0)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let names = WARN_ERRORS.map(|(name, _)| name);
        if let Some(name) = self.warn_errors.keys().find(|name| !names.contains(&name.as_str())) {
            return Err(format!("links.warn_errors: {name:?} is not one of {}", names.join(", ")));
        }
        let window_fits = (1..=7 * 24 * 3600).contains(&self.window.as_secs());
        require(window_fits, "links.window must be between 1s and 7d")?;
        let flaps_fit = self.warn_flaps.max(self.fail_flaps) <= Self::MAX_FLAPS;
        require(flaps_fit, &format!("links: a threshold of flaps is {} at most", Self::MAX_FLAPS))
    }
}
