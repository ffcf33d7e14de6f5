//! Which trials are due, and what the last ones found. A pure state machine: the time, jitter and
//! the outcomes are all passed in.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdma_health_probes::FaultKind;
use rdma_health_probes::verbs::{Caps, Connections, Load};

use super::paths::{PathHistory, Paths};
use crate::node::facts::trial::{Attempt, Outcome, Trial};
use crate::node::facts::{Access, Device, Holding};

/// A failure is tried again in each cycle this many times, and then only with the other trials.
const QUICK_RETRIES: u32 = 10;
/// A holder that is no scheduler's job may never let go, so it puts trials off by this many
/// intervals at most.
const MAX_POSTPONED_INTERVALS: u32 = 10;

/// What one cycle knows.
pub struct CycleInputs<'a> {
    pub now: Instant,
    /// Whether somebody waits for new trials of everything.
    pub fresh: bool,
    /// Whether the cycle is an extra one. Only what has no trial at all is then tried.
    pub announced: bool,
    pub spares_jobs: bool,
    pub interval: Duration,
    /// From 0 to 1. It spreads the trials, so that a cluster's nodes do not all call their firmware
    /// at once.
    pub jitter: f64,
    pub required_memlock: u64,
    pub loads: &'a [Load],
    pub devices: &'a [Device],
    /// They are tried under the first of `loads`.
    pub paths: &'a Paths,
}

/// One trial to run.
pub struct DueTrial<'a> {
    pub load: Load,
    pub devices: Vec<&'a Device>,
}

/// When any of this changes, a device's earlier trials no longer say anything.
#[derive(PartialEq)]
struct Identity {
    node_guid: Option<String>,
    firmware: Option<String>,
    access: Access,
    usable: bool,
}

struct DeviceState {
    identity: Identity,
    /// Its last trial, or the last time that a scheduler's job held it, or when it appeared.
    waiting_since: Instant,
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

impl Record {
    /// Whether it went wrong in a way that the load's own limit does not account for.
    fn is_suspect(&self, required_memlock: u64) -> bool {
        match &self.outcome {
            Outcome::Finished { failure, .. } => {
                failure.is_some() && !self.load.memlock.is_below(required_memlock)
            }
            outcome => matches!(outcome, Outcome::NoLibrary(_)),
        }
    }

