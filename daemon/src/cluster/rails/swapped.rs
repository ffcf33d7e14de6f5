//! Finds the hosts whose rails, in the order of their PCI addresses, are in each other's subnets.

use std::collections::BTreeMap;

use ipnet::IpNet;
use itertools::Itertools;

use super::Class;
use super::host_rail::{HostRail, short_name};
use crate::cluster::addressing::swaps::{self, Crossed, Plug, Swap};
use crate::report::network::Network;
use crate::report::{Finding, Severity};
use crate::text::shell_word;

pub struct Swapped<'a> {
    pub host: usize,
    pub rails: Vec<&'a HostRail>,
    pub finding: Finding,
}

pub fn find(class: &Class) -> Vec<Swapped<'_>> {
    // A rail's place says nothing beside a host that has another number of rails.
    let by_size = class.hosts.values().map(|rails| &**rails).into_group_map_by(|it| it.len());
    let mut all = Vec::new();
    for hosts in BTreeMap::from_iter(by_size).values() {
        let plug = |(rail, it): (u32, &HostRail)| Plug { rail, subnet: subnet(it) };
        let plugs = hosts.iter().map(|rails| (0..).zip(*rails).map(plug).collect()).collect_vec();
        let swaps = swaps::find(&plugs);
        let is_usual = |at: &usize| swaps.binary_search_by_key(at, |it| it.host).is_err();
        let usual = (0..hosts.len()).find(is_usual).map(|at| hosts[at]);
        all.extend(swaps.iter().map(|swap| describe(hosts[swap.host], swap, usual)));
    }
    all
}

fn subnet(rail: &HostRail) -> Option<IpNet> {
    let length = match rail.config.network.filter(|_| rail.config.active)? {
        Network::Subnet(_) => 64,
        Network::Ipv4 | Network::Ipv6 => rail.config.prefix_length?,
        _ => return None,
    };
    Some(IpNet::new(rail.address, length).ok()?.trunc())
}

/// A swap harms jobs only if nothing leads from a rail to the same rail of a `usual` host.
fn describe<'a>(rails: &'a [HostRail], swap: &Swap, usual: Option<&[HostRail]>) -> Swapped<'a> {
    let named = |at: usize| {
        let (device, port) = rails[at].name();
        (short_name(device, port), rails[at].config.netdevs.last().map(String::as_str))
    };
    let is_infiniband = |&at: &usize| matches!(rails[at].config.network, Some(Network::Subnet(_)));
    let lacks_route = |&at: &usize| {
        let routes = rails[at].routes.as_ref().zip(usual);
        routes.is_some_and(|(all, usual)| !all.iter().any(|it| it.contains(&usual[at].address)))
    };
    // On InfiniBand the subnet manager gives a port its prefix, so that follows the cable.
    let crossed = match swap.ports.keys().all(is_infiniband) {
        true => Crossed::Cables,
        false => Crossed::Addresses,
    };
    let is_cut_off = crossed == Crossed::Cables || swap.ports.keys().any(lacks_route);
    let pairs = swap.ports.iter().map(|(&port, &other)| [port, other].map(named)).collect_vec();
    let mut finding = swaps::finding(&pairs, crossed, swap.is_tied);
    if let Some(commands) = commands(rails, swap).filter(|_| !swap.is_tied) {
        finding.fix.restart = commands;
        finding.fix.summary += " The commands move the addresses, and stop running jobs. Change the network's configuration too.";
    }
    let rails = swap.ports.keys().map(|&at| &rails[at]).collect_vec();
    Swapped { host: rails[0].host, rails, finding: finding.at_most(Severity::warn_if(is_cut_off)) }
}

/// Returns `None` if removing an address would also remove another one, or a route to a gateway.
fn commands(rails: &[HostRail], swap: &Swap) -> Option<Vec<String>> {
    let command = |verb: &str, owner: usize, interface: usize| {
        let (rail, netdev) = (&rails[owner], rails[interface].config.netdevs.last()?);
        let subnet = subnet(rail).filter(|it| it.addr().is_ipv4() && rail.config.has_one_ipv4)?;
        let (address, length) = (rail.address, subnet.prefix_len());
        (**rail.routes.as_ref()? == [subnet])
            .then(|| format!("ip address {verb} {address}/{length} dev {}", shell_word(netdev)))
    };
    let removals = swap.ports.keys().map(|&port| command("del", port, port));
    removals.chain(swap.ports.iter().map(|(&port, &other)| command("add", port, other))).collect()
}
