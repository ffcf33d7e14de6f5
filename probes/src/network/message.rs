//! Parses rtnetlink(7) messages and kernel uevents. The constants are from `linux/rtnetlink.h`.

use std::net::{IpAddr, Ipv4Addr};

use super::arp;
use crate::netlink_wire::{find, number, records, text};

pub(super) const NEW_LINK: u16 = 16;
pub(super) const DELETED_LINK: u16 = 17;
pub(super) const GET_LINK: u16 = 18;
pub(super) const NEW_ADDRESS: u16 = 20;
pub(super) const DELETED_ADDRESS: u16 = 21;
pub(super) const GET_ADDRESSES: u16 = 22;
pub(super) const GET_ROUTES: u16 = 26;
pub(super) const GET_NEIGHBOURS: u16 = 30;

pub(super) const LINK_HEADER_BYTES: usize = 16;
pub(super) const ADDRESS_HEADER_BYTES: usize = 8;
pub(super) const ROUTE_HEADER_BYTES: usize = 12;
pub(super) const NEIGHBOUR_HEADER_BYTES: usize = 12;
const HOP_HEADER_BYTES: usize = 8;

const IPV4: u8 = 2;
const IPV6: u8 = 10;

const HARDWARE_INFINIBAND: u16 = 32;
/// IFF_UP, IFF_RUNNING and IFF_LOWER_UP. Other flags, such as IFF_PROMISC, do not affect a port.
const STATE_FLAGS: u32 = 0x1_0041;
const FLAG_LOWER_UP: u32 = 0x1_0000;
/// IFF_LOOPBACK and IFF_NOARP.
const FLAGS_WITHOUT_ARP: u32 = 0x88;
const LINK_ADDRESS: u16 = 1;
const LINK_NAME: u16 = 3;
const LINK_MTU: u16 = 4;
const LINK_PARENT: u16 = 5;
const LINK_MASTER: u16 = 10;
const LINK_PARENT_NAMESPACE: u16 = 37;

const ADDRESS_OR_PEER: u16 = 1;
const ADDRESS_LOCAL: u16 = 2;

const ROUTE_DESTINATION: u16 = 1;
const ROUTE_SOURCE: u16 = 2;
const ROUTE_INTERFACE: u16 = 4;
const ROUTE_HOPS: u16 = 9;
const TYPE_UNICAST: u8 = 1;
const TYPE_LOCAL: u8 = 2;
const TABLE_LOCAL: u8 = 255;
const FLAG_CACHED: u32 = 0x200;
const FLAG_WHOLE_ROUTE: u32 = 0x2000;

const NEIGHBOUR_DESTINATION: u16 = 1;
const NEIGHBOUR_ADDRESS: u16 = 2;

/// The properties of an interface that can affect an RDMA port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: Option<String>,
    pub is_infiniband: bool,
    pub state_flags: u32,
    pub mtu: Option<u32>,
    /// The interface below a VLAN or a macvlan, if that is in this namespace.
    pub parent: Option<u32>,
    /// The bond, bridge or VRF that the interface belongs to.
    pub master: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub interface: u32,
    pub ip: IpAddr,
    pub prefix_length: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub network: IpAddr,
    pub prefix_length: u8,
    /// Whether the route delivers packets to this host itself.
    pub is_local: bool,
    /// The outgoing interfaces. The list is empty if the route only names a next-hop object.
    pub interfaces: Vec<u32>,
}

fn word(header: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]])
}

/// Decodes an IP address. A default route has no `bytes`, and gets the address of all zeros.
fn network(family: u8, bytes: Option<&[u8]>, prefix_length: u8) -> Option<IpAddr> {
    Some(match family {
        IPV4 if prefix_length <= 32 => <[u8; 4]>::try_from(bytes.unwrap_or(&[0; 4])).ok()?.into(),
        IPV6 if prefix_length <= 128 => {
            <[u8; 16]>::try_from(bytes.unwrap_or(&[0; 16])).ok()?.into()
        }
        _ => return None,
    })
}

