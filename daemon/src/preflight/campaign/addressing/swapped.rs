//! Hosts whose ports are on each other's networks.
//!
//! The subnets show it if the addresses have followed the cables. Otherwise each dead port is tried
//! with a sound port of the other rails on which its host is dead. A strict `rp_filter` stops such
//! a probe, so the port is also made to resolve that peer's address.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use crate::cluster::addressing::swaps::{self, Crossed, Plug, Swap};
use crate::preflight::campaign::conclude::Findings;
use crate::preflight::campaign::{Aspect, Campaign};
use crate::preflight::results::{Blame, LinkError, Step};
use crate::report::rail::Transport;
use crate::report::{Scope, Severity};

/// When more hosts than this have several dead ports, the rest are not probed. Each probe makes a
/// broadcast, and so many hosts are more likely behind a dead switch.
const MAX_HOSTS_PROBED: usize = 64;

/// A host that is cut off on several rails: each such port, with a sound port of its rail.
type Stray = BTreeMap<u32, u32>;

/// For each port of a host, the port on whose network it is.
type Crossing = BTreeMap<u32, u32>;

impl Campaign {
    /// For each rail, the largest set of endpoints that reach each other.
    fn sound_ends(&self) -> Vec<Vec<u32>> {
        let sound = |rail| {
            let graph = self.graph(rail, Aspect::Reach);
            graph.components.first().into_iter().flatten().map(|&at| graph.ports[at]).collect()
        };
        (0..self.rails.len()).map(sound).collect()
    }

    fn cut_off_ends(&self, dead: &BTreeSet<u32>, sound: &[Vec<u32>]) -> BTreeSet<u32> {
        let sound: HashSet<_> = sound.iter().flatten().collect();
        let ends = dead.iter().flat_map(|&link| self.ends_of_link(link));
        ends.filter(|end| self.is_live(*end) && !sound.contains(end)).collect()
    }

    fn strays(&self, dead: &BTreeSet<u32>) -> Vec<Stray> {
        if dead.is_empty() {
            return Vec::new();
        }
        let sound = self.sound_ends();
        let cut_off = self.cut_off_ends(dead, &sound).into_iter();
        let hosts = cut_off.into_group_map_by(|&end| self.host(end)).into_values().sorted();
        let stray = |(turn, ends): (usize, Vec<u32>)| {
            let with_partner = |end: u32| {
                let sound = &sound[self.end(end).rail as usize];
                Some((end, sound[turn.checked_rem(sound.len())?]))
            };
            ends.into_iter().filter_map(with_partner).collect()
        };
        hosts.filter(|ends| ends.len() > 1).take(MAX_HOSTS_PROBED).enumerate().map(stray).collect()
    }

    /// The addresses by which `end` can ask for `peer` on its own link, each with a source address.
    ///
    /// IPv6 has no `rp_filter`. On IPv4 the source is the host's address in the peer's subnet, as
    /// the peer's filter would drop any other.
    fn ways_to_resolve(&self, end: u32, peer: u32, stray: &Stray) -> Vec<(IpAddr, IpAddr)> {
        let link_local = |end: u32| {
            let address = self.addressing(end)?.link_local.get(&self.end(end).port_index)?;
            Some(IpAddr::V6(*address)).filter(|_| address.is_unicast_link_local())
        };
        let ipv4 = || {
            let to = self.roce_gid(peer)?.ip();
            let mut own =
                [&end].into_iter().chain(stray.keys()).filter_map(|&end| self.roce_gid(end));
            let is_near = |subnet: IpNet| to.is_ipv4() && subnet.contains(&to);
            Some((to, own.find(|gid| gid.subnet().is_some_and(is_near))?.ip()))
        };
        link_local(peer).zip(link_local(end)).into_iter().chain(ipv4()).collect()
    }

    /// Only the ports that could not resolve their own peers ask for those of the other rails.
    pub(super) fn crossing_queries(
        &self,
        dead: &BTreeSet<u32>,
    ) -> Vec<(u32, IpAddr, Option<IpAddr>)> {
        let unresolved = dead.iter().filter(|&&link| {
            let link = self.link(link);
            (link.step, link.error) == (Some(Step::Connect), Some(LinkError::NoAnswer))
        });
        let unresolved: HashSet<_> = unresolved.flat_map(|&link| self.ends_of_link(link)).collect();
        let mut queries = Vec::new();
        for stray in self.strays(dead) {
            let ends = stray.keys().filter(|end| unresolved.contains(end));
            for (&end, &peer) in ends.cartesian_product(stray.values()) {
                let ways = self.ways_to_resolve(end, peer, &stray);
                queries.extend(ways.into_iter().map(|(to, from)| (end, to, Some(from))));
            }
            // The peer's answer to any query gives its own MAC address.
            let asked =
                stray.iter().filter_map(|(&end, &peer)| Some((peer, self.roce_gid(end)?.ip())));
            queries.extend(asked.map(|(peer, ip)| (peer, ip, None)));
        }
        queries
    }

    /// Whether `end` has heard from `peer` itself, and not from another interface of its host.
    fn has_resolved(&self, end: u32, peer: u32, stray: &Stray) -> bool {
        let Some(&mac) = self.addressing.own_macs.get(&peer) else { return false };
        let mut ways = self.ways_to_resolve(end, peer, stray).into_iter();
        ways.any(|(to, _)| self.addressing.learnt.get(&(end, to)) == Some(&Some(mac)))
    }

