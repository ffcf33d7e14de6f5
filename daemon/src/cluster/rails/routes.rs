//! Finds the RoCE rails that lack a route to or from their peers. UCX does not connect such ports:
//! see uct_ib_iface_dev_addr_is_reachable in its ib_iface.c.
//!
//! Routes are counted against the sorted addresses and not pair by pair, so the work is n log n.

use std::ops::Range;

use super::PeerRails;
use super::host_rail::short_name;
use super::mismatch::{Mismatch, RailFault};
use crate::cluster::builder::HostNames;
use crate::cluster::vote::Majority;
use crate::report::Evidence;
use crate::report::network::Network;

/// The most rounds that `faults` runs. The last one blames every rail that still lacks a route.
const ROUNDS: usize = 8;

/// A missing route is the fault of a pair. Each round blames and removes the rails that are in the
/// most such pairs, so that one misconfigured host does not put a finding on all its peers.
pub fn faults<'a>(mut rails: PeerRails<'a>, names: &HostNames) -> Vec<RailFault<'a>> {
    rails.retain(|rail| matches!(rail.config.network, Some(Network::Ipv4 | Network::Ipv6)));
    rails.sort_by_key(|rail| rail.address);
    let mut faults = Vec::new();
    for round in 1..=ROUNDS {
        let missing = missing_routes(&rails);
        let score = |&(to, from): &(usize, usize)| (to.max(from), to);
        let Some(worst) = missing.iter().map(score).max().filter(|it| it.0 > 0) else { break };
        let is_blamed = |it| score(it) == worst || (round == ROUNDS && score(it).0 > 0);
        let peers = Majority { count: rails.len() - 1, is_tied: false };
        for (at, &(to, from)) in missing.iter().enumerate().filter(|it| is_blamed(it.1)) {
            let fault = RailFault::new(rails[at], Mismatch::NoRoute(to, from), peers);
            faults.push(RailFault { evidence: Some(evidence(&rails, at, names)), ..fault });
        }
        let mut missing = missing.iter();
        rails.retain(|_| !missing.next().is_some_and(is_blamed));
    }
    faults
}

/// The positions in `rails` that the rail at `at` reaches, itself included, as sorted ranges.
/// Returns `None` if its routes are unknown.
fn reached(rails: &PeerRails, at: usize) -> Option<Vec<Range<usize>>> {
    let routes = rails[at].routes.as_ref()?.iter().map(|route| {
        let (first, last) = (route.network(), route.broadcast());
        rails.partition_point(|it| it.address < first)
            ..rails.partition_point(|it| it.address <= last)
    });
    let mut ranges: Vec<_> = routes.collect();
    if !ranges.iter().any(|range| range.contains(&at)) {
        ranges.insert(ranges.partition_point(|range| range.start <= at), at..at + 1);
    }
    Some(ranges)
}

/// For each rail: to how many peers it has no route, and how many peers have no route to it.
fn missing_routes(rails: &PeerRails) -> Vec<(usize, usize)> {
    let mut missing = vec![(0, 0); rails.len()];
    // A difference array: the sum of `steps[..=i]` is how many rails have a route to rail `i`.
    let mut steps = vec![0_isize; rails.len() + 1];
    let mut with_known_routes = 0;
    for (at, (to, _)) in missing.iter_mut().enumerate() {
        let Some(ranges) = reached(rails, at) else { continue };
        with_known_routes += 1;
        *to = rails.len() - ranges.iter().map(Range::len).sum::<usize>();
        for range in ranges {
            steps[range.start] += 1;
            steps[range.end] -= 1;
        }
    }
    let mut reaching = 0;
    for ((_, from), step) in missing.iter_mut().zip(steps) {
        reaching += step;
        *from = with_known_routes - reaching as usize;
    }
    missing
}

/// The address of the rail at `at`, and the first peer to which it has no route.
fn evidence(rails: &PeerRails, at: usize, names: &HostNames) -> Evidence {
    let skip =
        |gap: usize, range: Range<_>| if range.start <= gap { gap.max(range.end) } else { gap };
    let missed = reached(rails, at).and_then(|ranges| rails.get(ranges.into_iter().fold(0, skip)));
    let mut seen = rails[at].address.to_string();
    seen.extend(
        missed.map(|it| format!(", with no route to {} of {}", it.address, names.one(it.host))),
    );
    let (device, port) = rails[at].name();
    Evidence::new(short_name(device, port), seen)
}
