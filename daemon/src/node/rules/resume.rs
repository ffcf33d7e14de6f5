//! Whether a drained node may come back, which requires that the failed check has run again and
//! passed. A hook stores the draining verdict as the drain's reason, and hands it back here.

use itertools::Itertools;

use super::{Case, Verdict};
use crate::node::facts::trial::Trial;
use crate::node::facts::{Access, Device, Hardware};
use crate::node::launchers::predict::{Forecast, Weight};
use crate::report::code::Proof;
use crate::report::drain_reason::{DrainReason, FaultyPort, PortCount};
use crate::report::rail::Rail;
use crate::report::{Code, Finding, FindingCode, Severity, Status};

/// Codes about one port or device, which must be active again before the node is resumed.
const OF_ONE_PORT: [Code; 4] =
    [Code::PortLost, Code::DeviceGone, Code::NoSubnetManager, Code::RoceGidMissing];

/// The verdict on the findings that bear on a question, for a node that may have been drained.
pub fn verdict(
    case: &Case,
    asked: Option<&Forecast>,
    findings: &[&Finding],
    drained_for: Option<&str>,
) -> Verdict {
    let mut verdict = Verdict::of(findings);
    let earlier = drained_for.map(DrainReason::parse).unwrap_or_default();
    let doubt = |code| Some((code, why_unproved(case, asked, findings, &earlier, code)?));
    let doubts: Vec<(&FindingCode, String)> = earlier.codes.iter().filter_map(doubt).collect();
    let is_known = |code: &&FindingCode| Code::of_hosts_named(code.as_str()).is_some();
    let unproved = doubts.iter().map(|it| it.0).filter(is_known);
    if verdict.drains {
        verdict.codes = verdict.codes.iter().chain(unproved).unique().cloned().collect();
        let carried = if doubts.is_empty() { DrainReason::default() } else { earlier };
        let reason = new_reason(case.hardware, &verdict.codes, findings, carried);
        verdict.summary = reason.text(&verdict.summary);
    } else if let Some((_, why)) = doubts.first() {
        verdict = Verdict::unknown(format!("Nothing proves that the node is mended: {why}"));
        verdict.codes.extend(unproved.unique().cloned());
    } else if verdict.status == Status::Warn {
        // Drop the drain's codes from a mere warning, or the hook would keep the node drained.
        verdict.codes.retain(|code| !earlier.codes.contains(code));
    }
    verdict
}

/// `carried` is the earlier reason, if any of its faults is not yet proved mended.
fn new_reason(
    hardware: &Hardware,
    codes: &[FindingCode],
    findings: &[&Finding],
    carried: DrainReason,
) -> DrainReason {
    let known = || codes.iter().filter_map(FindingCode::known);
    let failures = || findings.iter().filter(|finding| finding.fails_node());
    // Record the port count even if the node drains only for a low limit. Losing one of several
    // cards lowers the memlock that jobs need, and could otherwise pass for a repair.
    let only_limits = known().all(|code| matches!(code.entry().mended_by, Proof::Limit(_)));
    let seen = ports_seen(hardware).filter(|_| hardware.seen.len() > 1 || !only_limits);
    let port_count = if carried.port_count > seen { carried.port_count } else { seen };

    let needs_port = port_count.is_none() && known().any(|code| OF_ONE_PORT.contains(&code));
    let faulty_port = failures()
        .filter(|finding| OF_ONE_PORT.iter().any(|&code| finding.code == code))
        .find_map(|it| Some(FaultyPort::Named { device: it.device.clone()?, port: it.port }))
        .or(carried.faulty_port);

    let mut exhausted = failures().filter(|it| it.code == Code::DeviceExhausted).peekable();
    let is_cgroup_limit = match exhausted.peek() {
        Some(_) => Some(exhausted.any(|finding| finding.is_cgroup_limit)),
        None => carried.is_cgroup_limit.filter(|_| known().any(|it| it == Code::DeviceExhausted)),
    };
    let faulty_port = faulty_port.filter(|_| needs_port);
    DrainReason { codes: codes.into(), port_count, faulty_port, is_cgroup_limit }
}

/// Counts the ports that have ever been active on this node.
fn ports_seen(hardware: &Hardware) -> Option<PortCount> {
    let are_infiniband = hardware.seen.values().flat_map(|device| device.ports.values());
    let infiniband = are_infiniband.clone().any(|&is_infiniband| is_infiniband);
    let count = are_infiniband.filter(|&&it| it == infiniband).count();
    (count > 0).then_some(PortCount { infiniband, count })
}

