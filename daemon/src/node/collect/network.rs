//! What only the live kernel can tell of the rails' interfaces: prefixes and routes.

use std::collections::BTreeSet;

use rdma_health_probes::network::{self, Interface, MAX_ROUTES};

use super::TimedReader;
use crate::node::facts::Interfaces;
use crate::node::facts::reading::Reading;
use crate::report::rail::{Rail, Transport};

const SOURCE: &str = "rtnetlink";

fn netdevs(rail: &Rail) -> impl Iterator<Item = &String> {
    rail.netdev.iter().chain(rail.gids.iter().flatten().filter_map(|gid| gid.netdev.as_ref()))
}

/// Sets the `routes` of each RoCE rail, and the prefix length of its GIDs. After a fault these stay
/// `None`, which means unknown.
pub fn add(reader: &mut TimedReader, mut rails: Vec<Rail>) -> (Vec<Rail>, Interfaces) {
    let mut found = Interfaces::default();
    let names: Vec<String> = rails.iter().flat_map(netdevs).cloned().collect();
    if names.is_empty() || !reader.roots.sysfs_is_live() {
        return (rails, found);
    }
    let sources = reader.sources();
    let indexes =
        sources.read_part(SOURCE, "indexes", move |it| network::with_uppers(&it.sysfs, names));
    let Reading::Value(indexes) = indexes else { return (rails, found) };
    found.indexes = indexes.values().copied().collect();

    let is_roce = |rail: &Rail| rail.transport == Transport::Roce;
    if !rails.iter().any(is_roce) {
        return (rails, found);
    }
    let asked = found.indexes.clone();
    let interfaces = sources.read(SOURCE, move |_| network::interfaces(&asked));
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
    }
    (rails, found)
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
