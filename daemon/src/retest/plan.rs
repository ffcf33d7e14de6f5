//! Chooses the hosts to retest, and the peers of each. Pure.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use itertools::Itertools;

use crate::preflight::Scope;
use crate::preflight::results::Pairs;
use crate::preflight::ssh;
use crate::preflight::switches::SwitchNames;
use crate::report::code::TrafficTest;
use crate::report::notice::PortBlame;
use crate::report::rail::{Rail, Transport};
use crate::report::{Report, Role, Status};

/// Two peers that reach each other locate a fault. A third lets one of them be bad or absent.
const PEERS: usize = 3;

/// What is kept of a host's report.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// The name under which the host was asked, which ssh gets too.
    pub name: String,
    pub switches: SwitchNames,
    pub blames: Vec<PortBlame>,
    /// No process holds one of its RDMA devices.
    pub is_idle: bool,
    /// Nothing but a blame speaks against the host as a peer.
    pub is_fit: bool,
    /// The host's cluster and class.
    kind: [Option<String>; 2],
    rails: Vec<Network>,
}

/// What decides which ports a rail can reach.
#[derive(Clone, Debug, Default)]
struct Network {
    transport: Transport,
    /// On InfiniBand, the subnet's prefix.
    prefix: Option<u64>,
    address: Option<IpAddr>,
    routes: Option<Vec<IpNet>>,
}

impl Network {
    fn of(rail: &Rail) -> Self {
        let prefix = |address: Ipv6Addr| (address.to_bits() >> 64) as u64;
        let first = rail.gid(0).filter(|_| rail.transport == Transport::Infiniband);
        let parsed = |all: &Vec<String>| all.iter().map(|it| it.parse().ok()).collect();
        Self {
            transport: rail.transport,
            prefix: first.map(|gid| prefix(gid.address)),
            address: rail.routable_gid().map(|gid| gid.ip()),
            routes: rail.routes.as_ref().and_then(parsed),
        }
    }

    /// False only if the two are known to be on different fabrics.
    fn may_reach(&self, other: &Self) -> bool {
        let is_routed = |(routes, address): (&Vec<IpNet>, IpAddr)| {
            routes.is_empty() || routes.iter().any(|it| it.contains(&address))
        };
        self.transport == other.transport
            && self.prefix.zip(other.prefix).is_none_or(|(own, theirs)| own == theirs)
            && self.routes.as_ref().zip(other.address).is_none_or(is_routed)
    }
}

impl Node {
    pub fn new(name: String, switches: SwitchNames, report: &Report) -> Self {
        let is_blame = |it: &&crate::report::Finding| it.code.traffic_test().is_some();
        let others = report.findings.iter().filter(|it| !is_blame(it));
        let is_sound =
            others.clone().all(|it| !it.fails_node()) && report.status != Status::Unknown;
        Self {
            name,
            switches,
            blames: report.blames.clone(),
            is_idle: report.job_count == Some(0),
            is_fit: is_sound
                && report.mute.is_none()
                && report.roles != [Role::Submit]
                && report.rails().iter().all(|rail| rail.active),
            kind: [report.cluster.clone(), report.class.clone()],
            rails: report.rails().iter().map(Network::of).collect(),
        }
    }

    pub fn is_confirmed(&self) -> bool {
        self.blames.iter().any(|blame| blame.confirmed)
    }

    fn is_like(&self, other: &Self) -> bool {
        let is_matched = |own: &Network| other.rails.iter().any(|it| own.may_reach(it));
        self.kind == other.kind
            && self.rails.len() == other.rails.len()
            && self.rails.iter().all(is_matched)
    }

    fn needs(&self, test: TrafficTest) -> bool {
        self.blames.iter().any(|blame| blame.code.traffic_test() == Some(test))
    }
}

/// One run, which tests its first host.
#[derive(Debug)]
pub struct Retest {
    /// The indexes of the tested node and of its peers.
    pub nodes: Vec<usize>,
    pub hosts: Vec<ssh::Host>,
    pub scope: Scope,
    pub with_gpu: bool,
}

/// The indexes of the nodes to test. Those that may be out of service come first.
pub fn subjects(nodes: &[Node]) -> Vec<usize> {
    let blamed = nodes.iter().positions(|node| !node.blames.is_empty());
    blamed.sorted_by_key(|&at| !nodes[at].is_confirmed()).collect()
}

/// `nodes` are in the order of their hostlist, in which neighbours tend to share a switch. Returns
/// `None` if the subject has no peer.
pub fn retest(nodes: &[Node], subject: usize) -> Option<Retest> {
    let own = &nodes[subject];
    let shares_leaf = |at: usize| !own.switches.is_empty() && nodes[at].switches == own.switches;
    let alike = (0..nodes.len()).filter(|&at| at != subject && own.is_like(&nodes[at]));
    // Any user can have a host suspected, so such a host still serves if there is no other.
    let ranked = alike.filter(|&at| nodes[at].is_fit).sorted_by_key(|&at| {
        let node = &nodes[at];
        let doubt = (node.is_confirmed(), !node.blames.is_empty());
        (doubt, !node.is_idle, !shares_leaf(at), at.abs_diff(subject))
    });
    let ranked = ranked.collect_vec();
    // Only another host on the same leaf can tell a bad port from a bad switch.
    let witness = ranked.iter().copied().find(|&at| shares_leaf(at));
    let others = ranked.into_iter().filter(|&at| Some(at) != witness && !nodes[at].is_confirmed());
    let chosen = [subject].into_iter().chain(witness).chain(others).take(1 + PEERS).collect_vec();

    // Where no other host has the leaf, a fault of the leaf is one of this host alone.
    let has_own_leaf = !(0..nodes.len()).any(|at| at != subject && shares_leaf(at));
    let host = |&at: &usize| ssh::Host {
        name: nodes[at].name.clone(),
        switches: if has_own_leaf { SwitchNames::default() } else { nodes[at].switches.clone() },
    };
    // A measurement would disturb a running job, and be disturbed by it.
    let are_idle = chosen.iter().all(|&at| nodes[at].is_idle);
    let with_bandwidth = own.needs(TrafficTest::Speed) && are_idle;
    let floor = own.blames.iter().filter_map(|blame| blame.min_gbps).reduce(f32::max);
    let min_gbps = floor.filter(|_| with_bandwidth);
    (chosen.len() > 1).then(|| Retest {
        hosts: chosen.iter().map(host).collect(),
        scope: Scope { pairs: Pairs::All, with_bandwidth, min_gbps, ..Scope::default() },
        with_gpu: own.needs(TrafficTest::Gpu) && are_idle,
        nodes: chosen,
    })
}
