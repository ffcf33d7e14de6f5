//! Reads each source with a deadline, and keeps the answers that are costly to get.
//!
//! A read of sysfs can wait on firmware for ever, and no signal ends it. So reads run on another
//! thread. A read that overruns its deadline is abandoned with its thread, and is not tried again
//! until that thread ends.

mod source_status;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rdma_health_probes::child::Runner;
use rdma_health_probes::{Fault, FaultKind, Roots};

use crate::node::facts::reading::Reading;
use crate::node::launchers::{AnyValue, CacheKey, ReadFn, Sources};
pub use source_status::{Heartbeat, SourceLog};

/// A hung driver blocks the reads of all its devices. This limits the threads left behind.
const MAX_STUCK_PER_SOURCE: usize = 4;
/// How long an answer is cached, so that thousands of nodes do not burden a scheduler's master or
/// the name service.
pub const LIFETIME: Duration = Duration::from_secs(10 * 60);
const LIFETIME_OF_A_FAULT: Duration = Duration::from_secs(2 * 60);

type Task = Box<dyn FnOnce() + Send>;
/// Identifies a read: the source's name, and the part that is read, such as a device's name.
type Name = (&'static str, String);

struct Cached {
    key: Box<dyn CacheKey>,
    answer: Result<AnyValue, Fault>,
    until: Instant,
}

pub struct TimedReader {
    pub roots: Arc<Roots>,
    pub timeout: Duration,
    pub log: SourceLog,
    worker: Option<(Sender<Task>, JoinHandle<()>)>,
    stuck: BTreeMap<Name, JoinHandle<()>>,
    /// A command runner per source. It starts no command while an earlier one cannot be killed.
    runners: BTreeMap<&'static str, Runner>,
    cache: BTreeMap<Name, Cached>,
}

impl TimedReader {
    pub fn new(roots: Roots, timeout: Duration, heartbeat: Heartbeat) -> Self {
        let log = SourceLog { heartbeat, sources: Vec::new() };
        let (stuck, runners, cache) = Default::default();
        Self { roots: roots.into(), timeout, log, worker: None, stuck, runners, cache }
    }

    pub fn sources(&mut self) -> &mut dyn Sources {
        self
    }

    /// Whether sysfs and the root describe one machine. The kernel log and /dev of the host that
    /// replays a saved sysfs say nothing about the devices in it.
    pub fn roots_agree(&self) -> bool {
        self.roots.sysfs_is_live() == self.roots.rootfs.is_running()
    }

    pub fn forget_answers(&mut self) {
        self.cache.clear();
    }

    fn with_deadline(&mut self, name: &Name, read: ReadFn) -> Result<AnyValue, Fault> {
        let (source, part) = name;
        let fault = |kind: FaultKind, problem: &str| {
            kind.because(format!("{} {problem}", format!("{source} {part}").trim_end()))
        };
        self.stuck.retain(|_, thread| !thread.is_finished());
        let stuck = self.stuck.keys().filter(|stuck| stuck.0 == *source).count();
        if stuck >= MAX_STUCK_PER_SOURCE || self.stuck.contains_key(name) {
            return Err(fault(FaultKind::Timeout, "has still not answered an earlier read"));
        }
        let (tasks, thread) = match self.worker.take() {
            Some(worker) => worker,
            None => {
                let (tasks, queue) = mpsc::channel::<Task>();
                let thread = std::thread::Builder::new()
                    .name("read".into())
                    .spawn(|| queue.into_iter().for_each(|task| task()));
                (tasks, thread.map_err(|error| Fault::io("starting a thread", &error).required())?)
            }
        };
        // A command is killed a little before the read that waits for it times out.
        let runner = self.runners.entry(source).or_insert_with(|| Runner::new(self.timeout));
        let (roots, runner) = (self.roots.clone(), runner.with_timeout(self.timeout.mul_f64(0.9)));
        let (answer, answered) = mpsc::sync_channel(1);
        let _ = tasks.send(Box::new(move || drop(answer.send(read(&roots, &runner)))));
        match answered.recv_timeout(self.timeout) {
            Ok(answer) => {
                self.worker = Some((tasks, thread));
                answer
            }
            Err(RecvTimeoutError::Timeout) => {
                self.stuck.insert(name.clone(), thread);
                Err(fault(FaultKind::Timeout, &format!("gave no answer in {:?}", self.timeout)))
            }
            Err(RecvTimeoutError::Disconnected) => Err(fault(FaultKind::Crashed, "panicked")),
        }
    }
}

impl Sources for TimedReader {
    fn run(
        &mut self,
        source: &'static str,
        part: &str,
        key: Option<Box<dyn CacheKey>>,
        read: ReadFn,
    ) -> Reading<AnyValue> {
        let (name, start) = ((source, part.to_owned()), Instant::now());
        let cached = self.cache.get(&name).zip(key.as_deref());
        let answer = match cached.filter(|(it, key)| start < it.until && key.equals(&*it.key)) {
            Some((cached, _)) => cached.answer.clone(),
            None => {
                let answer = self.with_deadline(&name, read);
                let is_fault = answer.as_ref().is_err_and(|fault| !fault.is_absent());
                let until = start + if is_fault { LIFETIME_OF_A_FAULT } else { LIFETIME };
                self.cache
                    .extend(key.map(|key| (name, Cached { key, answer: answer.clone(), until })));
                answer
            }
        };
        self.log.note(source, answer.as_ref().err(), start.elapsed());
        answer.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::SourceState;

    fn reader(timeout: Duration) -> TimedReader {
        TimedReader::new(Roots::live(), timeout, Heartbeat::default())
    }

    fn kind<T>(reading: &Reading<T>) -> Option<FaultKind> {
        reading.fault().map(|fault| fault.kind)
    }

    #[test]
    fn a_part_that_hangs_is_not_read_again_until_it_returns() {
        let mut reader = reader(Duration::from_millis(200));
        let (release, released) = mpsc::channel::<()>();
        let hung = reader.sources().read_part("sysfs", "a", move |_| Ok(released.recv().is_ok()));
        assert_eq!(kind(&hung), Some(FaultKind::Timeout));
        reader.timeout = Duration::from_secs(60);

        let again = reader.sources().read_part("sysfs", "a", |_| Ok(0));
        assert_eq!(kind(&again), Some(FaultKind::Timeout));
        assert_eq!(reader.sources().read_part("sysfs", "b", |_| Ok(1)), Reading::Value(1));
        assert_eq!(reader.stuck.len(), 1);
        let states: Vec<_> = reader.log.sources.iter().map(|source| source.state).collect();
        assert_eq!(states, [SourceState::Timeout]);

        drop(release);
        while !reader.stuck.values().all(JoinHandle::is_finished) {
            std::thread::yield_now();
        }
        assert_eq!(reader.sources().read_part("sysfs", "a", |_| Ok(2)), Reading::Value(2));
    }

    #[test]
    fn a_parser_that_panics_costs_its_own_source_alone() {
        let mut reader = reader(Duration::from_secs(60));
        let panicked = reader.sources().read::<()>("pam", |_| panic!("on purpose"));
        assert_eq!(kind(&panicked), Some(FaultKind::Crashed));
        assert_eq!(reader.sources().read("sysfs", |_| Ok(1)), Reading::Value(1));
    }

    #[test]
    fn an_answer_is_kept_until_its_key_changes_or_it_is_forgotten() {
        let mut reader = reader(Duration::from_secs(60));
        let ask = |reader: &mut TimedReader, key: u8, now: u8| {
            reader
                .sources()
                .read_cached("qconf", "", key, move |_, _| Ok(now))
                .into_result()
                .unwrap()
        };
        assert_eq!(
            [ask(&mut reader, 1, 10), ask(&mut reader, 1, 11), ask(&mut reader, 2, 12)],
            [10, 10, 12]
        );
        reader.forget_answers();
        assert_eq!(ask(&mut reader, 2, 13), 13);
    }
}
