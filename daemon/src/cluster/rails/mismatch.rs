//! The ways in which a rail can differ from its peers, and the findings that are made of them.

use super::host_rail::{HostRail, short_name};
use crate::cluster::vote::Majority;
use crate::report::network::Network;
use crate::report::rail::Transport;
use crate::report::{Code, Evidence, Finding, Fix};
use crate::text::count;

/// A finding describes at most this many mismatches, and only names the rails that have others.
const MAX_DESCRIBED: usize = 2;

/// Where a variant has two values, the first is the rail's own and the second is its peers'.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mismatch {
    Transport(Transport, Transport),
    UcxPartition(u16, u16),
    Network(Network, Network),
    /// UCX uses this P_Key of a limited member, and so do some peers.
    LimitedMember(u16),
    /// The rail has no route `to` this many peers, and there is no route to it `from` this many.
    NoRoute {
        to: usize,
        from: usize,
    },
    /// Each value is the RDMA MTU and, on RoCE, the MTU of the interface.
    Mtu((u32, Option<u32>), (u32, Option<u32>)),
    GidIndex(u32, u32),
    /// The partition at one index of the P_Key table.
    PkeyEntry {
        index: u32,
        own: Option<u16>,
        usual: u16,
    },
    NcclPartition(u16, u16),
}

