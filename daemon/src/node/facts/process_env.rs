//! The limits and surroundings of the current process, as read by `preflight` and `check`.

use std::collections::BTreeMap;

use rdma_health_probes::cgroup::RdmaLimit;

use super::reading::Reading;
use crate::report::Limits;

#[derive(Clone, Debug)]
pub struct ProcessEnv {
    pub limits: Limits,
    /// Whether CAP_IPC_LOCK exempts the process from its memlock limit.
    pub ipc_lock: bool,
    /// The rdma limits of its control group and of the groups above.
    pub cgroup_limits: Reading<Vec<RdmaLimit>>,
    pub variables: BTreeMap<String, String>,
    pub container: Option<Container>,
    pub wrapper: Option<Wrapper>,
}

/// A container whose runtime gives it limits and a /dev of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Container {
    Pod,
    Other,
}

/// Apptainer or enroot, whose containers keep the limits of the process that starts them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wrapper {
    pub is_enroot: bool,
    /// Whether a minimal /dev stands in for the host's.
    pub has_own_dev: bool,
}

impl ProcessEnv {
    /// Whether the process has only the devices that its container was given.
    pub fn has_own_dev(&self) -> bool {
        self.container.is_some() || self.wrapper.is_some_and(|it| it.has_own_dev)
    }

    /// The value of a variable that is set and not empty.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }
}
