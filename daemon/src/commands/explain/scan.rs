//! Reads a log to its end, and folds the same error from every rank into one entry.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead};

use serde::Serialize;

use super::lines::{self, Coverage, Line};
use super::messages::{Cause, Form, Level, Stack, Step};
use super::reason;
use super::recognise::Sighting;
use super::rejoin::Rejoiner;
use crate::model::hostlist;
use crate::model::report::Limit;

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
    crate::commands::cluster::Hosts(hosts.iter().cloned().collect()).serialize(to)
}

impl Match {
    pub fn folded_hosts(&self) -> String {
        hostlist::fold(&self.hosts)
    }
}

pub fn scan(log: impl BufRead) -> io::Result<Scan> {
    scan_with_gap(log).map(|(scan, _)| scan)
}

/// Also says where a part of the log could not be searched, and why.
pub fn scan_with_gap(log: impl BufRead) -> io::Result<(Scan, Option<String>)> {
    let mut folded = Folded::default();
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
    if matches.iter().all(|entry| entry.level == Level::Context) {
        matches.clear();
    }
    Ok((Scan { lines, matches }, gap.map(|(line, why)| format!("from line {line} {why}"))))
}

/// All but the limit come from short lists, so that no log can make the entries many.
type Kind = (&'static str, Stack, Step, Level, Option<&'static str>, &'static [Cause]);

#[derive(Default)]
struct Folded {
    entries: BTreeMap<(Kind, Option<Limit>), Match>,
    hosts: usize,
}

impl Folded {
    fn extend(&mut self, sightings: impl IntoIterator<Item = Sighting>) {
        sightings.into_iter().for_each(|sighting| self.add(sighting));
    }

    fn add(&mut self, sighting: Sighting) {
        let reasoning = reason::about(&sighting);
        let Sighting { line, text, message, errno, memlock, host, device, .. } = sighting;
        let (stack, step, level) = (message.stack, message.step, message.level);
        let kind = (message.needle, stack, step, level, errno, reasoning.suspects);
        let mut key = (kind, memlock);
        if self.entries.len() >= MAX_DISTINCT_LIMITS && !self.entries.contains_key(&key) {
            key.1 = None;
        }
        let entry = self.entries.entry(key).or_insert_with(|| Match {
            line,
            text,
            count: 0,
            level,
            stack,
            step,
            errno,
            memlock,
            cause: reasoning.cause(),
            suspects: reasoning.suspects,
            hosts: BTreeSet::new(),
            more_hosts: false,
            devices: BTreeSet::new(),
            next: reason::next_step(reasoning.cause()),
            proves: reasoning.proves,
        });
        entry.count += 1;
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
