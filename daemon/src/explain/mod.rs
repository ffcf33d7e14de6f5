//! `rdma-health explain`: names the cause of a failed job from its log.
//!
//! `lines` streams the log, and `skim` passes over its quiet parts. `envelope`, `attachment`, `clean`
//! and `rejoin` undo what loggers, terminals and mail did to it.
//!
//! `recognise` finds the `known` messages, `reason` says what each proves, and `scan` folds the
//! repeats. `nccl_info` and `nccl_setup` find the faults that have no message. `first_cause` orders
//! deaths and timeouts, and `ranking` the causes that stay open.
//!
//! With `--cluster`, `connections` keeps the endpoints and times of failed connections, and `join`
//! finds them in the reports. `conclude` picks the cause.

mod advice;
mod attachment;
mod blame;
mod clean;
mod conclude;
mod connections;
mod endpoint;
mod entry;
mod envelope;
mod first_cause;
mod join;
mod known;
mod lanes;
mod lines;
mod meanings;
mod messages;
mod nccl_info;
mod nccl_setup;
mod needles;
mod origin;
mod ranking;
mod read_ahead;
mod reason;
mod recognise;
mod rejoin;
pub mod render;
mod runtimes;
mod scan;
mod search;
mod skim;
mod stamp;
mod statuses;
mod timeline;

use jiff::tz::TimeZone;

pub use conclude::{Reports, conclude};
pub use lines::open;
pub use scan::scan;

use crate::cluster::{self, target::Targets};
use crate::error::Failure;

/// Asks the targets for their reports, and keeps what bears on the scanned log.
pub fn fetch_reports(
    scan: &scan::Scan,
    targets: Targets,
    options: &cluster::Options,
    zone: &TimeZone,
) -> Result<Reports, Failure> {
    let mut join = join::Join::new(&scan.connections, zone);
    let mut runtimes = runtimes::LowRuntimes::default();
    let survey = cluster::survey(targets, options, &mut |report| {
        join.visit(report);
        runtimes.visit(report);
    })?;
    Ok(Reports { survey, connections: join.finish(), runtimes, zone: zone.clone() })
}

#[cfg(test)]
mod tests;
