//! What is kept of one host's rail. All but its address is shared with the ends that are like it.

use std::collections::HashSet;
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};
use std::rc::Rc;

use super::readdress::Table;
use crate::report::network::{Network, has_partitions, job_gid};
use crate::report::rail::{Choice, Gid, PKey, Rail, Transport};
use crate::report::{Code, Finding};

pub struct End {
    pub shape: Rc<Shape>,
    /// Of the GID that UCX takes. Unspecified where `shape.network` is unknown.
    pub address: Ipv6Addr,
    /// The addresses that UCX takes for reachable from here: sorted, and apart from each other.
    pub routes: Option<Rc<Vec<Span>>>,
    /// Only where the address could have a lower index.
    pub table: Option<Box<Table>>,
}

/// The first and the last address of a network, as in a GID.
pub type Span = (u128, u128);

#[derive(PartialEq, Eq, Hash)]
pub struct Shape {
    pub device: String,
    pub port: u32,
    pub transport: Transport,
    pub active: bool,
    pub mtu: Option<u32>,
    pub netdev_mtu: Option<u32>,
    /// The rail's interface, and then the VLAN or bond above it that has the address.
    pub netdevs: Vec<String>,
    pub job_gid: JobGid,
    pub network: Option<Network>,
    pub ucx_pkey: Option<PKey>,
    pub nccl_partition: Option<u16>,
    /// The index and the partition of each P_Key.
    pub partitions: Option<Vec<(u32, u16)>>,
}

/// The GID that a job should be told to use.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum JobGid {
    /// Also where the rail is not RoCE.
    Unknown,
    NoneRoutable,
    At {
        index: u32,
        is_ipv4: bool,
    },
}

#[derive(Default)]
pub struct Pool {
    shapes: HashSet<Rc<Shape>>,
    routes: HashSet<Rc<Vec<Span>>>,
}

fn shared<T: Eq + Hash>(pool: &mut HashSet<Rc<T>>, value: T) -> Rc<T> {
    pool.get(&value).cloned().unwrap_or_else(|| {
        let value = Rc::new(value);
        pool.insert(Rc::clone(&value));
        value
    })
}

impl End {
    pub fn new(rail: &Rail, findings: &[Finding], pool: &mut Pool) -> Self {
        let ucx_gid = rail.ucx.as_ref().and_then(|ucx| ucx.gid.as_ref());
        let for_jobs = job_gid(rail);
        let mut netdevs: Vec<String> =
            rail.netdev.iter().chain(for_jobs.and_then(|it| it.netdev.as_ref())).cloned().collect();
        netdevs.dedup();
        let pkey = |choice: &Option<Choice>| choice.as_ref()?.pkey.filter(|_| has_partitions(rail));
        let partitions = rail.pkeys.as_ref().filter(|_| has_partitions(rail));
        // An MTU that the host itself calls wrong has its fix already, and is no model for a peer.
        let is_disowned = findings.iter().any(|it| {
            it.code == Code::MtuDiffers
                && (it.device.as_ref(), it.port) == (Some(&rail.device), Some(rail.port))
        });
        let shape = Shape {
            device: rail.device.clone(),
            port: rail.port,
            transport: rail.transport,
            active: rail.active,
            mtu: rail.mtu.filter(|_| !is_disowned),
            netdev_mtu: rail.netdev_mtu,
            netdevs,
            job_gid: match for_jobs {
                Some(gid) => JobGid::At { index: gid.index, is_ipv4: gid.is_ipv4() },
                None if rail.transport == Transport::Roce && has_whole_table(rail) => {
                    JobGid::NoneRoutable
                }
                None => JobGid::Unknown,
            },
            network: Network::of(rail),
            ucx_pkey: pkey(&rail.ucx),
            nccl_partition: pkey(&rail.nccl).map(PKey::partition),
            partitions: partitions.map(|all| {
                let mut all: Vec<_> = all.iter().map(|it| (it.index, it.partition())).collect();
                all.sort_unstable();
                all
            }),
        };
        let routes = ucx_gid.filter(|gid| gid.is_routable()).and_then(|gid| routes(rail, gid));
        Self {
            shape: shared(&mut pool.shapes, shape),
            address: ucx_gid.map_or(Ipv6Addr::UNSPECIFIED, |gid| gid.address),
            routes: routes.map(|routes| shared(&mut pool.routes, routes)),
            table: for_jobs.and_then(|gid| Table::of(rail, gid)).map(Box::new),
        }
    }
}

impl Shape {
    pub fn name(&self) -> (&str, u32) {
        (&self.device, self.port)
    }
}

pub fn short_name(device: &str, port: u32) -> String {
    if port == 1 { device.into() } else { format!("{device}:{port}") }
}

fn has_whole_table(rail: &Rail) -> bool {
    rail.gids.as_ref().is_some_and(|all| all.iter().all(|gid| gid.roce_version.is_some()))
}

fn routes(rail: &Rail, from: &Gid) -> Option<Vec<Span>> {
    let mut spans = Vec::new();
    for route in rail.routes.as_ref()? {
        let (address, length) = network(route)?;
        if address.is_ipv4() == from.is_ipv4() {
            spans.push(span(address, length)?);
        }
    }
    // Two networks are either apart, or one holds the other.
    spans.sort_unstable_by_key(|&(first, last)| (first, std::cmp::Reverse(last)));
    spans.dedup_by(|inner, outer| inner.1 <= outer.1);
    Some(spans)
}

/// Reads `10.0.0.0/16`.
pub fn network(text: &str) -> Option<(IpAddr, u8)> {
    let (address, length) = text.split_once('/')?;
    address.parse().ok().zip(length.parse().ok())
}

pub fn span(address: IpAddr, prefix_length: u8) -> Option<Span> {
    let (bits, width) = match address {
        IpAddr::V4(address) => (address.to_ipv6_mapped().to_bits(), 32_u32),
        IpAddr::V6(address) => (address.to_bits(), 128),
    };
    let own = u128::MAX.unbounded_shr(128 - width.checked_sub(prefix_length.into())?);
    Some((bits & !own, bits | own))
}
