//! The ways in which a rail can differ from its peers, and the findings that are made of them.

use itertools::Itertools;

use self::Mismatch::*;
use super::host_rail::{HostRail, short_name};
use crate::cluster::vote::Majority;
use crate::report::{Code, Evidence, Finding, Fix, network, rail};
use crate::text::count;

/// A finding describes at most this many mismatches, and only names the rails that have others.
const MAX_DESCRIBED: usize = 2;

/// Unless a variant says otherwise, it has the rail's own value and then that of its peers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mismatch {
    Transport(rail::Transport, rail::Transport),
    UcxPartition(u16, u16),
    Network(network::Network, network::Network),
    /// The P_Key that UCX uses. It gives only limited membership, here and on some peers.
    LimitedMember(u16),
    /// To how many peers the rail has no route, and how many peers have no route to the rail.
    NoRoute(usize, usize),
    /// Each value is the RDMA MTU and, on RoCE, the MTU of the interface.
    Mtu((u32, Option<u32>), (u32, Option<u32>)),
    GidIndex(u32, u32),
    /// An index of the P_Key table, and the rail's own and its peers' partition at that index.
    PkeyEntry(u32, Option<u16>, u16),
    NcclPartition(u16, u16),
}

impl Mismatch {
    pub const fn code(self) -> Code {
        match self {
            Self::Mtu(..) => Code::MtuUnlikePeers,
            Self::GidIndex(..) => Code::GidIndexUnlikePeers,
            Self::PkeyEntry(..) | Self::NcclPartition(..) => Code::PkeyUnlikePeers,
            _ => Code::RailsUnreachable,
        }
    }
}

pub struct RailFault<'a> {
    pub rail: &'a HostRail,
    pub mismatch: Mismatch,
    /// The peers with which the rail was compared.
    pub peers: Majority,
    pub evidence: Option<Evidence>,
    /// The commands that mend the rail. They disturb running jobs.
    pub commands: Vec<String>,
}

impl<'a> RailFault<'a> {
    pub const fn new(rail: &'a HostRail, mismatch: Mismatch, peers: Majority) -> Self {
        Self { rail, mismatch, peers, evidence: None, commands: Vec::new() }
    }

    /// The rail's name and mismatch, by which hosts are merged. Peer counts are cut to 0 or 1.
    pub fn identity(&self) -> (String, Mismatch) {
        match self.mismatch {
            NoRoute(to, from) => (self.rail_name(), NoRoute(to.min(1), from.min(1))),
            other => (self.rail_name(), other),
        }
    }

    fn rail_name(&self) -> String {
        short_name(&self.rail.config.device, self.rail.config.port)
    }

    fn describe(&self) -> String {
        let peers = count(self.peers.count, "peer");
        let tie = if self.peers.is_tied { "there is no majority, and " } else { "" };
        let have = format!("{tie}{peers} {}", if self.peers.count == 1 { "has" } else { "have" });
        let ucx = |[own, usual]: [String; 2]| {
            format!("UCX has {own} here; {have} {usual}. It does not connect the two.")
        };
        match self.mismatch {
            Transport(own, usual) => ucx([own, usual].map(|it| format!("the transport {it}"))),
            UcxPartition(own, usual) => {
                ucx([own, usual].map(|it| format!("a P_Key of partition {it:#06x}")))
            }
            Network(own, usual) => ucx([own.describe(), usual.describe()]),
            LimitedMember(key) => format!(
                "UCX has the limited P_Key {key:#06x} here and on {peers}. Two limited members \
                 cannot talk."
            ),
            NoRoute(to, from) => {
                let ways = [("to", to), ("here from", from)].into_iter().filter(|it| it.1 > 0);
                let mut clauses =
                    ways.map(|(way, n)| format!("no route leads {way} {n} of {peers}"));
                format!("{}. UCX does not connect them.", clauses.join(", and "))
            }
            Mtu(own, usual) => {
                let [own, usual] = [own, usual].map(|(mtu, netdev)| {
                    netdev.map_or(mtu.to_string(), |netdev| format!("{mtu} (interface {netdev})"))
                });
                format!("the RDMA MTU is {own}; {have} {usual}.")
            }
            GidIndex(own, usual) => {
                format!("the address is at GID index {own}; {have} theirs at {usual}.")
            }
            PkeyEntry(index, own, usual) => {
                let own = own.map_or("empty".into(), |key| format!("partition {key:#06x}"));
                format!("P_Key index {index} is {own}; {have} {usual:#06x} there.")
            }
            NcclPartition(own, usual) => {
                format!("NCCL has a P_Key of partition {own:#06x} here; {have} {usual:#06x}.")
            }
        }
    }

