//! Tells a fault of one host from that of a pair, of a group, and of all hosts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use itertools::Itertools;

use super::survey::{Connection, Survey};
use super::{NoListener, Outcome, Purpose};
use crate::preflight::results::Blame;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Cause {
    NoInterface,
    Loopback,
    SharedAddress,
    MixedFamilies,
    LinkLocal,
    /// The addresses look sound, and the connection ended this way.
    Network(Outcome),
}

pub(super) struct Fault {
    pub cause: Cause,
    pub blame: Blame,
    pub stations: BTreeSet<usize>,
    /// The stations on the other side of a partition.
    pub peers: Vec<usize>,
    /// One of the connections that failed.
    pub example: Option<(Connection, Outcome)>,
}

type Failure = (Connection, Outcome, Cause);

impl Survey {
    pub(super) fn faults(&self, purpose: Purpose) -> Vec<Fault> {
        let (tried, members) = (self.tried(purpose), self.members(purpose));
        let holders = members.iter().map(|(at, it)| (self.stations[*at].place(), it.ip));
        let holders = holders.unique().counts_by(|(_, ip)| ip);
        let failure = |&(connection, outcome): &(Connection, Outcome)| {
            let (ip, own) =
                (connection.address.ip, self.stations[connection.from].listener(purpose)?);
            let is_mixed = own.address.ip.is_ipv4() != ip.is_ipv4();
            let cause = match outcome {
                _ if ip.is_loopback() => Cause::Loopback,
                Outcome::OtherFamily => Cause::MixedFamilies,
                _ if outcome == Outcome::OwnAddress || holders[&ip] > 1 => Cause::SharedAddress,
                _ if connection.address.is_link_local() => Cause::LinkLocal,
                Outcome::NoRoute if is_mixed => Cause::MixedFamilies,
                _ => Cause::Network(outcome),
            };
            outcome.is_failure().then_some((connection, outcome, cause))
        };
        let (on_loopback, mut failures): (Vec<_>, Vec<_>) =
            tried.iter().filter_map(failure).partition(|it| it.2 == Cause::Loopback);

        // A station without an interface, or on loopback, is at fault whoever its partners were.
        let lacks_interface = |at: &usize| {
            let choice = self.stations[*at].choice(purpose);
            choice.is_some_and(|it| it.listener == Err(NoListener::NoInterface))
        };
        let lacking: BTreeSet<_> = (0..self.stations.len()).filter(lacks_interface).collect();
        let looped: BTreeSet<_> = on_loopback.iter().map(|it| it.0.to).collect();
        failures.retain(|it| !looped.contains(&it.0.from));
        let mut faults = self.locate(&tried, &failures);
        let hosts: HashSet<_> = lacking.union(&looped).map(|&at| &self.stations[at].host).collect();
        // Leaving hosts out helps only if the rest can run the job.
        let helps = members.iter().any(|(at, _)| !hosts.contains(&self.stations[*at].host))
            && faults.iter().all(|it| it.blame != Blame::Rail);
        let blame = if helps { Blame::Node } else { Blame::Rail };
        let example = on_loopback.first().map(|it| (it.0, it.1));
        let own = [(Cause::NoInterface, lacking, None), (Cause::Loopback, looped, example)];
        for (cause, stations, example) in own.into_iter().filter(|it| !it.1.is_empty()) {
            faults.push(Fault { cause, blame, stations, peers: Vec::new(), example });
        }
        faults
    }

    /// A host is blamed only for failing with hosts that have reached each other.
    fn locate(&self, tried: &[(Connection, Outcome)], failures: &[Failure]) -> Vec<Fault> {
        let groups = self.groups(tried);
        let mut group_of = vec![0; self.stations.len()];
        for (index, (stations, _)) in groups.iter().enumerate() {
            stations.iter().for_each(|&at| group_of[at] = index);
        }
        let spans_hosts = |group: usize| groups[group].1 > 1;
        let mut by_group = BTreeMap::<usize, Vec<Failure>>::new();
        let (mut paths, mut unplaced) = (Vec::new(), Vec::new());
        for &failure in failures {
            let [a, b] = [failure.0.from, failure.0.to].map(|at| group_of[at]);
            match spans_hosts(a.min(b)) {
                true if a == b => paths.push(failure),
                true => by_group.entry(a.max(b)).or_default().push(failure),
                false => unplaced.push(failure),
            }
        }
        let is_placed = |at: usize| by_group.contains_key(&group_of[at]);
        unplaced.retain(|it| !is_placed(it.0.from) && !is_placed(it.0.to));

        let mut faults = Vec::new();
        for (&group, failures) in &by_group {
            let stations = groups[group].0.iter().copied().collect();
            let mut fault = Fault { stations, ..summary(failures, Blame::Node) };
            if spans_hosts(group) {
                let other =
                    failures.iter().flat_map(|it| [it.0.from, it.0.to]).map(|at| group_of[at]);
                (fault.blame, fault.peers) =
                    (Blame::Partition, groups[other.min().unwrap_or(0)].0.clone());
            }
            faults.push(fault);
        }
        faults.extend((!paths.is_empty()).then(|| summary(&paths, Blame::Path)));
        if !unplaced.is_empty() {
            let fault = summary(&unplaced, Blame::Undecided);
            let has_two = fault.stations.len() == 2 && fault.cause != Cause::SharedAddress;
            let is_common = !spans_hosts(0) && !has_two;
            faults.push(if is_common { Fault { blame: Blame::Rail, ..fault } } else { fault });
        }
        faults
    }

    /// The sets of stations that are joined by connections which passed both ways, each with its
    /// number of hosts. The set with the most hosts comes first, and among equals that of rank 0.
    fn groups(&self, tried: &[(Connection, Outcome)]) -> Vec<(Vec<usize>, usize)> {
        let passed = tried.iter().filter(|it| it.1 == Outcome::Reached);
        let passed: HashSet<_> = passed.map(|(it, _)| (it.from, it.to)).collect();
        let mutual = passed.iter().copied().filter(|&(a, b)| passed.contains(&(b, a)));
        let neighbours: HashMap<_, _> = mutual.into_group_map();
        let (mut groups, mut seen) = (Vec::new(), HashSet::new());
        for first in 0..self.stations.len() {
            let (mut group, mut waiting) = (Vec::new(), vec![first]);
            while let Some(at) = waiting.pop() {
                if seen.insert(at) {
                    group.push(at);
                    waiting.extend(neighbours.get(&at).into_iter().flatten());
                }
            }
            let hosts = group.iter().map(|&at| &self.stations[at].host).unique().count();
            groups.extend((hosts > 0).then_some((group, hosts)));
        }
        groups.sort_by_key(|(_, hosts)| Reverse(*hosts));
        groups
    }
}

/// One fault for all stations of these failures, with the most frequent cause.
fn summary(failures: &[Failure], blame: Blame) -> Fault {
    let counts = failures.iter().counts_by(|it| it.2);
    let usual = failures.iter().min_by_key(|it| (Reverse(counts[&it.2]), it.2));
    Fault {
        cause: usual.map_or(Cause::Network(Outcome::Silence), |it| it.2),
        blame,
        stations: failures.iter().flat_map(|it| [it.0.from, it.0.to]).collect(),
        peers: Vec::new(),
        example: usual.map(|it| (it.0, it.1)),
    }
}
