//! Decides which links between different rails are tested, once the rails themselves have been.
//!
//! Many healthy sites isolate their rails, and a dead link takes a timeout to find. So unless the
//! job is sure to cross rails, nothing is sent where the hosts' routes show no way across.

mod findings;
mod hosts;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::{MAX_LINKS, Stage};

use self::hosts::Layout;
pub(super) use self::hosts::has_route;
use super::{Attempt, Campaign};
use crate::preflight::results::{CrossRail, Library, Pairing};
use crate::report::Severity;

/// A rail pair that fails in this many places and passes in none is not tried again, if all that
/// can come of it is a note.
const ENOUGH_FAILURES: usize = 4;

/// Two endpoints, or two rails. The one of the lower rail comes first.
type Pair = [u32; 2];

/// Whether the job needs its rails to reach each other.
#[derive(Clone, Copy, Default, PartialEq)]
enum Need {
    #[default]
    Never,
    Perhaps,
    Always,
}

#[derive(Default)]
struct Probe {
    has_passed: bool,
    failures: u8,
    /// The stage at which the last failure came.
    stage: Option<Stage>,
    /// Set if the library joins the two ports because one of their hosts lacks a rail.
    detour: Option<Detour>,
}

#[derive(Clone, Copy)]
struct Detour {
    /// The endpoint that stands in for the port that its host lacks.
    end: u32,
    missing_rail: u32,
    severity: Severity,
}

#[derive(Default)]
pub(super) struct Crossing {
    asked: CrossRail,
    need: Need,
    waves: u8,
    layouts: Vec<Layout>,
    probes: BTreeMap<Pair, Probe>,
    /// The pairs of rails between which nothing was sent, since most hosts have no route.
    unrouted: BTreeSet<Pair>,
}

/// Pairs of endpoints to test at the same time.
pub struct CrossingWave {
    pub pairs: Vec<(u32, u32)>,
    pub is_retest: bool,
}

impl Crossing {
    pub(super) fn new(asked: CrossRail) -> Self {
        Self { asked, ..Self::default() }
    }
}

impl Campaign {
    /// Hands out a sample, and then retests around the links of it that failed.
    pub fn next_crossing_wave(&mut self) -> Option<CrossingWave> {
        self.crossing.waves += 1;
        let wanted = match self.crossing.waves {
            _ if self.crossing.asked == CrossRail::No => return None,
            1 => self.plan_crossings(),
            2 => self.crossings_to_retest(),
            _ => return None,
        };
        let mut load = HashMap::<u32, usize>::new();
        let has_room = |pair: &Pair| {
            let fits = pair.iter().all(|end| load.get(end).is_none_or(|&it| it < MAX_LINKS));
            pair.iter().for_each(|&end| *load.entry(end).or_default() += usize::from(fits));
            fits
        };
        let live = wanted.into_iter().unique().filter(|it| it.iter().all(|&end| self.is_live(end)));
        let pairs = live.filter(has_room).map(|[from, to]| (from, to)).collect_vec();
        (!pairs.is_empty()).then_some(CrossingWave { pairs, is_retest: self.crossing.waves == 2 })
    }

    pub fn record_crossing(&mut self, (from, to): (u32, u32), attempt: &Attempt) {
        let probe = self.crossing.probes.entry([from, to]).or_default();
        probe.stage = attempt.first_error().map(|(stage, _)| *stage);
        probe.has_passed = probe.stage.is_none();
        probe.failures += u8::from(!probe.has_passed);
    }

    fn rails_of(&self, pair: Pair) -> Pair {
        pair.map(|end| self.end(end).rail)
    }

    /// `None` unless the two endpoints are on different hosts.
    fn crossing_pair(&self, a: u32, b: u32) -> Option<Pair> {
        let pair = if self.end(a).rail < self.end(b).rail { [a, b] } else { [b, a] };
        (self.host(a) != self.host(b)).then_some(pair)
    }

    fn plan_crossings(&mut self) -> Vec<Pair> {
        let pairings = || self.live_ends().map(|end| self.end(end).port.pairing);
        self.crossing.need = match self.crossing.asked {
            CrossRail::Yes => Need::Always,
            _ if pairings().any(|it| it == Pairing::AnyRail) => Need::Always,
            _ if pairings().all(|it| it == Pairing::SameRail) => Need::Never,
            _ => Need::Perhaps,
        };
        let (layouts, mut pairs) = (Layout::all(self), Vec::new());
        for layout in &layouts {
            for (pair, detour) in self.detours(layout) {
                self.crossing.probes.entry(pair).or_default().detour = Some(detour);
                pairs.push(pair);
            }
            if self.crossing.need != Need::Never {
                pairs.extend(self.sample(layout));
            }
        }
        self.crossing.layouts = layouts;
        pairs
    }