    fn crossing(&self, stray: &Stray) -> Crossing {
        let on_network_of = |&end: &u32| {
            let is_cut_off = !self.has_resolved(end, stray[&end], stray);
            let reaches = |&(&other, &peer): &(&u32, &u32)| {
                let has_passed = self.addressing.probes.get(&(end, peer)) == Some(&true);
                other != end && (has_passed || (is_cut_off && self.has_resolved(end, peer, stray)))
            };
            Some((end, *stray.iter().filter(reaches).exactly_one().ok()?.0))
        };
        swaps::cycles(&stray.keys().filter_map(on_network_of).collect())
    }

    pub(super) fn crossing_probes(&self, dead: &BTreeSet<u32>) -> Vec<(u32, u32)> {
        let mut pairs = Vec::new();
        for stray in self.strays(dead).iter().filter(|it| self.crossing(it).len() < it.len()) {
            let transport = |end| self.end(end).port.transport;
            let all = stray.keys().cartesian_product(stray).filter(|&(&end, (&other, &peer))| {
                other != end
                    && transport(end) == transport(peer)
                    && self.host(end) != self.host(peer)
            });
            pairs.extend(all.map(|(&end, (_, &peer))| (end, peer)));
        }
        pairs
    }

    /// By host, the ports that are in each other's subnets, and whether the vote was tied.
    fn swapped_subnets(&self) -> BTreeMap<&str, (Crossing, bool)> {
        let subnet = |end: u32| {
            let port = &self.end(end).port;
            let gid = &port.route.as_ref()?.gid;
            match port.transport {
                Transport::Roce => gid.subnet().filter(|_| !gid.is_link_local()),
                _ => Some(IpNet::new(gid.address.into(), 64).ok()?.trunc()),
            }
        };
        let hosts = self.live_ends().into_group_map_by(|&end| self.host(end));
        let hosts = hosts.into_values().sorted().collect_vec();
        let plug = |&end: &u32| Plug { rail: self.end(end).rail, subnet: subnet(end) };
        let plugs = hosts.iter().map(|ends| ends.iter().map(plug).collect()).collect_vec();
        let by_host = |Swap { host, ports, is_tied }| {
            let ends: &[u32] = &hosts[host];
            let crossing = ports.into_iter().map(|(port, other)| (ends[port], ends[other]));
            (self.host(ends[0]), (crossing.collect(), is_tied))
        };
        swaps::find(&plugs).into_iter().map(by_host).collect()
    }

    pub(super) fn report_swaps(&self, dead: &mut BTreeSet<u32>, findings: &mut Findings) {
        let by_subnet = self.swapped_subnets();
        if dead.is_empty() && by_subnet.is_empty() {
            return;
        }
        let sound = self.sound_ends();
        let cut_off = self.cut_off_ends(dead, &sound);
        // The probes were chosen for all dead links, also those that are explained by now.
        let crossings = self.strays(&self.dead_links()).into_iter().map(|it| self.crossing(&it));
        let mut all = BTreeMap::<&str, (Crossing, Crossed)>::new();
        // Where the wrong interface may answer ARP, a probe across rails can pass by chance.
        let is_proof = |end: &u32| cut_off.contains(end) && self.arp_fault(*end).is_none();
        for crossing in crossings.filter(|it| it.keys().all(is_proof)) {
            let Some(&first) = crossing.keys().next() else { continue };
            let has_addresses = self.roce_gid(first).is_some();
            let is_both = has_addresses && by_subnet.contains_key(self.host(first));
            let crossed = if is_both { Crossed::Both } else { Crossed::Cables };
            all.insert(self.host(first), (crossing, crossed));
        }
        for (host, (crossing, _)) in &by_subnet {
            let has_addresses = crossing.keys().all(|&end| self.roce_gid(end).is_some());
            let crossed = if has_addresses { Crossed::Addresses } else { Crossed::Cables };
            all.entry(host).or_insert((crossing.clone(), crossed));
        }
        let mut struck = HashSet::<u32>::new();
        let swapped: HashMap<_, _> =
            all.values().flat_map(|it| it.0.keys()).counts_by(|&end| self.end(end).rail);
        for (host, (crossing, crossed)) in &all {
            let Some(&first) = crossing.keys().next() else { continue };
            let (rail, is_dead) =
                (self.end(first).rail, crossing.keys().all(|it| cut_off.contains(it)));
            let others = &sound[rail as usize];
            let is_tied = match is_dead {
                true => others.len() <= swapped[&rail],
                false => by_subnet.get(host).is_some_and(|it| it.1),
            };
            let named = |end: u32| (self.end(end).port.name(), self.netdev(end));
            let pairs = crossing.iter().map(|(&end, &other)| [end, other].map(named)).collect_vec();
            let found = swaps::finding(&pairs, *crossed, is_tied);
            let found = if is_tied {
                found.adding(format!("The ports named are those of {host}."))
            } else {
                found
            };
            let ranks = crossing.keys().map(|&end| self.end(end).rank);
            if !is_dead {
                findings.add(found.at_most(Severity::Info).no_wider_than(Scope::Job), None, ranks);
                continue;
            }
            let blame = if is_tied { Blame::Undecided } else { Blame::Node };
            let other_side = others.iter().filter(|_| is_tied).map(|&end| self.end(end).rank);
            findings.add(found.proved_by_traffic(), Some(blame), ranks.chain(other_side));
            struck.extend(crossing.keys());
        }
        dead.retain(|&link| !self.ends_of_link(link).iter().any(|end| struck.contains(end)));
    }
}
