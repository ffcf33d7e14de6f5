//! The properties of a rail that must be the same on its peers. `cluster` and the metrics use them.

use super::rail::{Gid, Rail, Transport};

/// The kind of network that a GID is on. UCX refuses to connect ports of different kinds: see
/// `uct_ib_iface_dev_addr_is_reachable` in its ib_iface.c.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Network {
    RoceV1,
    LinkLocal,
    Ipv6,
    Ipv4,
    /// An InfiniBand or Omni-Path subnet, identified by its prefix.
    #[strum(to_string = "{0:#018x}")]
    Subnet(u64),
    /// InfiniBand subnets that a router joins.
    Flid,
}

impl Network {
    /// The network of the GID that UCX would choose on this rail.
    pub fn of(rail: &Rail) -> Option<Self> {
        let gid = rail.ucx.as_ref()?.gid.as_ref()?;
        Some(match (rail.transport, gid.roce_version, gid.address.segments()) {
            (Transport::Roce, Some(1), _) => Self::RoceV1,
            (Transport::Roce, Some(2), _) if gid.is_ipv4() => Self::Ipv4,
            (Transport::Roce, Some(2), _) if gid.is_link_local() => Self::LinkLocal,
            (Transport::Roce, Some(2), _) => Self::Ipv6,
            // Such a GID holds a floating LID: see `uct_ib_iface_gid_extract_flid` in UCX.
            (Transport::Infiniband, _, [0xfec0, 0, 1..=u16::MAX, ..]) => Self::Flid,
            (Transport::Infiniband | Transport::OmniPath, ..) => {
                Self::Subnet((gid.address.to_bits() >> 64) as u64)
            }
            _ => return None,
        })
    }

    pub fn describe(&self) -> String {
        match self {
            Self::RoceV1 => "a RoCE v1 GID".into(),
            Self::LinkLocal => "a link-local GID".into(),
            Self::Ipv6 => "a RoCE v2 GID of IPv6".into(),
            Self::Ipv4 => "a RoCE v2 GID of IPv4".into(),
            Self::Subnet(_) => format!("a GID of subnet prefix {self}"),
            Self::Flid => "a GID with a routed FLID".into(),
        }
    }
}

/// The GID that a job should be told to use on RoCE. If a rail has several routable addresses, as
/// on two VLANs, the one that the site's NCCL settings choose is preferred.
pub fn job_gid(rail: &Rail) -> Option<&Gid> {
    let first = rail.routable_gid().filter(|_| rail.transport == Transport::Roce)?;
    let chosen = rail.nccl.as_ref().and_then(|nccl| nccl.gid.as_ref());
    chosen.filter(|gid| gid.is_routable() && gid.is_ipv4() == first.is_ipv4()).or(Some(first))
}

pub fn has_partitions(rail: &Rail) -> bool {
    matches!(rail.transport, Transport::Infiniband | Transport::OmniPath)
}
