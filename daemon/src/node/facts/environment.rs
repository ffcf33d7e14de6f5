//! What a job has to work with, whether that was predicted from a launcher or measured in a process.

use rdma_health_probes::Location;
use rdma_health_probes::cgroup::RdmaLimit;
use rdma_health_probes::processes::Process;

use super::chain::{Chain, Chains, Remedy};
use super::reading::Reading;
use crate::report::Fix;

#[derive(Clone, Debug)]
pub struct Environment {
    pub limits: Chains,
    /// Whether CAP_IPC_LOCK exempts the job from its memlock limit.
    pub ipc_lock: bool,
    /// The rdma limits of the job's control group and of that group's ancestors.
    pub cgroup_limits: Reading<Vec<RdmaLimit>>,
    pub barriers: Reading<Vec<Barrier>>,
    /// Why the job would not be started at all.
    pub refusal: Option<Refusal>,
}

/// A setting of a systemd unit that keeps the unit's processes from opening the devices.
#[derive(Clone, Debug)]
pub struct Barrier {
    pub unit: String,
    pub at: Location,
    /// What the setting does, as the rest of a sentence that begins with the unit's name.
    pub effect: &'static str,
    /// The lines of a drop-in that would remove the barrier.
    pub cure: &'static [&'static str],
}

#[derive(Clone, Debug)]
pub struct Refusal {
    pub why: String,
    pub fix: Fix,
}

impl Environment {
    pub fn with(limits: Chains) -> Self {
        let barriers = Reading::Absent("no unit is known".into());
        Self { limits, ipc_lock: false, cgroup_limits: Self::no_cgroup(), barriers, refusal: None }
    }

    pub fn no_cgroup() -> Reading<Vec<RdmaLimit>> {
        Reading::Absent("no control group is known".into())
    }

    /// The environment of a running process. `source` is named as the origin of each limit.
    pub fn measured(process: &Process, source: &str) -> Self {
        let limits = Chains::from_fn(|resource| {
            let mut chain = Chain::default();
            chain.set(source, None, process.limits[resource], Remedy::Process);
            chain.name_pid(process.pid);
            chain
        });
        Self { ipc_lock: process.ipc_lock, ..Self::with(limits) }
    }
}
