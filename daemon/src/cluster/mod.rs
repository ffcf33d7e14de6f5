//! `rdma-health cluster`: reads many hosts' reports, and shows what no single host can see.
//!
//! A report is reduced as it arrives and then dropped, so that memory follows the number of
//! distinct groups and findings. Of each host only its name, its date and its rails' addresses
//! are kept.

mod age;
mod changes;
mod client;
mod fetch;
mod findings;
mod folder;
mod groups;
pub(super) mod propagation;
mod rails;
mod settings;
pub mod status;
mod summary;
mod target;
pub mod view;

use std::process::ExitCode;
use std::time::SystemTime;

pub use fetch::Options;
pub(super) use fetch::{check_targets, survey_visiting};

use crate::cluster::view::text::text;
pub use crate::cluster::view::{ClusterFinding, Hosts, Summary, Unread};
use crate::error::Failure;
use crate::kubernetes;
use crate::report::Report;
use crate::text::stdout;
use crate::units::time::{SINCE_HELP, parse_since};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A hostlist (head,n[004-008], with an optional :port), a URL, a saved report or a
    /// directory of them. A file or directory that exists wins over a host of its name:
    /// write NAME:10791 for the host
    #[arg(required_unless_present = "selector", value_name = "TARGET")]
    targets: Vec<String>,
    /// Also ask the nodes of a Kubernetes cluster, or those that a label selector matches. In a
    /// pod its service account lists them, and elsewhere kubectl
    #[arg(
        long = "kubernetes-nodes", value_name = "SELECTOR", num_args = 0..=1,
        require_equals = true, default_missing_value = ""
    )]
    selector: Option<String>,
    /// The port on which those nodes answer
    #[arg(
        long = "kubernetes-port", value_name = "PORT", requires = "selector",
        default_value_t = crate::http::DEFAULT_PORT, value_parser = clap::value_parser!(u16).range(1..)
    )]
    port: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[arg(
        long, value_name = "TIME", value_parser = parse_since, allow_hyphen_values = true,
        help = format!("Also list what has changed on the hosts since then. {SINCE_HELP}")
    )]
    since: Option<SystemTime>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let mut targets = fetch::targets(&args.targets, &args.options)?;
    if let Some(selector) = &args.selector {
        let nodes = kubernetes::addresses(selector).map_err(Failure::Other)?;
        if nodes.is_empty() {
            return Err(Failure::Other(format!("no node of the cluster matches {selector:?}")));
        }
        targets.add_named(nodes, args.port, args.options.uses_tls());
    }
    let survey = fetch::survey_since(targets, &args.options, args.since, &mut |_| {})?;
    if args.json {
        stdout::print_json(&survey)?;
    } else {
        stdout::print(&text(&survey))?;
    }
    Ok(survey.summary.status.exit_code().into())
}

/// A daemon whose cycle is stuck serves what it last saw, from which nothing follows.
fn is_stale(report: &Report) -> bool {
    report.sources.iter().any(|source| source.name == "cycle" && source.state.is_fault())
}

#[cfg(test)]
pub(crate) mod tests;
