//! Locates the faults of a rail's switches. What they leave unexplained is judged region by region,
//! so that no port is blamed for failing with a partner behind a bad switch.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;

use super::fit::{self, Pool, Sample, Tally};
use super::tree::{TOP, Tree};
use crate::preflight::campaign::graph::{Edge, EdgeState, Graph};

/// With fewer bad links than this, a switch is suspected only if at least half of its links are bad.
const MIN_BAD_LINKS: usize = 4;
/// A switch is not suspected if a smaller share of its links is bad.
const MIN_BAD_SHARE: f64 = 1.0 / 32.0;

/// Where a fault lies. The numbers are indexes into [`Tree::switches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Switch(usize),
    Uplinks(usize),
    /// Every bad link joins these two. The first has no more ports behind it than the second.
    Between(usize, usize),
}

impl Place {
    /// The switch whose hosts the fault is reported for.
    pub const fn switch(self) -> usize {
        let (Self::Switch(switch) | Self::Uplinks(switch) | Self::Between(switch, _)) = self;
        switch
    }
}

pub struct Fault {
    pub place: Place,
    pub bad: Vec<Edge>,
    /// How many links through the place have a result.
    pub tried: usize,
}

impl Fault {
    pub fn repeated(&self) -> impl Iterator<Item = &Edge> {
        self.bad.iter().filter(|edge| edge.state == EdgeState::BadTwice)
    }

    /// Whether links have been bad twice that no single port accounts for.
    pub fn is_confirmed(&self) -> bool {
        !share_a_port(&self.repeated().map(|edge| edge.ends).collect_vec())
    }
}

pub fn share_a_port<T: PartialEq>(links: &[[T; 2]]) -> bool {
    let is_in_all = |port: &T| links.iter().all(|ends| ends.contains(port));
    links.first().is_none_or(|first| first.iter().any(is_in_all))
}

/// Ports are positions in [`Graph::ports`].
pub struct Survey<'a> {
    pub tree: &'a Tree,
    pub graph: &'a Graph,
    pub homes: Vec<Option<usize>>,
    pub faults: Vec<Fault>,
}

impl<'a> Survey<'a> {
    pub fn new(tree: &'a Tree, graph: &'a Graph) -> Self {
        let homes = graph.ports.iter().map(|&end| tree.home(end)).collect();
        let mut survey = Self { tree, graph, homes, faults: Vec::new() };
        survey.faults = survey.dead_leaves();
        survey.faults.extend(survey.bad_ways());
        survey
    }

    /// Whether a port has a good link.
    pub fn is_alive(&self, port: usize) -> bool {
        self.graph.components[self.graph.component_of[port]].len() > 1
    }

    pub fn behind(&self, switch: usize) -> impl Iterator<Item = usize> {
        self.tree.behind(switch).iter().filter_map(|end| self.graph.ports.binary_search(end).ok())
    }

    /// The switches whose uplinks a link takes, with the deepest first.
    pub fn left_by(&self, edge: &Edge) -> Vec<usize> {
        let [a, b] = edge.ends.map(|port| self.homes[port]);
        a.zip(b).map_or(Vec::new(), |(a, b)| self.tree.route([a, b]).1)
    }

    /// Finds the leaves on which most ports pass nothing, and no port is shown to be sound.
    fn dead_leaves(&self) -> Vec<Fault> {
        let size = self.graph.ports.len();
        // For each port: its good links, its bad links, and those of them whose partner is alive.
        let (mut good, mut bad, mut own_fault) = (vec![0; size], vec![0; size], vec![0; size]);
        for &Edge { ends: [a, b], state, .. } in &self.graph.edges {
            for (port, partner) in [(a, b), (b, a)] {
                good[port] += usize::from(state == EdgeState::Good);
                bad[port] += usize::from(state.is_bad());
                own_fault[port] += usize::from(state.is_bad() && self.is_alive(partner));
            }
        }
        let is_sound = |&port: &usize| {
            good[port] > own_fault[port] && (good[port] >= 3 || own_fault[port] == 0)
        };
        let is_dead = |&leaf: &usize| {
            let ports = self.behind(leaf).collect_vec();
            let dead = ports.iter().filter(|&&port| good[port] == 0 && bad[port] > 0).count();
            dead >= 2 && dead * 4 >= ports.len() * 3 && !ports.iter().any(is_sound)
        };
        let leaves = (0..self.tree.switches.len()).filter(|&it| self.tree.is_leaf(it));
        let fault = |leaf| (leaf, Fault { place: Place::Switch(leaf), bad: Vec::new(), tried: 0 });
        let mut faults: BTreeMap<_, _> = leaves.filter(is_dead).map(fault).collect();
        let is_elsewhere =
            |&port: &usize| self.homes[port].is_none_or(|it| !faults.contains_key(&it));
        let elsewhere = (0..size).filter(is_elsewhere).collect_vec();
        // If little works elsewhere either, the fault is the rail's.
        if elsewhere.iter().filter(|&&port| good[port] > 0).count() * 2 <= elsewhere.len() {
            return Vec::new();
        }
        for edge in self.graph.edges.iter().filter(|edge| edge.state != EdgeState::Unknown) {
            for home in edge.ends.iter().filter_map(|&port| self.homes[port]).dedup() {
                if let Some(fault) = faults.get_mut(&home) {
                    fault.tried += 1;
                    fault.bad.extend(edge.state.is_bad().then_some(*edge));
                }
            }
        }
        faults.into_values().collect()
    }

