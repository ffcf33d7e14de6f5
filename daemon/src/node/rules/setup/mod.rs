//! The checks of a host's set-up: states that no trial shows, and that harm some jobs. None drains.
//! A finding warns only if jobs on this host are harmed, and what many healthy hosts have is `info`.
//!
//! To add a check, give its code a row in `report/code.rs`, read what it needs in
//! `collect/setup.rs`, and list its function in [`CHECKS`].

mod cards;
mod gpus;
mod kernel;
mod lossless;
mod pcie_errors;
mod sockets;

use rdma_health_probes::Fault;

use super::{Case, library_settings, unknown};
use crate::node::libraries::Library;
use crate::report::code::Grade;
use crate::report::rail::Transport;
use crate::report::{Code, Finding, Role, Severity};
use SeenBy::{Both, Host, Job};
use Settles::{AfterBoot, AtOnce};

/// A check's findings, or the failed read that leaves its question open.
type Outcome<'a> = Result<Vec<Finding>, &'a Fault>;

struct Check {
    code: Code,
    seen_by: SeenBy,
    settles: Settles,
    applies: for<'a> fn(&Case<'a>) -> Result<bool, &'a Fault>,
    /// Says whom the state harms, and how to fix it.
    judge: for<'a> fn(&Case<'a>) -> Outcome<'a>,
    /// What is unknown if a read fails, as it follows the word "whether".
    question: &'static str,
}

/// Whether a check belongs to a host's report, to `preflight`, or to both.
#[derive(PartialEq)]
enum SeenBy {
    Host,
    Job,
    Both,
}

#[derive(PartialEq)]
enum Settles {
    AtOnce,
    /// Drivers, links and their settings take a while to come up.
    AfterBoot,
}

macro_rules! checks {
    ($($code:ident: $seen_by:expr, $settles:expr, $applies:expr, $judge:expr, $question:expr;)+) => {
        &[$(Check {
            code: Code::$code,
            seen_by: $seen_by,
            settles: $settles,
            applies: $applies,
            judge: $judge,
            question: $question,
        },)+]
    };
}

const CHECKS: &[Check] = checks! {
    //                  seen by settles    applies      judge and question
    CardWithoutDevice:    Host, AfterBoot, all_listed,  cards::without_device,
                          "each card has an RDMA device";
    CardDown:             Host, AfterBoot, all_listed,  cards::down,
                          "a card is down beside its like";
    GuidMissing:          Host, AfterBoot, always,      cards::without_guid,
                          "each function has a GUID";
    PcieErrors:           Host, AtOnce,    with_rail,   pcie_errors::rising,
                          "the PCIe links have errors";
    IommuTranslates:      Both, AtOnce,    with_gpu,    gpus::iommu,
                          "the IOMMU hinders GPUDirect";
    IbgdaUnavailable:     Host, AtOnce,    with_gpu,    gpus::ibgda,
                          "GPUs can ring a card's doorbell";
    FabricManagerStopped: Host, AfterBoot, with_gpu,    gpus::fabric_manager,
                          "Fabric Manager runs";
    ClassNotLossless:     Both, AfterBoot, with_rail,   lossless::classes,
                          "jobs send in a lossless class";
    ForcedClassEscaped:   Both, AtOnce,    with_gpu,    lossless::escapes,
                          "GPU-initiated traffic has the forced class";
    RdmaCmMissing:        Host, AfterBoot, with_rail,   kernel::rdma_cm,
                          "programs can use rdma_cm";
    MemoryUnpinnable:     Both, AtOnce,    with_rail,   kernel::handover,
                          "all memory can be pinned";
    PtraceRestricted:     Host, AtOnce,    with_efa,    kernel::ptrace,
                          "ranks may read each other's memory";
    SharedMemoryLow:      Job,  AtOnce,    with_rail,   kernel::shared_memory,
                          "/dev/shm has room";
    SocketInterfaceMissing: Host, AfterBoot, with_rail, sockets::interface,
                          "NCCL's socket interface exists";
    NonRailSelected:      Host, AtOnce,    with_rail,   ucx_takes_others,
                          "UCX takes only rails";
};

pub fn findings(case: &Case) -> Vec<Finding> {
    let unseen = if case.inside_job { Host } else { Job };
    CHECKS.iter().filter(|it| it.seen_by != unseen).flat_map(|it| it.run(case)).collect()
}

impl Check {
    fn run(&self, case: &Case) -> Vec<Finding> {
        // No job runs on a host from which jobs are only submitted.
        let can_warn = self.code.entry().gravest == Grade::Warn && !is_only_for_submitting(case);
        let graded = |finding: Finding| match case.boot_doubt() {
            _ if !can_warn => finding.at_most(Severity::Info),
            Some(why) if self.settles == AfterBoot && finding.severity == Severity::Warn => {
                finding.adding(why).undecided()
            }
            _ => finding,
        };
        let judged = |applies| if applies { (self.judge)(case) } else { Ok(Vec::new()) };
        match (self.applies)(case).and_then(judged) {
            Ok(findings) => findings.into_iter().map(graded).collect(),
            Err(why) if can_warn => {
                vec![unknown::unreadable(&format!("Whether {}", self.question), why)]
            }
            // The status is the same whatever the answer. The report's sources show the fault.
            Err(_) => Vec::new(),
        }
    }
}

pub fn is_only_for_submitting(case: &Case) -> bool {
    case.node.roles == [Role::Submit]
}

const fn always<'a>(_: &Case<'a>) -> Result<bool, &'a Fault> {
    Ok(true)
}

/// A gap among the devices already leaves the host unknown.
fn all_listed<'a>(case: &Case<'a>) -> Result<bool, &'a Fault> {
    Ok(case.hardware.devices.gap.is_none())
}

fn with_rail<'a>(case: &Case<'a>) -> Result<bool, &'a Fault> {
    Ok(case.hardware.active_rails().next().is_some())
}

fn with_efa<'a>(case: &Case<'a>) -> Result<bool, &'a Fault> {
    Ok(case.hardware.active_rails().any(|rail| rail.transport == Transport::Efa))
}

fn with_gpu<'a>(case: &Case<'a>) -> Result<bool, &'a Fault> {
    let may_use_one = case.hardware.library_files.job_library != Some(Library::Ucx);
    Ok(may_use_one && with_rail(case)? && case.facts.host.gpu().optional()? == Some(&true))
}

fn ucx_takes_others<'a>(case: &Case<'a>) -> Outcome<'a> {
    Ok(Vec::from_iter(library_settings::non_rails_of_ucx(case)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_check_can_drain_a_node() {
        assert!(CHECKS.iter().all(|check| !check.code.can_drain()));
    }
}
