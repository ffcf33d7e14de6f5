//! The devices and ports that a node has had. This is the format of `seen.json`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// By device name. A lost device whose name has passed to another is kept as `NAME@ADDRESS`.
pub type Seen = BTreeMap<String, SeenDevice>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SeenDevice {
    pub node_guid: Option<String>,
    pub pci_address: Option<String>,
    /// The ports that were active, and whether each is InfiniBand.
    pub ports: BTreeMap<u32, bool>,
    pub virtual_function: bool,
    /// Whether its product data have never been read, so that it may manage a switch instead.
    pub unconfirmed: bool,
    /// The node that had it, so that a disk image does not pass one node's devices on to others.
    pub host: Option<String>,
}

/// The name that the device of this key last had.
pub fn last_name(key: &str) -> &str {
    key.split_once('@').map_or(key, |(name, _)| name)
}
