//! The children that drive a rank's ports, each under a deadline.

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

use crate::preflight::campaign::Loss;
use crate::preflight::results::JobPort;

/// What a child may print for one task, a provider's own lines included.
const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// Beyond this, a driver keeps a child from dying, and nothing is gained by waiting.
const TIME_TO_DIE: Duration = Duration::from_secs(2);

struct Driver {
    child: Child,
    tasks: pipe::Sender,
    outcomes: BufReader<pipe::Receiver>,
}

pub struct Drivers {
    /// By the place of their port. Each is started by its first task.
    running: BTreeMap<u8, Driver>,
    deadline: Duration,
    /// The ports of a saved sysfs are not this host's, whatever their names.
    is_live: bool,
}

fn setup(port: &JobPort) -> Option<Setup> {
    let route = port.route.as_ref()?;
    let path = Path {
        port: port.port,
        gid_index: route.gid.index.try_into().ok()?,
        gid: route.address(),
        pkey_index: route.pkey.map_or(0, |key| key.index).try_into().ok()?,
        mtu: route.mtu,
    };
    let (traffic_class, service_level) = (route.traffic_class, route.service_level);
    Some(Setup { device: port.device.clone(), path, traffic_class, service_level })
}

impl Driver {
    fn start(setup: &Setup) -> io::Result<Self> {
        let ((their_tasks, tasks), (outcomes, their_outcomes)) = (io::pipe()?, io::pipe()?);
        let tasks = pipe::Sender::from_owned_fd(tasks.into())?;
        let outcomes = BufReader::new(pipe::Receiver::from_owned_fd(outcomes.into())?);
        let mut command = Runner::own_program(CHILD_COMMAND);
        command.arg(serde_json::to_string(setup)?).process_group(0);
        let child =
            command.stdin(their_tasks).stdout(their_outcomes).stderr(Stdio::null()).spawn()?;
        Ok(Self { child, tasks, outcomes })
    }

    async fn outcome(&mut self) -> Result<Outcome, Loss> {
        let mut lines = (&mut self.outcomes).take(MAX_OUTPUT_BYTES).split(b'\n');
        while let Ok(Some(line)) = lines.next_segment().await {
            match serde_json::from_slice(&line) {
                Ok(Outcome::Broken(why)) => return Err(Loss::Refused(why)),
                Ok(outcome) => return Ok(outcome),
                Err(_) => {}
            }
        }
        let how = self.end(Instant::now() + TIME_TO_DIE).await;
        Err(Loss::Crashed(how.map_or("ended".into(), |status| format!("ended with {status}"))))
    }

    async fn end(&mut self, deadline: Instant) -> Option<std::process::ExitStatus> {
        let _ = self.child.kill();
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => sleep(Duration::from_millis(2)).await,
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drivers {
    pub const fn new(deadline: Duration, is_live: bool) -> Self {
        Self { running: BTreeMap::new(), deadline, is_live }
    }

    async fn hand_out(&mut self, port: Option<&JobPort>, place: u8, task: &Task) -> io::Result<()> {
        let driver = match self.running.entry(place) {
            Entry::Occupied(running) => running.into_mut(),
            Entry::Vacant(_) if !self.is_live => {
                return Err(io::Error::other("sysfs is a saved copy"));
            }
            Entry::Vacant(free) => {
                let setup = port.and_then(setup).ok_or(io::Error::other("it has no usable GID"))?;
                free.insert(Driver::start(&setup)?)
            }
        };
        // A child that has died shows when its outcome is read.
        let _ = driver.tasks.write_all((serde_json::to_string(task)? + "\n").as_bytes()).await;
        Ok(())
    }

    /// The ports work at the same time.
    pub async fn work(
        &mut self,
        ports: &[JobPort],
        tasks: &[(u8, Task)],
    ) -> Vec<Result<Outcome, Loss>> {
        let mut handed_out = Vec::new();
        for (place, task) in tasks {
            handed_out.push(self.hand_out(ports.get(usize::from(*place)), *place, task).await);
        }
        let (started, mut outcomes) = (Instant::now(), Vec::new());
        for ((place, task), handed_out) in tasks.iter().zip(handed_out) {
            // The deadline is for driver calls, beside the time that a task takes by design.
            let by_design = match task {
                Task::Exchange { patience_ms, .. } => Duration::from_millis((*patience_ms).into()),
                Task::Connect { .. } => Duration::from_secs(1),
                Task::Measure { .. } => Duration::from_secs(6),
                Task::Describe | Task::Open { .. } | Task::Inspect | Task::Gauge => Duration::ZERO,
            };
            outcomes.push(match (handed_out, self.running.get_mut(place)) {
                (Ok(()), Some(driver)) => {
                    let outcome = timeout_at(started + by_design + self.deadline, driver.outcome());
                    outcome.await.unwrap_or_else(|_| {
                        let _ = driver.child.kill();
                        Err(Loss::Stuck(self.deadline))
                    })
                }
                (started, _) => {
                    let why = started.err().map(|error| error.to_string()).unwrap_or_default();
                    Err(Loss::NotDriven(format!("no process could be started for it: {why}")))
                }
            });
        }
        outcomes
    }

    /// A command that follows finds no child, and all its memory and queues free.
    pub async fn end(&mut self) {
        let deadline = Instant::now() + TIME_TO_DIE;
        self.running.values_mut().for_each(|driver| drop(driver.child.kill()));
        for driver in self.running.values_mut() {
            driver.end(deadline).await;
        }
        self.running.clear();
    }
}
