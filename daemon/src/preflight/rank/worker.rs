//! A child process that is given one task on each line of its input, and prints a line for each.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::time::{Instant, sleep};

/// How much a worker may print for one task, including the lines that a driver prints.
const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// A killed worker that outlives this is stuck in the kernel's driver, and is not waited for.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Worker {
    child: Child,
    tasks: pipe::Sender,
    outcomes: BufReader<pipe::Receiver>,
}

impl Worker {
    pub fn start(mut command: Command) -> io::Result<Self> {
        let ((stdin, tasks), (outcomes, stdout)) = (io::pipe()?, io::pipe()?);
        let tasks = pipe::Sender::from_owned_fd(tasks.into())?;
        let outcomes = BufReader::new(pipe::Receiver::from_owned_fd(outcomes.into())?);
        command.process_group(0).stdin(stdin).stdout(stdout).stderr(Stdio::null());
        Ok(Self { child: command.spawn()?, tasks, outcomes })
    }

    pub async fn send(&mut self, task: &impl Serialize) -> io::Result<()> {
        // A write to a dead worker fails, but the death is reported when its outcome is read.
        let _ = self.tasks.write_all((serde_json::to_string(task)? + "\n").as_bytes()).await;
        Ok(())
    }

    /// The next outcome. If the worker ends first, the error says how, as in `ended with ...`.
    pub async fn outcome<T: DeserializeOwned>(&mut self) -> Result<T, String> {
        let mut lines = (&mut self.outcomes).take(MAX_OUTPUT_BYTES).split(b'\n');
        while let Ok(Some(line)) = lines.next_segment().await {
            if let Ok(outcome) = serde_json::from_slice(&line) {
                return Ok(outcome);
            }
        }
        let status = self.stop(Instant::now() + EXIT_TIMEOUT).await;
        Err(status.map_or("ended".into(), |it| format!("ended with {it}")))
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
    }

    async fn stop(&mut self, deadline: Instant) -> Option<ExitStatus> {
        self.kill();
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => sleep(Duration::from_millis(2)).await,
                status => return status.ok().flatten(),
            }
        }
    }

    /// Kills the workers at once, and waits for up to `timeout` until all have ended.
    pub async fn stop_all(workers: impl IntoIterator<Item = &mut Self>, timeout: Duration) {
        let (mut workers, deadline) = (Vec::from_iter(workers), Instant::now() + timeout);
        workers.iter_mut().for_each(|worker| worker.kill());
        for worker in workers {
            worker.stop(deadline).await;
        }
    }
}
