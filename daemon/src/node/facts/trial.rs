//! A trial's result on one device, with what the rules need to know about its circumstances.

use std::time::Duration;

pub use rdma_health_probes::verbs::{Errno, Failure, Outcome};
use rdma_health_probes::verbs::{Load, Path};

#[derive(Clone, Debug)]
pub struct Trial {
    pub load: Load,
    /// Whether the trial ran free of a job's limits, and so shows what the device itself can give.
    pub unhindered: bool,
    pub device: String,
    pub outcome: Outcome,
    pub age: Duration,
    /// Whether a failure counts. The daemon counts a failure only after it has repeated.
    pub confirmed: bool,
    /// Whether the device was free of jobs during the trial.
    pub idle: bool,
}

/// Who chose the GID, P_Key and MTU of a path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Chooser {
    /// The port's default path, which depends on no library setting.
    Port,
    Nccl,
    Ucx,
}

/// One attempt to take a QP to RTR. A refusal is not stored as a [`Failure`], so that the rules
/// about limits and capacity cannot mistake it for a failed allocation.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub chooser: Chooser,
    pub path: Path,
    /// The result is `None` until a trial has tried this path.
    pub result: Option<Result<(), Errno>>,
    /// Whether a refusal counts. The daemon counts a refusal only after it has repeated.
    pub confirmed: bool,
}

impl Attempt {
    pub fn refusal(&self) -> Option<&Errno> {
        self.result.as_ref()?.as_ref().err()
    }

    pub const fn shares_port(&self, other: &Self) -> bool {
        self.path.port == other.path.port
    }

    /// Whether the driver has refused the port's default path, and no other path has worked.
    pub fn none_works(of_port: &[Self]) -> bool {
        let is_refused = |it: &Self| it.refusal().is_some_and(Errno::is_from_the_driver);
        of_port.iter().any(|it| it.chooser == Chooser::Port && is_refused(it))
            && of_port.iter().all(|it| it.result != Some(Ok(())))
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
