//! Sorts the hosts' ports into rails: sets of ports that the job's library connects to each other.
//!
//! NCCL gives each GPU its nearest cards and orders both by PCI address, so it joins each host's
//! first port to the others' first, whatever their names and subnets. We do the same. Where a host
//! lacks a card or has one more, subnets, slots and names tell which, so that its other ports keep
//! their rails. Only a library that looks at addresses has its ports matched by subnet first.

mod align;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use ipnet::IpNet;
use itertools::Itertools;

use self::align::align;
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

/// A device's place in its host's order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Place<'a> {
    /// The address, after its length, since a domain may have more than four digits.
    Pci(usize, &'a str),
    /// Devices without a PCI parent come last, as libibverbs lists them: ncclIbCompareDevs.
    Listed(u32),
    Unknown,
}

fn place(port: &JobPort) -> Place<'_> {
    match (&port.pci_address, port.kernel_index) {
        (Some(address), _) => Place::Pci(address.len(), address),
        (None, Some(index)) => Place::Listed(index),
        (None, None) => Place::Unknown,
    }
}

/// Returns each host's endpoints, in the library's order. Of the ranks that share a port, only one
/// tests it. We prefer a rank that can send, then one that has not failed, then one with a suspect
/// GID, to expose it.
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
    let hosts = hosts.into_values().map(|ports| ports.into_values().map(end).collect_vec());
    let in_order = |mut ends: Vec<Endpoint>| {
        ends.sort_by(|a, b| place(&a.port).cmp(&place(&b.port)));
        ends
    };
    hosts.map(in_order).collect()
}

/// The network of each port, unless another port of the host is on it too.
fn own_networks<'a>(ports: impl Iterator<Item = &'a JobPort>) -> Vec<Option<Network>> {
    let all: Vec<_> = ports.map(network).collect();
    let is_unique = |own: &Network| all.iter().flatten().filter(|it| *it == own).count() == 1;
    all.iter().map(|network| network.filter(is_unique)).collect()
}

/// How many leading bits two RoCE addresses share. Routed rails mostly have a block each.
fn shared_bits(ports: [&JobPort; 2]) -> u32 {
    let routable = |port: &JobPort| {
        let gid = &port.route.as_ref()?.gid;
        gid.is_routable().then(|| gid.address.to_bits())
    };
    routable(ports[0]).zip(routable(ports[1])).map_or(0, |(a, b)| (a ^ b).leading_zeros())
}

/// The PCI bus. Pods get different virtual functions of a card, and these share its bus.
fn bus(port: &JobPort) -> Option<&str> {
    Some(port.pci_address.as_ref()?.rsplit_once(':')?.0)
}

struct Rail {
    /// The first port that was put on the rail.
    model: JobPort,
    /// Whether the rail is one of the first host's that had ports of its transport.
    is_usual: bool,
}

#[derive(Default)]
struct Rails {
    known: Vec<Rail>,
    /// The rail on which each network was first seen.
    by_network: HashMap<Network, usize>,
}

/// The search for the rails of one host's ports of one transport.
struct Matching<'a> {
    known: &'a [Rail],
    ports: Vec<&'a JobPort>,
    /// For each port, the rail that its network belongs to.
    by_network: Vec<Option<usize>>,
    chosen: Vec<Option<usize>>,
}

