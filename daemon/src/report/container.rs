//! The containers of running jobs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
