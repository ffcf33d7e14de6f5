//! Decides which links lose packets, and which ports are suspected of it.
//!
//! Every link first gets a short burst. A link that loses any of it is counted again with a long
//! burst, and only that can make it lossy. The lossy links then form a graph like the dead ones.

use std::collections::{BTreeSet, HashMap, HashSet};

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::{CounterRises, MAX_BURST};

use super::graph::EdgeState;
use super::{Aspect, Campaign};
use crate::preflight::results::{Link, LinkResult};

/// The packets that a port sends and receives at least. 1% loss takes none once in 1,200 times.
const PACKETS_PER_PORT: u16 = 704;
/// How many of a port's links that lost packets are counted again.
const MAX_LOST_RECOUNTS: usize = 4;
/// How many more links of a suspected port are counted again.
const MAX_CLEAN_RECOUNTS: usize = 2;
const MAX_RECOUNT_WAVES: u8 = 4;

#[derive(Default)]
pub(super) struct Losses {
    /// Whether the current wave has long bursts.
    is_recounting: bool,
    recount_waves: u8,
    recounted: HashSet<u32>,
    /// The endpoints that have a lossy link, and too few clean ones to clear them.
    suspects: HashSet<u32>,
    /// How far each endpoint's loss counters rose during the long bursts.
    pub rises: HashMap<u32, CounterRises>,
    /// The endpoints that had no room for the QPs of some link or class.
    pub short_of_qps: BTreeSet<u32>,
}

impl Campaign {
    /// Whether the current wave only counts packets again, and so measures no speed.
    pub const fn is_recounting(&self) -> bool {
        self.losses.is_recounting
    }

    /// How many datagrams each end of each link sends in the current wave.
    pub fn burst_lengths(&self, links: &[u32]) -> Vec<u16> {
        let links = || links.iter().map(|&number| self.link(number));
        let load = links().flat_map(|link| [link.from, link.to]).counts();
        let length = |link: &Link| match load[&link.from].min(load[&link.to]) {
            // A packet to the same port never leaves the card, and EFA may drop any datagram.
            _ if link.from == link.to || self.end(link.from).sends_datagrams => 0,
            _ if self.losses.is_recounting => MAX_BURST,
            _ if link.packets.is_counted() => 0,
            1 => PACKETS_PER_PORT,
            _ => PACKETS_PER_PORT / 2,
        };
        links().map(length).collect()
    }

    pub fn record_counters(&mut self, end: u32, rises: CounterRises) {
        for (sum, rise) in self.losses.rises.entry(end).or_default().iter_mut().zip(rises) {
            *sum = sum.saturating_add(rise);
        }
    }

    pub fn record_shortage(&mut self, end: u32) {
        self.losses.short_of_qps.insert(end);
    }

    /// Returns `links`, or if there are none, the links whose packets are to be counted next.
    pub(super) fn or_recounts(&mut self, mut links: Vec<u32>) -> Vec<u32> {
        self.losses.is_recounting = false;
        if links.is_empty() {
            self.losses.suspects = self.loss_suspects();
            if self.losses.recount_waves < MAX_RECOUNT_WAVES {
                links = self.links_to_recount();
                self.losses.recount_waves += u8::from(!links.is_empty());
            }
            if links.is_empty() {
                links = self.retest_links(Aspect::Loss);
            }
            self.losses.recounted.extend(&links);
            self.losses.is_recounting = !links.is_empty();
        }
        links
    }

    fn counted_links(&self) -> impl Iterator<Item = (u32, &Link)> {
        let links = (0..).zip(&self.run.links);
        links.filter(|(_, link)| link.result == LinkResult::Ok && link.packets.is_counted())
    }

    /// A short burst passes a lossy port now and then, so one clean link does not clear it.
    fn loss_suspects(&self) -> HashSet<u32> {
        let lossy = self.counted_links().filter(|(_, link)| link.packets.is_lossy());
        let mut balance: HashMap<u32, i64> =
            lossy.flat_map(|(_, link)| [(link.from, 0), (link.to, 0)]).collect();
        for (_, Link { from, to, packets, .. }) in self.counted_links() {
            for end in [from, to] {
                if packets.is_long() && !packets.is_lossy() {
                    balance.remove(end);
                } else if let Some(balance) = balance.get_mut(end) {
                    *balance += if packets.has_lost() { 1 } else { -1 };
                }
            }
        }
        balance.into_iter().filter(|(_, balance)| *balance >= 0).map(|(end, _)| end).collect()
    }

    fn links_to_recount(&self) -> Vec<u32> {
        let recounted = self.losses.recounted.iter().map(|&number| self.link(number));
        let mut load = recounted.flat_map(|link| [link.from, link.to]).counts();
        let has_lost = |link: &Link| link.packets.has_lost() || link.retried.is_some();
        let mut links = Vec::new();
        for (wants_lost, most) in
            [(true, MAX_LOST_RECOUNTS), (false, MAX_LOST_RECOUNTS + MAX_CLEAN_RECOUNTS)]
        {
            for (number, link) in self.counted_links() {
                let is_wanted =
                    has_lost(link) == wants_lost && (wants_lost || self.has_suspect(link));
                let has_room =
                    |end| self.is_live(end) && load.get(&end).is_none_or(|&it| it < most);
                let ends = [link.from, link.to];
                if is_wanted
                    && !self.losses.recounted.contains(&number)
                    && ends.into_iter().all(has_room)
                {
                    ends.into_iter().for_each(|end| *load.entry(end).or_default() += 1);
                    links.push(number);
                }
            }
        }
        links
    }

    fn has_suspect(&self, link: &Link) -> bool {
        self.is_loss_suspect(link.from) || self.is_loss_suspect(link.to)
    }

    pub(super) fn is_loss_suspect(&self, end: u32) -> bool {
        self.losses.suspects.contains(&end)
    }

    /// Whether lost packets explain a link's low speed.
    pub(super) fn is_slowed_by_loss(&self, link: &Link) -> bool {
        link.packets.is_lossy() || self.has_suspect(link)
    }

    /// The ports among which a rail's loss is located. There are none if no link is lossy.
    pub(super) fn counted_ports(&self, rail: usize) -> Vec<u32> {
        let links = || self.rails[rail].links.iter().map(|&number| self.link(number));
        if !links().any(|link| link.packets.is_lossy()) {
            return Vec::new();
        }
        let counted = links().filter(|it| it.result == LinkResult::Ok && it.packets.is_counted());
        let ends = counted.flat_map(|link| [link.from, link.to]).filter(|&end| self.is_live(end));
        ends.sorted_unstable().dedup().collect()
    }

    pub(super) fn loss_state(&self, link: &Link) -> EdgeState {
        match link.packets {
            packets if packets.is_lossy() => EdgeState::BadTwice,
            packets if packets.is_long() => EdgeState::Good,
            packets if !packets.is_counted() || packets.has_lost() => EdgeState::Unknown,
            _ if self.has_suspect(link) => EdgeState::Unknown,
            _ => EdgeState::Good,
        }
    }
}
