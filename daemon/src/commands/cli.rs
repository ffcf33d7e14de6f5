//! The command line. Each command keeps its own options and `run` in its module.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand};
use rdma_health_probes::{pmix, users, verbs};

use crate::commands::logging;
use crate::launchers;

/// Why a command could not do its job.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Wrong usage or configuration: exit status 64.
    #[error("{0}")]
    Usage(String),
    /// Anything else leaves the answer unknown: exit status 3.
    #[error("{0}")]
    Other(String),
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Other(error.to_string())
    }
}

/// Will an RDMA job launched here get its queues and memory? If not, why, and what is the fix?
#[derive(Debug, Parser)]
#[command(name = "rdma-health", version = crate::model::report::VERSION)]
#[command(
    after_help = "Exit status: 0 ok, 1 warn, 2 fail, 3 unknown, 64 wrong usage or configuration."
)]
pub struct Cli {
    /// The configuration file [default: /etc/rdma-health/config.toml, if it exists]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Look at this host once, and say whether an RDMA job would start
    Check(crate::commands::check::Args),
    /// Keep looking, and answer over HTTP
    Serve(crate::commands::serve::Args),
    /// Compare hosts: drift between peers, and what submit hosts send to compute nodes
    Cluster(crate::commands::cluster::Args),
    /// Run as the job: prove its limits on each node, and pass traffic between its nodes
    Preflight(crate::commands::preflight::Args),
    /// Name the cause of a failed job from its log
    Explain(crate::commands::explain::Args),
    /// Ask the local daemon what has changed, and when
    History(crate::commands::history::Args),
    /// Print the [[class]] that describes a known good node, for config.toml
    Class(crate::commands::class::Args),
    /// Pack what is read of the hardware into an archive, for a bug report
    Bundle(crate::commands::bundle::Args),
    /// Accept that a device or its port is gone on purpose
    Forget(crate::commands::forget::Args),
    /// Keep a Kubernetes node's condition and taint; the Helm chart starts this
    NodeCondition(crate::commands::kubernetes::Args),
    /// Print the JSON Schema of the report
    Schema,
    /// Validate the configuration, as before a restart
    CheckConfig(crate::commands::check_config::Args),
    /// Write the man pages and shell completions
    Manual(crate::commands::manual::Args),
    /// Read for the service what only root can; systemd starts this
    #[command(hide = true)]
    Reader(crate::commands::reader::Args),
    #[command(hide = true, name = verbs::CHILD_COMMAND)]
    TryVerbs { request: String },
    #[command(hide = true, name = verbs::traffic::CHILD_COMMAND)]
    PassTraffic { setup: String },
    #[command(hide = true, name = users::CHILD_COMMAND)]
    LookUpUsers { request: String },
    #[command(hide = true, name = pmix::CHILD_COMMAND)]
    AskPmix { count: u32 },
}

fn run(cli: Cli) -> Result<ExitCode, Failure> {
    let file = cli.config.clone();
    let load = move || launchers::load_config(file.as_deref());
    let config = || load().map_err(Failure::Usage);
    match cli.command {
        Command::Check(args) => return crate::commands::check::run(args, config()?),
        Command::Serve(args) => return crate::commands::serve::run(args, Arc::new(load)),
        Command::Cluster(args) => {
            return config().and_then(|_| crate::commands::cluster::run(&args));
        }
        Command::Explain(args) => {
            return config().and_then(|_| crate::commands::explain::run(&args));
        }
        Command::Preflight(args) => return crate::commands::preflight::run(args, config),
        Command::History(args) => return crate::commands::history::run(&args),
        Command::Class(args) => return crate::commands::class::run(args, config()?),
        Command::Bundle(args) => return crate::commands::bundle::run(&args, config()?),
        Command::Forget(args) => return crate::commands::forget::run(&args),
        Command::NodeCondition(args) => return crate::commands::kubernetes::run(args),
        Command::Manual(args) => return crate::commands::manual::run(args),
        Command::Schema => print_json(&crate::model::fabric::FullReport::json_schema())?,
        Command::CheckConfig(args) => {
            return crate::commands::check_config::run(&args, cli.config.as_deref());
        }
        Command::Reader(args) => crate::commands::reader::run(&args)?,
        Command::TryVerbs { request } => verbs::perform(&request),
        Command::PassTraffic { setup } => verbs::traffic::perform(&setup),
        Command::AskPmix { count } => {
            print(&pmix::answer(count).map_err(|fault| Failure::Other(fault.detail))?)?;
        }
        Command::LookUpUsers { request } => {
            print(&users::answer(&request).map_err(|fault| Failure::Other(fault.detail))?)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes to standard output. A reader that has seen enough, such as `head`, is no failure.
pub fn print(text: &str) -> Result<(), Failure> {
    match std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<(), Failure> {
    print(&(serde_json::to_string_pretty(value).map_err(std::io::Error::from)? + "\n"))
}

pub fn main() -> ExitCode {
    const USAGE: u8 = 64;
    logging::start();
    let parsed = Cli::try_parse();
    if parsed.as_ref().is_err_and(clap::Error::use_stderr) {
        crate::commands::preflight::refuse(&Vec::from_iter(std::env::args_os()));
    }
    let cli = match parsed {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && logging::stderr_is_journal() => {
            log::error!("{error}");
            return ExitCode::from(USAGE);
        }
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { USAGE } else { 0 });
        }
    };
    // The panic has been logged. Its own exit status would be none of ours.
    let crashed = |_| Err(Failure::Other("an internal error left the answer unknown".into()));
    std::panic::catch_unwind(|| run(cli)).unwrap_or_else(crashed).unwrap_or_else(|failure| {
        if logging::stderr_is_journal() {
            log::error!("{failure}");
        } else {
            eprint!("rdma-health: ");
            for line in failure.to_string().lines() {
                eprintln!("{}", crate::model::text::printable(line));
            }
        }
        ExitCode::from(match failure {
            Failure::Usage(_) => USAGE,
            Failure::Other(_) => crate::model::report::Status::Unknown.exit_code(),
        })
    })
}
