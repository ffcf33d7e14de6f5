//! Which ports of different hosts are meant to reach each other.
//!
//! Ports of one transport are matched by their network where that tells them apart, else by their
//! name, else by their order. So rails that are isolated by design are never paired.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use crate::preflight::results::{End, Examination, JobPort};
use crate::report::Status;
use crate::report::rail::Transport;

pub struct Arrangement {
    pub rails: Vec<String>,
    /// One for each port of each host, by host name: neighbours by name mostly share a switch.
    pub ends: Vec<End>,
    /// Each end's place among the ports of its rank.
    pub places: Vec<u8>,
}

/// A subnet, and on InfiniBand a partition.
type Network = (Transport, u128, Option<u16>);

fn network(port: &JobPort) -> Option<Network> {
    let route = port.route.as_ref()?;
    let length = match (port.transport, route.gid.prefix_length) {
        (Transport::Roce, _) if route.gid.is_link_local() => return None,
        (Transport::Roce, length) => u32::from(length?) + if route.gid.is_ipv4() { 96 } else { 0 },
        _ => 64,
    };
    let subnet = route.address().to_bits().checked_shr(128u32.saturating_sub(length))?;
    Some((port.transport, subnet, route.pkey.map(|key| key.partition())))
}

pub fn name(port: &JobPort) -> String {
    match port.port {
        1 => port.device.clone(),
        number => format!("{}:{number}", port.device),
    }
}

#[derive(Clone, Copy)]
struct Candidate<'a> {
    rank: u32,
    place: u8,
    port: &'a JobPort,
}

/// Of several ranks on a port, one speaks for it: one that can send, and by preference one whose
/// GID is in doubt.
fn by_host(ranks: &[Option<Examination>]) -> Vec<Vec<Candidate<'_>>> {
    let mut hosts = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for (rank, examination) in (0..).zip(ranks) {
        let Some(Examination { host, status, ports, .. }) = examination else { continue };
        for (place, port) in (0..=u8::MAX).zip(ports) {
            let is_usual = port.route.as_ref().is_some_and(|it| it.better_gid_index.is_none());
            let demerit = (port.route.is_none(), *status == Status::Fail, is_usual);
            let ports = hosts.entry((host.len(), host)).or_default();
            let key = (port.device.len(), &port.device, port.port);
            ports.entry(key).or_default().push((demerit, Candidate { rank, place, port }));
        }
    }
    let best = |all: Vec<_>| all.into_iter().min_by_key(|it: &(_, _)| it.0).map(|it| it.1);
    hosts.into_values().map(|ports| ports.into_values().filter_map(best).collect()).collect()
}

#[derive(Default)]
struct Rails {
    known: Vec<(Transport, String)>,
    /// `None` for a network in which several rails lie.
    by_network: HashMap<Network, Option<usize>>,
}

impl Rails {
    fn place(&mut self, ports: &[Candidate]) -> Vec<usize> {
        let networks: Vec<_> = ports.iter().map(|it| network(it.port)).collect();
        let is_sole =
            |network: &Network| networks.iter().flatten().filter(|it| *it == network).count() == 1;
        let telling: Vec<_> = networks.iter().map(|network| network.filter(is_sole)).collect();
        let mut chosen = vec![None; ports.len()];
        for pass in 0..3 {
            for (index, Candidate { port, .. }) in ports.iter().enumerate() {
                let own_name = name(port);
                let fits = |&rail: &usize| match pass {
                    0 => telling[index].and_then(|it| *self.by_network.get(&it)?) == Some(rail),
                    1 => self.known[rail].1 == own_name,
                    _ => true,
                };
                let is_free = |rail: &usize| {
                    self.known[*rail].0 == port.transport && !chosen.contains(&Some(*rail))
                };
                chosen[index] =
                    chosen[index].or_else(|| (0..self.known.len()).filter(fits).find(is_free));
            }
        }
        let settle = |((chosen, candidate), network): ((Option<usize>, &Candidate), _)| {
            let rail = chosen.unwrap_or_else(|| {
                self.known.push((candidate.port.transport, name(candidate.port)));
                self.known.len() - 1
            });
            if let Some(network) = network {
                let known = self.by_network.entry(network).or_insert(Some(rail));
                *known = known.filter(|&known| known == rail);
            }
            rail
        };
        chosen.into_iter().zip(ports).zip(telling).map(settle).collect()
    }

    /// Two rails may have been named on hosts that order their devices differently.
    fn into_names(self) -> Vec<String> {
        let mut seen = HashMap::<String, u32>::new();
        let distinct = |(_, name): (_, String)| match *seen
            .entry(name.clone())
            .and_modify(|it| *it += 1)
            .or_insert(1)
        {
            1 => name,
            count => format!("{name}#{count}"),
        };
        self.known.into_iter().map(distinct).collect()
    }
}

pub fn arrange(ranks: &[Option<Examination>]) -> Arrangement {
    let hosts = by_host(ranks);
    let layout = |ports: &[Candidate]| ports.iter().map(|it| name(it.port)).collect::<Vec<_>>();
    let mut counts = HashMap::<_, usize>::new();
    hosts.iter().for_each(|ports| *counts.entry(layout(ports)).or_default() += 1);
    // The commonest layout goes first, and so names the rails.
    let mut order: Vec<usize> = (0..hosts.len()).collect();
    order.sort_by_cached_key(|&host| Reverse((counts[&layout(&hosts[host])], hosts[host].len())));
    let (mut rails, mut placed) = (Rails::default(), vec![Vec::new(); hosts.len()]);
    for host in order {
        placed[host] = rails.place(&hosts[host]);
    }
    let end = |(it, rail): (&Candidate, usize)| {
        (
            End { rank: it.rank, rail: rail as u32, port: it.port.clone(), ..End::default() },
            it.place,
        )
    };
    let (ends, places) = hosts.iter().flatten().zip(placed.into_iter().flatten()).map(end).unzip();
    Arrangement { rails: rails.into_names(), ends, places }
}
