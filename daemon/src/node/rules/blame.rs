//! The ports that runs of `preflight` have blamed.

use super::{Case, unknown};
use crate::report::notice::PortBlame;
use crate::report::{Code, Evidence, Finding, Fix, Scope, Severity};

/// The blames that count. One on a port that is no longer meant for jobs stays stored, so that a
/// mistaken setting cannot erase it.
pub fn in_force<'a>(case: &Case<'a>) -> impl Iterator<Item = &'a PortBlame> {
    let (config, others) = (case.config, &case.hardware.other_ports);
    case.facts.marks.blames.iter().filter(move |blame| {
        config.devices.admits(&blame.device)
            && !others.iter().any(|it| (&it.device, it.port) == (&blame.device, blame.port))
    })
}

pub fn remembered(case: &Case) -> Vec<Finding> {
    let unread = case.facts.marks.gap.iter().map(|fault| {
        let fix = Fix::advice("Start the record anew, and test the node with `preflight`.");
        unknown::unreadable("Whether `preflight` has blamed a port", fault)
            .with_fix(fix.run("rdma-health forget --blame"))
    });
    in_force(case).filter_map(|blame| finding(case, blame)).chain(unread).collect()
}

fn finding(case: &Case, blame: &PortBlame) -> Option<Finding> {
    let code = blame.code.known()?;
    let (fault, suspects) = match code {
        Code::PathMtu => ("lost its full-sized packets", "the MTU of its switch port"),
        Code::PathLossy => ("had dead flows", "its switch port, and each member of a bond"),
        Code::TransferFailed => ("had transfers refused or spoilt", "the card and the kernel log"),
        Code::LinkSlow => ("was too slow", "its cable, its switch port and its PCIe link"),
        Code::GpuDirectFailed => {
            ("did not reach GPU memory", "the GPU's driver, ACS and the IOMMU")
        }
        _ => ("passed no traffic", "its cable, its switch port, its address and any filter"),
    };
    let place = format!("{} port {}", blame.device, blame.port);
    let run = format!("a run of preflight by uid {}", blame.uid);
    let finding = |summary: String, advice: String| {
        Finding::new(code, summary)
            .for_device(&blame.device)
            .for_port(blame.port)
            .with_evidence([Evidence::new(&run, &blame.since)])
            .with_advice(advice)
    };
    const RETEST: &str = "run `rdma-health retest` on the head node, with this host and its peers";
    if !blame.confirmed {
        let summary = format!(
            "{place} is suspected: it {fault} in a run of preflight. `rdma-health retest` confirms or clears that."
        );
        let suspicion = finding(summary, format!("As root, {RETEST}."));
        return Some(suspicion.at_most(Severity::Info).no_wider_than(Scope::Job));
    }
    let classes = match blame.classes.is_empty() {
        true => "",
        false => {
            " Only some traffic classes failed, so export the same NCCL or UCX settings first."
        }
    };
    let summary = format!("{place} {fault} in a trusted run of preflight, while its peers passed.");
    Some(
        case.where_jobs_run(finding(summary, format!("Check {suspects}. Then {RETEST}.{classes}"))),
    )
}
