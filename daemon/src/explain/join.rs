//! Finds the ends of a log's failed connections in the reports, and what happened to them.
//!
//! A report is dropped once it has been seen. Of an end, only its place and a few events are kept.

use std::collections::HashMap;
use std::net::IpAddr;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::clues::Clue;
use super::ends::End;
use super::messages::Cause;
use super::origin::short_name;
use crate::report::Report;
use crate::report::event::{Event, EventKind};
use crate::report::rail::Rail;

/// A message comes when the retries have run out, which takes NCCL half a minute and more.
const SECONDS_BEFORE: i64 = 300;
/// An event bears the time of the cycle that noticed it.
const SECONDS_AFTER: i64 = 60;
const MAX_EVENTS: usize = 4;

/// Two ends between which something failed.
#[derive(Debug, Serialize)]
pub struct Connection {
    #[serde(skip)]
    pub entry: u64,
    pub line: u64,
    /// In seconds since 1970.
    #[serde(serialize_with = "as_rfc_3339")]
    pub time: Option<i64>,
    /// Whether the log gives no zone for it.
    pub time_is_assumed: bool,
    /// `null` where no report, or more than one, has it.
    pub local: Option<Place>,
    pub peer: Option<Place>,
    /// How the log names the peer.
    pub peer_address: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Place {
    pub host: String,
    pub device: Option<String>,
    /// False where any of the host's rails may have been in use. The events are then those of all.
    pub device_is_certain: bool,
    pub history: History,
    /// The oldest first.
    pub events: Vec<Event>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum History {
    /// The events are those around the line's time.
    AtTheTime,
    /// The events are merely the last ones: the line has no time, or none is near it.
    Recent,
    /// The report was made before the line was written.
    TooOld,
    /// The report has no rails, and so no events.
    Unknown,
}

fn as_rfc_3339<S: serde::Serializer>(seconds: &Option<i64>, to: S) -> Result<S::Ok, S::Error> {
    let time = seconds.and_then(|seconds| Timestamp::from_second(seconds).ok());
    time.map(|time| time.to_string()).serialize(to)
}

impl Connection {
    pub fn places(&self) -> impl Iterator<Item = &Place> {
        self.peer.iter().chain(&self.local)
    }

    /// The events at the time that can fail a job, with the cause that each stands for.
    pub fn faults(&self) -> impl Iterator<Item = (Cause, &Place, &Event)> {
        let timely = self.places().filter(|place| place.history == History::AtTheTime);
        timely.flat_map(|place| {
            place.events.iter().filter_map(move |event| Some((cause_of(event)?, place, event)))
        })
    }
}

fn cause_of(event: &Event) -> Option<Cause> {
    let (had, after) = (event.before.is_some(), event.after.as_deref());
    match (event.kind, event.what.as_str()) {
        (EventKind::Port, "state") if event.before.as_deref() == Some("active") => {
            Some(Cause::Link)
        }
        (EventKind::Counter, "link_downed") => Some(Cause::Link),
        (EventKind::Port, "mtu") => Some(Cause::Mtu),
        (EventKind::Port, "pkeys") => Some(Cause::Pkey),
        (EventKind::Address, _) if had => Some(Cause::Gid),
        (EventKind::Device, "device") if after.is_none() => Some(Cause::NoDevice),
        _ => None,
    }
}

pub fn seconds(time: &str) -> Option<i64> {
    time.parse::<Timestamp>().ok().map(Timestamp::as_second)
}

/// The ways to find an end, the surest first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Key {
    Gid(IpAddr),
    Socket(IpAddr),
    Host(String),
    Lid(u32),
}

fn keys(end: &End) -> impl Iterator<Item = Key> {
    let host = end.host.as_deref().map(short_name).map(Key::Host);
    [end.gid.map(Key::Gid), end.socket.map(Key::Socket), host, end.lid.map(Key::Lid)]
        .into_iter()
        .flatten()
}

#[derive(Default)]
struct Sought {
    /// The clues that have the key, and whether it is their peer's.
    ends: Vec<(usize, bool)>,
    /// Where the first report with the key puts each of those ends.
    places: Vec<Place>,
    is_ambiguous: bool,
}

pub struct Join {
    clues: Vec<Clue>,
    /// That of the log's times which name none.
    zone: TimeZone,
    sought: HashMap<Key, Sought>,
    /// For each clue, by the year of the first report that bears on it.
    times: Vec<Option<i64>>,
}

impl Join {
    pub fn new(clues: Vec<Clue>, zone: TimeZone) -> Self {
        let mut sought: HashMap<Key, Sought> = HashMap::new();
        for (index, clue) in clues.iter().enumerate() {
            for (end, is_peer) in [(&clue.local, false), (&clue.peer, true)] {
                keys(end)
                    .for_each(|key| sought.entry(key).or_default().ends.push((index, is_peer)));
            }
        }
        Self { times: vec![None; clues.len()], clues, zone, sought }
    }

