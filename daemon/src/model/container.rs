//! Processes in containers, and devices that containers have taken.

use rdma_health_probes::containers::{Container, Privileges, Runtime};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::reading::Reading;

/// Where a process runs, if not on the host itself.
#[derive(Clone, Debug)]
pub struct Contained {
    /// Empty where only its pid namespace shows that there is one.
    pub container: Container,
    /// `NAMESPACE/NAME`.
    pub pod_name: Option<String>,
    pub privileges: Reading<Privileges>,
}

impl Contained {
    pub const fn is_pod(&self) -> bool {
        self.container.pod_uid.is_some()
    }

    /// Whether it may be a daemon of the node's. Those need privileges that a user's container lacks.
    pub fn may_serve_node(&self) -> bool {
        !self.privileges.is_known_to(|it| !it.administers)
    }

    /// Whether it is one: a cluster lets only its own pods be privileged.
    pub fn serves_node(&self) -> bool {
        self.is_pod() && self.privileges.is_known_to(|it| it.administers)
    }

    pub fn of_job(&self, pid: u32, ipc_lock: bool, hide_names: bool) -> JobContainer {
        JobContainer {
            pid,
            runtime: self.container.runtime.map(Runtime::name).map(Into::into),
            id: self.container.id.clone(),
            pod_uid: self.container.pod_uid.clone(),
            pod: self.pod_name.clone().filter(|_| !hide_names),
            ipc_lock,
            user_namespace: self.privileges.for_display().map(|it| it.user_namespace),
        }
    }
}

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

/// A device that works for another network namespace, so that the host cannot judge it.
#[derive(Clone, Debug, PartialEq)]
pub struct Lent {
    /// Its key in the record of devices, or else its name.
    pub device: String,
    pub evidence: &'static str,
    pub virtual_function: bool,
}