impl Mismatch {
    pub const fn code(self) -> Code {
        match self {
            Self::Mtu(..) => Code::MtuUnlikePeers,
            Self::GidIndex(..) => Code::GidIndexUnlikePeers,
            Self::PkeyEntry { .. } | Self::NcclPartition(..) => Code::PkeyUnlikePeers,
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

    /// What hosts must share to have the same fault. They may lack routes to more or fewer peers.
    pub fn identity(&self) -> (String, Mismatch) {
        let mismatch = match self.mismatch {
            Mismatch::NoRoute { to, from } => {
                Mismatch::NoRoute { to: to.min(1), from: from.min(1) }
            }
            other => other,
        };
        (self.rail_name(), mismatch)
    }

    fn rail_name(&self) -> String {
        short_name(&self.rail.config.device, self.rail.config.port)
    }

    fn describe(&self) -> String {
        let peers = count(self.peers.count, "peer");
        let tie = if self.peers.is_tied { "there is no majority, and " } else { "" };
        let have = format!("{tie}{peers} {}", if self.peers.count == 1 { "has" } else { "have" });
        let ucx = |values: [String; 2]| {
            let [own, usual] = values;
            format!("UCX has {own} here; {have} {usual}. It does not connect the two.")
        };
        match self.mismatch {
            Mismatch::Transport(own, usual) => {
                ucx([own, usual].map(|it| format!("the transport {it}")))
            }
            Mismatch::UcxPartition(own, usual) => {
                ucx([own, usual].map(|it| format!("a P_Key of partition {it:#06x}")))
            }
            Mismatch::Network(own, usual) => ucx([own.describe(), usual.describe()]),
            Mismatch::LimitedMember(key) => format!(
                "UCX has the limited P_Key {key:#06x} here and on {peers}. Two limited members \
                 cannot talk."
            ),
            Mismatch::NoRoute { to, from } => {
                let clauses = [("to", to), ("here from", from)].into_iter().filter(|it| it.1 > 0);
                let clauses =
                    clauses.map(|(way, n)| format!("no route leads {way} {n} of {peers}"));
                format!("{}. UCX does not connect them.", Vec::from_iter(clauses).join(", and "))
            }
            Mismatch::Mtu(own, usual) => {
                let [own, usual] = [own, usual].map(|(mtu, netdev)| {
                    netdev.map_or(mtu.to_string(), |netdev| format!("{mtu} (interface {netdev})"))
                });
                format!("the RDMA MTU is {own}; {have} {usual}.")
            }
            Mismatch::GidIndex(own, usual) => {
                format!("the address is at GID index {own}; {have} theirs at {usual}.")
            }
            Mismatch::PkeyEntry { index, own, usual } => {
                let own = own.map_or("empty".into(), |key| format!("partition {key:#06x}"));
                format!("P_Key index {index} is {own}; {have} {usual:#06x} there.")
            }
            Mismatch::NcclPartition(own, usual) => {
                format!("NCCL has a P_Key of partition {own:#06x} here; {have} {usual:#06x}.")
            }
        }
    }

    /// Some drivers reset the link for a new MTU, and running jobs keep the old MTU or address.
    /// That is why the advice for these says "while no job runs".
    fn advice(&self) -> [&'static str; 2] {
        const OWN_CLASS: &str = "If these hosts never share a job, give them a class of their own.";
        const PERSIST: &str = "Change the network's configuration too.";
        const ONE_INDEX: &str = "A job that sets NCCL_IB_GID_INDEX or UCX_IB_GID_INDEX uses one \
            index on all its hosts. Leave both unset (NCCL finds the index since 2.21), or";
        let (has_commands, is_roce) =
            (!self.commands.is_empty(), self.rail.config.transport == Transport::Roce);
        let advice = match self.mismatch {
            Mismatch::Transport(..) => {
                "Set the port to its peers' link type, or correct the list of rails."
            }
            Mismatch::UcxPartition(..) => {
                "Give the port its peers' partitions in the subnet manager, or set UCX_IB_PKEY to \
                 a partition that all hosts have."
            }
            Mismatch::Network(_, Network::Subnet(_) | Network::Flid) => {
                "Check that the cable goes to the same fabric as its peers', and the subnet \
                 manager's subnet_prefix."
            }
            Mismatch::Network(..) => {
                "Give the interface an address of its peers' family, and check UCX_IB_GID_INDEX \
                 in ucx.conf."
            }
            Mismatch::LimitedMember(_) => {
                "Make the ports full members of the partition in the subnet manager."
            }
            Mismatch::NoRoute { .. } => {
                "Check the interface's address and prefix length against its peers'. If they are \
                 right, add the routes between the rail's subnets, at both ends."
            }
            Mismatch::Mtu(own, usual) if has_commands && own.0 < usual.0 => {
                "Raise the lower MTU, which the switch port must allow, while no job runs."
            }
            Mismatch::Mtu(..) if has_commands => {
                "Raise the peers' MTU, or lower this one, while no job runs."
            }
            Mismatch::Mtu(..) if is_roce => "Give the rail's interface its peers' MTU.",
            Mismatch::Mtu(..) => {
                "Check the MTU of the port, and of the switch port at its other end."
            }
            Mismatch::GidIndex(..) if has_commands => "add the addresses again while no job runs.",
            Mismatch::GidIndex(..) => {
                "give the interface the same kinds of address as its peers', in the same order, \
                 and bring it up again while no job runs."
            }
            Mismatch::PkeyEntry { .. } => {
                "Give the port its peers' partitions in the subnet manager, in the same order."
            }
            Mismatch::NcclPartition(..) => {
                "NCCL_IB_PKEY in /etc/nccl.conf must select the same partition on all hosts."
            }
        };
        match self.mismatch {
            Mismatch::GidIndex(..) => [ONE_INDEX, advice],
            Mismatch::Mtu(..) if has_commands => [advice, PERSIST],
            Mismatch::LimitedMember(_) => [advice, ""],
            _ if self.mismatch.code() == Code::RailsUnreachable => [advice, OWN_CLASS],
            _ => [advice, ""],
        }
    }
}

/// Makes one finding of all the faults of one host that have the same code.
pub fn finding(faults: &[RailFault]) -> Finding {
    let (mut described, mut others) = (Vec::<(&RailFault, Vec<String>)>::new(), Vec::new());
    let mut advice = Vec::new();
    for fault in faults {
        let is_same = |it: &RailFault| (it.mismatch, it.peers) == (fault.mismatch, fault.peers);
        match described.iter().position(|it| is_same(it.0)) {
            Some(at) => described[at].1.push(fault.rail_name()),
            None if described.len() < MAX_DESCRIBED => {
                described.push((fault, vec![fault.rail_name()]))
            }
            None => others.push(fault.rail_name()),
        }
        // Advice that several rails share is printed once.
        advice.extend(Some(fault.advice()).filter(|it| !advice.contains(it)));
    }
    let sentences =
        described.iter().map(|(it, on)| format!("{}: {}", on.join(", "), it.describe()));
    let more = (!others.is_empty()).then(|| format!("Also {}.", others.join(", ")));
    let advice: Vec<_> = advice.into_iter().flatten().filter(|it| !it.is_empty()).collect();
    let restart = faults.iter().flat_map(|fault| fault.commands.clone()).collect();
    let finding =
        Finding::new(faults[0].mismatch.code(), Vec::from_iter(sentences.chain(more)).join(" "))
            .with_evidence(faults.iter().filter_map(|it| it.evidence.clone()).take(MAX_DESCRIBED))
            .with_fix(Fix { restart, ..Fix::advice(advice.join(" ")) });
    let (device, port) = faults[0].rail.name();
    let is_of_one_rail = faults.iter().all(|fault| fault.rail.name() == (device, port));
    if is_of_one_rail { finding.for_device(device).for_port(port) } else { finding }
}
