//! The values whose changes are events, and the comparison of one cycle's with the last. Pure.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::report::event::{Event, EventKind};
use crate::report::rail::{Rail, Transport};
use crate::report::{Code, Device, Report, Resource, Scope};
use crate::units;

/// The most values that are kept although they are no longer read, such as those of a device that
/// has gone and may come back.
const MAX_UNREAD: usize = 4096;
const GUID: &str = "guid";

/// What an event is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Key {
    kind: EventKind,
    device: Option<String>,
    port: Option<u32>,
    /// The name of the value. It is empty in a key that only marks a list as having been read: the
    /// devices, the findings or a GID table.
    what: String,
}

impl Key {
    fn new(kind: EventKind, device: Option<&str>, port: Option<u32>, what: &str) -> Self {
        Self { kind, device: device.map(Into::into), port, what: what.into() }
    }

    /// The key of the list that this key is a member of. Only a member of a list can appear or
    /// disappear. Any other value that is missing was merely not read.
    fn list(&self) -> Option<Self> {
        match (self.kind, self.what.as_str()) {
            (_, "") => None,
            (EventKind::Address, _) => Some(Self { what: String::new(), ..self.clone() }),
            (EventKind::Device, "device") | (EventKind::Finding, _) => {
                Some(Self::new(self.kind, None, None, ""))
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Value {
    value: String,
    /// When the value was last read, if that was before the last cycle.
    #[serde(skip_serializing_if = "Option::is_none")]
    read_at: Option<String>,
    is_minor: bool,
    /// For a finding: the sources that were already unreadable when it was last raised.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    despite: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub event: Event,
    /// Whether the event is about somebody's job, or about a device that has no rail.
    pub is_minor: bool,
}

/// The last value that was read of each thing, in the order of the keys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State(Vec<(Key, Value)>);

/// The values that one cycle read.
#[derive(Default)]
pub struct Sample {
    values: BTreeMap<Key, Value>,
    /// Keys whose values could not be read, so their absence does not mean that they are gone.
    doubtful: BTreeSet<Key>,
    /// The flap counters of rails that have not flapped since the last cycle.
    steady: BTreeSet<Key>,
    /// The sources and launchers that could not be read.
    faults: BTreeSet<String>,
}

impl Sample {
    /// Samples `report`, leaving out text that a user can influence, such as process names.
    pub fn new(report: &Report) -> Self {
        let mut sample = Self::default();
        let faulty = report.sources.iter().filter(|source| source.state.is_fault());
        sample.faults.extend(faulty.map(|source| source.name.clone()));
        if !sample.faults.contains("sysfs") {
            sample.set(Key::new(EventKind::Device, None, None, ""), "", false);
        }
        report.devices.iter().for_each(|device| sample.device(device, report.rails()));
        report.rails().iter().for_each(|rail| sample.rail(rail));
        sample.limits(report);
        sample.findings(report);
        sample
    }

    fn set(&mut self, key: Key, value: impl Into<String>, is_minor: bool) {
        self.values.insert(key, Value { value: value.into(), is_minor, ..Value::default() });
    }

    fn device(&mut self, device: &Device, rails: &[Rail]) {
        let is_minor = rails.iter().all(|rail| rail.device != device.name);
        let mut set = |kind, port, what, value: Option<String>| {
            if let Some(value) = value {
                self.set(Key::new(kind, Some(&device.name), port, what), value, is_minor);
            }
        };
        set(EventKind::Device, None, "device", Some("present".into()));
        set(EventKind::Device, None, "firmware", device.firmware.clone());
        set(EventKind::Device, None, GUID, device.node_guid.clone());
        for port in device.ports.iter().filter(|port| port.state != "unknown") {
            set(EventKind::Port, Some(port.number), "state", Some(port.state.clone()));
            // A port without a link shows a rate that means nothing.
            let rate = port.rate_gbps.filter(|_| port.state == "active");
            set(EventKind::Port, Some(port.number), "rate", rate.map(|it| format!("{it} Gb/s")));
        }
    }

    fn rail(&mut self, rail: &Rail) {
        let key = |kind, what: &str| Key::new(kind, Some(&rail.device), Some(rail.port), what);
        let pkeys = rail.pkeys.as_ref().map(|pkeys| {
            let keys: Vec<_> = pkeys.iter().map(|it| format!("{:#06x}", it.key)).collect();
            if keys.is_empty() { "none".into() } else { keys.join(",") }
        });
        let [mtu, lid] = [rail.mtu, rail.lid].map(|number| number.map(|it| it.to_string()));
        for (what, value) in [("mtu", mtu), ("lid", lid), ("pkeys", pkeys)] {
            if let Some(value) = value.filter(|_| rail.active) {
                self.set(key(EventKind::Port, what), value, false);
            }
        }
        for (name, total) in &rail.counters {
            self.set(key(EventKind::Counter, name), total.to_string(), false);
        }
        self.steady.extend((rail.new_flaps == 0).then(|| key(EventKind::Counter, Rail::FLAPS)));
        let Some(gids) = &rail.gids else { return };
        self.set(key(EventKind::Address, ""), "", false);
        for gid in gids {
            let key = key(EventKind::Address, &format!("gid {}", gid.index));
            if rail.transport == Transport::Roce && gid.roce_version.is_none() {
                self.doubtful.insert(key);
            } else {
                self.set(key, gid.to_string(), false);
            }
        }
    }

    fn limits(&mut self, report: &Report) {
        for launcher in &report.launchers {
            let got = Resource::ALL.into_iter().filter(|_| launcher.in_verdict);
            let got = got.map(|resource| (resource, launcher.job[resource].soft, ""));
            let sent = (Resource::Memlock, launcher.sent_memlock(), " sent");
            for (resource, limit, end) in got.chain([sent]).filter(|it| it.1.is_some()) {
                let what = format!("{} {}{end}", launcher.name, resource.name());
                let key = Key::new(EventKind::Limit, None, None, &what);
                self.set(key, units::limit(resource, limit), false);
            }
        }
    }

    fn findings(&mut self, report: &Report) {
        let unreadable = Code::SourceUnreadable;
        let unread = report.findings.iter().filter(|finding| finding.code == unreadable);
        self.faults
            .extend(unread.map(|it| it.launcher.as_deref().unwrap_or(unreadable.as_str()).into()));
        self.set(Key::new(EventKind::Finding, None, None, ""), "", false);
        // Findings with the same code and port share one key. The gravest comes first, and is kept.
        // A suspicion has an event of its own, which cannot displace others.
        for finding in report.findings.iter().filter(|it| !it.is_suspicion()) {
            let (device, port) = (finding.device.as_deref(), finding.port);
            let key = Key::new(EventKind::Finding, device, port, finding.code.as_str());
            self.values.entry(key).or_insert_with(|| Value {
                value: finding.grade().into(),
                read_at: None,
                is_minor: finding.scope == Scope::Job,
                despite: self.faults.clone(),
            });
        }
    }

    /// Whether the `last` value must be kept, because this cycle cannot tell what has become of it.
    fn keeps_last(&self, key: &Key, last: &Value) -> bool {
        let now = self.values.get(key);
        // A finding that vanishes while a source is newly unreadable may only be hidden.
        let may_be_hidden = key.kind == EventKind::Finding
            && !["", Code::SourceUnreadable.as_str()].contains(&key.what.as_str())
            && now.is_none_or(|now| now.value == "unknown")
            && !self.faults.is_subset(&last.despite);
        let is_listed = key.list().is_some_and(|list| self.values.contains_key(&list));
        may_be_hidden || (now.is_none() && (!is_listed || self.doubtful.contains(key)))
    }
}

/// The times of two cycles in a row.
#[derive(Clone, Copy)]
pub struct Interval<'a> {
    pub from: &'a str,
    pub to: &'a str,
    /// Whether the daemon was stopped between them.
    pub is_pause: bool,
}

impl State {
    pub fn guids(&self) -> impl Iterator<Item = &String> {
        self.0.iter().filter(|(key, _)| key.what == GUID).map(|(_, known)| &known.value)
    }

    fn get(&self, key: &Key) -> Option<&Value> {
        self.0.binary_search_by(|(other, _)| other.cmp(key)).ok().map(|at| &self.0[at].1)
    }

    /// Returns the state after `sample`, and the changes as events. `is_watched` is false for a
    /// device that the configuration excludes, so that it is not reported as gone.
    pub fn compare(
        &self,
        mut sample: Sample,
        interval: Interval,
        is_watched: impl Fn(&str) -> bool,
    ) -> (Self, Vec<Entry>) {
        let mut changes = Vec::new();
        let mut note = |key: &Key, last: &Value, before: Option<&Value>, after: Option<&Value>| {
            let earliest = last.read_at.as_deref().or(interval.is_pause.then_some(interval.from));
            let event = Event {
                time: interval.to.into(),
                earliest: earliest.map(Into::into),
                kind: key.kind,
                device: key.device.clone(),
                port: key.port,
                what: key.what.clone(),
                before: before.map(|known| known.value.clone()),
                after: after.map(|known| known.value.clone()),
            };
            let is_minor = before.iter().chain(&after).all(|known| known.is_minor);
            changes.push(Entry { event, is_minor });
        };
        let mut held = Vec::new();
        for (key, last) in &self.0 {
            let is_left_out = key.what == "device" && !key.device.iter().all(|it| is_watched(it));
            if is_left_out || sample.keeps_last(key, last) {
                let read_at = last.read_at.clone().or_else(|| Some(interval.from.into()));
                held.push((key.clone(), Value { read_at, ..last.clone() }));
                continue;
            }
            let now = sample.values.get(key);
            let total = |known: &Value| known.value.parse::<u64>().ok();
            let was_just_read = !interval.is_pause && last.read_at.is_none();
            let has_changed = match key.kind {
                // The total of flaps also jumps, without a flap, when a counter is first read.
                EventKind::Counter if was_just_read && sample.steady.contains(key) => false,
                // A counter that falls was reset, which is no event.
                EventKind::Counter => now.and_then(total) > total(last),
                _ => now.is_none_or(|now| now.value != last.value),
            };
            if has_changed {
                note(key, last, Some(last), now);
            }
        }
        for (key, now) in sample.values.iter().filter(|(key, _)| self.get(key).is_none()) {
            if let Some(list) = key.list().and_then(|list| self.get(&list)) {
                note(key, list, None, Some(now));
            }
        }
        // Causes come before their effects: devices first, and findings last.
        let rank = |kind| (kind == EventKind::Finding, kind != EventKind::Device, kind);
        changes.sort_by_key(|change| rank(change.event.kind));
        if held.len() > MAX_UNREAD {
            held.sort_by(|(_, a), (_, b)| b.read_at.cmp(&a.read_at));
            held.truncate(MAX_UNREAD);
        }
        sample.values.extend(held);
        (Self(sample.values.into_iter().collect()), changes)
    }
}
