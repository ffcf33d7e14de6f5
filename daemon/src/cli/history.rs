//! `rdma-health history`: asks the local daemon what has changed.

use std::process::ExitCode;
use std::time::SystemTime;

use super::paths::SocketArg;
use crate::error::Failure;
use crate::report::event::Timeline;
use crate::report::view::history;
use crate::text::stdout;
use crate::units::time::{SINCE_HELP, parse_since};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(
        long, value_name = "TIME", value_parser = parse_since, allow_hyphen_values = true,
        help = format!("Leave out the events before this time. {SINCE_HELP}"),
    )]
    since: Option<SystemTime>,
    /// Leave out the events after this time, which is written as for --since
    #[arg(long, value_name = "TIME", value_parser = parse_since, allow_hyphen_values = true)]
    until: Option<SystemTime>,
    /// Print JSON, with times in UTC
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    daemon: SocketArg,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    if args.since.zip(args.until).is_some_and(|(since, until)| until < since) {
        return Err(Failure::Usage("--until is before --since".into()));
    }
    let mut timeline = Timeline::fetch(&args.daemon.socket).map_err(Failure::Other)?;
    if let Some(since) = args.since {
        timeline.keep_since(since);
    }
    if let Some(until) = args.until {
        timeline.keep_until(until);
    }
    stdout::print_either(args.json, &timeline, |it| history::text(it, args.since, args.until))?;
    Ok(ExitCode::SUCCESS)
}
