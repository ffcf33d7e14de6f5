//! Hostlists, sizes, durations and times, as people read and write them.

mod duration;
pub mod hostlist;
mod size;
pub mod time;

pub use duration::{parse_duration, parse_seconds_or_duration};
pub use size::{bounds, bytes, limit, parse_bytes, parse_limit};
