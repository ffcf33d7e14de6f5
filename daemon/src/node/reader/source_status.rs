//! How the reading of each source went in one cycle, and when the cycle last made progress.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdma_health_probes::{Fault, FaultKind};

use crate::report::{Source, SourceState};

/// When the cycle last made progress, by the monotonic clock.
#[derive(Clone)]
pub struct Heartbeat(Arc<Mutex<Instant>>);

impl Default for Heartbeat {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }
}

impl Heartbeat {
    pub fn beat(&self) {
        *self.0.lock() = Instant::now();
    }

    pub fn age(&self) -> Duration {
        self.0.lock().elapsed()
    }
}

pub struct SourceLog {
    pub heartbeat: Heartbeat,
    pub sources: Vec<Source>,
}

impl SourceLog {
    /// Records one read. A source with several parts takes the first fault of any part. Without a
    /// fault, the source is ok if any part is.
    pub fn note(&mut self, name: &str, fault: Option<&Fault>, took: Duration) {
        self.heartbeat.beat();
        let state = fault.map_or(SourceState::Ok, |fault| match fault.kind {
            FaultKind::Absent => SourceState::Absent,
            FaultKind::Skipped => SourceState::Skipped,
            FaultKind::Denied | FaultKind::Unreadable => SourceState::Unreadable,
            FaultKind::Malformed => SourceState::Malformed,
            FaultKind::Timeout => SourceState::Timeout,
            FaultKind::Crashed => SourceState::Crashed,
        });
        let detail = fault.map(|fault| fault.detail.clone());
        let seconds = took.as_micros() as f64 / 1e6;
        let Some(source) = self.sources.iter_mut().find(|source| source.name == name) else {
            return self.sources.push(Source { name: name.into(), state, seconds, detail });
        };
        source.seconds = ((source.seconds + seconds) * 1e6).round() / 1e6;
        if !source.state.is_fault() && (state.is_fault() || state == SourceState::Ok) {
            (source.state, source.detail) = (state, detail);
        }
    }

    /// Records a fault inside a read that otherwise succeeded.
    pub fn note_gap(&mut self, name: &str, fault: &Fault) {
        self.note(name, Some(fault), Duration::ZERO);
    }

    pub fn skip(&mut self, name: &str, reason: &str) {
        self.note_gap(name, &FaultKind::Skipped.because(reason));
    }
}
