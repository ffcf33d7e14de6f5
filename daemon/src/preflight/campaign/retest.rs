//! Chooses which links of a rail to test next, so that the fault behind its bad links is located.

use std::collections::HashSet;

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::MAX_LINKS;

use super::graph::{Edge, EdgeState, Graph};

/// With how many partners a component must fail before it counts as cut off.
const PARTNERS_TO_CONFIRM: usize = 3;
/// How many partners each end of a bad path is tried with.
const PARTNERS_PER_SUSPECT: usize = 4;
/// How many pairs are considered in the search for a pair that has not been tried.
const MAX_PAIRS_SEARCHED: usize = 64;

/// Links to repeat (indexes into `Run::links`) and new pairs to test (indexes into `Run::ends`).
#[derive(Debug, Default)]
pub struct Retest {
    pub again: Vec<u32>,
    pub new: Vec<(u32, u32)>,
}

impl Retest {
    pub const fn is_empty(&self) -> bool {
        self.again.is_empty() && self.new.is_empty()
    }
}

/// Collects a retest in which no pair is new twice, and no port has more than [`MAX_LINKS`] links.
pub struct Planner<'a> {
    graph: &'a Graph,
    retest: Retest,
    /// How many links each port has in this retest.
    load: Vec<usize>,
    paired: HashSet<[usize; 2]>,
    random: fastrand::Rng,
}

/// `earlier` counts the retests that the rail has had. The same input always gives the same plan.
pub fn plan(graph: &Graph, earlier: u8) -> Retest {
    let has_good_link = graph.edges.iter().any(|edge| edge.state == EdgeState::Good);
    let is_sound = graph.components.len() <= 1 && graph.bad_edges().next().is_none();
    if is_sound || (earlier > 0 && !has_good_link) {
        return Retest::default();
    }
    let mut planner = Planner::new(graph, earlier);
    planner.repeat_failures();
    if graph.is_small() && graph.is_fragmented() {
        planner.pair_all_components();
    } else if graph.big_components().is_empty() {
        planner.pair_at_random();
    } else {
        planner.pair_with_big_components();
    }
    if earlier < 2 {
        planner.vary_partners();
    }
    if !planner.retest.is_empty() {
        planner.pair_lone_ports();
    }
    planner.retest
}

fn sorted([a, b]: [usize; 2]) -> [usize; 2] {
    [a.min(b), a.max(b)]
}

impl<'a> Planner<'a> {
    pub fn new(graph: &'a Graph, earlier: u8) -> Self {
        Self {
            graph,
            retest: Retest::default(),
            load: vec![0; graph.ports.len()],
            paired: graph.edges.iter().map(|edge| sorted(edge.ends)).collect(),
            random: fastrand::Rng::with_seed(earlier.into()),
        }
    }

    /// Takes over the retest that was planned for a part of the graph.
    pub fn adopt(&mut self, Retest { again, new }: Retest) {
        let Graph { edges, ports, .. } = self.graph;
        for link in again {
            let at = edges.binary_search_by_key(&link, |edge| edge.link);
            at.into_iter().for_each(|at| self.repeat(&edges[at]));
        }
        for (from, to) in new {
            if let (Ok(from), Ok(to)) = (ports.binary_search(&from), ports.binary_search(&to)) {
                self.add(from, to);
            }
        }
    }

    pub fn repeat(&mut self, edge: &Edge) {
        if self.reserve(edge.ends) {
            self.retest.again.push(edge.link);
        }
    }

    pub fn finish(self) -> Retest {
        // A link between two dead leaves is repeated for each of them.
        Retest { again: self.retest.again.into_iter().unique().collect(), ..self.retest }
    }

    fn reserve(&mut self, ends: [usize; 2]) -> bool {
        let has_room = ends.iter().all(|&end| self.load[end] < MAX_LINKS);
        ends.iter().for_each(|&end| self.load[end] += usize::from(has_room));
        has_room
    }

