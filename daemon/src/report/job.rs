//! Running processes that hold RDMA resources, and their containers.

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

/// The container of one of the report's `jobs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobContainer {
    pub pid: u32,
    /// The container runtime, by its launcher's name. This field, `id` and `pod_uid` are `null` if
    /// unknown.
    pub runtime: Option<String>,
    pub id: Option<String>,
    pub pod_uid: Option<String>,
    /// The pod, as `NAMESPACE/NAME`. `null` if it is unknown, or if names are withheld.
    pub pod: Option<String>,
    /// Whether CAP_IPC_LOCK exempts the process from its memlock limit.
    pub ipc_lock: bool,
    /// Whether the process is in a user namespace of its own, where CAP_IPC_LOCK does not lift the
    /// limit.
    pub user_namespace: Option<bool>,
}

impl std::fmt::Display for JobContainer {
    /// Shortens an id to 12 characters, as the runtimes do.
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        if let Some(pod) = self.pod.as_ref().or(self.pod_uid.as_ref()) {
            return write!(f, "pod {pod}");
        }
        f.write_str(self.runtime.as_deref().unwrap_or("container"))?;
        self.id.as_ref().map_or(Ok(()), |id| write!(f, " {id:.12}"))
    }
}