impl Matching<'_> {
    fn is_free(&self, rail: usize) -> bool {
        self.known[rail].model.transport == self.ports[0].transport
            && !self.chosen.contains(&Some(rail))
    }

    /// The signs that a port belongs to a rail, with the most telling first.
    fn likeness(&self, index: usize, rail: usize) -> [u32; 5] {
        let (port, model) = (self.ports[index], &self.known[rail].model);
        [
            (self.by_network[index] == Some(rail)).into(),
            (port.pci_address.is_some() && port.pci_address == model.pci_address).into(),
            (bus(port).is_some() && bus(port) == bus(model)).into(),
            shared_bits([port, model]),
            ((&port.device, port.port) == (&model.device, model.port)).into(),
        ]
    }

    /// Gives each port that has no rail yet the first free one that `fits`.
    fn take(&mut self, fits: impl Fn(&Self, usize, usize) -> bool) {
        for index in 0..self.ports.len() {
            let suits = |&rail: &usize| self.is_free(rail) && fits(self, index, rail);
            self.chosen[index] = self.chosen[index].or_else(|| (0..self.known.len()).find(suits));
        }
    }

    /// Puts as many ports as possible on the usual rails, keeping the order of both.
    fn take_in_order(&mut self) {
        let is_open =
            |&it: &usize| self.chosen[it].is_none() && place(self.ports[it]) != Place::Unknown;
        let ports = (0..self.ports.len()).filter(is_open).collect_vec();
        let is_open = |&it: &usize| self.known[it].is_usual && self.is_free(it);
        let rails = (0..self.known.len()).filter(is_open).collect_vec();
        let is_in_slot = |index: usize, rail: usize| {
            let [_, same_slot, ..] = self.likeness(index, rail);
            same_slot == 1 && self.by_network[index].is_none_or(|it| it == rail)
        };
        // Slots come first only on a host that is built like the others. It may then lack one card
        // and have another elsewhere. On other hosts, equal PCI addresses are a coincidence.
        let in_slots = ports.iter().filter(|&&it| rails.iter().any(|&rail| is_in_slot(it, rail)));
        let is_built_alike = in_slots.count() * 2 > ports.len();
        let pairs = align([ports.len(), rails.len()], |a, b| {
            let [network, slot, bus, bits, name] = self.likeness(ports[a], rails[b]);
            let is_fixed = is_built_alike && is_in_slot(ports[a], rails[b]);
            [is_fixed.into(), 1, network, slot, bus, bits, name]
        });
        pairs.into_iter().for_each(|(a, b)| self.chosen[ports[a]] = Some(rails[b]));
    }

    /// Returns each port's rail, or `None` for a port that needs a new one.
    fn run(mut self) -> Vec<Option<usize>> {
        let on_network = |it: &Self, index: usize, rail| it.by_network[index] == Some(rail);
        self.take(|it, index, rail| {
            !it.ports[index].pairing.is_by_order() && on_network(it, index, rail)
        });
        self.take_in_order();
        // What is left are further cards, and ports whose place is unknown, as it is of a lost one.
        self.take(on_network);
        let is_placed = |it: &Self, index: usize| place(it.ports[index]) != Place::Unknown;
        let may_take =
            |it: &Self, index, rail: usize| !(is_placed(it, index) && it.known[rail].is_usual);
        self.take(|it, index, rail| {
            let [_, same_slot, .., same_name] = it.likeness(index, rail);
            may_take(it, index, rail) && same_slot + same_name > 0
        });
        self.take(may_take);
        self.chosen
    }
}

impl Rails {
    /// Puts each of one host's endpoints on a different rail, and adds rails where none is free.
    fn assign(&mut self, ends: &mut [Endpoint]) {
        for transport in ends.iter().map(|it| it.port.transport).unique().collect_vec() {
            let mut ends =
                ends.iter_mut().filter(|it| it.port.transport == transport).collect_vec();
            let networks = own_networks(ends.iter().map(|it| &it.port));
            let rail_of =
                |network: &Option<Network>| self.by_network.get(network.as_ref()?).copied();
            let matching = Matching {
                known: &self.known,
                ports: ends.iter().map(|it| &it.port).collect(),
                by_network: networks.iter().map(rail_of).collect(),
                chosen: vec![None; ends.len()],
            };
            let chosen = matching.run();
            let is_usual = self.known.iter().all(|rail| rail.model.transport != transport);
            for ((end, chosen), network) in ends.iter_mut().zip(chosen).zip(networks) {
                let rail = chosen.unwrap_or(self.known.len());
                self.known
                    .extend(chosen.is_none().then(|| Rail { model: end.port.clone(), is_usual }));
                if let Some(network) = network {
                    self.by_network.entry(network).or_insert(rail);
                }
                end.rail = rail as u32;
            }
        }
    }

    /// Hosts that order their devices differently can give two rails one name, so `#2` is added.
    fn into_names(self) -> Vec<String> {
        let mut seen = HashMap::<String, u32>::new();
        let distinct = |rail: Rail| {
            let name = rail.model.name();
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
    let names = |ends: &[Endpoint]| ends.iter().map(|it| it.port.name()).collect_vec();
    let networks = |ends: &[Endpoint]| own_networks(ends.iter().map(|it| &it.port));
    let slots = |ends: &[Endpoint]| ends.iter().map(|it| it.port.pci_address.clone()).collect_vec();
    let by_slots = hosts.iter().counts_by(|ends| slots(ends));
    let by_size = hosts.iter().counts_by(Vec::len);
    let by_names = hosts.iter().counts_by(|ends| names(ends));
    let by_networks = hosts.iter().counts_by(|ends| networks(ends));
    // The first host gives the rails their order and their names, so it must be a typical one.
    let order = hosts.iter_mut().sorted_by_cached_key(|it| {
        let alike = [by_slots[&slots(it)], by_names[&names(it)], by_networks[&networks(it)]];
        Reverse((by_size[&it.len()], it.len(), alike))
    });
    order.for_each(|ends| rails.assign(ends));
    (rails.into_names(), hosts.into_iter().flatten().collect())
}