    fn has_hung(&self) -> bool {
        self.outcome.fault().is_some_and(|fault| fault.kind == FaultKind::Timeout)
    }
}

#[derive(Default)]
pub struct Schedule {
    devices: BTreeMap<String, DeviceState>,
    records: Vec<Record>,
    /// Empty for a device that was asked and did not say.
    pub caps: BTreeMap<String, Caps>,
    path_history: BTreeMap<String, PathHistory>,
    due: Option<Instant>,
}

impl Schedule {
    pub fn plan<'a>(&mut self, cycle: &CycleInputs<'a>) -> Vec<DueTrial<'a>> {
        if self.track_devices(cycle) {
            self.due = None;
        }
        self.records.retain(|record| cycle.loads.contains(&record.load));
        let is_due =
            !cycle.announced && (cycle.fresh || self.due.is_none_or(|due| cycle.now >= due));
        if is_due {
            self.due = Some(cycle.now + cycle.interval.mul_f64(0.8 + 0.4 * cycle.jitter));
            self.caps.retain(|_, caps| !caps.is_empty());
            self.records.retain(|record| !record.has_hung());
        }
        let can_be_tried =
            |device: &&Device| device.usable && matches!(device.access, Access::Through(_));
        let devices = cycle.devices.iter().filter(can_be_tried);
        let devices: Vec<&Device> =
            devices.filter(|device| !self.is_spared(device, cycle)).collect();
        let wants_trial = |load: &Load, device: &Device| {
            self.last(load, device.name()).is_none_or(|last| {
                let holder_changed = last.idle != (device.holding == Holding::Idle);
                let is_retried = last.repeats < QUICK_RETRIES || holder_changed;
                let is_wanted = (last.is_suspect(cycle.required_memlock) && is_retried)
                    || self.is_overdue(device, cycle)
                    || (Some(load) == cycle.loads.first()
                        && self.has_unsettled_path(device, cycle));
                is_wanted && !cycle.announced
            })
        };
        let is_wanted = |load: &&Load| {
            !self.has_hung() && devices.iter().any(|device| is_due || wants_trial(load, device))
        };
        cycle
            .loads
            .iter()
            .filter(is_wanted)
            .map(|&load| DueTrial { load, devices: devices.clone() })
            .collect()
    }

    /// Returns whether a device has come, gone or changed.
    fn track_devices(&mut self, cycle: &CycleInputs) -> bool {
        let mut before = std::mem::take(&mut self.devices);
        let mut has_changed = false;
        for device in cycle.devices {
            let identity = Identity {
                node_guid: device.sysfs.node_guid.clone(),
                firmware: device.sysfs.firmware.clone(),
                access: device.access.clone(),
                usable: device.usable,
            };
            let same = before.remove(device.name()).filter(|known| known.identity == identity);
            if same.is_none() {
                has_changed = true;
                self.forget(device.name());
            }
            let waiting = same.filter(|_| device.holding != Holding::Job);
            let waiting_since = waiting.map_or(cycle.now, |known| known.waiting_since);
            self.devices.insert(device.name().into(), DeviceState { identity, waiting_since });
        }
        before.keys().for_each(|gone| self.forget(gone));
        has_changed || !before.is_empty()
    }

    fn forget(&mut self, device: &str) {
        self.records.retain(|record| record.device != device);
        self.caps.remove(device);
        self.path_history.remove(device);
    }

    fn has_unsettled_path(&self, device: &Device, cycle: &CycleInputs) -> bool {
        cycle.paths.get(device.name()).is_some_and(|paths| {
            self.path_history
                .get(device.name())
                .is_none_or(|it| it.want_trial(paths, QUICK_RETRIES))
        })
    }

    fn has_dead_port(&self, device: &Device, cycle: &CycleInputs) -> bool {
        let known = self.path_history.get(device.name()).zip(cycle.paths.get(device.name()));
        let attempts =
            known.map_or(Vec::new(), |(path_history, paths)| path_history.attempts(paths, false));
        attempts.chunk_by(Attempt::shares_port).any(Attempt::leave_no_way)
    }

    fn is_overdue(&self, device: &Device, cycle: &CycleInputs) -> bool {
        cycle.now
            >= self.devices[device.name()].waiting_since + cycle.interval * MAX_POSTPONED_INTERVALS
    }

    fn is_spared(&self, device: &Device, cycle: &CycleInputs) -> bool {
        let records = || self.records.iter().filter(|record| record.device == device.name());
        let is_held = match device.holding {
            Holding::Idle => false,
            // Where holders can never be seen, there is one trial at the start all the same.
            Holding::Unknown => records().next().is_some() && !self.is_overdue(device, cycle),
            Holding::Unscheduled => !self.is_overdue(device, cycle),
            Holding::Job => true,
        };
        // A failure must not stand for as long as jobs follow one another.
        let has_failed = records().any(|record| record.is_suspect(cycle.required_memlock))
            || self.has_dead_port(device, cycle);
        cycle.spares_jobs && !cycle.fresh && is_held && !has_failed
    }

    fn last(&self, load: &Load, device: &str) -> Option<&Record> {
        self.records.iter().find(|record| record.load == *load && record.device == device)
    }

    /// Whether a trial has hung since trials were last due.
    pub fn has_hung(&self) -> bool {
        self.records.iter().any(Record::has_hung)
    }

    pub fn record(
        &mut self,
        trial: &DueTrial,
        mut outcomes: BTreeMap<String, Outcome>,
        at: Instant,
    ) {
        for device in &trial.devices {
            let (load, name) = (trial.load, device.name());
            let Some(outcome) = outcomes.remove(name) else { continue };
            let idle = device.holding == Holding::Idle;
            let is_same = |earlier: &&Record| match (&earlier.outcome, &outcome) {
                _ if earlier.idle != idle => false,
                (Outcome::Finished { failure: a, .. }, Outcome::Finished { failure: b, .. }) => {
                    a.is_some() == b.is_some()
                }
                (a, b) => a == b,
            };
            let repeats =
                self.last(&load, name).filter(is_same).map_or(1, |it| it.repeats.saturating_add(1));
            self.records.retain(|record| record.load != load || record.device != name);
            self.records.push(Record { load, device: name.into(), outcome, at, repeats, idle });
            self.devices.entry(name.into()).and_modify(|known| known.waiting_since = at);
        }
    }

    pub fn record_paths(
        &mut self,
        trial: &DueTrial,
        asked: &Paths,
        found: &BTreeMap<String, Connections>,
    ) {
        for name in trial.devices.iter().map(|device| device.name()) {
            self.path_history.entry(name.into()).or_default().record(
                asked.get(name).map_or(&[], Vec::as_slice),
                found.get(name).unwrap_or(&Connections::default()),
            );
        }
    }

    pub fn attempts(
        &self,
        paths: &Paths,
        believes_one_failure: bool,
    ) -> BTreeMap<String, Vec<Attempt>> {
        let unasked = PathHistory::default();
        let of_device = |(device, paths): (&String, &Vec<_>)| {
            let path_history = self.path_history.get(device).unwrap_or(&unasked);
            (device.clone(), path_history.attempts(paths, believes_one_failure))
        };
        paths.iter().map(of_device).collect()
    }

    pub fn mtu(&self, device: &str, port: u32) -> Option<u32> {
        self.path_history.get(device)?.mtus.get(&port.try_into().ok()?).copied()
    }

    pub fn dma_buf(&self) -> BTreeMap<String, bool> {
        self.path_history
            .iter()
            .filter_map(|(device, it)| Some((device.clone(), it.dma_buf?)))
            .collect()
    }

    /// The devices that no trial has opened. Each is returned once, until trials are next due.
    pub fn lacking_caps<'a>(&mut self, devices: &'a [Device]) -> Vec<&'a Device> {
        let is_unasked = |device: &&Device| {
            !device.management
                && matches!(device.access, Access::Through(_))
                && !self.caps.contains_key(device.name())
        };
        let unasked: Vec<&Device> = devices.iter().filter(is_unasked).collect();
        self.caps.extend(unasked.iter().map(|device| (device.name().into(), Caps::new())));
        let verbs_work = |record: &Record| {
            matches!(record.outcome, Outcome::Finished { .. } | Outcome::Skipped(_))
        };
        if self.records.iter().all(verbs_work) { unasked } else { Vec::new() }
    }

    /// The first of `loads` is the one that no limit of a job holds back.
    pub fn trials(&self, loads: &[Load], now: Instant, believes_one_failure: bool) -> Vec<Trial> {
        let to_trial = |record: &Record| Trial {
            load: record.load,
            unhindered: Some(&record.load) == loads.first(),
            device: record.device.clone(),
            outcome: record.outcome.clone(),
            age: now.saturating_duration_since(record.at),
            confirmed: record.repeats > 1 || believes_one_failure,
            idle: record.idle,
        };
        self.records.iter().map(to_trial).collect()
    }
}

#[cfg(test)]
mod tests;
