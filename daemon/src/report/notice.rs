//! What a daemon can be told on its Unix socket, and what its report then shows of that.

use std::path::Path;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::FindingCode;
use super::code::TrafficTest;
use crate::http::{Endpoint, Request};

pub const NOTICE_PATH: &str = "/v1/notice";
pub const MAX_MUTE: Duration = Duration::from_secs(30 * 24 * 3600);
pub const MAX_MUTE_REASON_BYTES: usize = 200;
const MAX_REPLY_BYTES: u64 = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    Run(RunOutcome),
    /// The codes for which a hook keeps a launcher's jobs off the node. With none, it is in service.
    Drain {
        launcher: String,
        codes: Vec<FindingCode>,
    },
    Mute {
        seconds: u64,
        reason: String,
    },
    EndMute,
    ForgetBlame,
}

/// What a run of `preflight` showed about one host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunOutcome {
    /// Whether no other user can have posed as a rank of the run.
    pub is_private: bool,
    /// The speed below which a link failed.
    pub min_gbps: Option<f32>,
    pub ports: Vec<PortOutcome>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PortOutcome {
    pub device: String,
    pub port: u32,
    /// The tests that the port passed with another host.
    pub passed: Vec<TrafficTest>,
    /// The failures for which the port is blamed.
    pub faults: Vec<FindingCode>,
    /// Whether the run had what it takes to rule out a peer and the port's switch.
    pub is_conclusive: bool,
    pub classes: Vec<Lane>,
    /// Whether the port failed in one of `classes`, and passed in some other class.
    pub drops_a_class: bool,
}

/// A traffic class with its service level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Lane {
    pub traffic_class: u8,
    pub service_level: u8,
}

/// The daemon's reply to a notice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    /// Whether the notice may confirm or clear a blame.
    pub trusted: bool,
}

impl Notice {
    pub fn send(&self, socket: &Path, timeout: Duration) -> Result<Receipt, String> {
        let (place, json) = (socket.display(), serde_json::json!(self).to_string());
        let response = Request::post(NOTICE_PATH, json, MAX_REPLY_BYTES)
            .send_within(Endpoint::Socket(socket), timeout)
            .map_err(|error| format!("no daemon answers on {place}: {error}"))?;
        let body = String::from_utf8_lossy(response.body());
        match response.status().as_u16() {
            200 => serde_json::from_str(&body).map_err(|error| format!("{place}: {error}")),
            404 => Err(format!("the daemon on {place} is too old for this; restart it")),
            _ => Err(body.trim().trim_start_matches("error: ").to_owned()),
        }
    }
}

/// A port that a run of `preflight` has blamed, and that no trusted run has cleared since.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PortBlame {
    pub code: FindingCode,
    pub device: String,
    pub port: u32,
    /// True if a trusted run proved the fault, which then fails the node. False for a suspicion.
    pub confirmed: bool,
    /// When the port was first suspected, or else when that was confirmed: RFC 3339, in UTC.
    pub since: String,
    /// When the port was last blamed.
    pub last_blamed: String,
    /// The user whose run raised or confirmed the blame.
    pub uid: u32,
    /// The floor that a confirmed `link_slow` missed. A run must set one as high to clear it.
    pub min_gbps: Option<f32>,
    /// The classes that a run must test to clear the blame, if the port dropped only some.
    pub classes: Vec<Lane>,
}

/// A period of maintenance, in which no alert fires for the host. Times are RFC 3339, in UTC.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(default)]
pub struct Mute {
    pub until: String,
    pub reason: String,
}
