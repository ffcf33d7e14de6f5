//! The addresses and routes of network interfaces, over rtnetlink, which needs no privilege.

pub mod announcements;
pub mod arp;
pub mod dcb;
pub mod message;
#[allow(unsafe_code)]
pub mod neighbours;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::ops::ControlFlow;
use std::path::Path;

use rustix::net::SocketFlags;

use crate::netlink_wire::{DATAGRAM_BYTES, ReplyEnd, Request, socket};
use crate::root::list;
use crate::{FaultKind, Optional, Reading, attribute, netdev};

/// The most routed networks kept for one interface. With more, its routes count as unknown.
pub const MAX_ROUTES: usize = 64;
/// A dump stops after this many entries, so that a full routing table does not slow every cycle.
const MAX_ENTRIES: usize = 100_000;
/// The most addresses of other interfaces that are kept for one interface.
const MAX_SHARED: usize = 64;
const ATTEMPTS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    /// The interface's addresses, each with its prefix length.
    pub addresses: BTreeMap<IpAddr, u8>,
    /// The interface's addresses that the kernel resolves locally, without ARP or NDP. This
    /// excludes addresses in a VRF, and IPv6 addresses that have not passed duplicate detection.
    pub local: BTreeSet<IpAddr>,
    /// The networks that any routing table reaches through this interface. `None` if there are too
    /// many, or if some route does not name its interface.
    pub routes: Option<BTreeSet<(IpAddr, u8)>>,
    /// Each IPv4 address of this interface in whose subnet another interface has an address, and
    /// those other addresses.
    pub shared: BTreeSet<message::Address>,
}

/// The index of each named interface and of each one stacked on it, such as a VLAN or a bond.
pub fn with_uppers(sysfs: &Path, mut names: Vec<String>) -> Reading<BTreeMap<String, u32>> {
    let mut indexes = BTreeMap::new();
    while let Some(name) = names.pop() {
        let folder = netdev::directory(sysfs, &name);
        if indexes.contains_key(&name) {
            continue;
        }
        // The interface may have been removed, or may belong to another namespace.
        let Some(index) = attribute::number(&folder.join("ifindex")).optional()? else { continue };
        indexes.insert(name, index);
        let entries = list(&folder).optional()?.unwrap_or_default();
        names.extend(entries.iter().filter_map(|it| it.strip_prefix("upper_")).map(Into::into));
    }
    Ok(indexes)
}

/// Reads the addresses and routes of the interfaces with these indexes.
pub fn interfaces(indexes: &BTreeSet<u32>) -> Reading<BTreeMap<u32, Interface>> {
    let problem = match (0..ATTEMPTS).find_map(|_| read(indexes).transpose()) {
        Some(Ok(interfaces)) => return Ok(interfaces),
        Some(Err(error)) => error.to_string(),
        None => "the lists keep changing".into(),
    };
    Err(FaultKind::Unreadable.because(format!("rtnetlink: {problem}")))
}

/// Returns `None` if the addresses or routes changed while they were being read.
fn read(indexes: &BTreeSet<u32>) -> io::Result<Option<BTreeMap<u32, Interface>>> {
    let empty = Interface { routes: Some(BTreeSet::new()), ..Interface::default() };
    let mut all: BTreeMap<_, _> = indexes.iter().map(|&index| (index, empty.clone())).collect();
    let mut ipv4 = Vec::new();
    let addresses = dump(message::GET_ADDRESSES, message::ADDRESS_HEADER_BYTES, |body| {
        let Some(address) = message::address(body) else { return };
        if let Some(interface) = all.get_mut(&address.interface) {
            interface.addresses.entry(address.ip).or_insert(address.prefix_length);
        }
        ipv4.extend(address.ip.is_ipv4().then_some(address));
    })?;
    for own in &ipv4 {
        let Some(interface) = all.get_mut(&own.interface) else { continue };
        let others = ipv4.iter().filter(|it| it.interface != own.interface && covers(own, it.ip));
        interface.shared.extend(others.take(MAX_SHARED).flat_map(|other| [*own, *other]));
    }
    let mut has_hidden_hops = false;
    let routes = dump(message::GET_ROUTES, message::ROUTE_HEADER_BYTES, |body| {
        let Some(route) = message::route(body) else { return };
        has_hidden_hops |= route.interfaces.is_empty();
        for index in &route.interfaces {
            all.get_mut(index).into_iter().for_each(|interface| interface.add(&route));
        }
    })?;
    if has_hidden_hops || routes == ReplyEnd::Abandoned {
        all.values_mut().for_each(|interface| interface.routes = None);
    }
    Ok((![addresses, routes].contains(&ReplyEnd::Inconsistent)).then_some(all))
}

fn covers(subnet: &message::Address, ip: IpAddr) -> bool {
    let (IpAddr::V4(own), IpAddr::V4(ip)) = (subnet.ip, ip) else { return false };
    (own.to_bits() ^ ip.to_bits()).leading_zeros() >= subnet.prefix_length.into()
}

impl Interface {
    fn add(&mut self, route: &message::Route) {
        if route.is_local {
            self.local.insert(route.network);
        } else if let Some(routes) = &mut self.routes {
            routes.insert((route.network, route.prefix_length));
            self.routes.take_if(|routes| routes.len() > MAX_ROUTES);
        }
    }
}

/// Requests a dump. The request's header is all zeros, which selects every family and table.
fn dump(kind: u16, header_bytes: usize, mut each: impl FnMut(&[u8])) -> io::Result<ReplyEnd> {
    let socket = socket(None, SocketFlags::empty())?;
    let request = Request { kind, dump: true, body: &vec![0; header_bytes] };
    let mut entries = 0;
    request.exchange(&socket, &mut vec![0; DATAGRAM_BYTES], |body| {
        each(body);
        entries += 1;
        if entries < MAX_ENTRIES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })
}
