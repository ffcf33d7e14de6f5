//! The thread that runs the cycles: when a cycle starts, and whether the last report is still
//! recent enough to serve.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sd_notify::NotifyState;
use tokio::sync::oneshot;

use super::inbox::Inbox;
use super::limiter::Busy;
use super::snapshot::Snapshot;
use crate::config::Config;
use crate::node::launchers::Observation;
use crate::node::reader::Heartbeat;
use crate::node::rules::Verdict;
use crate::node::state::events::Journal;
use crate::node::state::marks::change::{Delivery, Happening};
use crate::report::Status;

/// How many requests with `fresh=1` can wait for the next cycle.
const MAX_FRESH_CALLERS: usize = 32;
/// The least time between two cycles forced by `fresh=1`. Each creates queues on the devices, and a
/// flood of requests must not keep their firmware busy.
const FRESH_GAP: Duration = Duration::from_secs(1);

type Caller = oneshot::Sender<Arc<Snapshot>>;
/// What a cycle has read, and the events that its notices gave rise to.
type Collected = (Observation, Vec<Happening>);

/// What the next cycle is to do.
pub struct CycleRequest {
    pub fresh: bool,
    /// Whether the cycle runs early, and only because the kernel or a notice has announced a change.
    pub announced: bool,
    /// The configuration to use from this cycle on, if it was reloaded.
    pub reloaded: Option<Arc<Config>>,
    pub deliveries: Vec<Delivery>,
}

/// The state that the cycle's thread shares with the request handlers.
struct State {
    latest: Option<Arc<Snapshot>>,
    /// The configuration of `latest`. The two change together, so that a request cannot name a
    /// launcher that the report lacks.
    config: Arc<Config>,
    /// A reloaded configuration, which the next cycle will adopt.
    reloaded: Option<Arc<Config>>,
    stuck_after: Duration,
    /// Whether a change has been announced since the last cycle began.
    has_announcement: bool,
    inbox: Inbox,
    journal: Arc<Mutex<Journal>>,
}

/// How long a cycle may go without a heartbeat before it counts as stuck, including a margin.
fn stuck_after(config: &Config) -> Duration {
    config.interval + 2 * config.source_timeout.max(config.trial_timeout)
}

#[derive(Clone)]
pub struct Worker {
    state: Arc<Mutex<State>>,
    /// Starts a cycle at once: a fresh cycle for `Some` caller, and an ordinary cycle for `None`.
    wake: SyncSender<Option<Caller>>,
    heartbeat: Heartbeat,
}

/// Why there is no report to answer from.
pub struct Stale {
    pub reason: String,
    pub last: Option<Arc<Snapshot>>,
}

impl Worker {
    /// Starts the thread. The returned receiver completes if the thread dies.
    pub fn start(
        config: Arc<Config>,
        heartbeat: Heartbeat,
        collect: impl FnMut(CycleRequest) -> Collected + Send + 'static,
    ) -> io::Result<(Self, oneshot::Receiver<()>)> {
        let (wake, queue) = mpsc::sync_channel(MAX_FRESH_CALLERS);
        let state = State {
            latest: None,
            stuck_after: stuck_after(&config),
            config: config.clone(),
            reloaded: None,
            has_announcement: false,
            inbox: Inbox::default(),
            journal: Arc::new(Mutex::new(Journal::new(heartbeat.clone()))),
        };
        let state = Arc::new(Mutex::new(state));
        let worker = Self { state: state.clone(), wake, heartbeat: heartbeat.clone() };
        let thread = CycleThread { config, heartbeat, queue, state, cycles: 0, logged: None };
        let (lives, died) = oneshot::channel();
        std::thread::Builder::new().name("cycle".into()).spawn(move || {
            let _lives = lives;
            thread.run(collect);
        })?;
        Ok((worker, died))
    }

