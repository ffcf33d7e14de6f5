//! Takes a QP through INIT to RTR, where a bad GID, P_Key or MTU is refused.
//!
//! The QP is addressed to its own port and never becomes ready to send.

use std::net::Ipv6Addr;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::abi::{self, AddressAttr, GlobalRoute, PortAttr, QpAttr};
use super::library::{Context, Qp, Verbs};

/// Higher LIDs are for multicast, or stand in for an Omni-Path LID that exceeds 16 bits.
pub(super) const UNICAST_LIDS: std::ops::Range<u16> = 1..0xc000;

/// The port, GID, P_Key and MTU with which a QP is connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    pub port: u8,
    pub gid_index: u8,
    /// On RoCE the GID must be a local address, or the kernel would send packets to resolve it.
    pub gid: Ipv6Addr,
    pub pkey_index: u16,
    /// The MTU in bytes. The port's active MTU is used if that is smaller, or if this is `None`.
    pub mtu: Option<u32>,
}

impl Path {
    /// The port's attributes, unless it has gone down or changed since the path was chosen.
    pub(super) fn current_port(&self, verbs: &Verbs, context: &Context) -> Option<PortAttr> {
        let port = verbs.query_port(context, self.port).ok()?;
        let gid = verbs.query_gid(context, self.port, self.gid_index)?;
        let has_lid = port.link_layer != abi::LINK_INFINIBAND || UNICAST_LIDS.contains(&port.lid);
        (port.state == abi::PORT_ACTIVE && has_lid && gid.0 == self.gid.octets()).then_some(port)
    }

    /// The port's active MTU in bytes.
    pub(super) fn active_mtu(&self, verbs: &Verbs, context: &Context) -> Option<u32> {
        let code = self.current_port(verbs, context)?.active_mtu;
        (1..=5).contains(&code).then(|| 128 << code)
    }

    /// Builds a peer's address, always with a GRH. RoCE and some virtual functions demand one, and
    /// if the packet reaches a port with the same LID on another fabric, that port sees the wrong
    /// GID and drops the packet.
    pub(super) fn address_of(&self, gid: Ipv6Addr, dlid: u16, hop_limit: u8) -> AddressAttr {
        let (dgid, sgid_index) = (abi::Gid(gid.octets()), self.gid_index);
        let grh = GlobalRoute { dgid, sgid_index, hop_limit, ..GlobalRoute::default() };
        AddressAttr { grh, dlid, is_global: 1, port_num: self.port, ..AddressAttr::default() }
    }

    /// Takes the QP to RTR. Each state needs exactly these attributes: qp_state_table in verbs.c.
    pub(super) fn connect(&self, verbs: &Verbs, qp: &Qp, port: &PortAttr) -> Result<(), Errno> {
        let mut attributes = QpAttr {
            port_num: self.port,
            pkey_index: self.pkey_index,
            path_mtu: self.mtu.map_or(port.active_mtu, |it| mtu_code(it).min(port.active_mtu)),
            dest_qp_num: qp.number(),
            ah_attr: self.address_of(self.gid, port.lid, 1),
            ..QpAttr::default()
        };
        let (init, rtr) = match qp.kind {
            abi::QPT_RC => (abi::RC_TO_INIT, abi::RC_TO_RTR),
            _ => (abi::UD_TO_INIT, abi::UD_TO_RTR),
        };
        for (state, mask) in [(abi::QPS_INIT, init), (abi::QPS_RTR, rtr)] {
            attributes.qp_state = state;
            verbs.modify_qp(qp, &mut attributes, mask)?;
        }
        Ok(())
    }
}

/// `enum ibv_mtu` counts from 1 for 256 bytes to 5 for 4096.
pub(super) fn mtu_code(bytes: u32) -> u32 {
    bytes.clamp(256, 4096).ilog2() - 7
}

#[test]
fn mtus_are_rounded_down_to_those_that_verbs_knows() {
    assert_eq!([0, 256, 1024, 1500, 4096, 10240].map(mtu_code), [1, 1, 3, 3, 5, 5]);
}
