//! The result of comparing hosts. `cluster --json` prints these types, and `text` words them.

pub mod text;

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};

use crate::report::event::Event;
use crate::report::notice::Mute;
use crate::report::{Finding, Limit, Report, Role, Status};
use crate::units::hostlist;

/// All that `cluster` prints.
#[derive(Debug, Default, Serialize)]
pub struct Survey {
    pub schema: u32,
    pub status: Status,
    /// Sorted by cluster. Submit hosts come first, and among peers the largest group comes first.
    pub groups: Vec<Group>,
    /// The gravest comes first. The JSON has their findings in one flat list.
    #[serde(rename = "findings", serialize_with = "flattened")]
    pub faults: Vec<Fault>,
    #[serde(flatten)]
    pub gaps: Gaps,
    /// The commonest comes first.
    pub versions: Vec<Version>,
    pub libraries: Vec<Libraries>,
    pub muted: Vec<Muted>,
    /// Whether nodes take a limit from the hosts that submit jobs, none of which was read.
    pub lacks_submit_host: bool,
    #[serde(flatten)]
    pub changes: Option<ChangeLog>,
    /// How many hosts differ from their peers, in a setting or on a rail.
    #[serde(skip)]
    pub unlike_peers: usize,
}

/// The targets that gave no report, or an old one.
#[derive(Debug, Default, Serialize)]
pub struct Gaps {
    pub unread: Vec<Unread>,
    /// The oldest comes first.
    pub old: Vec<OldReports>,
    /// The files in the given folders that hold no report.
    pub passed_over: Vec<String>,
}

/// One fault, as a finding for each set of commands that its hosts need. It is never empty.
pub type Fault = Vec<ClusterFinding>;

fn flattened<S: Serializer>(faults: &[Fault], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(faults.iter().flatten())
}

/// The hosts that are under maintenance for one reason. The mute is the one that ends last.
#[derive(Debug, Serialize)]
pub struct Muted {
    pub hosts: Hosts,
    #[serde(flatten)]
    pub mute: Mute,
}

/// The hosts that run one version of rdma-health.
#[derive(Debug, Serialize)]
pub struct Version {
    /// `null` for reports of 0.1.0, which have no version.
    pub version: Option<String>,
    pub hosts: Hosts,
}

/// The variables of NCCL and UCX that a job can set on one class of peers.
#[derive(Debug, Serialize)]
pub struct Libraries {
    #[serde(flatten)]
    pub peers: Peers,
    pub hosts: Hosts,
    /// The peers whose rails are unknown. The variables may be wrong for them.
    pub unknown: Hosts,
    pub variables: BTreeMap<&'static str, Variable>,
}

/// Has either the value that is right on all hosts, or the reason why there is none.
#[derive(Debug, Serialize)]
pub struct Variable {
    pub value: Option<String>,
    pub why_none: Option<String>,
}

/// Reports of about the same age. The date and the ages are those of the oldest report.
#[derive(Debug, Serialize)]
pub struct OldReports {
    pub hosts: Hosts,
    /// `null` if the report has no readable date.
    pub collected_at: Option<String>,
    /// Negative for a date in the future.
    pub age_seconds: Option<i64>,
    /// `null` unless the report is also too old compared with the newest one.
    pub behind_newest_seconds: Option<i64>,
}

/// A finding that one or more hosts share. The commands of its fix are right for each of them.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ClusterFinding {
    #[serde(flatten)]
    pub finding: Finding,
    pub cluster: Option<String>,
    pub hosts: Hosts,
    /// The compute nodes on which a submit host's fault takes effect.
    pub affected: Hosts,
    /// What a job can pin, if the finding is about memlock.
    pub memlock: Option<Limit>,
    /// The host whose summary, evidence and advice are given, if those of the others differ.
    pub example_host: Option<String>,
    /// This finding split into one part per fix summary. It is empty if all hosts have the same.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub by_advice: Vec<ClusterFinding>,
}

impl ClusterFinding {
    /// Splits the finding so that the whole fix of each part is right for each of its hosts.
    pub fn by_fix(&self) -> &[Self] {
        if self.by_advice.is_empty() { std::slice::from_ref(self) } else { &self.by_advice }
    }
}

#[derive(Debug, Serialize)]
pub struct Unread {
    pub hosts: Hosts,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hosts(pub Vec<String>);

impl Hosts {
    pub fn folded(&self) -> String {
        hostlist::fold(&self.0)
    }
}

impl Serialize for Hosts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut hosts = serializer.serialize_struct("Hosts", 2)?;
        hosts.serialize_field("list", &self.folded())?;
        hosts.serialize_field("count", &self.0.len())?;
        hosts.end()
    }
}

/// Hosts of the same cluster, roles and class are peers, and are compared with each other.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Peers {
    pub cluster: Option<String>,
    pub roles: Vec<Role>,
    pub class: Option<String>,
}

impl Peers {
    pub fn of(report: &Report) -> Self {
        let mut roles = report.roles.clone();
        roles.sort_unstable();
        Self { cluster: report.cluster.clone(), roles, class: report.class.clone() }
    }
}

/// Peers that agree in their status and in every setting.
#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Group {
    pub hosts: Hosts,
    #[serde(flatten)]
    pub peers: Peers,
    pub status: Status,
    /// Whether something is unknown. A status of `warn` or `fail` would hide that.
    pub has_unknown: bool,
    /// The sources that could not be read. It is empty unless `has_unknown` is set.
    pub unreadable: Vec<String>,
    pub usable_devices: Option<usize>,
    #[serde(skip)]
    pub memlock_column: Vec<String>,
    #[serde(skip)]
    pub has_rails: bool,
    pub settings: BTreeMap<String, String>,
    pub differences: Vec<Difference>,
}

#[derive(Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Difference {
    pub setting: String,
    pub value: String,
    /// The commonest value among the peers, and how many hosts have it.
    pub usual: String,
    pub usual_count: usize,
}

/// What changed on the hosts: the part that `--since` adds.
#[derive(Debug, Serialize)]
pub struct ChangeLog {
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// The earliest comes first.
    pub events: Vec<Change>,
    /// How many later events did not fit into `events`.
    pub events_left_out: usize,
    /// The hosts that record no events, because they run an old version or no daemon.
    pub without_events: Hosts,
    /// The hosts whose record does not go back to `since`.
    pub events_begin_later: Hosts,
}

/// A change that one or more hosts noticed at about the same time.
#[derive(Debug, Serialize)]
pub struct Change {
    /// The event of the first host that noticed the change.
    #[serde(flatten)]
    pub event: Event,
    /// When the last host noticed the change.
    pub last_time: String,
    pub cluster: Option<String>,
    pub hosts: Hosts,
    pub description: String,
    /// The host that `description` is about, if the other hosts' figures or addresses differ.
    pub figures_of: Option<String>,
}
