//! The links of one rail as a graph, whose components are the sets of ports that good links join.
//!
//! The largest component is taken for the sound fabric. A bad link within a component is the fault
//! of that one path. A component that cannot reach the largest is a dead port or a partition.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::MAX_LINKS;

use crate::preflight::results::Blame;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EdgeState {
    Good,
    BadOnce,
    BadTwice,
    /// The link has no result, and is not to be tried again.
    Unknown,
}

impl EdgeState {
    pub const fn is_bad(self) -> bool {
        matches!(self, Self::BadOnce | Self::BadTwice)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub ends: [usize; 2],
    pub state: EdgeState,
    pub link: u32,
}

pub struct Graph {
    /// Each port's index in `Run::ends`. The other fields refer to ports by position in this list.
    pub ports: Vec<u32>,
    pub edges: Vec<Edge>,
    /// The ports of each component, with the largest component first.
    pub components: Vec<Vec<usize>>,
    pub component_of: Vec<usize>,
}

/// Where a rail's fault lies. Ports are indexes into `Run::ends`, and links into `Run::links`.
#[derive(Clone, Debug, PartialEq)]
pub struct Diagnosis {
    pub blame: Blame,
    pub ports: Vec<u32>,
    /// Ports that reach each other, but fail with the blamed ports.
    pub peers: Vec<u32>,
    pub links: Vec<u32>,
}

impl Graph {
    pub fn new(ports: Vec<u32>, edges: Vec<Edge>) -> Self {
        fn root(parents: &mut [usize], mut port: usize) -> usize {
            while parents[port] != port {
                parents[port] = parents[parents[port]];
                port = parents[port];
            }
            port
        }
        let mut parents: Vec<usize> = (0..ports.len()).collect();
        for edge in edges.iter().filter(|edge| edge.state == EdgeState::Good) {
            let [a, b] = edge.ends.map(|end| root(&mut parents, end));
            parents[a.max(b)] = a.min(b);
        }
        let mut components = vec![Vec::new(); ports.len()];
        (0..ports.len()).for_each(|port| components[root(&mut parents, port)].push(port));
        components.retain(|component| !component.is_empty());
        components.sort_by_key(|component| Reverse(component.len()));
        let mut component_of = vec![0; ports.len()];
        for (index, component) in components.iter().enumerate() {
            component.iter().for_each(|&port| component_of[port] = index);
        }
        Self { ports, edges, components, component_of }
    }

    pub fn bad_edges(&self) -> impl Iterator<Item = &Edge> {
        self.edges.iter().filter(|it| it.state.is_bad())
    }

    /// The indexes of the components that an edge connects, with the larger component first.
    pub fn sides(&self, edge: &Edge) -> (usize, usize) {
        let [a, b] = edge.ends.map(|end| self.component_of[end]);
        (a.min(b), a.max(b))
    }

    /// The components with at least an eighth of the ports. Retests pair smaller ones with these.
    pub fn big_components(&self) -> &[Vec<usize>] {
        let is_big = |component: &Vec<usize>| {
            component.len() >= 2 && component.len() * 8 >= self.ports.len()
        };
        &self.components[..self.components.partition_point(is_big)]
    }

    /// Whether too little of the rail works to tell the sound part from the rest.
    pub fn is_fragmented(&self) -> bool {
        self.big_components().iter().map(Vec::len).sum::<usize>() * 2 < self.ports.len()
    }

    /// Whether the rail has so few ports that each can hold a link to every other at once.
    pub const fn is_small(&self) -> bool {
        self.ports.len() <= MAX_LINKS + 1
    }

    /// For each port, how many of its links have a result.
    pub fn tried(&self) -> Vec<usize> {
        let mut tried = vec![0; self.ports.len()];
        let edges = self.edges.iter().filter(|edge| edge.state != EdgeState::Unknown);
        edges.flat_map(|edge| edge.ends).for_each(|end| tried[end] += 1);
        tried
    }

