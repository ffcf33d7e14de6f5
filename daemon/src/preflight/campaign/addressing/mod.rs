//! Says which fault of addressing is behind dead links: an address that two ports have, ARP that
//! the wrong port answers, or a host's ports on each other's networks.
//!
//! After the retests, the campaign asks for neighbour entries and for a few probes. A link that
//! one of these faults explains is then kept from the blame of ports and switches.

mod arp;
mod duplicates;
mod swapped;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, Ipv6Addr};

use rdma_health_probes::network::neighbours::{Answer, Mac, Query, Table};
use rdma_health_probes::verbs::traffic::{MAX_LINKS, Stage};
use serde::{Deserialize, Serialize};

pub use self::arp::advice as arp_advice;
use super::conclude::Findings;
use super::{Attempt, Campaign};
use crate::preflight::results::{LinkError, LinkResult};
use crate::report::rail::{Gid, Transport};
use crate::report::{Code, Severity};

/// Enough for each of eight dead ports to ask about each of eight rails, in two ways.
const MAX_QUERIES_PER_RANK: usize = 160;

/// What a rank has found about its host's addresses. Ports are indexes into its examination's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Addressing {
    /// The same for all pods of one machine.
    pub boot_id: Option<String>,
    pub arp: BTreeMap<u8, ArpFault>,
    pub arp_advice: Option<String>,
    pub link_local: BTreeMap<u8, Ipv6Addr>,
    pub extra: Vec<ExtraAddress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ArpFault {
    /// The port's interface does not answer for its own address.
    Silent,
    /// Another interface answers for it too.
    Contested,
}

/// An address that the job does not use: a further one of a port, or one in the port's subnet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExtraAddress {
    pub port: u8,
    pub ip: IpAddr,
    pub prefix_length: Option<u8>,
    pub netdev: Option<String>,
    pub is_on_port: bool,
}

#[derive(Default)]
pub(super) struct Evidence {
    /// What an endpoint's interface has learnt about an address.
    learnt: HashMap<(u32, IpAddr), Option<Mac>>,
    own_macs: HashMap<u32, Mac>,
    /// By rank, the interfaces of its host.
    interfaces: HashMap<u32, Vec<(String, Mac)>>,
    /// Whether a probe between two endpoints passed.
    probes: HashMap<(u32, u32), bool>,
}

impl Campaign {
    fn addressing(&self, end: u32) -> Option<&Addressing> {
        Some(&self.examinations[self.end(end).rank as usize].as_ref()?.addressing)
    }

    fn roce_gid(&self, end: u32) -> Option<&Gid> {
        let port = &self.end(end).port;
        Some(&port.route.as_ref().filter(|_| port.transport == Transport::Roce)?.gid)
    }

    fn netdev(&self, end: u32) -> Option<&str> {
        self.roce_gid(end)?.netdev.as_deref()
    }

    fn ends_of_link(&self, link: u32) -> [u32; 2] {
        [self.link(link).from, self.link(link).to]
    }

    fn both_ways(&self, links: &BTreeSet<u32>) -> impl Iterator<Item = (u32, u32)> {
        links.iter().map(|&link| self.ends_of_link(link)).flat_map(|[a, b]| [(a, b), (b, a)])
    }

    /// The links on which no flow in any class carried even a small message.
    fn dead_links(&self) -> BTreeSet<u32> {
        let dead = self.failures.iter().filter(|(_, (attempt, _))| {
            attempt.flows.dropped.is_none()
                && matches!(attempt.first_error(), Some((Stage::Connect | Stage::Small, _)))
        });
        dead.map(|(&number, _)| number).collect()
    }

    /// By rank, what to ask of its neighbour table, and for which endpoint.
    pub fn neighbour_queries(&self) -> BTreeMap<u32, Vec<(u32, Query)>> {
        let dead = self.dead_links();
        let both_ways = self.both_ways(&dead);
        let readings =
            both_ways.filter_map(|(end, peer)| Some((end, self.roce_gid(peer)?.ip(), None)));
        let mut by_rank = BTreeMap::<u32, Vec<_>>::new();
        for (end, peer, resolve_from) in self.crossing_queries(&dead).into_iter().chain(readings) {
            let Some(netdev) = self.netdev(end).filter(|_| self.is_live(end)) else { continue };
            let queries = by_rank.entry(self.end(end).rank).or_default();
            if queries.len() < MAX_QUERIES_PER_RANK {
                queries.push((end, Query { netdev: netdev.into(), peer, resolve_from }));
            }
        }
        by_rank
    }

