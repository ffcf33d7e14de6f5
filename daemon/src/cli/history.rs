//! `rdma-health history`: asks the local daemon what has changed.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use crate::error::Failure;
use crate::report::event::Timeline;
use crate::report::view::history;
use crate::text::stdout;
use crate::units::time::{SINCE_HELP, parse_since};

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 4 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(
        long, value_name = "TIME", value_parser = parse_since, allow_hyphen_values = true,
        help = format!("Leave out what came before this. {SINCE_HELP}"),
    )]
    since: Option<SystemTime>,
    /// Print JSON, with times in UTC
    #[arg(long)]
    json: bool,
    /// The daemon's Unix socket
    #[arg(
        long = "web.socket",
        visible_alias = "socket",
        value_name = "PATH",
        default_value = "/run/rdma-health/http.sock"
    )]
    socket: PathBuf,
}

pub fn run(args: &Args) -> Result<ExitCode, Failure> {
    let mut timeline = ask(&args.socket).map_err(Failure::Other)?;
    if let Some(since) = args.since {
        timeline.events.retain(|event| event.is_since(since));
        timeline.pauses.retain(|it| humantime::parse_rfc3339(&it.to).is_ok_and(|to| to >= since));
    }
    if args.json {
        stdout::print_json(&timeline)?;
    } else {
        stdout::print(&history::text(&timeline, args.since))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn ask(socket: &Path) -> Result<Timeline, String> {
    let place = socket.display();
    let answer = exchange(socket).map_err(|error| {
        let cause = match error.kind() {
            ErrorKind::WouldBlock => format!("nothing came in {PATIENCE:?}"),
            _ => error.to_string(),
        };
        format!(
            "no daemon answers on {place}: {cause}\n\
             Only the daemon records events. See `systemctl status rdma-health`, or name its socket \
             with --web.socket."
        )
    })?;
    let answer = String::from_utf8_lossy(&answer);
    let (head, body) = answer.split_once("\r\n\r\n").unwrap_or_default();
    match head.split(' ').nth(1) {
        Some("200") => serde_json::from_str(body)
            .map_err(|error| format!("the answer on {place} is not a history: {error}")),
        Some("404") => {
            Err(format!("the daemon on {place} is of a version that keeps no events; restart it"))
        }
        Some(status) => {
            Err(format!("the daemon on {place} answered {status}: {:.200}", body.trim()))
        }
        None => Err(format!("what listens on {place} gave no HTTP answer")),
    }
}

/// In HTTP/1.0, the body is all that comes before the connection ends.
fn exchange(socket: &Path) -> io::Result<Vec<u8>> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET /v1/history HTTP/1.0\r\n\r\n")?;
    let mut answer = Vec::new();
    stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer).map(|_| answer)
}
