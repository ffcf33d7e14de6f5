//! Reads a log to its end, and folds the same error from every rank into one entry.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead};

use serde::Serialize;

use super::connections::{ConnectionCollector, LoggedConnection};
use super::lines::{self, Line};
use super::meanings::UNUSED_DEVICE;
use super::messages::{Cause, Fact, Form, Level, Role, Stack, Step};
use super::recognise::Sighting;
use super::rejoin::Rejoiner;
use super::{advice, reason};
use crate::report::{Limit, Status};
use crate::units::hostlist;

/// Past this many entries, messages that differ only in their limit share an entry.
const MAX_DISTINCT_LIMITS: usize = 100;
/// At most this many host names are kept, over all entries together.
const MAX_HOSTS: usize = 100_000;
const MAX_DEVICES: usize = 32;

#[derive(Debug, PartialEq)]
pub struct Scan {
    pub lines: u64,
    /// Sorted by where they first appear.
    pub matches: Vec<Match>,
    /// A note that says from which line on the log could not be searched, and why.
    pub unsearched: Option<String>,
    pub connections: Vec<LoggedConnection>,
}

impl Scan {
    pub fn status(&self) -> Status {
        match self.matches.iter().map(|entry| entry.level).min() {
            Some(Level::Error) => Status::Fail,
            Some(_) => Status::Warn,
            None => Status::Ok,
        }
    }
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Match {
    /// The line on which the message first appears. `text` is from that line.
    pub line: u64,
    pub text: String,
    pub count: u64,
    pub level: Level,
    pub stack: Stack,
    pub step: Step,
    pub errno: Option<&'static str>,
    /// The limit that the message states.
    pub memlock: Option<Limit>,
    pub cause: Cause,
    /// The causes that the message leaves open.
    pub suspects: &'static [Cause],
    #[serde(serialize_with = "as_hosts")]
    pub hosts: BTreeSet<String>,
    /// Whether there were more hosts than are kept.
    pub more_hosts: bool,
    pub devices: BTreeSet<String>,
    pub proves: String,
    pub next: &'static str,
    #[serde(skip)]
    pub role: Role,
}

fn as_hosts<S: serde::Serializer>(hosts: &BTreeSet<String>, to: S) -> Result<S::Ok, S::Error> {
    crate::cluster::view::Hosts(hosts.iter().cloned().collect()).serialize(to)
}

impl Match {
    pub fn folded_hosts(&self) -> String {
        hostlist::fold(&self.hosts)
    }
}

/// `keep_connections` also collects the failed connections, which only `--cluster` needs.
pub fn scan(log: impl BufRead, keep_connections: bool) -> io::Result<Scan> {
    let connections = keep_connections.then(ConnectionCollector::default);
    let mut folded = Folded { connections, ..Folded::default() };
    let mut help: Option<Sighting> = None;
    let mut visit = |line: &Line, sighting: Option<Sighting>| {
        folded.add(match sighting {
            Some(sighting) if sighting.message.form == Form::Help => help.replace(sighting),
            Some(sighting) => Some(sighting),
            None => help.take_if(|help| !help.read_help_line(line)),
        });
    };
    let mut rejoiner = Rejoiner::default();
    let (lines, unsearched) = lines::for_each(log, |line| rejoiner.push(line, &mut visit))?;
    rejoiner.finish(&mut visit);
    folded.add(help);
    let mut matches = folded.entries;
    // An Open MPI help text is added only once it ends, so the entries may be out of order.
    matches.sort_by_key(|entry| entry.line);
    if folded.has_device {
        excuse_unused_devices(&mut matches);
    }
    if matches.iter().all(|entry| entry.level == Level::Context) {
        matches.clear();
    }
    let connections = folded.connections.map(ConnectionCollector::finish).unwrap_or_default();
    Ok(Scan { lines, matches, unsearched, connections })
}

/// libibverbs warns of each device that it has no driver for, even one that the job does not use.
/// Such warnings are demoted to notes, unless some process of the job found no device at all.
fn excuse_unused_devices(matches: &mut [Match]) {
    let is_of_one_device = |entry: &Match| {
        (entry.stack, entry.cause) == (Stack::Libibverbs, Cause::Provider)
            && entry.level != Level::Error
    };
    let found_none = |entry: &Match| {
        entry.step == Step::List && entry.level != Level::Context && !is_of_one_device(entry)
    };
    if matches.iter().any(found_none) {
        return;
    }
    for entry in matches.iter_mut().filter(|entry| is_of_one_device(entry)) {
        (entry.cause, entry.suspects) = (UNUSED_DEVICE.cause(), UNUSED_DEVICE.suspects);
        (entry.level, entry.proves) = (Level::Context, UNUSED_DEVICE.text.into());
        entry.next = advice::next_step(entry.suspects, false);
    }
}

/// The key that groups messages, besides their limit: search text, library, step, level, errno and
/// suspected causes. Each part has few possible values, so no log can create many entries.
type Kind = (&'static str, Stack, Step, Level, Option<&'static str>, &'static [Cause]);

#[derive(Default)]
struct Folded {
    entries: Vec<Match>,
    positions: BTreeMap<(Kind, Option<Limit>), usize>,
    hosts: usize,
    /// Whether some process of the job found a device to use.
    has_device: bool,
    connections: Option<ConnectionCollector>,
}

impl Folded {
    fn add(&mut self, sighting: Option<Sighting>) {
        let Some(sighting) = sighting else { return };
        match (sighting.message.form, &mut self.connections) {
            (Form::Fact(Fact::HasDevice), _) => self.has_device = true,
            (Form::Fact(Fact::OwnAddress), Some(all)) => all.add_own_address(&sighting),
            (Form::Fact(Fact::Peer), Some(all)) => all.add_peer(&sighting),
            (Form::Fact(_), None) => {}
            _ => self.fold(sighting),
        }
    }

    fn fold(&mut self, sighting: Sighting) {
        let meaning = reason::about(&sighting);
        let Sighting { line, message, errno, memlock, .. } = sighting;
        let (stack, step, level) = (message.stack, message.step, message.level);
        let kind = (message.needle, stack, step, level, errno, meaning.suspects);
        let mut key = (kind, memlock);
        if self.entries.len() >= MAX_DISTINCT_LIMITS && !self.positions.contains_key(&key) {
            key.1 = None;
        }
        let position = *self.positions.entry(key).or_insert(self.entries.len());
        self.entries.extend((position == self.entries.len()).then(|| Match {
            line,
            text: sighting.text.clone(),
            count: 0,
            level,
            stack,
            step,
            errno,
            memlock,
            cause: meaning.cause(),
            suspects: meaning.suspects,
            hosts: BTreeSet::new(),
            more_hosts: false,
            devices: BTreeSet::new(),
            next: advice::next_step(meaning.suspects, false),
            proves: reason::describe(&sighting, meaning),
            role: meaning.role,
        }));
        let entry = &mut self.entries[position];
        entry.count += 1;
        let events_may_tell = |cause: &Cause| {
            matches!(cause, Cause::Link | Cause::Gid | Cause::Mtu | Cause::Pkey | Cause::NoDevice)
        };
        if let Some(connections) = &mut self.connections
            && (step == Step::Transfer || entry.suspects.iter().any(events_may_tell))
        {
            connections.add(entry.line, &sighting);
        }
        let Sighting { host, device, .. } = sighting;
        if let Some(host) = host.filter(|host| !entry.hosts.contains(host)) {
            if self.hosts < MAX_HOSTS {
                entry.hosts.insert(host);
                self.hosts += 1;
            } else {
                entry.more_hosts = true;
            }
        }
        if entry.devices.len() < MAX_DEVICES {
            entry.devices.extend(device);
        }
    }
}
