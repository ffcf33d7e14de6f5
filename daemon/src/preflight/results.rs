//! What a run of `preflight` found: its ranks, the links between their ports, and who is to blame.

use std::collections::BTreeSet;
use std::net::IpAddr;

use rdma_health_probes::verbs::traffic::RemoteAccess;
use rdma_health_probes::verbs::traffic::gpu::Way;
use serde::{Deserialize, Serialize, Serializer};

use super::campaign::addressing::Addressing;
pub use super::card::Card;
use super::link_flows::{FirstFailure, Flows, Packets};
use super::sockets::{Plan, Socket};
use super::switches::SwitchNames;
use crate::cluster::view::Hosts;
use crate::node::libraries::gpu_direct::GpuDirectSettings;
pub use crate::node::libraries::{Library, Pairing};
use crate::report::notice::Receipt;
use crate::report::rail::{Gid, PKey, Transport};
use crate::report::{Code, Finding, Status, words};

#[derive(Clone, Debug, Default)]
pub struct Run {
    pub status: Status,
    /// The start of the run, in seconds since 1970.
    pub started_at: u64,
    pub seconds: f64,
    pub pairs: Pairs,
    pub with_bandwidth: bool,
    /// The speed in Gb/s below which a link fails.
    pub min_gbps: Option<f32>,
    /// How many rounds of disjoint pairs were planned. Retests of failed links do not count.
    pub rounds: u32,
    pub ranks: Vec<Rank>,
    /// The name of each set of ports that are meant to reach each other, such as `mlx5_3`.
    pub rails: Vec<String>,
    pub ends: Vec<Endpoint>,
    pub links: Vec<Link>,
    pub crossings: Crossings,
    /// Where each rank would listen for the TCP connections of NCCL and Gloo.
    pub sockets: Vec<Socket>,
    /// `None` without `--gpu`.
    pub gpus: Option<Vec<GpuTest>>,
    /// The findings, with the gravest first.
    pub findings: Vec<RunFinding>,
    /// The hosts without which the run would not have failed.
    pub bad_hosts: Vec<String>,
}

impl Run {
    /// Whether the ranks named at least two leaves.
    pub fn has_switches(&self) -> bool {
        let mut named = self.ranks.iter().map(|it| &it.switches).filter(|it| !it.is_empty());
        named.next().is_some_and(|first| named.any(|it| it != first))
    }

    /// The hosts that took part in the whole run, and on which nothing failed.
    pub fn good_hosts(&self) -> BTreeSet<&String> {
        let is_untested = |it: &&RunFinding| it.finding.code == Code::RankMissing;
        let missing = self.findings.iter().filter(is_untested).flat_map(|it| &it.hosts);
        let failed =
            self.ranks.iter().filter(|it| it.status == Status::Fail).flat_map(|it| &it.host);
        let left_out: BTreeSet<_> = missing.chain(failed).chain(&self.bad_hosts).collect();
        self.ranks.iter().flat_map(|it| &it.host).filter(|it| !left_out.contains(it)).collect()
    }

