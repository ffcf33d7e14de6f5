//! Queue pairs that a device refused to move to the state RTR (ready to receive). No limit of a job
//! bears on that step.

use rdma_health_probes::verbs::Step;

use super::{Case, trials};
use crate::node::facts::Device;
use crate::node::facts::trial::{Attempt, Chooser, Errno};
use crate::report::{Code, Evidence, Finding, Scope, Severity};

/// One finding for each port, about its gravest refusal.
pub fn refusals(case: &Case, device: &Device) -> Vec<Finding> {
    let attempts = case.facts.proof.attempts_on(device.name());
    let of_port = |attempts: &[Attempt]| {
        let refused = attempts.iter().filter_map(|it| Some((it, it.refusal()?)));
        let (attempt, errno) = refused.min_by_key(|(_, errno)| !errno.is_from_the_driver())?;
        Some(refusal(case, device, attempt, errno, Attempt::none_works(attempts)))
    };
    attempts.chunk_by(Attempt::shares_port).filter_map(of_port).collect()
}

/// `is_dead` says that the port refused every path that was tried.
fn refusal(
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
        (severity, "No job can connect through this port.", trials::COMPARE_VERSIONS)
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
        Evidence::new(format!("GID {}", path.gid_index), gid.to_string()),
        Evidence::new("P_Key index", path.pkey_index.to_string()),
    ];
    let mtu = path.mtu.map(|mtu| Evidence::new("MTU", mtu.to_string()));
    // If a job is running, that job may have used up what ran out.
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
