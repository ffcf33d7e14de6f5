//! The child processes of `--gpu`: one that lists the GPUs, and then one for each side of a test.

use std::collections::BTreeMap;
use std::time::Duration;

use humantime::format_duration;
use rdma_health_probes::child::Runner;
use rdma_health_probes::gpu::topology::Place;
use rdma_health_probes::gpu::{Gpu, Obstacle, ObstacleKind, Vendor};
use rdma_health_probes::verbs::traffic::gpu::{
    Answer, CHILD_COMMAND, Card, GpuSetup, Inventory, Outcome, Task,
};
use tokio::time::{Instant, timeout_at};

use super::port_workers;
use super::worker::{EXIT_TIMEOUT, Worker};
use crate::node::libraries::gpu_direct::{Distance, nearest};
use crate::preflight::campaign::gpu::{Listing, MAX_GPUS, NearPort, SeenGpu};
use crate::preflight::protocol::{GpuCommand, GpuReply, GpuTask};
use crate::preflight::results::Examination;
use crate::report::rail::Transport;

/// A rank has a child for each of its GPUs, and is the source for about as many.
const MAX_CHILDREN: usize = 3 * MAX_GPUS;
/// A driver can take seconds to free a GPU, and in exclusive mode the job cannot use it until then.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(15);
const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

pub struct GpuWorkers {
    running: BTreeMap<u32, Worker>,
    /// What the listing found. It has a card for each port of the examination.
    inventory: Option<Inventory>,
    driver_timeout: Duration,
    /// False for a saved copy of sysfs, whose ports are not this host's even if their names match.
    is_sysfs_live: bool,
}

fn distance((gpu, place): &(Gpu, Option<Place>), card: &Card) -> Option<Distance> {
    Some(Distance::between(gpu, place.as_ref()?, card.place.as_ref()?))
}

/// The value of `CUDA_VISIBLE_DEVICES` that shows only one of the GPUs that `visible` shows. The
/// driver takes longer to start with each GPU that it sees.
fn only(visible: Option<&str>, ordinal: i32) -> Option<String> {
    let Some(visible) = visible else { return Some(ordinal.to_string()) };
    visible.split(',').nth(ordinal.try_into().ok()?).map(String::from)
}

fn unfit() -> Obstacle {
    ObstacleKind::Other.because("a task or its answer did not fit this rank")
}

impl GpuWorkers {
    pub const fn new(driver_timeout: Duration, is_sysfs_live: bool) -> Self {
        Self { running: BTreeMap::new(), inventory: None, driver_timeout, is_sysfs_live }
    }

    pub async fn run(&mut self, examination: &Examination, command: GpuCommand) -> GpuReply {
        match command {
            GpuCommand::List => GpuReply::Listed(self.list(examination).await),
            GpuCommand::Work(tasks) => GpuReply::Done(self.work(examination, &tasks).await),
            GpuCommand::Close => {
                self.end_all(RELEASE_TIMEOUT).await;
                GpuReply::Closed
            }
        }
    }

    async fn list(&mut self, examination: &Examination) -> Listing {
        let Examination { ports, gpu_direct: settings, .. } = examination;
        let task = Task::List {
            devices: ports.iter().map(|port| port.device.clone()).collect(),
            topology_file: settings.topology_file.clone(),
            with_data_direct: settings.with_data_direct,
        };
        self.start(0, None)?;
        self.send(0, &task).await?;
        let outcome = self.receive(0, Instant::now()).await;
        self.end_all(RELEASE_TIMEOUT).await;
        let inventory = self.inventory.insert(outcome?.try_as_listed().ok_or_else(unfit)?);
        let usable = (0..=u8::MAX).zip(ports.iter().zip(&inventory.cards));
        let usable = Vec::from_iter(usable.filter(|(_, (port, _))| port.route.is_some()));
        let seen = |gpu: &(Gpu, Option<Place>)| {
            let paths =
                usable.iter().map(|(_, (port, card))| (distance(gpu, card), port.rate_gbps));
            let paths = Vec::from_iter(paths);
            let near = |at: usize| {
                let (index, (port, _)) = usable[at];
                // AWS's plug-in gives NCCL a topology of its own, so sysfs does not decide on EFA.
                let distance = paths[at].0.filter(|_| port.transport != Transport::Efa);
                NearPort { index, is_too_far: settings.is_too_far(distance) }
            };
            SeenGpu { gpu: gpu.0.clone(), ports: nearest(&paths).into_iter().map(near).collect() }
        };
        Ok(inventory.gpus.iter().take(MAX_GPUS).map(seen).collect())
    }

