//! Converts facts and predictions into the types of the report.

use std::time::UNIX_EPOCH;

use itertools::Itertools;
use rdma_health_probes::FaultKind;
use rdma_health_probes::verbs::Step;

use super::{Case, Verdict};
use crate::config;
use crate::node::facts::chain::EachChain;
use crate::node::facts::trial::{self, Outcome};
use crate::node::facts::{self, Facts, Holding};
use crate::node::launchers::predict::{Forecast, Weight};
use crate::node::launchers::{self, Observation};
use crate::report::silence::Silence;
use crate::report::{
    Assumed, Code, Daemon, Device, Finding, Job, Launcher, PcieLink, Port, Report, Role, Trial,
    TrialResult,
};
use crate::text::count;

const MAX_LISTED: usize = 32;
/// Stands in for a host name that cannot be read. No real host can have this name.
pub const NAMELESS: &str = "(unnamed)";

/// A report without its status, launchers and findings.
pub fn host(observation: &Observation, case: &Case) -> Report {
    let (node, facts) = (case.node, case.facts);
    let schedulers_name = observation.launchers.iter().find_map(|it| it.launcher.cluster_name());
    let jobs_are_known = facts.processes.unread.is_none()
        && facts.hardware.usable().all(|device| device.holding != Holding::Unknown);
    let pinned = facts.jobs.iter().filter_map(|job| job.process.pinned_bytes);
    let container = |facts::Job { process, container, .. }: &facts::Job| {
        Some(container.as_ref()?.of_job(process.pid, process.ipc_lock, case.hide_names))
    };
    let hardware = case.hardware;
    let rails_are_known = hardware.devices.gap.is_none() || !hardware.rails.is_empty();
    let name = facts.host.name.for_display().map_or(NAMELESS, String::as_str);
    Report {
        cluster: node.config.cluster.as_deref().or(schedulers_name).map(Into::into),
        class: node.class.map(|class| class.name.clone()),
        roles: node.roles.clone(),
        collected_at: humantime::format_rfc3339_seconds(observation.collected_at.max(UNIX_EPOCH))
            .to_string(),
        assumed: Assumed {
            user: case.job.user.map(|user| user.name.clone()),
            submitter_memlock: case.job.submitter_memlock,
        },
        required_memlock: Some(node.required_memlock),
        memory_bytes: facts.host.memory_bytes.for_display().copied(),
        devices: facts.hardware.devices.iter().map(|each| device(facts, each)).collect(),
        jobs: jobs(facts, case.hide_names),
        job_count: jobs_are_known.then_some(facts.jobs.len() as u64),
        jobs_pinned_bytes: jobs_are_known.then(|| pinned.sum()),
        sources: observation.sources.clone(),
        rails: rails_are_known.then(|| hardware.rails.clone()),
        other_ports: hardware.other_ports.clone(),
        class_min_firmware: node.class.and_then(|class| class.min_firmware.clone()),
        containers: listed(node.facts).filter_map(container).collect(),
        blames: super::blame::in_force(case).cloned().collect(),
        mute: facts.marks.mute.clone(),
        ..Report::of_this_build(name.into())
    }
}

pub fn silences(case: &Case, silenced: &[Finding]) -> Vec<Silence> {
    let describe = |silence: &config::Silence| Silence {
        code: silence.code.clone(),
        launcher: silence.launcher.clone(),
        device: silence.device.as_ref().map(|pattern| pattern.as_str().into()),
        until: silence.until.map(|it| humantime::format_rfc3339_seconds(it).to_string()),
        hides: silenced.iter().filter(|it| silence.covers(it)).map(|it| it.code.clone()).collect(),
    };
    case.silences().map(describe).collect()
}

/// The summary of an `ok` verdict. It mentions a trial only if one has passed.
pub fn all_is_well(report: &Report, launcher: Option<&str>) -> String {
    if let Some(finding) = report.findings.iter().find(|it| it.code == Code::NoDevices) {
        return finding.summary.clone();
    }
    let trials: Vec<_> = match launcher.and_then(|name| report.launcher(name)) {
        Some(launcher) => launcher.trials.iter().collect(),
        None => report.devices.iter().flat_map(|device| &device.trial).collect(),
    };
    match trials.iter().filter(|trial| trial.result == TrialResult::Ok).count() {
        0 => "Nothing that was read stands in a job's way; no trial has proved it.".into(),
        passed => {
            format!("Nothing stands in a job's way; a trial passed on {}.", count(passed, "device"))
        }
    }
}

pub fn launcher(case: &Case, forecast: &Forecast, verdict: &Verdict) -> Launcher {
    let node = case.node;
    let in_verdict = forecast.is_in_verdict(case.named);
    let propagation =
        forecast.found.launcher.propagation(node.is(Role::Submit)).for_display().cloned();
    let mut daemons: Vec<_> = forecast.presence().daemons.iter().collect();
    daemons.sort_by_key(|daemon| daemon.process.limits.memlock.soft);
    let daemon = |daemon: &launchers::Daemon| Daemon {
        pid: daemon.process.pid,
        process: daemon.process.name.clone(),
        uid: daemon.process.uid,
        unit: daemon.unit.clone(),
        limits: daemon.process.limits,
    };
    let load = forecast.load(node);
    let has_trials = in_verdict && forecast.weight != Weight::Submitting;
    let tried = case.hardware.usable().filter(|_| has_trials);
    let trial_on = |device: &facts::Device| match load {
        Some(load) => trial(node.facts, device, node.facts.proof.under(&load, device.name())),
        None => skipped(device, "the job's limit is unknown"),
    };
    Launcher {
        name: forecast.profile.name.into(),
        status: verdict.status,
        has_unknown: verdict.has_unknown,
        in_verdict,
        daemons: daemons.into_iter().take(MAX_LISTED).map(daemon).collect(),
        next_start: forecast.next_start().map(EachChain::bounds).unwrap_or_default(),
        job: forecast.job.limits.predictions(),
        submit: (propagation.is_some() && node.is(Role::Submit))
            .then(|| case.login().map(|login| login.job.limits.predictions()).unwrap_or_default()),
        propagation,
        trials: tried.map(trial_on).collect(),
    }
}

