//! `rdma-health preflight`: tests the job's ranks, and then becomes the job's command.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use clap::value_parser;
use rdma_health_probes::signals;

use super::paths::PathArgs;
use super::remote::SshArgs;
use crate::config::Config;
use crate::error::Failure;
use crate::preflight::rendezvous::{HostPort, MAX_RANKS, Overrides};
use crate::preflight::results::{CrossRail, Library, Pairs};
use crate::preflight::switches::SwitchNames;
use crate::preflight::{self, Options, Scope, output, ssh};
use crate::report::Status;
use crate::units::hostlist::Hostlist;

#[derive(Debug, clap::Args)]
#[group(id = "preflight")]
pub struct Args {
    /// Start a rank on each of these hosts over ssh, such as n[001-004], and need no launcher
    #[arg(long, value_name = "HOSTLIST", value_parser = Hostlist::parse)]
    #[arg(conflicts_with_all = ["rank", "ranks", "rendezvous", "run_id", "switches", "requeue", "command"])]
    hosts: Option<Hostlist>,
    /// Which ports of each rail pass traffic
    #[arg(long, value_enum, default_value_t)]
    pairs: Pairs,
    /// Whether the job needs each rail to reach the others
    #[arg(long, value_enum, default_value_t)]
    cross_rail: CrossRail,
    /// Also measure latency and bandwidth, and name what is slow
    #[arg(long)]
    bandwidth: bool,
    /// Fail a link that carries less than this many Gb/s; implies --bandwidth
    #[arg(long, value_name = "N", value_parser = gbps, allow_negative_numbers = true)]
    min_gbps: Option<f32>,
    /// Also have a peer write into each GPU's memory, and check the bytes
    #[arg(long)]
    gpu: bool,
    /// Choose devices, GID and P_Key as this library does [default: the library that has settings]
    #[arg(long, value_enum)]
    library: Option<Library>,
    /// How long a rank may be late or silent, such as 90s. Between pods, the default is 5m
    /// [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = crate::units::duration::second_to_day)]
    timeout: Option<Duration>,
    /// The switches that this rank's host is behind, widest first, such as spine1,leaf4
    /// [default: from the launcher]
    #[arg(long, value_name = "NAMES")]
    switches: Option<SwitchNames>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with a heat map of each rail
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the hosts that failed as a hostlist, for --exclude
    #[arg(long, value_name = "FILE")]
    bad_hosts: Option<PathBuf>,
    /// Also write the hosts on which nothing failed as a hostlist, for a job that took spares
    #[arg(long, value_name = "FILE")]
    good_hosts: Option<PathBuf>,
    /// After a failure, put the batch job back into the queue without the bad hosts. It is started
    /// at most TRIES times [default: 3]
    #[arg(long, value_name = "TRIES", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "3", value_parser = value_parser!(u32).range(1..=1000))]
    requeue: Option<u32>,
    /// Exit with this status, and not 2, after a failure; also whenever the command is not started
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    fail_status: Option<u8>,
    /// Also write metrics, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
    /// This process's rank, from 0 [default: from the launcher]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..i64::from(MAX_RANKS)))]
    rank: Option<u32>,
    /// How many ranks there are [default: from the launcher, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_RANKS)))]
    ranks: Option<u32>,
    /// Where rank 0 listens; without a port, 10792 if it is free [default: from the launcher]
    #[arg(long, value_name = "HOST[:PORT]")]
    rendezvous: Option<HostPort>,
    /// Tells this run from others that meet at the same place; give every rank the same text
    #[arg(long, value_name = "TEXT")]
    run_id: Option<String>,
    #[command(flatten)]
    paths: PathArgs,
    /// Become this command, unless the run fails. The result then goes to standard error
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    ssh: SshArgs,
}

fn gbps(text: &str) -> Result<f32, &'static str> {
    let number = text.parse().ok().filter(|it: &f32| it.is_finite() && *it > 0.0);
    number.ok_or("it must be a number of Gb/s above 0, such as 360")
}

/// Empties the lists of hosts when clap refuses the arguments, so that no stale one remains.
pub fn clear_host_lists(words: &[OsString]) {
    let own = words.iter().take_while(|word| *word != "--");
    let own: Vec<_> = own.skip_while(|it| *it != "preflight").map(|it| it.as_bytes()).collect();
    let [bad_hosts, good_hosts] = ["--bad-hosts", "--good-hosts"].map(str::as_bytes).map(|name| {
        let joined = own.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix(b"="));
        let apart = own.windows(2).find(|it| it[0] == name && !it[1].starts_with(b"-"));
        joined.or(apart.map(|it| it[1])).map(|it| OsStr::from_bytes(it).into())
    });
    output::Outputs { bad_hosts, good_hosts, ..Default::default() }.clear_host_lists(None);
}

pub fn run(
    args: Args,
    config_file: Option<&Path>,
    config: impl Fn() -> Result<Config, Failure>,
) -> Result<ExitCode, Failure> {
    let Args { pairs, cross_rail, bandwidth, min_gbps, gpu, library, switches, requeue, .. } = args;
    let Args { json, html, bad_hosts, good_hosts, metrics, fail_status, .. } = args;
    let Args { rank, ranks, rendezvous, run_id, timeout, .. } = args;
    let scope = Scope { pairs, cross_rail, with_bandwidth: bandwidth, min_gbps };
    let outputs = output::Outputs { json, html, bad_hosts, good_hosts, metrics };
    let overrides = Overrides { rank, ranks, leader: rendezvous, run_id, timeout };
    let has_command = !args.command.is_empty();
    let options =
        Options { scope, gpu, library, switches, outputs, overrides, has_command, requeue };
    let decision = match &args.hosts {
        Some(hosts) => {
            let config = config_file.map(|file| format!("--config={}", file.display()));
            let remote = args.ssh.into_remote(args.paths.words().chain(config).collect());
            ssh::run(&options, hosts, remote)?
        }
        None => preflight::run(&options, || Ok((config()?, args.paths.roots()?)))?,
    };
    let refusal = |status: Status| Ok(fail_status.unwrap_or(status.exit_code()).into());
    let (program, arguments) = match args.command.split_first() {
        Some(command) if decision.may_start => command,
        _ if decision.status == Status::Fail => return refusal(Status::Fail),
        // The command never ran, so do not exit with ok or warn, which would pass for its status.
        Some(_) => return refusal(Status::Unknown),
        None => return Ok(decision.status.exit_code().into()),
    };
    let error = signals::exec(Command::new(program).args(arguments));
    output::print_error(&format!("cannot start {}: {error}", program.display()));
    // A shell exits with 127 for a command that is not found, and 126 for one that cannot run.
    Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }))
}