    pub fn add(&mut self, a: usize, b: usize) -> bool {
        let is_added = a != b && !self.paired.contains(&sorted([a, b])) && self.reserve([a, b]);
        if is_added {
            self.paired.insert(sorted([a, b]));
            self.retest.new.push((self.graph.ports[a], self.graph.ports[b]));
        }
        is_added
    }

    /// Adds up to `wanted` pairs across two sets, with as many different ports as it can.
    fn add_across(&mut self, these: &[usize], those: &[usize], mut wanted: usize) {
        let start = self.random.usize(..those.len());
        for step in 0..(these.len() * those.len()).min(MAX_PAIRS_SEARCHED) {
            let (lap, at) = (step / those.len(), step % those.len());
            let (a, b) = (these[(lap + at) % these.len()], those[(start + at) % those.len()]);
            wanted -= usize::from(wanted > 0 && self.add(a, b));
        }
    }

    /// Retests each failed link within a component, and up to two that leave each component.
    fn repeat_failures(&mut self) {
        let graph = self.graph;
        let mut repeated = vec![0; graph.components.len()];
        for state in [EdgeState::BadTwice, EdgeState::BadOnce] {
            for edge in graph.edges.iter().filter(|edge| edge.state == state) {
                let (larger, smaller) = graph.sides(edge);
                let is_wanted = larger == smaller
                    || repeated[smaller] < 2
                    || (larger > 0 && repeated[larger] < 2);
                let is_repeated =
                    state == EdgeState::BadOnce && is_wanted && self.reserve(edge.ends);
                if is_repeated {
                    self.retest.again.push(edge.link);
                }
                if larger != smaller && (is_repeated || state == EdgeState::BadTwice) {
                    repeated[larger] += 1;
                    repeated[smaller] += 1;
                }
            }
        }
    }

    fn pair_all_components(&mut self) {
        let component_of = &self.graph.component_of;
        let pairs = (0..component_of.len()).array_combinations();
        for [a, b] in pairs.filter(|&[a, b]| component_of[a] != component_of[b]) {
            self.add(a, b);
        }
    }

    /// Many faults cut a ring into many small components. A few random links join those up again.
    fn pair_at_random(&mut self) {
        let components = &self.graph.components;
        let with_good_link = components.iter().take_while(|component| component.len() > 1);
        let mut partners: Vec<usize> = with_good_link.flatten().copied().collect();
        if partners.len() * 4 < self.load.len() {
            partners = (0..self.load.len()).collect();
        }
        self.random.shuffle(&mut partners);
        for component in components {
            self.add_across(component, &partners, PARTNERS_TO_CONFIRM);
        }
    }

    fn pair_with_big_components(&mut self) {
        let graph = self.graph;
        let failed = graph.bad_edges().counts_by(|edge| graph.sides(edge));
        for (smaller, component) in graph.components.iter().enumerate() {
            for (larger, big) in graph.big_components().iter().enumerate().take(smaller) {
                let needed = match (larger, component.len() * big.len()) {
                    (0, all @ ..=4) => all,
                    (0, _) => PARTNERS_TO_CONFIRM,
                    _ => 1,
                };
                let have = failed.get(&(larger, smaller)).copied().unwrap_or(0);
                self.add_across(component, big, needed.saturating_sub(have));
            }
        }
    }

    /// Pairs ports that reach no neighbour with each other, as they may share a cut-off switch.
    fn pair_lone_ports(&mut self) {
        let components = self.graph.components.iter();
        let mut lone = components.filter(|it| it.len() == 1).flatten().copied().collect_vec();
        self.random.shuffle(&mut lone);
        for pair in lone.windows(2) {
            self.add(pair[0], pair[1]);
        }
    }

    /// Tries both ends of a bad link with more partners, to tell a bad port from a bad path.
    fn vary_partners(&mut self) {
        let graph = self.graph;
        let mut tried = graph.tried();
        for edge in graph.bad_edges() {
            let (component, other) = graph.sides(edge);
            for end in edge.ends.into_iter().filter(|_| component == other) {
                let wanted = PARTNERS_PER_SUSPECT.saturating_sub(tried[end]);
                self.add_across(&[end], &graph.components[component], wanted);
                tried[end] += wanted;
            }
        }
    }
}