    pub fn record_neighbours(&mut self, rank: u32, queries: &[(u32, Query)], table: Table) {
        let evidence = &mut self.addressing;
        for ((end, query), answer) in queries.iter().zip(table.answers) {
            let Some(Answer { own, peer }) = answer else { continue };
            evidence.own_macs.extend(own.map(|mac| (*end, mac)));
            evidence.learnt.insert((*end, query.peer), peer);
        }
        evidence.interfaces.insert(rank, table.interfaces);
    }

    /// The pairs of endpoints to try. No endpoint is in more than [`MAX_LINKS`] of them.
    pub fn addressing_probes(&self) -> Vec<(u32, u32)> {
        let mut pairs = self.pairs_of_holders();
        pairs.extend(self.crossing_probes(&self.dead_links()));
        let mut load = HashMap::<u32, usize>::new();
        pairs.retain(|&(a, b)| {
            let has_room = [a, b].iter().all(|end| load.get(end) < Some(&MAX_LINKS));
            [a, b].iter().for_each(|&end| *load.entry(end).or_default() += usize::from(has_room));
            has_room
        });
        pairs
    }

    pub fn record_addressing_probe(&mut self, pair: (u32, u32), attempt: &Attempt) {
        self.addressing.probes.insert(pair, attempt.first_error().is_none());
    }

    /// Reports the faults of addressing, and then has `blame` locate the faults of the other links.
    /// Meanwhile the explained links have no result, so that no port or switch is blamed for them.
    pub(super) fn blame_addressing_then(
        &mut self,
        findings: &mut Findings,
        blame: impl FnOnce(&mut Self, &mut Findings),
    ) {
        let dead = self.dead_links();
        let mut unexplained = dead.clone();
        self.report_duplicates(&mut unexplained, findings);
        // With the kernel's defaults, crossed cables also make the wrong interface answer ARP.
        self.report_swaps(&mut unexplained, findings);
        self.report_arp(&mut unexplained, findings);
        self.report_foreign_holders(&mut unexplained, findings);
        let mut explained = &dead - &unexplained;
        explained.extend(self.wavering_links(&explained, findings));
        let hide = |link: u32| {
            let result = &mut self.run.links[link as usize].result;
            (link, std::mem::replace(result, LinkResult::Unknown))
        };
        let results: Vec<_> = explained.into_iter().map(hide).collect();
        blame(self, findings);
        for (link, result) in results {
            self.run.links[link as usize].result = result;
        }
    }

    /// The links of the named ports that passed in part, or on a later try. A neighbour entry that
    /// changes between two answers looks like a path that loses packets.
    fn wavering_links(&self, explained: &BTreeSet<u32>, findings: &Findings) -> Vec<u32> {
        let causes = [Code::AddressDuplicate, Code::ArpAmbiguous];
        let named = findings.all.iter().filter(|it| {
            it.finding.severity == Severity::Fail
                && causes.iter().any(|&code| it.finding.code == code)
        });
        let ranks: HashSet<u32> = named.flat_map(|it| &it.ranks).copied().collect();
        let ends = explained.iter().flat_map(|&link| self.ends_of_link(link));
        let ends: HashSet<u32> = ends.filter(|&end| ranks.contains(&self.end(end).rank)).collect();
        let wavering = (0..).zip(&self.run.links).filter(|(_, link)| {
            let has_wavered = link.retried.is_some()
                || link.packets.is_lossy()
                || link.error == Some(LinkError::DeadFlows);
            has_wavered && (ends.contains(&link.from) || ends.contains(&link.to))
        });
        wavering.map(|(number, _)| number).collect()
    }

    /// The MAC address that `asker` has learnt for `owner`'s address, and `owner`'s true one.
    fn learnt_and_true_mac(&self, asker: u32, owner: u32) -> Option<(Mac, Mac)> {
        let learnt = self.addressing.learnt.get(&(asker, self.roce_gid(owner)?.ip()))?;
        learnt.zip(self.addressing.own_macs.get(&owner).copied())
    }

    /// The interface of the endpoint's host that has this MAC address.
    fn interface_with(&self, end: u32, mac: Mac) -> Option<&str> {
        let interfaces = self.addressing.interfaces.get(&self.end(end).rank)?;
        interfaces.iter().find(|it| it.1 == mac).map(|it| it.0.as_str())
    }
}
