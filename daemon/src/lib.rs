//! Predicts the limits that RDMA jobs really get, proves them on each HCA and names the fix.

#![forbid(unsafe_code)]

// A module imports only from those below it in this list. `tests/e2e/layers.rs` checks that.
mod cli;

mod server;

mod explain;

mod preflight;

mod cluster;

mod kubernetes;

mod node;

mod config;

mod report;

mod http;

mod units;

mod text;

mod error;

pub use cli::main;
pub use units::hostlist;

/// The entry points of the targets in fuzz/.
#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    pub use jiff::tz::TimeZone;

    pub use crate::explain::{conclude, scan};
    pub use crate::preflight::fuzzing::receive;
    pub use crate::units::time::{local_time, parse_since};
}
