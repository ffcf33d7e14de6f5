//! Trials, objects and running jobs, which no tree of files can stand in for.

use std::time::Duration;

use rdma_health_probes::access::{self, Uverbs};
use rdma_health_probes::cgroup::RdmaLimit;
use rdma_health_probes::devices::{self, Port};
use rdma_health_probes::holders::SchedulerJob;
use rdma_health_probes::processes::Process;
use rdma_health_probes::slurm_conf::SlurmConf;
use rdma_health_probes::verbs::{Failure, Outcome, Step};

use crate::config::Config;
use crate::judge::verdict::{Answer, Question, evaluate};
use crate::launchers::predict::{self, Node};
use crate::model::facts::{Access, Daemon, Device, Facts, Job, Launcher, SeenDevice, Trial};
use crate::model::report::{Bounds, Code, Limit, Limits, Severity};
use crate::present::metrics;

fn process(uid: u32, memlock: Limit) -> Process {
    let limits = Limits { memlock: Bounds::both(memlock), ..Limits::default() };
    Process { pid: 812, uid, name: "slurmd".into(), limits, ..Process::default() }
}

fn device(name: &str, driver: &str) -> Device {
    let port = Port {
        number: 1,
        state: Some("active".into()),
        link_layer: Some("infiniband".into()),
        ..Port::default()
    };
    let node = Ok(access::Node { mode: 0o666, uid: 0, gid: 0, has_acl: false });
    Device {
        sysfs: devices::Device {
            name: name.into(),
            driver: Some(driver.into()),
            ports: vec![port],
            ..Default::default()
        },
        usable: true,
        access: Access::Through(Uverbs {
            path: "/dev/infiniband/uverbs0".into(),
            numbers: None,
            node,
        }),
        held: Some(false),
        ..Device::default()
    }
}

/// A Slurm node with no limit, and two HCAs on which the trial passed.
fn healthy() -> Facts {
    let daemons = vec![Daemon { process: process(0, Limit::Unlimited), unit: None }];
    let mut facts = Facts {
        launchers: vec![Launcher { name: "slurm".into(), daemons, ..Launcher::default() }],
        slurm_conf: Some(Ok(SlurmConf::default())),
        devices: vec![device("mlx5_0", "mlx5_core"), device("mlx5_1", "mlx5_core")],
        ..Facts::default()
    };
    let load = predict::loads(&Node::new(&facts, &Config::default()), &Default::default(), None)[0];
    let trial = |device: &Device| Trial {
        load,
        unhindered: true,
        device: device.name().into(),
        outcome: Outcome::Finished { failure: None, pinned_bytes: 0 },
        age: Duration::ZERO,
        confirmed: true,
        idle: true,
    };
    facts.trials = facts.devices.iter().map(trial).collect();
    facts
}

fn refuse(facts: &mut Facts, step: Step, errno: &str) {
    let failure = Some(Failure { step, errno: errno.into() });
    facts.trials[1].outcome = Outcome::Finished { failure, pinned_bytes: 0 };
}

fn fill(facts: &mut Facts, qps: u64) {
    facts.devices[1].caps.insert("max_qp".into(), 1000);
    facts.devices[1].in_use.insert("qp".into(), qps);
}

fn limit_cgroup(facts: &mut Facts, max: u64, current: u64) {
    let (file, device, key) = ("rdma.max".into(), "mlx5_1".into(), "hca_object".into());
    facts.launchers[0].cgroup_limits.push(RdmaLimit { file, device, key, max, current });
}

fn run_job(facts: &mut Facts, memlock: Limit) -> &mut Job {
    let scheduled = Some(SchedulerJob { launcher: "slurm", id: "42".into() });
    facts.jobs.push(Job { process: process(1000, memlock), scheduled, ..Job::default() });
    &mut facts.jobs[0]
}

/// The prolog's answer, and each finding that is more than information.
fn verdict(change: impl FnOnce(&mut Facts)) -> String {
    let mut facts = healthy();
    change(&mut facts);
    let question = Question { launcher: Some("slurm".into()), ..Question::default() };
    let report = evaluate(&facts, &Config::default(), &question);
    let answer = Answer::of(&report, Some("slurm"));
    let grave =
        report.findings.iter().filter(|it| it.severity != Severity::Info || it.leaves_unknown);
    let status = if answer.drains { "drain".into() } else { answer.status.to_string() };
    grave.fold(status, |text, it| format!("{text}, {} {}", it.code, it.scope))
}

#[test]
fn a_refusal_drains_only_an_idle_node_on_which_it_repeats() {
    assert_eq!(verdict(|_| {}), "ok");
    let with = |change: fn(&mut Facts)| {
        verdict(|facts| {
            refuse(facts, Step::Qp, "ENOMEM");
            change(facts);
        })
    };
    assert_eq!(with(|_| {}), "drain, device_exhausted node");
    assert_eq!(with(|facts| facts.trials[1].confirmed = false), "warn, device_exhausted node");
    assert_eq!(with(|facts| facts.trials[1].idle = false), "fail, device_exhausted job");
    assert_eq!(with(|facts| facts.devices[1].held = Some(true)), "fail, device_exhausted job");
    assert_eq!(with(|facts| facts.devices[1].held = None), "fail, device_exhausted job");
}

