//! Moves bytes from a peer's memory into a GPU's. A child drives each side of the link, with a QP
//! of its own. It reads one [`Task`] per line of input, and prints an [`Outcome`] for each.
//!
//! The same bytes first go into host memory on the same QP, so that a fault of the link is not
//! taken for one of GPUDirect.

mod child;
mod data_direct;
mod register;
mod side;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Address, Setup};
use crate::gpu::topology::Place;
use crate::gpu::{Gpu, Obstacle};
pub use child::perform;

/// The hidden command that calls [`perform`].
pub const CHILD_COMMAND: &str = "reach-gpu";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    /// Finds the GPUs, and where they and these RDMA devices sit.
    List {
        devices: Vec<String>,
        topology_file: PathBuf,
        with_data_direct: bool,
    },
    /// Creates a QP and registers memory. The side without a GPU is the source of the bytes.
    Open {
        setup: Setup,
        gpu: Option<GpuSetup>,
    },
    Connect(Side),
    /// Posts the requests, on the side whose turn that is, and waits for them.
    Transfer,
    /// Checks the bytes that have reached this side.
    Inspect,
}

pub type Outcome = Result<Answer, Obstacle>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::EnumTryAs)]
pub enum Answer {
    Listed(Inventory),
    /// The registration is `None` on the source's side.
    Opened(Side, Option<Registration>),
    /// The first thing that went wrong in `Connect`, `Transfer` or `Inspect`, if anything did.
    Done(Option<Setback>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    pub gpus: Vec<(Gpu, Option<Place>)>,
    /// One for each device that was asked about.
    pub cards: Vec<Card>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// With Data Direct, this is the place of the card's second PCI function, beside the GPU.
    pub place: Option<Place>,
    pub has_data_direct: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuSetup {
    pub gpu: Gpu,
    /// Whether dma-buf is tried before peer memory, or after it.
    pub prefers_dma_buf: bool,
    pub with_data_direct: bool,
    /// Whether a coherent GPU is mapped through its PCIe link, and not through the CPU.
    pub over_pcie: bool,
}

/// What the other side must know to connect to a child, and to reach its memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Side {
    pub address: Address,
    pub qp_number: u32,
    /// The seed for the first packet sequence number, and for the bytes that a source holds.
    pub seed: u32,
    /// The address and the remote key of the buffer in host memory.
    pub host: (u64, u32),
    pub gpu: Option<(u64, u32)>,
}

/// How a GPU's memory is made known to a card.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
pub enum Way {
    #[strum(serialize = "dma-buf")]
    DmaBuf,
    /// A dma-buf, which the card reaches through its second PCI function.
    #[strum(serialize = "Data Direct")]
    DataDirect,
    #[strum(serialize = "peer memory")]
    PeerMemory,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Registration {
    /// `None` if both ways were refused.
    pub way: Option<Way>,
    /// Why dma-buf did not work, if it was tried.
    pub dma_buf: Option<Refusal>,
    pub peer_memory: Option<Refusal>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Refusal {
    NotOfferedByGpu,
    NotOfferedByCard,
    /// A call failed. The text names it and its error.
    Failed(String),
    /// The registration failed with ENOMEM. The text names the call.
    NoRoom(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Setback {
    /// The link could not be connected, or did not carry the bytes into host memory.
    Link(String),
    /// The request that was to put the bytes into GPU memory failed, or never completed.
    Request(String),
    /// That request completed, but the GPU's memory holds other bytes.
    WrongBytes,
}
