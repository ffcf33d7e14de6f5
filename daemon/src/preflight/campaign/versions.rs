//! Names the ranks that run another version, and so were left out of the tests.

use std::collections::BTreeMap;

use super::Campaign;
use super::conclude::{Findings, finding};
use crate::preflight::protocol::{FIRST_VERSION, VERSION};
use crate::report::{Code, Finding};

/// A rank whose protocol version is not rank 0's.
pub struct OtherVersion {
    pub version: u16,
    /// The name that the rank gave for its host.
    pub host: Option<String>,
}

/// The finding for a rank with the protocol version `own`, whose rank 0 has `of_leader`.
pub fn version_differs(own: u16, of_leader: u16) -> Finding {
    let name = |version| match version {
        FIRST_VERSION => "0.1.0".to_owned(),
        VERSION => env!("CARGO_PKG_VERSION").to_owned(),
        _ if version > VERSION => format!("a later one, with protocol {version}"),
        _ => format!("an earlier one, with protocol {version}"),
    };
    let summary = format!(
        "its rank runs another version of rdma-health ({}) than rank 0 ({}), so it was not tested.",
        name(own),
        name(of_leader)
    );
    let advice = "This is no fault of the host. Have the admin install one version on all nodes.";
    finding(Code::VersionDiffers, summary, advice)
}

impl Campaign {
    pub fn record_other_versions(&mut self, ranks: BTreeMap<u32, OtherVersion>) {
        self.other_versions = ranks;
    }

    pub(super) fn report_other_versions(&mut self, findings: &mut Findings) {
        for (&rank, OtherVersion { version, host }) in &mut self.other_versions {
            let known = &mut self.run.ranks[rank as usize].host;
            *known = known.take().or(host.take());
            findings.add(version_differs(*version, VERSION), None, [rank]);
        }
    }
}
