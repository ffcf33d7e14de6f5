//! What only the live kernel can tell of the rails' interfaces: prefixes and routes.

use std::collections::BTreeSet;

use rdma_health_probes::network::{self, Interface, MAX_ROUTES};

use super::timed_reader::TimedReader;
use crate::node::facts::Hardware;
use crate::report::rail::{Rail, Transport};

const SOURCE: &str = "rtnetlink";

fn netdevs(rail: &Rail) -> impl Iterator<Item = &String> {
    rail.netdev.iter().chain(rail.gids.iter().flatten().filter_map(|gid| gid.netdev.as_ref()))
}

/// What cannot be read stays unknown, and shows in the report's `sources`.
pub fn read(reader: &mut TimedReader, hardware: &mut Hardware) {
    let names: Vec<String> = hardware.rails.iter().flat_map(netdevs).cloned().collect();
    if names.is_empty() || !reader.roots.sysfs_is_live() {
        return;
    }
    let sources = reader.sources();
    let indexes = sources
        .read_part(SOURCE, "indexes", move |roots| network::with_uppers(&roots.sysfs, names));
    let Ok(indexes) = indexes.into_result() else { return };
    hardware.interfaces.indexes = indexes.values().copied().collect();

    let is_roce = |rail: &Rail| rail.transport == Transport::Roce;
    if !hardware.rails.iter().any(is_roce) {
        return;
    }
    let asked = hardware.interfaces.indexes.clone();
    let read = sources.read(SOURCE, move |_| network::interfaces(&asked));
    let Ok(interfaces) = read.into_result() else { return };
    let named = |name: &String| interfaces.get(indexes.get(name)?);
    for rail in hardware.rails.iter_mut().filter(|rail| is_roce(rail)) {
        rail.routes = routes(netdevs(rail).map(named));
        for gid in rail.gids.iter_mut().flatten() {
            let (ip, Some(netdev)) = (gid.ip(), &gid.netdev) else { continue };
            let Some(interface) = named(netdev) else { continue };
            gid.prefix_length = interface.addresses.get(&ip).copied();
            if interface.local.contains(&ip) {
                hardware.interfaces.local_addresses.insert((netdev.clone(), ip));
            }
        }
    }
}

/// Unknown unless there is an interface, and the routes of each are known.
fn routes<'a>(interfaces: impl Iterator<Item = Option<&'a Interface>>) -> Option<Vec<String>> {
    let mut all: Option<BTreeSet<_>> = None;
    for interface in interfaces {
        all.get_or_insert_default().extend(interface?.routes.as_ref()?);
    }
    let all = all.filter(|all| all.len() <= MAX_ROUTES)?;
    Some(all.into_iter().map(|(network, length)| format!("{network}/{length}")).collect())
}
