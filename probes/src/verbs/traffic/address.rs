//! A port's own address, and the route to a peer's.

use std::net::IpAddr;

use nix::errno::Errno;

use super::device::{Device, failed};
use super::flows::{driver, follows_labels};
use super::srd::Srd;
use super::{Address, Setup};
use crate::verbs::abi::{self, AddressAttr};
use crate::verbs::path::{UNICAST_LIDS, mtu_code};

/// A port's address, its SRD if it has that, and whether its packets are routed by LID.
pub fn describe(device: &Device, setup: &Setup) -> Result<(Address, Option<Srd>, bool), String> {
    let now = setup.path.current_port(&device.verbs, &device.context);
    let now = now.ok_or("its port is no longer active, or its GID has changed")?;
    let attributes = device.verbs.query(&device.context).map_err(failed("querying it"))?;
    let is_reliable = !attributes.lacks_rc();
    let srd = if is_reliable { None } else { Srd::of(device)? };
    let address = Address {
        gid: setup.path.gid,
        lid: now.lid,
        mtu: 128 << setup.path.mtu.map_or(5, mtu_code).min(now.active_mtu).max(1),
        is_reliable,
        srd: srd.as_ref().map(|it| it.access),
        follows_labels: driver(&setup.device).as_deref().is_some_and(follows_labels),
    };
    Ok((address, srd, now.link_layer == abi::LINK_INFINIBAND))
}

/// Builds the route to a peer. Multicast, broadcast and other non-unicast addresses are refused.
pub fn route_to(
    peer: &Address,
    own: &Address,
    setup: &Setup,
    is_routed_by_lid: bool,
) -> Result<AddressAttr, Errno> {
    let ip = peer.gid.to_canonical();
    // In an InfiniBand GID, the third 16-bit group is the LID by which other subnets reach the
    // port, and the fourth is the subnet's number: ncclIbRtrQp in NCCL.
    let [_, _, floating_lid, subnet, ..] = peer.gid.segments();
    let is_same_subnet = !is_routed_by_lid || subnet == own.gid.segments()[3];
    let lid = if is_same_subnet { peer.lid } else { floating_lid };
    let is_broadcast = matches!(ip, IpAddr::V4(ip) if ip.is_broadcast());
    if ip.is_multicast() || ip.is_unspecified() || is_broadcast {
        return Err(Errno::EADDRNOTAVAIL);
    }
    if is_routed_by_lid && !UNICAST_LIDS.contains(&lid) {
        return Err(Errno::ENETUNREACH);
    }
    let mut route = setup.path.address_of(peer.gid, lid, 255);
    (route.grh.traffic_class, route.sl) = (setup.traffic_class, setup.service_level);
    Ok(route)
}

#[test]
fn only_an_address_of_one_port_is_sent_to() {
    let address = |gid: &str, lid| Address {
        gid: gid.parse().unwrap(),
        lid,
        mtu: 4096,
        is_reliable: true,
        srd: None,
        follows_labels: false,
    };
    let own = address("fe80::1", 1);
    let path = crate::verbs::Path { port: 1, gid_index: 0, gid: own.gid, pkey_index: 0, mtu: None };
    let setup = Setup {
        device: "mlx5_0".into(),
        path,
        numa_node: None,
        is_strictly_ordered: false,
        traffic_class: 0,
        service_level: 0,
    };
    for (gid, lid, is_routed_by_lid, expected) in [
        ("::ffff:192.0.2.2", 0, false, Ok(0)),
        ("2001:db8:0:5::2", 0, false, Ok(0)),
        ("::ffff:224.0.0.1", 0, false, Err(Errno::EADDRNOTAVAIL)),
        ("::ffff:255.255.255.255", 0, false, Err(Errno::EADDRNOTAVAIL)),
        ("ff02::1", 0, false, Err(Errno::EADDRNOTAVAIL)),
        ("::", 0, false, Err(Errno::EADDRNOTAVAIL)),
        ("fe80::2", 7, true, Ok(7)),
        ("fe80::2", 0xc001, true, Err(Errno::ENETUNREACH)),
        ("fec0:0:0:5::2", 7, true, Err(Errno::ENETUNREACH)),
        ("fec0:0:9:5::2", 7, true, Ok(9)),
    ] {
        let route = route_to(&address(gid, lid), &own, &setup, is_routed_by_lid);
        assert_eq!(route.map(|it| it.dlid), expected, "{gid} {lid}");
    }
}
