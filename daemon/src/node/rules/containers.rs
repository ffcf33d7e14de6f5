//! Containers that run, and the devices that they have taken. Nothing here fails a node.

use rdma_health_probes::containers::Runtime;

use super::{Case, jobs, limits};
use crate::node::facts::Job;
use crate::node::facts::container::Contained;
use crate::report::{Code, Evidence, Finding, Fix, Resource};
use crate::units;
use crate::units::hostlist;

const LISTED: usize = 5;

pub fn running(case: &Case) -> Vec<Finding> {
    starved(case).into_iter().chain(lent(case)).collect()
}

/// A runtime gives its container new limits, so no scheduler's prediction speaks for it.
fn starved(case: &Case) -> Option<Finding> {
    let all = case.node.facts.jobs.iter().filter_map(|job| Some((job, job.container.as_ref()?)));
    let mut starved: Vec<(&Job, &Contained)> = all
        .filter(|(_, it)| it.is_pod() || it.container.runtime.is_some())
        .filter(|(job, _)| !job.process.ipc_lock)
        .filter(|(job, _)| job.process.limits.memlock.is_below(case.node.required_memlock))
        .collect();
    // The ranks of a container are alike, so one stands for all.
    starved.dedup_by_key(|(job, it)| (it.container.clone(), job.process.limits.memlock));
    let limit = |job: &Job| units::limit(Resource::Memlock, job.process.limits.memlock.soft);
    let &(job, contained) = starved.first()?;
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
    let evidence = starved.iter().take(LISTED);
    let evidence = evidence.map(|(job, _)| Evidence::new(jobs::describe(case, job), limit(job)));
    let finding = Finding::new(Code::ContainerMemlockLow, summary).for_resource(Resource::Memlock);
    Some(finding.with_evidence(evidence).with_fix(Fix::advice(advice)))
}

fn lent(case: &Case) -> Option<Finding> {
    let lent = Some(&case.node.facts.hardware.lent).filter(|lent| !lent.is_empty())?;
    let summary = format!(
        "Another network namespace, such as a pod's, has {}, which the host cannot use or check meanwhile.",
        hostlist::fold(lent.iter().map(|it| &it.device))
    );
    let evidence = lent.iter().take(LISTED).map(|it| Evidence::new(&it.device, it.evidence));
    let advice = "Run `rdma-health preflight` in that container to test what it has.";
    Some(
        Finding::new(Code::DeviceInContainer, summary)
            .with_evidence(evidence)
            .with_fix(Fix::advice(advice)),
    )
}
