//! Running processes that hold RDMA resources, their containers, and the devices that containers
//! have taken. No rule here fails a node.

use rdma_health_probes::containers::Runtime;

use super::{Case, limits};
use crate::node::facts::container::Contained;
use crate::node::facts::{Job, Scheduled, Use};
use crate::report::{Code, Evidence, Finding, Resource, Severity};
use crate::units::{self, hostlist};

const LISTED: usize = 5;
const NEAR: f64 = 0.9;
const MANY_OBJECTS: u64 = 1000;
const TOO_MANY_OBJECTS: u64 = 10_000;
const RISES_OF_A_LEAK: u32 = 5;

pub fn running(case: &Case) -> Vec<Finding> {
    let near = ["memlock", "nofile", "max_map_count"].map(|resource| near_limit(case, resource));
    let others = [many_objects(case), contradicted(case), low_memlock(case), lent(case)];
    near.into_iter().chain(others).flatten().collect()
}

fn describe(case: &Case, job: &Job) -> String {
    let process = &job.process;
    let mut text = format!("pid {} of {}", process.pid, case.user_name(process.uid));
    if let Some(Scheduled { launcher, id: Some(id) }) = &job.scheduled {
        text += &format!(" in {launcher} job {id}");
    }
    if let Some(contained) = &job.container {
        text += &format!(" ({})", contained.of_job(process.pid, process.ipc_lock, case.hide_names));
    }
    text
}

fn near_limit(case: &Case, resource: &'static str) -> Option<Finding> {
    let facts = case.facts;
    let mut near: Vec<(&Job, Use)> = (facts.jobs.iter())
        .flat_map(|job| job.uses(&facts.host).map(move |used| (job, used)))
        .filter(|(_, used)| used.resource == resource && used.share() >= NEAR)
        .collect();
    near.sort_by(|a, b| b.1.share().total_cmp(&a.1.share()));
    let amount = |used: &Use| match resource {
        "memlock" => format!("{} of {}", units::bytes(used.amount), units::bytes(used.limit)),
        _ => format!("{} of {}", used.amount, used.limit),
    };
    let (job, used) = near.first()?;
    let summary = format!(
        "The process with {} has used {} of its {resource} limit; at the limit it fails or hangs.",
        describe(case, job),
        amount(used)
    );
    let advice = match resource {
        "max_map_count" => {
            "Raise vm.max_map_count with sysctl; running jobs get it at once.".into()
        }
        _ => format!(
            "`prlimit --pid PID --{resource}=LIMIT` raises it in a running process. For later jobs, raise the launcher's."
        ),
    };
    let listed = near.iter().take(LISTED);
    let evidence = listed.map(|(job, used)| Evidence::new(describe(case, job), amount(used)));
    let finding = Finding::new(Code::JobNearLimit, summary).with_evidence(evidence);
    Some(Finding { resource: Some(resource.into()), ..finding.with_advice(advice) })
}

fn many_objects(case: &Case) -> Option<Finding> {
    let facts = case.facts;
    let most = |job: &'_ Job| job.objects.iter().map(|(kind, &count)| (count, kind.clone())).max();
    let mut many: Vec<_> = (facts.jobs.iter())
        .filter_map(|job| Some((most(job).filter(|(count, _)| *count >= MANY_OBJECTS)?, job)))
        .collect();
    many.sort_by(|a, b| b.0.cmp(&a.0));
    let is_grave = |((count, kind), job): &((u64, String), &Job)| {
        let caps = facts.hardware.usable().filter_map(|device| device.cap(kind));
        *count >= TOO_MANY_OBJECTS
            || job.rises >= RISES_OF_A_LEAK
            || caps.max().is_some_and(|cap| *count >= cap / 4)
    };
    let amount = |((count, kind), job): &((u64, String), &Job)| {
        let trend = if job.rises >= RISES_OF_A_LEAK { ", and keeps making more" } else { "" };
        format!("{count} {}s{trend}", kind.to_uppercase())
    };
    let grave = many.iter().find(|entry| is_grave(entry));
    let named = grave.or(many.first())?;
    let severity = Severity::warn_if(grave.is_some());
    let summary = format!("The process with {} holds {}.", describe(case, named.1), amount(named));
    let evidence =
        many.iter().take(LISTED).map(|entry| Evidence::new(describe(case, entry.1), amount(entry)));
    let advice = "If it leaks them, end it before the device runs out for every job.";
    let finding = Finding::new(Code::JobHoldsManyObjects, summary).at_most(severity);
    Some(finding.with_evidence(evidence).with_advice(advice))
}

fn contradicted(case: &Case) -> Option<Finding> {
    let required = case.node.required_memlock;
    let contradiction = |job: &Job| {
        let launcher = &job.scheduled.as_ref()?.launcher;
        let chain = &case.ordinary(case.forecast(launcher)?).limits.memlock;
        let (predicted, real) = (chain.bounds(), job.process.limits.memlock);
        predicted.hard.and(predicted.soft).and(real.soft)?;
        let is_too_low = real.is_below(required) && !job.process.ipc_lock;
        // A submitter may send any soft limit, so a different one is reported only if it is too
        // low.
        let soft_differs = real.soft != predicted.soft && (is_too_low || !chain.from_submitter);
        if real.hard == predicted.hard && !soft_differs {
            return None;
        }
        let [real_text, predicted_text] =
            [real, predicted].map(|it| units::bounds(Resource::Memlock, it));
        let severity = Severity::warn_if(is_too_low && !predicted.is_below(required));
        let summary = format!(
            "The process with {} has a memlock limit of {real_text}, where {predicted_text} is predicted.",
            describe(case, job)
        );
        let advice = "The job may have started before a change, set its own limit, got its \
                      submitter's or its user's, or have one that grows with its slots.";
        let finding = Finding::new(Code::PredictionContradicted, summary).at_most(severity);
        Some(finding.for_launcher(launcher).for_resource(Resource::Memlock).with_advice(advice))
    };
    // The ranks of one job have the same limit, so one of them is enough.
    let mut ranks: Vec<&Job> = case.facts.jobs.iter().collect();
    ranks.dedup_by_key(|job| (&job.scheduled, job.process.limits.memlock));
    ranks.into_iter().filter_map(contradiction).min_by_key(|finding| finding.severity)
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
        describe(case, job),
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
    let evidence = evidence.map(|(job, _)| Evidence::new(describe(case, job), limit(job)));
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
