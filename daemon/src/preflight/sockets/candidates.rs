//! Settings that might work in place of the job's own, and whether connections have proved them.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};

use ipnet::IpNet;
use itertools::Itertools;

use super::plan::family_of;
use super::survey::{Member, Station, Survey, ring};
use super::{Listener, Offer, Outcome, Purpose};
use crate::node::libraries::sockets::{FAMILY, GLOO_IFNAME, IFNAME, MAX_NAMES};
use crate::report::SettingEdit;

const MAX_CANDIDATES: usize = 12;

/// A list of interfaces that all ranks could be given.
pub(super) struct Candidate {
    pub names: Vec<String>,
    family: &'static str,
    /// What NCCL would then take on each station that has one of the interfaces.
    chosen: Vec<(usize, Offer)>,
}

/// A candidate that connected all stations but those that are `left_out`.
pub(super) struct Proof<'a> {
    pub candidate: &'a Candidate,
    pub left_out: Vec<usize>,
}

impl Candidate {
    fn new(names: Vec<String>, family: &'static str, stations: &[Station]) -> Self {
        let suits = |it: &&Offer| {
            family_of(it.listener.address) == family && names.contains(&it.listener.interface)
        };
        let choose =
            |(at, it): (usize, &Station)| Some((at, it.offers.iter().find(suits)?.clone()));
        let chosen = stations.iter().enumerate().filter_map(choose).collect();
        Self { names, family, chosen }
    }

    pub fn members(&self) -> Vec<Member> {
        self.chosen.iter().map(|(at, offer)| (*at, offer.listener.address)).collect()
    }

    /// Gloo uses every interface of a list, and has no setting for the family.
    fn suits(&self, purpose: Purpose) -> bool {
        !purpose.is_gloo()
            || (self.names.len() == 1 && self.chosen.iter().all(|it| it.1.suits_gloo))
    }

    /// The `=` keeps NCCL from taking `eth10` for `eth1`.
    pub fn edit(&self, purpose: Purpose) -> SettingEdit {
        let names = self.names.join(",");
        if purpose.is_gloo() {
            return SettingEdit::Export(vec![(GLOO_IFNAME, names)]);
        }
        let needs_family = self.chosen.iter().any(|(_, offer)| offer.needs_family);
        let family = needs_family.then(|| (FAMILY, self.family.into()));
        SettingEdit::Export([(IFNAME, format!("={names}"))].into_iter().chain(family).collect())
    }
}

/// The candidates that are worth trying, with the best first. Those of the first and the last
/// station are considered, in case one of the two is unlike the rest.
pub(super) fn find(stations: &[Station]) -> Vec<Candidate> {
    let offering = || stations.iter().filter(|it| !it.offers.is_empty());
    let models = offering().next().into_iter().chain(offering().next_back());
    let lists = models.flat_map(|it| &it.offers).flat_map(|Offer { listener, .. }| {
        let lists = [vec![listener.interface.clone()], names_on_network(listener, stations)];
        lists.map(|names| (names, family_of(listener.address)))
    });
    let all = lists.unique().map(|(names, family)| Candidate::new(names, family, stations));
    // A bridge that has one address on several hosts needs no trial.
    let may_work = |it: &Candidate| {
        let holders =
            it.members().into_iter().map(|(at, address)| (stations[at].place(), address.ip));
        it.chosen.len() * 2 > stations.len() && holders.unique().map(|it| it.1).all_unique()
    };
    let merit = |it: &Candidate| {
        let is_in_use = |(at, address): &Member| {
            let mut listeners = stations[*at].plan.choices.iter().flat_map(|it| &it.listener);
            listeners.any(|it| it.address == *address)
        };
        Reverse((it.chosen.len(), it.members().into_iter().filter(is_in_use).count()))
    };
    all.filter(may_work).sorted_by_cached_key(merit).take(MAX_CANDIDATES).collect()
}

/// The names under which the stations have `model`'s network, as hosts of two makes often differ.
fn names_on_network(model: &Listener, stations: &[Station]) -> Vec<String> {
    let subnet = IpNet::new(model.address.ip, model.prefix_length).ok();
    let name = |station: &Station| {
        let likeness = |it: &&Listener| {
            (
                subnet.is_some_and(|net| net.contains(&it.address.ip)),
                it.interface == model.interface,
            )
        };
        let best = station.offers.iter().map(|it| &it.listener).rev().max_by_key(likeness)?;
        (likeness(&best) != (false, false)).then(|| best.interface.clone())
    };
    stations.iter().filter_map(name).collect::<BTreeSet<_>>().into_iter().take(MAX_NAMES).collect()
}

impl Survey {
    /// The candidate that connected the most stations, if that is more than half of them.
    pub(super) fn proof(&self, purpose: Purpose) -> Option<Proof<'_>> {
        let suitable = self.candidates.iter().filter(|it| it.suits(purpose));
        suitable.filter_map(|it| self.prove(it)).min_by_key(|it| it.left_out.len())
    }

    fn prove<'a>(&self, candidate: &'a Candidate) -> Option<Proof<'a>> {
        let (passed, failed): (Vec<_>, Vec<_>) = ring(&candidate.members())
            .into_iter()
            .partition(|it| self.outcomes.get(it) == Some(&Outcome::Reached));
        let (from, to): (HashSet<_>, HashSet<_>) = passed.iter().map(|it| (it.from, it.to)).unzip();
        let count = self.stations.len();
        let works = |at: &usize| count == 1 || (from.contains(at) && to.contains(at));
        let left_out = (0..count).filter(|at| !works(at)).collect_vec();
        let is_explained = failed.iter().all(|it| !works(&it.from) || !works(&it.to));
        (is_explained && left_out.len() * 2 < count).then_some(Proof { candidate, left_out })
    }
}
