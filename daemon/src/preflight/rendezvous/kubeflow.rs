//! A pod of Kubeflow's PyTorchJob or TrainJob, before torchrun has started its workers.
//!
//! The operators give each pod torchrun's options as `PET_*` (`setPodEnv` in v1's envvar.go, and
//! `EnforceMLPolicy` in v2's torch.go). A PyTorchJob's WORLD_SIZE counts workers that do not run yet.

use std::time::Duration;

use super::{Identity, Launcher, POD_PATIENCE, Process, Seat, args};

const NODES: &str = "PET_NNODES";
const MASTER: &str = "PET_MASTER_ADDR";

pub struct Kubeflow;

/// An elastic job has `LEAST:MOST`, and starts with as many as there are.
fn is_elastic(process: &Process) -> bool {
    process.get(NODES).and_then(|it| it.split_once(':')).is_some_and(|(least, most)| least != most)
}

impl Launcher for Kubeflow {
    fn started(&self, process: &Process) -> bool {
        // A launcher inside the pod numbers its workers anew.
        let is_worker = process.has("RANK") && process.has("LOCAL_RANK");
        process.has(NODES) && process.has("PET_NODE_RANK") && !is_worker
    }

    fn counts_ranks(&self, process: &Process) -> bool {
        !is_elastic(process)
    }

    fn rank(&self, process: &Process) -> Result<u32, String> {
        process.index("PET_NODE_RANK")
    }

    fn ranks(&self, process: &Process) -> Result<u32, String> {
        let fixed = process.required(NODES)?.split_once(':').filter(|_| !is_elastic(process));
        let fixed = fixed.and_then(|(least, _)| least.parse().ok());
        fixed
            .filter(|it| (1..=super::MAX_RANKS).contains(it))
            .map_or_else(|| process.count(NODES), Ok)
    }

    fn hosts(&self, process: &Process, _: Seat) -> Result<Vec<String>, String> {
        let name = if process.has(MASTER) { MASTER } else { "MASTER_ADDR" };
        let host = args::host(process.required(name)?);
        Ok(vec![host.ok_or_else(|| process.is_not(name, "a host's name or address"))?])
    }

    fn identity(&self, process: &Process) -> Identity {
        Identity::Reusable(process.values(&[MASTER, "PET_MASTER_PORT"]))
    }

    fn taken_port(&self, process: &Process) -> Option<u16> {
        process.get("PET_MASTER_PORT").or(process.get("MASTER_PORT"))?.parse().ok()
    }

    fn patience(&self) -> Duration {
        POD_PATIENCE
    }
}
