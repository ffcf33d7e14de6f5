//! Asks the node's daemon for its verdict, as the scheduler hooks do.

use std::time::Duration;

use hyper::StatusCode;

use super::LiveNode;
use crate::http::{self, Endpoint, Request};
use crate::text::printable;

/// The timeout is long because a request with `fresh=1` waits for the trials.
const TIMEOUT: Duration = Duration::from_secs(120);
const MAX_RESPONSE_BYTES: u64 = 32 << 20;
/// A verdict is cut to this, as it goes back to the daemon in `drained_for` (1024 bytes at most).
const MAX_REASON_BYTES: usize = 900;

/// The daemon's verdict. The text is its line without the status: `CODE,CODE: summary`.
#[derive(Clone, Debug, PartialEq)]
pub enum DaemonVerdict {
    /// The node is broken for everyone.
    Broken(String),
    /// The status is `ok` or `warn`.
    Works(String),
    /// The status is `fail`, but the cause is a user or a submit host, and not this node.
    NotTheNodesFault(String),
    Unknown(String),
}

pub fn ask(node: &LiveNode, drained_for: Option<&str>, fresh: bool) -> DaemonVerdict {
    let query = http::query(&[
        ("launcher", node.launcher.as_deref().unwrap_or_default()),
        ("drained_for", drained_for.unwrap_or_default()),
        ("fresh", if fresh { "1" } else { "" }),
    ]);
    let request = Request::get(&format!("/v1/check?{query}"), MAX_RESPONSE_BYTES);
    let socket = &node.socket;
    match request.send_within(Endpoint::Socket(socket), TIMEOUT) {
        Ok(reply) => DaemonVerdict::parse(reply.status(), &String::from_utf8_lossy(reply.body())),
        Err(why) => DaemonVerdict::Unknown(format!("no verdict from {}: {why}", socket.display())),
    }
}

impl DaemonVerdict {
    pub fn parse(http: StatusCode, body: &str) -> Self {
        let mut line = printable(body.lines().next().unwrap_or_default()).into_owned();
        while line.len() > MAX_REASON_BYTES {
            line.pop();
        }
        let (status, rest) = line.split_once([' ', ':']).unwrap_or_default();
        let rest = rest.trim().to_owned();
        match (http.as_u16(), status) {
            (503, "fail") => Self::Broken(rest),
            (200, "ok" | "warn") => Self::Works(rest),
            (200, "fail") => Self::NotTheNodesFault(rest),
            (200, "unknown") => Self::Unknown(rest),
            _ => Self::Unknown(format!("the daemon answered {http}: {line}")),
        }
    }
}
