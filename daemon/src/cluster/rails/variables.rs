//! The libraries' variables that hold on every host of a class.

use std::collections::{BTreeMap, BTreeSet};

use super::end::{JobGid, short_name};
use super::{Class, Host, Vote};
use crate::cluster::summary::Names;
use crate::cluster::view::{Libraries, Peers, Variable};
use crate::report::rail::Transport;

/// `None` where no host has a rail that NCCL and UCX drive through verbs.
pub fn of(peers: Peers, Class { hosts, unknown }: Class, names: &Names) -> Option<Libraries> {
    let ends = hosts.iter().flat_map(|host| &host.ends);
    let transports: BTreeSet<_> = ends.map(|end| end.shape.transport).collect();
    if !transports.contains(&Transport::Infiniband) && !transports.contains(&Transport::Roce) {
        return None;
    }
    let devices = devices(&hosts, names);
    let for_nccl = match &transports.iter().collect::<Vec<_>>()[..] {
        [one, other, ..] => {
            Err(format!("the rails mix {one} and {other}, and NCCL takes one kind"))
        }
        // Without `=`, mlx5_1 would stand for mlx5_10 too.
        _ => devices.clone().map(|list| format!("={list}")),
    };
    let gid_index = if transports.contains(&Transport::Roce) {
        gid_index(&hosts, names)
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
        hosts: names.of(hosts.iter().map(|host| host.index).collect()),
        unknown: names.of(unknown),
        variables: variables.map(variable).into(),
    })
}

fn devices(hosts: &[Host], names: &Names) -> Result<String, String> {
    let usual = Vote::among(hosts.iter().map(Host::rail_names), Vec::len);
    let usual = usual.map(|vote| vote.winner).unwrap_or_default();
    let odd = hosts.iter().filter(|host| host.rail_names() != usual).map(|host| host.index);
    let odd = names.of(odd.collect());
    if !odd.0.is_empty() {
        return Err(format!("the rails have other names on {}", odd.folded()));
    }
    // The value is for pasting, into a shell or into a file that knows no quotes.
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    if let Some((device, _)) = usual.iter().find(|(device, _)| !device.chars().all(is_plain)) {
        return Err(format!("the name {device:?} cannot stand in a list"));
    }
    Ok(usual.iter().map(|(device, port)| format!("{device}:{port}")).collect::<Vec<_>>().join(","))
}

fn gid_index(hosts: &[Host], names: &Names) -> Result<String, String> {
    let ends = hosts.iter().flat_map(|host| host.ends.iter().map(|end| (host.index, &end.shape)));
    let mut found = BTreeMap::<JobGid, (Vec<usize>, BTreeSet<_>)>::new();
    for (index, shape) in ends.filter(|it| it.1.active && it.1.transport == Transport::Roce) {
        let (members, rails) = found.entry(shape.job_gid).or_default();
        members.push(index);
        rails.insert(shape.name());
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
            let rails: Vec<_> = rails.iter().map(|&(it, port)| short_name(it, port)).collect();
            let (rails, hosts) = (rails.join(", "), names.of(members.clone()).folded());
            let more = if more.is_empty() { "" } else { ", and others differ again" };
            let (usual, odd) = (words(usual), words(odd));
            Err(format!("some rails have {usual}, but there is {odd} on {rails} of {hosts}{more}"))
        }
    }
}
