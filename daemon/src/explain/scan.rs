//! Reads a log to its end, and folds the same error from every rank into one entry.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead};

use serde::Serialize;

use super::clues::Clues;
use super::lines::{self, Coverage, Line};
use super::messages::{Aside, Cause, Form, Level, Stack, Step, proved};
use super::recognise::Sighting;
use super::rejoin::Rejoiner;
use super::verdicts::UNUSED_DEVICE;
use super::{advice, reason};
use crate::report::Limit;
use crate::units::hostlist;

/// Past this many entries, messages that differ only in their limit share one.
const MAX_DISTINCT_LIMITS: usize = 100;
/// Over all entries.
const MAX_HOSTS: usize = 100_000;
const MAX_DEVICES: usize = 32;

#[derive(Debug)]
pub struct Scan {
    pub lines: u64,
    /// In the order in which they first appear.
    pub matches: Vec<Match>,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Match {
    /// Where it first appears, and in which words.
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
}

fn as_hosts<S: serde::Serializer>(hosts: &BTreeSet<String>, to: S) -> Result<S::Ok, S::Error> {
    crate::cluster::Hosts(hosts.iter().cloned().collect()).serialize(to)
}

impl Match {
    pub fn folded_hosts(&self) -> String {
        hostlist::fold(&self.hosts)
    }
}

pub fn scan(log: impl BufRead) -> io::Result<Scan> {
    scan_with_gap(log, None).map(|(scan, _)| scan)
}

/// Also says where a part of the log could not be searched, and why.
pub fn scan_with_gap(
    log: impl BufRead,
    clues: Option<&mut Clues>,
) -> io::Result<(Scan, Option<String>)> {
    let mut folded = Folded { clues, ..Folded::default() };
    let mut help: Option<Sighting> = None;
    let mut visit = |line: &Line, sighting: Option<Sighting>| {
        match sighting {
            Some(sighting) if matches!(sighting.message.form, Form::Help) => {
                folded.extend(help.replace(sighting));
            }
            Some(sighting) => folded.extend([sighting]),
            None => folded.extend(help.take_if(|help| !help.read_help_line(line))),
        };
    };
    let mut rejoiner = Rejoiner::default();
    let Coverage { lines, gap } = lines::for_each(log, |line| rejoiner.push(line, &mut visit))?;
    rejoiner.finish(&mut visit);
    folded.extend(help);
    let mut matches: Vec<Match> = folded.entries.into_values().collect();
    matches.sort_by_key(|entry| entry.line);
    if folded.has_device {
        excuse_unused_devices(&mut matches);
    }
    if matches.iter().all(|entry| entry.level == Level::Context) {
        matches.clear();
    }
    Ok((Scan { lines, matches }, gap.map(|(line, why)| format!("from line {line} {why}"))))
}

/// libibverbs warns of each device that it cannot drive, whether the job wants that one or not.
/// The warning stands if some process of the job found no device.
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
    let (suspects, proves) = UNUSED_DEVICE;
    for entry in matches.iter_mut().filter(|entry| is_of_one_device(entry)) {
        (entry.level, entry.cause, entry.suspects) = (Level::Context, proved(suspects), suspects);
        (entry.proves, entry.next) = (proves.into(), advice::next_step(suspects, false));
    }
}

/// All but the limit come from short lists, so that no log can make the entries many.
type Kind = (&'static str, Stack, Step, Level, Option<&'static str>, &'static [Cause]);

#[derive(Default)]
struct Folded<'a> {
    entries: BTreeMap<(Kind, Option<Limit>), Match>,
    hosts: usize,
    /// Whether some process of the job found a device to use.
    has_device: bool,
    clues: Option<&'a mut Clues>,
}

impl Folded<'_> {
    fn extend(&mut self, sightings: impl IntoIterator<Item = Sighting>) {
        sightings.into_iter().for_each(|sighting| self.add(sighting));
    }

    fn add(&mut self, sighting: Sighting) {
        match (sighting.message.form, &mut self.clues) {
            (Form::Aside(Aside::HasDevice), _) => self.has_device = true,
            (Form::Aside(Aside::OwnAddress), Some(clues)) => clues.add_own_address(&sighting),
            (Form::Aside(Aside::Peer), Some(clues)) => clues.add_peer(&sighting),
            (Form::Aside(_), None) => {}
            _ => self.fold(sighting),
        }
    }

    fn fold(&mut self, sighting: Sighting) {
        let reasoning = reason::about(&sighting);
        let Sighting { line, message, errno, memlock, .. } = sighting;
        let (stack, step, level) = (message.stack, message.step, message.level);
        let kind = (message.needle, stack, step, level, errno, reasoning.suspects);
        let mut key = (kind, memlock);
        if self.entries.len() >= MAX_DISTINCT_LIMITS && !self.entries.contains_key(&key) {
            key.1 = None;
        }
        let entry = self.entries.entry(key).or_insert_with(|| Match {
            line,
            text: sighting.text.clone(),
            count: 0,
            level,
            stack,
            step,
            errno,
            memlock,
            cause: proved(reasoning.suspects),
            suspects: reasoning.suspects,
            hosts: BTreeSet::new(),
            more_hosts: false,
            devices: BTreeSet::new(),
            next: advice::next_step(reasoning.suspects, false),
            proves: reasoning.proves.into(),
        });
        entry.count += 1;
        let events_may_tell = |cause: &Cause| {
            matches!(cause, Cause::Link | Cause::Gid | Cause::Mtu | Cause::Pkey | Cause::NoDevice)
        };
        if let Some(clues) = &mut self.clues
            && (step == Step::Transfer || entry.suspects.iter().any(events_may_tell))
        {
            clues.add(entry.line, &sighting);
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
