//! The report, which is the result of a cycle and the public JSON format.
//!
//! Reading is lenient, so that reports of other versions load: unknown fields are skipped,
//! missing ones take their defaults and unknown enumeration values fall to the last variant.

pub mod code;
mod device;
pub mod drain_reason;
pub mod event;
mod finding;
mod fix;
mod job;
mod launcher;
pub mod network;
pub mod notice;
pub mod parse;
pub mod rail;
pub mod silence;
pub mod view;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use code::{Cause, Code, FindingCode};
pub use device::{Device, Holder, PcieLink, Port, Trial, TrialResult};
use event::Event;
pub use finding::{Evidence, Finding, Scope, Severity};
pub use fix::{Fix, FixHost, SettingEdit};
pub use job::{Job, JobContainer};
pub use launcher::{ChainStep, Daemon, Launcher, Prediction, Propagation};
use rail::{OtherPort, Rail};
pub use rdma_health_probes::limit::{Bounds, Limit, Limits, PerResource, Resource};

pub const SCHEMA_VERSION: u32 = 1;
/// The release, and the commit that this program was built from.
pub const VERSION: &str = env!("BUILD_VERSION");

/// A host's findings about the RDMA jobs that are launched on it or submitted from it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    pub schema: u32,
    /// The version of the program that made the report. Releases up to 0.1.0 gave none.
    #[serde(default)]
    pub version: Option<String>,
    pub host: String,
    #[serde(default)]
    pub cluster: Option<String>,
    #[serde(default)]
    pub class: Option<String>,
    #[serde(default)]
    pub roles: Vec<Role>,
    /// When the host was read: RFC 3339, in UTC.
    #[serde(default)]
    pub collected_at: String,
    #[serde(default)]
    pub assumed: Assumed,
    pub status: Status,
    /// Whether something that the verdict needs is unknown. This can also be true when `status` is
    /// `warn` or `fail`.
    #[serde(default)]
    pub has_unknown: bool,
    /// The bytes that a job must be able to pin on this host.
    #[serde(default)]
    pub required_memlock: Option<u64>,
    /// The host's MemTotal. systemd sets PID 1's memlock limit to an eighth of this, and on Debian
    /// logins inherit that limit.
    #[serde(default)]
    pub memory_bytes: Option<u64>,
    #[serde(default)]
    pub launchers: Vec<Launcher>,
    #[serde(default)]
    pub devices: Vec<Device>,
    /// The processes that hold RDMA resources; at most 32, those nearest to a limit first.
    #[serde(default)]
    pub jobs: Vec<Job>,
    /// How many processes hold RDMA resources, including those left out of `jobs`.
    #[serde(default)]
    pub job_count: Option<u64>,
    /// The bytes pinned by all the processes that hold RDMA resources.
    #[serde(default)]
    pub jobs_pinned_bytes: Option<u64>,
    /// The findings, the most severe first.
    #[serde(default)]
    pub findings: Vec<Finding>,
    #[serde(default)]
    pub sources: Vec<Source>,
    /// The ports that jobs are meant to use. `null` where the devices could not be read.
    #[serde(default)]
    pub rails: Option<Vec<Rail>>,
    /// The ports that are not rails, and so do not affect the status.
    #[serde(default)]
    pub other_ports: Vec<OtherPort>,
    /// The oldest firmware version that the host's class accepts.
    #[serde(default)]
    pub class_min_firmware: Option<String>,
    /// The recent changes on the host, the oldest first.
    #[serde(default)]
    pub events: Vec<Event>,
    /// The time from which `events` is complete: RFC 3339, in UTC. `null` if no daemon records
    /// events.
    #[serde(default)]
    pub events_since: Option<String>,
    /// One entry for each process in `jobs` that runs in a container. Left out if there is none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub containers: Vec<JobContainer>,
    /// The ports that runs of `preflight` have blamed. Left out if there is none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blames: Vec<notice::PortBlame>,
    /// Left out unless the host is under maintenance.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mute: Option<notice::Mute>,
    /// The silences that are in force on the host. Left out if there is none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub silences: Vec<silence::Silence>,
}

impl Report {
    pub fn of_this_build(host: String) -> Self {
        Self { schema: SCHEMA_VERSION, version: Some(VERSION.into()), host, ..Self::default() }
    }

    pub fn launcher(&self, name: &str) -> Option<&Launcher> {
        self.launchers.iter().find(|launcher| launcher.name == name)
    }

    pub fn rails(&self) -> &[Rail] {
        self.rails.as_deref().unwrap_or_default()
    }

    pub fn json_schema() -> schemars::Schema {
        let settings = schemars::generate::SchemaSettings::draft2020_12().for_serialize();
        settings.into_generator().into_root_schema_for::<Self>()
    }
}

/// The job that the predictions are for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Assumed {
    /// The job's user. `null` stands for an ordinary user whom only wildcard rules match.
    pub user: Option<String>,
    /// The memlock limit of the shell that submits the job. `null` stands for no limit.
    pub submitter_memlock: Option<Limit>,
}

/// Declares an enumeration of the report, with the word that stands for each value.
/// The last value also stands for any word that this version does not know.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$doc:meta])* $variant:ident = $word:literal,)+
        _ => $(#[$other_doc:meta])* $other:ident = $other_word:literal
    }) => {
        $(#[$meta])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::IntoStaticStr,
            serde::Serialize, serde::Deserialize, schemars::JsonSchema,
        )]
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $word)] #[strum(serialize = $word)] $variant,)+
            $(#[$other_doc])* #[default] #[serde(rename = $other_word, other)]
            #[strum(serialize = $other_word)] $other,
        }

        impl $name {
            pub fn as_str(self) -> &'static str {
                self.into()
            }
        }
    };
}
pub(crate) use words;

words! {
    Status { Ok = "ok", Warn = "warn", Fail = "fail", _ => Unknown = "unknown" }
}

impl Status {
    /// Returns the worse of two statuses. From worst to best, they are fail, warn, unknown and ok.
    pub fn worst(self, other: Self) -> Self {
        let is_either = |status: &Self| [self, other].contains(status);
        [Self::Fail, Self::Warn, Self::Unknown].into_iter().find(is_either).unwrap_or(Self::Ok)
    }

    /// The status for display, followed by "and unknown" if a worse status hides an unknown.
    pub fn in_words(self, has_unknown: bool) -> String {
        let more = if has_unknown && self != Self::Unknown { " and unknown" } else { "" };
        format!("{self}{more}")
    }

    pub const fn exit_code(self) -> u8 {
        match self {
            Self::Ok => 0,
            Self::Warn => 1,
            Self::Fail => 2,
            Self::Unknown => 3,
        }
    }
}

words! {
    #[derive(PartialOrd, Ord)]
    Role { Compute = "compute", Submit = "submit", _ => Other = "other" }
}

/// The outcome of reading one source.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Source {
    pub name: String,
    pub state: SourceState,
    pub seconds: f64,
    /// What could not be read, and why.
    pub detail: Option<String>,
}

words! {
    SourceState {
        Ok = "ok",
        /// The source is not installed or does not exist, which is not a fault.
        Absent = "absent",
        /// The source was left unread on purpose.
        Skipped = "skipped",
        Malformed = "malformed",
        Timeout = "timeout",
        Crashed = "crashed",
        _ => Unreadable = "unreadable"
    }
}

impl SourceState {
    /// Whether the source exists but could not be read.
    pub const fn is_fault(self) -> bool {
        !matches!(self, Self::Ok | Self::Absent | Self::Skipped)
    }
}
