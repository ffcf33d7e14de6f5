//! Tests the TCP connections that NCCL and Gloo make between ranks before any RDMA traffic.
//!
//! Each rank works out its [`plan`] while it examines itself, and listens as the libraries would.
//! Rank 0's [`survey`] says who connects to whom, and the ranks do so on the [`wire`]. After a
//! failure, the hosts' other interfaces are tried as [`candidates`]. Then [`blame`] locates the
//! fault, and [`wording`] describes it. Only `wire` does any I/O.

mod blame;
mod candidates;
pub mod plan;
mod survey;
#[cfg(test)]
mod tests;
mod wire;
mod wording;

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use serde::{Deserialize, Serialize};

pub use self::survey::Survey;
pub use self::wire::Listeners;
use crate::report::Status;

/// The most interfaces of Gloo's that are tested.
const MAX_GLOO_INTERFACES: u8 = 4;
/// The most addresses that a rank offers in place of the one that a library chose.
const MAX_OFFERS: usize = 24;

/// What a rank would listen for, and where.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub choices: Vec<Choice>,
    /// The rank's listeners greet with this random number, which proves who answered.
    pub token: u64,
    /// Tells the network namespaces of one host apart.
    pub namespace: Option<u64>,
    pub ephemeral_ports: Option<[u16; 2]>,
    /// The rank's other addresses. It listens on them, and tells rank 0, only after a failure.
    #[serde(skip)]
    pub offers: Vec<Offer>,
    /// All of the rank's addresses. A connection to one of them never leaves the host.
    #[serde(skip)]
    pub own_addresses: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Purpose {
    Nccl,
    /// The same sockets under the rules of NCCL 2.27. The job's release of NCCL is not known.
    OlderNccl,
    /// NCCL's bootstrap, which chooses by rules of its own if `NCCL_COMM_ID` is set.
    NcclBootstrap,
    /// The interface at this position in `GLOO_SOCKET_IFNAME`.
    Gloo(u8),
}

impl Purpose {
    const fn is_gloo(self) -> bool {
        matches!(self, Self::Gloo(_))
    }
}

/// How sure it is that the job uses a library. The surest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Certainty {
    /// The job's own options or variables say so.
    Known,
    /// A GPU or the site's files suggest it, and nothing speaks against it.
    Assumed,
    /// The job seems to use another library, so a fault only warns.
    Doubtful,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    pub purpose: Purpose,
    pub certainty: Certainty,
    /// The settings that led to the choice, in words.
    pub basis: String,
    pub listener: Result<Listener, NoListener>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NoListener {
    /// The library finds no interface, and so fails.
    NoInterface,
    /// The test could not be set up, for this reason.
    Untested(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listener {
    pub interface: String,
    pub prefix_length: u8,
    pub address: Address,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    pub ip: IpAddr,
    /// The listener's index for its interface. NCCL and Gloo use it unchanged on the other host.
    pub scope_id: u32,
    /// A low and a high ephemeral port, so that a filter on part of the range shows on every host.
    pub ports: [u16; 2],
}

impl Address {
    fn with_port(self, port: u16) -> SocketAddr {
        match self.ip {
            IpAddr::V4(ip) => (ip, port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.scope_id).into(),
        }
    }

    const fn is_link_local(self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }
}

/// An address that NCCL would take if it were given the name of its interface and its family.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub listener: Listener,
    /// Whether the job's `NCCL_SOCKET_FAMILY` must change before NCCL takes this address.
    pub needs_family: bool,
    /// Whether this is the interface's first address, which is the one that Gloo takes.
    pub suits_gloo: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// Listen on the plan's offers too.
    Offer,
    /// Connect to each address, and expect its token.
    Connect { targets: Vec<(Address, u64)>, patience_ms: u16 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::EnumTryAs)]
pub enum Answer {
    Offered(Vec<Offer>),
    /// The outcome for each target, in their order.
    Connected(Vec<Outcome>),
}

/// How a connection went. Of two outcomes, the greater says more about a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Outcome {
    Reached,
    /// No socket could be made, or the peer accepted and then did not greet, as a busy one may.
    Untested,
    /// The greeting arrived, and the full-sized packets after it did not.
    Stalled,
    Silence,
    Refused,
    /// The neighbour did not answer ARP, or a router or firewall rejected the connection.
    HostUnreachable,
    NoRoute,
    /// Something other than the peer answered.
    Stranger,
    /// The connection failed, and the connecting host has the peer's address itself.
    OwnAddress,
    /// Gloo refuses a peer whose address is of another family than its own.
    OtherFamily,
}

impl Outcome {
    fn is_failure(self) -> bool {
        self > Self::Untested
    }
}

/// One row of a run's result: where a rank would listen for a library, and how that went.
#[derive(Clone, Debug, Serialize)]
pub struct Socket {
    pub rank: u32,
    pub library: &'static str,
    pub interface: Option<String>,
    pub address: Option<IpAddr>,
    pub status: Status,
    /// Whether a rank on another host connected to it.
    pub reached: bool,
}
