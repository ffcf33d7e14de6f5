//! Finds the IP addresses that several hosts have, and leaves out the reuse that is by design.

use std::collections::HashMap;
use std::net::IpAddr;

use itertools::Itertools;

use super::port_label;
use crate::node::rules::arp::FLUSH;
use crate::report::{Code, Finding};
use crate::text::{count, shell_word};

const MAX_HOLDERS_NAMED: usize = 4;

/// One address of one port.
#[derive(Clone, Copy)]
pub struct Held {
    pub ip: IpAddr,
    /// Two names or pods of one machine have the same number.
    pub machine: u32,
    /// The ports of one group are the same rail of peers.
    pub group: u32,
    /// Whether jobs use the address. Otherwise it is a further one, or is on another interface.
    pub is_used: bool,
}

/// A link-local address is unique only on its link, and ports often have the same one.
pub const fn must_be_unique(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_unicast_link_local(),
    }
}

/// Returns the positions in `all` of the holders of each duplicate address.
///
/// Two groups that have most of their addresses in common are separate networks with one numbering.
/// Unless `is_one_cluster`, a group that has most of its addresses twice is two clusters.
pub fn find(all: &[Held], is_one_cluster: bool) -> Vec<Vec<usize>> {
    let order = (0..all.len()).sorted_by_key(|&at| all[at].ip).collect_vec();
    let repeated = order.chunk_by(|&a, &b| all[a].ip == all[b].ip).filter(|it| it.len() > 1);
    // Two machines of each kind are enough to compare with, so a cloned address takes linear time.
    let examples = |holders: &[usize]| {
        let mut seen = HashMap::<_, usize>::new();
        let held = holders.iter().map(|&at| all[at]);
        let held = held.unique_by(|it| (it.machine, it.group, it.is_used)).filter(|it| {
            *seen.entry((it.group, it.is_used)).and_modify(|it| *it += 1).or_insert(1) <= 2
        });
        held.collect_vec()
    };
    let repeated = repeated.map(|holders| (holders, examples(holders))).collect_vec();
    let groups = |a: &Held, b: &Held| (a.group.min(b.group), a.group.max(b.group));
    let in_common = repeated.iter().flat_map(|(_, examples)| {
        let used = examples.iter().filter(|it| it.is_used);
        used.array_combinations().map(|[a, b]| groups(a, b)).unique()
    });
    let in_common = in_common.counts();
    let sizes = all.iter().filter(|it| it.is_used).counts_by(|it| it.group);
    let is_by_design = |(a, b): (u32, u32)| match in_common.get(&(a, b)) {
        None | Some(1) => false,
        Some(common) if a == b => !is_one_cluster && common * 4 > sizes[&a],
        Some(common) => common * 2 > sizes[&a].min(sizes[&b]),
    };
    let conflicts = |a: &Held, b: &Held| {
        a.machine != b.machine && (a.is_used || b.is_used) && !is_by_design(groups(a, b))
    };
    let holders = repeated.iter().map(|(holders, examples)| {
        let has_conflict = |&at: &usize| examples.iter().any(|it| conflicts(&all[at], it));
        holders.iter().copied().filter(has_conflict).collect_vec()
    });
    holders.filter(|it| !it.is_empty()).collect()
}

pub struct Holder<'a> {
    pub host: &'a str,
    /// `None` for an interface that is not the rail's.
    pub port: Option<String>,
    pub netdev: Option<&'a str>,
    pub prefix_length: Option<u8>,
    pub is_used: bool,
}

/// The fix has no commands, since each holder would be offered them. Its words name the host.
pub fn finding(ip: IpAddr, holders: &[Holder]) -> Finding {
    let place = |it: &Holder| {
        let netdev = it.netdev.unwrap_or("an interface");
        let port = it.port.as_ref().map_or(netdev.into(), |port| port_label(port, it.netdev));
        format!("{port} of {}", it.host)
    };
    let more = holders.len().saturating_sub(MAX_HOLDERS_NAMED);
    let places = holders.iter().take(MAX_HOLDERS_NAMED).map(place);
    let places = places.chain((more > 0).then(|| count(more, "more port"))).join(" and on ");
    let summary = format!(
        "{ip} is on {places}. These hosts cannot reach each other by it, and their peers may send \
         to the wrong one."
    );
    let cure = match holders.iter().filter(|it| !it.is_used).collect_vec()[..] {
        [&Holder { host, netdev: Some(netdev), prefix_length, .. }] if holders.len() == 2 => {
            let length = prefix_length.map_or(String::new(), |length| format!("/{length}"));
            format!(
                "Jobs on {host} use another address. If this one is a mistake, run `ip address \
                 del {ip}{length} dev {}` there, and correct the network's configuration.",
                shell_word(netdev)
            )
        }
        _ => "Leave the address to one of them, and give each other one its own.".into(),
    };
    let flush = if ip.is_ipv4() { FLUSH } else { "ip -6 neigh flush all" };
    Finding::new(Code::AddressDuplicate, summary)
        .with_advice(format!("{cure} Then run `{flush}` on their peers."))
}
