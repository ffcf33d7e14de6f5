//! The events that a daemon keeps, and how far they can be relied on.

use serde::{Deserialize, Serialize};

use super::Event;

/// What `/v1/history` serves and `history --json` prints. Times are RFC 3339, in UTC.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    pub schema: u32,
    pub host: String,
    /// From then on, no event has been dropped for lack of room.
    pub complete_since: String,
    /// The time of the last cycle.
    pub until: String,
    #[serde(default)]
    pub pauses: Vec<Pause>,
    /// Why a reboot would lose events.
    #[serde(default)]
    pub unsaved: Option<String>,
    /// The oldest first.
    pub events: Vec<Event>,
}

/// The daemon was stopped within this span, and so missed what came and went.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub from: String,
    pub to: String,
}
