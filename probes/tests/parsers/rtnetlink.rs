use std::collections::BTreeSet;
use std::net::IpAddr;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use rdma_health_probes::network::announcements::ChangeFilter;
use rdma_health_probes::network::{interfaces, message, with_uppers};

use crate::netlink::{attribute, message as framed, string, unknown};

const NEW_LINK: u16 = 16;
const DELETED_LINK: u16 = 17;
const NEW_ADDRESS: u16 = 20;
const DELETED_ADDRESS: u16 = 21;
const ETHERNET: u16 = 1;
const INFINIBAND: u16 = 32;
const UP: u32 = 0x1_0041;
const PROMISCUOUS: u32 = 0x100;
const RAIL: u32 = 2;

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_ne_bytes())
}

fn family_and_bytes(ip: IpAddr) -> (u8, Vec<u8>) {
    match ip {
        IpAddr::V4(ip) => (2, ip.octets().into()),
        IpAddr::V6(ip) => (10, ip.octets().into()),
    }
}

fn link(index: u32, hardware: u16, flags: u32, attributes: &[u8]) -> Vec<u8> {
    let (index, flags) = (index.to_ne_bytes(), flags.to_ne_bytes());
    [&[0, 0][..], &hardware.to_ne_bytes(), &index, &flags, &[0; 4], attributes].concat()
}

fn address(index: u32, (ip, length): (IpAddr, u8), kind: u16, others: &[u8]) -> Vec<u8> {
    let (family, bytes) = family_and_bytes(ip);
    [&[family, length, 0, 0][..], &index.to_ne_bytes(), others, &attribute(kind, &bytes)].concat()
}

fn route((ip, length): (IpAddr, u8), table: u8, kind: u8, others: &[u8]) -> Vec<u8> {
    let (family, bytes) = family_and_bytes(ip);
    let destination = if length == 0 { Vec::new() } else { attribute(1, &bytes) };
    [&[family, length, 0, 0, table, 0, 0, kind, 0, 0, 0, 0][..], &destination, others].concat()
}

