//! The trace that a `[[silence]]` leaves in a report.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::FindingCode;

/// A `[[silence]]` of the configuration that is in force on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Silence {
    pub code: Option<String>,
    pub launcher: Option<String>,
    /// A pattern for the names of devices.
    pub device: Option<String>,
    /// When the silence ends: RFC 3339, in UTC.
    pub until: Option<String>,
    /// The code of each finding that it keeps out of this report.
    pub hides: Vec<FindingCode>,
}
