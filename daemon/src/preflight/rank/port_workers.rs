//! The child processes that make a rank's verbs calls, one for each port, each under a deadline.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::time::Duration;

use rdma_health_probes::child::Runner;
use rdma_health_probes::verbs::Path;
use rdma_health_probes::verbs::traffic::{CHILD_COMMAND, Outcome, Setup, Task};
use tokio::time::{Instant, timeout_at};

use super::worker::{EXIT_TIMEOUT, Worker};
use crate::preflight::campaign::PortError;
use crate::preflight::results::JobPort;

pub struct PortWorkers {
    /// The workers by the index of their port.
    running: BTreeMap<u8, Worker>,
    driver_timeout: Duration,
    /// False for a saved copy of sysfs, whose ports are not this host's even if their names match.
    is_sysfs_live: bool,
}

pub fn setup(port: &JobPort) -> Option<Setup> {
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

type TaskResult = Result<Outcome, PortError>;

impl PortWorkers {
    pub const fn new(driver_timeout: Duration, is_sysfs_live: bool) -> Self {
        Self { running: BTreeMap::new(), driver_timeout, is_sysfs_live }
    }

    /// A worker that cannot be started now is tried again for its first task, which tells why.
    pub fn start(&mut self, ports: &[JobPort], indexes: &[u8]) {
        indexes.iter().for_each(|&index| drop(self.worker(ports, index)));
    }

    /// Runs the tasks on their ports at the same time.
    pub async fn run(&mut self, ports: &[JobPort], tasks: &[(u8, Task)]) -> Vec<TaskResult> {
        let mut sent = Vec::new();
        for (index, task) in tasks {
            sent.push(async { self.worker(ports, *index)?.send(task).await }.await);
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

    fn worker(&mut self, ports: &[JobPort], index: u8) -> io::Result<&mut Worker> {
        if !self.is_sysfs_live {
            return Err(io::Error::other("sysfs is a saved copy"));
        }
        let port = ports.get(usize::from(index));
        Ok(match self.running.entry(index) {
            Entry::Occupied(running) => running.into_mut(),
            Entry::Vacant(free) => {
                let setup = port.and_then(setup).ok_or(io::Error::other("it has no usable GID"))?;
                let mut command = Runner::own_program(CHILD_COMMAND);
                command.arg(serde_json::to_string(&setup)?);
                free.insert(Worker::start(command)?)
            }
        })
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
        let worker = self.running.get_mut(&index).expect("the worker has been sent its task");
        match timeout_at(started + expected + self.driver_timeout, worker.outcome()).await {
            Ok(Ok(Outcome::Broken(why))) => Err(PortError::Refused(why)),
            Ok(outcome) => outcome.map_err(PortError::Crashed),
            Err(_) => {
                worker.kill();
                Err(PortError::Stuck(self.driver_timeout))
            }
        }
    }

    /// Ends all workers, so that the job's command inherits no child and finds all queues free.
    pub async fn stop(&mut self) {
        Worker::stop_all(self.running.values_mut(), EXIT_TIMEOUT).await;
        self.running.clear();
    }
}