    /// Links each port to a port of another rail on the next host. The distance between the rails
    /// changes from host to host, so that a job of a few hosts covers every pair of rails.
    fn sample(&mut self, layout: &Layout) -> Vec<Pair> {
        let count = layout.usual.len();
        let link = |host: usize, rail: usize, distance: usize| {
            let from = layout.sound_end(host, layout.usual[rail])?;
            let to = layout.sound_end(host + 1, layout.usual[(rail + distance) % count])?;
            let pair = self.crossing_pair(from, to)?;
            Some((pair, has_route(&self.end(from).port, &self.end(to).port)))
        };
        let ports = || (0..layout.hosts.len()).cartesian_product(0..count).filter(|_| count > 1);
        let links_of = |(host, rail)| (1..count).filter_map(move |it| link(host, rail, it));
        let mut balance = HashMap::<Pair, i64>::new();
        for (pair, is_routed) in ports().flat_map(links_of) {
            *balance.entry(self.rails_of(pair)).or_default() += if is_routed { 1 } else { -1 };
        }
        let (need, mut pairs) = (self.crossing.need, Vec::new());
        let is_wanted = |&(pair, is_routed): &(Pair, bool)| match need {
            Need::Always => true,
            _ if self.end(pair[0]).port.pairing.is_by_order() => balance[&self.rails_of(pair)] >= 0,
            _ => is_routed,
        };
        for (host, rail) in ports() {
            let planned = link(host, rail, 1 + host % (count - 1));
            // The sample could miss the one route that a host lacks.
            let lacks_route = |it: &(Pair, bool)| !it.1 && balance[&self.rails_of(it.0)] >= 0;
            let suspect = links_of((host, rail)).find(lacks_route);
            pairs.extend(planned.into_iter().chain(suspect).filter(is_wanted).map(|it| it.0));
        }
        let goes_by_order = self.live_ends().any(|it| self.end(it).port.pairing.is_by_order());
        if need == Need::Perhaps && goes_by_order {
            self.crossing.unrouted.extend(balance.into_iter().filter(|it| it.1 < 0).map(|it| it.0));
        }
        pairs
    }

    /// A library that goes by order fills the place of a host's missing port with another of its
    /// ports, whatever NCCL_CROSS_NIC says. Returns the first such link of each host.
    fn detours(&self, layout: &Layout) -> Vec<(Pair, Detour)> {
        let numbers = 0..layout.hosts.len();
        let typical =
            numbers.clone().filter(|&it| layout.rails(it).eq(layout.usual.iter().copied()));
        let typical = typical.collect_vec();
        let lacks_rail =
            |&host: &usize| layout.usual.iter().any(|it| !layout.rails(host).contains(it));
        let detour = |(turn, host): (usize, usize)| {
            let own = layout.rails(host).collect_vec();
            let differs = |(at, rail): &(usize, &u32)| own[at % own.len()] != **rail;
            let (at, &missing_rail) = layout.usual.iter().enumerate().find(differs)?;
            let end = layout.sound_end(host, own[at % own.len()])?;
            let peer = layout.sound_end(typical[turn % typical.len()], missing_rail)?;
            let port = &self.end(end).port;
            // UCX uses no more ports than the smaller host has, while NCCL uses its ports again.
            if !port.pairing.is_by_order() || (port.library == Library::Ucx && at >= own.len()) {
                return None;
            }
            // A job hardly avoids the first rail, but may use no GPU near a later one. Without a
            // majority, that rail may be a spare card of the other hosts, far from every GPU.
            let is_rail = typical.len() * 2 > layout.hosts.len() || port.pci_address.is_none();
            let severity = Severity::fail_if(at == 0 && is_rail);
            Some((self.crossing_pair(end, peer)?, Detour { end, missing_rail, severity }))
        };
        numbers.filter(lacks_rail).enumerate().filter_map(detour).collect()
    }

    /// Tries each failed link again, and each of its ends with another partner.
    fn crossings_to_retest(&self) -> Vec<Pair> {
        let Crossing { need, probes, layouts, .. } = &self.crossing;
        let with = |has_passed: bool| {
            let tried = probes.iter().filter(|(_, it)| it.has_passed || it.failures > 0);
            let pairs = tried.filter(move |(_, it)| it.has_passed == has_passed).map(|it| *it.0);
            pairs.into_group_map_by(|&pair| self.rails_of(pair))
        };
        let (passed, failed) = (with(true), with(false));
        let (mut again, mut others) = (Vec::new(), Vec::new());
        for (rails, pairs) in failed.iter().sorted() {
            let good = passed.get(rails);
            let is_plain = passed.is_empty() || (good.is_none() && pairs.len() >= ENOUGH_FAILURES);
            for (turn, &pair @ [a, b]) in pairs.iter().enumerate() {
                let is_detour = probes[&pair].detour.is_some();
                let matters = *need == Need::Always || (*need == Need::Perhaps && !is_plain);
                again.extend((is_detour || matters).then_some(pair));
                if is_detour || !matters {
                    continue;
                }
                let partners = match good {
                    Some(good) => Some(good[turn % good.len()]),
                    None => layouts.iter().find_map(|it| it.far_from(pair, *rails)),
                };
                let Some([other_a, other_b]) = partners else { continue };
                let new = [[a, other_b], [other_a, b]].map(|[a, b]| self.crossing_pair(a, b));
                others.extend(new.into_iter().flatten().filter(|it| !probes.contains_key(it)));
            }
        }
        [again, others].concat()
    }
}
