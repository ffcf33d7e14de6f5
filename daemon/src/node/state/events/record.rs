//! All that is remembered from cycle to cycle. This is the format of `events.json`. Pure.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::at_will::AtWill;
use super::retention::{self, Retention};
use super::state::{Entry, Interval, Sample, State};
use crate::config::Config;
use crate::node::state::marks::change::Happening;
use crate::report::event::{Event, Pause, Timeline};
use crate::report::{Report, SCHEMA_VERSION};

const DAY: Duration = Duration::from_secs(24 * 3600);
pub const KEPT: Retention = Retention { events: 512, old_after: DAY.saturating_mul(30) };
/// The limit on events in a report. It is low because `cluster` reads thousands of reports.
pub const REPORTED: Retention = Retention { events: 100, old_after: DAY };
const MAX_PAUSES: usize = 32;
const REPORTED_SUSPICIONS: usize = 16;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    /// Rises with each write, so that the later of two copies is known whatever the clock did.
    pub serial: u64,
    host: Option<String>,
    pub events: Events,
    state: State,
}

/// The events as of one cycle. Cloning is cheap, since the lists are shared.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Events {
    complete_since: String,
    /// The time of the last cycle. Empty before the first.
    until: String,
    pauses: Arc<Vec<Pause>>,
    entries: Arc<Vec<Entry>>,
    #[serde(default)]
    at_will: Arc<AtWill>,
    #[serde(skip)]
    pub(super) unsaved: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Cycle<'a> {
    pub report: &'a Report,
    pub config: &'a Config,
    /// The host's name. `None` while that is unknown, or a placeholder such as `localhost`.
    pub host: Option<&'a String>,
    pub happenings: &'a [Happening],
}

impl Record {
    /// Adds a cycle, and returns whether anything changed. `is_first` is true at daemon start.
    pub fn advance(&mut self, cycle: Cycle, is_first: bool) -> bool {
        let Cycle { report, config, host, happenings } = cycle;
        self.claim_for(host, report);
        let (events, now) = (&mut self.events, &report.collected_at);
        let from = std::mem::replace(&mut events.until, now.clone());
        let interval = Interval { from: &from, to: now, is_pause: is_first && !from.is_empty() };
        let is_watched = |device: &str| config.devices.admits(device);
        let (state, changes) = self.state.compare(Sample::new(report), interval, is_watched);
        // The record begins now if it is new, or if the clock was set back to before its start.
        // RFC 3339 times of equal length compare as text.
        if from.is_empty() || (*now < from && *now < events.complete_since) {
            events.complete_since = now.clone();
        }
        if interval.is_pause {
            let pauses = Arc::make_mut(&mut events.pauses);
            pauses.push(Pause { from, to: now.clone() });
            pauses.drain(..pauses.len().saturating_sub(MAX_PAUSES));
        }
        let mut told = Vec::new();
        for Happening { event, at_will_of } in happenings.iter().cloned() {
            match at_will_of {
                Some(uid) => Arc::make_mut(&mut events.at_will).add(uid, event),
                None => told.push(Entry { event, is_minor: false }),
            }
        }
        events.extend([told, changes].concat());
        std::mem::replace(&mut self.state, state) != self.state || !happenings.is_empty()
    }

    /// Discards the record if it was copied from another node in a disk image: the host name
    /// differs and no card's GUID matches. While no device is visible, the decision is put off.
    fn claim_for(&mut self, host: Option<&String>, report: &Report) {
        let Some(host) = host.filter(|&host| self.host.as_ref() != Some(host)) else { return };
        if report.devices.is_empty() && self.state.guids().next().is_some() {
            return;
        }
        // Ignore all-zero GUIDs: virtual functions without a GUID show them on every host.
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
    /// Appends `changes`. Expired events are deleted only here, and are merely hidden until then,
    /// so a clock that is wrong for a while erases none by itself.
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

    /// The entries that `retention` keeps, and the time since which none has been dropped.
    fn fit(&self, retention: Retention) -> (impl Iterator<Item = &Entry>, String) {
        let now = time(&self.until);
        let stays = retention.choose(&self.entries, now);
        let dropped = self.entries.iter().zip(&stays).filter(|(_, stays)| !**stays);
        // Cap at `now`, so that an event stamped by a fast clock cannot put `since` in the future.
        let after = |entry: &Entry| time(&entry.event.time).min(now) + Duration::from_secs(1);
        let since = dropped.map(|it| after(it.0)).fold(time(&self.complete_since), SystemTime::max);
        let kept =
            self.entries.iter().zip(stays).filter_map(|(entry, stays)| stays.then_some(entry));
        (kept, humantime::format_rfc3339_seconds(since).to_string())
    }

    /// Merges the entries with those of the events `at_will` that are not too old.
    fn merge<'a>(
        &'a self,
        entries: impl Iterator<Item = &'a Entry>,
        at_will: impl Iterator<Item = &'a Event>,
        retention: Retention,
    ) -> Vec<Event> {
        let from = time(&self.until).checked_sub(retention.old_after).unwrap_or(UNIX_EPOCH);
        let (entries, at_will) =
            (entries.map(|it| &it.event), at_will.filter(|it| it.is_since(from)));
        at_will.merge_by(entries, |a, b| a.time <= b.time).cloned().collect()
    }

    /// Gives a report the events that [`REPORTED`] allows, and the last suspicions. Runs of
    /// `preflight` are left to the history, since every job may have one.
    pub fn add_to(&self, report: &mut Report) {
        let (kept, complete_since) = self.fit(REPORTED);
        let suspicions = self.at_will.iter().filter(|it| !it.is_run()).tail(REPORTED_SUSPICIONS);
        report.events = self.merge(kept, suspicions, REPORTED);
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
            events: self.merge(kept, self.at_will.iter(), KEPT),
        }
    }
}
