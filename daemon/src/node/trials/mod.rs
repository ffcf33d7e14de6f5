//! Runs the trials that the schedule finds due, each in a child with a deadline.

pub mod paths;
mod schedule;

use std::time::{Duration, Instant};

use rdma_health_probes::child::Runner;
use rdma_health_probes::verbs::{self, Load, Outcome, Request, Results, Target};

use crate::config::{Config, Trials};
use crate::node::collect::CycleOptions;
use crate::node::facts::{Access, Device, Hardware};
use crate::node::launchers::Observation;
use crate::node::launchers::predict::{self, Job, Node};
use crate::node::libraries::Libraries;
use crate::node::reader::SourceLog;
use crate::report::rail::Transport;
use paths::Paths;
use schedule::{CycleInputs, Schedule};

const SOURCE: &str = "verbs";

pub struct TrialRunner {
    runner: Runner,
    schedule: Schedule,
    sysfs_is_live: bool,
    /// True for `check`, which runs each trial once and so must count the first failure.
    is_once: bool,
}

impl TrialRunner {
    pub fn new(config: &Config, sysfs_is_live: bool, is_once: bool) -> Self {
        let runner = Runner::new(config.trial_timeout);
        Self { runner, schedule: Schedule::default(), sysfs_is_live, is_once }
    }

    /// Runs the trials that are due, and adds the latest results and device caps to the
    /// observation.
    pub fn prove(
        &mut self,
        observation: &mut Observation,
        options: CycleOptions,
        job: &Job,
        ledger: &mut SourceLog,
    ) {
        let config = options.config;
        self.runner = self.runner.with_timeout(config.trial_timeout);
        let off = match config.trials {
            _ if !self.sysfs_is_live => Some("sysfs is not the live one"),
            Trials::Off => Some("trials are off in the configuration"),
            _ => None,
        };
        off.into_iter().for_each(|reason| ledger.skip(SOURCE, reason));
        let node = Node::new(observation, config);
        let loads =
            if off.is_some() { Vec::new() } else { predict::loads(&node, job, options.named) };
        let paths = paths::choose(&observation.facts.hardware);
        let mut cycle = CycleInputs {
            now: Instant::now(),
            fresh: options.fresh,
            announced: options.announced,
            spares_jobs: config.trials == Trials::Idle,
            interval: config.trial_interval,
            jitter: fastrand::f64(),
            required_memlock: node.required_memlock,
            loads: &loads,
            paths: &paths,
            devices: &observation.facts.hardware.devices,
        };
        for trial in self.schedule.plan(&cycle) {
            // After one trial has hung, the next would hang too and delay the cycle again.
            if !self.schedule.has_hung() {
                let asked = (Some(&trial.load) == loads.first()).then_some(&paths);
                let results =
                    self.run(request(&trial.devices, Some(trial.load), asked), job, ledger);
                if asked.is_some() {
                    self.schedule.record_paths(&trial, &paths, &results);
                }
                cycle.now = Instant::now();
                self.schedule.record(&trial, results.outcomes, cycle.now);
            }
        }
        let without_caps = self.schedule.lacking_caps(cycle.devices);
        if !without_caps.is_empty() {
            self.run(request(&without_caps, None, None), job, ledger);
        }

        let facts = &mut observation.facts;
        (facts.proof.trials, facts.proof.off) =
            (self.schedule.trials(&loads, Instant::now(), self.is_once), off);
        if off.is_none() {
            facts.proof.attempts = self.schedule.attempts(&paths, self.is_once);
            facts.proof.dma_buf = self.schedule.dma_buf();
        }
        for trial in &facts.proof.trials {
            ledger.note(SOURCE, trial.outcome.fault().as_ref(), Duration::ZERO);
        }
        for device in facts.hardware.devices.iter_mut() {
            device.caps = self.schedule.caps.get(device.name()).cloned().unwrap_or_default();
        }
        self.add_mtus(&mut facts.hardware);
    }

    /// Fills in the MTU of InfiniBand rails from the trials, because sysfs does not show it.
    fn add_mtus(&self, hardware: &mut Hardware) {
        let libraries = Libraries::new(&hardware.library_files);
        let active = hardware.rails.iter_mut().filter(|it| it.active);
        for rail in active.filter(|it| it.transport == Transport::Infiniband) {
            rail.mtu = self.schedule.mtu(&rail.device, rail.port);
            if let Some(device) = hardware.devices.iter().find(|it| it.name() == rail.device) {
                libraries.predict(rail, device);
            }
        }
    }

    fn run(&mut self, request: Request, job: &Job, ledger: &mut SourceLog) -> Results {
        let start = Instant::now();
        let mut results = verbs::run(&self.runner, &Request { user: job.user.cloned(), ..request });
        let fault = results.outcomes.values().find_map(Outcome::fault);
        ledger.note(SOURCE, fault.as_ref(), start.elapsed());
        self.schedule.caps.append(&mut results.caps);
        results
    }
}

/// Builds a request to try the `devices` that have a uverbs node. If `paths` are given, every
/// device is also asked whether it supports dma-buf, even a device that has no path.
pub fn request(devices: &[&Device], load: Option<Load>, paths: Option<&Paths>) -> Request {
    let mut request = Request { load, ..Request::default() };
    for device in devices {
        let (name, Access::Through(uverbs)) = (device.name(), &device.access) else { continue };
        request.devices.push(Target { name: name.into(), node: Some(uverbs.path.clone()) });
        if let Some(paths) = paths {
            let chosen = paths.get(name).into_iter().flatten();
            request.paths.insert(name.into(), chosen.map(|&(_, path)| path).collect());
        }
    }
    request
}
