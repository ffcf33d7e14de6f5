//! Limits slow work: a fixed number of tasks run, a fixed number wait, and the rest are refused.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Debug, PartialEq)]
pub struct Busy;

pub struct Limiter {
    running: Arc<Semaphore>,
    admitted: Arc<Semaphore>,
}

/// The right to run. The task should own it, because a task can outlast its request.
pub type Permit = [OwnedSemaphorePermit; 2];

impl Limiter {
    pub fn new(running: usize, waiting: usize) -> Self {
        let admitted = Semaphore::new(running + waiting).into();
        Self { running: Semaphore::new(running).into(), admitted }
    }

    pub async fn enter(&self) -> Result<Permit, Busy> {
        let admitted = self.admitted.clone().try_acquire_owned().map_err(|_| Busy)?;
        let running = self.running.clone().acquire_owned().await.map_err(|_| Busy)?;
        Ok([admitted, running])
    }
}
