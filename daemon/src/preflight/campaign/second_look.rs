//! Which links to try next, so that a rail's bad ones can be blamed.

use std::collections::{HashMap, HashSet};

use rdma_health_probes::verbs::traffic::MAX_LINKS;

use super::graph::{Graph, State};

/// With how many partners an island must fail before it counts as cut off.
const WITNESSES: usize = 3;
/// How many partners each end of a bad path is tried with.
const PARTNERS_OF_A_SUSPECT: usize = 4;
/// How many pairs are looked at to find one that is free.
const SEARCH: usize = 64;

/// By the run's numbers.
#[derive(Debug, Default)]
pub struct Look {
    pub again: Vec<u32>,
    pub new: Vec<(u32, u32)>,
}

struct Planner<'a> {
    graph: &'a Graph,
    look: Look,
    load: Vec<usize>,
    paired: HashSet<[usize; 2]>,
    random: fastrand::Rng,
}

/// `earlier` counts the looks that this rail has had. The same graph always gives the same look.
pub fn plan(graph: &Graph, earlier: u8) -> Look {
    let has_good_link = graph.edges.iter().any(|edge| edge.state == State::Good);
    let is_sound = graph.islands.len() <= 1 && graph.bad_edges().next().is_none();
    if is_sound || (earlier > 0 && !has_good_link) {
        return Look::default();
    }
    let mut planner = Planner {
        graph,
        look: Look::default(),
        load: vec![0; graph.ports.len()],
        paired: graph.edges.iter().map(|edge| sorted(edge.ends)).collect(),
        random: fastrand::Rng::with_seed(earlier.into()),
    };
    planner.repeat_failures();
    if graph.is_small() && graph.is_shattered() {
        planner.pair_all_islands();
    } else if graph.big_islands().is_empty() {
        planner.pair_at_random();
    } else {
        planner.pair_with_big_islands();
    }
    if earlier < 2 {
        planner.vary_partners();
    }
    if !planner.look.again.is_empty() || !planner.look.new.is_empty() {
        planner.pair_lone_ports();
    }
    planner.look
}

fn sorted([a, b]: [usize; 2]) -> [usize; 2] {
    [a.min(b), a.max(b)]
}

impl Planner<'_> {
    fn reserve(&mut self, ends: [usize; 2]) -> bool {
        let has_room = ends.iter().all(|&end| self.load[end] < MAX_LINKS);
        ends.iter().for_each(|&end| self.load[end] += usize::from(has_room));
        has_room
    }

    fn add(&mut self, a: usize, b: usize) -> bool {
        let is_added = a != b && !self.paired.contains(&sorted([a, b])) && self.reserve([a, b]);
        if is_added {
            self.paired.insert(sorted([a, b]));
            self.look.new.push((self.graph.ports[a], self.graph.ports[b]));
        }
        is_added
    }

    /// Adds up to `wanted` pairs across two sets, with as many different ports as it can.
    fn add_across(&mut self, these: &[usize], those: &[usize], mut wanted: usize) {
        let start = self.random.usize(..those.len());
        for step in 0..(these.len() * those.len()).min(SEARCH) {
            let (lap, place) = (step / those.len(), step % those.len());
            if wanted > 0 {
                let pair =
                    (these[(lap + place) % these.len()], those[(start + place) % those.len()]);
                wanted -= usize::from(self.add(pair.0, pair.1));
            }
        }
    }

    /// Each bad link within an island, and two of those that leave one.
    fn repeat_failures(&mut self) {
        let graph = self.graph;
        let mut repeated = vec![0; graph.islands.len()];
        for state in [State::Confirmed, State::Bad] {
            for edge in graph.edges.iter().filter(|edge| edge.state == state) {
                let (larger, smaller) = graph.sides(edge);
                let is_wanted = larger == smaller
                    || repeated[smaller] < 2
                    || (larger > 0 && repeated[larger] < 2);
                let is_repeated = state == State::Bad && is_wanted && self.reserve(edge.ends);
                if is_repeated {
                    self.look.again.push(edge.link);
                }
                if larger != smaller && (is_repeated || state == State::Confirmed) {
                    repeated[larger] += 1;
                    repeated[smaller] += 1;
                }
            }
        }
    }

    fn pair_all_islands(&mut self) {
        let island_of = &self.graph.island_of;
        for a in 0..island_of.len() {
            for b in (a + 1..island_of.len()).filter(|&b| island_of[a] != island_of[b]) {
                self.add(a, b);
            }
        }
    }

    /// Many faults cut a ring into many arcs, which a few random links join again.
    fn pair_at_random(&mut self) {
        let islands = &self.graph.islands;
        let with_good_link = islands.iter().take_while(|island| island.len() > 1);
        let mut partners: Vec<usize> = with_good_link.flatten().copied().collect();
        if partners.len() * 4 < self.load.len() {
            partners = (0..self.load.len()).collect();
        }
        self.random.shuffle(&mut partners);
        for island in islands {
            self.add_across(island, &partners, WITNESSES);
        }
    }

    fn pair_with_big_islands(&mut self) {
        let graph = self.graph;
        let mut failed = HashMap::<_, usize>::new();
        graph.bad_edges().for_each(|edge| *failed.entry(graph.sides(edge)).or_default() += 1);
        for (smaller, island) in graph.islands.iter().enumerate() {
            for (larger, big) in graph.big_islands().iter().enumerate().take(smaller) {
                let needed = match (larger, island.len() * big.len()) {
                    (0, all @ ..=4) => all,
                    (0, _) => WITNESSES,
                    _ => 1,
                };
                let have = failed.get(&(larger, smaller)).copied().unwrap_or(0);
                self.add_across(island, big, needed.saturating_sub(have));
            }
        }
    }

    /// Ports that reach none of their neighbours may yet reach each other, behind one switch.
    fn pair_lone_ports(&mut self) {
        let is_alone = |island: &&Vec<usize>| island.len() == 1;
        let mut lone: Vec<usize> =
            self.graph.islands.iter().filter(is_alone).flatten().copied().collect();
        self.random.shuffle(&mut lone);
        for pair in lone.windows(2) {
            self.add(pair[0], pair[1]);
        }
    }

    /// Shows whether a bad link within an island is one of many that an end has.
    fn vary_partners(&mut self) {
        let graph = self.graph;
        let mut tried = graph.tried();
        for edge in graph.bad_edges() {
            let (island, other) = graph.sides(edge);
            for end in edge.ends.into_iter().filter(|_| island == other) {
                let wanted = PARTNERS_OF_A_SUSPECT.saturating_sub(tried[end]);
                self.add_across(&[end], &graph.islands[island], wanted);
                tried[end] += wanted;
            }
        }
    }
}
