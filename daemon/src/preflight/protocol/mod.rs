//! The TCP protocol between rank 0 and the other ranks, and its messages.
//!
//! A rank's [`Client`] connects to rank 0's [`Listener`], and sends a [`Hello`] over a signed
//! [`channel`]. From then on it polls: each [`Request`] gets one [`Response`], which may carry a
//! [`Command`] from the [`Coordinator`]. A change to any message needs a new [`version`].

mod channel;
mod client;
mod coordinator;
mod gpu;
mod listener;
mod run_key;
mod version;

use rdma_health_probes::network::neighbours::{Query, Table};
use rdma_health_probes::verbs::traffic::{Outcome, Task};
use serde::{Deserialize, Serialize};

#[cfg(any(test, feature = "fuzzing"))]
pub use self::channel::receive_every_way;
pub use self::client::{Client, Disconnect};
pub use self::coordinator::{Arrival, Coordinator, heartbeat};
pub use self::gpu::{GpuCommand, GpuReply, GpuTask};
pub use self::listener::{Listener, listen};
pub use self::run_key::RunKey;
pub use self::version::{FIRST_VERSION, VERSION};
use super::campaign::PortError;
use super::results::Examination;
use super::sockets;
use crate::report::Status;
use crate::report::notice::{Receipt, RunOutcome};

/// The first frame of each connection.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub rank: u32,
    /// A random id, which tells a rank that reconnects from a second process that claims its rank.
    pub process: u64,
}

impl Hello {
    pub fn new(rank: u32) -> std::io::Result<Self> {
        Ok(Self { rank, process: u64::from_ne_bytes(channel::random()?) })
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum HelloReply {
    Admitted {
        /// How often the rank must poll while it works.
        #[serde(rename = "pulse_ms")]
        heartbeat_ms: u32,
    },
    Refused(String),
    /// A rank other than 0 was reached, and gives rank 0's address.
    Elsewhere(std::net::SocketAddr),
}

/// A rank's poll. It is idempotent, so the rank can send it again after it reconnects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The number of the last command that the rank has received.
    #[serde(rename = "order")]
    pub last_command: u32,
    /// The result of that command, once it has finished.
    #[serde(rename = "answer")]
    pub result: Option<CommandResult>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Response {
    #[serde(rename = "news")]
    pub message: ServerMessage,
    /// Set when rank 0 has no descriptor to spare. It then closes the connection, and an idle rank
    /// polls again after this long.
    #[serde(rename = "call_again_ms")]
    pub poll_again_ms: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ServerMessage {
    Nothing,
    #[serde(rename = "Order")]
    Command(u32, Command),
    End(Decision),
}

/// How the run ended, and whether the ranks start the job's command.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub status: Status,
    pub may_start: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Examine,
    /// Starts the workers of these ports, and does not wait for them to open their devices.
    StartWorkers(Vec<u8>),
    Sockets(sockets::Task),
    /// At most one task for each port, by the port's index in the rank's examination.
    Work(Vec<(u8, Task)>),
    Neighbours(Vec<Query>),
    Gpu(GpuCommand),
    /// Asks the rank to tell its own daemon what the run has shown about its host.
    TellDaemon(RunOutcome),
    /// Asks the rank to stop its port workers, and to say whether it can start the job's command.
    Prepare,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::EnumTryAs)]
pub enum CommandResult {
    Examined(Examination),
    Sockets(sockets::Answer),
    /// The outcome of each task, in the order of the tasks.
    Done(Vec<Result<Outcome, PortError>>),
    /// Empty if the neighbour table could not be read.
    Neighbours(Table),
    Gpu(GpuReply),
    Told(Result<Receipt, String>),
    /// Whether the rank will start the job's command if it is told to.
    Prepared(bool),
}
