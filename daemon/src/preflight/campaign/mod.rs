//! Decides which links a run tests, and whom it blames. This module is pure: it sends nothing.
//!
//! A [`Campaign`] hands out waves of links, and is told how each link went. The planned rounds come
//! first, then retests around the links that failed, around those that lose packets, and around the
//! slow ones.

pub mod addressing;
mod blame;
mod chance;
mod class_wording;
mod conclude;
mod crossing;
mod efa;
mod flow_wording;
mod flows;
mod gaps;
pub mod gpu;
mod graph;
mod loss;
mod measurements;
mod rails;
mod retest;
mod schedule;
mod speed;
mod subnets;
mod switches;
#[cfg(test)]
pub mod tests;
mod unaddressed;
mod versions;
mod wording;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use rdma_health_probes::verbs::traffic::{Address, MAX_LINKS, Stage, StageError};

pub use self::conclude::{Interruption, RendezvousError};
pub use self::flows::{FlowResults, LinkPlan, Purpose};
use self::graph::{Edge, EdgeState, Graph};
use self::loss::Losses;
use self::measurements::Measurements;
pub use self::schedule::into_rounds;
pub use self::versions::{OtherVersion, version_differs};
use super::results::{
    CrossRail, Endpoint, Examination, Link, LinkError, LinkResult, Pairs, Run, Step,
};

/// With more hosts than this, testing all pairs would take hours and gigabytes.
const MAX_HOSTS_FOR_ALL_PAIRS: usize = 2500;
const MAX_RETESTS: u8 = 5;
/// A port that has failed with this many partners, and passed with none, sits out further rounds.
const MAX_FAILURES: u32 = 8;

/// What a run has been asked to test.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scope {
    pub pairs: Pairs,
    pub cross_rail: CrossRail,
    pub with_bandwidth: bool,
    /// The speed in Gb/s below which a link fails. It implies `with_bandwidth`.
    pub min_gbps: Option<f32>,
}

/// Links that are tested at the same time. No endpoint is in more than [`MAX_LINKS`] of them.
pub struct Wave {
    pub links: Vec<u32>,
    pub is_retest: bool,
}

/// How one test of a link went. In each array, the link's `from` comes before its `to`.
#[derive(Clone, Debug, Default)]
pub struct Attempt {
    /// The error that each end met while it connected or sent, on the flow that got furthest.
    pub sending: [Option<StageError>; 2],
    /// What each end found missing or wrong in the data that it should have received.
    pub receiving: [Option<StageError>; 2],
    pub mtu: u16,
    pub flows: FlowResults,
}

impl Attempt {
    fn first_error(&self) -> Option<&StageError> {
        self.sending.iter().chain(&self.receiving).flatten().min()
    }
}

/// Why a rank takes no part. A duration says how long rank 0 waited for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RankMissing {
    NeverJoined(Duration),
    /// ssh did not start the rank. It has ssh's exit status, unless ssh hung or was killed.
    NotStarted(Option<u8>),
    Silent(Duration),
    Ended,
}

/// Why a port takes no part.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum PortError {
    Refused(String),
    Stuck(Duration),
    Crashed(String),
    /// No worker ran the port's task, through no fault of the device.
    #[serde(rename = "NotDriven")]
    NoWorker(String),
}

/// What a link is judged on: whether traffic arrives, how fast, or whether packets are lost.
#[derive(Clone, Copy, PartialEq)]
enum Aspect {
    Reach,
    Speed,
    Loss,
}

#[derive(Default)]
struct RailPlan {
    /// The endpoints that could send when the rounds began.
    ends: Vec<u32>,
    links: Vec<u32>,
    /// How many retests the rail has had for each [`Aspect`].
    retests: [u8; 3],
    switches: Option<switches::Switches>,
}

impl RailPlan {
    fn rounds_by_switch(&self) -> Option<&Vec<Vec<(u32, u32)>>> {
        self.switches.as_ref()?.rounds.as_ref()
    }

    fn rounds(&self, pairs: Pairs) -> usize {
        self.rounds_by_switch().map_or(schedule::rounds(pairs, self.ends.len()), Vec::len)
    }

    fn round(&self, pairs: Pairs, round: usize) -> Vec<(u32, u32)> {
        if let Some(rounds) = self.rounds_by_switch() {
            return rounds.get(round).cloned().unwrap_or_default();
        }
        let all = schedule::round(pairs, self.ends.len(), round);
        all.into_iter().map(|(a, b)| (self.ends[a], self.ends[b])).collect()
    }
}

/// How many of an endpoint's attempts passed and failed.
#[derive(Clone, Copy, Default)]
struct Score {
    passed: u32,
    failed: u32,
}

