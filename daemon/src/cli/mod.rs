//! The command line. Each command has a module with its arguments and its `run` function.

mod bundle;
mod check;
mod check_config;
mod class;
mod cluster;
mod explain;
mod forget;
mod history;
mod logging;
mod manual;
mod mute;
mod node_condition;
mod paths;
mod preflight;
mod reader;
mod remote;
mod retest;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{CommandFactory, Parser, Subcommand};
use rdma_health_probes::{Fault, pmix, users, verbs};

use crate::error::Failure;
use crate::node::launchers;
use crate::text::stdout::{print, print_json};

/// Will an RDMA job launched here get its queues and memory? If not, why, and what is the fix?
#[derive(Debug, Parser)]
#[command(name = "rdma-health", version = crate::report::VERSION)]
#[command(
    after_help = "Exit status: 0 ok, 1 warn, 2 fail, 3 unknown, 64 wrong usage or configuration."
)]
struct Cli {
    /// The configuration file [default: /etc/rdma-health/config.toml, if it exists]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Check this host once, and say whether an RDMA job would start
    Check(check::Args),
    /// Run as a daemon: check this host at intervals, and answer over HTTP
    Serve(serve::Args),
    /// Compare hosts: find differences between peers, and low limits sent by submit hosts
    Cluster(cluster::Args),
    /// Run inside a job: test its limits on each node, and send traffic between its nodes
    Preflight(Box<preflight::Args>),
    /// Test the hosts that preflight has blamed against healthy peers, over ssh
    Retest(retest::Args),
    /// Name the cause of a failed job from its log
    Explain(explain::Args),
    /// Ask the local daemon what has changed, and when
    History(history::Args),
    /// Keep the alerts of this node quiet during maintenance
    Mute(mute::Args),
    /// Print the [[class]] that describes a known good node, for config.toml
    Class(class::Args),
    /// Pack the hardware's sysfs files and the report into an archive, for a bug report
    Bundle(bundle::Args),
    /// Accept that a device or its port was removed on purpose, or drop a blame
    Forget(forget::Args),
    /// Keep a Kubernetes node's condition and taint up to date; the Helm chart starts this
    NodeCondition(node_condition::Args),
    /// Print the JSON Schema of the report
    Schema,
    /// Validate the configuration, for example before a restart
    CheckConfig(check_config::Args),
    /// Write the man pages and shell completions
    Manual(manual::Args),
    /// Read files for the daemon that only root can read; systemd starts this
    #[command(hide = true)]
    Reader(reader::Args),
    #[command(hide = true, name = crate::preflight::ssh::rank::COMMAND)]
    SshRank(remote::RankArgs),
    #[command(hide = true, name = verbs::CHILD_COMMAND)]
    TryVerbs { request: String },
    #[command(hide = true, name = verbs::traffic::CHILD_COMMAND)]
    PassTraffic { setup: String },
    #[command(hide = true, name = verbs::traffic::gpu::CHILD_COMMAND)]
    ReachGpu,
    #[command(hide = true, name = users::CHILD_COMMAND)]
    LookUpUsers { request: String },
    #[command(hide = true, name = pmix::CHILD_COMMAND)]
    AskPmix { count: u32 },
}

fn run(cli: Cli) -> Result<ExitCode, Failure> {
    let file = cli.config.clone();
    let load = move || launchers::load_config(file.as_deref());
    let config = || load().map_err(Failure::Usage);
    let answer = |it: Result<String, Fault>| print(&it.map_err(|it| Failure::Other(it.detail))?);
    match cli.command {
        Command::Check(args) => return check::run(args, config()?),
        Command::Serve(args) => return serve::run(args, Arc::new(load)),
        Command::Cluster(args) => return config().and_then(|_| cluster::run(args)),
        Command::Explain(args) => return config().and_then(|_| explain::run(args)),
        Command::Preflight(args) => return preflight::run(*args, cli.config.as_deref(), config),
        Command::Retest(args) => return retest::run(args),
        Command::Mute(args) => return mute::run(args),
        Command::SshRank(args) => remote::serve_rank(&args, config()?)?,
        Command::History(args) => return history::run(&args),
        Command::Class(args) => return class::run(args, config()?),
        Command::Bundle(args) => return bundle::run(&args, config()?),
        Command::Forget(args) => return forget::run(&args),
        Command::NodeCondition(args) => return node_condition::run(args),
        Command::Manual(args) => return manual::run(args, Cli::command()),
        Command::Schema => print_json(&crate::report::Report::json_schema())?,
        Command::CheckConfig(args) => return check_config::run(&args, cli.config.as_deref()),
        Command::Reader(args) => reader::run(&args)?,
        Command::TryVerbs { request } => verbs::perform(&request),
        Command::PassTraffic { setup } => verbs::traffic::perform(&setup),
        Command::ReachGpu => verbs::traffic::gpu::perform(),
        Command::AskPmix { count } => answer(pmix::answer(count))?,
        Command::LookUpUsers { request } => answer(users::answer(&request))?,
    }
    Ok(ExitCode::SUCCESS)
}

pub fn main() -> ExitCode {
    const USAGE: u8 = 64;
    logging::start();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => {
            preflight::clear_host_lists(&Vec::from_iter(std::env::args_os()));
            match logging::stderr_is_journal() {
                true => log::error!("{error}"),
                false => drop(error.print()),
            }
            return ExitCode::from(USAGE);
        }
    };
    // The panic hook has logged the message. Catching the panic avoids Rust's exit status 101,
    // which is not one of the documented statuses.
    let crashed = |_| Err(Failure::Other("an internal error left the answer unknown".into()));
    std::panic::catch_unwind(|| run(cli)).unwrap_or_else(crashed).unwrap_or_else(|failure| {
        if logging::stderr_is_journal() {
            log::error!("{failure}");
        } else {
            eprint!("rdma-health: ");
            for line in failure.to_string().lines() {
                eprintln!("{}", crate::text::printable(line));
            }
        }
        ExitCode::from(match failure {
            Failure::Usage(_) => USAGE,
            Failure::Other(_) => crate::report::Status::Unknown.exit_code(),
        })
    })
}
