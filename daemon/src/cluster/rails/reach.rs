//! Which ends of a rail UCX would not connect: its ib_iface.c, uct_ib_iface_dev_addr_is_reachable.
//!
//! No pairs are formed. Ends vote on what must be equal, and routes are counted against the sorted
//! addresses, so the work is n log n.

use super::end::{End, short_name};
use super::{Column, Fault, Faults, Vote};
use crate::cluster::summary::Names;
use crate::report::Code;
use crate::report::network::Network;
use crate::report::{Evidence, Fix};
use crate::text::count;

const CODE: Code = Code::RailsUnreachable;
const APART: &str = "If these hosts never share a job, give them a class of their own.";
/// After so many rounds of taking out the worst, all that still miss a peer are named.
const ROUNDS: usize = 8;

/// Returns the ends that have the usual transport and partition.
pub fn judge<'a>(mut column: Column<'a>, names: &Names, faults: &mut Faults) -> Column<'a> {
    keep_usual(
        &mut column,
        faults,
        |end| Some(end.shape.transport).filter(|it| *it != Default::default()),
        |transport| format!("the transport {transport}"),
        |_| "Set the port to its peers' link type, or mend the list of rails.",
    );
    keep_usual(
        &mut column,
        faults,
        |end| end.shape.ucx_pkey.map(|pkey| pkey.partition()),
        |partition| format!("a P_Key of partition {partition:#06x}"),
        |_| "Give the port its peers' partitions in the subnet manager, or set UCX_IB_PKEY to one that all have.",
    );
    // A wrong GID is often one at the wrong index, for which there is a fix.
    let alike = column.clone();
    keep_usual(
        &mut column,
        faults,
        |end| end.shape.network,
        Network::describe,
        |usual| match usual {
            Network::Subnet(_) | Network::Flid => {
                "Check that the cable goes to the same fabric as its peers', and the subnet manager's subnet_prefix."
            }
            _ => {
                "Give the interface an address of its peers' family, and check UCX_IB_GID_INDEX in ucx.conf."
            }
        },
    );
    limited_members(&column, faults);
    routes(&column, names, faults);
    alike
}

fn keep_usual<T: Ord + Copy>(
    column: &mut Column,
    faults: &mut Faults,
    value: impl Fn(&End) -> Option<T>,
    words: impl Fn(&T) -> String,
    advice: impl Fn(&T) -> &'static str,
) {
    let Some(vote) = Vote::among(column.iter().filter_map(|(_, end)| value(end)), |&it| it) else {
        return;
    };
    column.retain(|&(index, end)| {
        let Some(odd) = value(end).filter(|it| *it != vote.winner) else { return true };
        let (odd, peers, usual) = (words(&odd), vote.peers_have(), words(&vote.winner));
        let what = format!("UCX has {odd} here; {peers} {usual}. It does not connect the two.");
        let fix = Fix::advice(format!("{} {APART}", advice(&vote.winner)));
        faults.add(index, end, Fault::new(CODE, what, fix));
        false
    });
}

fn limited_members(column: &Column, faults: &mut Faults) {
    let limited = column.iter().filter_map(|&(index, end)| {
        end.shape.ucx_pkey.filter(|pkey| !pkey.is_full_member()).map(|pkey| (index, end, pkey.key))
    });
    let others = limited.clone().count().saturating_sub(1);
    for (index, end, key) in limited.filter(|_| others > 0) {
        let what = format!(
            "UCX has the limited P_Key {key:#06x} here and on {}. Two limited members cannot talk.",
            count(others, "peer")
        );
        let fix =
            Fix::advice("Make the ports full members of the partition in the subnet manager.");
        faults.add(index, end, Fault::new(CODE, what, fix));
    }
}

/// Among the ends that are still in question.
#[derive(Clone, Copy, Default)]
struct Misses {
    /// The peers to which this end has no route.
    to: usize,
    /// The peers that have no route to this end.
    from: usize,
}