    /// The configuration of the latest report.
    pub fn config(&self) -> Arc<Config> {
        self.state.lock().config.clone()
    }

    /// Runs a cycle with the new configuration as soon as the current cycle has ended.
    pub fn reconfigure(&self, config: Arc<Config>) {
        if self.state.lock().reloaded.replace(config).is_none() {
            // If the queue is full, the messages in it will wake the thread anyway.
            let _ = self.wake.try_send(None);
        }
    }

    /// Runs a cycle as soon as the current cycle has ended. Repeated calls until then add no
    /// cycles.
    pub fn announce(&self) {
        if !std::mem::replace(&mut self.state.lock().has_announcement, true) {
            let _ = self.wake.try_send(None);
        }
    }

    /// Hands a notice to the cycle. If it changes the report, a cycle runs at once, and the returned
    /// receiver completes when that has been published and saved.
    pub fn deliver(&self, delivery: Delivery) -> Result<Option<oneshot::Receiver<()>>, Busy> {
        let applied = {
            let mut state = self.state.lock();
            let latest = state.latest.clone().ok_or(Busy)?;
            let facts = &latest.observation.facts;
            state.inbox.add(delivery, &facts.marks, &facts.hardware.rails)?
        };
        Ok(applied.inspect(|_| self.announce()))
    }

    /// Saves the events at shutdown, unless the cycle holds their lock for over a second.
    pub fn close_journal(&self) {
        let journal = self.state.lock().journal.clone();
        if let Some(mut journal) = journal.try_lock_for(Duration::from_secs(1)) {
            journal.close();
        }
    }

    fn stuck_after(&self) -> Duration {
        self.state.lock().stuck_after
    }

    pub fn is_alive(&self) -> bool {
        self.heartbeat.age() <= self.stuck_after()
    }

    pub fn latest(&self) -> Result<Arc<Snapshot>, Stale> {
        let (last, stuck_after) = {
            let state = self.state.lock();
            (state.latest.clone(), state.stuck_after)
        };
        let reason = match &last {
            _ if !self.is_alive() => {
                format!("the cycle has been stuck for {} s", self.heartbeat.age().as_secs())
            }
            None => "the first cycle has not finished yet".into(),
            Some(last) if last.age() > 2 * stuck_after => {
                format!("the last cycle finished {} s ago", last.age().as_secs())
            }
            Some(last) => return Ok(last.clone()),
        };
        Err(Stale { reason, last })
    }

    /// Returns the result of a cycle that runs the trials and starts after this call.
    pub async fn fresh(&self) -> Result<Result<Arc<Snapshot>, Stale>, Busy> {
        if !self.is_alive() {
            return Ok(self.latest());
        }
        let (caller, answer) = oneshot::channel();
        self.wake.try_send(Some(caller)).map_err(|_| Busy)?;
        Ok(match tokio::time::timeout(FRESH_GAP + 2 * self.stuck_after(), answer).await {
            Ok(Ok(snapshot)) => Ok(snapshot),
            _ => Err(Stale {
                reason: "the fresh cycle has not finished".into(),
                last: self.state.lock().latest.clone(),
            }),
        })
    }
}

struct CycleThread {
    config: Arc<Config>,
    heartbeat: Heartbeat,
    queue: Receiver<Option<Caller>>,
    state: Arc<Mutex<State>>,
    cycles: u64,
    /// The verdict that was logged last.
    logged: Option<Verdict>,
}

