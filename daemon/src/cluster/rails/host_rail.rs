//! What is kept of one rail of one host. To save memory, identical configurations and route lists
//! are stored once.

use std::collections::HashSet;
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr};
use std::rc::Rc;

use ipnet::IpNet;
use itertools::Itertools;

use super::readdress::GidTable;
use crate::report::network::{Network, has_partitions, job_gid};
use crate::report::rail::{Choice, Gid, PKey, Rail, Transport};
use crate::report::{Code, Finding};

pub struct HostRail {
    /// The index of the host's target.
    pub host: usize,
    pub config: Rc<RailConfig>,
    /// The address in the GID that UCX uses. It is unspecified if `config.network` is unknown.
    pub address: IpAddr,
    /// The networks that UCX considers reachable from this rail, sorted and without overlaps.
    pub routes: Option<Rc<Vec<IpNet>>>,
    /// Kept only if commands could move the address to a lower GID index.
    pub gid_table: Option<Box<GidTable>>,
}

#[derive(PartialEq, Eq, Hash)]
pub struct RailConfig {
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
    /// The prefix length of the address that UCX uses.
    pub prefix_length: Option<u8>,
    pub has_one_ipv4: bool,
    pub ucx_pkey: Option<PKey>,
    pub nccl_partition: Option<u16>,
    /// The index and the partition of each P_Key, sorted.
    pub partitions: Option<Vec<(u32, u16)>>,
}

/// The GID that a job should be told to use.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum JobGid {
    /// The GID table could not be read, or the rail is not RoCE.
    Unknown,
    NoneRoutable,
    At {
        index: u32,
        is_ipv4: bool,
    },
}

#[derive(Default)]
pub struct Interner {
    configs: HashSet<Rc<RailConfig>>,
    routes: HashSet<Rc<Vec<IpNet>>>,
}

fn intern<T: Eq + Hash>(known: &mut HashSet<Rc<T>>, value: T) -> Rc<T> {
    known.get(&value).cloned().unwrap_or_else(|| {
        let value = Rc::new(value);
        known.insert(Rc::clone(&value));
        value
    })
}

impl HostRail {
    pub fn new(host: usize, rail: &Rail, findings: &[Finding], interner: &mut Interner) -> Self {
        let ucx_gid = rail.ucx.as_ref().and_then(|ucx| ucx.gid.as_ref());
        let for_jobs = job_gid(rail);
        let mut netdevs: Vec<String> =
            rail.netdev.iter().chain(for_jobs.and_then(|it| it.netdev.as_ref())).cloned().collect();
        netdevs.dedup();
        let pkey = |choice: &Option<Choice>| choice.as_ref()?.pkey.filter(|_| has_partitions(rail));
        let mut partitions: Option<Vec<_>> = (rail.pkeys.as_ref().filter(|_| has_partitions(rail)))
            .map(|all| all.iter().map(|it| (it.index, it.partition())).collect());
        partitions.iter_mut().for_each(|all| all.sort_unstable());
        // An MTU that the host already reports as wrong is left out of the comparison with peers.
        let has_wrong_mtu = findings.iter().any(|it| {
            it.code == Code::MtuDiffers
                && (it.device.as_ref(), it.port) == (Some(&rail.device), Some(rail.port))
        });
        let has_whole_table = |all: &Vec<Gid>| all.iter().all(|gid| gid.roce_version.is_some());
        let mut ipv4 = rail.gids.iter().flatten().map(Gid::ip).filter(IpAddr::is_ipv4);
        let config = RailConfig {
            device: rail.device.clone(),
            port: rail.port,
            transport: rail.transport,
            active: rail.active,
            mtu: rail.mtu.filter(|_| !has_wrong_mtu),
            netdev_mtu: rail.netdev_mtu,
            netdevs,
            job_gid: match (for_jobs, rail.transport, &rail.gids) {
                (Some(gid), ..) => JobGid::At { index: gid.index, is_ipv4: gid.is_ipv4() },
                (None, Transport::Roce, Some(all)) if has_whole_table(all) => JobGid::NoneRoutable,
                _ => JobGid::Unknown,
            },
            network: Network::of(rail),
            prefix_length: ucx_gid.and_then(|gid| gid.prefix_length),
            has_one_ipv4: ipv4.all_equal_value().is_ok(),
            ucx_pkey: pkey(&rail.ucx),
            nccl_partition: pkey(&rail.nccl).map(PKey::partition),
            partitions,
        };
        let routes = ucx_gid.filter(|gid| gid.is_routable()).and_then(|gid| routes(rail, gid));
        Self {
            host,
            config: intern(&mut interner.configs, config),
            address: ucx_gid.map_or(Ipv6Addr::UNSPECIFIED.into(), Gid::ip),
            routes: routes.map(|routes| intern(&mut interner.routes, routes)),
            gid_table: for_jobs.and_then(|gid| GidTable::of(rail, gid)).map(Box::new),
        }
    }

    pub fn name(&self) -> (&str, u32) {
        (&self.config.device, self.config.port)
    }
}

pub fn short_name(device: &str, port: u32) -> String {
    if port == 1 { device.into() } else { format!("{device}:{port}") }
}

/// The rail's routes of the same address family as `from`.
fn routes(rail: &Rail, from: &Gid) -> Option<Vec<IpNet>> {
    let parse = |route: &String| route.parse().ok().as_ref().map(IpNet::trunc);
    let mut routes: Vec<IpNet> = rail.routes.as_ref()?.iter().map(parse).collect::<Option<_>>()?;
    routes.retain(|route| route.addr().is_ipv4() == from.is_ipv4());
    // Two networks overlap only if one contains the other, and the larger one sorts first.
    routes.sort_unstable();
    routes.dedup_by(|inner, outer| outer.contains(&*inner));
    Some(routes)
}
