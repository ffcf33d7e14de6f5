//! What the node has been told and must remember. This is the format of `marks.json`.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::report::FindingCode;
use crate::report::notice::{Mute, PortBlame};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Marks {
    /// At most one for each port and code.
    pub blames: Vec<PortBlame>,
    /// The codes whose blame a trusted run has cleared. A node that has merely lost its record, as
    /// a diskless one does in a reboot, has none and so is not resumed.
    pub cleared: BTreeSet<FindingCode>,
    /// By launcher: the codes for which a hook keeps its jobs away.
    pub drains: BTreeMap<String, Vec<FindingCode>>,
    pub mute: Option<Mute>,
}
