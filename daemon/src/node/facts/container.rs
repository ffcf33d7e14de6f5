//! Processes in containers, and devices that containers have taken.

use rdma_health_probes::containers::{Container, Privileges, Runtime};

use super::reading::Reading;
use crate::report::container::JobContainer;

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

/// A device that works for another network namespace, so that the host cannot judge it.
#[derive(Clone, Debug, PartialEq)]
pub struct Lent {
    /// Its key in the record of devices, or else its name.
    pub device: String,
    pub evidence: &'static str,
    pub virtual_function: bool,
}
