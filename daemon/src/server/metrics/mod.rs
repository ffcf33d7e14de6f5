//! The report as Prometheus metrics. Unlimited is `+Inf`, and an unknown value has no series.

mod maintenance;
mod rails;

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use rdma_health_probes::verbs::Step;
use strum::VariantArray;

use crate::config::Config;
use crate::report::view::series::Series;
use crate::report::{
    Bounds, Device, Launcher, Limit, Report, Resource, SourceState, Status, Trial, TrialResult,
};

#[rustfmt::skip]
const HELP: [(&str, &str); 48] = [
    ("info", "The version, and the cluster that the host belongs to."),
    ("role", "The host's roles."),
    ("class", "The host's class."),
    ("status", "1 for the host's status, 0 for the others."),
    ("has_unknown", "1 if something that the verdict needs is unknown, whatever the status."),
    ("last_collection_timestamp_seconds", "When the last cycle ran."),
    ("collection_interval_seconds", "The time between cycles."),
    ("memory_bytes", "The host's RAM."),
    ("required_memlock_bytes", "What a job must be able to pin."),
    ("finding", "How many such findings there are."),
    ("silenced_findings", "How many findings a silence of the configuration hides."),
    ("blame_timestamp_seconds", "When a run of preflight suspected the port, or confirmed its fault."),
    ("mute_end_timestamp_seconds", "When the host's maintenance ends."),
    ("source_up", "1 if the source was read, 0 if it is there and could not be."),
    ("source_duration_seconds", "How long the source took in the last cycle."),
    ("launcher_ready", "1 if a job would start, 0 if it would fail; for launchers in the verdict."),
    ("launcher_status", "1 for the status of a launcher in the verdict, 0 for the others."),
    ("daemon_memlock_bytes", "The lowest memlock limit among the launcher's daemons."),
    ("next_start_memlock_bytes", "The daemon's memlock limit after a restart."),
    ("job_memlock_bytes", "The memlock limit that a job gets."),
    ("job_memlock_from_submitter", "1 if the submitter's limit replaces the job's soft one."),
    ("job_nofile", "The limit on open files that a job gets."),
    ("submit_memlock_bytes", "The memlock limit that is sent with a job from here."),
    ("submit_nofile", "The limit on open files that is sent with a job from here."),
    ("trial_success", "1 if the trial got through this step, 0 if it failed there."),
    ("trial_age_seconds", "The trial's age at the last cycle."),
    ("trial_pinned_bytes", "What the trial had pinned, on this device and those before it."),
    ("device_info", "The device's driver, firmware and model."),
    ("device_usable", "1 if jobs are expected to use the device."),
    ("device_max_objects", "The most objects that the device claims to hold."),
    ("device_objects", "The objects in use, as the kernel counts them."),
    ("port_active", "1 if the port is active."),
    ("port_rate_bytes_per_second", "The port's rate."),
    ("rails", "How many ports jobs are meant to use."),
    ("rail_info", "The rail's transport, and the kind of network that UCX finds there."),
    ("rail_active", "1 if the rail is active."),
    ("rail_mtu_bytes", "The most payload in one RDMA packet."),
    ("rail_routable_gid_index", "The GID index at which a RoCE rail has its routable address."),
    ("rail_gid_index", "The GID index that the library would use on a RoCE rail."),
    ("rail_pkey", "The P_Key that the library would use; 32768 is added for a full member."),
    ("rail_link_downed_total", "How often the rail's link went down."),
    ("rail_errors_total", "The rail's link errors."),
    ("class_min_firmware_info", "The least firmware that the host's class accepts."),
    ("last_event_timestamp_seconds", "When the last event of this kind was noticed."),
    ("jobs", "The processes that hold RDMA resources."),
    ("jobs_pinned_bytes", "What those processes have pinned together."),
    ("cycles_total", "Cycles since the daemon started."),
    ("config_last_reload_successful", "0 if the last reload failed and the old configuration is still in use."),
];

