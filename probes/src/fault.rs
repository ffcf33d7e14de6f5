//! Why something could not be read.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

pub type Reading<T> = Result<T, Fault>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{detail}")]
pub struct Fault {
    pub kind: FaultKind,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultKind {
    Absent,
    Skipped,
    /// Permission was denied, so root or the reader service may still be able to read the source.
    Denied,
    Unreadable,
    Malformed,
    Timeout,
    Crashed,
}

impl FaultKind {
    pub fn because(self, detail: impl Into<String>) -> Fault {
        Fault { kind: self, detail: detail.into() }
    }
}

impl Fault {
    pub fn io(subject: impl Display, error: &io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => FaultKind::Absent,
            io::ErrorKind::PermissionDenied => FaultKind::Denied,
            io::ErrorKind::TimedOut | io::ErrorKind::WouldBlock => FaultKind::Timeout,
            _ => FaultKind::Unreadable,
        };
        kind.because(format!("{subject}: {error}"))
    }

    pub fn malformed(subject: impl Display, problem: impl Display) -> Self {
        FaultKind::Malformed.because(format!("{subject}: {problem}"))
    }

    /// Turns absence into an ordinary fault, for a source that must exist.
    #[must_use]
    pub fn required(self) -> Self {
        if self.is_absent() { FaultKind::Unreadable.because(self.detail) } else { self }
    }

    pub fn is_absent(&self) -> bool {
        self.kind == FaultKind::Absent
    }
}

pub trait Optional<T> {
    /// Turns absence into `None`, for a source that need not exist. Other faults are kept.
    fn optional(self) -> Reading<Option<T>>;
}

impl<T> Optional<T> for Reading<T> {
    fn optional(self) -> Reading<Option<T>> {
        match self {
            Err(fault) if fault.is_absent() => Ok(None),
            other => other.map(Some),
        }
    }
}
