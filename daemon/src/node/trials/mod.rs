//! Runs the trials that the schedule finds due, each in a child with a deadline.

pub mod paths;
mod schedule;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdma_health_probes::child::Runner;
use rdma_health_probes::users::User;
use rdma_health_probes::verbs::{self, Connections, Load, Request, Target};

use crate::config::{Config, Trials};
use crate::node::collect::{Ledger, Occasion};
use crate::node::facts::trial::Outcome;
use crate::node::facts::{Access, Device, Hardware};
use crate::node::launchers::Observation;
use crate::node::launchers::predict::{self, Job, Node};
use crate::node::libraries::Libraries;
use crate::report::rail::Transport;
use paths::Paths;
use schedule::{Schedule, Situation};

const SOURCE: &str = "verbs";

pub struct Prover {
    runner: Runner,
    schedule: Schedule,
    sysfs_is_live: bool,
    /// `check` has one trial only, and so believes its first failure.
    is_once: bool,
}

impl Prover {
    pub fn new(config: &Config, sysfs_is_live: bool, is_once: bool) -> Self {
        let runner = Runner::new(config.trial_timeout);
        Self { runner, schedule: Schedule::default(), sysfs_is_live, is_once }
    }

    /// Adds the trials of `job`, and the devices' caps, to the observation.
    pub fn prove(
        &mut self,
        observation: &mut Observation,
        occasion: Occasion,
        job: &Job,
        ledger: &mut Ledger,
    ) {
        let config = occasion.config;
        self.runner = self.runner.with_timeout(config.trial_timeout);
        let off = match config.trials {
            _ if !self.sysfs_is_live => Some("sysfs is not the live one"),
            Trials::Off => Some("trials are off in the configuration"),
            _ => None,
        };
        off.into_iter().for_each(|reason| ledger.skip(SOURCE, reason));
        let node = Node::new(observation, config);
        let loads =
            if off.is_some() { Vec::new() } else { predict::loads(&node, job, occasion.named) };
        let paths = paths::choose(&observation.facts.hardware);
        let mut situation = Situation {
            now: Instant::now(),
            fresh: occasion.fresh,
            announced: occasion.announced,
            spares_jobs: config.trials == Trials::Idle,
            interval: config.trial_interval,
            chance: fastrand::f64(),
            required_memlock: node.required_memlock,
            loads: &loads,
            paths: &paths,
            devices: &observation.facts.hardware.devices,
        };
        for order in self.schedule.plan(&situation) {
            // What hung once would hang again, and hold up the cycle once more.
            if !self.schedule.has_hung() {
                let asked = (Some(&order.load) == loads.first()).then_some(&paths);
                let (outcomes, connections) =
                    self.run(&order.devices, Some(order.load), asked, job.user, ledger);
                if asked.is_some() {
                    self.schedule.record_paths(&order, &paths, &connections);
                }
                situation.now = Instant::now();
                self.schedule.record(&order, outcomes, situation.now);
            }
        }
        let without_caps = self.schedule.lacking_caps(situation.devices);
        if !without_caps.is_empty() {
            self.run(&without_caps, None, None, job.user, ledger);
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
        for device in &mut facts.hardware.devices {
            device.caps = self.schedule.caps.get(device.name()).cloned().unwrap_or_default();
        }
        self.add_mtus(&mut facts.hardware);
    }

    /// sysfs does not show the MTU of an InfiniBand port.
    fn add_mtus(&self, hardware: &mut Hardware) {
        let libraries = Libraries::new(&hardware.library_files);
        for rail in hardware
            .rails
            .iter_mut()
            .filter(|it| it.active && it.transport == Transport::Infiniband)
        {
            rail.mtu = self.schedule.mtu(&rail.device, rail.port);
            if let Some(device) = hardware.devices.iter().find(|it| it.name() == rail.device) {
                libraries.predict(rail, device);
            }
        }
    }

    fn run(
        &mut self,
        devices: &[&Device],
        load: Option<Load>,
        paths: Option<&Paths>,
        user: Option<&User>,
        ledger: &mut Ledger,
    ) -> (BTreeMap<String, Outcome>, BTreeMap<String, Connections>) {
        let target = |device: &&Device| {
            let Access::Through(uverbs) = &device.access else { return None };
            Some(Target { name: device.name().into(), node: Some(uverbs.path.clone()) })
        };
        let request = Request {
            devices: devices.iter().filter_map(target).collect(),
            user: user.cloned(),
            load,
        };
        // A device without a path is still asked about dma-buf.
        let of_device = |device: &&Device| {
            let chosen = paths?.get(device.name()).into_iter().flatten();
            Some((device.name().into(), chosen.map(|&(_, path)| path).collect()))
        };
        let paths = devices.iter().filter_map(of_device).collect();
        let start = Instant::now();
        let (results, connections) = verbs::run_and_connect(&self.runner, &request, paths);
        ledger.note(
            SOURCE,
            results.outcomes.values().find_map(verbs::Outcome::fault),
            start.elapsed(),
        );
        self.schedule.caps.extend(results.caps);
        let outcomes = results.outcomes.into_iter().map(|(device, it)| (device, it.into()));
        (outcomes.collect(), connections)
    }
}