    /// Returns the advice as separate sentences, so that one shared by several rails prints once.
    fn advice(&self) -> &'static [&'static str] {
        const OWN_CLASS: &str = "If these hosts never share a job, give them a class of their own.";
        const PERSIST: &str = "Change the network's configuration too.";
        const ONE_INDEX: &str = "A job that sets NCCL_IB_GID_INDEX or UCX_IB_GID_INDEX uses one \
            index on all its hosts. Leave both unset (NCCL finds the index since 2.21).";
        let has_commands = !self.commands.is_empty();
        match self.mismatch {
            Transport(..) => {
                &["Set the port to its peers' link type, or correct the list of rails.", OWN_CLASS]
            }
            UcxPartition(..) => &[
                "Give the port its peers' partitions in the subnet manager, or set UCX_IB_PKEY to \
                 a partition that all hosts have.",
                OWN_CLASS,
            ],
            Network(_, network::Network::Subnet(_) | network::Network::Flid) => &[
                "Check that the cable goes to the same fabric as its peers', and the subnet \
                 manager's subnet_prefix.",
                OWN_CLASS,
            ],
            Network(..) => &[
                "Give the interface an address of its peers' family, and check UCX_IB_GID_INDEX \
                 in ucx.conf.",
                OWN_CLASS,
            ],
            LimitedMember(_) => {
                &["Make the ports full members of the partition in the subnet manager."]
            }
            NoRoute(..) => &[
                "Check the interface's address and prefix length against its peers'. If they are \
                 right, add the routes between the rail's subnets, at both ends.",
                OWN_CLASS,
            ],
            // Some drivers reset the link for a new MTU, and running jobs keep the old MTU.
            Mtu(own, usual) if has_commands && own.0 < usual.0 => &[
                "Raise the lower MTU, which the switch port must allow, while no job runs.",
                PERSIST,
            ],
            Mtu(..) if has_commands => {
                &["Raise the peers' MTU, or lower this one, while no job runs.", PERSIST]
            }
            Mtu(..) if self.rail.config.transport == rail::Transport::Roce => {
                &["Give the rail's interface its peers' MTU."]
            }
            Mtu(..) => &["Check the MTU of the port, and of the switch port at its other end."],
            GidIndex(..) if has_commands => {
                &[ONE_INDEX, "Or add the addresses again while no job runs."]
            }
            GidIndex(..) => &[
                ONE_INDEX,
                "Or give the interface the same kinds of address as its peers', in the same \
                 order, and bring it up again while no job runs.",
            ],
            PkeyEntry(..) => {
                &["Give the port its peers' partitions in the subnet manager, in the same order."]
            }
            NcclPartition(..) => {
                &["NCCL_IB_PKEY in /etc/nccl.conf must select the same partition on all hosts."]
            }
        }
    }
}

/// Makes one finding of all the faults of one host that have the same code.
pub fn finding(faults: &[RailFault]) -> Finding {
    let (mut described, mut others) = (Vec::<(&RailFault, String)>::new(), Vec::new());
    for fault in faults {
        let is_same = |it: &RailFault| (it.mismatch, it.peers) == (fault.mismatch, fault.peers);
        match described.iter().position(|it| is_same(it.0)) {
            Some(at) => described[at].1 += &format!(", {}", fault.rail_name()),
            None if described.len() < MAX_DESCRIBED => described.push((fault, fault.rail_name())),
            None => others.push(fault.rail_name()),
        }
    }
    let advice = faults.iter().flat_map(RailFault::advice).unique().join(" ");
    let restart = faults.iter().flat_map(|it| &it.commands).cloned().collect();
    let sentences = described.iter().map(|(fault, on)| format!("{on}: {}", fault.describe()));
    let more = (!others.is_empty()).then(|| format!("Also {}.", others.join(", ")));
    let finding = Finding::new(faults[0].mismatch.code(), sentences.chain(more).join(" "))
        .with_evidence(faults.iter().filter_map(|it| it.evidence.clone()).take(MAX_DESCRIBED))
        .with_fix(Fix { restart, ..Fix::advice(advice) });
    let (device, port) = faults[0].rail.name();
    let is_of_one_rail = faults.iter().all(|fault| fault.rail.name() == (device, port));
    if is_of_one_rail { finding.for_device(device).for_port(port) } else { finding }
}
