//! `rdma-health cluster`: reads many hosts' reports, and shows what no single host can see.
//!
//! `target` and `fetch` get the reports, `builder` reduces them to a [`Survey`], and `view` prints
//! it. Each report is reduced as it arrives and then dropped, so memory grows with the number of
//! distinct groups and findings. Only the name, date and rail addresses are kept for every host.

pub mod addressing;
mod age;
mod builder;
mod changes;
mod client;
mod fetch;
mod findings;
mod folder;
mod groups;
mod propagation;
mod rails;
mod settings;
pub mod target;
pub mod view;
mod vote;

pub use fetch::{Options, fetch, survey};
pub use view::Survey;

use crate::report::Report;

/// Whether the daemon's polling loop is stuck, so that its report may be out of date.
fn is_stale(report: &Report) -> bool {
    report.sources.iter().any(|source| source.name == "cycle" && source.state.is_fault())
}

#[cfg(test)]
pub(crate) mod fixtures;
#[cfg(test)]
mod tests;