    pub fn visit(&mut self, report: &Report) {
        self.offer(&Key::Host(short_name(&report.host)), None, report);
        for rail in report.rails() {
            let addresses = rail.gids.iter().flatten().map(|gid| gid.ip());
            let keys = addresses.flat_map(|address| [Key::Gid(address), Key::Socket(address)]);
            for key in keys.chain(rail.lid.map(Key::Lid)) {
                self.offer(&key, Some(rail), report);
            }
        }
    }

    fn offer(&mut self, key: &Key, rail: Option<&Rail>, report: &Report) {
        let Some(sought) = self.sought.get_mut(key) else { return };
        if let Some(first) = sought.places.first() {
            // RoCE lists an address once for each version.
            sought.is_ambiguous |= first.host != report.host;
            return;
        }
        let collected = seconds(&report.collected_at);
        let now = collected.unwrap_or_else(|| Timestamp::now().as_second());
        for &(index, is_peer) in &sought.ends {
            let clue = &self.clues[index];
            let time = &mut self.times[index];
            *time = time.or_else(|| clue.time?.seconds(&self.zone, now));
            let named = if is_peer { &clue.peer.device } else { &clue.local.device };
            let found = rail.map(|rail| &rail.device);
            let certain = named.as_ref().or(found.filter(|_| !matches!(key, Key::Socket(_))));
            let (history, events) = history(report, certain, *time, now);
            sought.places.push(Place {
                host: report.host.clone(),
                device: certain.or(found).cloned(),
                device_is_certain: certain.is_some(),
                history,
                events,
            });
        }
    }

    /// In the log's order. A clue that names nothing that a report has, and no peer, is left out.
    pub fn finish(self) -> Vec<Connection> {
        let place = |end: &End, id: (usize, bool)| {
            let sure = keys(end).map(|key| &self.sought[&key]).filter(|it| !it.is_ambiguous);
            let mut places = sure.filter_map(|it| it.places.get(it.ends.binary_search(&id).ok()?));
            places.next().cloned()
        };
        let connections = self.clues.iter().enumerate().map(|(index, clue)| {
            let End { host, gid, lid, socket, .. } = &clue.peer;
            let address = gid.or(*socket).map(|address| address.to_string());
            Connection {
                entry: clue.entry,
                line: clue.line,
                time: self.times[index],
                time_is_assumed: self.times[index].and(clue.time).is_some_and(|it| !it.is_exact()),
                local: place(&clue.local, (index, false)),
                peer: place(&clue.peer, (index, true)),
                peer_address: address.or(host.clone()).or(lid.map(|lid| format!("LID {lid}"))),
            }
        });
        connections.filter(|it| it.places().next().is_some() || it.peer_address.is_some()).collect()
    }
}

/// Of one device, or else of all but the ports that are no rails.
fn history(
    report: &Report,
    device: Option<&String>,
    time: Option<i64>,
    collected: i64,
) -> (History, Vec<Event>) {
    use EventKind::*;
    let is_no_rail = |event: &Event| {
        let mut others = report.other_ports.iter();
        others.any(|it| Some(&it.device) == event.device.as_ref() && Some(it.port) == event.port)
    };
    let events: Vec<&Event> = (report.events.iter())
        .filter(|event| matches!(event.kind, Port | Counter | Address | Device))
        .filter(|event| {
            device.map_or_else(|| !is_no_rail(event), |_| event.device.as_ref() == device)
        })
        .collect();
    let mut near = time.map(|time| around(&events, time, device.is_some())).unwrap_or_default();
    if !near.is_empty() {
        near.sort_by_key(|event| cause_of(event).map(|cause| cause != Cause::Link).ok_or(()));
        near.truncate(MAX_EVENTS);
        near.sort_by_key(|event| seconds(&event.time));
        return (History::AtTheTime, near.into_iter().cloned().collect());
    }
    let history = match time {
        _ if report.rails.is_none() && events.is_empty() => History::Unknown,
        Some(time) if collected < time => History::TooOld,
        _ => History::Recent,
    };
    let last = &events[events.len().saturating_sub(MAX_EVENTS)..];
    (history, last.iter().copied().cloned().collect())
}

/// A port that went down earlier and stayed down counts too, if it is known to have been in use.
fn around<'a>(events: &[&'a Event], time: i64, was_in_use: bool) -> Vec<&'a Event> {
    let (start, end) = (time - SECONDS_BEFORE, time + SECONDS_AFTER);
    let noticed = |event: &Event| seconds(&event.time).unwrap_or(i64::MAX);
    let is_near = |event: &&Event| {
        let begun = event.earliest.as_deref().and_then(seconds).unwrap_or(noticed(event));
        begun <= end && start <= noticed(event)
    };
    let is_past_state = |event: &&Event| {
        event.kind == EventKind::Port && event.what == "state" && noticed(event) < time
    };
    let states = events.iter().copied().filter(is_past_state).rev();
    let went_down = states.take_while(|event| event.after.as_deref() != Some("active")).last();
    let still_down = went_down.filter(|event| was_in_use && !is_near(event));
    still_down.into_iter().chain(events.iter().copied().filter(is_near)).collect()
}
