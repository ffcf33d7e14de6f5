//! The child that calls a GPU's driver, or is the source for a child that does. It keeps the job's
//! user, limits and variables, so the driver shows it the job's GPUs.

use std::io::Write;
use std::path::Path;

use rustix::process::{Signal, set_parent_process_death_signal};

use super::side::OpenSide;
use super::{Answer, Card, Inventory, Outcome, Task, data_direct};
use crate::gpu::topology::Topology;
use crate::gpu::{self, Obstacle};
use crate::{attribute, devices};

/// Runs tasks until the input ends or the parent dies. The kernel then frees the GPU's context.
pub fn perform() {
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    let mut side = None;
    for line in std::io::stdin().lines().map_while(Result::ok) {
        let task = serde_json::from_str(&line).map_err(|error| error.to_string().into());
        let outcome = task.and_then(|task| run_task(&mut side, task));
        // The leading newline ends any unfinished line that a driver has printed.
        let line = serde_json::to_string(&outcome).unwrap_or_default();
        if writeln!(std::io::stdout(), "\n{line}").is_err() {
            return;
        }
    }
}

fn run_task(side: &mut Option<OpenSide>, task: Task) -> Outcome {
    match (task, side) {
        (Task::List { devices, topology_file, with_data_direct }, _) => {
            list(&devices, &topology_file, with_data_direct).map(Answer::Listed)
        }
        (Task::Open { setup, gpu }, side) => {
            let (opened, registration) = OpenSide::new(setup, gpu.as_ref())?;
            Ok(Answer::Opened(side.insert(opened).own, registration))
        }
        (Task::Connect(peer), Some(side)) => Ok(Answer::Done(side.connect(peer).err())),
        (Task::Transfer, Some(side)) => Ok(Answer::Done(side.transfer().err())),
        (Task::Inspect, Some(side)) => side.inspect().map(Answer::Done),
        (_, None) => Err("it was told to use a link that is not open".to_owned().into()),
    }
}

fn list(devices: &[String], file: &Path, with_data_direct: bool) -> Result<Inventory, Obstacle> {
    let sysfs = Path::new("/sys");
    let (gpus, topology) = (gpu::list()?, Topology::new(sysfs, file));
    let card = |device: &String| {
        let second = with_data_direct.then(|| data_direct::function_of(device)).flatten();
        let own =
            || attribute::link_name(&devices::directory(sysfs, device).join("device")).ok()?;
        let has_data_direct = second.is_some();
        Card { place: second.or_else(own).and_then(|it| topology.place(&it)), has_data_direct }
    };
    let with_place = |gpu: gpu::Gpu| {
        let place = topology.place(&gpu.address);
        (gpu, place)
    };
    let cards = devices.iter().map(card).collect();
    Ok(Inventory { gpus: gpus.into_iter().map(with_place).collect(), cards })
}
