//! Launchers, and the limits that their jobs get.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Bounds, Limit, Limits, PerResource, Resource, Status, Trial};

/// One way in which a process gets started on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Launcher {
    pub name: String,
    /// The status of the job that was asked about, if this launcher starts it.
    pub status: Status,
    /// Whether something that `status` needs is unknown. This can also be true when `status` is
    /// `warn` or `fail`.
    pub has_unknown: bool,
    /// False for a launcher that is only displayed, and whose status does not affect the host's.
    pub in_verdict: bool,
    pub daemons: Vec<Daemon>,
    /// The limits that the launcher's daemon would get at its next start.
    pub next_start: Limits,
    /// The limits that a job gets. All are unknown if this host only submits to the scheduler.
    pub job: PerResource<Prediction>,
    /// The limits of a new login, on a submit host of a scheduler that propagates limits. For the
    /// resources in `propagation.resources`, the login's soft limit is sent with a job.
    pub submit: Option<PerResource<Prediction>>,
    /// For a scheduler that propagates limits: what its configuration on this host says.
    pub propagation: Option<Propagation>,
    pub trials: Vec<Trial>,
}

impl Launcher {
    /// The limit that is sent with a job submitted here. `None` if it is not sent or not known.
    pub fn sent_limit(&self, resource: Resource) -> Option<Limit> {
        let is_sent = self.propagation.as_ref()?.resources.iter().any(|it| it == resource.name());
        self.submit.as_ref().filter(|_| is_sent)?[resource].soft
    }

    pub fn sent_memlock(&self) -> Option<Limit> {
        self.sent_limit(Resource::Memlock)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Daemon {
    pub pid: u32,
    pub process: String,
    /// The real user id.
    pub uid: u32,
    /// The daemon's systemd unit, or `null` if it was started by hand.
    pub unit: Option<String>,
    pub limits: Limits,
}

/// The limit that a job gets, and how it comes about.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Prediction {
    pub soft: Option<Limit>,
    pub hard: Option<Limit>,
    /// Whether the submitter's soft limit replaces the job's, as far as `hard` allows.
    pub from_submitter: bool,
    pub chain: Vec<ChainStep>,
}

impl Prediction {
    pub const fn bounds(&self) -> Bounds {
        Bounds { soft: self.soft, hard: self.hard }
    }
}

/// One step in the chain of settings that gives a job its limit, with the limit after that step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ChainStep {
    /// The process, unit property or setting, in words.
    pub source: String,
    /// The running process that `source` describes. Left out for a setting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub soft: Option<Limit>,
    pub hard: Option<Limit>,
}

impl ChainStep {
    pub const fn bounds(&self) -> Bounds {
        Bounds { soft: self.soft, hard: self.hard }
    }

    /// The source, followed by its pid, file and line where it has them.
    pub fn describe(&self) -> String {
        let pid = self.pid.map_or(String::new(), |pid| format!(" (pid {pid})"));
        match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{}{pid} ({file}:{line})", self.source),
            (Some(file), None) => format!("{}{pid} ({file})", self.source),
            (None, _) => format!("{}{pid}", self.source),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Propagation {
    /// The resources whose limits are propagated, among memlock, nofile, stack, as and nproc.
    pub resources: Vec<String>,
    pub use_pam: bool,
}
