//! What a report says of the ports that jobs use.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::words;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OtherPort {
    pub device: String,
    pub port: u32,
    pub why: String,
    /// Whether a job could use it, if it were told to.
    #[serde(skip)]
    pub is_fit: bool,
    /// Whether it is as likely to be a dead rail as a spare port.
    #[serde(skip)]
    pub may_be_fabric: bool,
}

/// What it rests on that a port is a rail, and so how grave its loss is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Basis {
    Configured,
    /// A library's setting names it.
    Named,
    #[default]
    Likeness,
    /// It is the host's best, but looks like any server's Ethernet port.
    Guessed,
}

/// In its fields, `null` stands for unknown and for what its transport lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Rail {
    pub device: String,
    pub port: u32,
    /// Why it is taken for a rail.
    pub why: String,
    pub transport: Transport,
    /// False also for a port that has a link, if its RoCE is turned off.
    pub active: bool,
    pub netdev: Option<String>,
    pub netdev_mtu: Option<u32>,
    /// The most bytes of payload in one RDMA packet.
    pub mtu: Option<u32>,
    /// On InfiniBand.
    pub lid: Option<u32>,
    /// The entries that are set.
    pub gids: Option<Vec<Gid>>,
    /// The entries that are set. RoCE has the default key alone, and it is not listed.
    pub pkeys: Option<Vec<PKey>>,
    /// On RoCE: the networks that any routing table reaches through its interfaces, such as
    /// `10.0.0.0/16`. `null` also where there are more than 64.
    pub routes: Option<Vec<String>>,
    pub nccl: Option<Choice>,
    pub ucx: Option<Choice>,
    /// The kernel's totals of the few counters that are watched. `link_downed` counts flaps.
    pub counters: BTreeMap<String, u64>,
    /// How far each of them has risen within `links.window`.
    pub recent: BTreeMap<String, u64>,
    #[serde(skip)]
    pub basis: Basis,
    /// How often it went down since the last cycle.
    #[serde(skip)]
    pub new_flaps: u64,
}

impl Rail {
    pub const FLAPS: &str = "link_downed";

    /// As the libraries' settings name it: `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }

    pub fn gid(&self, index: u32) -> Option<&Gid> {
        self.gids.iter().flatten().find(|gid| gid.index == index)
    }

    /// The entry that jobs should use on RoCE: the first of version 2 with an IPv4 address, or
    /// else with a global IPv6 one.
    pub fn routable_gid(&self) -> Option<&Gid> {
        let routable = self.gids.iter().flatten().filter(|gid| gid.is_routable());
        routable.min_by_key(|gid| (!gid.is_ipv4(), gid.index))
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
    /// 1 or 2, on RoCE.
    #[serde(default)]
    pub roce_version: Option<u8>,
    /// The interface that has the address, which may be a VLAN or a bond above the rail's own.
    #[serde(default)]
    pub netdev: Option<String>,
    /// Of the address on that interface.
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

    /// Version 1 has no IP header, and no router forwards a link-local address.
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

/// What a library would do on one rail, under the site's settings. A job's environment overrides them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Choice {
    /// Whether it would open this port at all.
    pub used: bool,
    pub gid_index: Option<u32>,
    /// `null` beside an index means that the entry is empty.
    pub gid: Option<Gid>,
    pub pkey: Option<PKey>,
    pub mtu: Option<u32>,
    pub traffic_class: Option<u32>,
    /// The settings that bear on these, in the order in which they are read. What none sets
    /// follows the library's own rule.
    pub chain: Vec<Setting>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Setting {
    pub name: String,
    pub value: String,
    pub file: String,
    pub line: u32,
    /// False for one that another line overrides.
    pub in_effect: bool,
}
