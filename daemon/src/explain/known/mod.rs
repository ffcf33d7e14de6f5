//! The catalogue of known messages. To add one, add a line to a table and to tests/samples.txt.

mod deaths;
mod findings;
mod nccl_diagnostics;
mod rdma;
mod shared_memory;
mod slurm;
mod sockets;
mod start_up;
pub mod unlisted;

use std::sync::LazyLock;

pub use slurm::host as host_by_scheduler;

use super::messages::Message;

/// If several messages fit a line, the one that starts first wins, and then the longest.
pub static ALL: LazyLock<Vec<Message>> = LazyLock::new(|| {
    let tables = [
        rdma::ALL,
        sockets::ALL,
        shared_memory::ALL,
        nccl_diagnostics::ALL,
        start_up::ALL,
        deaths::ALL,
        slurm::ALL,
        unlisted::ALL,
    ];
    tables.into_iter().flatten().copied().chain(findings::all()).collect()
});
