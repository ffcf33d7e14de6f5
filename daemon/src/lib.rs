//! Predicts the limits that RDMA jobs really get, proves them on each HCA and names the fix.

#![forbid(unsafe_code)]

mod cli;
mod cluster;
mod config;
mod error;
mod explain;
mod http;
mod kubernetes;
mod node;
mod preflight;
mod report;
mod retest;
mod server;
mod text;
mod units;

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