fn seconds_since_epoch(time: &str) -> Option<f64> {
    Some(humantime::parse_rfc3339(time).ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs_f64())
}

pub fn render(report: &Report, config: &Config, cycles: u64) -> String {
    let mut series = identity(Some(report), config);
    series.count("cycles_total", &[], Some(cycles));
    series.status("status", &[], report.status);
    series.flag("has_unknown", &[], report.has_unknown);
    series.count("memory_bytes", &[], report.memory_bytes);
    series.count("required_memlock_bytes", &[], report.required_memlock);
    series.count("jobs", &[], report.job_count);
    series.count("jobs_pinned_bytes", &[], report.jobs_pinned_bytes);
    findings(&mut series, report);
    maintenance::add(&mut series, report);
    let is_there = |state| !matches!(state, SourceState::Absent | SourceState::Skipped);
    for source in report.sources.iter().filter(|source| is_there(source.state)) {
        let labels = [("source", source.name.as_str())];
        series.flag("source_up", &labels, source.state == SourceState::Ok);
        series.add("source_duration_seconds", &labels, source.seconds);
    }
    report.launchers.iter().for_each(|each| launcher(&mut series, each));
    report.devices.iter().for_each(|each| device(&mut series, each));
    rails::add(&mut series, report);
    series.text(&HELP)
}

/// The metrics that remain valid when the last report is stale, or when there is no report yet.
pub fn render_stale(report: Option<&Report>, config: &Config) -> String {
    let mut series = identity(report, config);
    series.status("status", &[], Status::Unknown);
    series.flag("has_unknown", &[], true);
    series.text(&HELP)
}

pub fn render_reload(succeeded: bool) -> String {
    let mut series = Series::default();
    series.flag("config_last_reload_successful", &[], succeeded);
    series.text(&HELP)
}

fn identity(report: Option<&Report>, config: &Config) -> Series {
    let mut series = Series::default();
    let cluster = report.map_or(&config.cluster, |report| &report.cluster).as_deref();
    let version = ("version", crate::report::VERSION);
    series.flag("info", &[version, ("cluster_name", cluster.unwrap_or_default())], true);
    series.add("collection_interval_seconds", &[], config.interval.as_secs_f64());
    let Some(report) = report else { return series };
    report.roles.iter().for_each(|role| series.flag("role", &[("role", role.as_str())], true));
    report.class.iter().for_each(|class| series.flag("class", &[("class", class)], true));
    series.add("last_collection_timestamp_seconds", &[], seconds_since_epoch(&report.collected_at));
    maintenance::add_mute(&mut series, report);
    series
}

fn findings(series: &mut Series, report: &Report) {
    let mut counts = BTreeMap::<_, u64>::new();
    for finding in &report.findings {
        let labels = [
            ("code", finding.code.to_string()),
            ("severity", finding.severity.to_string()),
            ("scope", finding.scope.to_string()),
            ("launcher", finding.launcher.clone().unwrap_or_default()),
            ("resource", finding.resource.clone().unwrap_or_default()),
            ("device", finding.device.clone().unwrap_or_default()),
            ("port", finding.port.map(|port| port.to_string()).unwrap_or_default()),
        ];
        *counts.entry(labels).or_default() += 1;
    }
    for (labels, count) in &counts {
        let labels = labels.each_ref().map(|(name, value)| (*name, value.as_str()));
        series.count("finding", &labels, Some(*count));
    }
}

