//! The traffic of a `preflight` run: which links to try, and whom to blame. Nothing here sends.
//!
//! A [`Campaign`] hands out waves of links and is told how each went. First come the planned
//! rounds, then second looks at what failed, then at what was slow.

mod blame;
mod codes;
mod conclude;
mod gaps;
mod graph;
mod rails;
mod schedule;
mod second_look;
mod speed;
mod wording;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use rdma_health_probes::verbs::traffic::{Address, MAX_LINKS, Stage, StageError, TransferError};

use crate::preflight::results::{End, Examination, Link, LinkResult, Pairs, Run, Step, Trouble};
use graph::{Edge, Graph, State};
pub use schedule::into_rounds;
use speed::Likes;

/// Beyond this, all pairs would take hours and gigabytes.
const MAX_HOSTS_FOR_ALL_PAIRS: usize = 2500;
const MAX_LOOKS: u8 = 5;
/// A port that has failed with this many partners, and passed with none, sits out further rounds.
const HOPELESS: u32 = 8;
/// A thread that gets less of a core than this shares it.
const SPARE_CORE: f32 = 0.7;

pub struct Wave {
    /// No end is in more than [`MAX_LINKS`] of them.
    pub links: Vec<u32>,
    pub is_second_look: bool,
}

/// How a link went. Each pair is `from`'s and then `to`'s.
#[derive(Clone, Debug, Default)]
pub struct Attempt {
    /// What each end met with, as it connected or sent.
    pub own: [Option<StageError>; 2],
    /// What each found lacking in what it was sent.
    pub received: [Option<StageError>; 2],
    pub mtu: u16,
}

/// Why a rank takes no part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Absence {
    NeverCame(Duration),
    Silent(Duration),
    Ended,
}

/// Which ranks could not connect to rank 0. That tells nothing about their hosts.
#[derive(Clone, Debug, PartialEq)]
pub enum Unreached {
    /// With why there is no place to connect to, or no way to be admitted there.
    NoRendezvous(String),
    ByAll {
        port: u16,
        wait: Duration,
    },
    /// They took part after rank 0 had connected to them: all on other hosts, or `only` these.
    CalledBack {
        port: u16,
        only: Option<Vec<u32>>,
    },
}

impl Unreached {
    pub const fn leaves_ranks_out(&self) -> bool {
        !matches!(self, Self::CalledBack { .. })
    }
}

