//! What a trial found on one device.

use serde::{Deserialize, Serialize};

use crate::{Fault, FaultKind};

/// The steps of a trial, in the order in which it takes them.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum Step {
    List,
    Open,
    Pd,
    Cq,
    Qp,
    Map,
    Mr,
    /// Taking a QP to RTR. An error here goes into [`super::Connections`] and the trial continues.
    Rtr,
}

impl Step {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// `pinned_bytes` is the total on this device and on those that were tried before it.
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

impl Outcome {
    /// Why the trial gave no answer, if it gave none.
    pub fn fault(&self) -> Option<Fault> {
        match self {
            Self::Finished { .. } => None,
            Self::Interrupted { fault, .. } | Self::NotRun(fault) => Some(fault.clone()),
            Self::NoLibrary(detail) => Some(FaultKind::Absent.because(detail)),
            Self::Skipped(detail) => Some(FaultKind::Skipped.because(detail)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub step: Step,
    pub errno: Errno,
}

/// The error of a verbs call. Errors that point to a cause have a variant of their own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::Display, strum::EnumString)]
pub enum Errno {
    #[strum(serialize = "ENOENT")]
    NotFound,
    #[strum(serialize = "EACCES")]
    AccessDenied,
    #[strum(serialize = "EPERM")]
    NotPermitted,
    #[strum(serialize = "EMFILE")]
    TooManyFiles,
    /// The rdma cgroup gives this error when its limit is reached.
    #[strum(serialize = "EAGAIN")]
    TryAgain,
    #[strum(serialize = "ENOMEM")]
    NoMemory,
    #[strum(serialize = "ENOSPC")]
    NoSpace,
    #[strum(serialize = "EBUSY")]
    Busy,
    #[strum(default)]
    Other(String),
}

impl Errno {
    pub(super) fn of(errno: nix::errno::Errno) -> Self {
        Self::from(format!("{errno:?}").as_str())
    }

    /// Whether a refusal at RTR comes from the driver. Other errors can come from the lookup of the
    /// QP's own address, or from a security policy for this service, so a job may not get them.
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

#[cfg(test)]
mod tests {
    use super::Errno;

    #[test]
    fn an_errno_keeps_its_name_whether_or_not_it_has_a_variant() {
        use nix::errno::Errno::{
            EACCES, EAGAIN, EBUSY, EINVAL, EMFILE, ENOENT, ENOMEM, ENOSPC, EPERM,
        };
        for raw in [EACCES, EAGAIN, EBUSY, EINVAL, EMFILE, ENOENT, ENOMEM, ENOSPC, EPERM] {
            let errno = Errno::of(raw);
            assert_eq!(errno.to_string(), format!("{raw:?}"));
            assert_eq!(matches!(errno, Errno::Other(_)), raw == EINVAL);
        }
    }
}
