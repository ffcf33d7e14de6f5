//! The containers of running jobs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The container of one of the report's `jobs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct JobContainer {
    pub pid: u32,
    /// As the launcher is named. `null` where it is not known, as are the next two.
    pub runtime: Option<String>,
    pub id: Option<String>,
    pub pod_uid: Option<String>,
    /// `NAMESPACE/NAME`. `null` also where names are withheld.
    pub pod: Option<String>,
    /// Whether CAP_IPC_LOCK frees it of its memlock limit.
    pub ipc_lock: bool,
    /// Whether it is in another user namespace than the host's, where no capability does that.
    pub user_namespace: Option<bool>,
}

impl std::fmt::Display for JobContainer {
    /// With as much of an id as the runtimes print.
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        if let Some(pod) = self.pod.as_ref().or(self.pod_uid.as_ref()) {
            return write!(f, "pod {pod}");
        }
        f.write_str(self.runtime.as_deref().unwrap_or("container"))?;
        self.id.as_ref().map_or(Ok(()), |id| write!(f, " {id:.12}"))
    }
}