    fn diagnosis(
        &self,
        blame: Blame,
        ports: &[usize],
        peers: &[usize],
        edges: &[&Edge],
    ) -> Diagnosis {
        let numbers = |at: &[usize]| at.iter().sorted().dedup().map(|&at| self.ports[at]).collect();
        let (ports, peers) = (numbers(ports), numbers(peers));
        Diagnosis { blame, ports, peers, links: edges.iter().map(|edge| edge.link).collect() }
    }

    fn bad_port(&self, port: usize, edges: &[&Edge]) -> Diagnosis {
        let peers = edges.iter().flat_map(|edge| edge.ends).filter(|&end| end != port);
        self.diagnosis(Blame::Port, &[port], &Vec::from_iter(peers), edges)
    }

    /// Locates the faults. Nothing is blamed unless some link has been bad twice.
    pub fn diagnose(&self) -> Vec<Diagnosis> {
        if !self.edges.iter().any(|edge| edge.state == EdgeState::BadTwice) {
            return Vec::new();
        }
        let (blame, sound): (_, &[usize]) = match self.ports.len() {
            1 => (Blame::Port, &[]),
            2 => (Blame::Undecided, &[]),
            _ if self.components[0].len() == 1 => (Blame::Rail, &[]),
            _ if self.is_fragmented() && !self.is_small() => (Blame::Rail, &self.components[0]),
            _ => return self.cut_off().chain(self.within_components()).collect(),
        };
        let rest = self.components[usize::from(!sound.is_empty())..].concat();
        vec![self.diagnosis(blame, &rest, sound, &Vec::from_iter(self.bad_edges()))]
    }

    /// Blames each component that has failed on two or more links to the largest component.
    fn cut_off(&self) -> impl Iterator<Item = Diagnosis> {
        let mut to_main = BTreeMap::<usize, Vec<&Edge>>::new();
        let mut is_confirmed = vec![false; self.components.len()];
        for (edge, (larger, smaller)) in self.bad_edges().map(|edge| (edge, self.sides(edge))) {
            if larger != smaller && edge.state == EdgeState::BadTwice {
                (is_confirmed[larger], is_confirmed[smaller]) = (true, true);
            }
            if larger == 0 && smaller != 0 {
                to_main.entry(smaller).or_default().push(edge);
            }
        }
        to_main.retain(|&component, edges| is_confirmed[component] && edges.len() >= 2);
        to_main.into_iter().map(|(component, edges)| match self.components[component][..] {
            [port] => self.bad_port(port, &edges),
            ref side => self.diagnosis(Blame::Partition, side, &self.components[0], &edges),
        })
    }

    /// Blames a port that fails with at least half of its partners, and otherwise each bad path.
    fn within_components(&self) -> Vec<Diagnosis> {
        let is_within = |edge: &&Edge| {
            let (larger, smaller) = self.sides(edge);
            edge.state == EdgeState::BadTwice && larger == smaller
        };
        let mut by_port = BTreeMap::<usize, Vec<&Edge>>::new();
        for edge in self.edges.iter().filter(is_within) {
            edge.ends.iter().for_each(|&end| by_port.entry(end).or_default().push(edge));
        }
        let tried = self.tried();
        by_port.retain(|&port, edges| edges.len() >= 3 && edges.len() * 2 >= tried[port]);
        let is_unexplained = |edge: &&Edge| !edge.ends.iter().any(|end| by_port.contains_key(end));
        let paths: Vec<_> = self.edges.iter().filter(is_within).filter(is_unexplained).collect();
        let ends: Vec<_> = paths.iter().flat_map(|edge| edge.ends).collect();
        let path = (!paths.is_empty()).then(|| self.diagnosis(Blame::Path, &ends, &[], &paths));
        by_port.iter().map(|(&port, edges)| self.bad_port(port, edges)).chain(path).collect()
    }
}
