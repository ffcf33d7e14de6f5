//! The child processes that make a rank's verbs calls, one for each port, each under a deadline.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::time::Duration;

use rdma_health_probes::child::Runner;
use rdma_health_probes::verbs::Path;
use rdma_health_probes::verbs::traffic::{CHILD_COMMAND, Outcome, Setup, Task};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::time::{Instant, sleep, timeout_at};

use crate::preflight::campaign::PortError;
use crate::preflight::results::JobPort;

/// How much a worker may print for one task, including the lines that a verbs provider prints.
const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// A killed worker that outlives this is stuck in the kernel's driver, and is not waited for.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

struct Worker {
    child: Child,
    tasks: pipe::Sender,
    outcomes: BufReader<pipe::Receiver>,
}

pub struct PortWorkers {
    /// The workers by the index of their port. A port's first task starts its worker.
    running: BTreeMap<u8, Worker>,
    driver_timeout: Duration,
    /// False for a saved copy of sysfs, whose ports are not this host's even if their names match.
    is_sysfs_live: bool,
}

fn setup(port: &JobPort) -> Option<Setup> {
    let route = port.route.as_ref()?;
    let gid_index = route.gid.index.try_into().ok()?;
    let pkey_index = route.pkey.map_or(0, |key| key.index).try_into().ok()?;
    let path =
        Path { port: port.port, gid_index, gid: route.gid.address, pkey_index, mtu: route.mtu };
    let (traffic_class, service_level) = (route.traffic_class, route.service_level);
    let JobPort { numa_node, is_strictly_ordered, .. } = *port;
    Some(Setup {
        device: port.device.clone(),
        path,
        numa_node,
        is_strictly_ordered,
        traffic_class,
        service_level,
    })
}

impl Worker {
    fn start(setup: &Setup) -> io::Result<Self> {
        let ((stdin, tasks), (outcomes, stdout)) = (io::pipe()?, io::pipe()?);
        let tasks = pipe::Sender::from_owned_fd(tasks.into())?;
        let outcomes = BufReader::new(pipe::Receiver::from_owned_fd(outcomes.into())?);
        let mut command = Runner::own_program(CHILD_COMMAND);
        command.arg(serde_json::to_string(setup)?).process_group(0);
        let child = command.stdin(stdin).stdout(stdout).stderr(Stdio::null()).spawn()?;
        Ok(Self { child, tasks, outcomes })
    }

    async fn outcome(&mut self) -> Result<Outcome, PortError> {
        let mut lines = (&mut self.outcomes).take(MAX_OUTPUT_BYTES).split(b'\n');
        while let Ok(Some(line)) = lines.next_segment().await {
            match serde_json::from_slice(&line) {
                Ok(Outcome::Broken(why)) => return Err(PortError::Refused(why)),
                Ok(outcome) => return Ok(outcome),
                Err(_) => {}
            }
        }
        let status = self.stop(Instant::now() + EXIT_TIMEOUT).await;
        Err(PortError::Crashed(status.map_or("ended".into(), |it| format!("ended with {it}"))))
    }

    async fn stop(&mut self, deadline: Instant) -> Option<std::process::ExitStatus> {
        let _ = self.child.kill();
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => sleep(Duration::from_millis(2)).await,
                status => return status.ok().flatten(),
            }
        }
    }
}

type TaskResult = Result<Outcome, PortError>;

impl PortWorkers {
    pub const fn new(driver_timeout: Duration, is_sysfs_live: bool) -> Self {
        Self { running: BTreeMap::new(), driver_timeout, is_sysfs_live }
    }

    /// Runs the tasks on their ports at the same time.
    pub async fn run(&mut self, ports: &[JobPort], tasks: &[(u8, Task)]) -> Vec<TaskResult> {
        let mut sent = Vec::new();
        for (index, task) in tasks {
            sent.push(self.send(ports.get(usize::from(*index)), *index, task).await);
        }
        let (started, mut results) = (Instant::now(), Vec::new());
        for ((index, task), sent) in tasks.iter().zip(sent) {
            results.push(match sent {
                Ok(()) => self.receive(*index, task, started).await,
                Err(why) => {
                    Err(PortError::NoWorker(format!("no process could be started for it: {why}")))
                }
            });
        }
        results
    }

    async fn send(&mut self, port: Option<&JobPort>, index: u8, task: &Task) -> io::Result<()> {
        if !self.is_sysfs_live {
            return Err(io::Error::other("sysfs is a saved copy"));
        }
        let worker = match self.running.entry(index) {
            Entry::Occupied(running) => running.into_mut(),
            Entry::Vacant(free) => {
                let setup = port.and_then(setup).ok_or(io::Error::other("it has no usable GID"))?;
                free.insert(Worker::start(&setup)?)
            }
        };
        // A write to a dead worker fails, but the death is reported when its outcome is read.
        let _ = worker.tasks.write_all((serde_json::to_string(task)? + "\n").as_bytes()).await;
        Ok(())
    }

    async fn receive(&mut self, index: u8, task: &Task, started: Instant) -> TaskResult {
        // The driver's timeout comes on top of the time that the task is meant to take.
        let expected = match task {
            Task::Exchange { patience_ms, .. } => Duration::from_millis((*patience_ms).into()),
            Task::Connect { .. } => Duration::from_secs(1),
            Task::Measure { .. } | Task::Burst { .. } => Duration::from_secs(6),
            Task::Gauge => Duration::from_secs(1),
            Task::Describe | Task::Open { .. } | Task::Inspect | Task::RegisterBulk => {
                Duration::ZERO
            }
        };
        let worker = self.running.get_mut(&index).expect("`send` has started the worker");
        let result = timeout_at(started + expected + self.driver_timeout, worker.outcome()).await;
        result.unwrap_or_else(|_| {
            let _ = worker.child.kill();
            Err(PortError::Stuck(self.driver_timeout))
        })
    }

    /// Ends all workers, so that the job's command inherits no child and finds all queues free.
    pub async fn stop(&mut self) {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        self.running.values_mut().for_each(|worker| drop(worker.child.kill()));
        for worker in self.running.values_mut() {
            worker.stop(deadline).await;
        }
        self.running.clear();
    }
}
