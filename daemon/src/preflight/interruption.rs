//! What is done to a rank from outside: SIGTERM, and being suspended.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rdma_health_probes::signals;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

const TICK: Duration = Duration::from_millis(200);
/// A busy host may keep a process waiting for nearly this long.
const SHORTEST_SUSPENSION: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Interruptions {
    is_terminated: watch::Sender<bool>,
    /// The latest tick, and the longest time between two.
    ticks: Arc<Mutex<(Instant, Duration)>>,
}

impl Interruptions {
    pub fn watch() -> io::Result<Self> {
        let ticks = Arc::new(Mutex::new((Instant::now(), Duration::ZERO)));
        let this = Self { is_terminated: watch::Sender::new(false), ticks };
        if !signals::is_sigterm_ignored() {
            let (mut sigterm, flag) =
                (signal(SignalKind::terminate())?, this.is_terminated.clone());
            tokio::spawn(async move { flag.send_replace(sigterm.recv().await.is_some()) });
        }
        let ticking = this.clone();
        tokio::spawn(async move {
            loop {
                sleep(TICK).await;
                ticking.tick();
            }
        });
        Ok(this)
    }

    fn tick(&self) -> Duration {
        let mut ticks = self.ticks.lock();
        *ticks = (Instant::now(), ticks.1.max(ticks.0.elapsed()));
        ticks.1
    }

    /// Ends once SIGTERM has come.
    pub async fn terminated(&self) {
        let _ = self.is_terminated.subscribe().wait_for(|it| *it).await;
    }

    pub async fn is_terminated(&self) -> bool {
        // The runtime needs a turn to deliver a signal that is pending.
        timeout(Duration::from_millis(2), self.terminated()).await.is_ok()
    }

    /// Whether this process stood still for so long that ranks with this `patience` may have given it up.
    pub fn was_suspended(&self, patience: Duration) -> bool {
        self.tick() >= (patience * 3 / 4).max(SHORTEST_SUSPENSION)
    }
}
