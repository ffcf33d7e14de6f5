//! `rdma-health preflight`: each rank examines itself as the job, and rank 0 has them pass traffic.

pub mod campaign;
mod client;
mod conduct;
mod coordinator;
pub mod examine;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod interruption;
mod lead;
mod listener;
mod member;
mod output;
mod port_workers;
mod progress;
mod rank;
mod rendezvous;
pub mod results;
mod run_key;
pub mod view;
mod wire;

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::Duration;

use rdma_health_probes::signals;

use self::run_key::RunKey;
use crate::config::Config;
use crate::error::Failure;
use crate::node::cycle::PathArgs;
use crate::preflight::results::{Library, Pairs};
use crate::report::Status;

#[derive(Debug, clap::Args)]
#[group(id = "preflight")]
pub struct Args {
    /// Which ports of each rail pass traffic
    #[arg(long, value_enum, default_value_t)]
    pairs: Pairs,
    /// Also measure latency and bandwidth, and name what is slow
    #[arg(long)]
    bandwidth: bool,
    /// Choose devices, GID and P_Key as this does [default: the one that has settings]
    #[arg(long, value_enum)]
    library: Option<Library>,
    /// How long a rank may be late or silent, such as 90s; between pods, 5m unless given [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = crate::units::duration::second_to_day)]
    timeout: Option<Duration>,
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    meeting: rendezvous::Args,
    #[command(flatten)]
    paths: PathArgs,
    /// Become this command, unless the run fails. The result then goes to standard error
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// For a command line that could not be parsed.
pub fn refuse(words: &[OsString]) {
    output::Args::salvage(words).clear_bad_hosts(None);
}

pub fn run(
    args: Args,
    config: impl FnOnce() -> Result<Config, Failure>,
) -> Result<ExitCode, Failure> {
    signals::keep_exit_statuses();
    // A rank that is late must not clear what rank 0 has written by then.
    let on_rank_0 = || args.output.clear_bad_hosts(None);
    let meeting = rendezvous::find(&args.meeting, args.timeout, on_rank_0)?;
    if let Some(why) = meeting.obstacle.clone().filter(|_| args.command.is_empty()) {
        return Err(Failure::Usage(why));
    }
    let (mut config, roots) = (config()?, args.paths.roots()?);
    config.trial_timeout = config.trial_timeout.min(meeting.patience);
    config.source_timeout = config.source_timeout.min(meeting.patience);
    let key = match meeting.has_munge {
        true => RunKey::with_munge(&meeting.key, meeting.patience / 4),
        false => RunKey::plain(&meeting.key),
    };
    let drivers = port_workers::Drivers::new(config.trial_timeout, roots.sysfs_is_live());
    let (library, config) = (args.library, Arc::new(config));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let examining = runtime.spawn_blocking(move || examine::examine(&config, roots, library));
    let ending = runtime.block_on(rank::take_part(&args, &meeting, key, examining, drivers));
    // A name lookup may still hang.
    runtime.shutdown_background();
    let ending = ending?;
    let Some((program, arguments)) = args.command.split_first() else {
        return Ok(ending.status.exit_code().into());
    };
    if !ending.may_start {
        // Ok or warn would pass for the command's own status.
        let status = if ending.status == Status::Fail { Status::Fail } else { Status::Unknown };
        return Ok(status.exit_code().into());
    }
    let error = signals::exec(Command::new(program).args(arguments));
    output::complain(&format!("cannot start {}: {error}", program.display()));
    // As a shell has it.
    Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }))
}
