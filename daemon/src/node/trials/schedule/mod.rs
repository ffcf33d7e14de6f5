//! Decides which trials are due, and keeps the results of the last ones. This is a pure state
//! machine: the time, the random jitter and the outcomes are all passed in.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdma_health_probes::FaultKind;
use rdma_health_probes::verbs::{Caps, Load, Results};

use super::paths::{PathHistory, Paths};
use crate::node::facts::trial::{Attempt, Outcome, Trial};
use crate::node::facts::{Access, Device, Holding};

/// A failed trial is repeated in every cycle this many times, and then only at the usual interval.
const QUICK_RETRIES: u32 = 10;
/// A process outside any scheduler may hold a device for ever, so it can postpone trials only for
/// this many intervals.
const MAX_POSTPONED_INTERVALS: u32 = 10;

pub struct CycleInputs<'a> {
    pub now: Instant,
    /// Whether a caller has asked for all trials to be run again now.
    pub fresh: bool,
    /// Whether a kernel event caused this extra cycle, in which only missing trials are run.
    pub announced: bool,
    pub spares_jobs: bool,
    pub interval: Duration,
    /// A random number from 0 to 1, so that a cluster's nodes do not all run trials at once.
    pub jitter: f64,
    pub required_memlock: u64,
    pub loads: &'a [Load],
    pub devices: &'a [Device],
    /// The paths (GID, P_Key, MTU) to take a QP to RTR with. Only the trial of `loads[0]` does so.
    pub paths: &'a Paths,
}

pub struct DueTrial<'a> {
    pub load: Load,
    pub devices: Vec<&'a Device>,
}

/// When any of these fields changes, the device's earlier trials are discarded.
#[derive(PartialEq)]
struct Identity {
    node_guid: Option<String>,
    firmware: Option<String>,
    access: Access,
    usable: bool,
}

struct DeviceState {
    identity: Identity,
    /// When the device was last tried, was last held by a scheduler's job, or first appeared.
    waiting_since: Instant,
}

struct Record {
    load: Load,
    device: String,
    outcome: Outcome,
    at: Instant,
    /// How many trials in a row have had this outcome.
    repeats: u32,
    idle: bool,
}

impl Record {
    /// Whether the trial failed in a way that the load's memlock limit does not explain.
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
    /// Each device's caps. The entry is empty if the device was queried and gave no answer.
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
        let wanted = cycle.loads.iter().filter(is_wanted);
        wanted.map(|&load| DueTrial { load, devices: devices.clone() }).collect()
    }

    /// Updates the state of each device, and returns whether any has appeared, gone or changed.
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
        let Some(paths) = cycle.paths.get(device.name()) else { return false };
        self.path_history.get(device.name()).is_none_or(|it| it.want_trial(paths, QUICK_RETRIES))
    }

    fn has_dead_port(&self, device: &Device, cycle: &CycleInputs) -> bool {
        let Some(history) = self.path_history.get(device.name()) else { return false };
        let Some(paths) = cycle.paths.get(device.name()) else { return false };
        history.attempts(paths, false).chunk_by(Attempt::shares_port).any(Attempt::none_works)
    }

    fn is_overdue(&self, device: &Device, cycle: &CycleInputs) -> bool {
        cycle.now
            >= self.devices[device.name()].waiting_since + cycle.interval * MAX_POSTPONED_INTERVALS
    }

    fn is_spared(&self, device: &Device, cycle: &CycleInputs) -> bool {
        let records = || self.records.iter().filter(|record| record.device == device.name());
        let is_held = match device.holding {
            Holding::Idle => false,
            // Even where the holders cannot be seen, the device gets one trial at the start.
            Holding::Unknown => records().next().is_some() && !self.is_overdue(device, cycle),
            Holding::Unscheduled => !self.is_overdue(device, cycle),
            Holding::Job => true,
        };
        // A failed device is retried even while held, or back-to-back jobs would keep it failed.
        let has_failed = records().any(|record| record.is_suspect(cycle.required_memlock))
            || self.has_dead_port(device, cycle);
        cycle.spares_jobs && !cycle.fresh && is_held && !has_failed
    }

    fn last(&self, load: &Load, device: &str) -> Option<&Record> {
        self.records.iter().find(|record| record.load == *load && record.device == device)
    }

    /// Whether a trial has hung in the current interval.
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

    pub fn record_paths(&mut self, trial: &DueTrial, asked: &Paths, results: &Results) {
        for name in trial.devices.iter().map(|device| device.name()) {
            let found = results.connections.get(name).cloned().unwrap_or_default();
            let asked = asked.get(name).map_or(&[][..], Vec::as_slice);
            self.path_history.entry(name.into()).or_default().record(asked, &found);
        }
    }

    pub fn attempts(&self, paths: &Paths, is_once: bool) -> BTreeMap<String, Vec<Attempt>> {
        let unasked = PathHistory::default();
        let of_device = |(device, paths): (&String, &Vec<_>)| {
            let path_history = self.path_history.get(device).unwrap_or(&unasked);
            (device.clone(), path_history.attempts(paths, is_once))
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

    /// The devices whose caps are still unknown. Each is returned only once per interval.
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

    /// The latest trials. The first of `loads` must be the load that is free of a job's limits.
    pub fn trials(&self, loads: &[Load], now: Instant, is_once: bool) -> Vec<Trial> {
        let to_trial = |record: &Record| Trial {
            load: record.load,
            unhindered: Some(&record.load) == loads.first(),
            device: record.device.clone(),
            outcome: record.outcome.clone(),
            age: now.saturating_duration_since(record.at),
            confirmed: record.repeats > 1 || is_once,
            idle: record.idle,
        };
        self.records.iter().map(to_trial).collect()
    }
}

#[cfg(test)]
mod tests;
