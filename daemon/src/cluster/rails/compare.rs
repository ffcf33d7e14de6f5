//! Finds the hosts on which a rail differs from the commonest configuration among its peers.
//!
//! The transport, the partition and the network must agree for UCX to connect two ports: see
//! uct_ib_iface_dev_addr_is_reachable in its ib_iface.c.

use std::cmp::Reverse;

use super::host_rail::{JobGid, RailConfig};
use super::mismatch::{Mismatch, RailFault};
use super::{PeerRails, routes};
use crate::cluster::builder::HostNames;
use crate::cluster::vote::{self, Majority};
use crate::report::rail::Transport;
use crate::text::shell_word;

/// A rail that has the wrong transport or partition is left out of all later comparisons.
pub fn faults<'a>(mut rails: PeerRails<'a>, names: &HostNames) -> Vec<RailFault<'a>> {
    let transport = |it: &RailConfig| Some(it.transport).filter(|it| *it != Transport::Other);
    let mut faults = take_odd(&mut rails, transport, Mismatch::Transport);
    let partition = |it: &RailConfig| it.ucx_pkey.map(|pkey| pkey.partition());
    faults.extend(take_odd(&mut rails, partition, Mismatch::UcxPartition));
    // A rail that seems to be on the wrong network often just has its GID at the wrong index. So it
    // stays in `rails` for the comparison of GID indices, which can offer a fix.
    let mut same_network = rails.clone();
    faults.extend(take_odd(&mut same_network, |it| it.network, Mismatch::Network));
    faults.extend(limited_members(&same_network));
    faults.extend(routes::faults(same_network, names));
    faults.into_iter().chain(mtu(&rails)).chain(gid_index(&rails)).chain(pkeys(&rails)).collect()
}

/// Makes a fault for each rail whose `value` is known and is not the commonest. `mismatch` gets
/// the rail's own value and the commonest. `rank` breaks a tie.
fn odd<'a, T: Ord + Copy, R: Ord>(
    rails: &PeerRails<'a>,
    value: impl Fn(&'a RailConfig) -> Option<T>,
    rank: impl Fn(&T) -> R,
    mismatch: impl Fn(T, T) -> Option<Mismatch>,
) -> Vec<RailFault<'a>> {
    let values = rails.iter().filter_map(|&rail| Some((rail, value(&rail.config)?)));
    let Some((usual, peers)) = vote::commonest(values.clone().map(|it| (it.1, 1)), rank) else {
        return Vec::new();
    };
    let odd = values.filter(|it| it.1 != usual);
    odd.filter_map(|(rail, own)| Some(RailFault::new(rail, mismatch(own, usual)?, peers))).collect()
}

/// Like [`odd`], and also removes the faulty rails from `rails`.
fn take_odd<'a, T: Ord + Copy>(
    rails: &mut PeerRails<'a>,
    value: impl Fn(&'a RailConfig) -> Option<T>,
    mismatch: fn(T, T) -> Mismatch,
) -> Vec<RailFault<'a>> {
    let faults = odd(rails, value, |&it| it, |own, usual| Some(mismatch(own, usual)));
    let mut faulty = faults.iter().peekable();
    rails.retain(|&rail| faulty.next_if(|fault| std::ptr::eq(fault.rail, rail)).is_none());
    faults
}

/// Two limited members of a partition cannot talk to each other.
fn limited_members<'a>(rails: &PeerRails<'a>) -> Vec<RailFault<'a>> {
    let keys = rails.iter().filter_map(|&rail| Some((rail, rail.config.ucx_pkey?)));
    let limited = keys.filter(|(_, pkey)| !pkey.is_full_member());
    let others = Majority { count: limited.clone().count().saturating_sub(1), is_tied: false };
    let limited = limited.filter(|_| others.count > 0);
    limited
        .map(|(rail, it)| RailFault::new(rail, Mismatch::LimitedMember(it.key), others))
        .collect()
}

/// Compares the RDMA MTU and not the interface's, because interfaces of 4200 and of 9000 bytes
/// both give RDMA an MTU of 4096.
fn mtu<'a>(rails: &PeerRails<'a>) -> Vec<RailFault<'a>> {
    let mismatch = |own, usual| Some(Mismatch::Mtu((own, None), (usual, None)));
    let mut faults = odd(rails, |it| it.mtu, |&mtu| mtu, mismatch);
    let Some(Mismatch::Mtu(_, (usual, _))) = faults.first().map(|it| it.mismatch) else {
        return faults;
    };
    let right = rails.iter().filter(|rail| rail.config.mtu == Some(usual));
    let votes = right.filter_map(|rail| Some((rail.config.netdev_mtu?, 1)));
    let wanted = vote::commonest(votes, |&mtu| Reverse(mtu)).map(|it| it.0);
    for RailFault { rail, mismatch, commands, .. } in &mut faults {
        if let (Transport::Roce, Mismatch::Mtu(own, usual)) = (rail.config.transport, mismatch) {
            (own.1, usual.1) = (rail.config.netdev_mtu, wanted);
            let set = |it: &String| Some(format!("ip link set {} mtu {}", shell_word(it), wanted?));
            commands.extend(rail.config.netdevs.iter().filter_map(set));
        }
    }
    faults
}

fn gid_index<'a>(rails: &PeerRails<'a>) -> Vec<RailFault<'a>> {
    let index = |config: &RailConfig| match config.job_gid {
        JobGid::At { index, .. } => Some(index),
        JobGid::Unknown | JobGid::NoneRoutable => None,
    };
    let mut faults = odd(rails, index, |&it| Reverse(it), |a, b| Some(Mismatch::GidIndex(a, b)));
    for RailFault { rail, mismatch, commands, .. } in &mut faults {
        if let Mismatch::GidIndex(_, usual) = *mismatch
            && let Some((table, netdev)) = rail.gid_table.as_ref().zip(rail.config.netdevs.last())
        {
            *commands = table.commands(netdev, usual).unwrap_or_default();
        }
    }
    faults
}

/// NCCL_IB_PKEY is an index, so the order of the P_Key table matters. An extra key does no harm.
fn pkeys<'a>(rails: &PeerRails<'a>) -> Vec<RailFault<'a>> {
    let missing = |own: &[(u32, u16)], usual: &[(u32, u16)]| {
        let &(index, usual) = usual.iter().find(|it| own.binary_search(it).is_err())?;
        let own = own.iter().find(|it| it.0 == index).map(|it| it.1);
        Some(Mismatch::PkeyEntry(index, own, usual))
    };
    let mut faults = odd(rails, |it| it.partitions.as_deref(), |keys| keys.len(), missing);
    let chosen = |own, usual| Some(Mismatch::NcclPartition(own, usual));
    faults.extend(odd(rails, |it| it.nccl_partition, |_| (), chosen));
    faults
}
