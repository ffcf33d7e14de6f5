//! Reads each source with a deadline, and notes how that went.
//!
//! A read of sysfs can wait on firmware for ever, and no signal ends it. So reads run on another
//! thread. One that overruns is left behind with its thread, and is not tried again until it returns.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rdma_health_probes::{Fault, FaultKind, Reading, Roots};

use super::Heartbeat;
use crate::model::report::{Source, SourceState};

/// A driver that hangs takes all its devices along, and a few threads show that as well as many.
const MAX_STUCK_PER_SOURCE: usize = 4;

type Task = Box<dyn FnOnce() + Send>;

pub struct Guard {
    pub roots: Arc<Roots>,
    timeout: Duration,
    heartbeat: Heartbeat,
    worker: Option<(Sender<Task>, JoinHandle<()>)>,
    /// By source and part.
    stuck: BTreeMap<(&'static str, String), JoinHandle<()>>,
    sources: Vec<Source>,
}

impl Guard {
    pub fn new(roots: Roots, timeout: Duration, heartbeat: Heartbeat) -> Self {
        let (stuck, sources) = Default::default();
        Self { roots: roots.into(), timeout, heartbeat, worker: None, stuck, sources }
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    pub fn read<T: Send + 'static>(
        &mut self,
        source: &'static str,
        read: impl FnOnce(&Roots) -> Reading<T> + Send + 'static,
    ) -> Reading<T> {
        self.read_part(source, "", read)
    }

    /// One part of a source, such as one device, which hangs and fails alone.
    pub fn read_part<T: Send + 'static>(
        &mut self,
        source: &'static str,
        part: &str,
        read: impl FnOnce(&Roots) -> Reading<T> + Send + 'static,
    ) -> Reading<T> {
        let start = Instant::now();
        let reading = self.run(source, part, read);
        self.note(source, reading.as_ref().err(), start.elapsed());
        reading
    }

    fn run<T: Send + 'static>(
        &mut self,
        source: &'static str,
        part: &str,
        read: impl FnOnce(&Roots) -> Reading<T> + Send + 'static,
    ) -> Reading<T> {
        let fault = |kind: FaultKind, problem: &str| {
            kind.because(format!("{} {problem}", format!("{source} {part}").trim_end()))
        };
        self.stuck.retain(|_, thread| !thread.is_finished());
        let stuck: Vec<_> = self.stuck.keys().filter(|key| key.0 == source).collect();
        if stuck.len() >= MAX_STUCK_PER_SOURCE || stuck.iter().any(|key| key.1 == part) {
            return Err(fault(FaultKind::Timeout, "has still not answered an earlier read"));
        }
        let (tasks, thread) = match self.worker.take() {
            Some(worker) => worker,
            None => {
                let (tasks, queue) = mpsc::channel::<Task>();
                let thread = std::thread::Builder::new()
                    .name("read".into())
                    .spawn(|| queue.into_iter().for_each(|task| task()));
                (tasks, thread.map_err(|error| Fault::io("starting a thread", &error))?)
            }
        };
        let (answer, answered) = mpsc::sync_channel(1);
        let roots = self.roots.clone();
        let _ = tasks.send(Box::new(move || drop(answer.send(read(&roots)))));
        match answered.recv_timeout(self.timeout) {
            Ok(reading) => {
                self.worker = Some((tasks, thread));
                reading
            }
            Err(RecvTimeoutError::Timeout) => {
                self.stuck.insert((source, part.into()), thread);
                Err(fault(FaultKind::Timeout, &format!("gave no answer in {:?}", self.timeout)))
            }
            Err(RecvTimeoutError::Disconnected) => Err(fault(FaultKind::Crashed, "panicked")),
        }
    }

    /// A source of several parts is faulty if any is, and else there if any is.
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

    pub fn skip(&mut self, name: &str, reason: &str) {
        self.note(name, Some(&FaultKind::Skipped.because(reason)), Duration::ZERO);
    }

    pub fn take_sources(&mut self) -> Vec<Source> {
        std::mem::take(&mut self.sources)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_that_hangs_is_not_read_again_until_it_returns() {
        let mut guard = Guard::new(Roots::live(), Duration::from_millis(200), Heartbeat::default());
        let (release, released) = mpsc::channel::<()>();
        let hung = guard.read_part("sysfs", "mlx5_0", move |_| Ok(released.recv().is_ok()));
        assert_eq!(hung.unwrap_err().kind, FaultKind::Timeout);
        guard.timeout = Duration::from_secs(60);

        assert_eq!(
            guard.read_part("sysfs", "mlx5_0", |_| Ok(0)).unwrap_err().kind,
            FaultKind::Timeout
        );
        assert_eq!(guard.read_part("sysfs", "mlx5_1", |_| Ok(1)), Ok(1));
        assert_eq!(guard.stuck.len(), 1);
        let states: Vec<_> = guard.take_sources().iter().map(|source| source.state).collect();
        assert_eq!(states, [SourceState::Timeout]);

        drop(release);
        while !guard.stuck.values().all(JoinHandle::is_finished) {
            std::thread::yield_now();
        }
        assert_eq!(guard.read_part("sysfs", "mlx5_0", |_| Ok(2)), Ok(2));
    }
}
