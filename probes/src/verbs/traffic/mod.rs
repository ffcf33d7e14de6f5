//! Traffic between the ports of a job. A child drives each port, because a driver can hang or crash
//! its caller: it reads a [`Task`] on each line of its input, and prints an [`Outcome`] for each.

mod abi;
mod child;
mod device;
mod exchange;
mod memory;
mod port;
mod speed;

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::Path;
pub use child::perform;

/// The hidden command that calls [`perform`].
pub const CHILD_COMMAND: &str = "pass-traffic";
/// How many links a port has open at once.
pub const MAX_LINKS: usize = 16;
pub const SMALL_BYTES: usize = 64;

/// The child's argument.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub device: String,
    pub path: Path,
    pub traffic_class: u8,
    pub service_level: u8,
}

/// A link is named by its place among those of the last `Open`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    Describe,
    /// Closes the earlier links.
    Open {
        links: usize,
    },
    /// A link without a peer stays unconnected.
    Connect {
        peers: Vec<Option<(Address, Queue)>>,
    },
    /// Sends, writes and reads on the chosen links at once. Each step may take `patience_ms`.
    Exchange {
        chosen: Vec<bool>,
        patience_ms: u16,
    },
    /// Checks what the peers have sent and written.
    Inspect,
    Measure {
        link: usize,
    },
    /// Finds out how much of a core this host can spare.
    Gauge,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Described(Address),
    Opened(Vec<Queue>),
    /// For each link, where `Connect`, `Exchange` or `Inspect` met with one.
    Setbacks(Vec<Option<StageError>>),
    Measured {
        latency_seconds: Option<f32>,
        gbps: f32,
    },
    CpuShare(f32),
    /// The port can do nothing more.
    Broken(String),
}

/// Where a port is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub gid: Ipv6Addr,
    pub lid: u16,
    /// In bytes.
    pub mtu: u16,
    /// RC, or else UD.
    pub is_reliable: bool,
}

/// One end of a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    pub number: u32,
    /// Gives its first sequence number and the bytes that it sends.
    pub seed: u32,
    pub link: u8,
    /// Where its port's test buffer is.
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
    /// An errno or a completion's status.
    Refused(String),
    Silence,
}

pub type StageError = (Stage, TransferError);
