//! The links of one rail as a graph, whose islands are the ports that good links join.
//!
//! The largest island is taken for the sound fabric. A bad link within an island is that one
//! path's fault; an island that cannot reach the largest is a dead port or a partition.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rdma_health_probes::verbs::traffic::MAX_LINKS;

use crate::preflight::results::Blame;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Good,
    Bad,
    /// Bad on a second try too.
    Confirmed,
    /// It says nothing, and is not to be tried again.
    Void,
}

#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub ends: [usize; 2],
    pub state: State,
    pub link: u32,
}

impl Edge {
    pub const fn is_bad(&self) -> bool {
        matches!(self.state, State::Bad | State::Confirmed)
    }
}

pub struct Graph {
    /// The run's number for each port. Everything else here counts them from 0.
    pub ports: Vec<u32>,
    pub edges: Vec<Edge>,
    /// The largest first.
    pub islands: Vec<Vec<usize>>,
    pub island_of: Vec<usize>,
}

/// Ports and links are by the run's numbers.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub blame: Blame,
    pub ports: Vec<u32>,
    /// The ports that the blamed ones fail with, and that reach each other.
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
        for edge in edges.iter().filter(|edge| edge.state == State::Good) {
            let [a, b] = edge.ends.map(|end| root(&mut parents, end));
            parents[a.max(b)] = a.min(b);
        }
        let mut islands = vec![Vec::new(); ports.len()];
        (0..ports.len()).for_each(|port| islands[root(&mut parents, port)].push(port));
        islands.retain(|island| !island.is_empty());
        islands.sort_by_key(|island| Reverse(island.len()));
        let mut island_of = vec![0; ports.len()];
        for (index, island) in islands.iter().enumerate() {
            island.iter().for_each(|&port| island_of[port] = index);
        }
        Self { ports, edges, islands, island_of }
    }

    pub fn bad_edges(&self) -> impl Iterator<Item = &Edge> {
        self.edges.iter().filter(|edge| edge.is_bad())
    }

    /// The islands of its ends, the larger first.
    pub fn sides(&self, edge: &Edge) -> (usize, usize) {
        let [a, b] = edge.ends.map(|end| self.island_of[end]);
        (a.min(b), a.max(b))
    }

    /// Those with an eighth of the ports or more, against each of which all others are tried.
    pub fn big_islands(&self) -> &[Vec<usize>] {
        let is_big =
            |island: &Vec<usize>| island.len() >= 2 && island.len() * 8 >= self.ports.len();
        &self.islands[..self.islands.partition_point(is_big)]
    }

    /// Whether too little of the rail works to tell the sound part from the rest.
    pub fn is_shattered(&self) -> bool {
        self.big_islands().iter().map(Vec::len).sum::<usize>() * 2 < self.ports.len()
    }

    /// Whether all pairs can be tried at once.
    pub const fn is_small(&self) -> bool {
        self.ports.len() <= MAX_LINKS + 1
    }

    /// For each port, how many of its links have a result.
    pub fn tried(&self) -> Vec<usize> {
        let mut tried = vec![0; self.ports.len()];
        let edges = self.edges.iter().filter(|edge| edge.state != State::Void);
        edges.flat_map(|edge| edge.ends).for_each(|end| tried[end] += 1);
        tried
    }

    fn verdict<'a>(
        &self,
        blame: Blame,
        ports: impl IntoIterator<Item = usize>,
        peers: impl IntoIterator<Item = usize>,
        edges: impl IntoIterator<Item = &'a Edge>,
    ) -> Verdict {
        let numbered =
            |ports: BTreeSet<usize>| ports.iter().map(|&port| self.ports[port]).collect();
        Verdict {
            blame,
            ports: numbered(ports.into_iter().collect()),
            peers: numbered(peers.into_iter().collect()),
            links: edges.into_iter().map(|edge| edge.link).collect(),
        }
    }

    /// Nothing is blamed on one try alone.
    pub fn verdicts(&self) -> Vec<Verdict> {
        if !self.edges.iter().any(|edge| edge.state == State::Confirmed) {
            return Vec::new();
        }
        let all = 0..self.ports.len();
        let works = self.islands[0].len() > 1;
        let whole = match self.ports.len() {
            1 => self.verdict(Blame::Port, all, [], self.bad_edges()),
            2 => self.verdict(Blame::Undecided, all, [], self.bad_edges()),
            _ if !works => self.verdict(Blame::Rail, all, [], self.bad_edges()),
            _ if self.is_shattered() && !self.is_small() => {
                let (sound, rest): (Vec<_>, _) = all.partition(|&it| self.island_of[it] == 0);
                self.verdict(Blame::Rail, rest, sound, self.bad_edges())
            }
            _ => return self.cut_off().chain(self.within_islands()).collect(),
        };
        vec![whole]
    }

    fn cut_off(&self) -> impl Iterator<Item = Verdict> {
        let mut to_main = BTreeMap::<usize, Vec<&Edge>>::new();
        let mut is_confirmed = vec![false; self.islands.len()];
        for (edge, (larger, smaller)) in self.bad_edges().map(|edge| (edge, self.sides(edge))) {
            if larger != smaller && edge.state == State::Confirmed {
                (is_confirmed[larger], is_confirmed[smaller]) = (true, true);
            }
            if larger == 0 && smaller != 0 {
                to_main.entry(smaller).or_default().push(edge);
            }
        }
        to_main.retain(|&island, edges| is_confirmed[island] && edges.len() >= 2);
        to_main.into_iter().map(|(island, edges)| match self.islands[island][..] {
            [port] => {
                let peers = edges.iter().flat_map(|edge| edge.ends).filter(|&end| end != port);
                self.verdict(Blame::Port, [port], peers.collect::<Vec<_>>(), edges)
            }
            ref side => {
                self.verdict(Blame::Partition, side.to_vec(), self.islands[0].clone(), edges)
            }
        })
    }

    /// A port that fails with half of its partners is to blame; otherwise it is each path.
    fn within_islands(&self) -> Vec<Verdict> {
        let is_within = |edge: &&Edge| {
            let (larger, smaller) = self.sides(edge);
            edge.state == State::Confirmed && larger == smaller
        };
        let mut by_port = BTreeMap::<usize, Vec<&Edge>>::new();
        for edge in self.edges.iter().filter(is_within) {
            edge.ends.iter().for_each(|&end| by_port.entry(end).or_default().push(edge));
        }
        let tried = self.tried();
        by_port.retain(|&port, edges| edges.len() >= 3 && edges.len() * 2 >= tried[port]);
        let is_unexplained = |edge: &&Edge| !edge.ends.iter().any(|end| by_port.contains_key(end));
        let paths: Vec<_> = self.edges.iter().filter(is_within).filter(is_unexplained).collect();
        let port = |(&port, edges): (&usize, &Vec<&Edge>)| {
            let peers = edges.iter().flat_map(|edge| edge.ends).filter(|&end| end != port);
            self.verdict(Blame::Port, [port], peers, edges.iter().copied())
        };
        let ends = paths.iter().flat_map(|edge| edge.ends);
        let path = (!paths.is_empty()).then(|| self.verdict(Blame::Path, ends, [], paths.clone()));
        by_port.iter().map(port).chain(path).collect()
    }
}