pub fn link(message: &[u8]) -> Option<Link> {
    let (header, attributes) = message.split_at_checked(LINK_HEADER_BYTES)?;
    // A bridge reports its ports in messages of the same type, but with a nonzero family.
    (header[0] == 0).then(|| Link {
        index: word(header, 4),
        name: text(attributes, LINK_NAME),
        is_infiniband: u16::from_ne_bytes([header[2], header[3]]) == HARDWARE_INFINIBAND,
        state_flags: word(header, 8) & STATE_FLAGS,
        mtu: number(attributes, LINK_MTU),
        parent: number(attributes, LINK_PARENT)
            .filter(|_| find(attributes, LINK_PARENT_NAMESPACE).is_none()),
        master: number(attributes, LINK_MASTER),
    })
}

pub(super) fn link_request(index: u32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), [0; 4], [0; 4]].concat()
}

pub(super) fn arp_interface(message: &[u8]) -> Option<arp::Interface> {
    let (Link { name, master, .. }, flags) = (link(message)?, word(message, 8));
    let mac = find(&message[LINK_HEADER_BYTES..], LINK_ADDRESS).and_then(|it| it.try_into().ok());
    let does_arp = flags & (FLAG_LOWER_UP | FLAGS_WITHOUT_ARP) == FLAG_LOWER_UP;
    Some(arp::Interface { name: name?, mac, does_arp, master, settings: Default::default() })
}

/// Asks what `ip route get fibmatch TO from FROM` asks, so that the answer has every next hop.
pub(super) fn route_request(from: Ipv4Addr, to: Ipv4Addr, vrf: Option<u32>) -> Vec<u8> {
    let mut request = [[IPV4, 32, 32, 0], [0; 4], FLAG_WHOLE_ROUTE.to_ne_bytes()].concat();
    let addresses = [(ROUTE_DESTINATION, to.octets()), (ROUTE_SOURCE, from.octets())];
    let vrf = vrf.map(|index| (ROUTE_INTERFACE, index.to_ne_bytes()));
    for (kind, value) in addresses.into_iter().chain(vrf) {
        request.extend([&8_u16.to_ne_bytes()[..], &kind.to_ne_bytes(), &value].concat());
    }
    request
}

/// Parses a neighbour's interface, IP address and MAC. The kernel gives a MAC only once it is valid.
pub fn neighbour(message: &[u8]) -> Option<((u32, IpAddr), [u8; 6])> {
    let (header, attributes) = message.split_at_checked(NEIGHBOUR_HEADER_BYTES)?;
    let ip = network(header[0], Some(find(attributes, NEIGHBOUR_DESTINATION)?), 0)?;
    Some(((word(header, 4), ip), find(attributes, NEIGHBOUR_ADDRESS)?.try_into().ok()?))
}

pub fn address(message: &[u8]) -> Option<Address> {
    let (header, attributes) = message.split_at_checked(ADDRESS_HEADER_BYTES)?;
    let own = find(attributes, ADDRESS_LOCAL).or_else(|| find(attributes, ADDRESS_OR_PEER))?;
    let (family, prefix_length) = (header[0], header[1]);
    let ip = network(family, Some(own), prefix_length)?;
    Some(Address { interface: word(header, 4), ip, prefix_length })
}

/// Parses a route. Broadcast, multicast, blackhole, cached and VRF-local routes give `None`.
pub fn route(message: &[u8]) -> Option<Route> {
    let (header, attributes) = message.split_at_checked(ROUTE_HEADER_BYTES)?;
    let (family, prefix_length, table, kind) = (header[0], header[1], header[4], header[7]);
    let is_local = (kind, table) == (TYPE_LOCAL, TABLE_LOCAL);
    if !(is_local || kind == TYPE_UNICAST) || word(header, 8) & FLAG_CACHED != 0 {
        return None;
    }
    let hops = records(find(attributes, ROUTE_HOPS).unwrap_or_default(), HOP_HEADER_BYTES, |hop| {
        (u16::from_ne_bytes([hop[0], hop[1]]).into(), word(hop, 4))
    });
    let interfaces = number(attributes, ROUTE_INTERFACE).into_iter().chain(hops.map(|hop| hop.0));
    Some(Route {
        network: network(family, find(attributes, ROUTE_DESTINATION), prefix_length)?,
        prefix_length,
        is_local,
        interfaces: interfaces.collect(),
    })
}

