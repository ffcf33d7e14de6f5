//! `rdma-health class`: prints the `[[class]]` that describes a known good node.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use super::paths::PathArgs;
use crate::config::{self, Config};
use crate::error::Failure;
use crate::node::class::{self, UnfitNode};
use crate::node::cycle::Collector;
use crate::node::launchers;
use crate::node::rules::{self, Question};
use crate::report::{Report, Status, parse};
use crate::text::file::read_at_most;
use crate::text::{printable, stdout};

const MAX_REPORT_MIB: u64 = 8;

#[derive(Debug, clap::Args)]
#[command(after_help = "Exit status: 0 printed, 1 printed with warnings, 2 the node is not good, \
    3 its rails are unknown, 64 wrong usage.")]
pub struct Args {
    /// What `check --json` printed on the node, or - for standard input [default: look at this host]
    #[arg(value_name = "REPORT")]
    report: Option<PathBuf>,
    /// The name of the class [default: the node's present class, or else "compute"]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// The hosts that belong to the class, such as g[001-128] [default: the node alone]
    #[arg(long, value_name = "HOSTLIST")]
    hosts: Option<String>,
    #[command(flatten)]
    paths: PathArgs,
}

pub fn run(args: Args, config: Config) -> Result<ExitCode, Failure> {
    let report = match &args.report {
        Some(file) => {
            load(file).map_err(|it| Failure::Other(format!("{}: {it}", file.display())))?
        }
        None => {
            let (config, question) = (Arc::new(config), Question::default());
            let mut collector = Collector::new(config.clone(), args.paths.roots()?, None);
            let observation = collector.collect(true, &question);
            rules::evaluate(&observation, &config, &question).report
        }
    };
    let name = args.name.as_ref().or(report.class.as_ref()).map_or("compute", String::as_str);
    let hosts = args.hosts.as_ref().unwrap_or(&report.host);
    config::class_hosts(hosts).map_err(|error| Failure::Usage(format!("--hosts: {error}")))?;
    let say = |line: &str| eprintln!("rdma-health: {}", printable(line));
    let status = match class::describe(&report, name, hosts) {
        Ok(class) => {
            // A saved report may hold values that are not valid in a configuration.
            launchers::config_from_text(&class.toml).map_err(|problem| {
                Failure::Other(format!("the configuration would refuse this class: {problem}"))
            })?;
            stdout::print(&class.toml)?;
            class.warnings.iter().for_each(|warning| say(&format!("warning: {warning}")));
            if class.warnings.is_empty() { Status::Ok } else { Status::Warn }
        }
        Err(UnfitNode { status, why }) => {
            say(&format!("{} cannot be the model for a class: {why}", report.host));
            status
        }
    };
    Ok(status.exit_code().into())
}

fn load(file: &Path) -> Result<Report, String> {
    let json = match file.to_str() {
        Some("-") => read_at_most(std::io::stdin(), MAX_REPORT_MIB),
        _ => File::open(file).and_then(|it| read_at_most(it, MAX_REPORT_MIB)),
    };
    parse::report(&json.map_err(|error| error.to_string())?)
}
