//! The events that a daemon keeps, and the periods for which that record is complete.

use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::Event;
use crate::http::{Endpoint, Request};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: u64 = 4 << 20;

/// What `/v1/history` serves and `history --json` prints. Times are RFC 3339, in UTC.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub schema: u32,
    pub host: String,
    /// No event after this time has been dropped to make room for others.
    pub complete_since: String,
    /// The time of the last cycle.
    pub until: String,
    #[serde(default)]
    pub pauses: Vec<Pause>,
    /// Why the events are not saved to disk, so that a reboot would lose them.
    #[serde(default)]
    pub unsaved: Option<String>,
    /// The events, the oldest first.
    pub events: Vec<Event>,
}

impl Timeline {
    /// Asks the daemon that listens on this Unix socket.
    pub fn fetch(socket: &Path) -> Result<Self, String> {
        let place = socket.display();
        let request = Request::get("/v1/history", MAX_RESPONSE_BYTES);
        let response = request.send_within(Endpoint::Socket(socket), TIMEOUT).map_err(|error| {
            format!(
                "no daemon answers on {place}: {error}\nOnly the daemon records events. \
                 See `systemctl status rdma-health`, or name its socket with --web.socket."
            )
        })?;
        let body = String::from_utf8_lossy(response.body());
        match response.status().as_u16() {
            200 => serde_json::from_str(&body)
                .map_err(|error| format!("the answer on {place} is not a history: {error}")),
            404 => Err(format!("the daemon on {place} is too old to keep events; restart it")),
            status => Err(format!("the daemon on {place} answered {status}: {:.200}", body.trim())),
        }
    }

    /// Drops the events and pauses that began after `until`.
    pub fn keep_until(&mut self, until: SystemTime) {
        let has_begun = |time: &String| humantime::parse_rfc3339(time).is_ok_and(|it| it <= until);
        self.events.retain(|event| has_begun(event.earliest.as_ref().unwrap_or(&event.time)));
        self.pauses.retain(|pause| has_begun(&pause.from));
    }

    /// Drops the events and pauses that were over before `since`.
    pub fn keep_since(&mut self, since: SystemTime) {
        self.events.retain(|event| event.is_since(since));
        self.pauses.retain(|it| humantime::parse_rfc3339(&it.to).is_ok_and(|to| to >= since));
    }
}

/// A period in which the daemon was stopped. A change that was undone within it has no event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub from: String,
    pub to: String,
}
