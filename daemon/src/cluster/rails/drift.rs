//! The MTU, GID index and P_Keys in which an end differs from the others of its rail.

use std::cmp::Reverse;

use super::end::{End, JobGid};
use super::{Column, Fault, Faults, Vote};
use crate::report::Code;
use crate::report::Fix;
use crate::report::rail::Transport;
use crate::text::shell_word;

pub fn judge(column: &Column, faults: &mut Faults) {
    mtu(column, faults);
    gid_index(column, faults);
    pkeys(column, faults);
}

/// Calls `fault` for each end whose value is known and is not the commonest.
fn each_odd<'a, T: Ord, R: Ord>(
    column: &Column<'a>,
    faults: &mut Faults,
    value: impl Fn(&'a End) -> Option<T>,
    rank: impl Fn(&T) -> R,
    mut fault: impl FnMut(&End, T, &Vote<T>) -> Option<Fault>,
) {
    let Some(vote) = Vote::among(column.iter().filter_map(|(_, end)| value(end)), rank) else {
        return;
    };
    for &(index, end) in column {
        let odd = value(end).filter(|it| *it != vote.winner);
        if let Some(fault) = odd.and_then(|odd| fault(end, odd, &vote)) {
            faults.add(index, end, fault);
        }
    }
}

/// Interfaces of 4200 and of 9000 bytes give RDMA the same MTU, and so do not differ.
fn mtu(column: &Column, faults: &mut Faults) {
    let mut peers_netdev_mtu = None;
    let fault = |end: &End, mtu: u32, usual: &Vote<u32>| {
        let is_roce = end.shape.transport == Transport::Roce;
        let wanted = *peers_netdev_mtu.get_or_insert_with(|| {
            let right = column.iter().filter(|(_, end)| end.shape.mtu == Some(usual.winner));
            let vote = Vote::among(right.filter_map(|it| it.1.shape.netdev_mtu), |&it| Reverse(it));
            vote.map(|vote| vote.winner)
        });
        let shown = |mtu: u32, netdev: Option<u32>| match netdev.filter(|_| is_roce) {
            Some(netdev) => format!("{mtu} (interface {netdev})"),
            None => mtu.to_string(),
        };
        let (own, theirs) = (shown(mtu, end.shape.netdev_mtu), shown(usual.winner, wanted));
        let what = format!("the RDMA MTU is {own}; {} {theirs}.", usual.peers_have());
        let fix = match wanted.filter(|_| is_roce && !end.shape.netdevs.is_empty()) {
            Some(wanted) => set_mtu(&end.shape.netdevs, wanted, mtu < usual.winner),
            None if is_roce => Fix::advice("Give the rail's interface its peers' MTU."),
            None => {
                Fix::advice("Check the MTU of the port, and of the switch port at its other end.")
            }
        };
        Some(Fault::new(Code::MtuUnlikePeers, what, fix))
    };
    each_odd(column, faults, |end| end.shape.mtu, |&mtu| mtu, fault);
}

/// Some drivers reset the link for a new MTU, and running jobs keep the old one.
fn set_mtu(netdevs: &[String], mtu: u32, is_raised: bool) -> Fix {
    let advice = if is_raised {
        "Raise the lower MTU, which the switch port must allow,"
    } else {
        "Raise the peers' MTU, or lower this one,"
    };
    let fix =
        Fix::advice(format!("{advice} while no job runs. Change the network's configuration too."));
    let commands = netdevs.iter().map(|it| format!("ip link set {} mtu {mtu}", shell_word(it)));
    commands.fold(fix, Fix::then_restart)
}

fn gid_index(column: &Column, faults: &mut Faults) {
    let index = |end: &End| match end.shape.job_gid {
        JobGid::At { index, .. } => Some(index),
        JobGid::Unknown | JobGid::NoneRoutable => None,
    };
    let fault = |end: &End, index: u32, usual: &Vote<u32>| {
        let what = format!(
            "the address is at GID index {index}; {} theirs at {}.",
            usual.peers_have(),
            usual.winner
        );
        let unset = "A job that sets NCCL_IB_GID_INDEX or UCX_IB_GID_INDEX gives all its hosts one \
                     index. Leave both unset (NCCL finds the index since 2.21), or";
        let moving = end.table.as_ref().zip(end.shape.netdevs.last());
        let fix = match moving.and_then(|(table, netdev)| table.commands(netdev, usual.winner)) {
            Some(restart) => {
                let advice = format!("{unset} add the addresses anew while no job runs.");
                Fix { restart, ..Fix::advice(advice) }
            }
            None => Fix::advice(format!(
                "{unset} give the interface the same kinds of address as its peers', in the same \
                 order, and bring it up anew while no job runs."
            )),
        };
        Some(Fault::new(Code::GidIndexUnlikePeers, what, fix))
    };
    each_odd(column, faults, index, |&index| Reverse(index), fault);
}

/// NCCL_IB_PKEY is an index, so the order of the table matters. A further key harms nobody.
fn pkeys(column: &Column, faults: &mut Faults) {
    const CODE: Code = Code::PkeyUnlikePeers;
    type Keys<'a> = &'a [(u32, u16)];
    let lacking = |_: &End, own: Keys, usual: &Vote<Keys>| {
        let (index, key) = usual.winner.iter().find(|it| own.binary_search(it).is_err())?;
        let here = own.iter().find(|it| it.0 == *index);
        let here = here.map_or("is empty".into(), |(_, key)| format!("is partition {key:#06x}"));
        let what = format!("P_Key index {index} {here}; {} {key:#06x} there.", usual.peers_have());
        let advice =
            "Give the port its peers' partitions in the subnet manager, in the same order.";
        Some(Fault::new(CODE, what, Fix::advice(advice)))
    };
    each_odd(column, faults, |end| end.shape.partitions.as_deref(), |keys| keys.len(), lacking);

    let chosen = |_: &End, own: u16, usual: &Vote<u16>| {
        let (peers, theirs) = (usual.peers_have(), usual.winner);
        let what = format!("NCCL has a P_Key of partition {own:#06x} here; {peers} {theirs:#06x}.");
        let advice = "NCCL_IB_PKEY in /etc/nccl.conf must lead to one partition on all hosts.";
        Some(Fault::new(CODE, what, Fix::advice(advice)))
    };
    each_odd(column, faults, |end| end.shape.nccl_partition, |_| (), chosen);
}
