//! `rdma-health mute`: marks this node as under maintenance.

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use super::paths::SocketArg;
use crate::error::Failure;
use crate::report::notice::{MAX_MUTE, MAX_MUTE_REASON_BYTES, Notice};
use crate::text::stdout::print;
use crate::units::duration;
use crate::units::time::local_time;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How long no alert fires for this node, such as 2h; at most 30d. It replaces an earlier mute
    #[arg(long = "for", value_name = "TIME", value_parser = length, required_unless_present = "end")]
    length: Option<Duration>,
    /// Why, for those who look at the node meanwhile
    #[arg(long, value_name = "TEXT", value_parser = reason, required_unless_present = "end")]
    reason: Option<String>,
    /// End the mute now
    #[arg(long, conflicts_with_all = ["length", "reason"])]
    end: bool,
    #[command(flatten)]
    socket: SocketArg,
}

fn length(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=MAX_MUTE;
    let length = duration::parse(text).filter(|it| allowed.contains(it));
    length.ok_or("expected a time with its unit, from 1s to 30d")
}

fn reason(text: &str) -> Result<String, String> {
    let fits = (1..=MAX_MUTE_REASON_BYTES).contains(&text.trim().len());
    let reason = fits.then(|| text.trim().to_owned());
    reason.ok_or(format!("expected some words, of at most {MAX_MUTE_REASON_BYTES} bytes"))
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let (notice, done) = match args.length.zip(args.reason) {
        Some((length, reason)) => (
            Notice::Mute { seconds: length.as_secs(), reason },
            format!(
                "No alert fires for this node until {}.\n\
                 Its findings stay visible, and the hooks still act on them.\n",
                local_time(SystemTime::now() + length)
            ),
        ),
        None => (Notice::EndMute, "From now on, this node is not muted.\n".into()),
    };
    args.socket.tell(&notice)?;
    print(&done)?;
    Ok(ExitCode::SUCCESS)
}
