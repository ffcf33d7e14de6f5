//! Rank 0's record of the socket test: who connects to whom, and how each connection went.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;

use super::candidates::{self, Candidate};
use super::{
    Address, Answer, Choice, Listener, MAX_GLOO_INTERFACES, MAX_OFFERS, NoListener, Offer, Outcome,
    Plan, Purpose, Task,
};
use crate::preflight::results::Examination;
use crate::text::wrap::clipped;

/// Long enough for one lost SYN, which Linux sends again after a second.
const PATIENCE_MS: u16 = 1300;
/// Long enough for two lost SYNs, and for ARP to give up, which takes three seconds.
const RETEST_PATIENCE_MS: u16 = 3500;
/// A station without a failure is a witness for at most this many stations that have one.
const MAX_WITNESSED: usize = 4;
const MAX_CHOICES: usize = 3 + MAX_GLOO_INTERFACES as usize;
/// Linux allows no longer name for an interface.
const MAX_NAME_BYTES: usize = 15;

/// The ranks in one network namespace of a host that choose the same addresses. They need no
/// network to reach each other, so the first of them stands for all.
pub(super) struct Station {
    pub host: String,
    pub ranks: Vec<u32>,
    pub plan: Plan,
    pub offers: Vec<Offer>,
}

impl Station {
    /// The host and the network namespace on it.
    pub fn place(&self) -> (&str, Option<u64>) {
        (&self.host, self.plan.namespace)
    }

    pub fn choice(&self, purpose: Purpose) -> Option<&Choice> {
        self.plan.choices.iter().find(|it| it.purpose == purpose)
    }

    pub fn listener(&self, purpose: Purpose) -> Option<&Listener> {
        self.choice(purpose)?.listener.as_ref().ok()
    }
}

/// A connection from one station to an address of another. Stations are given by their indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Connection {
    pub from: usize,
    pub to: usize,
    pub address: Address,
}

/// A station, and the address on which it listens.
pub(super) type Member = (usize, Address);

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Step {
    #[default]
    Begun,
    Ring,
    Offers,
    Retest,
    Done,
}

#[derive(Default)]
pub struct Survey {
    pub(super) stations: Vec<Station>,
    /// The latest outcome of each connection. Libraries that share an address share these.
    pub(super) outcomes: BTreeMap<Connection, Outcome>,
    pub(super) candidates: Vec<Candidate>,
    /// The connections that each rank has been asked to make, with the rank's station.
    asked: HashMap<u32, (usize, Vec<Connection>)>,
    pub(super) step: Step,
}

impl Survey {
    pub fn new(examinations: &[Option<Examination>]) -> Self {
        let (mut stations, mut indexes) = (Vec::<Station>::new(), HashMap::new());
        for (rank, examination) in (0..).zip(examinations) {
            let Some(Examination { host, sockets, .. }) = examination else { continue };
            let plan = bounded(sockets);
            if plan.choices.is_empty() {
                continue;
            }
            let ip = |it: &Choice| (it.purpose, it.listener.as_ref().ok().map(|it| it.address.ip));
            let key = (host, plan.namespace, plan.choices.iter().map(ip).collect_vec());
            let index = *indexes.entry(key).or_insert(stations.len());
            if index == stations.len() {
                stations.push(Station {
                    host: host.clone(),
                    ranks: Vec::new(),
                    plan,
                    offers: Vec::new(),
                });
            }
            stations[index].ranks.push(rank);
        }
        Self { stations, ..Self::default() }
    }

    /// The next task for each rank that has one, or `None` once the test is over. A healthy run has
    /// one round of tasks, and any other has three.
    pub fn next_tasks(&mut self) -> Option<Vec<(u32, Task)>> {
        self.asked.clear();
        match self.step {
            Step::Begun => {
                self.step = Step::Ring;
                let members = self.purposes().into_iter().map(|it| self.members(it));
                let connections = members.flat_map(|it| [ring(&it), between_holders(&it)].concat());
                Some(self.ask(connections.collect(), PATIENCE_MS))
            }
            Step::Ring if self.has_trouble() => {
                self.step = Step::Offers;
                let ranks = self.stations.iter().map(|it| it.ranks[0]);
                self.asked = ranks.zip(0..).map(|(rank, at)| (rank, (at, Vec::new()))).collect();
                Some(self.asked.keys().map(|&rank| (rank, Task::Offer)).collect())
            }
            Step::Offers => {
                self.step = Step::Retest;
                self.candidates = candidates::find(&self.stations);
                let retests = self.purposes().into_iter().flat_map(|it| self.retests(it));
                let trials = self.candidates.iter().flat_map(|it| ring(&it.members()));
                let mut connections: BTreeSet<_> = retests.chain(trials).collect();
                // A failure counts only if the retest repeats it.
                self.outcomes.retain(|_, outcome| *outcome == Outcome::Reached);
                connections.retain(|it| !self.outcomes.contains_key(it));
                Some(self.ask(connections, RETEST_PATIENCE_MS))
            }
            _ => {
                self.step = Step::Done;
                None
            }
        }
    }

    pub fn record(&mut self, rank: u32, answer: Option<Answer>) {
        let Some((station, connections)) = self.asked.remove(&rank) else { return };
        if self.step == Step::Offers {
            let offers = answer.and_then(Answer::try_as_offered).into_iter().flatten();
            let offers = offers.filter(|it| is_name(&it.listener.interface)).take(MAX_OFFERS);
            self.stations[station].offers = offers.collect();
        } else {
            let outcomes = answer.and_then(Answer::try_as_connected).into_iter().flatten();
            let outcomes = outcomes.chain(std::iter::repeat(Outcome::Untested));
            self.outcomes.extend(connections.into_iter().zip(outcomes));
        }
    }

