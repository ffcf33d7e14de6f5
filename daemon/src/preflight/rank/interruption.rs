//! Notices when a rank gets SIGTERM, or has been suspended.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdma_health_probes::signals;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

const TICK: Duration = Duration::from_millis(200);
/// A shorter pause is not taken for a suspension, since a busy host can delay a process that long.
const SHORTEST_SUSPENSION: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Interruptions {
    is_terminated: watch::Sender<bool>,
    /// When a timer last ticked, and the longest gap between two of its ticks.
    ticks: Arc<Mutex<(Instant, Duration)>>,
}

impl Interruptions {
    pub fn watch() -> std::io::Result<Self> {
        let ticks = Arc::new(Mutex::new((Instant::now(), Duration::ZERO)));
        let this = Self { is_terminated: watch::Sender::new(false), ticks };
        this.terminate_on(SignalKind::terminate())?;
        let ticking = this.clone();
        tokio::spawn(async move {
            loop {
                sleep(TICK).await;
                ticking.tick();
            }
        });
        Ok(this)
    }

    /// Takes Ctrl-C and a hang-up as SIGTERM too.
    pub fn and_the_terminal(self) -> std::io::Result<Self> {
        self.terminate_on(SignalKind::interrupt())?;
        self.terminate_on(SignalKind::hangup()).map(|()| self)
    }

    fn terminate_on(&self, kind: SignalKind) -> std::io::Result<()> {
        if !signals::was_ignored(kind.as_raw_value()) {
            let (mut signal, flag) = (signal(kind)?, self.is_terminated.clone());
            tokio::spawn(async move { flag.send_replace(signal.recv().await.is_some()) });
        }
        Ok(())
    }

    fn tick(&self) -> Duration {
        let mut ticks = self.ticks.lock();
        *ticks = (Instant::now(), ticks.1.max(ticks.0.elapsed()));
        ticks.1
    }

    async fn terminated(&self) {
        let _ = self.is_terminated.subscribe().wait_for(|it| *it).await;
    }

    /// Runs `work`, but gives it up as soon as SIGTERM has come.
    pub async fn unless_terminated<F: Future>(&self, work: F) -> Option<F::Output> {
        tokio::select! { biased; () = self.terminated() => None, output = work => Some(output) }
    }

    /// Runs `work`, but gives it only `grace` to finish once SIGTERM has come.
    pub async fn until_terminated<F: Future>(&self, grace: Duration, work: F) -> Option<F::Output> {
        let mut work = std::pin::pin!(work);
        match self.unless_terminated(&mut work).await {
            None => timeout(grace, work).await.ok(),
            output => output,
        }
    }

    pub async fn is_terminated(&self) -> bool {
        // The short wait lets the runtime deliver a signal that is pending.
        timeout(Duration::from_millis(2), self.terminated()).await.is_ok()
    }

    /// Whether this process stood still for so long that ranks with this `timeout` may have left.
    pub fn was_suspended(&self, timeout: Duration) -> bool {
        self.tick() >= (timeout * 3 / 4).max(SHORTEST_SUSPENSION)
    }
}
