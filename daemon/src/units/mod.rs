//! Hostlists, sizes, durations and times, as people read and write them.

pub mod duration;
pub mod hostlist;
mod size;
pub mod time;

pub use size::{bounds, bytes, limit, parse_bytes, parse_limit};
