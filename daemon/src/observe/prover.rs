//! When trials run, and what they last found.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdma_health_probes::child::Runner;
use rdma_health_probes::verbs::{self, Caps, Load, Outcome, Request, Results, Target};
use rdma_health_probes::{Fault, FaultKind};

use super::Cycle;
use crate::config::{Config, Trials};
use crate::launchers::predict::{self, Node};
use crate::model::facts::{Access, Device, Trial};

/// A failure is tried again in each cycle this many times, and then only with the other trials.
const QUICK_RETRIES: u32 = 10;

/// What makes a device another one, as far as a trial goes.
#[derive(PartialEq)]
struct Identity {
    name: String,
    node_guid: Option<String>,
    firmware: Option<String>,
    access: Access,
    usable: bool,
}

struct Record {
    load: Load,
    device: String,
    outcome: Outcome,
    at: Instant,
    /// How many times in a row it has had this outcome.
    repeats: u32,
    idle: bool,
}

pub struct Prover {
    runner: Runner,
    devices: Vec<Identity>,
    records: Vec<Record>,
    /// Empty for a device that was asked and did not say.
    caps: BTreeMap<String, Caps>,
    due: Instant,
}

fn target(device: &Device) -> Option<Target> {
    let Access::Through(uverbs) = &device.access else { return None };
    Some(Target { name: device.name().into(), node: Some(uverbs.path.clone()) })
}

impl Record {
    /// Whether it went wrong in a way that the load's own limit does not account for.
    fn is_suspect(&self, required_memlock: u64) -> bool {
        match &self.outcome {
            Outcome::Finished { failure, .. } => {
                failure.is_some() && !self.load.memlock.is_below(required_memlock)
            }
            Outcome::NotRun(fault) => fault.is_absent(),
            Outcome::Interrupted { .. } => false,
        }
    }

    fn fault(&self) -> Option<&Fault> {
        self.outcome.fault()
    }
}

impl Prover {
    pub fn new(config: &Config) -> Self {
        let (devices, records, caps) = Default::default();
        Self {
            runner: Runner::new(config.trial_timeout),
            devices,
            records,
            caps,
            due: Instant::now(),
        }
    }

    pub fn reconfigure(&mut self, old: &Config, new: &Config) {
        if new.trial_timeout != old.trial_timeout {
            self.runner = Runner::new(new.trial_timeout);
        }
        self.due = self.due.min(Instant::now() + new.trial_interval);
    }

    pub fn prove(&mut self, cycle: &mut Cycle) {
        cycle.facts.trials_off = match cycle.config.trials {
            _ if !cycle.sysfs_is_live => Some("sysfs is not the live one"),
            Trials::Off => Some("trials are off in the configuration"),
            _ => None,
        };
        self.forget_changed(&cycle.facts.devices);
        let is_due = cycle.fresh || Instant::now() >= self.due;
        if is_due {
            // Spread, so that a cluster's nodes do not all call their firmware at once.
            self.due =
                Instant::now() + cycle.config.trial_interval.mul_f64(0.8 + 0.4 * fastrand::f64());
            self.caps.retain(|_, caps| !caps.is_empty());
        }
        match cycle.facts.trials_off {
            Some(reason) => cycle.guard.skip("verbs", reason),
            None => self.run_trials(cycle, is_due),
        }
        self.ask_for_caps(cycle);
        for device in &mut cycle.facts.devices {
            device.caps = self.caps.get(device.name()).cloned().unwrap_or_default();
        }
    }

    fn forget_changed(&mut self, devices: &[Device]) {
        let identity = |device: &Device| Identity {
            name: device.name().into(),
            node_guid: device.sysfs.node_guid.clone(),
            firmware: device.sysfs.firmware.clone(),
            access: device.access.clone(),
            usable: device.usable,
        };
        let now: Vec<Identity> = devices.iter().map(identity).collect();
        if now != self.devices {
            let before = std::mem::replace(&mut self.devices, now);
            let unchanged = |name: &String| {
                self.devices.iter().any(|it| it.name == *name && before.contains(it))
            };
            self.records.retain(|record| unchanged(&record.device));
            self.caps.retain(|name, _| unchanged(name));
            self.due = Instant::now();
        }
    }