    /// Runs the tasks in their children at the same time.
    async fn work(&mut self, examination: &Examination, tasks: &[(u32, GpuTask)]) -> Vec<Outcome> {
        let mut sent = Vec::new();
        for &(child, task) in tasks {
            let task = match task {
                GpuTask::Open { port, gpu } => self.open(examination, child, port, gpu),
                GpuTask::Connect(peer) => Ok(Task::Connect(peer)),
                GpuTask::Transfer => Ok(Task::Transfer),
                GpuTask::Inspect => Ok(Task::Inspect),
            };
            sent.push(async { self.send(child, &task?).await }.await);
        }
        let (started, mut outcomes) = (Instant::now(), Vec::new());
        for (&(child, task), sent) in tasks.iter().zip(sent) {
            // The driver's timeout comes on top of the time that the task may take by design.
            let expected = Duration::from_secs(match task {
                GpuTask::Open { .. } => 0,
                GpuTask::Connect(_) | GpuTask::Inspect => 1,
                GpuTask::Transfer => 10,
            });
            outcomes.push(match sent {
                Ok(()) => self.receive(child, started + expected).await,
                Err(obstacle) => Err(obstacle),
            });
        }
        outcomes
    }

    /// Starts a child, and returns the task with which it opens its side.
    fn open(
        &mut self,
        Examination { ports, gpu_direct: settings, .. }: &Examination,
        child: u32,
        port: u8,
        gpu: Option<u8>,
    ) -> Result<Task, Obstacle> {
        let setup = ports.get(usize::from(port)).and_then(port_workers::setup).ok_or_else(unfit)?;
        let gpu_setup = |index: u8| {
            let Inventory { gpus, cards } = self.inventory.as_ref()?;
            let (placed, card) = (gpus.get(usize::from(index))?, cards.get(usize::from(port))?);
            let shares_switch = distance(placed, card).is_some_and(|it| it <= Distance::Pxb);
            Some(GpuSetup {
                gpu: placed.0.clone(),
                prefers_dma_buf: settings.prefers_dma_buf(placed.0.vendor),
                with_data_direct: card.has_data_direct,
                over_pcie: placed.0.is_coherent && shares_switch,
            })
        };
        let gpu = gpu.map(|index| gpu_setup(index).ok_or_else(unfit)).transpose()?;
        self.start(child, gpu.as_ref().map(|it| &it.gpu))?;
        Ok(Task::Open { setup, gpu })
    }

    fn start(&mut self, child: u32, gpu: Option<&Gpu>) -> Result<(), Obstacle> {
        if !self.is_sysfs_live {
            return Err(ObstacleKind::Other.because("sysfs is a saved copy"));
        }
        if self.running.len() >= MAX_CHILDREN || self.running.contains_key(&child) {
            return Err(unfit());
        }
        let mut command = Runner::own_program(CHILD_COMMAND);
        let visible = std::env::var(VISIBLE_DEVICES).ok();
        let of_cuda = gpu.filter(|it| it.vendor == Vendor::Nvidia);
        command.envs(
            of_cuda.and_then(|it| Some((VISIBLE_DEVICES, only(visible.as_deref(), it.ordinal)?))),
        );
        let worker =
            Worker::start(command).map_err(|it| format!("no process could be started: {it}"))?;
        self.running.insert(child, worker);
        Ok(())
    }

    async fn send(&mut self, child: u32, task: &Task) -> Result<(), Obstacle> {
        let worker = self.running.get_mut(&child).ok_or_else(unfit)?;
        worker.send(task).await.map_err(|error| error.to_string().into())
    }

    async fn receive(&mut self, child: u32, due: Instant) -> Result<Answer, Obstacle> {
        let worker = self.running.get_mut(&child).ok_or_else(unfit)?;
        let why = match timeout_at(due + self.driver_timeout, worker.outcome()).await {
            Ok(Ok(outcome)) => return outcome,
            Ok(Err(how)) => format!("the process that called the driver {how}"),
            Err(_) => {
                worker.kill();
                format!("the driver gave no answer in {}", format_duration(self.driver_timeout))
            }
        };
        Err(ObstacleKind::Interrupted.because(why))
    }

    async fn end_all(&mut self, timeout: Duration) {
        Worker::stop_all(self.running.values_mut(), timeout).await;
        self.running.clear();
    }

    /// Ends the children of a test that was cut short.
    pub async fn stop(&mut self) {
        self.end_all(EXIT_TIMEOUT).await;
    }
}

#[test]
fn a_child_is_shown_only_its_own_gpu() {
    assert_eq!(only(None, 3).as_deref(), Some("3"));
    assert_eq!(only(Some("4,2"), 1).as_deref(), Some("2"));
    assert_eq!(only(Some("GPU-8f,MIG-c3"), 1).as_deref(), Some("MIG-c3"));
    assert_eq!(only(Some("4"), 1), None);
}
