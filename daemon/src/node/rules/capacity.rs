//! Devices that have run out of verbs objects or contexts, or nearly have.

use itertools::Itertools;
use rdma_health_probes::cgroup::RdmaLimit;
use rdma_health_probes::kernel_log::{Refusal, WINDOW_SECONDS};
use rdma_health_probes::verbs::Step;

use super::{Case, JudgedJob, unknown};
use crate::node::facts::trial::Trial;
use crate::node::facts::{Device, Holding};
use crate::report::{Code, Evidence, Finding, Fix, Scope, Severity};
use crate::text::shell_word;

const OBJECTS: [&str; 4] = ["pd", "cq", "qp", "mr"];
/// A cgroup with room for fewer objects than this is nearly full: one rank makes a few dozen.
const FEW_OBJECTS: u64 = 64;
const NOT_MEMLOCK: &str = "Memlock is not the cause.";

fn refusals<'a>(case: &'a Case, device: &'a Device) -> impl Iterator<Item = &'a Refusal> {
    let names = [Some(device.name()), device.pci_address()];
    case.hardware.refusals.iter().filter(move |it| names.contains(&Some(it.device.as_str())))
}

/// Evidence of which objects are in use, who holds them, and what the firmware has refused.
fn usage(case: &Case, device: &Device) -> Vec<Evidence> {
    let at_least = if device.counts_are_lower_bounds() { "at least " } else { "" };
    let counts = OBJECTS.into_iter().chain(["ctx"]).filter_map(|kind| {
        let used = device.in_use.get(kind)?;
        let of = device.cap(kind).map_or(String::new(), |cap| format!(" of {cap}"));
        Some(Evidence::new(format!("{kind} in use"), format!("{at_least}{used}{of}")))
    });
    let holders = device.holders.iter().map(|holder| {
        let mut objects = holder.objects.iter().map(|(kind, count)| format!("{count} {kind}"));
        Evidence::new(format!("held by pid {}", holder.pid), objects.join(", "))
    });
    let refused = refusals(case, device).map(|refusal| {
        let Refusal { command, status, count, .. } = refusal;
        Evidence::new("kernel log", format!("{command} failed, status {status} ({count} times)"))
    });
    counts.chain(holders).chain(refused).collect()
}

/// A full device fails the node only if it is idle. If jobs hold it, or may, it will be free again
/// when they end.
fn scope(device: &Device) -> Scope {
    if device.holding == Holding::Idle { Scope::Node } else { Scope::Job }
}

pub fn exhausted(case: &Case, device: &Device, how: &str, was_idle: bool) -> Finding {
    let scope = if was_idle { scope(device) } else { Scope::Job };
    let advice = match scope {
        Scope::Node => {
            "No job holds it. Look for a service or a kernel module that leaks objects; \
                        reloading the driver or a reboot frees them."
        }
        _ => "End the processes that hold the most, or run fewer ranks or queues on each node.",
    };
    let summary = format!("{} has run out of resources: {how}. {NOT_MEMLOCK}", device.name());
    Finding::new(Code::DeviceExhausted, summary)
        .no_wider_than(scope)
        .with_evidence(usage(case, device))
        .with_advice(advice)
}

/// Finds full or nearly full devices. [`super::trials`] reports those whose trial failed.
pub fn devices(case: &Case) -> Vec<Finding> {
    case.each_device(|device| {
        let failure = case.facts.proof.of_device(device.name()).and_then(Trial::failure);
        fullness(case, device).filter(|_| failure.is_none())
    })
}

fn fullness(case: &Case, device: &Device) -> Option<Finding> {
    if device.sysfs.free_contexts == Some(0) && device.wiring.user_contexts != Some(0) {
        // Omni-Path's PSM library bypasses verbs, so a device that looks idle may be in use.
        return Some(exhausted(case, device, "no user context is free", false).at_step("open"));
    }
    let (kind, used, cap) = (OBJECTS.into_iter())
        .filter_map(|kind| Some((kind, *device.in_use.get(kind)?, device.cap(kind)?)))
        .filter(|&(_, used, cap)| cap > 0 && used >= cap - cap / 10)
        .min_by_key(|&(_, used, cap)| cap.saturating_sub(used))?;
    let how = format!("{used} of {cap} {}s are in use", kind.to_uppercase());
    let finding = exhausted(case, device, &how, true);
    if used >= cap {
        return Some(finding.at_step(kind));
    }
    let summary = format!("{} is nearly full: {how}.", device.name());
    let finding = Finding { code: Code::DeviceNearlyFull.into(), summary, ..finding };
    Some(finding.at_most(Severity::Warn))
}

