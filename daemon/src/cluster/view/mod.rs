//! Many hosts side by side: what `cluster --json` prints, and the same as `text`.

mod history;
pub mod text;

use std::collections::BTreeMap;

use serde::Serialize;
use serde::ser::SerializeStruct;

pub use self::history::{Change, History};
use crate::report::{Finding, Limit, Report, Role, Status};
use crate::units::hostlist;

/// All that `cluster` prints.
#[derive(Debug, Serialize)]
pub struct Survey {
    #[serde(flatten)]
    pub summary: Summary,
    #[serde(flatten)]
    pub caveats: Caveats,
    /// The commonest first.
    pub versions: Vec<Version>,
    pub libraries: Vec<Libraries>,
    #[serde(flatten)]
    pub history: Option<History>,
    /// How many hosts differ from their peers, in a setting or on a rail.
    #[serde(skip)]
    pub unlike_peers: usize,
    /// The lengths of the runs of `summary.findings` that are one fault with several fixes.
    #[serde(skip)]
    pub fault_sizes: Vec<usize>,
}

/// The hosts that run one version of rdma-health.
#[derive(Debug, Serialize)]
pub struct Version {
    /// `null` for reports that name none.
    pub version: Option<String>,
    pub hosts: Hosts,
}

/// What a job on one class of peers can tell NCCL and UCX.
#[derive(Debug, Serialize)]
pub struct Libraries {
    #[serde(flatten)]
    pub peers: Peers,
    pub hosts: Hosts,
    /// The peers whose rails are not known, of which this says nothing.
    pub unknown: Hosts,
    pub variables: BTreeMap<&'static str, Variable>,
}

/// One of the two is set.
#[derive(Debug, Serialize)]
pub struct Variable {
    pub value: Option<String>,
    pub why_none: Option<String>,
}

/// What a reader should know of the reports behind a summary.
#[derive(Debug, Default, Serialize)]
pub struct Caveats {
    /// The oldest first.
    pub old: Vec<OldReports>,
    /// The files in folders that hold no report.
    pub passed_over: Vec<String>,
}

/// Reports of about the same age. The figures are those of the oldest.
#[derive(Debug, Serialize)]
pub struct OldReports {
    pub hosts: Hosts,
    /// `null` where the report has no readable date.
    pub collected_at: Option<String>,
    /// Negative for a date in the future.
    pub age_seconds: Option<i64>,
    /// `null` unless it is old beside the other reports too.
    pub behind_newest_seconds: Option<i64>,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub schema: u32,
    pub status: Status,
    /// By cluster; submit hosts first, and among peers the largest group first.
    pub groups: Vec<Group>,
    /// The gravest first.
    pub findings: Vec<ClusterFinding>,
    pub unread: Vec<Unread>,
}

/// A finding that one or more hosts share.
#[derive(Clone, Debug, Serialize)]
pub struct ClusterFinding {
    #[serde(flatten)]
    pub finding: Finding,
    pub cluster: Option<String>,
    /// The hosts that have the fault. The fix is that of each; figures are those of the first.
    pub hosts: Hosts,
    /// The compute nodes on which a submit host's fault takes effect.
    pub affected: Hosts,
    /// What a job can pin, for a finding about memlock.
    pub memlock: Option<Limit>,
}

#[derive(Debug, Serialize)]
pub struct Unread {
    pub hosts: Hosts,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hosts(pub Vec<String>);

impl Hosts {
    pub fn folded(&self) -> String {
        hostlist::fold(&self.0)
    }
}

impl Serialize for Hosts {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut hosts = serializer.serialize_struct("Hosts", 2)?;
        hosts.serialize_field("list", &self.folded())?;
        hosts.serialize_field("count", &self.0.len())?;
        hosts.end()
    }
}

/// Hosts that share these are peers.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Peers {
    pub cluster: Option<String>,
    pub roles: Vec<Role>,
    pub class: Option<String>,
}

impl Peers {
    pub(crate) fn of(report: &Report) -> Self {
        let mut roles = report.roles.clone();
        roles.sort_unstable();
        Self { cluster: report.cluster.clone(), roles, class: report.class.clone() }
    }
}

/// Peers that agree in their status and in every setting.
#[derive(Debug, Serialize)]
pub struct Group {
    pub hosts: Hosts,
    #[serde(flatten)]
    pub peers: Peers,
    pub status: Status,
    /// Whether something is unknown, also beside a warning or a failure.
    pub has_unknown: bool,
    /// Where something is unknown, the sources that could not be read.
    pub unreadable: Vec<String>,
    pub usable_devices: Option<usize>,
    #[serde(skip)]
    pub headline: Vec<String>,
    pub settings: BTreeMap<String, String>,
    pub differences: Vec<Difference>,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    pub setting: String,
    pub value: String,
    /// The commonest value among the peers, and how many have it.
    pub usual: String,
    pub usual_count: usize,
}