impl CycleThread {
    fn run(mut self, mut collect: impl FnMut(CycleRequest) -> Collected) {
        self.publish(collect(CycleRequest {
            fresh: false,
            announced: false,
            reloaded: None,
            deliveries: Vec::new(),
        }));
        let _ = sd_notify::notify(&[NotifyState::Ready]);

        let mut due = self.some_time_in_the_interval();
        let mut fresh_from = Instant::now();
        loop {
            let mut callers = Vec::new();
            match self.queue.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(None) => self.heartbeat.beat(),
                Ok(Some(first)) => {
                    self.heartbeat.beat();
                    std::thread::sleep(fresh_from.saturating_duration_since(Instant::now()));
                    fresh_from = Instant::now() + FRESH_GAP;
                    callers.push(first);
                    callers.extend(self.queue.try_iter().flatten());
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let reloaded = self.adopt_reloaded();
            self.state.lock().has_announcement = false;
            let Inbox { deliveries, awaited, .. } = std::mem::take(&mut self.state.lock().inbox);
            let fresh = !callers.is_empty();
            let announced = !fresh && reloaded.is_none() && Instant::now() < due;
            let request = CycleRequest { fresh, announced, reloaded: reloaded.clone(), deliveries };
            let snapshot = self.publish(collect(request));
            awaited.into_iter().for_each(|sender| sender.send(()).unwrap_or_default());
            if reloaded.is_some() {
                log::info!("reloaded the configuration");
                due = self.some_time_in_the_interval();
            }
            for caller in callers {
                let _ = caller.send(snapshot.clone());
            }
            // If a slow cycle has overrun the next start, the missed cycles are skipped.
            let (now, interval) = (Instant::now(), self.config.interval);
            if due <= now && !announced {
                due = if due + interval > now { due + interval } else { now + interval };
            }
        }
    }

    /// The random offset keeps nodes that boot or reload together from running their cycles in
    /// step.
    fn some_time_in_the_interval(&self) -> Instant {
        Instant::now() + self.config.interval.mul_f64(fastrand::f64())
    }

    fn adopt_reloaded(&mut self) -> Option<Arc<Config>> {
        let mut state = self.state.lock();
        self.config = state.reloaded.take()?;
        // Until this cycle ends, the longer of the old and new `stuck_after` limits applies.
        state.stuck_after = state.stuck_after.max(stuck_after(&self.config));
        Some(self.config.clone())
    }

    fn publish(&mut self, (observation, happenings): Collected) -> Arc<Snapshot> {
        self.cycles += 1;
        let journal = self.state.lock().journal.clone();
        let mut journal = journal.lock();
        let snapshot =
            Snapshot::new(observation, &happenings, self.config.clone(), self.cycles, &mut journal);
        let snapshot = Arc::new(snapshot);
        self.heartbeat.beat();
        let _freed_outside_the_lock = {
            let mut state = self.state.lock();
            (state.config, state.stuck_after) = (self.config.clone(), stuck_after(&self.config));
            state.latest.replace(snapshot.clone())
        };

        let answer = snapshot.public().verdict.clone();
        let gist = |it: &Verdict| (it.status, it.has_unknown, it.codes.clone());
        if self.logged.as_ref().map(gist) != Some(gist(&answer)) {
            let line = answer.line();
            match answer.status {
                Status::Fail => log::error!("{line}"),
                Status::Warn | Status::Unknown => log::warn!("{line}"),
                Status::Ok => log::info!("{line}"),
            }
            let _ = sd_notify::notify(&[NotifyState::Status(line.trim_end())]);
            self.logged = Some(answer);
        }
        journal.save();
        snapshot
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A worker whose cycles each send their `fresh` flag to `started`, and then block until
    /// `finish`.
    struct Stepped {
        worker: Worker,
        died: oneshot::Receiver<()>,
        started: Receiver<bool>,
        finish: mpsc::Sender<()>,
    }

    fn config(interval: Duration) -> Arc<Config> {
        let mut config = Config::default();
        (config.interval, config.source_timeout, config.trial_timeout) =
            (interval, interval, interval);
        config.into()
    }

    fn stepped(interval: Duration) -> Stepped {
        let ((start, started), (finish, finished)) = (mpsc::channel(), mpsc::channel());
        let collect = move |request: CycleRequest| {
            start.send(request.fresh).unwrap();
            finished.recv().expect("the test lets the cycle die");
            (crate::node::rules::tests::bare_host(), Vec::new())
        };
        let (worker, died) =
            Worker::start(config(interval), Heartbeat::default(), collect).unwrap();
        Stepped { worker, died, started, finish }
    }

    async fn until(mut condition: impl FnMut() -> bool) {
        let waiting = async {
            while !condition() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), waiting).await.unwrap();
    }

    #[tokio::test]
    async fn fresh_callers_share_one_run_that_starts_after_they_came() {
        let cycle = stepped(Duration::from_secs(100_000_000));
        assert_eq!(cycle.started.recv(), Ok(false));
        let call = || {
            let worker = cycle.worker.clone();
            tokio::spawn(async move { worker.fresh().await.map(Result::ok) })
        };
        let callers: Vec<_> = (0..MAX_FRESH_CALLERS).map(|_| call()).collect();
        assert!(matches!(call().await, Ok(Err(Busy))));

        cycle.finish.send(()).unwrap();
        assert_eq!(cycle.started.recv(), Ok(true));
        let before = cycle.worker.latest().ok().unwrap();
        cycle.finish.send(()).unwrap();
        for caller in callers {
            let got = caller.await.unwrap().unwrap().unwrap();
            assert!(Arc::ptr_eq(&got, &cycle.worker.latest().ok().unwrap()));
            assert!(!Arc::ptr_eq(&got, &before));
        }
        assert!(cycle.started.try_recv().is_err());
    }

    #[tokio::test]
    async fn a_stuck_cycle_makes_the_report_stale_until_it_moves_again() {
        let cycle = stepped(Duration::from_millis(200));
        assert!(cycle.worker.latest().is_err_and(|stale| stale.last.is_none()));
        cycle.finish.send(()).unwrap();
        until(|| cycle.worker.latest().is_err_and(|stale| stale.last.is_some())).await;
        assert!(!cycle.worker.is_alive());
        assert!(matches!(cycle.worker.fresh().await, Ok(Err(_))));
        cycle.finish.send(()).unwrap();
        until(|| cycle.worker.latest().is_ok()).await;
    }

    #[tokio::test]
    async fn a_reload_runs_an_ordinary_cycle_and_moves_the_stuck_threshold() {
        let (long, short) = (Duration::from_secs(100_000_000), Duration::from_millis(20));
        let cycle = stepped(long);
        assert_eq!(cycle.started.recv(), Ok(false));
        cycle.worker.reconfigure(config(long / 2));
        cycle.worker.reconfigure(config(short));
        cycle.finish.send(()).unwrap();
        assert_eq!(cycle.started.recv(), Ok(false));
        assert_eq!((cycle.worker.config().interval, cycle.worker.stuck_after()), (long, 3 * long));

        cycle.finish.send(()).unwrap();
        assert_eq!(cycle.started.recv(), Ok(false));
        assert_eq!(cycle.worker.config().interval, short);
        until(|| !cycle.worker.is_alive()).await;
    }

    #[test]
    fn announcements_during_a_cycle_share_the_next_one() {
        let cycle = stepped(Duration::from_secs(100_000_000));
        for _ in 0..2 {
            assert_eq!(cycle.started.recv(), Ok(false));
            (0..2 * MAX_FRESH_CALLERS).for_each(|_| cycle.worker.announce());
            cycle.finish.send(()).unwrap();
        }
        assert_eq!(cycle.started.recv(), Ok(false));
        cycle.finish.send(()).unwrap();
        assert!(cycle.started.recv_timeout(Duration::from_millis(100)).is_err());
    }

    #[tokio::test]
    async fn a_panic_in_the_cycle_is_noticed() {
        let Stepped { died, finish, started: _started, worker: _worker } =
            stepped(Duration::MAX / 8);
        drop(finish);
        assert!(tokio::time::timeout(Duration::from_secs(60), died).await.is_ok());
    }
}
