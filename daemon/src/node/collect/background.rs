//! Runs a slow read on a background thread. Each cycle takes the latest finished answer.

use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rdma_health_probes::{Fault, FaultKind, Roots};

use super::TimedReader;
use crate::node::facts::reading::Reading;

/// The thread returns the answer, and how long the read took.
type Thread<T> = JoinHandle<(Result<T, Fault>, Duration)>;

pub struct Background<T> {
    running: Option<(Thread<T>, Instant)>,
    began: Option<Instant>,
    took: Duration,
    answer: Reading<T>,
}

impl<T> Default for Background<T> {
    fn default() -> Self {
        let answer = Reading::Absent("its first read has not finished yet".into());
        Self { running: None, began: None, took: Duration::ZERO, answer }
    }
}

impl<T: Clone + Send + Sync + 'static> Background<T> {
    /// Returns the last answer, and starts `read` again if it `is_due`, given the time since the
    /// last read began and how long that took. A `fresh` cycle waits for a new answer.
    pub fn get(
        &mut self,
        reader: &mut TimedReader,
        source: &'static str,
        fresh: bool,
        is_due: impl FnOnce(Duration, Duration) -> bool,
        read: impl FnOnce(&Roots) -> Result<T, Fault> + Send + 'static,
    ) -> &Reading<T> {
        let start = Instant::now();
        if let Some((thread, _)) = self.running.take_if(|(thread, _)| thread.is_finished()) {
            let panic = FaultKind::Crashed.because(format!("{source} panicked"));
            let (answer, took) = thread.join().unwrap_or((Err(panic), self.took));
            (self.answer, self.took) = (answer.into(), took);
        }
        match &self.running {
            Some((_, since)) if since.elapsed() > reader.timeout => {
                let detail = format!("{source} gave no answer in {:?}", reader.timeout);
                self.answer = Reading::Fault(FaultKind::Timeout.because(detail));
            }
            _ if fresh => {
                self.answer = reader.sources().read(source, read);
                (self.began, self.took) = (Some(start), start.elapsed());
            }
            None if self.began.is_none_or(|at| is_due(at.elapsed(), self.took)) => {
                let roots = reader.roots.clone();
                let thread = std::thread::Builder::new().name(source.into());
                match thread.spawn(move || (read(&roots), start.elapsed())) {
                    Ok(thread) => (self.running, self.began) = (Some((thread, start)), Some(start)),
                    Err(error) => self.answer = Reading::Fault(Fault::io(source, &error)),
                }
            }
            _ => {}
        }
        let fault = self.answer.as_ref().into_result().err();
        reader.log.note(source, fault.as_ref(), Duration::ZERO);
        &self.answer
    }

    pub fn forget(&mut self) {
        *self = Self { running: self.running.take(), ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::reader::Heartbeat;
    use crate::report::SourceState;

    #[test]
    fn a_read_that_hangs_replaces_the_last_answer_with_a_fault() {
        let mut reader =
            TimedReader::new(Roots::live(), Duration::from_secs(60), Heartbeat::default());
        let mut background = Background::default();
        assert_eq!(
            *background.get(&mut reader, "owners", true, |_, _| true, |_| Ok(true)),
            Reading::Value(true)
        );
        let (_release, released) = std::sync::mpsc::channel::<()>();
        let hang = move |_: &Roots| Ok(released.recv().is_ok());
        assert_eq!(
            *background.get(&mut reader, "owners", false, |_, _| true, hang),
            Reading::Value(true)
        );

        reader.timeout = Duration::ZERO;
        assert!(
            background
                .get(&mut reader, "owners", false, |_, _| true, |_| Ok(true))
                .fault()
                .is_some()
        );
        assert_eq!(reader.log.sources[0].state, SourceState::Timeout);
    }
}
