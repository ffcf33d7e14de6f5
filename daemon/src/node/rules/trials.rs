//! Findings for trials (test uses of a device) that gave no answer, or failed despite ample limits.

use rdma_health_probes::FaultKind;
use rdma_health_probes::verbs::Step;

use super::{Case, access, capacity};
use crate::node::facts::Device;
use crate::node::facts::chain::EachChain;
use crate::node::facts::environment::Environment;
use crate::node::facts::trial::{Attempt, Chooser, Errno, Failure, Outcome, Trial};
use crate::node::launchers::predict::{self, Forecast};
use crate::report::{Code, Evidence, Finding, Resource, Scope, Severity};
use crate::units;

const COMPARE_VERSIONS: &str = "Look in the kernel log for the driver, and compare the \
    versions of rdma-core, the driver and the firmware with a node that works.";

pub fn describe(failure: &Failure) -> String {
    format!("{} failed with {}", step_words(failure.step), failure.errno)
}

fn step_words(step: Step) -> &'static str {
    match step {
        Step::List => "listing the devices",
        Step::Open => "opening the device",
        Step::Pd => "allocating a PD",
        Step::Cq => "creating a CQ",
        Step::Qp => "creating a QP",
        Step::Map => "mapping a buffer",
        Step::Mr => "registering an MR",
        Step::Rtr => "taking a QP to RTR",
    }
}

/// The trials that failed under a job's limits, except where the device fails in the same way
/// without those limits.
pub fn failed_under<'a>(
    case: &'a Case,
    environment: &Environment,
) -> impl Iterator<Item = (&'a Trial, &'a Failure)> + use<'a> {
    let (facts, load) = (case.facts, predict::load(case.node, &environment.limits.bounds()));
    facts.hardware.usable().filter_map(move |device| {
        let trial = facts.proof.under(&load?, device.name())?;
        let fails_anyway = facts.proof.of_device(device.name()).and_then(Trial::failure);
        Some((trial, trial.failure().filter(|&failure| fails_anyway != Some(failure))?))
    })
}

pub fn of_launcher(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let unexplained = |(trial, failure): &(&Trial, &Failure)| {
        !trial.load.memlock.is_below(case.node.required_memlock)
            && failure.errno != Errno::TooManyFiles
            && failure.step != Step::Map
            && case.facts.proof.of_device(&trial.device).is_some_and(Trial::passed)
    };
    let finding = |(trial, failure): (&Trial, &Failure)| {
        let (name, what, device) = (forecast.profile.name, describe(failure), &trial.device);
        let summary = format!(
            "Under the limits of {name}, {what} on {device}; without them the trial passes."
        );
        let limits = [Resource::Memlock, Resource::Nofile, Resource::As].map(|it| {
            Evidence::new(it.name(), units::bounds(it, forecast.job.limits[it].bounds()))
        });
        let scope =
            if case.job == Default::default() && trial.idle { Scope::Node } else { Scope::Job };
        Finding::new(Code::TrialFailed, summary)
            .at_most(Severity::fail_if(trial.confirmed))
            .no_wider_than(scope)
            .for_device(&trial.device)
            .at_step(failure.step.name())
            .with_evidence(limits)
            .with_advice("Raise whichever of these limits is finite.")
    };
    failed_under(case, &forecast.job).filter(unexplained).map(finding).collect()
}

pub fn of_devices(case: &Case) -> Vec<Finding> {
    let mut findings = case.each_device(|device| refused(case, device));
    findings.extend(case.hardware.usable().flat_map(|it| refused_at_rtr(case, it)));
    // One trial without an answer is reported, preferably one that names its device and step.
    let unanswered = case.facts.proof.trials.iter().filter_map(unanswered);
    findings.extend(unanswered.min_by_key(|finding| finding.step.is_none()));
    findings
}

fn unanswered(trial: &Trial) -> Option<Finding> {
    let (step, fault) = match &trial.outcome {
        Outcome::Interrupted { step, fault } => (Some(*step), fault),
        Outcome::NotRun(fault) => (None, fault),
        _ => return None,
    };
    let code = if fault.kind == FaultKind::Timeout { Code::TrialStuck } else { Code::TrialCrashed };
    let place = step
        .map_or(String::new(), |step| format!(" while {} on {}", step_words(step), trial.device));
    let summary = format!("Whether the devices work is unknown: {fault}{place}.");
    let advice = "Look in the kernel log for the driver, and see whether `ibv_devinfo` answers. A \
                  device whose firmware hangs needs a reset or a reboot.";
    let finding = Finding::new(code, summary).with_advice(advice);
    Some(match step {
        Some(step) => finding.for_device(&trial.device).at_step(step.name()),
        None => finding,
    })
}

