//! `rdma-health cluster`: reads many hosts' reports, and shows what no single host can see.
//!
//! A report is reduced as it arrives and then dropped, so that memory follows the number of
//! distinct groups and findings. Of each host only its name is kept.

mod client;
mod fetch;
mod findings;
mod groups;
mod propagation;
mod settings;
mod summary;
mod target;
mod tls;

use std::process::ExitCode;

pub use fetch::{Options, survey};

use crate::commands::cli::{self, Failure};
use crate::present::cluster::text::text;
pub use crate::present::cluster::text::{describe_finding, describe_unread};
pub use crate::present::cluster::{ClusterFinding, Hosts, Summary, Unread};
pub use crate::present::fix_text::describe_fix;
pub use crate::present::wrap::paragraph;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A hostlist (head,n[004-008], with an optional :port), a URL, a saved report
    /// (a name with a slash or ending in .json) or a directory of them
    #[arg(required = true, value_name = "TARGET")]
    targets: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let summary = survey(&args.targets, &args.options)?;
    if args.json {
        cli::print_json(&summary)?;
    } else {
        cli::print(&text(&summary))?;
    }
    Ok(summary.status.exit_code().into())
}

#[cfg(test)]
pub(crate) mod tests;
