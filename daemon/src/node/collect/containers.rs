//! Tells the host's own processes from those of containers.

use std::collections::BTreeMap;
use std::path::Path;

use rdma_health_probes::Root;
use rdma_health_probes::containers::{self, Container};
use rdma_health_probes::processes::Process;

use crate::node::facts::Job;
use crate::node::facts::container::Contained;

/// The container that a process runs in, if any. A container that shares the host's pid namespace
/// is recognised by its control group or by the process's ancestors.
pub fn find(
    procfs: &Path,
    process: &Process,
    ancestors: &[Process],
    init: Option<&Process>,
) -> Option<Contained> {
    let by_descent = Container::by_descent(ancestors);
    let container = match Container::by_cgroup(process, init) {
        Some(mut container) => {
            // Prefer the runtime that the cgroup names: CRI-O and Podman both descend from conmon.
            container.runtime = container.runtime.or(by_descent.and_then(|it| it.runtime));
            container
        }
        None if process.contained => by_descent.unwrap_or_default(),
        None => by_descent?,
    };
    let privileges = containers::privileges(procfs, process.pid).into();
    Some(Contained { container, pod_name: None, privileges })
}

pub fn name_pods(root: &Root, jobs: &mut [Job]) {
    let mut names = BTreeMap::new();
    for contained in jobs.iter_mut().filter_map(|job| job.container.as_mut()) {
        let name = names.entry(contained.container.id.clone());
        contained.pod_name = name.or_insert_with(|| contained.container.pod_name(root)).clone();
    }
}