    /// Forgets the connections of ranks that have left the run, since those refuse every peer.
    pub fn forget(&mut self, is_missing: impl Fn(u32) -> bool) {
        let is_gone = self.stations.iter().map(|it| is_missing(it.ranks[0])).collect_vec();
        self.outcomes.retain(|it, _| !is_gone[it.from] && !is_gone[it.to]);
    }

    fn ask(&mut self, connections: BTreeSet<Connection>, patience_ms: u16) -> Vec<(u32, Task)> {
        let mut tasks = Vec::new();
        for (from, own) in connections.into_iter().into_group_map_by(|it| it.from) {
            let target = |it: &Connection| (it.address, self.stations[it.to].plan.token);
            let (rank, targets) = (self.stations[from].ranks[0], own.iter().map(target).collect());
            tasks.push((rank, Task::Connect { targets, patience_ms }));
            self.asked.insert(rank, (from, own));
        }
        tasks
    }

    pub(super) fn purposes(&self) -> BTreeSet<Purpose> {
        self.stations.iter().flat_map(|it| &it.plan.choices).map(|it| it.purpose).collect()
    }

    pub(super) fn members(&self, purpose: Purpose) -> Vec<Member> {
        let member = |(at, it): (usize, &Station)| Some((at, it.listener(purpose)?.address));
        self.stations.iter().enumerate().filter_map(member).collect()
    }

    /// The connections that the library would make too, and how each would go for it.
    pub(super) fn tried(&self, purpose: Purpose) -> Vec<(Connection, Outcome)> {
        let address = |at: usize| Some(self.stations[at].listener(purpose)?.address);
        let tried = self.outcomes.iter().filter(|(it, _)| address(it.to) == Some(it.address));
        let judge = |(&connection, &outcome): (&Connection, &Outcome)| {
            let is_mixed =
                address(connection.from)?.ip.is_ipv4() != connection.address.ip.is_ipv4();
            let is_refused = is_mixed && purpose.is_gloo();
            Some((connection, if is_refused { Outcome::OtherFamily } else { outcome }))
        };
        tried.filter_map(judge).collect()
    }

    fn has_trouble(&self) -> bool {
        let mut choices = self.stations.iter().flat_map(|it| &it.plan.choices);
        let mut tried = self.purposes().into_iter().flat_map(|it| self.tried(it));
        choices.any(|it| it.listener == Err(NoListener::NoInterface))
            || tried.any(|(_, outcome)| outcome != Outcome::Reached)
    }

    /// The connections that did not pass, and others for both of their stations: with partners near
    /// and far in the ring, and with one that has had no failure.
    fn retests(&self, purpose: Purpose) -> Vec<Connection> {
        let failed = self.tried(purpose).into_iter().filter(|it| it.1 != Outcome::Reached);
        let mut connections = failed.map(|(connection, _)| connection).collect_vec();
        let suspects: BTreeSet<_> = connections.iter().flat_map(|it| [it.from, it.to]).collect();
        let members = self.members(purpose);
        let (count, is_suspect) = (members.len(), |it: &Member| suspects.contains(&it.0));
        let clean = members.iter().copied().filter(|it| !is_suspect(it)).collect_vec();
        let mut witnesses = clean.iter().cycle().take(clean.len() * MAX_WITNESSED);
        for (at, &suspect) in members.iter().enumerate().filter(|(_, it)| is_suspect(it)) {
            let partners = [2, count / 3, count / 2].map(|step| members[(at + step) % count]);
            for &partner in partners.iter().chain(witnesses.next()) {
                connections.extend(both_ways((suspect, partner)));
            }
        }
        connections
    }
}

fn both_ways((a, b): (Member, Member)) -> impl Iterator<Item = Connection> {
    let connection = |(from, _): Member, (to, address): Member| Connection { from, to, address };
    [connection(a, b), connection(b, a)].into_iter().filter(|it| it.from != it.to)
}

pub(super) fn ring(members: &[Member]) -> Vec<Connection> {
    let next = members.iter().copied().cycle().skip(1);
    members.iter().copied().zip(next).flat_map(both_ways).collect()
}

/// Connects the stations that have one address, which need not be neighbours in the ring.
fn between_holders(members: &[Member]) -> Vec<Connection> {
    let holders = members.iter().copied().into_group_map_by(|(_, address)| address.ip);
    holders.values().flat_map(|holders| ring(holders)).collect()
}

/// Whether NCCL would read this as the whole name of one interface.
fn is_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains([',', ':'])
}

/// Cuts another rank's plan down to what this release would have sent.
fn bounded(plan: &Plan) -> Plan {
    let is_known = |it: &&Choice| it.purpose < Purpose::Gloo(MAX_GLOO_INTERFACES);
    let choices = plan.choices.iter().filter(is_known).take(MAX_CHOICES).cloned();
    let cut = |mut choice: Choice| {
        let text = match &mut choice.listener {
            Ok(Listener { interface: text, .. }) | Err(NoListener::Untested(text)) => Some(text),
            Err(NoListener::NoInterface) => None,
        };
        for text in text.into_iter().chain([&mut choice.basis]) {
            *text = clipped(text).into_owned();
        }
        choice
    };
    let choices = choices.map(cut).collect();
    Plan { choices, offers: Vec::new(), own_addresses: Vec::new(), ..*plan }
}