    /// The links that can show a switch's fault. A port that is dead, or cut off from the rest of
    /// its leaf, has a fault of its own, so its links are left out.
    fn evidence(&self) -> Vec<Edge> {
        let mut main = vec![usize::MAX; self.tree.switches.len()];
        for (home, &component) in self.homes.iter().zip(&self.graph.component_of) {
            home.iter().for_each(|&home| main[home] = main[home].min(component));
        }
        let dead: HashSet<_> = self.faults.iter().map(|it| it.place.switch()).collect();
        let counts = |port: usize| {
            self.homes[port].is_some_and(|home| {
                let is_astray =
                    self.tree.is_leaf(home) && self.graph.component_of[port] != main[home];
                self.is_alive(port) && !is_astray && !dead.contains(&home)
            })
        };
        let counts = (0..self.homes.len()).map(counts).collect_vec();
        let is_evidence = |edge: &&Edge| {
            edge.state != EdgeState::Unknown && edge.ends.iter().all(|&it| counts[it])
        };
        self.graph.edges.iter().filter(is_evidence).copied().collect()
    }

    /// Finds the switches and uplinks whose links are bad, although their ports are alive.
    fn bad_ways(&self) -> Vec<Fault> {
        let edges = self.evidence();
        if edges.iter().filter(|edge| edge.state.is_bad()).count() < 2 {
            return Vec::new();
        }
        // The parts are numbered: first the ports, and then each switch followed by its uplinks.
        let ports = self.graph.ports.len();
        let parts = ports + 2 * self.tree.switches.len();
        let sample = |edge: &Edge| {
            let (turn, left) = self.tree.route(edge.ends.map(|it| self.homes[it].unwrap_or(TOP)));
            let mut parts = vec![edge.ends[0], edge.ends[1], ports + 2 * turn];
            left.iter()
                .for_each(|switch| parts.extend([ports + 2 * switch, ports + 2 * switch + 1]));
            Sample { parts, is_bad: edge.state.is_bad() }
        };
        let samples = edges.iter().map(sample).collect_vec();
        let mut found = fit::likeliest(&samples, ports, parts);
        let mut pool = Pool::new(&samples, &Vec::from_iter(0..samples.len()), parts);
        let mut faults = Vec::<Fault>::new();
        // A link through two bad parts counts for the one whose links are bad more often.
        let worst = |pool: &Pool, found: &[usize]| {
            let key = |&part: &usize| (pool.tally(part).share(), pool.tally(part).bad);
            let keys = found.iter().map(key);
            keys.position_max_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)))
        };
        while let Some(at) = worst(&pool, &found) {
            let part = found.swap_remove(at);
            let bad = pool.through(part).into_iter().map(|index| edges[index]);
            let bad = bad.filter(|edge| edge.state.is_bad()).collect_vec();
            if part < ports {
                pool.take(part);
            } else if is_credible(pool.tally(part), &bad) {
                let place = self.place(&bad, (part - ports) / 2);
                let tried = pool.take(part).len();
                faults.push(Fault { place, bad, tried });
            }
        }
        faults
    }

    /// The narrowest place that all of the bad links through `switch` pass.
    fn place(&self, bad: &[Edge], switch: usize) -> Place {
        let common = bad.iter().map(|edge| self.left_by(edge)).reduce(|mut common, left| {
            common.retain(|it| left.contains(it));
            common
        });
        let common = common.unwrap_or_default();
        let Some(&one) = common.first() else { return Place::Switch(switch) };
        let Some(&other) = common.iter().find(|&&it| !self.tree.is_within(one, it)) else {
            return Place::Uplinks(one);
        };
        // Of two sides of one size the later is taken, as it is for a partition.
        let key = |it: usize| (self.tree.behind(it).len(), std::cmp::Reverse(it));
        if key(one) < key(other) { Place::Between(one, other) } else { Place::Between(other, one) }
    }

    /// Splits the rail at its faults. Each region comes with the switch that it lies behind, which is
    /// [`TOP`] for the region that no fault cuts off. The ports on a bad switch are in no region.
    pub fn regions(&self) -> Vec<(usize, Graph)> {
        let (mut is_cut, mut is_bad) = (HashSet::from([TOP]), HashSet::new());
        for fault in &self.faults {
            if let Place::Switch(switch) = fault.place {
                is_bad.insert(switch);
                is_cut.extend(&self.tree.switches[switch].children);
            }
            is_cut.insert(fault.place.switch());
        }
        let region = |switch| self.tree.upward(switch).find(|it| is_cut.contains(it));
        let region = |switch| region(switch).filter(|it| !is_bad.contains(it));
        let of_switch = (0..self.tree.switches.len()).map(region).collect_vec();
        let mut regions = BTreeMap::<usize, (Vec<u32>, Vec<Edge>)>::new();
        let mut place = |(home, &end): (&Option<usize>, &u32)| {
            let region = of_switch[home.unwrap_or(TOP)]?;
            let ports = &mut regions.entry(region).or_default().0;
            ports.push(end);
            Some((region, ports.len() - 1))
        };
        let places = self.homes.iter().zip(&self.graph.ports).map(&mut place).collect_vec();
        for edge in &self.graph.edges {
            if let [Some((region, a)), Some((other, b))] = edge.ends.map(|port| places[port])
                && region == other
            {
                regions.entry(region).or_default().1.push(Edge { ends: [a, b], ..*edge });
            }
        }
        regions.into_iter().map(|(top, (ports, edges))| (top, Graph::new(ports, edges))).collect()
    }
}

fn is_credible(tally: Tally, bad: &[Edge]) -> bool {
    let is_often = tally.bad >= MIN_BAD_LINKS && tally.share() >= MIN_BAD_SHARE;
    (is_often || tally.share() >= 0.5) && !share_a_port(&bad.iter().map(|it| it.ends).collect_vec())
}
