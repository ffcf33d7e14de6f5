//! All that is remembered from cycle to cycle. This is the format of `events.json`. Pure.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::retention::{self, Room};
use super::state::{Entry, Look, State, Step};
use crate::config::Config;
use crate::report::event::{Pause, Timeline};
use crate::report::{Report, SCHEMA_VERSION};

const DAY: Duration = Duration::from_secs(24 * 3600);
pub const KEPT: Room = Room { events: 512, old_after: DAY.saturating_mul(30) };
/// `cluster` reads the reports of thousands of hosts.
pub const REPORTED: Room = Room { events: 100, old_after: DAY };
const MAX_PAUSES: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    /// Rises with each write, so that the later of two copies is known whatever the clock did.
    pub serial: u64,
    host: Option<String>,
    pub events: Events,
    state: State,
}

/// The events as one cycle left them. A copy shares them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Events {
    complete_since: String,
    /// The time of the last cycle. Empty before the first.
    until: String,
    pauses: Arc<Vec<Pause>>,
    entries: Arc<Vec<Entry>>,
    #[serde(skip)]
    unsaved: Option<String>,
}

/// What one cycle found.
#[derive(Clone, Copy)]
pub struct Cycle<'a> {
    pub report: &'a Report,
    pub config: &'a Config,
    /// `None` while it has a name that many hosts have.
    pub host: Option<&'a String>,
}

impl Record {
    /// `is_first` is for a daemon's first cycle. Returns whether any value has changed.
    pub fn advance(&mut self, cycle: Cycle, is_first: bool) -> bool {
        let Cycle { report, config, host } = cycle;
        self.claim_for(host, report);
        let (events, now) = (&mut self.events, &report.collected_at);
        let from = std::mem::replace(&mut events.until, now.clone());
        let step = Step { from: &from, to: now, is_pause: is_first && !from.is_empty() };
        let is_watched = |device: &str| config.devices.admits(device);
        let (state, changes) = self.state.compare(Look::new(report), step, is_watched);
        // The times are of one length, and so compare as text. The clock may have been set back.
        if from.is_empty() || (*now < from && *now < events.complete_since) {
            events.complete_since = now.clone();
        }
        if step.is_pause {
            let pauses = Arc::make_mut(&mut events.pauses);
            pauses.push(Pause { from, to: now.clone() });
            pauses.drain(..pauses.len().saturating_sub(MAX_PAUSES));
        }
        events.extend(changes);
        std::mem::replace(&mut self.state, state) != self.state
    }

    /// A disk image must not pass one node's events on to others. A host that was renamed still has
    /// its cards, and one whose driver is yet to load cannot tell.
    fn claim_for(&mut self, host: Option<&String>, report: &Report) {
        let Some(host) = host.filter(|&host| self.host.as_ref() != Some(host)) else { return };
        if report.devices.is_empty() && self.state.guids().next().is_some() {
            return;
        }
        // Virtual functions that were given no GUID all have zeros.
        let guids = report.devices.iter().filter_map(|device| device.node_guid.as_ref());
        let mut guids = guids.filter(|guid| guid.contains(|c| c != '0' && c != ':'));
        if self.host.is_some() && !guids.any(|own| self.state.guids().any(|guid| guid == own)) {
            *self = Self { serial: self.serial, ..Self::default() };
        }
        self.host = Some(host.clone());
    }
}

fn time(text: &str) -> SystemTime {
    humantime::parse_rfc3339(text).unwrap_or(UNIX_EPOCH)
}

impl Events {
    /// Old events leave the record only when a new one comes, and are hidden until then. So a clock
    /// that is wrong for a while erases none by itself.
    fn extend(&mut self, changes: Vec<Entry>) {
        if changes.is_empty() {
            return;
        }
        for change in changes {
            retention::add(Arc::make_mut(&mut self.entries), change);
        }
        let (kept, complete_since) = self.fit(KEPT);
        (self.entries, self.complete_since) = (Arc::new(kept.cloned().collect()), complete_since);
    }

    /// The entries that stay, and since when those are all that there were.
    fn fit(&self, room: Room) -> (impl Iterator<Item = &Entry>, String) {
        let now = time(&self.until);
        let stays = room.choose(&self.entries, now);
        let dropped = self.entries.iter().zip(&stays).filter(|(_, stays)| !**stays);
        // An event from a time when the clock ran ahead must not put this off for good.
        let after = |entry: &Entry| time(&entry.event.time).min(now) + Duration::from_secs(1);
        let since = dropped.map(|it| after(it.0)).fold(time(&self.complete_since), SystemTime::max);
        let kept =
            self.entries.iter().zip(stays).filter_map(|(entry, stays)| stays.then_some(entry));
        (kept, humantime::format_rfc3339_seconds(since).to_string())
    }

    pub(super) fn unsaved_because(self, unsaved: Option<String>) -> Self {
        Self { unsaved, ..self }
    }

    /// Gives a report as many as it may carry.
    pub fn add_to(&self, report: &mut Report) {
        let (kept, complete_since) = self.fit(REPORTED);
        report.events = kept.map(|entry| entry.event.clone()).collect();
        report.events_since = Some(complete_since);
    }

    pub fn timeline(&self, host: &str) -> Timeline {
        let (kept, complete_since) = self.fit(KEPT);
        let is_recent = |pause: &&Pause| time(&pause.to) + KEPT.old_after >= time(&self.until);
        Timeline {
            schema: SCHEMA_VERSION,
            host: host.into(),
            complete_since,
            until: self.until.clone(),
            pauses: self.pauses.iter().filter(is_recent).cloned().collect(),
            unsaved: self.unsaved.clone(),
            events: kept.map(|entry| entry.event.clone()).collect(),
        }
    }
}
