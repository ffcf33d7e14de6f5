//! Running containers, and the devices that they have taken. No rule here fails a node.

use rdma_health_probes::containers::Runtime;

use super::{Case, jobs, limits};
use crate::node::facts::Job;
use crate::node::facts::container::Contained;
use crate::report::{Code, Evidence, Finding, Resource};
use crate::units;
use crate::units::hostlist;

const LISTED: usize = 5;

pub fn running(case: &Case) -> Vec<Finding> {
    low_memlock(case).into_iter().chain(lent(case)).collect()
}

/// Containers whose memlock limit is too low. A runtime gives each container new limits, so the
/// predictions for the schedulers do not cover them.
fn low_memlock(case: &Case) -> Option<Finding> {
    let all = case.facts.jobs.iter().filter_map(|job| Some((job, job.container.as_ref()?)));
    let mut limited: Vec<(&Job, &Contained)> = all
        .filter(|(_, it)| it.is_pod() || it.container.runtime.is_some())
        .filter(|(job, _)| !job.process.ipc_lock)
        .filter(|(job, _)| job.process.limits.memlock.is_below(case.node.required_memlock))
        .collect();
    // The ranks in one container have the same limit, so one of them is enough.
    limited.dedup_by_key(|(job, it)| (it.container.clone(), job.process.limits.memlock));
    let limit = |job: &Job| units::limit(Resource::Memlock, job.process.limits.memlock.soft);
    let &(job, contained) = limited.first()?;
    let privileges = contained.privileges.for_display().filter(|it| it.granted_ipc_lock);
    let capability = match privileges.map(|it| it.user_namespace) {
        Some(true) => " IPC_LOCK does not free it, since it is in a user namespace.",
        Some(false) => " IPC_LOCK does not free it, since that is effective only for root.",
        None => "",
    };
    let summary = format!(
        "The process with {} can pin {}; {}.{capability}",
        jobs::describe(case, job),
        limit(job),
        limits::need(case)
    );
    let advice = match contained.container.runtime {
        _ if contained.is_pod() => {
            "A pod's spec has no ulimits. Raise the container runtime's limit, and recreate the pod."
        }
        Some(Runtime::Containerd) => "Raise containerd's limit, and start the container anew.",
        _ if contained.privileges.is_known_to(|it| it.user_namespace) => {
            "Start the container with `--ulimit memlock=-1:-1`. A rootless one gets no more than \
             the hard limit of its owner's login."
        }
        _ => "Start the container with `--ulimit memlock=-1:-1`.",
    };
    let evidence = limited.iter().take(LISTED);
    let evidence = evidence.map(|(job, _)| Evidence::new(jobs::describe(case, job), limit(job)));
    let finding = Finding::new(Code::ContainerMemlockLow, summary).for_resource(Resource::Memlock);
    Some(finding.with_evidence(evidence).with_advice(advice))
}

fn lent(case: &Case) -> Option<Finding> {
    let lent = Some(&case.hardware.lent).filter(|lent| !lent.is_empty())?;
    let summary = format!(
        "Another network namespace, such as a pod's, has {}, which the host cannot use or check meanwhile.",
        hostlist::fold(lent.iter().map(|it| &it.device))
    );
    let evidence = lent.iter().take(LISTED).map(|it| Evidence::new(&it.device, it.evidence));
    let advice = "Run `rdma-health preflight` in that container to test what it has.";
    Some(Finding::new(Code::DeviceInContainer, summary).with_evidence(evidence).with_advice(advice))
}
