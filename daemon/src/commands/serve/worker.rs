//! The cycle's thread: when it runs, and whether what it last found can still be trusted.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sd_notify::NotifyState;
use tokio::sync::oneshot;

use super::gate::Busy;
use super::snapshot::Snapshot;
use crate::config::Config;
use crate::judge::verdict::Answer;
use crate::model::facts::Facts;
use crate::observe::Heartbeat;

/// How many callers can wait for the next fresh run.
const MAX_FRESH_CALLERS: usize = 32;
/// From the start of one fresh run to that of the next. A storm must not keep the firmware busy.
const FRESH_GAP: Duration = Duration::from_secs(1);

type Latest = Arc<Mutex<Option<Arc<Snapshot>>>>;
type Caller = oneshot::Sender<Arc<Snapshot>>;

#[derive(Clone)]
pub struct Worker {
    latest: Latest,
    callers: SyncSender<Caller>,
    heartbeat: Heartbeat,
    /// The longest that a living cycle goes without a heartbeat, with a margin.
    stuck_after: Duration,
}

/// Why there is no report to answer from.
pub struct Stale {
    pub reason: String,
    pub last: Option<Arc<Snapshot>>,
}

impl Worker {
    /// The receiver completes if the thread dies.
    pub fn start(
        config: Arc<Config>,
        heartbeat: Heartbeat,
        collect: impl FnMut(bool) -> Facts + Send + 'static,
    ) -> io::Result<(Self, oneshot::Receiver<()>)> {
        let (callers, queue) = mpsc::sync_channel(MAX_FRESH_CALLERS);
        let stuck_after = config.interval + 2 * config.source_timeout.max(config.trial_timeout);
        let worker =
            Self { latest: Latest::default(), callers, heartbeat: heartbeat.clone(), stuck_after };
        let thread = Thread {
            config,
            heartbeat,
            queue,
            latest: worker.latest.clone(),
            cycles: 0,
            logged: None,
        };
        let (lives, died) = oneshot::channel();
        std::thread::Builder::new().name("cycle".into()).spawn(move || {
            let _lives = lives;
            thread.run(collect);
        })?;
        Ok((worker, died))
    }

    pub fn is_alive(&self) -> bool {
        self.heartbeat.age() <= self.stuck_after
    }

    pub fn latest(&self) -> Result<Arc<Snapshot>, Stale> {
        let last = self.latest.lock().clone();
        let reason = match &last {
            _ if !self.is_alive() => {
                format!("the cycle has been stuck for {} s", self.heartbeat.age().as_secs())
            }
            None => "the first cycle has not finished yet".into(),
            Some(last) if last.age() > 2 * self.stuck_after => {
                format!("the last cycle finished {} s ago", last.age().as_secs())
            }
            Some(last) => return Ok(last.clone()),
        };
        Err(Stale { reason, last })
    }

    /// The result of a run, with trials, that starts after this call.
    pub async fn fresh(&self) -> Result<Result<Arc<Snapshot>, Stale>, Busy> {
        if !self.is_alive() {
            return Ok(self.latest());
        }
        let (caller, answer) = oneshot::channel();
        self.callers.try_send(caller).map_err(|_| Busy)?;
        Ok(match tokio::time::timeout(FRESH_GAP + 2 * self.stuck_after, answer).await {
            Ok(Ok(snapshot)) => Ok(snapshot),
            _ => Err(Stale {
                reason: "the fresh cycle has not finished".into(),
                last: self.latest.lock().clone(),
            }),
        })
    }
}

struct Thread {
    config: Arc<Config>,
    heartbeat: Heartbeat,
    queue: Receiver<Caller>,
    latest: Latest,
    cycles: u64,
    /// The verdict that the log last told of.
    logged: Option<Answer>,
}

impl Thread {
    fn run(mut self, mut collect: impl FnMut(bool) -> Facts) {
        let interval = self.config.interval;
        self.publish(collect(false));
        let _ = sd_notify::notify(&[NotifyState::Ready]);

        // Nodes that boot together do not stay in step.
        let mut due = Instant::now() + interval.mul_f64(fastrand::f64());
        let mut fresh_from = Instant::now();
        loop {
            let mut callers = Vec::new();
            match self.queue.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(first) => {
                    self.heartbeat.beat();
                    std::thread::sleep(fresh_from.saturating_duration_since(Instant::now()));
                    fresh_from = Instant::now() + FRESH_GAP;
                    callers.push(first);
                    callers.extend(self.queue.try_iter());
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let snapshot = self.publish(collect(!callers.is_empty()));
            for caller in callers {
                let _ = caller.send(snapshot.clone());
            }
            // Cycles that a slow one has overrun are not made up for.
            let now = Instant::now();
            if due <= now {
                due = if due + interval > now { due + interval } else { now + interval };
            }
        }
    }

    fn publish(&mut self, facts: Facts) -> Arc<Snapshot> {
        self.cycles += 1;
        let snapshot = Arc::new(Snapshot::new(facts, self.config.clone(), self.cycles));
        self.heartbeat.beat();
        let _freed_outside_the_lock = self.latest.lock().replace(snapshot.clone());

        let answer = Answer::of(&snapshot.public().report, None);
        if self
            .logged
            .as_ref()
            .is_none_or(|old| (old.status, &old.codes) != (answer.status, &answer.codes))
        {
            let line = answer.line();
            tracing::info!("{}", line.trim_end());
            let _ = sd_notify::notify(&[NotifyState::Status(line.trim_end())]);
            self.logged = Some(answer);
        }
        snapshot
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A worker whose every cycle says whether it is fresh and then waits to be let go.
    struct Stepped {
        worker: Worker,
        died: oneshot::Receiver<()>,
        started: Receiver<bool>,
        finish: mpsc::Sender<()>,
    }

    fn stepped(interval: Duration) -> Stepped {
        let config = Config {
            interval,
            source_timeout: interval,
            trial_timeout: interval,
            ..Config::default()
        };
        let ((start, started), (finish, finished)) = (mpsc::channel(), mpsc::channel());
        let collect = move |fresh| {
            start.send(fresh).unwrap();
            finished.recv().expect("the test lets the cycle die");
            Facts::default()
        };
        let (worker, died) = Worker::start(config.into(), Heartbeat::default(), collect).unwrap();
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
    async fn a_panic_in_the_cycle_is_noticed() {
        let Stepped { died, finish, started: _started, worker: _worker } =
            stepped(Duration::MAX / 8);
        drop(finish);
        assert!(tokio::time::timeout(Duration::from_secs(60), died).await.is_ok());
    }
}