/// A missing route is a fault of a pair. The end with the most of them is blamed and taken out,
/// until none is left, so that one wrong host does not put a finding on all its peers.
fn routes(column: &Column, names: &Names, faults: &mut Faults) {
    let is_routed = |end: &End| matches!(end.shape.network, Some(Network::Ipv4 | Network::Ipv6));
    let mut ends: Column = column.iter().filter(|(_, end)| is_routed(end)).copied().collect();
    ends.sort_by_key(|(_, end)| end.address);
    for round in 1..=ROUNDS {
        let misses = misses(&ends);
        let blame = |misses: Misses| (misses.to.max(misses.from), misses.to);
        let Some(worst) = misses.iter().copied().map(blame).max().filter(|it| it.0 > 0) else {
            return;
        };
        let is_blamed = |it: Misses| blame(it) == worst || (round == ROUNDS && blame(it).0 > 0);
        for (at, &misses) in misses.iter().enumerate().filter(|(_, it)| is_blamed(**it)) {
            faults.add(ends[at].0, ends[at].1, no_route(&ends, at, misses, names));
        }
        let mut misses = misses.into_iter();
        ends.retain(|_| !misses.next().is_some_and(is_blamed));
    }
}

/// The positions in `ends` that each route of the one at `at` covers.
fn covered<'a>(ends: &'a Column, at: usize) -> Option<impl Iterator<Item = (usize, usize)> + 'a> {
    let below = |limit: u128| ends.partition_point(|(_, end)| end.address.to_bits() < limit);
    let up_to = |limit: u128| ends.partition_point(|(_, end)| end.address.to_bits() <= limit);
    let routes = ends[at].1.routes.as_ref()?;
    Some(routes.iter().map(move |&(first, last)| (below(first), up_to(last))))
}

fn misses(ends: &Column) -> Vec<Misses> {
    let mut misses = vec![Misses::default(); ends.len()];
    // How many more ends have a route to each position than to the one before it.
    let mut steps = vec![0_isize; ends.len() + 1];
    let mut known = 0;
    for (at, own) in misses.iter_mut().enumerate() {
        let Some(covered) = covered(ends, at) else { continue };
        let mut ranges: Vec<_> = covered.collect();
        if !ranges.iter().any(|&(start, end)| (start..end).contains(&at)) {
            ranges.push((at, at + 1));
        }
        known += 1;
        own.to = ends.len() - ranges.iter().map(|(start, end)| end - start).sum::<usize>();
        for (start, end) in ranges {
            steps[start] += 1;
            steps[end] -= 1;
        }
    }
    let mut reaching = 0;
    for (misses, step) in misses.iter_mut().zip(steps) {
        reaching += step;
        misses.from = known - reaching as usize;
    }
    misses
}

fn no_route(ends: &Column, at: usize, misses: Misses, names: &Names) -> Fault {
    let address = |at: usize| ends[at].1.address.to_canonical();
    let peers = count(ends.len() - 1, "peer");
    let (mut clauses, mut seen) = (Vec::new(), address(at).to_string());
    if misses.to > 0 {
        let mut ranges: Vec<_> = covered(ends, at).into_iter().flatten().collect();
        ranges.push((at, at + 1));
        ranges.sort_unstable();
        let past = |gap: usize, (start, end)| if start <= gap { gap.max(end) } else { gap };
        let gap = ranges.into_iter().fold(0, past);
        seen += &format!(", with no route to {} of {}", address(gap), names.one(ends[gap].0));
        clauses.push(format!("no route leads to {} of {peers}", misses.to));
    }
    if misses.from > 0 {
        clauses.push(format!("no route leads here from {} of {peers}", misses.from));
    }
    let advice = "Check the interface's address and prefix length against its peers'. Where they \
                  are right, add the routes between the rail's subnets, at both ends.";
    let (device, port) = ends[at].1.shape.name();
    Fault {
        code: CODE,
        what: format!("{}. UCX does not connect them.", clauses.join(", and ")),
        evidence: Some(Evidence::new(short_name(device, port), seen)),
        fix: Fix::advice(format!("{advice} {APART}")),
    }
}
