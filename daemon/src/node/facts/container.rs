//! Processes in containers, and devices that containers have taken.

use rdma_health_probes::containers::{Container, Privileges};

use super::reading::Reading;
use crate::report::JobContainer;

/// The container that a process runs in.
#[derive(Clone, Debug)]
pub struct Contained {
    /// Empty if only the pid namespace of the process shows that there is a container.
    pub container: Container,
    /// The Kubernetes pod, as `NAMESPACE/NAME`.
    pub pod_name: Option<String>,
    pub privileges: Reading<Privileges>,
}

impl Contained {
    pub const fn is_pod(&self) -> bool {
        self.container.pod_uid.is_some()
    }

    /// Whether the process may be one of the node's daemons, which need privileges that a user's
    /// container lacks.
    pub fn may_serve_node(&self) -> bool {
        !self.privileges.is_known_to(|it| !it.administers)
    }

    /// Whether the process is in a privileged pod, and so is taken for a node daemon, not a job.
    pub fn serves_node(&self) -> bool {
        self.is_pod() && self.privileges.is_known_to(|it| it.administers)
    }

    pub fn of_job(&self, pid: u32, ipc_lock: bool, hide_names: bool) -> JobContainer {
        JobContainer {
            pid,
            runtime: self.container.runtime.map(|it| it.to_string()),
            id: self.container.id.clone(),
            pod_uid: self.container.pod_uid.clone(),
            pod: self.pod_name.clone().filter(|_| !hide_names),
            ipc_lock,
            user_namespace: self.privileges.for_display().map(|it| it.user_namespace),
        }
    }
}

/// A device that another network namespace has taken, so that the host cannot judge it.
#[derive(Clone, Debug, PartialEq)]
pub struct Lent {
    /// The device's key in `seen.json`, or its name if it has no record.
    pub device: String,
    pub evidence: &'static str,
    pub virtual_function: bool,
}

pub fn is_lent(lent: &[Lent], key: &str) -> bool {
    lent.iter().any(|it| it.device == key)
}
