//! Predicts the limits that RDMA jobs really get, proves them on each HCA and names the fix.

#![forbid(unsafe_code)]

// A layer imports only from those below it in this list. `tests/e2e/layers.rs` holds them to that.
mod commands;

mod present;

mod judge;

mod prove;

mod observe;

mod launchers;

mod libraries;

mod config;

mod model;

pub use commands::{cli, cluster, explain};
pub use model::{hostlist, report, text};

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::commands::preflight::fuzzing::receive;
    pub use crate::model::event::{local_time, parse_since};
}
