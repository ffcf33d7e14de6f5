//! Traffic between the ports of a job. A driver can hang or crash its caller, so a child drives
//! each port. The child reads one [`Task`] per line of input, and prints an [`Outcome`] for each.

mod abi;
mod address;
mod burst;
mod child;
mod device;
mod exchange;
mod flows;
pub mod gpu;
mod memory;
mod placement;
mod port;
mod speed;
mod srd;

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::Path;
pub use burst::{CounterRises, LOSS_COUNTERS, MAX_BURST};
pub use child::perform;
pub use flows::{
    Class, FlowPlan, MAX_CLASSES, MAX_FLOWS, MAX_LABELS, place_of_flow, udp_source_port,
};
pub use speed::MEASURED_FLOWS;
pub use srd::{EfaError, RemoteAccess};

/// The hidden command that calls [`perform`].
pub const CHILD_COMMAND: &str = "pass-traffic";
/// How many links a port has open at once.
pub const MAX_LINKS: usize = 16;
pub const SMALL_BYTES: usize = 64;

/// The port that a child drives, and how it addresses packets. This is the child's argument.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub device: String,
    pub path: Path,
    /// The card's NUMA node, to which the child moves.
    pub numa_node: Option<u32>,
    /// Whether the job's settings forbid relaxed ordering on PCIe.
    pub is_strictly_ordered: bool,
    pub traffic_class: u8,
    pub service_level: u8,
}

/// A command to a port's child. Links are identified by their index since the last `Open`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    Describe,
    /// Closes all earlier links, and creates the QPs of each new link, as far as there is room.
    Open {
        links: Vec<LinkSize>,
        /// Whether `Inspect` is to say how far the device's loss counters rose meanwhile.
        with_counters: bool,
    },
    /// Connects each link to its peer. A link without a peer stays unconnected.
    Connect {
        peers: Vec<Option<Peer>>,
    },
    /// Tests this many flows of each link, all at once. It ends when nothing has completed for
    /// `patience_ms`.
    Exchange {
        flows: Vec<u8>,
        patience_ms: u16,
    },
    /// Sends a burst of datagrams on each chosen link.
    Burst {
        chosen: Vec<bool>,
    },
    /// Checks what the peers have sent and written.
    Inspect,
    /// Registers the buffer that `Measure` needs at both ends of a link.
    RegisterBulk,
    Measure {
        link: usize,
        /// How many flows in the class of the job's data both ends have connected.
        flows: u8,
        peer: BulkBuffer,
    },
    /// Measures which share of a CPU core is free, since a busy host makes links look slow.
    Gauge,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::EnumTryAs)]
pub enum Outcome {
    Described(Address),
    Opened(Vec<OpenEnd>),
    /// How many flows of each link are connected.
    Connected(Vec<Result<u8, StageError>>),
    Exchanged(Vec<Sent>),
    /// Whether each link's whole burst was sent.
    BurstSent(Vec<bool>),
    Inspected(Vec<Received>, Option<CounterRises>),
    Bulk {
        /// The buffer, or why there is none.
        buffer: Result<BulkBuffer, String>,
        /// Whether the child could not move to the CPUs and the memory of its card's NUMA node.
        is_away_from_card: bool,
    },
    Measured {
        latency_seconds: Option<f32>,
        gbps: f32,
    },
    CpuShare(f32),
    /// The task failed for the whole port, for this reason.
    Broken(String),
}

/// What a peer must know to connect to a port.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub gid: Ipv6Addr,
    pub lid: u16,
    /// The path MTU in bytes.
    pub mtu: u16,
    /// Whether the port uses RC queue pairs. Otherwise it uses SRD, or else UD.
    pub is_reliable: bool,
    /// What the port can do with remote memory, if it uses SRD.
    pub srd: Option<RemoteAccess>,
    /// Whether the driver is known to send from the [`udp_source_port`] of a flow's label.
    pub follows_labels: bool,
}

impl Address {
    /// Whether the two ports use the same type of QP.
    pub const fn fits(&self, other: &Self) -> bool {
        self.is_reliable == other.is_reliable && self.srd.is_some() == other.srd.is_some()
    }

    /// What the port's QPs can do with remote memory.
    pub fn remote_access(&self) -> RemoteAccess {
        if self.is_reliable { RemoteAccess::ALL } else { self.srd.unwrap_or_default() }
    }

    const fn uses_ud(&self) -> bool {
        !self.is_reliable && self.srd.is_none()
    }
}

/// How many flows a link is to have, and how many datagrams each of its ends sends in a burst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LinkSize {
    pub flows: u8,
    pub burst: u16,
    /// Whether the link's speed may be measured, for which each flow needs a deep send queue.
    pub is_measured: bool,
}

/// The QPs that a port has opened for one link.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OpenEnd {
    /// The first flow.
    pub queue: Queue,
    /// The QP numbers of the other flows.
    pub flows: Vec<u32>,
    /// The number of the QP that counts datagrams.
    pub burst: Option<u32>,
}

/// The far end of a link, and how this end is to address it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub address: Address,
    pub end: OpenEnd,
    pub plan: FlowPlan,
}

/// How one end's part of an exchange went.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sent {
    /// The first flow's error, or else a refusal on another flow.
    pub error: Option<StageError>,
    /// A bit for each flow on which not even a small message was acknowledged.
    pub no_small: u32,
    /// A bit for each flow that passed a small message, and then fell silent.
    pub no_full: u32,
}

/// What one end has received.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Received {
    /// What is missing or wrong on the first flow.
    pub error: Option<StageError>,
    /// How many datagrams of the burst arrived, if they were counted.
    pub datagrams: Option<u16>,
    /// Whether a request that timed out in this end's exchange has still not completed.
    pub has_unanswered: bool,
}

/// The memory into which peers write to measure their bandwidth to a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BulkBuffer {
    pub address: u64,
    pub key: u32,
}

/// One end of a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    pub number: u32,
    /// The seed for this end's first packet sequence number, and for the test data that it sends.
    pub seed: u32,
    pub link: u8,
    /// The virtual address of the port's shared buffer, for which `key` is the remote key.
    pub buffer: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    Connect,
    Small,
    Full,
    Write,
    Read,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TransferError {
    WrongBytes,
    /// A call or a work request failed, with this errno or completion status.
    Refused(String),
    Efa(EfaError),
    Silence,
}

/// The stage at which a link failed, and how it failed.
pub type StageError = (Stage, TransferError);