    pub fn ends_of(&self, link: &Link) -> [&Endpoint; 2] {
        [link.from, link.to].map(|index| &self.ends[index as usize])
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Pairs {
    /// Each port with its two neighbours, and with a port behind another switch
    #[default]
    Ring,
    /// Each port with every other on its rail
    All,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum CrossRail {
    /// As the settings of the job's library say
    #[default]
    Auto,
    /// Test traffic between rails, and fail if it does not pass
    Yes,
    /// Test nothing between rails
    No,
}

/// How many links between different rails were tested. They are not among [`Run::links`].
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Crossings {
    pub passed: usize,
    pub failed: usize,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Rank {
    pub rank: u32,
    /// `None` for a rank that never joined, unless the launcher said where it was to run.
    pub host: Option<String>,
    pub status: Status,
    #[serde(skip_serializing_if = "SwitchNames::is_empty")]
    pub switches: SwitchNames,
    /// What the host's daemon answered, if this rank was the one to tell it the outcome.
    #[serde(skip)]
    pub receipt: Option<Result<Receipt, String>>,
}

/// What one rank finds when it examines itself, and sends to rank 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Examination {
    /// The host's name as the scheduler knows it.
    pub host: String,
    #[serde(default)]
    pub switches: SwitchNames,
    pub status: Status,
    /// Only the rank itself needs these settings, so they are not sent.
    #[serde(skip)]
    pub gpu_direct: GpuDirectSettings,
    /// The findings that bear on this job, with the gravest first. They name no host and no pid, so
    /// that the result can show the same fault of many ranks once.
    pub findings: Vec<Finding>,
    /// The ports that the job's library would open, including rails that are down.
    pub ports: Vec<JobPort>,
    #[serde(default)]
    pub sockets: Plan,
    #[serde(default)]
    pub addressing: Box<Addressing>,
}

impl Examination {
    /// Puts the switches that were given, if any, in place of those that the scheduler names.
    pub fn behind(mut self, given: Option<SwitchNames>) -> Self {
        self.switches = given.unwrap_or(self.switches);
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobPort {
    pub device: String,
    pub port: u8,
    pub transport: Transport,
    /// The library whose rules chose `route`.
    pub library: Library,
    #[serde(default)]
    pub pairing: Pairing,
    /// The kernel's number for the device, which orders the devices that have no PCI address.
    pub kernel_index: Option<u32>,
    /// On RoCE, the networks that are routed through the port, each with its prefix length. `None`
    /// if they are unknown, or too many to send.
    pub routes: Option<Vec<(IpAddr, u8)>>,
    pub netdev: Option<String>,
    pub netdev_mtu: Option<u32>,
    /// `None` for a software device such as soft-RoCE, whose stated rate says nothing of its speed.
    pub rate_gbps: Option<f32>,
    /// The address of the device's PCI function. A software device has none.
    pub pci_address: Option<String>,
    /// The NUMA node of the device, if the host's firmware names one.
    pub numa_node: Option<u32>,
    #[serde(default)]
    pub card: Card,
    /// Whether the library's settings forbid relaxed ordering on PCIe.
    #[serde(default)]
    pub is_strictly_ordered: bool,
    /// `None` if the port can send no traffic. A finding then says why, except for iWARP.
    pub route: Option<Route>,
}

impl JobPort {
    /// `mlx5_0` for a device's first port, and `mlx5_0:2` for its second.
    pub fn name(&self) -> String {
        if self.port > 1 { format!("{}:{}", self.device, self.port) } else { self.device.clone() }
    }
}

/// The values with which a port's queue pairs are connected.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub gid: Gid,
    /// On RoCE, the index of the GID that jobs should use, if `gid` is a different one.
    pub better_gid_index: Option<u32>,
    /// Only InfiniBand and Omni-Path have a P_Key.
    pub pkey: Option<PKey>,
    /// The library's own limit on the MTU. The port's MTU is used if it is smaller.
    pub mtu: Option<u32>,
    pub traffic_class: u8,
    /// See [`TrafficClass::setting`].
    pub class_setting: Option<String>,
    pub service_level: u8,
    /// The classes in which the library sends besides that of its data, one for each variable.
    #[serde(default)]
    pub other_classes: Vec<TrafficClass>,
}

impl Route {
    /// Every class in which the library sends on this port, beginning with that of its data.
    pub fn classes(&self) -> impl Iterator<Item = TrafficClass> {
        let Self { traffic_class: value, service_level, .. } = *self;
        let data = TrafficClass { value, service_level, setting: self.class_setting.clone() };
        std::iter::once(data).chain(self.other_classes.iter().cloned())
    }
}

/// A traffic class and service level in which a library sends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrafficClass {
    pub value: u8,
    pub service_level: u8,
    /// The variable that chooses the class, such as `NCCL_IB_FIFO_TC`. It is `None` if the driver
    /// forces the class, so that no variable can change it.
    pub setting: Option<String>,
}

/// One port of one rank, which can be an end of links.
#[derive(Clone, Debug, Default)]
pub struct Endpoint {
    pub rank: u32,
    /// An index into [`Run::rails`].
    pub rail: u32,
    pub port: JobPort,
    /// The index of `port` in its rank's [`Examination::ports`].
    pub port_index: u8,
    /// The port has no reliable connections, as on EFA.
    pub sends_datagrams: bool,
    /// What the port can do with remote memory, if its datagrams are SRD and not UD.
    pub srd: Option<RemoteAccess>,
    /// The port's speed was measured without the CPUs or the memory of its card's NUMA node.
    pub is_away_from_card: bool,
    /// The driver is known to derive the UDP source port from the flow label.
    pub follows_labels: bool,
    /// The port's MTU in bytes, known once the port has been opened.
    pub mtu: Option<u16>,
}

/// A tested pair of ports. A run can have millions, so `from` and `to` are indexes into
/// [`Run::ends`]. A port that had no partner is linked to itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Link {
    #[serde(skip)]
    pub from: u32,
    #[serde(skip)]
    pub to: u32,
    pub result: LinkResult,
    /// The step at which the link failed.
    pub step: Option<Step>,
    #[serde(rename = "trouble")]
    pub error: Option<LinkError>,
    pub tries: u8,
    /// Why the link failed at first, if it passed when it was tried again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retried: Option<FirstFailure>,
    #[serde(flatten)]
    pub flows: Flows,
    #[serde(flatten)]
    pub packets: Packets,
    pub latency_seconds: Option<f32>,
    /// The bandwidth in the direction from `from` to `to`.
    pub gbps: Option<f32>,
    pub gbps_back: Option<f32>,
    /// Whether the link was judged slow. Its `result` is still `ok`.
    pub slow: bool,
}

words! {
    LinkResult { Ok = "ok", Fail = "fail", _ => Unknown = "unknown" }
}

words! {
    Step { Connect = "connect", Small = "small", FullMtu = "full_mtu", Write = "write", _ => Read = "read" }
}

/// Why a link's result is not `ok`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkError {
    NoAnswer,
    /// The driver or the other end returned an error.
    Refused,
    WrongBytes,
    /// Some of the link's flows pass, and others do not.
    DeadFlows,
    /// One traffic class passes, and one of the job's does not.
    ClassDropped,
    /// The link seemed slow, but one of its hosts had no CPU to spare.
    HostBusy,
    /// The link seemed slow, but one of its ends was kept away from its card's NUMA node.
    AwayFromCard,
    /// One of the link's ends could not take part.
    NotTested,
}

/// How one GPU's memory was reached.
#[derive(Clone, Debug, Serialize)]
pub struct GpuTest {
    /// The rank that tested the GPU. Other ranks of the host may see it too.
    pub rank: u32,
    pub host: String,
    pub pci_address: String,
    pub device: Option<String>,
    pub port: Option<u8>,
    /// The host that the bytes came from, which is `host` on a loopback connection.
    pub peer: Option<String>,
    pub result: LinkResult,
    pub way: Option<Way>,
}

/// A finding that one or more ranks share.
#[derive(Clone, Debug, Default, Serialize)]
pub struct RunFinding {
    /// The finding's summary does not name `hosts`, and its fix has advice but no commands.
    #[serde(flatten)]
    pub finding: Finding,
    /// The hosts of `ranks`, which may be unknown for ranks that never joined.
    #[serde(serialize_with = "as_hostlist")]
    pub hosts: Vec<String>,
    /// The ranks that have the finding, in ascending order.
    pub ranks: Vec<u32>,
    /// `None` unless the finding is about traffic between ports.
    pub blame: Option<Blame>,
    /// The hosts on the other side of a partition, or of a bad way between two switches.
    #[serde(serialize_with = "as_hostlist")]
    pub peers: Vec<String>,
    /// `None` unless the blame is [`Blame::Switch`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub switch: Option<BlamedSwitch>,
}

#[derive(Clone, Debug, Serialize)]
pub struct BlamedSwitch {
    /// For [`Suspect::Between`], the names of the switches as a hostlist.
    pub name: String,
    /// A name may stand for one switch on each rail, so only this rail's is blamed.
    pub rail: String,
    pub suspect: Suspect,
    /// Whether some of the rail's hosts are behind no bad switch.
    #[serde(skip)]
    pub is_avoidable: bool,
}

/// The part of a blamed switch in which the fault lies.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Suspect {
    Switch,
    Uplinks,
    /// The way between several switches, none of which is shown to be at fault alone.
    Between,
}

fn as_hostlist<S: Serializer>(hosts: &[String], serializer: S) -> Result<S::Ok, S::Error> {
    Hosts(hosts.into()).serialize(serializer)
}

words! {
    /// Where a fault of the fabric lies.
    Blame {
        Port = "port",
        /// Every port of one host has the fault.
        Node = "node",
        /// Two ports that each reach other ports do not reach each other.
        Path = "path",
        Partition = "partition",
        /// A switch or its uplinks. The finding stands for all the hosts behind it.
        Switch = "switch",
        /// Most links of the rail have the fault.
        Rail = "rail",
        _ =>
        /// Too few hosts took part to locate the fault.
        Undecided = "undecided"
    }
}
