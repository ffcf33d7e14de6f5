//! `rdma-health explain`: names the cause of a failed job from its log.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use jiff::tz::TimeZone;

use super::cluster::FetchArgs;
use crate::cluster::target;
use crate::error::Failure;
use crate::explain::{self, render};
use crate::report::Status;
use crate::text::stdout;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The job's log [default: standard input]
    file: Option<PathBuf>,
    /// Also look for the cause in these hosts' reports. Takes the same targets as `cluster`
    #[arg(long, value_name = "TARGET", num_args = 1..)]
    cluster: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fetch: FetchArgs,
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let path = args.file.as_deref().filter(|&path| path != Path::new("-"));
    let name = path.map_or_else(|| "standard input".into(), Path::to_string_lossy);
    let (log, suspected_format) =
        explain::open(path).map_err(|error| Failure::Usage(format!("{name}: {error}")))?;
    // The targets are parsed first, so that a wrong one is refused before a long log is read.
    let (options, has_cluster) = (args.fetch.into_options(None), !args.cluster.is_empty());
    let targets = target::parse(&args.cluster, options.tls.wanted()).map_err(Failure::Usage)?;
    let scan = explain::scan(log, has_cluster)
        .map_err(|error| Failure::Other(format!("{name}: {error}")))?;
    match suspected_format.map(|format| format!("it is {format}")).or(scan.unsearched.clone()) {
        Some(why) if scan.matches.is_empty() => {
            return Err(Failure::Usage(format!("{name}: {why}")));
        }
        Some(why) if scan.status() != Status::Fail => {
            eprintln!("rdma-health: not all was searched: {why}")
        }
        _ => {}
    }
    if scan.lines == 0 && args.file.is_none() && has_cluster {
        return Err(Failure::Usage(format!("{name} is empty: name a log, before --cluster")));
    }
    let zone = TimeZone::system();
    let reports = has_cluster.then(|| explain::fetch_reports(&scan, targets, &options, &zone));
    let explanation = explain::conclude(scan, reports.transpose()?);
    stdout::print_either(args.json, &explanation, |it| render::text(it, &zone))?;
    Ok(explanation.status.exit_code().into())
}
