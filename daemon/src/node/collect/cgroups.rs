//! The limits of the rdma controller over each launcher's jobs, and over our own trials.

use rdma_health_probes::{Fault, Roots, cgroup, processes};

use super::timed_reader::TimedReader;
use crate::node::facts::Proof;
use crate::node::launchers::Found;

pub fn read(reader: &mut TimedReader, launchers: &mut [Found], proof: &mut Proof) {
    for found in launchers.iter_mut().filter(|found| found.is_there()) {
        let moved = found.launcher.job_cgroup();
        let own = match (found.presence.daemons.first(), &found.presence.unit) {
            (Some(daemon), _) => daemon.process.cgroup.rdma.clone(),
            (None, unit) => unit.as_ref().map(|unit| format!("/system.slice/{unit}")),
        };
        let is_stopped = found.presence.daemons.is_empty();
        found.cgroup_limits =
            reader.sources().read_part("cgroup", &found.presence.name, move |roots| {
                // Under version 1, neither systemd nor a scheduler manages the rdma hierarchy.
                let group = match cgroup::uses_version_2(&roots.sysfs)? {
                    true => moved.map(Into::into).or(own),
                    false => own.filter(|_| !is_stopped),
                };
                group.map_or(Ok(Vec::new()), |group| cgroup::rdma_limits(&roots.sysfs, &group))
            });
    }
    if reader.roots.sysfs_is_live() {
        proof.own_cgroup_limits = reader.sources().read("cgroup", own_limits).into();
    }
}

fn own_limits(roots: &Roots) -> Result<Vec<cgroup::RdmaLimit>, Fault> {
    let own = processes::inspect("/proc".as_ref(), std::process::id())?;
    own.cgroup.rdma.map_or(Ok(Vec::new()), |group| cgroup::rdma_limits(&roots.sysfs, &group))
}
