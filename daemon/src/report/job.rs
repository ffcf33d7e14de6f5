//! Running processes that hold RDMA resources.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Limits;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Job {
    pub pid: u32,
    pub uid: u32,
    /// The user's name, or `null` if names are withheld.
    pub user: Option<String>,
    /// The process's name, or `null` if names are withheld.
    pub process: Option<String>,
    /// The scheduler whose job the process belongs to, if any.
    pub launcher: Option<String>,
    pub job_id: Option<String>,
    /// The limits that the running process has.
    pub limits: Limits,
    pub pinned_bytes: Option<u64>,
    pub open_files: Option<u64>,
    pub mappings: Option<u64>,
    /// The RDMA objects that the process holds, by kind, summed over all devices.
    pub objects: BTreeMap<String, u64>,
}