fn has_as_many_active(hardware: &Hardware, had: PortCount) -> bool {
    let active = (hardware.active_ports()).filter(|(device, port)| {
        device.doubt.is_none() && (port.is_infiniband() || !had.infiniband)
    });
    active.count() >= had.count
}

/// A sentence on why one code of the reason is not proved mended, or `None` if it is.
fn why_unproved(
    case: &Case,
    asked: Option<&Forecast>,
    findings: &[&Finding],
    reason: &DrainReason,
    code: &FindingCode,
) -> Option<String> {
    let (node, hardware, trials) = (case.node, case.hardware, &case.facts.proof);
    let Some(code) = Code::of_hosts_named(code.as_str()) else {
        return Some("its reason has a code that this version does not know.".into());
    };
    let launcher = asked.map(|it| it.profile.name.into());
    if case.is_silenced(&Finding { launcher, ..Finding::new(code, "") }) {
        return None;
    }
    if let Some(unknown) = findings.iter().find(|finding| finding.leaves_unknown) {
        return Some(unknown.summary.clone());
    }
    if hardware.usable().next().is_none() {
        return Some("it has no device that jobs can use.".into());
    }
    if let Some(had) = reason.port_count.filter(|&had| !has_as_many_active(hardware, had)) {
        return Some(format!("it had {had}, and has fewer."));
    }
    // A device whose faults only warn cannot have drained the node, so it need not prove anything.
    let on_each_device = |holds: &dyn Fn(&Device) -> bool, otherwise: &str| {
        let mut needed = hardware.usable().filter(|it| case.severity_on(it) == Severity::Fail);
        needed.find(|device| !holds(device)).map(|it| format!("{otherwise} {}.", it.name()))
    };
    let remaining = findings.iter().find(|it| it.code == code && it.severity != Severity::Info);
    let remaining = remaining.map(|finding| finding.summary.clone());
    match code.entry().mended_by {
        Proof::NotNeeded => None,
        Proof::Limit(resource) => {
            let mut judged = case.forecasts.iter().filter(|it| it.weight == Weight::Full);
            let is_known = |it: &Forecast| it.job.limits[resource].bounds().hard.is_some();
            (!asked.map_or_else(|| judged.all(is_known), is_known))
                .then(|| format!("the {} limit of its jobs is not known.", resource.name()))
        }
        Proof::Access => on_each_device(
            &|device| matches!(&device.access, Access::Through(it) if it.node.is_ok()),
            "programs are not known to reach",
        ),
        Proof::Capacity if trials.off.is_some() && reason.is_cgroup_limit == Some(true) => None,
        Proof::Capacity | Proof::Trial => {
            let passed = |device: &Device| {
                let under_limits =
                    asked.and_then(|it| trials.under(&it.load(node)?, device.name()));
                case.trial_passed(device)
                    && under_limits.is_none_or(Trial::passed)
                    && (code != Code::TrialFailed || trials.connects(device.name()))
            };
            on_each_device(&passed, "no trial has passed on")
        }
        Proof::Retest(_) => (!case.facts.marks.cleared.contains(&code.into())).then(|| {
            "no trusted run of preflight has cleared its port. Run `rdma-health retest`.".into()
        }),
        Proof::Class => node.class.is_none().then(|| "the host has no class now.".into()),
        Proof::Steady => remaining.or_else(|| {
            let window = case.config.links.window;
            let is_watched = |rail: &Rail| {
                let record = hardware.record(rail);
                record.is_some_and(|it| it.since.saturating_add(window.as_secs()) <= hardware.time)
            };
            let rail = hardware.active_rails().find(|rail| !is_watched(rail))?;
            let window = humantime::format_duration(window);
            Some(format!("{} has not yet been watched for {window}.", rail.device))
        }),
        Proof::Addresses if remaining.is_some() => remaining,
        Proof::Ports | Proof::Addresses => {
            let is_active = |faulty: &FaultyPort| {
                hardware.active_ports().any(|(it, port)| faulty.matches(it.name(), port.number))
            };
            let is_back = reason.port_count.is_some()
                || !OF_ONE_PORT.contains(&code)
                || reason.faulty_port.as_ref().is_some_and(is_active);
            (!is_back).then(|| "the port that it was drained for is not active.".into())
        }
    }
}
