//! A bound on slow work: so many run, so many wait, and the rest are turned away at once.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Debug, PartialEq)]
pub struct Busy;

pub struct Gate {
    running: Arc<Semaphore>,
    admitted: Arc<Semaphore>,
}

/// To be held by the work itself, which may outlast the request that started it.
pub struct Turn {
    _permits: [OwnedSemaphorePermit; 2],
}

impl Gate {
    pub fn new(running: usize, waiting: usize) -> Self {
        Self {
            running: Semaphore::new(running).into(),
            admitted: Semaphore::new(running + waiting).into(),
        }
    }

    pub async fn enter(&self) -> Result<Turn, Busy> {
        let admitted = self.admitted.clone().try_acquire_owned().map_err(|_| Busy)?;
        let running = self.running.clone().acquire_owned().await.map_err(|_| Busy)?;
        Ok(Turn { _permits: [admitted, running] })
    }
}
