//! The messages of `--gpu`.

use rdma_health_probes::verbs::traffic::gpu::{Outcome, Side};
use serde::{Deserialize, Serialize};

use crate::preflight::campaign::gpu::Listing;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GpuCommand {
    List,
    /// Each task has the number of the child that is to run it. `Open` starts that child.
    Work(Vec<(u32, GpuTask)>),
    /// Ends all children, and waits until their GPUs are free.
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum GpuTask {
    /// The indexes are into the rank's examination and listing. A source has no GPU.
    Open {
        port: u8,
        gpu: Option<u8>,
    },
    Connect(Side),
    Transfer,
    Inspect,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::EnumTryAs)]
pub enum GpuReply {
    Listed(Listing),
    /// The outcome of each task, in the order of the tasks.
    Done(Vec<Outcome>),
    Closed,
}
