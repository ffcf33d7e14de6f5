//! What only the live kernel can tell of the rails' interfaces: prefixes, routes and ARP.

use std::collections::BTreeSet;

use itertools::Itertools;
use rdma_health_probes::network::arp::{self, Subnets};
use rdma_health_probes::network::{self, Interface, MAX_ROUTES};

use super::TimedReader;
use crate::node::facts::Interfaces;
use crate::node::facts::reading::{Partial, Reading};
use crate::report::rail::{OtherAddress, Rail, Transport};

const SOURCE: &str = "rtnetlink";
const ARP: &str = "arp";

fn netdevs(rail: &Rail) -> impl Iterator<Item = &String> {
    rail.netdev.iter().chain(rail.gids.iter().flatten().filter_map(|gid| gid.netdev.as_ref()))
}

/// Sets the `routes` of each RoCE rail, and the prefix length of its GIDs. After a fault these stay
/// `None`, which means unknown.
pub fn add(reader: &mut TimedReader, mut rails: Vec<Rail>) -> (Vec<Rail>, Interfaces) {
    let mut found = Interfaces::default();
    let names: Vec<String> = rails.iter().flat_map(netdevs).cloned().collect();
    if names.is_empty() {
        return (rails, found);
    }
    if !reader.roots.sysfs_is_live() {
        if arp::is_saved(&reader.roots.sysfs) {
            found.shared = reader.sources().read(ARP, |it| arp::saved(&it.sysfs)).into();
        } else if reader.roots_agree() {
            found.shared = from_saved_procfs(reader, &rails);
        }
        return (rails, found);
    }
    let sources = reader.sources();
    let indexes =
        sources.read_part(SOURCE, "indexes", move |it| network::with_uppers(&it.sysfs, names));
    // Without the prefixes, it is unknown whether a host's several rails share a subnet.
    let with_ipv4 = rails.iter().filter_map(|rail| rail.routable_gid().filter(|it| it.is_ipv4()));
    let may_share = !with_ipv4.map(|gid| &gid.netdev).all_equal();
    found.shared.gap = indexes.fault().filter(|_| may_share).cloned();
    let Reading::Value(indexes) = indexes else { return (rails, found) };
    found.indexes = indexes.values().copied().collect();

    let is_roce = |rail: &Rail| rail.transport == Transport::Roce;
    if !rails.iter().any(is_roce) {
        return (rails, found);
    }
    let asked = found.indexes.clone();
    let interfaces = sources.read(SOURCE, move |_| network::interfaces(&asked));
    found.shared.gap = interfaces.fault().filter(|_| may_share).cloned();
    let Reading::Value(interfaces) = interfaces else { return (rails, found) };
    let named = |name: &String| interfaces.get(indexes.get(name)?);
    for rail in rails.iter_mut().filter(|rail| is_roce(rail)) {
        rail.routes = routes(netdevs(rail).map(named));
        for gid in rail.gids.iter_mut().flatten() {
            let (ip, Some(netdev)) = (gid.ip(), &gid.netdev) else { continue };
            let Some(interface) = named(netdev) else { continue };
            gid.prefix_length = interface.addresses.get(&ip).copied();
            if interface.local.contains(&ip) {
                found.local_addresses.insert((netdev.clone(), ip));
            }
        }
        // Each library's choice holds a copy of its GID, which was made before this was known.
        for chosen in rail.nccl.iter_mut().chain(&mut rail.ucx).filter_map(|it| it.gid.as_mut()) {
            let listed = rail.gids.iter().flatten().find(|gid| gid.index == chosen.index);
            chosen.prefix_length = listed.and_then(|gid| gid.prefix_length);
        }
    }
    let shared: BTreeSet<_> = interfaces.into_values().flat_map(|it| it.shared).collect();
    if !shared.is_empty() {
        found.shared = sources.read(ARP, move |it| arp::read(&it.procfs, &shared)).into();
        for rail in &mut rails {
            rail.other_addresses = other_addresses(rail, &found.shared, &found.indexes);
        }
    }
    (rails, found)
}

fn from_saved_procfs(reader: &mut TimedReader, rails: &[Rail]) -> Partial<Subnets> {
    let gids = rails.iter().filter(|rail| rail.active).filter_map(Rail::routable_gid);
    let addresses: BTreeSet<_> =
        gids.filter_map(|gid| gid.netdev.clone().zip(gid.address.to_ipv4_mapped())).collect();
    if addresses.len() < 2 {
        return Partial::default();
    }
    reader.sources().read(ARP, move |it| arp::from_procfs(&it.procfs, &addresses)).into()
}

/// The addresses in the rail's subnets that are on none of the rails' interfaces, and in its VRF.
fn other_addresses(rail: &Rail, shared: &Subnets, of_rails: &BTreeSet<u32>) -> Vec<OtherAddress> {
    let others = shared.addresses.iter().filter(|it| !of_rails.contains(&it.interface));
    let others = others.filter_map(|other| {
        let (address, interface) = (other.ip.into(), shared.interfaces.get(&other.interface)?);
        let mut gids = rail.gids.iter().flatten();
        let gid = gids.find(|gid| gid.subnet().is_some_and(|it| it.contains(&address)))?;
        let own = shared.interfaces.values().find(|it| Some(&it.name) == gid.netdev.as_ref())?;
        let (netdev, prefix_length) = (interface.name.clone(), Some(other.prefix_length));
        (own.master == interface.master).then_some(OtherAddress { address, prefix_length, netdev })
    });
    others.collect()
}

/// The routes of all these interfaces. `None` if there is no interface, or if the routes of
/// any are unknown.
fn routes<'a>(interfaces: impl Iterator<Item = Option<&'a Interface>>) -> Option<Vec<String>> {
    let mut all: Option<BTreeSet<_>> = None;
    for interface in interfaces {
        all.get_or_insert_default().extend(interface?.routes.as_ref()?);
    }
    let all = all.filter(|all| all.len() <= MAX_ROUTES)?;
    Some(all.into_iter().map(|(network, length)| format!("{network}/{length}")).collect())
}
