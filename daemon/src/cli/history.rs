//! `rdma-health history`: asks the local daemon what has changed.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::SystemTime;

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
    /// Print JSON, with times in UTC
    #[arg(long)]
    json: bool,
    /// The daemon's Unix socket
    #[arg(long = "web.socket", visible_alias = "socket", value_name = "PATH")]
    #[arg(default_value = crate::http::DEFAULT_SOCKET)]
    socket: PathBuf,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let mut timeline = Timeline::fetch(&args.socket).map_err(Failure::Other)?;
    if let Some(since) = args.since {
        timeline.keep_since(since);
    }
    stdout::print_either(args.json, &timeline, |it| history::text(it, args.since))?;
    Ok(ExitCode::SUCCESS)
}
