//! Facts and predictions in the report's terms.

use std::time::{SystemTime, UNIX_EPOCH};

use rdma_health_probes::FaultKind;
use rdma_health_probes::verbs::Outcome;

use crate::judge::rules::Case;
use crate::launchers::predict::{EachChain, Forecast, Weight};
use crate::launchers::{slurm, ssh};
use crate::model::facts::{self, Facts};
use crate::model::report::{
    Daemon, Device, Job, Launcher, Limits, PcieLink, Port, Propagation, Resource, Role, Status,
    Trial, TrialResult,
};

const MAX_LISTED: usize = 32;

pub fn time(time: Option<SystemTime>) -> String {
    let time = time.map(|time| humantime::format_rfc3339_seconds(time.max(UNIX_EPOCH)));
    time.map_or_else(String::new, |time| time.to_string())
}

pub fn launcher(case: &Case, forecast: &Forecast, status: Status, named: Option<&str>) -> Launcher {
    let (node, name) = (case.node, forecast.launcher.name);
    let in_verdict = forecast.is_in_verdict(named);
    let conf = node.facts.slurm_conf.iter().flatten().find(|_| name == slurm::NAME);
    let login = case.forecasts.iter().find(|it| it.launcher.name == ssh::NAME);
    let mut daemons: Vec<_> = forecast.seen.iter().flat_map(|seen| &seen.daemons).collect();
    daemons.sort_by_key(|daemon| daemon.process.limits.memlock.soft);
    let daemon = |daemon: &facts::Daemon| Daemon {
        pid: daemon.process.pid,
        process: daemon.process.name.clone(),
        uid: daemon.process.uid,
        unit: daemon.unit.clone(),
        limits: daemon.process.limits,
    };
    let load = forecast.load(node);
    let tried =
        node.facts.usable_devices().filter(|_| in_verdict && forecast.weight != Weight::Submitting);
    let trial_on = |device: &facts::Device| match load {
        Some(load) => trial(node.facts, device, node.facts.trial(&load, device.name())),
        None => skipped(device, "the job's limit is unknown"),
    };
    Launcher {
        name: name.into(),
        status,
        in_verdict,
        daemons: daemons.into_iter().take(MAX_LISTED).map(daemon).collect(),
        next_start: (forecast.next_start.as_ref()).map_or_else(Limits::default, |next| {
            Limits::from_fn(|resource| next[resource].bounds())
        }),
        job: forecast.job.predictions(),
        submit: (conf.is_some() && node.is(Role::Submit))
            .then(|| login.map(|login| login.job.predictions()).unwrap_or_default()),
        propagation: conf.map(|conf| Propagation {
            resources: (Resource::ALL.into_iter())
                .filter(|&resource| slurm::propagates(conf, resource))
                .map(|resource| resource.name().into())
                .collect(),
            use_pam: conf.use_pam.is_some(),
        }),
        trials: tried.map(trial_on).collect(),
    }
}

fn skipped(device: &facts::Device, reason: &str) -> Trial {
    let (device, reason) = (device.name().into(), Some(reason.into()));
    Trial { device, result: TrialResult::Skipped, reason, ..Trial::default() }
}

fn trial(facts: &Facts, device: &facts::Device, run: Option<&facts::Trial>) -> Trial {
    let Some(run) = run else {
        let reason = match device.held {
            Some(true) if facts.device_trial(device.name()).is_none() => "jobs hold the device",
            _ => "none has run under this limit",
        };
        return skipped(device, facts.trials_off.unwrap_or(reason));
    };
    let aged = Trial {
        device: device.name().into(),
        age_seconds: Some(run.age.as_secs()),
        ..Trial::default()
    };
    match &run.outcome {
        Outcome::Finished { failure, pinned_bytes } => Trial {
            result: if failure.is_some() { TrialResult::Fail } else { TrialResult::Ok },
            step: failure.as_ref().map(|failure| failure.step.name().into()),
            errno: failure.as_ref().map(|failure| failure.errno.clone()),
            pinned_bytes: Some(*pinned_bytes),
            ..aged
        },
        Outcome::Interrupted { step, fault } => Trial {
            result: if fault.kind == FaultKind::Timeout {
                TrialResult::Timeout
            } else {
                TrialResult::Crashed
            },
            step: Some(step.name().into()),
            reason: Some(fault.detail.clone()),
            ..aged
        },
        Outcome::NotRun(fault) => skipped(device, &fault.detail),
    }
}

pub fn device(facts: &Facts, device: &facts::Device) -> Device {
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
        trial: device.usable.then(|| trial(facts, device, facts.device_trial(device.name()))),
    }
}

pub fn jobs_are_known(facts: &Facts) -> bool {
    facts.processes_fault.is_none() && facts.usable_devices().all(|device| device.held.is_some())
}

pub fn jobs(facts: &Facts, hide_names: bool) -> Vec<Job> {
    let nearness =
        |job: &facts::Job| job.uses(&facts.host).map(|it| it.share()).fold(0.0, f64::max);
    let mut jobs: Vec<_> = facts.jobs.iter().map(|job| (nearness(job), job)).collect();
    jobs.sort_by(|a, b| b.0.total_cmp(&a.0));
    let job = |(_, job): (f64, &facts::Job)| Job {
        pid: job.process.pid,
        uid: job.process.uid,
        user: facts.user_names.get(&job.process.uid).filter(|_| !hide_names).cloned(),
        process: (!hide_names).then(|| job.process.name.clone()),
        launcher: job.scheduled.as_ref().map(|scheduled| scheduled.launcher.into()),
        job_id: job.scheduled.as_ref().map(|scheduled| scheduled.id.clone()),
        limits: job.process.limits,
        pinned_bytes: job.process.pinned_bytes,
        open_files: job.usage.map(|usage| usage.open_files),
        mappings: job.usage.map(|usage| usage.mappings),
        objects: job.objects.clone(),
    };
    jobs.into_iter().take(MAX_LISTED).map(job).collect()
}
