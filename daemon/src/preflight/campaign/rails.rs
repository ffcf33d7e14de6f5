//! Sorts the hosts' ports into rails: sets of ports that are meant to reach each other.
//!
//! Ports of one transport are matched by their network where that tells them apart, else by their
//! name, else by their order. So rails that are isolated by design are never paired.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use ipnet::IpNet;
use itertools::Itertools;

use crate::preflight::results::{Endpoint, Examination, JobPort, Route};
use crate::report::Status;
use crate::report::rail::Transport;

/// Identifies a port's network: its transport, its subnet and, on InfiniBand, its P_Key.
type Network = (Transport, IpNet, Option<u16>);

fn network(port: &JobPort) -> Option<Network> {
    let Route { gid, pkey, .. } = port.route.as_ref()?;
    let subnet = match port.transport {
        Transport::Roce => gid.subnet().filter(|_| !gid.is_link_local())?,
        _ => IpNet::new(gid.address.into(), 64).ok()?.trunc(),
    };
    Some((port.transport, subnet, pkey.map(|key| key.partition())))
}

/// Returns each host's endpoints. Of the ranks that share a port, only one tests it. We prefer a
/// rank that can send, then one that has not failed, then one with a suspect GID, to expose it.
fn by_host(ranks: &[Option<Examination>]) -> Vec<Vec<Endpoint>> {
    let mut hosts = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (rank, examination) in (0..).zip(ranks) {
        let Some(Examination { host, status, ports, .. }) = examination else { continue };
        for (index, port) in (0..=u8::MAX).zip(ports) {
            let has_best_gid = port.route.as_ref().is_some_and(|it| it.better_gid_index.is_none());
            let penalty = (port.route.is_none(), *status == Status::Fail, has_best_gid);
            // Shorter names sort first, so that n9 comes before n10.
            let ports = hosts.entry((host.len(), host)).or_default();
            let best = ports.entry((port.device.len(), &port.device, port.port));
            let best = best.or_insert((penalty, rank, index, port));
            if penalty < best.0 {
                *best = (penalty, rank, index, port);
            }
        }
    }
    let end = |(_, rank, port_index, port): (_, u32, u8, &JobPort)| Endpoint {
        rank,
        port: port.clone(),
        port_index,
        ..Endpoint::default()
    };
    hosts.into_values().map(|ports| ports.into_values().map(end).collect()).collect()
}

#[derive(Default)]
struct Rails {
    known: Vec<(Transport, String)>,
    /// The rail on each network, or `None` if several rails share that network.
    by_network: HashMap<Network, Option<usize>>,
}

impl Rails {
    /// Puts each of one host's endpoints on a different rail, and adds rails where none is free.
    fn assign(&mut self, ends: &mut [Endpoint]) {
        let all: Vec<_> = ends.iter().map(|it| network(&it.port)).collect();
        let is_unique = |own: &Network| all.iter().flatten().filter(|it| *it == own).count() == 1;
        let networks: Vec<_> = all.iter().map(|network| network.filter(is_unique)).collect();
        let mut chosen = vec![None; ends.len()];
        // The three passes match by network, by name, and by order.
        for pass in 0..3 {
            for (index, Endpoint { port, .. }) in ends.iter().enumerate() {
                let name = port.name();
                let fits = |&rail: &usize| match pass {
                    _ if self.known[rail].0 != port.transport || chosen.contains(&Some(rail)) => {
                        false
                    }
                    0 => networks[index].and_then(|it| *self.by_network.get(&it)?) == Some(rail),
                    1 => self.known[rail].1 == name,
                    _ => true,
                };
                chosen[index] = chosen[index].or_else(|| (0..self.known.len()).find(fits));
            }
        }
        for ((end, chosen), network) in ends.iter_mut().zip(chosen).zip(networks) {
            let rail = chosen.unwrap_or(self.known.len());
            self.known.extend(chosen.is_none().then(|| (end.port.transport, end.port.name())));
            if let Some(network) = network {
                self.by_network.entry(network).or_insert(Some(rail)).take_if(|it| *it != rail);
            }
            end.rail = rail as u32;
        }
    }

    /// Hosts that order their devices differently can give two rails one name, so `#2` is added.
    fn into_names(self) -> Vec<String> {
        let mut seen = HashMap::<String, u32>::new();
        let distinct = |(_, name): (_, String)| {
            let count = seen.entry(name.clone()).and_modify(|it| *it += 1).or_insert(1);
            if *count == 1 { name } else { format!("{name}#{count}") }
        };
        self.known.into_iter().map(distinct).collect()
    }
}

/// Returns the rails' names, and an endpoint for each port of each host. The endpoints are in the
/// order of their hosts' names, since hosts with neighbouring names mostly share a switch.
pub fn arrange(ranks: &[Option<Examination>]) -> (Vec<String>, Vec<Endpoint>) {
    let (mut hosts, mut rails) = (by_host(ranks), Rails::default());
    let layout = |ends: &[Endpoint]| ends.iter().map(|it| it.port.name()).collect::<Vec<_>>();
    let counts = hosts.iter().counts_by(|ends| layout(ends));
    // A rail is named after its first port, so hosts with the commonest port names go first.
    let order =
        hosts.iter_mut().sorted_by_cached_key(|it| Reverse((counts[&layout(it)], it.len())));
    order.for_each(|ends| rails.assign(ends));
    (rails.into_names(), hosts.into_iter().flatten().collect())
}
