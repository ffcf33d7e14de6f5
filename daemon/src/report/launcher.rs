//! Launchers, and the limits that their jobs get.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Bounds, Limit, Limits, PerResource, Status, Trial};

/// One way in which a process gets started on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Launcher {
    pub name: String,
    /// The fate of the job that was asked about.
    pub status: Status,
    /// Whether some of that fate is unknown. A status of `warn` or `fail` does not tell.
    pub has_unknown: bool,
    /// False for a launcher that is only shown: its status then bears on nothing.
    pub in_verdict: bool,
    pub daemons: Vec<Daemon>,
    /// What the daemon would get at its next start.
    pub next_start: Limits,
    /// What a job gets. All unknown for a scheduler that only submits from this host.
    pub job: PerResource<Prediction>,
    /// On a submit host, for a scheduler that propagates limits: those of a new login. The soft
    /// limit travels with a job, for the resources in `propagation.resources`.
    pub submit: Option<PerResource<Prediction>>,
    /// For a scheduler that propagates limits: what its configuration on this host says.
    pub propagation: Option<Propagation>,
    pub trials: Vec<Trial>,
}

impl Launcher {
    /// The memlock limit that goes with a job submitted here, if one does and it is known.
    pub fn sent_memlock(&self) -> Option<Limit> {
        let sent = self.propagation.as_ref()?.resources.iter().any(|name| name == "memlock");
        self.submit.as_ref().filter(|_| sent)?.memlock.soft
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Daemon {
    pub pid: u32,
    pub process: String,
    /// The real user id.
    pub uid: u32,
    /// `null` for a daemon that was started by hand.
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

/// One setting on the way to a job, and the limit after it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ChainStep {
    /// The process, unit property or setting, in words.
    pub source: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub soft: Option<Limit>,
    pub hard: Option<Limit>,
}

impl ChainStep {
    pub const fn bounds(&self) -> Bounds {
        Bounds { soft: self.soft, hard: self.hard }
    }

    /// The source, followed by its file and line where it has them.
    pub fn describe(&self) -> String {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{} ({file}:{line})", self.source),
            (Some(file), None) => format!("{} ({file})", self.source),
            (None, _) => self.source.clone(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Propagation {
    /// Those of memlock, nofile, stack, as and nproc that are propagated.
    pub resources: Vec<String>,
    pub use_pam: bool,
}