/// The step that fails under this limit, for a rank that needs one context and one of each object.
pub fn stops_at(limit: &RdmaLimit) -> Option<Step> {
    let left = limit.max.saturating_sub(limit.current);
    match limit.key.as_str() {
        "hca_handle" => (left == 0).then_some(Step::Open),
        "hca_object" => {
            [Step::Pd, Step::Cq, Step::Qp, Step::Mr].get(usize::try_from(left).ok()?).copied()
        }
        _ => None,
    }
}

pub fn cgroup(case: &Case, job: &JudgedJob) -> Vec<Finding> {
    let finding = |limit: &RdmaLimit| {
        let RdmaLimit { file, device, key, max, current } = limit;
        let held = case.hardware.usable().find(|usable| usable.name() == device)?;
        let few_left = key == "hca_object" && max.saturating_sub(*current) < FEW_OBJECTS;
        let allows = format!(
            "the rdma cgroup of {} allows {key}={max} on {device}, and {current} are in use",
            job.name
        );
        // If no holder is known, the objects belong to a job that started after the holders were
        // listed.
        let scope_of_use = if held.holders.is_empty() { Scope::Job } else { scope(held) };
        let when_empty = RdmaLimit { current: 0, ..limit.clone() };
        let finding = match stops_at(limit) {
            Some(step) => {
                let scope =
                    if stops_at(&when_empty).is_some() { Scope::Node } else { scope_of_use };
                let summary = format!("Jobs get EAGAIN: {allows}. {NOT_MEMLOCK}");
                let finding = Finding::new(Code::DeviceExhausted, summary).at_step(step.name());
                Finding { is_cgroup_limit: true, ..finding }.no_wider_than(scope)
            }
            None if few_left => {
                let scope = if *max < FEW_OBJECTS { Scope::Node } else { scope_of_use };
                Finding::new(Code::DeviceNearlyFull, format!("Few objects are left: {allows}."))
                    .no_wider_than(scope)
            }
            None => return None,
        };
        let [no_limit, path] = [&format!("{device} {key}=max"), file].map(|it| shell_word(it));
        let fix = Fix::advice("Lift the limit, and find what sets it at boot.")
            .run(format!("echo {no_limit} >{path}"));
        let evidence = Evidence::new(file, format!("{key}={max}"));
        Some(finding.for_device(device).with_evidence([evidence]).with_fix(fix))
    };
    match job.environment.cgroup_limits.optional() {
        Ok(limits) => limits.into_iter().flatten().filter_map(finding).collect(),
        Err(fault) => {
            let what = format!("What the rdma cgroup of {} allows", job.name);
            vec![unknown::unreadable(&what, fault)]
        }
    }
}

pub fn firmware(case: &Case) -> Vec<Finding> {
    let finding = |device: &Device| {
        let commands: Vec<&str> = refusals(case, device).map(|it| it.command.as_str()).collect();
        let summary = format!(
            "In the last {} minutes the firmware of {} refused {} for want of resources, which \
             can happen far below the advertised caps. {NOT_MEMLOCK}",
            WINDOW_SECONDS / 60,
            device.name(),
            commands.join(", ")
        );
        let advice = "Run fewer ranks, queues or registrations on each node, or ask the vendor \
                      which firmware setting raises that table.";
        let finding = Finding::new(Code::FirmwareRefused, summary).for_device(device.name());
        (!commands.is_empty())
            .then(|| finding.with_evidence(usage(case, device)).with_advice(advice))
    };
    case.hardware.devices.iter().filter_map(finding).collect()
}