fn refused(case: &Case, device: &Device) -> Option<Finding> {
    let facts = case.facts;
    let trial = facts.proof.of_device(device.name())?;
    let failure = trial.failure().filter(|_| access::obstacle(case, device).is_none())?;
    let (name, what) = (device.name(), describe(failure));
    let severity = Severity::fail_if(trial.confirmed).max(case.severity_on(device));
    let own_limits = facts.proof.own_cgroup_limits.iter();
    let own_limit =
        own_limits.filter(|it| it.device == name).find(|it| capacity::stops_at(it).is_some());
    let own_limit = match (own_limit, &facts.proof.own_cgroup_limits.gap) {
        (Some(limit), _) => Some(format!("is limited by {}", limit.file)),
        (None, unread) => unread.as_ref().map(|fault| format!("may be limited ({fault})")),
    };
    let ran_out =
        failure.errno.means_exhaustion() && !matches!(failure.step, Step::List | Step::Map);
    let finding = match own_limit.filter(|_| failure.errno == Errno::TryAgain) {
        Some(limit) => {
            let summary = format!("The trial cannot prove {name}: its own control group {limit}.");
            Finding::new(Code::TrialFailed, summary).undecided().with_advice(
                "Leave the service room for one context and 64 objects on each device.",
            )
        }
        None if ran_out => capacity::exhausted(case, device, &what, trial.idle),
        None => {
            let summary = format!(
                "On {name}, {what}. The cause is undetermined; limits and access are ruled out."
            );
            let finding = Finding::new(Code::TrialFailed, summary).with_advice(COMPARE_VERSIONS);
            // A trial that cannot map its own buffer says nothing about the device.
            if failure.step == Step::Map { finding.undecided() } else { finding }
        }
    };
    let limit = units::limit(Resource::Memlock, Some(trial.load.memlock));
    let evidence = Evidence::new(format!("trial under a memlock limit of {limit}"), what);
    Some(finding.at_most(severity).at_step(failure.step.name()).with_evidence([evidence]))
}

/// One finding for each port that refused to move a queue pair to the state RTR (ready to receive),
/// about its gravest refusal. No limit of a job bears on that step.
fn refused_at_rtr(case: &Case, device: &Device) -> Vec<Finding> {
    let attempts = case.facts.proof.attempts_on(device.name());
    let of_port = |attempts: &[Attempt]| {
        let refused = attempts.iter().filter_map(|it| Some((it, it.refusal()?)));
        let (attempt, errno) = refused.min_by_key(|(_, errno)| !errno.is_from_the_driver())?;
        Some(rtr_refusal(case, device, attempt, errno, Attempt::none_works(attempts)))
    };
    attempts.chunk_by(Attempt::shares_port).filter_map(of_port).collect()
}

/// The finding for one refused move to RTR. `is_dead` means that the port refused every path.
fn rtr_refusal(
    case: &Case,
    device: &Device,
    attempt: &Attempt,
    errno: &Errno,
    is_dead: bool,
) -> Finding {
    let (name, path) = (device.name(), &attempt.path);
    let whose = match attempt.chooser {
        Chooser::Port => "",
        Chooser::Nccl => ", as NCCL would choose",
        Chooser::Ucx => ", as UCX would choose",
    };
    let (severity, meaning, advice) = if is_dead {
        let severity = Severity::fail_if(attempt.confirmed).max(case.severity_on(device));
        (severity, "No job can connect through this port.", COMPARE_VERSIONS)
    } else if errno.is_from_the_driver() {
        (
            Severity::Warn,
            "Jobs that connect with these values fail.",
            "Look in the kernel log for the driver, or set another GID, P_Key or MTU.",
        )
    } else {
        (
            Severity::Info,
            "The trial addresses its own port, which routing rules or a security policy can \
             refuse while jobs work.",
            "If jobs fail too, look at `ip rule` and at the audit log.",
        )
    };
    let gid = path.gid.to_canonical();
    let summary = format!(
        "On {name} port {}, taking a QP to RTR with GID {} ({gid}){whose} failed with {errno}. \
         {meaning}",
        path.port, path.gid_index
    );
    let evidence = [
        Evidence::new(format!("GID {}", path.gid_index), gid),
        Evidence::new("P_Key index", path.pkey_index),
    ];
    let mtu = path.mtu.map(|mtu| Evidence::new("MTU", mtu));
    // Running out of resources fails the node only if no job was using the device.
    let is_idle = case.facts.proof.of_device(name).is_some_and(|trial| trial.idle);
    let scope = if errno.means_exhaustion() && !is_idle { Scope::Job } else { Scope::Node };
    Finding::new(Code::TrialFailed, summary)
        .at_most(severity)
        .no_wider_than(scope)
        .for_device(name)
        .for_port(path.port.into())
        .at_step(Step::Rtr.name())
        .with_evidence(evidence.into_iter().chain(mtu))
        .with_advice(advice)
}
