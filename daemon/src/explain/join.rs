//! Finds the endpoints of a log's failed connections in the reports, and what happened to them.
//!
//! Each report is seen only once. Of an endpoint, just its host, device and a few events are kept.

use std::collections::HashMap;
use std::net::IpAddr;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::connections::LoggedConnection;
use super::endpoint::LoggedEndpoint;
use super::messages::Cause;
use super::origin::short_name;
use crate::report::Report;
use crate::report::event::{Event, EventKind};
use crate::report::rail::Rail;

/// An event may precede its message by this much, because a library retries before it gives up.
const SECONDS_BEFORE: i64 = 300;
/// An event may follow its message by this much, as it is dated when the daemon next polls.
const SECONDS_AFTER: i64 = 60;
const MAX_EVENTS: usize = 4;

/// A failed connection, with what the reports say about its endpoints.
#[derive(Debug, Serialize)]
pub struct Connection {
    /// The `Match::line` of the entry that groups this message with its repeats.
    #[serde(skip)]
    pub entry_line: u64,
    pub line: u64,
    /// The time of the line, in seconds since 1970.
    #[serde(serialize_with = "as_rfc_3339")]
    pub time: Option<i64>,
    /// Whether the log gives no time zone, so that this machine's was assumed.
    pub time_is_assumed: bool,
    /// An endpoint is `null` if it is in no report, or in more than one.
    pub local: Option<Endpoint>,
    pub peer: Option<Endpoint>,
    /// How the log names the peer.
    pub peer_address: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Endpoint {
    pub host: String,
    pub device: Option<String>,
    /// False if any of the host's rails may have been in use. `events` then covers them all.
    pub device_is_certain: bool,
    pub history: EventCoverage,
    /// The oldest comes first.
    pub events: Vec<Event>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EventCoverage {
    /// The events are those around the line's time.
    AtTheTime,
    /// The events are just the most recent: the line has no time, or no event is near that time.
    Recent,
    /// The report was made before the line was written.
    TooOld,
    /// The report lists no rails, as in older releases, so it has no events either.
    Unknown,
}

fn as_rfc_3339<S: serde::Serializer>(seconds: &Option<i64>, to: S) -> Result<S::Ok, S::Error> {
    let time = seconds.and_then(|seconds| Timestamp::from_second(seconds).ok());
    time.map(|time| time.to_string()).serialize(to)
}

impl Connection {
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.peer.iter().chain(&self.local)
    }

    /// The events near the line's time that can fail a job, each with the cause that it suggests.
    pub fn faults(&self) -> impl Iterator<Item = (Cause, &Endpoint, &Event)> {
        let timely = self.endpoints().filter(|it| it.history == EventCoverage::AtTheTime);
        let events = timely.flat_map(|it| it.events.iter().map(move |event| (it, event)));
        events.filter_map(|(endpoint, event)| Some((cause_of(event)?, endpoint, event)))
    }
}

fn cause_of(event: &Event) -> Option<Cause> {
    let (before, after) = (event.before.as_deref(), event.after.as_deref());
    match (event.kind, event.what.as_str()) {
        (EventKind::Port, "state") if before == Some("active") => Some(Cause::Link),
        (EventKind::Counter, "link_downed") => Some(Cause::Link),
        (EventKind::Port, "mtu") => Some(Cause::Mtu),
        (EventKind::Port, "pkeys") => Some(Cause::Pkey),
        (EventKind::Address, _) if before.is_some() => Some(Cause::Gid),
        (EventKind::Device, "device") if after.is_none() => Some(Cause::NoDevice),
        _ => None,
    }
}

pub fn seconds(time: &str) -> Option<i64> {
    time.parse::<Timestamp>().ok().map(Timestamp::as_second)
}

/// The ways to find an endpoint in the reports, the most reliable first.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Key {
    Gid(IpAddr),
    Socket(IpAddr),
    Host(String),
    Lid(u32),
}

fn keys(end: &LoggedEndpoint) -> impl Iterator<Item = Key> {
    let host = end.host.as_deref().map(short_name).map(Key::Host);
    let keys = [end.gid.map(Key::Gid), end.socket.map(Key::Socket), host, end.lid.map(Key::Lid)];
    keys.into_iter().flatten()
}

#[derive(Default)]
struct Lookup {
    /// For each endpoint with this key: its connection's index, and whether it is the peer's end.
    ends: Vec<(usize, bool)>,
    /// One endpoint for each of `ends`, from the first report that has the key.
    endpoints: Vec<Endpoint>,
    is_ambiguous: bool,
}

pub struct Join<'a> {
    connections: &'a [LoggedConnection],
    /// The time zone that is assumed if the log gives none.
    zone: &'a TimeZone,
    lookups: HashMap<Key, Lookup>,
    /// The time of each connection. A missing year is taken from the first report that matches.
    times: Vec<Option<i64>>,
}

