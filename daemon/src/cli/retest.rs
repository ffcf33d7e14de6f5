//! `rdma-health retest`: confirms or clears the hosts that `preflight` has blamed.

use std::process::ExitCode;
use std::time::Duration;

use super::cluster::FetchArgs;
use super::remote::SshArgs;
use crate::cluster::target;
use crate::error::Failure;
use crate::preflight::rendezvous::scheduled_nodes;
use crate::retest::{self, Options, view};
use crate::text::stdout;
use crate::units::duration;

#[derive(Debug, clap::Args)]
#[group(id = "retest")]
pub struct Args {
    /// The hosts among which to look for blamed ones and for their peers, as a hostlist such as
    /// n[001-500] with an optional :port [default: the scheduler's nodes]
    #[arg(value_name = "HOSTS")]
    hosts: Vec<String>,
    /// Only say which hosts would be tested, and with which peers
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// How long a rank may be late or silent [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = duration::second_to_day)]
    run_timeout: Option<Duration>,
    #[command(flatten)]
    ssh: SshArgs,
    #[command(flatten)]
    fetch: FetchArgs,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let Args { mut hosts, dry_run, json, run_timeout, ssh, fetch } = args;
    if hosts.is_empty() {
        hosts =
            scheduled_nodes().map_err(|why| Failure::Usage(format!("name the hosts: {why}")))?;
    }
    let (fetch, remote) = (fetch.into_options(None), ssh.into_remote(Vec::new()));
    let targets = target::parse_hostlists(&hosts, fetch.tls.wanted()).map_err(Failure::Usage)?;
    let options = Options { fetch, remote, run_timeout, is_dry_run: dry_run };
    let show = |it: &_| if json { Ok(()) } else { stdout::print(&view::tested(it)) };
    let summary = retest::run(targets, &options, show)?;
    stdout::print_either(json, &summary, view::summary)?;
    Ok(summary.status.exit_code().into())
}
