//! `rdma-health cluster`: reads many hosts' reports, and shows what no single host can see.
//!
//! A report is reduced as it arrives and then dropped, so that memory follows the number of
//! distinct groups and findings. Of each host only its name and date are kept.

mod age;
mod client;
mod fetch;
mod findings;
mod folder;
mod groups;
pub(super) mod packing;
mod parse;
pub(super) mod propagation;
mod settings;
mod summary;
mod target;
mod tls;

use std::process::ExitCode;

pub use fetch::{Options, survey};
pub(super) use fetch::{survey_visiting, survey_with_caveats};

use crate::commands::cli::{self, Failure};
use crate::present::cluster::text::text;
pub use crate::present::cluster::text::{describe_finding, describe_unread};
pub use crate::present::cluster::{ClusterFinding, Hosts, Summary, Unread};
pub use crate::present::fix_text::describe_fix;
pub use crate::present::wrap::paragraph;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A hostlist (head,n[004-008], with an optional :port), a URL, a saved report or a
    /// directory of them. A file or directory that exists wins over a host of its name:
    /// write NAME:10791 for the host
    #[arg(required = true, value_name = "TARGET")]
    targets: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let survey = survey_visiting(&args.targets, &args.options, &mut |_, _| {})?;
    if args.json {
        cli::print_json(&survey)?;
    } else {
        cli::print(&text(&survey))?;
    }
    Ok(survey.summary.status.exit_code().into())
}

#[cfg(test)]
pub(crate) mod tests;
