//! The result of reading something from the host.

use std::ops::{Deref, DerefMut};

use rdma_health_probes::{Fault, FaultKind};

/// Unlike a `Result`, this has no `Default`, no `ok()` and no iterator: code gets at the value only
/// by saying what becomes of a fault.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub enum Reading<T> {
    Value(T),
    /// The thing is known not to exist. The text says what was looked for.
    Absent(String),
    Fault(Fault),
}

impl<T> From<Result<T, Fault>> for Reading<T> {
    fn from(result: Result<T, Fault>) -> Self {
        match result {
            Ok(value) => Self::Value(value),
            Err(fault) if fault.is_absent() => Self::Absent(fault.detail),
            Err(fault) => Self::Fault(fault),
        }
    }
}

impl<T> Reading<T> {
    /// The placeholder for a source that is not read when a job examines itself.
    pub fn skipped() -> Self {
        Self::Absent("it is not read for a running job".into())
    }

    /// Returns the value, or `None` if it is absent. Only a failed read is an error.
    pub const fn optional(&self) -> Result<Option<&T>, &Fault> {
        match self {
            Self::Value(value) => Ok(Some(value)),
            Self::Absent(_) => Ok(None),
            Self::Fault(fault) => Err(fault),
        }
    }

    /// Returns the value, or else why it is missing. Absence is an error, like a failed read.
    pub fn required(&self) -> Result<&T, &str> {
        match self {
            Self::Value(value) => Ok(value),
            Self::Absent(detail) | Self::Fault(Fault { detail, .. }) => Err(detail),
        }
    }

    /// Only for showing the value, as in a report's field whose `null` means absent or unknown.
    /// Code that decides anything must match on the reading, and say what a fault means.
    pub const fn for_display(&self) -> Option<&T> {
        match self {
            Self::Value(value) => Some(value),
            _ => None,
        }
    }

    /// Whether the value was read and satisfies `hold`. An absent or unreadable value gives false.
    pub fn is_known_to(&self, hold: impl FnOnce(&T) -> bool) -> bool {
        matches!(self, Self::Value(value) if hold(value))
    }

    pub const fn fault(&self) -> Option<&Fault> {
        match self {
            Self::Fault(fault) => Some(fault),
            _ => None,
        }
    }

    pub const fn is_absent(&self) -> bool {
        matches!(self, Self::Absent(_))
    }

    pub fn and_then<U>(self, next: impl FnOnce(T) -> Reading<U>) -> Reading<U> {
        match self {
            Self::Value(value) => next(value),
            Self::Absent(detail) => Reading::Absent(detail),
            Self::Fault(fault) => Reading::Fault(fault),
        }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Reading<U> {
        self.and_then(|value| Reading::Value(change(value)))
    }

    pub fn as_ref(&self) -> Reading<&T> {
        match self {
            Self::Value(value) => Reading::Value(value),
            Self::Absent(detail) => Reading::Absent(detail.clone()),
            Self::Fault(fault) => Reading::Fault(fault.clone()),
        }
    }

    /// Converts to the form that the probes use, in which absence is one more kind of fault.
    pub fn into_result(self) -> Result<T, Fault> {
        match self {
            Self::Value(value) => Ok(value),
            Self::Absent(detail) => Err(FaultKind::Absent.because(detail)),
            Self::Fault(fault) => Err(fault),
        }
    }
}

impl Reading<bool> {
    pub const fn is_true(&self) -> bool {
        matches!(self, Self::Value(true))
    }
}

/// A collection that was read in pieces, so that a fault leaves the other pieces known. While
/// there is a `gap`, no rule may conclude anything from what the collection lacks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Partial<T> {
    pub known: T,
    /// Why `known` may be incomplete.
    pub gap: Option<Fault>,
}

impl<T> Partial<T> {
    pub const fn whole(known: T) -> Self {
        Self { known, gap: None }
    }
}

/// An absent collection is empty and complete.
impl<T: Default> From<Reading<T>> for Partial<T> {
    fn from(reading: Reading<T>) -> Self {
        match reading {
            Reading::Value(known) => Self::whole(known),
            Reading::Absent(_) => Self::default(),
            Reading::Fault(fault) => Self { known: T::default(), gap: Some(fault) },
        }
    }
}

impl<T> Deref for Partial<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.known
    }
}

impl<T> DerefMut for Partial<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.known
    }
}
