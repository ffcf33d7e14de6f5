//! Devices, and the trials that ran on them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::words;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Device {
    pub name: String,
    pub driver: Option<String>,
    pub firmware: Option<String>,
    /// The chip, such as `MT4129`, or else the PCI vendor and device ids.
    pub model: Option<String>,
    pub board_id: Option<String>,
    pub node_guid: Option<String>,
    pub description: Option<String>,
    pub pci_address: Option<String>,
    pub pcie: Option<PcieLink>,
    pub virtual_function: bool,
    /// True for a PCI function that manages an NVLink switch and carries no jobs' traffic.
    pub management: bool,
    /// Whether jobs are expected to use the device. If so, trials run on it and it counts towards
    /// the required memlock.
    pub usable: bool,
    /// The device's maximums from `ibv_query_device`, under its field names: `max_cq`, `max_cqe`,
    /// `max_mr_size` and so on.
    pub caps: BTreeMap<String, u64>,
    /// Objects in use, as `rdma resource` names them: `pd`, `cq`, `qp`, `mr`, `ctx` and so on.
    pub in_use: BTreeMap<String, u64>,
    /// True where objects can exist that the kernel does not count (DEVX on mlx5).
    pub in_use_is_lower_bound: bool,
    /// Free user contexts, on hfi1 and qib.
    pub free_contexts: Option<u64>,
    /// The processes that hold the most objects; at most five.
    pub holders: Vec<Holder>,
    pub ports: Vec<Port>,
    /// The trial that ran under the highest memlock limit, which best shows what the device itself
    /// allows.
    pub trial: Option<Trial>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PcieLink {
    pub width: Option<u32>,
    /// The greatest width that both the card and its slot allow.
    pub max_width: Option<u32>,
    /// The link's speed, in gigatransfers per second.
    pub speed: Option<f64>,
    pub max_speed: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Holder {
    pub pid: u32,
    pub objects: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Port {
    pub number: u32,
    /// `down`, `init`, `armed`, `active`, `active_defer` or `unknown`.
    pub state: String,
    pub physical_state: Option<String>,
    /// `infiniband`, `ethernet` or another.
    pub link_layer: Option<String>,
    pub rate_gbps: Option<f64>,
}

/// What one trial did on one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Trial {
    pub device: String,
    pub result: TrialResult,
    /// The step at which the trial stopped: `list`, `open`, `pd`, `cq`, `qp`, `rtr`, `map` or `mr`.
    pub step: Option<String>,
    pub errno: Option<String>,
    /// The bytes that the trial had pinned when it ended, on this device and on the devices tried
    /// earlier.
    pub pinned_bytes: Option<u64>,
    /// Why the trial was skipped or gave no answer.
    pub reason: Option<String>,
    /// The time from the trial to the report's `collected_at`.
    pub age_seconds: Option<u64>,
}

words! {
    TrialResult {
        Ok = "ok",
        Fail = "fail",
        Skipped = "skipped",
        Timeout = "timeout",
        Crashed = "crashed",
        _ => Unknown = "unknown"
    }
}
