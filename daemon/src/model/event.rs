//! One thing that changed on a node.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::report::words;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Event {
    /// When it was noticed: RFC 3339, in UTC.
    pub time: String,
    pub kind: EventKind,
    pub device: Option<String>,
    pub port: Option<u32>,
    /// What changed. Each kind says which words it has here.
    pub what: String,
    /// `null` for what was not there.
    pub before: Option<String>,
    pub after: Option<String>,
}

words! {
    EventKind {
        /// `state` (from `active` to `down`, say), `rate`, `mtu`, `lid` or `pkeys`.
        Port = "port",
        /// A rail's counter rose. `what` is its name: `link_downed` for a flap.
        Counter = "counter",
        /// `gid INDEX`.
        Address = "address",
        /// `device`, which came or went, or `firmware`.
        Device = "device",
        /// What a launcher's jobs get: `LAUNCHER RESOURCE`.
        Limit = "limit",
        /// `what` is its code, and `before` and `after` are its grade.
        Finding = "finding",
        _ => Other = "other"
    }
}
