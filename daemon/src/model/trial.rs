//! What a trial found on one device.

use std::time::Duration;

use rdma_health_probes::verbs::{self, Load, Step};
use rdma_health_probes::{Fault, FaultKind};

#[derive(Clone, Debug)]
pub struct Trial {
    pub load: Load,
    /// Whether no limit of a job held it back, so that it shows what the device itself can give.
    pub unhindered: bool,
    pub device: String,
    pub outcome: Outcome,
    pub age: Duration,
    /// Whether a failure is to be believed: in the daemon, once it has repeated.
    pub confirmed: bool,
    /// Whether no job held the device at the time.
    pub idle: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The bytes are those pinned on this device and the ones before it.
    Finished { failure: Option<Failure>, pinned_bytes: u64 },
    /// The child hung or crashed in this step.
    Interrupted { step: Step, fault: Fault },
    /// libibverbs could not be loaded.
    NoLibrary(String),
    /// The child could not take on the job's limits or user.
    Skipped(String),
    /// The child never got to this device.
    NotRun(Fault),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub step: Step,
    pub errno: Errno,
}

/// The errors that tell a cause.
#[derive(Clone, Debug, PartialEq)]
pub enum Errno {
    NotFound,
    AccessDenied,
    NotPermitted,
    TooManyFiles,
    /// What the rdma cgroup answers.
    TryAgain,
    NoMemory,
    NoSpace,
    Busy,
    Other(String),
}

const ERRNO_NAMES: [(Errno, &str); 8] = [
    (Errno::NotFound, "ENOENT"),
    (Errno::AccessDenied, "EACCES"),
    (Errno::NotPermitted, "EPERM"),
    (Errno::TooManyFiles, "EMFILE"),
    (Errno::TryAgain, "EAGAIN"),
    (Errno::NoMemory, "ENOMEM"),
    (Errno::NoSpace, "ENOSPC"),
    (Errno::Busy, "EBUSY"),
];

impl Errno {
    fn named(name: String) -> Self {
        ERRNO_NAMES.into_iter().find(|known| known.1 == name).map_or(Self::Other(name), |it| it.0)
    }

    pub const fn means_exhaustion(&self) -> bool {
        matches!(self, Self::TryAgain | Self::NoMemory | Self::NoSpace | Self::Busy)
    }
}

impl std::fmt::Display for Errno {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Other(name) => f.write_str(name),
            _ => ERRNO_NAMES.iter().filter(|it| it.0 == *self).try_for_each(|it| f.write_str(it.1)),
        }
    }
}

impl From<verbs::Outcome> for Outcome {
    fn from(outcome: verbs::Outcome) -> Self {
        match outcome {
            verbs::Outcome::Finished { failure, pinned_bytes } => Self::Finished {
                failure: failure.map(|it| Failure { step: it.step, errno: Errno::named(it.errno) }),
                pinned_bytes,
            },
            verbs::Outcome::Interrupted { step, fault } => Self::Interrupted { step, fault },
            verbs::Outcome::NotRun(fault) => match fault.kind {
                FaultKind::Absent => Self::NoLibrary(fault.detail),
                FaultKind::Skipped => Self::Skipped(fault.detail),
                _ => Self::NotRun(fault),
            },
        }
    }
}

impl Outcome {
    /// Why the trial gave no answer, as the report's `sources` show it.
    pub fn fault(&self) -> Option<Fault> {
        match self {
            Self::Finished { .. } => None,
            Self::Interrupted { fault, .. } | Self::NotRun(fault) => Some(fault.clone()),
            Self::NoLibrary(detail) => Some(FaultKind::Absent.because(detail)),
            Self::Skipped(detail) => Some(FaultKind::Skipped.because(detail)),
        }
    }
}

impl Trial {
    pub const fn failure(&self) -> Option<&Failure> {
        match &self.outcome {
            Outcome::Finished { failure, .. } => failure.as_ref(),
            _ => None,
        }
    }

    pub const fn passed(&self) -> bool {
        matches!(self.outcome, Outcome::Finished { failure: None, .. })
    }
}
