//! Loads the configuration again on SIGHUP, and hands it to the cycle if it is valid.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::signal::unix::Signal;

use super::gate::Gate;
use super::worker::Worker;
use crate::config::Config;

/// Each read that hangs, as on a file server that is down, keeps a thread.
const MAX_HUNG_READS: usize = 4;
/// A `source_timeout` that is far too short must not prevent the reload that corrects it.
const MIN_PATIENCE: Duration = Duration::from_secs(5);

pub type LoadConfig = dyn Fn() -> Result<Config, String> + Send + Sync;

pub struct Reloader {
    load: Arc<LoadConfig>,
    reads: Gate,
    succeeded: AtomicBool,
}

impl Reloader {
    pub fn new(load: Arc<LoadConfig>) -> Self {
        Self { load, reads: Gate::new(MAX_HUNG_READS, 0), succeeded: true.into() }
    }

    /// Signals that arrive during a reload make one more.
    pub async fn follow(&self, mut hangup: Signal, worker: &Worker) {
        while hangup.recv().await.is_some() {
            let loaded = self.load(worker).await;
            self.succeeded.store(loaded.is_ok(), Ordering::Relaxed);
            match loaded {
                Ok(config) => worker.reconfigure(config.into()),
                Err(error) => log::error!("reload failed, keeping the old configuration: {error}"),
            }
        }
    }

    async fn load(&self, worker: &Worker) -> Result<Config, String> {
        let turn = self.reads.enter().await.map_err(|_| "earlier reads of the file still hang")?;
        let (load, patience) =
            (self.load.clone(), worker.config().source_timeout.max(MIN_PATIENCE));
        let loading = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            load()
        });
        match tokio::time::timeout(patience, loading).await {
            Ok(loaded) => loaded.map_err(|panic| panic.to_string())?,
            Err(_) => Err(format!("the file could not be read in {patience:?}")),
        }
    }

    /// In Prometheus's text format.
    pub fn metric(&self) -> String {
        let name = "rdma_health_config_last_reload_successful";
        let help = "0 if the last reload failed and the old configuration is still in use.";
        let value = u8::from(self.succeeded.load(Ordering::Relaxed));
        format!("# HELP {name} {help}\n# TYPE {name} gauge\n{name} {value}\n")
    }
}
