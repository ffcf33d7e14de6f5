//! Finds the values of NCCL's and UCX's variables that are right on every host of a class.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::host_rail::{JobGid, short_name};
use super::{Class, rail_names};
use crate::cluster::builder::HostNames;
use crate::cluster::view::{Libraries, Peers, Variable};
use crate::cluster::vote;
use crate::report::rail::Transport;

/// Returns `None` if no host has an InfiniBand or RoCE rail, since only these need the variables.
pub fn of(peers: Peers, class: &Class, names: &HostNames) -> Option<Libraries> {
    let transports: BTreeSet<_> =
        class.hosts.values().flatten().map(|it| it.config.transport).collect();
    if !transports.contains(&Transport::Infiniband) && !transports.contains(&Transport::Roce) {
        return None;
    }
    let devices = devices(class, names);
    let for_nccl = match transports.iter().next_tuple() {
        Some((one, other)) => {
            Err(format!("the rails mix {one} and {other}, and NCCL takes one kind"))
        }
        // Without the `=`, NCCL matches prefixes, and mlx5_1 would select mlx5_10 too.
        None => devices.clone().map(|list| format!("={list}")),
    };
    let gid_index = if transports.contains(&Transport::Roce) {
        gid_index(class, names)
    } else {
        Err("InfiniBand needs none".into())
    };
    let variable = |(name, result): (&'static str, Result<String, String>)| {
        (name, Variable { value: result.clone().ok(), why_none: result.err() })
    };
    let variables =
        [("NCCL_IB_HCA", for_nccl), ("NCCL_IB_GID_INDEX", gid_index), ("UCX_NET_DEVICES", devices)];
    Some(Libraries {
        peers,
        hosts: names.of(class.hosts.keys().copied().collect()),
        unknown: names.of(class.unknown.clone()),
        variables: variables.map(variable).into(),
    })
}

fn devices(class: &Class, names: &HostNames) -> Result<String, String> {
    let usual = vote::commonest(class.hosts.values().map(|it| (rail_names(it), 1)), Vec::len);
    let usual = usual.map(|it| it.0).unwrap_or_default();
    let odd = class.hosts.iter().filter(|it| rail_names(it.1) != usual).map(|it| *it.0);
    let odd = names.of(odd.collect());
    if !odd.0.is_empty() {
        return Err(format!("the rails have other names on {}", odd.folded()));
    }
    // The value must be safe to paste into a shell, and into nccl.conf, which has no quoting.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    if let Some((device, _)) = usual.iter().find(|(device, _)| !device.chars().all(is_plain)) {
        return Err(format!("the name {device:?} has characters that the list cannot hold"));
    }
    Ok(usual.iter().map(|(device, port)| format!("{device}:{port}")).join(","))
}

fn gid_index(class: &Class, names: &HostNames) -> Result<String, String> {
    let active = class.hosts.values().flatten().filter(|rail| rail.config.active);
    let mut found = BTreeMap::<JobGid, (Vec<usize>, BTreeSet<_>)>::new();
    for rail in active.filter(|rail| rail.config.transport == Transport::Roce) {
        let (members, rails) = found.entry(rail.config.job_gid).or_default();
        members.push(rail.host);
        rails.insert(rail.name());
    }
    let mut found: Vec<_> = found.into_iter().collect();
    found.sort_by_key(|(_, (members, _))| std::cmp::Reverse(members.len()));
    let is_dual = [true, false].iter().all(|family| {
        found.iter().any(|it| matches!(it.0, JobGid::At { is_ipv4, .. } if is_ipv4 == *family))
    });
    let words = |gid: &JobGid| match gid {
        JobGid::At { index, is_ipv4: false } if is_dual => format!("IPv6 at {index}"),
        JobGid::At { index, .. } => format!("the address at {index}"),
        JobGid::NoneRoutable => "no routable address".into(),
        JobGid::Unknown => "GIDs that could not be read".into(),
    };
    match &found[..] {
        [] => Err("no rail is active".into()),
        [(JobGid::At { index, .. }, _)] => Ok(index.to_string()),
        [(only, _)] => Err(format!("the rails have {}", words(only))),
        [(usual, _), (odd, (members, rails)), more @ ..] => {
            let rails = rails.iter().map(|&(it, port)| short_name(it, port)).join(", ");
            let hosts = names.of(members.clone()).folded();
            let more = if more.is_empty() { "" } else { ", and others differ again" };
            let (usual, odd) = (words(usual), words(odd));
            Err(format!("some rails have {usual}, but there is {odd} on {rails} of {hosts}{more}"))
        }
    }
}
