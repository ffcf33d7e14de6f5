//! A read whose cost grows with the jobs. It runs beside the cycle, which takes its last answer.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rdma_health_probes::{Fault, FaultKind, Reading, Roots};

use super::Cycle;

#[derive(Default)]
pub struct Background<T> {
    running: Option<JoinHandle<(Reading<T>, Duration)>>,
    began: Option<Instant>,
    took: Duration,
    answer: T,
    fault: Option<Fault>,
}

impl<T: Default + Send + 'static> Background<T> {
    /// `is_due` gets the time since the last read began, and what that took. A fresh cycle waits.
    pub fn get(
        &mut self,
        cycle: &mut Cycle,
        source: &'static str,
        is_due: impl FnOnce(Duration, Duration) -> bool,
        read: impl FnOnce(&Roots) -> Reading<T> + Send + 'static,
    ) -> &T {
        if let Some(thread) = self.running.take_if(|thread| thread.is_finished()) {
            let panicked =
                |_| (Err(FaultKind::Crashed.because(format!("{source} panicked"))), self.took);
            let (reading, took) = thread.join().unwrap_or_else(panicked);
            self.keep(reading, took);
        }
        let start = Instant::now();
        if cycle.fresh {
            self.began = Some(start);
            let reading = cycle.guard.read(source, read);
            self.keep(reading, start.elapsed());
            return &self.answer;
        }
        if self.running.is_none() && self.began.is_none_or(|at| is_due(at.elapsed(), self.took)) {
            let roots = cycle.guard.roots.clone();
            let thread = std::thread::Builder::new().name(source.into());
            self.running = thread.spawn(move || (read(&roots), start.elapsed())).ok();
            self.began = Some(start);
        }
        cycle.guard.note(source, self.fault.as_ref(), Duration::ZERO);
        &self.answer
    }

    fn keep(&mut self, reading: Reading<T>, took: Duration) {
        self.fault = reading.as_ref().err().cloned();
        (self.answer, self.took) = (reading.unwrap_or_default(), took);
    }

    pub fn forget(&mut self) {
        *self = Self { running: self.running.take(), ..Self::default() };
    }
}
