//! What a trial found on one device.

use std::time::Duration;

use rdma_health_probes::verbs::{self, Load, Path, Step};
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

/// Whose choice a path is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Chooser {
    /// It is the port's best, and depends on no setting.
    Port,
    Nccl,
    Ucx,
}

/// A path with which a QP is taken to RTR. It stands apart from [`Failure`], so that no rule about
/// limits or capacity can mistake a refusal for its own.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub chooser: Chooser,
    pub path: Path,
    /// `None` until a trial has got to it.
    pub result: Option<Result<(), Errno>>,
    /// Whether a refusal is to be believed: in the daemon, once it has repeated.
    pub confirmed: bool,
}

impl Attempt {
    pub fn refusal(&self) -> Option<&Errno> {
        self.result.as_ref()?.as_ref().err()
    }

    pub const fn shares_port(&self, other: &Self) -> bool {
        self.path.port == other.path.port
    }

    /// Whether the driver has refused a port's best path, and the port has accepted no other.
    pub fn leave_no_way(of_port: &[Self]) -> bool {
        let is_refused = |it: &Self| it.refusal().is_some_and(Errno::is_from_the_driver);
        of_port.iter().any(|it| it.chooser == Chooser::Port && is_refused(it))
            && of_port.iter().all(|it| it.result != Some(Ok(())))
    }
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
    pub fn named(name: String) -> Self {
        ERRNO_NAMES.into_iter().find(|known| known.1 == name).map_or(Self::Other(name), |it| it.0)
    }

    /// For a refusal at RTR. Other errors can come from the lookup of the QP's own address, or from
    /// a security policy for the service, and so may not befall a job.
    pub fn is_from_the_driver(&self) -> bool {
        match self {
            Self::Other(name) => ["EINVAL", "EIO", "EREMOTEIO"].contains(&name.as_str()),
            known => matches!(known, Self::NoMemory | Self::NoSpace),
        }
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
