//! The rails in a report. A rail is a port that jobs are meant to use.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::words;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OtherPort {
    pub device: String,
    pub port: u32,
    pub why: String,
    /// Whether a job could use the port if its settings named it.
    #[serde(skip)]
    pub is_fit: bool,
    /// Whether the port is as likely to be a dead rail as to be a spare port.
    #[serde(skip)]
    pub may_be_fabric: bool,
}

/// Why a port counts as a rail. This decides the severity of a finding about that port.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Basis {
    Configured,
    /// A setting of NCCL or UCX names the port.
    Named,
    #[default]
    Likeness,
    /// The port is the best that the host has, but looks like an ordinary Ethernet port.
    Guessed,
}

/// A port that jobs are meant to use. A field is `null` if its value is unknown, or does not exist
/// on the rail's transport.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Rail {
    pub device: String,
    pub port: u32,
    /// Why the port counts as a rail.
    pub why: String,
    pub transport: Transport,
    /// Whether the port is active. False if RoCE is turned off on the port, even if it has a link.
    pub active: bool,
    pub netdev: Option<String>,
    pub netdev_mtu: Option<u32>,
    /// The most bytes of payload in one RDMA packet.
    pub mtu: Option<u32>,
    /// The local identifier, on InfiniBand.
    pub lid: Option<u32>,
    /// The entries of the GID table that are set.
    pub gids: Option<Vec<Gid>>,
    /// The entries of the P_Key table that are set. RoCE has only the default key, which is not
    /// listed.
    pub pkeys: Option<Vec<PKey>>,
    /// On RoCE, the networks that any routing table reaches through the rail's interfaces, such as
    /// `10.0.0.0/16`. `null` if there are more than 64.
    pub routes: Option<Vec<String>>,
    /// The IPv4 addresses in the rail's subnets that the host has on interfaces of no rail. Left
    /// out if there is none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_addresses: Vec<OtherAddress>,
    /// On RoCE, the port's priority flow control. Left out if the driver does not tell.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pfc: Option<Pfc>,
    pub nccl: Option<Choice>,
    pub ucx: Option<Choice>,
    /// The kernel's totals for the counters that are watched. `link_downed` counts link flaps.
    pub counters: BTreeMap<String, u64>,
    /// How much each of `counters` has risen within `links.window`.
    pub recent: BTreeMap<String, u64>,
    #[serde(skip)]
    pub basis: Basis,
    /// How often the link went down since the last cycle.
    #[serde(skip)]
    pub new_flaps: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OtherAddress {
    pub address: IpAddr,
    pub prefix_length: Option<u8>,
    pub netdev: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Pfc {
    /// The priorities that have flow control. A lossy port has none.
    pub priorities: Vec<u8>,
    /// The DSCP values that are mapped to those priorities. `null` if the port maps no DSCP at all.
    pub dscp: Option<Vec<u8>>,
}

impl Rail {
    pub const FLAPS: &str = "link_downed";

    /// The rail's name in the form that NCCL's and UCX's settings use: `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }

    pub fn gid(&self, index: u32) -> Option<&Gid> {
        self.gids.iter().flatten().find(|gid| gid.index == index)
    }

    /// The GID that jobs should use on RoCE: the first RoCE v2 entry with an IPv4 address, or else
    /// the first with a global IPv6 address.
    pub fn routable_gid(&self) -> Option<&Gid> {
        let routable = self.gids.iter().flatten().filter(|gid| gid.is_routable());
        routable.min_by_key(|gid| (!gid.is_ipv4(), gid.index))
    }
}

impl std::fmt::Display for Rail {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} port {}", self.device, self.port)
    }
}

words! {
    #[derive(PartialOrd, Ord)]
    Transport {
        Infiniband = "infiniband",
        Roce = "roce",
        Iwarp = "iwarp",
        Efa = "efa",
        OmniPath = "omni_path",
        _ => Other = "other"
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Gid {
    pub index: u32,
    /// An IPv4 address is written as `::ffff:192.0.2.1`.
    pub address: Ipv6Addr,
    /// The RoCE version, 1 or 2. `null` on other transports.
    #[serde(default)]
    pub roce_version: Option<u8>,
    /// The interface that has the address, which may be a VLAN or a bond above the rail's own.
    #[serde(default)]
    pub netdev: Option<String>,
    /// The prefix length that the address has on `netdev`.
    #[serde(default)]
    pub prefix_length: Option<u8>,
}

impl Gid {
    pub const fn ip(&self) -> IpAddr {
        self.address.to_canonical()
    }

    pub const fn is_ipv4(&self) -> bool {
        self.ip().is_ipv4()
    }

    pub const fn is_link_local(&self) -> bool {
        self.address.is_unicast_link_local()
    }

    pub fn subnet(&self) -> Option<IpNet> {
        Some(IpNet::new(self.ip(), self.prefix_length?).ok()?.trunc())
    }

    pub const fn family(&self) -> &'static str {
        match (self.is_ipv4(), self.is_link_local()) {
            (true, _) => "IPv4",
            (_, true) => "link-local",
            _ => "IPv6",
        }
    }

    /// RoCE v1 has no IP header, and no router forwards a link-local address.
    pub fn is_routable(&self) -> bool {
        self.roce_version == Some(2) && !self.is_link_local()
    }
}

impl std::fmt::Display for Gid {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}", self.ip())?;
        self.roce_version.map_or(Ok(()), |version| write!(f, " (RoCE v{version})"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PKey {
    pub index: u32,
    /// The top bit is set for a full member of the partition.
    pub key: u16,
}

impl PKey {
    pub const fn partition(self) -> u16 {
        self.key & 0x7fff
    }

    pub const fn is_full_member(self) -> bool {
        self.key & 0x8000 != 0
    }
}

/// What NCCL or UCX would choose on one rail under the site's settings. A job's environment can
/// override those settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Choice {
    /// Whether the library would open this port at all.
    pub used: bool,
    pub gid_index: Option<u32>,
    /// The entry at `gid_index`. If that index is set, `null` means that the entry is empty.
    pub gid: Option<Gid>,
    pub pkey: Option<PKey>,
    pub mtu: Option<u32>,
    pub traffic_class: Option<u32>,
    /// The settings that affect this choice, in the order in which the library reads them. A value
    /// that no setting gives is the library's default.
    pub chain: Vec<Setting>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Setting {
    pub name: String,
    pub value: String,
    pub file: String,
    pub line: u32,
    /// False if another line overrides this setting.
    pub in_effect: bool,
}