#[test]
fn the_step_and_errno_tell_the_cause() {
    for (step, errno, expected) in [
        (Step::List, "ENOENT", "drain, provider_missing node"),
        (Step::Open, "EPERM", "unknown, device_node_restricted node"),
        (Step::Open, "ENOMEM", "drain, device_exhausted node"),
        (Step::Cq, "EINVAL", "drain, trial_failed node"),
        (Step::Map, "ENOMEM", "unknown, trial_failed node"),
    ] {
        assert_eq!(verdict(|facts| refuse(facts, step, errno)), expected);
    }
}

#[test]
fn a_nic_of_another_make_beside_working_hcas_only_warns() {
    let unreachable = |driver: &str, access: Access| {
        verdict(|facts| {
            facts.devices[1] = Device { access, ..device("mlx5_1", driver) };
            facts.trials.pop();
        })
    };
    assert_eq!(unreachable("mlx5_core", Access::NoUverbs), "drain, uverbs_missing node");
    assert_eq!(unreachable("ice", Access::NoUverbs), "warn, uverbs_missing node");
    assert_eq!(unreachable("mlx5_core", Access::OtherNamespace), "warn, netns_exclusive node");
}

#[test]
fn a_device_that_is_not_set_up_yet_is_unknown_after_a_boot() {
    let booting = verdict(|facts| {
        facts.devices[1].access = Access::NoUverbs;
        facts.host.uptime_seconds = Some(20.0);
    });
    assert_eq!(booting, "unknown, uverbs_missing node");
}

#[test]
fn objects_are_held_against_caps_and_cgroups() {
    assert_eq!(verdict(|facts| fill(facts, 899)), "ok");
    assert_eq!(verdict(|facts| fill(facts, 900)), "warn, device_nearly_full node");
    assert_eq!(verdict(|facts| fill(facts, 1000)), "drain, device_exhausted node");
    let busy = |max, current| {
        verdict(|facts| {
            facts.devices[1].held = Some(true);
            limit_cgroup(facts, max, current);
        })
    };
    assert_eq!(busy(2000, 100), "ok");
    assert_eq!(busy(2000, 1990), "warn, device_nearly_full job");
    assert_eq!(busy(2000, 2000), "fail, device_exhausted job");
    assert_eq!(busy(3, 3), "drain, device_exhausted node");
    let filled_since_the_census = verdict(|facts| limit_cgroup(facts, 2000, 2000));
    assert_eq!(filled_since_the_census, "fail, device_exhausted job");
}

#[test]
fn a_lost_device_fails_the_node_if_it_was_infiniband() {
    let lost = |infiniband, exclusive| {
        verdict(|facts| {
            facts.namespaces_exclusive = exclusive;
            facts.seen.insert(
                "mlx5_2".into(),
                SeenDevice { ports: [(1, infiniband)].into(), ..Default::default() },
            );
        })
    };
    assert_eq!(lost(true, false), "drain, device_gone node");
    assert_eq!(lost(false, false), "warn, device_gone node");
    assert_eq!(lost(true, true), "ok");
}

#[test]
fn running_jobs_are_warned_of_and_change_no_verdict() {
    let starved = verdict(|facts| {
        run_job(facts, Limit::Finite(1 << 20)).process.pinned_bytes = Some(1 << 20)
    });
    assert_eq!(starved, "ok, job_near_limit job, prediction_contradicted job");
    let holding = |qps, rises| {
        verdict(|facts| {
            let job = run_job(facts, Limit::Unlimited);
            (job.objects, job.rises) = ([("qp".into(), qps)].into(), rises);
        })
    };
    assert_eq!(holding(2000, 0), "ok");
    assert_eq!(holding(2000, 5), "ok, job_holds_many_objects job");
    assert_eq!(holding(20_000, 0), "ok, job_holds_many_objects job");
}

#[test]
fn a_trial_has_a_series_for_each_step_that_it_attempted() {
    let mut facts = healthy();
    refuse(&mut facts, Step::Pd, "ENOMEM");
    let config = Config::default();
    let text = metrics::render(&evaluate(&facts, &config, &Question::default()), &config);
    let prefix = r#"rdma_health_trial_success{launcher="slurm",device="mlx5_1",step="#;
    let series: Vec<_> = text.lines().filter_map(|line| line.strip_prefix(prefix)).collect();
    assert_eq!(series, [r#""list"} 1"#, r#""open"} 1"#, r#""pd"} 0"#]);
}

#[test]
fn the_manual_has_every_finding_and_metric() {
    let findings = include_str!("../../../../docs/findings.md");
    let headings: Vec<_> = findings.lines().filter_map(|line| line.strip_prefix("### ")).collect();
    assert_eq!(headings, Code::ALL.iter().map(|code| code.as_str()).collect::<Vec<_>>());
    let manual = include_str!("../../../../docs/metrics.md");
    for (name, _) in metrics::HELP {
        assert!(manual.contains(&format!("| `{name}` |")), "{name}");
    }
}