fn skipped(device: &facts::Device, reason: &str) -> Trial {
    let (device, reason) = (device.name().into(), Some(reason.into()));
    Trial { device, result: TrialResult::Skipped, reason, ..Trial::default() }
}

fn trial(facts: &Facts, device: &facts::Device, run: Option<&trial::Trial>) -> Trial {
    let Some(run) = run else {
        let is_held = matches!(device.holding, Holding::Job | Holding::Unscheduled)
            && facts.proof.of_device(device.name()).is_none();
        let reason = if is_held { "jobs hold the device" } else { "none has run under this limit" };
        return skipped(device, facts.proof.off.unwrap_or(reason));
    };
    let age_seconds = Some(run.age.as_secs());
    let aged = Trial { device: device.name().into(), age_seconds, ..Trial::default() };
    match &run.outcome {
        Outcome::Finished { failure, pinned_bytes } => {
            let at_rtr = facts.proof.dead_port(device.name()).map(|errno| (Step::Rtr, errno));
            let failure = failure.as_ref().map(|it| (it.step, &it.errno)).or(at_rtr);
            Trial {
                result: if failure.is_some() { TrialResult::Fail } else { TrialResult::Ok },
                step: failure.map(|(step, _)| step.name().into()),
                errno: failure.map(|(_, errno)| errno.to_string()),
                pinned_bytes: Some(*pinned_bytes),
                ..aged
            }
        }
        Outcome::Interrupted { step, fault } => {
            let timed_out = fault.kind == FaultKind::Timeout;
            let result = if timed_out { TrialResult::Timeout } else { TrialResult::Crashed };
            let (step, reason) = (Some(step.name().into()), Some(fault.detail.clone()));
            Trial { result, step, reason, ..aged }
        }
        Outcome::NoLibrary(why) | Outcome::Skipped(why) => skipped(device, why),
        Outcome::NotRun(fault) => skipped(device, &fault.detail),
    }
}

fn device(facts: &Facts, device: &facts::Device) -> Device {
    let sysfs = device.sysfs.clone();
    let port = |port: rdma_health_probes::devices::Port| Port {
        number: port.number,
        state: port.state.unwrap_or_else(|| "unknown".into()),
        physical_state: port.physical_state,
        link_layer: port.link_layer,
        rate_gbps: port.rate_gbps,
    };
    Device {
        name: sysfs.name,
        driver: sysfs.driver,
        firmware: sysfs.firmware,
        model: sysfs.model,
        board_id: sysfs.board_id,
        node_guid: sysfs.node_guid,
        description: sysfs.description,
        pcie: sysfs.pci.as_ref().map(|pci| PcieLink {
            width: pci.width,
            max_width: pci.max_width,
            speed: pci.speed,
            max_speed: pci.max_speed,
        }),
        pci_address: sysfs.pci.map(|pci| pci.address),
        virtual_function: sysfs.virtual_function,
        management: device.management,
        usable: device.usable,
        caps: device.caps.clone(),
        in_use: device.in_use.clone(),
        in_use_is_lower_bound: device.counts_are_lower_bounds(),
        free_contexts: sysfs.free_contexts,
        holders: device.holders.clone(),
        ports: sysfs.ports.into_iter().map(port).collect(),
        trial: device.usable.then(|| trial(facts, device, facts.proof.of_device(device.name()))),
    }
}

/// The jobs that the report lists, starting with the one nearest to a limit.
fn listed(facts: &Facts) -> impl Iterator<Item = &facts::Job> {
    let nearness =
        |job: &facts::Job| job.uses(&facts.host).map(|it| it.share()).fold(0.0, f64::max);
    let jobs = facts.jobs.iter().map(|job| (nearness(job), job));
    jobs.sorted_by(|a, b| b.0.total_cmp(&a.0)).take(MAX_LISTED).map(|(_, job)| job)
}

fn jobs(facts: &Facts, hide_names: bool) -> Vec<Job> {
    let job = |job: &facts::Job| Job {
        pid: job.process.pid,
        uid: job.process.uid,
        user: facts.user_names.get(&job.process.uid).filter(|_| !hide_names).cloned(),
        process: (!hide_names).then(|| job.process.name.clone()),
        launcher: job.scheduled.as_ref().map(|scheduled| scheduled.launcher.clone()),
        job_id: job.scheduled.as_ref().and_then(|scheduled| scheduled.id.clone()),
        limits: job.process.limits,
        pinned_bytes: job.process.pinned_bytes,
        open_files: job.usage.map(|usage| usage.open_files),
        mappings: job.usage.map(|usage| usage.mappings),
        objects: job.objects.clone(),
    };
    listed(facts).map(job).collect()
}
