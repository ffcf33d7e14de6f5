//! `rdma-health preflight`: each rank examines itself as the job, and rank 0 has them pass traffic.

mod conduct;
mod door;
mod drivers;
mod examine;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod hub;
mod lead;
mod line;
mod meeting;
mod member;
mod output;
mod progress;
mod rank;
mod wire;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::Duration;

use crate::commands::cli::Failure;
use crate::commands::cycle::PathArgs;
use crate::config::Config;
use crate::model::preflight::{Library, Pairs};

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
    /// How long a rank may be late or silent, such as 90s or 5m
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_timeout)]
    timeout: Duration,
    #[command(flatten)]
    output: output::Args,
    #[command(flatten)]
    meeting: meeting::Args,
    #[command(flatten)]
    paths: PathArgs,
    /// Become this command, unless the run fails. The result then goes to standard error
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    let time = crate::model::text::parse_seconds_or_duration(text);
    let allowed = Duration::from_secs(1)..=Duration::from_secs(24 * 3600);
    time.filter(|time| allowed.contains(time)).ok_or("expected a time from 1s to 24h".into())
}

pub fn run(args: Args, mut config: Config) -> Result<ExitCode, Failure> {
    let roots = args.paths.roots()?;
    let meeting = meeting::find(&args.meeting, args.timeout)?;
    config.trial_timeout = config.trial_timeout.min(args.timeout);
    config.source_timeout = config.source_timeout.min(args.timeout);
    let drivers = drivers::Drivers::new(config.trial_timeout, roots.sysfs_is_live());
    let (library, config) = (args.library, Arc::new(config));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let examining = runtime.spawn_blocking(move || examine::examine(&config, roots, library));
    let ending = runtime.block_on(rank::take_part(&args, &meeting, examining, drivers));
    // A name lookup may still hang.
    runtime.shutdown_background();
    let ending = ending?;
    let Some((program, arguments)) = args.command.split_first().filter(|_| ending.may_start) else {
        return Ok(ending.status.exit_code().into());
    };
    let error = Command::new(program).args(arguments).exec();
    output::complain(&format!("cannot start {}: {error}", program.display()));
    // As a shell has it.
    Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }))
}