fn prefix() -> impl Strategy<Value = (IpAddr, u8)> {
    prop_oneof![
        (any::<[u8; 4]>().prop_map(IpAddr::from), 0..=32_u8),
        (any::<[u8; 16]>().prop_map(IpAddr::from), 0..=128_u8),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn an_address_is_read_back_and_not_its_peers(
        index: u32, own in prefix(), has_peer: bool, unknown in unknown(),
    ) {
        let peer = attribute(1, &vec![7; family_and_bytes(own.0).1.len()]);
        let body = match has_peer {
            true => address(index, own, 2, &[unknown, peer].concat()),
            false => address(index, own, 1, &unknown),
        };
        let read = message::address(&body).unwrap();
        prop_assert_eq!((read.interface, (read.ip, read.prefix_length)), (index, own));
    }

    #[test]
    fn a_route_is_read_back_with_each_of_its_hops(
        network in prefix(), table: u8, hops in vec(any::<u32>(), 0..5), unknown in unknown(),
    ) {
        let hop = |index: &u32| {
            let length = 8 + unknown.len() as u16;
            [&length.to_ne_bytes()[..], &[0, 0], &index.to_ne_bytes(), &unknown].concat()
        };
        let way = match hops[..] {
            [] => number(30, 1),
            [only] => number(4, only),
            _ => attribute(9, &Vec::from_iter(hops.iter().flat_map(hop))),
        };
        let read = message::route(&route(network, table, 1, &way)).unwrap();
        prop_assert_eq!((read.interfaces, read.prefix_length, read.is_local), (hops, network.1, false));
        let expected = if network.1 == 0 { read.network.is_unspecified() } else { read.network == network.0 };
        prop_assert!(expected);
    }

    #[test]
    fn of_other_routes_only_the_local_tables_own_addresses_count(
        network in prefix(), table in 250..=255_u8, kind in 2..12_u8,
    ) {
        let read = message::route(&route(network, table, kind, &number(4, RAIL)));
        prop_assert_eq!(read.map(|it| it.is_local), ((table, kind) == (255, 2)).then_some(true));
    }

    #[test]
    fn an_address_cut_short_is_none(own in prefix(), cut: Index) {
        let body = address(RAIL, own, 2, &[]);
        prop_assert_eq!(message::address(&body[..cut.index(body.len())]), None);
    }

    #[test]
    fn pods_are_no_news(pods in vec((3..99_u32, prefix(), any::<u32>(), 0..2_u16), 0..20)) {
        let mut filter = ChangeFilter::default();
        for (index, own, flags, deleted) in pods {
            // A veth's peer index belongs to the pod's namespace, so it may by chance equal `RAIL`,
            // the index of the watched host interface.
            let veth = link(index, ETHERNET, flags, &[number(5, RAIL), number(37, 0)].concat());
            let addressed = framed(NEW_ADDRESS + deleted, &address(index, own, 2, &[]));
            let datagram = [framed(NEW_LINK + deleted, &veth), addressed].concat();
            prop_assert!(!filter.has_change(&datagram, &[RAIL].into()));
        }
    }

    #[test]
    fn a_uevent_is_judged_by_its_whole_subsystem(
        subsystem in "infiniband|infiniband_verbs|infiniband_mad|net|queues",
        fields in vec("[A-Z]{1,8}=[ -~]{0,30}", 0..5),
    ) {
        let uevent = format!("add@/class/infiniband/x\0{}\0SUBSYSTEM={subsystem}\0", fields.join("\0"));
        let expected = ["infiniband", "infiniband_verbs"].contains(&subsystem.as_str());
        prop_assert_eq!(message::is_of_rdma_device(uevent.as_bytes()), expected);
    }
}

#[test]
fn only_a_change_of_a_rails_interface_is_news() {
    let own = address(RAIL, ("2001:db8::1".parse().unwrap(), 64), 1, &[]);
    let rail =
        |flags, mtu| link(RAIL, ETHERNET, flags, &[string(3, "eth1"), number(4, mtu)].concat());
    let mut filter = ChangeFilter::default();
    for (what, kind, body, is_change) in [
        ("up", NEW_LINK, rail(UP, 1500), true),
        ("tcpdump", NEW_LINK, rail(UP | PROMISCUOUS, 1500), false),
        ("a bridge's port", DELETED_LINK, [&[7], &rail(UP, 1500)[1..]].concat(), false),
        ("the MTU", NEW_LINK, rail(UP, 9000), true),
        ("no carrier", NEW_LINK, rail(1, 9000), true),
        ("an address", NEW_ADDRESS, own.clone(), true),
        ("its renewal", NEW_ADDRESS, own.clone(), false),
        ("its loss", DELETED_ADDRESS, own.clone(), true),
        ("its return", NEW_ADDRESS, own, true),
        ("a VLAN", NEW_LINK, link(8, ETHERNET, 0, &number(5, RAIL)), true),
        ("IPoIB", NEW_LINK, link(9, INFINIBAND, 1, &[]), true),
        ("removal", DELETED_LINK, rail(1, 9000), true),
    ] {
        assert_eq!(filter.has_change(&framed(kind, &body), &[RAIL].into()), is_change, "{what}");
    }
}

#[test]
fn interfaces_are_followed_upwards_and_one_that_has_gone_is_left_out() {
    let files = [
        ("class/net/eth1/ifindex", "2\n"),
        ("class/net/eth1/upper_bond0", ""),
        ("class/net/bond0/ifindex", "5\n"),
        ("class/net/bond0/upper_bond0.7", ""),
        ("class/net/bond0/lower_eth2", ""),
        ("class/net/bond0.7/ifindex", "6\n"),
        ("class/net/eth2/ifindex", "3\n"),
    ];
    let names = vec!["eth1".into(), "gone".into()];
    let found = crate::with_files(&files, |root| with_uppers(&root.resolve("/"), names)).unwrap();
    assert_eq!(BTreeSet::from_iter(found.into_values()), [2, 5, 6].into());
}

#[test]
fn the_running_kernel_tells_of_its_loopback() {
    let (loopback, ip) = (&interfaces(&[1].into()).unwrap()[&1], IpAddr::from([127, 0, 0, 1]));
    assert_eq!((loopback.addresses[&ip], loopback.local.contains(&ip)), (8, true));
}