    fn run_trials(&mut self, cycle: &mut Cycle, is_due: bool) {
        let node = Node::new(&cycle.facts, cycle.config);
        let required = node.required_memlock;
        let loads = match cycle.once {
            Some(question) => predict::loads(&node, &question.job(), question.launcher.as_deref()),
            None => predict::loads(&node, &Default::default(), None),
        };
        self.records.retain(|record| loads.contains(&record.load));
        let spares_jobs = cycle.config.trials == Trials::Idle && !cycle.fresh;
        // A failure must not stand for as long as jobs follow one another.
        let is_spared = |device: &Device| {
            let is_suspect = |it: &Record| it.device == device.name() && it.is_suspect(required);
            spares_jobs && device.held == Some(true) && !self.records.iter().any(is_suspect)
        };
        let devices: Vec<Device> = (cycle.facts.usable_devices())
            .filter(|device| !is_spared(device) && target(device).is_some())
            .cloned()
            .collect();
        // What hung once would hang again, and hold up every cycle.
        let hangs = |records: &[Record]| {
            records.iter().filter_map(Record::fault).any(|it| it.kind == FaultKind::Timeout)
        };
        if is_due {
            self.records
                .retain(|record| record.fault().is_none_or(|it| it.kind != FaultKind::Timeout));
        }
        for load in &loads {
            let wants_trial = |device: &Device| {
                self.record(load, device.name()).is_none_or(|it| {
                    it.is_suspect(required)
                        && (it.repeats < QUICK_RETRIES || it.idle != (device.held == Some(false)))
                })
            };
            if !devices.is_empty()
                && !hangs(&self.records)
                && (is_due || devices.iter().any(wants_trial))
            {
                let outcomes =
                    self.run(cycle, devices.iter().filter_map(target).collect(), Some(*load));
                self.keep(load, &devices, outcomes);
            }
        }
        if !self.records.is_empty() {
            cycle.guard.note("verbs", self.records.iter().find_map(Record::fault), Duration::ZERO);
        }
        let trial = |record: &Record| Trial {
            load: record.load,
            unhindered: record.load == loads[0],
            device: record.device.clone(),
            outcome: record.outcome.clone(),
            age: record.at.elapsed(),
            confirmed: record.repeats > 1 || cycle.once.is_some(),
            idle: record.idle,
        };
        cycle.facts.trials = self.records.iter().map(trial).collect();
    }

    fn record(&self, load: &Load, device: &str) -> Option<&Record> {
        self.records.iter().find(|record| record.load == *load && record.device == device)
    }

    fn keep(&mut self, load: &Load, devices: &[Device], mut outcomes: BTreeMap<String, Outcome>) {
        for device in devices {
            let Some(outcome) = outcomes.remove(device.name()) else { continue };
            let idle = device.held == Some(false);
            let is_same = |earlier: &&Record| match (&earlier.outcome, &outcome) {
                _ if earlier.idle != idle => false,
                (Outcome::Finished { failure: a, .. }, Outcome::Finished { failure: b, .. }) => {
                    a.is_some() == b.is_some()
                }
                (a, b) => a == b,
            };
            let repeats = self
                .record(load, device.name())
                .filter(is_same)
                .map_or(1, |it| it.repeats.saturating_add(1));
            self.records.retain(|record| record.load != *load || record.device != device.name());
            let device = device.name().into();
            self.records.push(Record {
                load: *load,
                device,
                outcome,
                at: Instant::now(),
                repeats,
                idle,
            });
        }
    }

    fn run(
        &mut self,
        cycle: &mut Cycle,
        devices: Vec<Target>,
        load: Option<Load>,
    ) -> BTreeMap<String, Outcome> {
        let user = cycle.once.and_then(|question| question.user.clone());
        let start = Instant::now();
        let Results { outcomes, caps } = verbs::run(&self.runner, &Request { devices, user, load });
        cycle.guard.note("verbs", outcomes.values().find_map(Outcome::fault), start.elapsed());
        self.caps.extend(caps);
        outcomes
    }

    /// For the devices that no trial has opened.
    fn ask_for_caps(&mut self, cycle: &mut Cycle) {
        let unasked =
            |device: &&Device| !device.management && !self.caps.contains_key(device.name());
        let targets: Vec<Target> =
            cycle.facts.devices.iter().filter(unasked).filter_map(target).collect();
        self.caps.extend(targets.iter().map(|target| (target.name.clone(), Caps::new())));
        let is_broken =
            self.records.iter().filter_map(Record::fault).any(|it| it.kind != FaultKind::Skipped);
        if !targets.is_empty() && !is_broken {
            self.run(cycle, targets, None);
        }
    }
}
