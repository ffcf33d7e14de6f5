//! Reads a log to its end, and folds the same error from every rank into one entry.

use std::collections::BTreeMap;
use std::io::{self, BufRead};

use super::connections::{ConnectionCollector, LoggedConnection};
use super::entry::Match;
use super::lines::{self, Line, Part};
use super::meanings::UNUSED_DEVICE;
use super::messages::{Cause, Fact, Form, Level, Stack, Step};
use super::nccl_info::NcclInfo;
use super::recognise::Sighting;
use super::rejoin::Rejoiner;
use super::{first_cause, nccl_setup, ranking, reason};
use crate::report::{Limit, Status};
use crate::units::hostlist::Hostlist;

/// Past this many entries, messages that differ only in their limit share an entry.
const MAX_DISTINCT_LIMITS: usize = 100;
/// At most this many host names are kept, over all entries together.
const MAX_HOSTS: usize = 100_000;
/// At most this many of the hosts that one of our own findings names are kept.
const MAX_BLAMED: usize = 256;

#[derive(Debug, PartialEq)]
pub struct Scan {
    pub lines: u64,
    /// Sorted by where they first appear.
    pub matches: Vec<Match>,
    /// A note that says from which line on the log could not be searched, and why.
    pub unsearched: Option<String>,
    pub connections: Vec<LoggedConnection>,
    pub nccl: Vec<nccl_setup::Group>,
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

/// `keep_connections` also collects the failed connections, which only `--cluster` needs.
pub fn scan(log: impl BufRead, keep_connections: bool) -> io::Result<Scan> {
    let connections = keep_connections.then(ConnectionCollector::default);
    let mut folded = Folded { connections, ..Folded::default() };
    let mut help: Option<Sighting> = None;
    let mut nccl = NcclInfo::default();
    let mut visit =
        |line: &Line, sighting: Option<Sighting>| match sighting.as_ref().map(|it| it.message.form)
        {
            Some(Form::Help) => folded.add(std::mem::replace(&mut help, sighting)),
            None | Some(Form::Unlisted) if help.is_some() => {
                folded.add(help.take_if(|help| !help.read_help_line(line)));
            }
            _ => folded.add(sighting),
        };
    let mut rejoiner = Rejoiner::default();
    let (lines, unsearched) = lines::for_each(log, |part| match part {
        Part::Line(line) => {
            nccl.read(&line);
            rejoiner.push(line, &mut visit);
        }
        Part::Quiet(quiet) => {
            nccl.read_all(&quiet);
            rejoiner.pass_over(&quiet);
        }
    })?;
    rejoiner.finish(&mut visit);
    folded.add(help);
    nccl_setup::faults(&nccl).into_iter().for_each(|fault| folded.fold(fault));
    let mut matches = folded.entries;
    matches.retain(|entry| !nccl_setup::is_of_an_unused_network(entry, &nccl));
    // Help texts and NCCL's choices are added only once they end, so the entries are out of order.
    matches.sort_by_key(|entry| entry.line);
    if folded.has_device || nccl.has_device() {
        excuse_unused_devices(&mut matches);
    }
    first_cause::set_aside_what_was_outlived(&mut matches, &nccl);
    first_cause::weigh_unlisted(&mut matches);
    first_cause::weigh_deaths(&mut matches);
    ranking::rank(&mut matches, &nccl);
    matches.iter_mut().for_each(|entry| entry.advise(None, false));
    if matches.iter().all(|entry| entry.level == Level::Context) {
        matches.clear();
    }
    let connections = folded.connections.map(|it| it.finish(nccl.addresses())).unwrap_or_default();
    Ok(Scan { lines, matches, unsearched, connections, nccl: nccl_setup::groups(&nccl) })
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
        (entry.cause, entry.suspects) = (UNUSED_DEVICE.cause(), UNUSED_DEVICE.suspects.into());
        (entry.level, entry.proves) = (Level::Context, UNUSED_DEVICE.text.into());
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
            (Form::Fact(Fact::Peer), Some(all)) => all.add_peer(&sighting),
            (Form::Fact(_), None) => {}
            _ => self.fold(sighting),
        }
    }

    fn fold(&mut self, sighting: Sighting) {
        let meaning = reason::about(&sighting);
        let Sighting { message, errno, memlock, .. } = sighting;
        let (stack, step, level) = (message.stack, message.step, message.level);
        let kind = (message.needle, stack, step, level, errno, meaning.suspects);
        let mut key = (kind, memlock);
        if self.entries.len() >= MAX_DISTINCT_LIMITS && !self.positions.contains_key(&key) {
            key.1 = None;
        }
        let position = *self.positions.entry(key).or_insert(self.entries.len());
        if position == self.entries.len() {
            self.entries.push(Match::new(&sighting, meaning, position));
        }
        let entry = &mut self.entries[position];
        entry.add(&sighting);
        let events_may_tell = |cause: &Cause| {
            matches!(cause, Cause::Link | Cause::Gid | Cause::Mtu | Cause::Pkey | Cause::NoDevice)
        };
        if let Some(connections) = &mut self.connections
            && (step == Step::Transfer || entry.suspects.iter().any(events_may_tell))
        {
            connections.add(entry.line, &sighting);
        }
        let blamed = (message.form == Form::Finding).then(|| blamed_hosts(&sighting)).flatten();
        for host in blamed.iter().flat_map(Hostlist::iter).take(MAX_BLAMED).chain(sighting.host) {
            if entry.hosts.contains(&host) {
                continue;
            }
            if self.hosts < MAX_HOSTS {
                entry.hosts.insert(host);
                self.hosts += 1;
            } else {
                entry.more_hosts = true;
            }
        }
    }
}

/// The hosts in `FAIL path_dead on n[026-027]: `. A switch or a rank in that place is no host list.
fn blamed_hosts(sighting: &Sighting) -> Option<Hostlist> {
    let (_, rest) = sighting.text.split_once(sighting.message.needle)?;
    let (place, _) = rest.strip_prefix(" on ")?.split_once(": ")?;
    Hostlist::parse(place).ok().filter(|_| !place.contains(' '))
}