/// Whether a uevent concerns an RDMA device or its uverbs node. Each field ends with a zero byte.
pub fn is_of_rdma_device(uevent: &[u8]) -> bool {
    let mut fields = uevent.split(|&byte| byte == 0);
    fields.any(|field| matches!(field, b"SUBSYSTEM=infiniband" | b"SUBSYSTEM=infiniband_verbs"))
}

#[cfg(all(test, feature = "abi-check"))]
#[test]
fn numbers_agree_with_the_kernels_headers() {
    crate::netlink_wire::assert_numbers(
        &["sys/socket.h", "linux/rtnetlink.h", "linux/if_arp.h"],
        [
            ("RTM_NEWLINK", NEW_LINK.into()),
            ("RTM_DELLINK", DELETED_LINK.into()),
            ("RTM_NEWADDR", NEW_ADDRESS.into()),
            ("RTM_DELADDR", DELETED_ADDRESS.into()),
            ("RTM_GETADDR", GET_ADDRESSES.into()),
            ("RTM_GETROUTE", GET_ROUTES.into()),
            ("RTM_GETLINK", GET_LINK.into()),
            ("RTM_GETNEIGH", GET_NEIGHBOURS.into()),
            ("sizeof(struct ndmsg)", NEIGHBOUR_HEADER_BYTES as u32),
            ("NDA_DST", NEIGHBOUR_DESTINATION.into()),
            ("NDA_LLADDR", NEIGHBOUR_ADDRESS.into()),
            ("IFF_LOWER_UP", FLAG_LOWER_UP),
            ("(IFF_LOOPBACK | IFF_NOARP)", FLAGS_WITHOUT_ARP),
            ("IFLA_ADDRESS", LINK_ADDRESS.into()),
            ("RTA_SRC", ROUTE_SOURCE.into()),
            ("RTM_F_FIB_MATCH", FLAG_WHOLE_ROUTE),
            ("sizeof(struct ifinfomsg)", LINK_HEADER_BYTES as u32),
            ("sizeof(struct ifaddrmsg)", ADDRESS_HEADER_BYTES as u32),
            ("sizeof(struct rtmsg)", ROUTE_HEADER_BYTES as u32),
            ("sizeof(struct rtnexthop)", HOP_HEADER_BYTES as u32),
            ("AF_INET", IPV4.into()),
            ("AF_INET6", IPV6.into()),
            ("ARPHRD_INFINIBAND", HARDWARE_INFINIBAND.into()),
            ("(IFF_UP | IFF_RUNNING | IFF_LOWER_UP)", STATE_FLAGS),
            ("IFLA_IFNAME", LINK_NAME.into()),
            ("IFLA_MTU", LINK_MTU.into()),
            ("IFLA_LINK", LINK_PARENT.into()),
            ("IFLA_MASTER", LINK_MASTER.into()),
            ("IFLA_LINK_NETNSID", LINK_PARENT_NAMESPACE.into()),
            ("IFA_ADDRESS", ADDRESS_OR_PEER.into()),
            ("IFA_LOCAL", ADDRESS_LOCAL.into()),
            ("RTA_DST", ROUTE_DESTINATION.into()),
            ("RTA_OIF", ROUTE_INTERFACE.into()),
            ("RTA_MULTIPATH", ROUTE_HOPS.into()),
            ("RTN_UNICAST", TYPE_UNICAST.into()),
            ("RTN_LOCAL", TYPE_LOCAL.into()),
            ("RT_TABLE_LOCAL", TABLE_LOCAL.into()),
            ("RTM_F_CLONED", FLAG_CACHED),
            ("NLM_F_DUMP_INTR", crate::netlink_wire::DUMP_INTERRUPTED.into()),
            (
                "(RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR)",
                super::announcements::LINKS_AND_ADDRESSES,
            ),
        ],
    );
}
