//! What decides which interface answers ARP for an IPv4 address, where several interfaces of the
//! host are in one subnet. None of these reads sends a packet or needs privilege.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::ControlFlow;
use std::path::Path;

use rustix::io::Errno;
use rustix::net::SocketFlags;
use serde::{Deserialize, Serialize};

use super::message::{self, Address};
use crate::netlink_wire::{DATAGRAM_BYTES, Request, socket};
use crate::{Fault, FaultKind, Reading, attribute};

/// A bundle keeps [`Subnets`] in this file, at the top of its copy of sysfs.
pub const SAVED_FILE: &str = "rdma-health-arp.json";

/// The files of one folder in /proc/sys/net/ipv4/conf.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub arp_ignore: i32,
    pub arp_announce: i32,
    pub arp_filter: i32,
    pub rp_filter: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub mac: Option<[u8; 6]>,
    /// Whether the interface has a link and uses ARP.
    pub does_arp: bool,
    /// The index of the VRF that the interface belongs to.
    pub master: Option<u32>,
    pub settings: Settings,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedAddress {
    pub interface: u32,
    pub ip: Ipv4Addr,
    pub prefix_length: u8,
    /// The interfaces by which a packet from `ip` to a neighbour leaves, if it is bound to none.
    /// This is the lookup that `rp_filter` and `arp_filter` make. `None` if it was not needed.
    pub route_back: Option<Vec<u32>>,
}

/// The addresses that lie in the subnet of an address on another interface, and their interfaces.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Subnets {
    pub all: Settings,
    pub interfaces: BTreeMap<u32, Interface>,
    pub addresses: Vec<SharedAddress>,
}

impl Subnets {
    /// The values that the kernel acts on: IN_DEV_MAXCONF and IN_DEV_ORCONF in Linux's
    /// include/linux/inetdevice.h.
    pub fn effective(&self, interface: &Interface) -> Settings {
        let (all, own) = (self.all, interface.settings);
        Settings {
            arp_ignore: all.arp_ignore.max(own.arp_ignore),
            arp_announce: all.arp_announce.max(own.arp_announce),
            arp_filter: (all.arp_filter != 0 || own.arp_filter != 0).into(),
            rp_filter: all.rp_filter.max(own.rp_filter),
        }
    }
}

impl Settings {
    /// Whether a request is answered only by the interface that has the route back to its sender.
    pub const fn checks_route(&self) -> bool {
        self.rp_filter == 1 || self.arp_filter != 0
    }
}

/// Reads the interfaces of these addresses, and the routes that their settings make matter.
pub fn read(procfs: &Path, addresses: &BTreeSet<Address>) -> Reading<Subnets> {
    let mut subnets = Subnets { all: settings(procfs, "all")?, ..Subnets::default() };
    for index in BTreeSet::from_iter(addresses.iter().map(|it| it.interface)) {
        // The interface may have been removed since its address was listed.
        let Some(mut interface) = link(index).map_err(unreadable)? else { continue };
        if interface.does_arp {
            interface.settings = settings(procfs, &interface.name)?;
        }
        subnets.interfaces.insert(index, interface);
    }
    let checks_route = subnets.interfaces.values().any(|it| subnets.effective(it).checks_route());
    for &Address { interface, ip, prefix_length } in addresses {
        let (IpAddr::V4(ip), Some(own)) = (ip, subnets.interfaces.get(&interface)) else {
            continue;
        };
        let is_local = |other: Ipv4Addr| addresses.iter().any(|it| it.ip == other);
        let route_back = match neighbour(ip, prefix_length, is_local) {
            Some(peer) if checks_route && own.does_arp => Some(route(ip, peer, own.master)?),
            _ => None,
        };
        subnets.addresses.push(SharedAddress { interface, ip, prefix_length, route_back });
    }
    Ok(subnets)
}

/// Reads what a bundle has kept of [`read`], which only a live kernel can answer.
pub fn saved(sysfs: &Path) -> Reading<Subnets> {
    let path = sysfs.join(SAVED_FILE);
    serde_json::from_str(&attribute::text(&path)?)
        .map_err(|error| Fault::malformed(path.display(), error))
}

pub fn is_saved(sysfs: &Path) -> bool {
    attribute::has_entry(&sysfs.join(SAVED_FILE)) != Ok(false)
}

/// Like [`read`], from a saved copy of procfs. `addresses` has the name of each one's interface.
///
/// The copy has only the main routing table, which gives the prefixes. So the result is absent if a
/// filter is on, since rules by source then decide who answers.
pub fn from_procfs(procfs: &Path, addresses: &BTreeSet<(String, Ipv4Addr)>) -> Reading<Subnets> {
    let routes = attribute::lines(&procfs.join("net/route"))?;
    let (mut subnets, mut indexes) = (Subnets::default(), BTreeMap::new());
    for (name, ip) in addresses {
        let lengths = routes.lines().filter_map(|line| prefix_on_link(line, name, *ip));
        let Some(prefix_length) = lengths.max() else { continue };
        let next = indexes.len() as u32;
        let interface = *indexes.entry(name).or_insert(next);
        let (name, settings) = (name.clone(), settings(procfs, name)?);
        let found = Interface { name, does_arp: true, settings, ..Interface::default() };
        subnets.interfaces.insert(interface, found);
        subnets.addresses.push(SharedAddress {
            interface,
            ip: *ip,
            prefix_length,
            route_back: None,
        });
    }
    if !subnets.addresses.is_empty() {
        subnets.all = settings(procfs, "all")?;
    }
    if subnets.interfaces.values().any(|it| subnets.effective(it).checks_route()) {
        return Err(FaultKind::Absent.because("a copy of procfs has no routing rules"));
    }
    Ok(subnets)
}