#[derive(Default)]
pub struct Campaign {
    run: Run,
    examinations: Vec<Option<Examination>>,
    rails: Vec<RailPlan>,
    crossing: crossing::Crossing,
    /// All pairs were asked for, but there are so many hosts that a ring is tested instead.
    is_reduced: bool,
    next_round: usize,
    scores: Vec<Score>,
    /// `None` unless the GPUs have been listed.
    gpus: Option<gpu::GpuPlan>,
    missing_ranks: BTreeMap<u32, RankMissing>,
    other_versions: BTreeMap<u32, OtherVersion>,
    port_errors: BTreeMap<u32, PortError>,
    /// For each link that is failing: its last attempt, and whether the attempt before failed too.
    failures: HashMap<u32, (Attempt, bool)>,
    losses: Losses,
    measurements: Measurements,
    addressing: addressing::Evidence,
}

impl Campaign {
    /// `examinations` has an entry for each rank, which is `None` if the rank sent none.
    pub fn new(mut examinations: Vec<Option<Examination>>, scope: Scope) -> Self {
        let Scope { pairs, cross_rail, with_bandwidth, min_gbps } = scope;
        unaddressed::settle(&mut examinations);
        let (names, ends) = rails::arrange(&examinations);
        let hosts: HashSet<_> = examinations.iter().flatten().map(|it| &it.host).collect();
        let is_reduced = pairs == Pairs::All && hosts.len() > MAX_HOSTS_FOR_ALL_PAIRS;
        let pairs = if is_reduced { Pairs::Ring } else { pairs };
        let rails = names.iter().map(|_| RailPlan::default()).collect();
        let scores = vec![Score::default(); ends.len()];
        let with_bandwidth = with_bandwidth || min_gbps.is_some();
        let run = Run { pairs, with_bandwidth, min_gbps, rails: names, ends, ..Run::default() };
        let crossing = crossing::Crossing::new(cross_rail);
        Self { run, examinations, rails, crossing, is_reduced, scores, ..Self::default() }
    }

    pub const fn run(&self) -> &Run {
        &self.run
    }

    /// How many of the planned rounds have been handed out.
    pub fn rounds_begun(&self) -> usize {
        self.next_round.min(self.run.rounds as usize)
    }

    pub fn end(&self, end: u32) -> &Endpoint {
        &self.run.ends[end as usize]
    }

    pub fn link(&self, link: u32) -> &Link {
        &self.run.links[link as usize]
    }

    /// Whether an endpoint can still pass traffic.
    pub fn is_live(&self, end: u32) -> bool {
        self.end(end).port.route.is_some()
            && !self.missing_ranks.contains_key(&self.end(end).rank)
            && !self.port_errors.contains_key(&end)
    }

    pub fn live_ends(&self) -> impl Iterator<Item = u32> {
        (0..self.run.ends.len() as u32).filter(|&end| self.is_live(end))
    }

    fn host(&self, end: u32) -> &str {
        self.examinations[self.end(end).rank as usize].as_ref().map_or("", |it| &it.host)
    }

    pub fn record_address(&mut self, end: u32, address: &Address) {
        let end = &mut self.run.ends[end as usize];
        (end.sends_datagrams, end.mtu) = (!address.is_reliable, Some(address.mtu));
        end.srd = address.srd;
        end.follows_labels = address.follows_labels;
    }

    pub fn record_missing_rank(&mut self, rank: u32, how: RankMissing) {
        self.missing_ranks.entry(rank).or_insert(how);
    }

    pub fn record_port_error(&mut self, end: u32, error: PortError) {
        self.port_errors.entry(end).or_insert(error);
    }

    /// Returns whether the link passed.
    pub fn record_attempt(&mut self, number: u32, attempt: Attempt) -> bool {
        let before = self.failures.remove(&number);
        let failed_before = self.record_flows(number, &attempt, before.as_ref().map(|it| &it.0));
        let (link, error) = (&mut self.run.links[number as usize], attempt.failure());
        let has_passed = error.is_none();
        link.tries += 1;
        link.result = if has_passed { LinkResult::Ok } else { LinkResult::Fail };
        link.step = error.map(|(stage, _)| match stage {
            Stage::Connect => Step::Connect,
            Stage::Small => Step::Small,
            Stage::Full => Step::FullMtu,
            Stage::Write => Step::Write,
            Stage::Read => Step::Read,
        });
        link.error = error.map(|(_, error)| error);
        for end in [link.from, link.to] {
            let score = &mut self.scores[end as usize];
            *(if has_passed { &mut score.passed } else { &mut score.failed }) += 1;
        }
        self.failures.extend((!has_passed).then_some((number, (attempt, failed_before))));
        has_passed
    }

