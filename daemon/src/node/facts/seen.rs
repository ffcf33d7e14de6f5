//! The devices and ports that a node has had. This is the format of `seen.json`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::report::rail::Gid;

/// By device name. A lost device whose name has passed to another is kept as `NAME@ADDRESS`.
pub type Seen = BTreeMap<String, SeenDevice>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SeenDevice {
    pub node_guid: Option<String>,
    pub pci_address: Option<String>,
    /// The ports that were active, and whether each is InfiniBand.
    pub ports: BTreeMap<u32, bool>,
    /// Like `ports`, for ports that are not rails now. They count again if they become rails again.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub former_ports: BTreeMap<u32, bool>,
    pub virtual_function: bool,
    /// True until the card is known to be for jobs, rather than for managing an NVLink switch.
    pub unconfirmed: bool,
    /// The host that wrote the record, so that a record copied in a disk image can be ignored.
    pub host: Option<String>,
    /// Details of each of `ports`. Empty in a record that an older release wrote.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rails: BTreeMap<u32, SeenRail>,
    /// The boot during which the times in `rails` were last checked against the wall clock.
    pub boot: Option<Boot>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Boot {
    pub id: Option<String>,
    /// The time of the boot, in seconds since 1970. It changes only if the wall clock is set.
    pub at: i64,
}

/// Times are in seconds since 1970.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SeenRail {
    /// When the rail was first seen active.
    pub since: u64,
    /// Whether the port looked like an ordinary server's Ethernet port, and so may be no rail.
    pub guessed: bool,
    /// The best rate that the rail has had.
    pub rate_gbps: Option<f64>,
    /// On RoCE, the rail's last address, with its lowest GID index during the boot `boot_id`.
    pub gid: Option<Gid>,
    pub boot_id: Option<String>,
    /// The times of the latest flaps.
    pub flaps: Vec<u64>,
}

/// The device name in a key of [`Seen`], without any `@ADDRESS`.
pub fn last_name(key: &str) -> &str {
    key.split_once('@').map_or(key, |(name, _)| name)
}