fn launcher(series: &mut Series, launcher: &Launcher) {
    let name = launcher.name.as_str();
    let labels = [("launcher", name)];
    if launcher.in_verdict {
        series.status("launcher_status", &labels, launcher.status);
        // Omit the series if part of the verdict is unknown, unless jobs are certain to fail.
        if launcher.status == Status::Fail || !launcher.has_unknown {
            series.flag("launcher_ready", &labels, launcher.status != Status::Fail);
        }
    }
    let lowest = |bound: fn(Bounds) -> Option<Limit>| {
        launcher.daemons.iter().filter_map(|daemon| bound(daemon.limits.memlock)).min()
    };
    let daemons = Bounds { soft: lowest(|it| it.soft), hard: lowest(|it| it.hard) };
    series.bounds("daemon_memlock_bytes", name, daemons);
    series.bounds("next_start_memlock_bytes", name, launcher.next_start.memlock);
    series.bounds("job_memlock_bytes", name, launcher.job.memlock.bounds());
    series.bounds("job_nofile", name, launcher.job.nofile.bounds());
    if launcher.job.memlock.hard.is_some() {
        series.flag("job_memlock_from_submitter", &labels, launcher.job.memlock.from_submitter);
    }
    series.limit("submit_memlock_bytes", &labels, launcher.sent_memlock());
    series.limit("submit_nofile", &labels, launcher.sent_limit(Resource::Nofile));
    launcher.trials.iter().for_each(|each| trial(series, name, each));
}

fn trial(series: &mut Series, launcher: &str, trial: &Trial) {
    if trial.result == TrialResult::Skipped {
        return;
    }
    let (launcher, device) = (("launcher", launcher), ("device", trial.device.as_str()));
    series.count("trial_age_seconds", &[launcher, device], trial.age_seconds);
    series.count("trial_pinned_bytes", &[launcher, device], trial.pinned_bytes);
    let has_failed = trial.result == TrialResult::Fail;
    for &step in Step::VARIANTS {
        let stopped_here = trial.step.as_deref() == Some(step.name());
        // Not every device's trial includes RTR, so that step has a series only if it failed.
        let is_shown = if stopped_here { has_failed } else { step != Step::Rtr };
        if is_shown {
            series.flag("trial_success", &[launcher, device, ("step", step.name())], !stopped_here);
        }
        if stopped_here {
            break;
        }
    }
}

fn device(series: &mut Series, device: &Device) {
    let name = ("device", device.name.as_str());
    let [driver, firmware, model] = [&device.driver, &device.firmware, &device.model]
        .map(|it| it.as_deref().unwrap_or_default());
    let labels = [name, ("driver", driver), ("firmware", firmware), ("model", model)];
    series.flag("device_info", &labels, true);
    series.flag("device_usable", &[name], device.usable);
    for object in ["pd", "cq", "cqe", "qp", "mr", "srq"] {
        let cap = device.caps.get(&format!("max_{object}")).copied();
        series.count("device_max_objects", &[name, ("object", object)], cap);
    }
    for (object, &count) in &device.in_use {
        series.count("device_objects", &[name, ("object", object)], Some(count));
    }
    for port in &device.ports {
        let labels = [name, ("port", &port.number.to_string())];
        if port.state != "unknown" {
            series.flag("port_active", &labels, port.state.starts_with("active"));
        }
        let rate = port.rate_gbps.map(|gbps| gbps * 1e9 / 8.0);
        series.add("port_rate_bytes_per_second", &labels, rate);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_has_a_series_for_each_step_that_it_attempted() {
        let (device, step) = ("mlx5_1".into(), Some("pd".into()));
        let trials = vec![Trial { device, result: TrialResult::Fail, step, ..Trial::default() }];
        let launchers = vec![Launcher { name: "ssh".into(), trials, ..Launcher::default() }];
        let text = render(&Report { launchers, ..Report::default() }, &Config::default(), 1);
        let prefix = r#"rdma_health_trial_success{launcher="ssh",device="mlx5_1",step="#;
        let series: Vec<_> = text.lines().filter_map(|line| line.strip_prefix(prefix)).collect();
        assert_eq!(series, [r#""list"} 1"#, r#""open"} 1"#, r#""pd"} 0"#]);
    }

    #[test]
    fn the_manual_has_every_metric() {
        let manual = include_str!("../../../../docs/metrics.md");
        for (name, _) in HELP {
            assert!(manual.contains(&format!("| `{name}` |")), "{name}");
        }
    }
}