/// The prefix length of a line of /proc/net/route, if that reaches `ip` on the interface without a
/// gateway. fib_route_seq_show in net/ipv4/fib_trie.c prints each address as a native number.
fn prefix_on_link(line: &str, interface: &str, ip: Ipv4Addr) -> Option<u8> {
    let fields = Vec::from_iter(line.split_whitespace());
    let number = |at: usize| u32::from_str_radix(fields.get(at)?, 16).ok().map(u32::from_be);
    let (network, gateway, mask) = (number(1)?, number(2)?, number(7)?);
    (fields[0] == interface && gateway == 0 && mask != 0 && ip.to_bits() & mask == network)
        .then_some(mask.count_ones() as u8)
}

/// The interface with this index, without its settings.
fn link(index: u32) -> io::Result<Option<Interface>> {
    ask(message::GET_LINK, &message::link_request(index), message::arp_interface)
}

fn settings(procfs: &Path, interface: &str) -> Reading<Settings> {
    let folder = procfs.join("sys/net/ipv4/conf").join(interface);
    let number = |name: &str| attribute::number(&folder.join(name)).map_err(Fault::required);
    Ok(Settings {
        arp_ignore: number("arp_ignore")?,
        arp_announce: number("arp_announce")?,
        arp_filter: number("arp_filter")?,
        rp_filter: number("rp_filter")?,
    })
}

/// An address in the subnet that stands for the peers. The nearest one is taken, because some sites
/// give each rail a part of the subnet, with a route of its own.
fn neighbour(own: Ipv4Addr, length: u8, is_local: impl Fn(Ipv4Addr) -> bool) -> Option<Ipv4Addr> {
    let (own, host_bits) = (own.to_bits(), u32::MAX.checked_shr(length.into())?);
    let nearest = (1..=host_bits.min(255)).map(|flipped| own ^ flipped);
    let hosts = nearest.filter(|it| ![0, host_bits].contains(&(it & host_bits)));
    hosts.map(Ipv4Addr::from_bits).find(|&it| !is_local(it))
}

fn route(from: Ipv4Addr, to: Ipv4Addr, vrf: Option<u32>) -> Reading<Vec<u32>> {
    let request = message::route_request(from, to, vrf);
    match ask(message::GET_ROUTES, &request, message::route).map_err(unreadable)? {
        Some(route) if route.interfaces.is_empty() => {
            Err(unreadable(format!("the route from {from} to {to} names no interface")))
        }
        route => Ok(route.map(|it| it.interfaces).unwrap_or_default()),
    }
}

/// Asks for one interface or route. Returns `None` if the kernel has none.
fn ask<T>(kind: u16, body: &[u8], parse: fn(&[u8]) -> Option<T>) -> io::Result<Option<T>> {
    let (socket, mut answer) = (socket(None, SocketFlags::empty())?, None);
    let request = Request { kind, dump: false, body };
    let end = request.exchange(&socket, &mut vec![0; DATAGRAM_BYTES], |body| {
        answer = parse(body);
        ControlFlow::Break(())
    });
    match end.as_ref().err().and_then(Errno::from_io_error) {
        Some(Errno::NODEV | Errno::NETUNREACH | Errno::HOSTUNREACH) => Ok(None),
        _ => end.map(|_| answer),
    }
}

fn unreadable(problem: impl std::fmt::Display) -> Fault {
    FaultKind::Unreadable.because(format!("rtnetlink: {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_neighbour_is_another_host_of_the_subnet() {
        let ip = |last| Ipv4Addr::new(192, 0, 2, last);
        let is_local = |it| [ip(1), ip(3)].contains(&it);
        assert_eq!(neighbour(ip(1), 24, is_local), Some(ip(2)));
        assert_eq!(neighbour(ip(254), 24, is_local), Some(ip(252)));
        assert_eq!([31, 32].map(|length| neighbour(ip(1), length, is_local)), [None; 2]);
    }

    #[test]
    fn a_setting_that_is_missing_is_a_fault_and_not_a_default() {
        let file = |name| format!("sys/net/ipv4/conf/eth0.7/{name}");
        let names = ["arp_ignore", "arp_announce", "arp_filter", "rp_filter"].map(file);
        let files = names.each_ref().map(|name| (name.as_str(), "2\n"));
        let (whole, _) = crate::root::tree(&files);
        assert_eq!(settings(whole.path(), "eth0.7").map(|it| it.rp_filter), Ok(2));
        let (partial, _) = crate::root::tree(&files[..3]);
        assert_eq!(settings(partial.path(), "eth0.7").unwrap_err().kind, FaultKind::Unreadable);
    }
}
