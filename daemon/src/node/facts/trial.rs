//! What a trial found on one device.

use std::time::Duration;

pub use rdma_health_probes::verbs::{Errno, Failure, Outcome};
use rdma_health_probes::verbs::{Load, Path};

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
