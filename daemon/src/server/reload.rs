//! Loads the configuration again on SIGHUP, and hands it to the cycle if it is valid.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::signal::unix::Signal;

use super::limiter::Limiter;
use super::metrics::render_reload;
use super::worker::Worker;
use crate::config::Config;

/// Limits the threads left behind by reads that hang, as on a file server that is down.
const MAX_HUNG_READS: usize = 4;
/// The least time allowed for a reload, so that a tiny `source_timeout` cannot block its own fix.
const MIN_TIMEOUT: Duration = Duration::from_secs(5);

pub type LoadConfig = dyn Fn() -> Result<Config, String> + Send + Sync;

pub struct Reloader {
    load: Arc<LoadConfig>,
    reads: Limiter,
    /// The outcome of the last reload, rendered ahead so that a scrape only has to copy it.
    metric: Mutex<Bytes>,
}

impl Reloader {
    pub fn new(load: Arc<LoadConfig>) -> Self {
        let metric = Mutex::new(render_reload(true).into());
        Self { load, reads: Limiter::new(MAX_HUNG_READS, 0), metric }
    }

    /// Reloads on each SIGHUP. Signals that arrive during a reload cause one further reload.
    pub async fn follow(&self, mut hangup: Signal, worker: &Worker) {
        while hangup.recv().await.is_some() {
            let loaded = self.load(worker).await;
            *self.metric.lock() = render_reload(loaded.is_ok()).into();
            match loaded {
                Ok(config) => worker.reconfigure(config.into()),
                Err(error) => log::error!("reload failed, keeping the old configuration: {error}"),
            }
        }
    }

    async fn load(&self, worker: &Worker) -> Result<Config, String> {
        let permit =
            self.reads.enter().await.map_err(|_| "earlier reads of the file still hang")?;
        let (load, timeout) = (self.load.clone(), worker.config().source_timeout.max(MIN_TIMEOUT));
        let loading = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            load()
        });
        match tokio::time::timeout(timeout, loading).await {
            Ok(loaded) => loaded.map_err(|panic| panic.to_string())?,
            Err(_) => Err(format!("the file could not be read in {timeout:?}")),
        }
    }

    pub fn metric(&self) -> Bytes {
        self.metric.lock().clone()
    }
}
