//! The limits of the rdma cgroup controller, over each launcher's jobs and over this process.

use rdma_health_probes::cgroup::{self, RdmaLimit};

use super::{TimedReader, process_env};
use crate::node::facts::reading::Reading;
use crate::node::launchers::Found;

pub fn of_launcher(reader: &mut TimedReader, found: &Found) -> Reading<Vec<RdmaLimit>> {
    let of_jobs = found.launcher.job_cgroup();
    let of_daemon = match (found.presence.daemons.first(), &found.presence.unit) {
        (Some(daemon), _) => daemon.process.cgroup.rdma.clone(),
        (None, unit) => unit.as_ref().map(|unit| format!("/system.slice/{unit}")),
    };
    let is_stopped = found.presence.daemons.is_empty();
    reader.sources().read_part("cgroup", &found.presence.name, move |roots| {
        // In cgroup v1 nothing creates rdma groups for units or jobs, so use a running daemon's.
        let group = match cgroup::uses_version_2(&roots.sysfs)? {
            true => of_jobs.map(Into::into).or(of_daemon),
            false => of_daemon.filter(|_| !is_stopped),
        };
        group.map_or(Ok(Vec::new()), |group| cgroup::rdma_limits(&roots.sysfs, &group))
    })
}

pub fn of_this_process(reader: &mut TimedReader) -> Reading<Vec<RdmaLimit>> {
    reader.sources().read("cgroup", |roots| {
        let group = process_env::this_process()?.cgroup.rdma;
        group.map_or(Ok(Vec::new()), |group| cgroup::rdma_limits(&roots.sysfs, &group))
    })
}