    pub fn next_wave(&mut self) -> Option<Wave> {
        if self.next_round == 0 {
            for end in Vec::from_iter(self.live_ends()) {
                self.rails[self.run.ends[end as usize].rail as usize].ends.push(end);
            }
            self.arrange_switches();
            let rounds = self.rails.iter().map(|it| it.rounds(self.run.pairs));
            self.run.rounds = rounds.max().unwrap_or(0) as u32;
        }
        while self.next_round < self.run.rounds as usize {
            let links = self.planned_links();
            if !links.is_empty() {
                return Some(Wave { links, is_retest: false });
            }
        }
        let links = self.retest_links(Aspect::Reach);
        let mut links = self.or_recounts(links);
        if links.is_empty() && self.run.with_bandwidth {
            self.fix_baselines();
            links = self.retest_links(Aspect::Speed);
        }
        (!links.is_empty()).then_some(Wave { links, is_retest: true })
    }

    fn add_link(&mut self, (from, to): (u32, u32)) -> u32 {
        let (number, rail) = (self.run.links.len() as u32, self.end(from).rail as usize);
        let error = Some(LinkError::NotTested);
        self.run.links.push(Link { from, to, error, ..Link::default() });
        self.rails[rail].links.push(number);
        number
    }

    /// Adds the links of [`MAX_LINKS`] rounds at once, so that dead paths time out in parallel.
    fn planned_links(&mut self) -> Vec<u32> {
        let takes_part = |end: u32| {
            let score = self.scores[end as usize];
            self.is_live(end) && (score.passed > 0 || score.failed < MAX_FAILURES)
        };
        let mut pairs = Vec::new();
        for rail in &self.rails {
            let rounds = self.next_round..self.next_round + MAX_LINKS;
            let all = rounds.flat_map(|round| rail.round(self.run.pairs, round));
            pairs.extend(all.filter(|&(a, b)| takes_part(a) && takes_part(b)));
        }
        self.next_round += MAX_LINKS;
        pairs.into_iter().map(|pair| self.add_link(pair)).collect()
    }

    fn retest_links(&mut self, aspect: Aspect) -> Vec<u32> {
        let mut links = Vec::new();
        for rail in 0..self.rails.len() {
            let earlier = self.rails[rail].retests[aspect as usize];
            if earlier < MAX_RETESTS {
                let retest = self.plan_retest(rail, aspect, earlier);
                self.rails[rail].retests[aspect as usize] += u8::from(!retest.is_empty());
                links.extend(retest.again);
                links.extend(retest.new.into_iter().map(|pair| self.add_link(pair)));
            }
        }
        links
    }

    fn graph(&self, rail: usize, aspect: Aspect) -> Graph {
        let RailPlan { ends, links, .. } = &self.rails[rail];
        let ports: Vec<u32> = match aspect {
            Aspect::Reach => ends.iter().copied().filter(|&end| self.is_live(end)).collect(),
            // Speed is compared only among ports that reach each other and are not hindered.
            Aspect::Speed if links.iter().any(|&link| self.link(link).gbps.is_some()) => {
                let Graph { ports, components, .. } = self.graph(rail, Aspect::Reach);
                let sound = components.first().into_iter().flatten().map(|&port| ports[port]);
                let hindered = self.hindered_ends(links.iter().copied());
                let below_floor = self.ends_below_floor(links);
                let is_excused = |end| self.is_loss_suspect(end) && !below_floor.contains(&end);
                sound.filter(|&end| !hindered.contains_key(&end) && !is_excused(end)).collect()
            }
            Aspect::Speed => Vec::new(),
            Aspect::Loss => self.counted_ports(rail),
        };
        let edge = |&number: &u32| {
            let link = self.link(number);
            let ends = [ports.binary_search(&link.from).ok()?, ports.binary_search(&link.to).ok()?];
            Some(Edge { ends, state: self.edge_state(number, aspect), link: number })
        };
        let mut edges = Vec::from_iter(links.iter().filter_map(edge));
        if aspect == Aspect::Speed && self.rails[rail].switches.is_some() {
            self.discount_shared(ports.len(), &mut edges);
        }
        Graph::new(ports, edges)
    }

    fn edge_state(&self, number: u32, aspect: Aspect) -> EdgeState {
        let link = self.link(number);
        let bad = |is_repeated| if is_repeated { EdgeState::BadTwice } else { EdgeState::BadOnce };
        match (aspect, link.result) {
            (Aspect::Reach, LinkResult::Ok) => EdgeState::Good,
            (Aspect::Reach, LinkResult::Fail) => bad(self.failures[&number].1),
            (Aspect::Loss, LinkResult::Ok) => self.loss_state(link),
            (Aspect::Speed, _) => self.speed_state(number),
            _ => EdgeState::Unknown,
        }
    }
}