impl<'a> Join<'a> {
    pub fn new(connections: &'a [LoggedConnection], zone: &'a TimeZone) -> Self {
        let mut lookups: HashMap<Key, Lookup> = HashMap::new();
        for (index, logged) in connections.iter().enumerate() {
            let local = keys(&logged.local).map(|key| (key, false));
            for (key, is_peer) in local.chain(keys(&logged.peer).map(|key| (key, true))) {
                lookups.entry(key).or_default().ends.push((index, is_peer));
            }
        }
        Self { times: vec![None; connections.len()], connections, zone, lookups }
    }

    pub fn visit(&mut self, report: &Report) {
        self.resolve(&Key::Host(short_name(&report.host)), None, report);
        for rail in report.rails() {
            let addresses = rail.gids.iter().flatten().map(|gid| gid.ip());
            let keys = addresses.flat_map(|address| [Key::Gid(address), Key::Socket(address)]);
            for key in keys.chain(rail.lid.map(Key::Lid)) {
                self.resolve(&key, Some(rail), report);
            }
        }
    }

    fn resolve(&mut self, key: &Key, rail: Option<&Rail>, report: &Report) {
        let Some(lookup) = self.lookups.get_mut(key) else { return };
        if let Some(first) = lookup.endpoints.first() {
            // Only another host makes a key ambiguous: a host lists an address per RoCE version.
            lookup.is_ambiguous |= first.host != report.host;
            return;
        }
        let collected = seconds(&report.collected_at);
        let now = collected.unwrap_or_else(|| Timestamp::now().as_second());
        for &(index, is_peer) in &lookup.ends {
            let logged = &self.connections[index];
            let time = &mut self.times[index];
            *time = time.or_else(|| logged.time?.seconds(self.zone, now));
            let named = if is_peer { &logged.peer.device } else { &logged.local.device };
            let found = rail.map(|rail| &rail.device);
            let certain = named.as_ref().or(found.filter(|_| !matches!(key, Key::Socket(_))));
            let (history, events) = pick_events(report, certain, *time, now);
            lookup.endpoints.push(Endpoint {
                host: report.host.clone(),
                device: certain.or(found).cloned(),
                device_is_certain: certain.is_some(),
                history,
                events,
            });
        }
    }

    /// Keeps the log's order. A connection is left out if it is in no report and names no peer.
    pub fn finish(self) -> Vec<Connection> {
        let find = |end: &LoggedEndpoint, id: (usize, bool)| {
            let mut sure = keys(end).map(|key| &self.lookups[&key]).filter(|it| !it.is_ambiguous);
            sure.find_map(|it| it.endpoints.get(it.ends.binary_search(&id).ok()?)).cloned()
        };
        let connections = self.connections.iter().enumerate().map(|(index, logged)| {
            let LoggedEndpoint { host, gid, lid, socket, .. } = &logged.peer;
            let (time, address) = (self.times[index], gid.or(*socket).map(|it| it.to_string()));
            Connection {
                entry_line: logged.entry_line,
                line: logged.line,
                time,
                time_is_assumed: time.and(logged.time).is_some_and(|it| !it.is_exact()),
                local: find(&logged.local, (index, false)),
                peer: find(&logged.peer, (index, true)),
                peer_address: address.or(host.clone()).or(lid.map(|lid| format!("LID {lid}"))),
            }
        });
        connections.filter(|it| it.endpoints().count() > 0 || it.peer_address.is_some()).collect()
    }
}

/// Picks the events of `device`. If it is `None`, only events of non-rail ports are left out.
fn pick_events(
    report: &Report,
    device: Option<&String>,
    time: Option<i64>,
    collected: i64,
) -> (EventCoverage, Vec<Event>) {
    use EventKind::*;
    let is_no_rail = |event: &Event| {
        let mut others = report.other_ports.iter();
        others.any(|it| Some(&it.device) == event.device.as_ref() && Some(it.port) == event.port)
    };
    let events: Vec<&Event> = (report.events.iter())
        .filter(|it| matches!(it.kind, Port | Counter | Address | Device))
        .filter(|it| device.map_or_else(|| !is_no_rail(it), |_| it.device.as_ref() == device))
        .collect();
    let mut near = time.map(|time| around(&events, time, device.is_some())).unwrap_or_default();
    if !near.is_empty() {
        // If there are too many events, lost links are kept first, and then the other faults.
        near.sort_by_key(|event| cause_of(event).map(|cause| cause != Cause::Link).ok_or(()));
        near.truncate(MAX_EVENTS);
        near.sort_by_key(|event| seconds(&event.time));
        return (EventCoverage::AtTheTime, near.into_iter().cloned().collect());
    }
    let history = match time {
        _ if report.rails.is_none() && events.is_empty() => EventCoverage::Unknown,
        Some(time) if collected < time => EventCoverage::TooOld,
        _ => EventCoverage::Recent,
    };
    let last = &events[events.len().saturating_sub(MAX_EVENTS)..];
    (history, last.iter().copied().cloned().collect())
}

/// Picks the events near `time`. If the port is known to have been in use, the event with which it
/// went down earlier and stayed down is picked too.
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