/// Why a port takes no part.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Loss {
    Refused(String),
    Stuck(Duration),
    Crashed(String),
    /// Through no fault of the device.
    NotDriven(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Aspect {
    Reach,
    Speed,
}

#[derive(Default)]
struct Rail {
    /// The ends that could send when the rounds began.
    planned: Vec<u32>,
    links: Vec<u32>,
    /// By [`Aspect`].
    looks: [u8; 2],
}

#[derive(Clone, Copy, Default)]
struct Tally {
    passed: u32,
    failed: u32,
}

pub struct Campaign {
    run: Run,
    examinations: Vec<Option<Examination>>,
    places: Vec<u8>,
    rails: Vec<Rail>,
    /// Whether it was asked for all pairs, and has too many hosts.
    is_reduced: bool,
    next_round: usize,
    tallies: Vec<Tally>,
    absent: BTreeMap<u32, Absence>,
    are_absent_excused: bool,
    unreached: Option<Unreached>,
    lost: BTreeMap<u32, Loss>,
    /// Of each link that fails now: its last attempt, and whether the one before failed too.
    failures: HashMap<u32, (Attempt, bool)>,
    measured_twice: HashSet<u32>,
    busy_hosts: HashSet<String>,
    likes: Option<Likes>,
}

impl Campaign {
    /// `examinations` are by rank.
    pub fn new(examinations: Vec<Option<Examination>>, pairs: Pairs, with_bandwidth: bool) -> Self {
        let rails::Arrangement { rails, ends, places } = rails::arrange(&examinations);
        let hosts: HashSet<_> = examinations.iter().flatten().map(|it| &it.host).collect();
        let is_reduced = pairs == Pairs::All && hosts.len() > MAX_HOSTS_FOR_ALL_PAIRS;
        let pairs = if is_reduced { Pairs::Ring } else { pairs };
        Self {
            rails: rails.iter().map(|_| Rail::default()).collect(),
            tallies: vec![Tally::default(); ends.len()],
            run: Run { pairs, with_bandwidth, rails, ends, ..Run::default() },
            examinations,
            places,
            is_reduced,
            next_round: 0,
            absent: BTreeMap::new(),
            are_absent_excused: false,
            unreached: None,
            lost: BTreeMap::new(),
            failures: HashMap::new(),
            measured_twice: HashSet::new(),
            busy_hosts: HashSet::new(),
            likes: None,
        }
    }

    pub const fn run(&self) -> &Run {
        &self.run
    }

    /// How many of the planned rounds have been handed out.
    pub fn rounds_begun(&self) -> usize {
        self.next_round.min(self.run.rounds as usize)
    }

    pub fn end(&self, end: u32) -> &End {
        &self.run.ends[end as usize]
    }

    pub fn link(&self, link: u32) -> &Link {
        &self.run.links[link as usize]
    }

    /// An end's place among the ports of its rank.
    pub fn place(&self, end: u32) -> u8 {
        self.places[end as usize]
    }

    pub fn is_live(&self, number: u32) -> bool {
        let end = self.end(number);
        end.port.route.is_some()
            && !self.absent.contains_key(&end.rank)
            && !self.lost.contains_key(&number)
    }

    fn examination(&self, end: u32) -> Option<&Examination> {
        self.examinations[self.end(end).rank as usize].as_ref()
    }

    fn host(&self, end: u32) -> &str {
        self.examination(end).map_or("", |it| &it.host)
    }

    pub fn describe(&mut self, end: u32, address: &Address) {
        let end = &mut self.run.ends[end as usize];
        (end.sends_datagrams, end.mtu) = (!address.is_reliable, Some(address.mtu));
    }

    pub fn lose_rank(&mut self, rank: u32, absence: Absence) {
        self.absent.entry(rank).or_insert(absence);
    }

    /// For when rank 0 is itself the reason why ranks have left.
    pub const fn excuse_the_absent(&mut self) {
        self.are_absent_excused = true;
    }

    pub fn record_unreached(&mut self, unreached: Unreached) {
        self.unreached = Some(unreached);
    }

    pub fn lose_port(&mut self, end: u32, loss: Loss) {
        self.lost.entry(end).or_insert(loss);
    }

    pub fn next_wave(&mut self) -> Option<Wave> {
        if self.next_round == 0 {
            for end in 0..self.run.ends.len() as u32 {
                if self.is_live(end) {
                    let rail = self.end(end).rail as usize;
                    self.rails[rail].planned.push(end);
                }
            }
            let rounds =
                self.rails.iter().map(|it| schedule::rounds(self.run.pairs, it.planned.len()));
            self.run.rounds = rounds.max().unwrap_or(0) as u32;
        }
        while self.next_round < self.run.rounds as usize {
            let links = self.planned_links();
            if !links.is_empty() {
                return Some(Wave { links, is_second_look: false });
            }
        }
        let mut links = self.look_at(Aspect::Reach);
        if links.is_empty() && self.run.with_bandwidth {
            self.likes.get_or_insert_with(|| Likes::of(&self.run.links, &self.run.ends));
            links = self.look_at(Aspect::Speed);
        }
        (!links.is_empty()).then_some(Wave { links, is_second_look: true })
    }

    fn add_link(&mut self, (from, to): (u32, u32)) -> u32 {
        let (number, rail) = (self.run.links.len() as u32, self.end(from).rail as usize);
        self.run.links.push(Link {
            from,
            to,
            trouble: Some(Trouble::NotTested),
            ..Link::default()
        });
        self.rails[rail].links.push(number);
        number
    }

    /// The next rounds, as many as a port can have open at once: a dead path then costs one wait.
    fn planned_links(&mut self) -> Vec<u32> {
        let takes_part = |end: u32| {
            let tally = self.tallies[end as usize];
            self.is_live(end) && (tally.passed > 0 || tally.failed < HOPELESS)
        };
        let mut pairs = Vec::new();
        for Rail { planned, .. } in &self.rails {
            let rounds = self.next_round..self.next_round + MAX_LINKS;
            let all =
                rounds.flat_map(|round| schedule::round(self.run.pairs, planned.len(), round));
            let all = all.map(|(a, b)| (planned[a], planned[b]));
            pairs.extend(all.filter(|&(a, b)| takes_part(a) && takes_part(b)));
        }
        self.next_round += MAX_LINKS;
        pairs.into_iter().map(|pair| self.add_link(pair)).collect()
    }

    fn look_at(&mut self, aspect: Aspect) -> Vec<u32> {
        let mut links = Vec::new();
        for rail in 0..self.rails.len() {
            let earlier = self.rails[rail].looks[aspect as usize];
            if earlier < MAX_LOOKS {
                let look = second_look::plan(&self.graph(rail, aspect), earlier);
                let is_taken = !look.again.is_empty() || !look.new.is_empty();
                self.rails[rail].looks[aspect as usize] += u8::from(is_taken);
                links.extend(look.again);
                links.extend(look.new.into_iter().map(|pair| self.add_link(pair)));
            }
        }
        links
    }

    fn graph(&self, rail: usize, aspect: Aspect) -> Graph {
        let Rail { planned, links, .. } = &self.rails[rail];
        let ports: Vec<u32> = match aspect {
            Aspect::Reach => planned.iter().copied().filter(|&end| self.is_live(end)).collect(),
            // Speed is compared among the ports that reach each other, and have CPU to spare.
            Aspect::Speed if links.iter().any(|&link| self.link(link).gbps.is_some()) => {
                let Graph { ports, islands, .. } = self.graph(rail, Aspect::Reach);
                let sound = islands.first().into_iter().flatten().map(|&port| ports[port]);
                sound.filter(|&end| !self.busy_hosts.contains(self.host(end))).collect()
            }
            Aspect::Speed => Vec::new(),
        };
        let edge = |&number: &u32| {
            let link = self.link(number);
            let ends = [ports.binary_search(&link.from).ok()?, ports.binary_search(&link.to).ok()?];
            Some(Edge { ends, state: self.state(number, aspect), link: number })
        };
        let edges = links.iter().filter_map(edge).collect();
        Graph::new(ports, edges)
    }

    fn shortfall(&self, link: u32) -> Option<speed::Shortfall> {
        self.likes.as_ref()?.shortfall(self.link(link), &self.run.ends)
    }

    fn state(&self, number: u32, aspect: Aspect) -> State {
        let link = self.link(number);
        let bad = |is_repeated| if is_repeated { State::Confirmed } else { State::Bad };
        match (aspect, link.result) {
            (Aspect::Reach, LinkResult::Ok) => State::Good,
            (Aspect::Reach, LinkResult::Fail) => bad(self.failures[&number].1),
            (Aspect::Speed, LinkResult::Ok) if self.shortfall(number).is_some() => {
                bad(self.measured_twice.contains(&number))
            }
            (Aspect::Speed, LinkResult::Ok) if link.gbps.is_some() => State::Good,
            _ => State::Void,
        }
    }

    /// Returns whether the link passed.
    pub fn record(&mut self, number: u32, attempt: Attempt) -> bool {
        let setback = attempt.first_setback().cloned();
        let link = &mut self.run.links[number as usize];
        link.tries += 1;
        link.result = if setback.is_some() { LinkResult::Fail } else { LinkResult::Ok };
        link.step = setback.as_ref().map(|(stage, _)| match stage {
            Stage::Connect => Step::Connect,
            Stage::Small => Step::Small,
            Stage::Full => Step::FullMtu,
            Stage::Write => Step::Write,
            Stage::Read => Step::Read,
        });
        link.trouble = setback.as_ref().map(|(_, mishap)| match mishap {
            TransferError::Silence => Trouble::NoAnswer,
            TransferError::WrongBytes => Trouble::WrongBytes,
            TransferError::Refused(_) => Trouble::Refused,
        });
        for end in [link.from, link.to] {
            let tally = &mut self.tallies[end as usize];
            *(if setback.is_some() { &mut tally.failed } else { &mut tally.passed }) += 1;
        }
        let failed_before = self.failures.remove(&number).is_some();
        if setback.is_some() {
            self.failures.insert(number, (attempt, failed_before));
        }
        setback.is_none()
    }

    /// A link is as fast as its best measurement: noise only ever slows one.
    pub fn record_speed(&mut self, number: u32, latency_seconds: Option<f32>, gbps: [f32; 2]) {
        let link = &mut self.run.links[number as usize];
        if link.gbps.is_some() {
            self.measured_twice.insert(number);
        }
        for (best, now) in [&mut link.gbps, &mut link.gbps_back].into_iter().zip(gbps) {
            *best = Some(best.unwrap_or(0.0).max(now));
        }
        link.latency_seconds =
            latency_seconds.into_iter().chain(link.latency_seconds).reduce(f32::min);
    }

    pub fn record_cpu_share(&mut self, end: u32, share: f32) {
        if share < SPARE_CORE {
            self.busy_hosts.insert(self.host(end).into());
        }
    }
}

impl Attempt {
    fn first_setback(&self) -> Option<&StageError> {
        self.own.iter().chain(&self.received).flatten().min()
    }
}

#[cfg(test)]
mod tests;
