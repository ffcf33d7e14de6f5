//! A pod of Kubeflow's PyTorchJob or TrainJob, before torchrun has started its workers.
//!
//! The operators give each pod torchrun's options as `PET_*` (`setPodEnv` in v1's envvar.go, and
//! `EnforceMLPolicy` in v2's torch.go). A PyTorchJob's WORLD_SIZE counts workers yet to start.

use super::{FindHosts, Identity, Launcher, MAX_RANKS, POD_TIMEOUT, Process};

const NODES: &str = "PET_NNODES";
const MASTER: &str = "PET_MASTER_ADDR";

pub(super) fn detect(process: &Process) -> Option<Launcher> {
    // With RANK and LOCAL_RANK set we are a torchrun worker, and the pod's rank is not ours.
    let is_worker = process.has("RANK") && process.has("LOCAL_RANK");
    let nodes = process.get(NODES).filter(|_| process.has("PET_NODE_RANK") && !is_worker)?;
    // An elastic job gives `LEAST:MOST`, and starts with as many pods as there are.
    let (least, most) = nodes.split_once(':').unwrap_or((nodes, nodes));
    let ranks = least.parse().ok().filter(|it| least == most && (1..=MAX_RANKS).contains(it));
    let ranks = ranks.map_or_else(|| process.count(NODES), Ok);
    let identity = Identity::Reusable(process.values(&[MASTER, "PET_MASTER_PORT"]));
    let hosts: FindHosts =
        |it, _| Ok(vec![it.host_in(if it.has(MASTER) { MASTER } else { "MASTER_ADDR" })?]);
    let job_port = process.get("PET_MASTER_PORT").or(process.get("MASTER_PORT"));
    Some(Launcher {
        counts_ranks: least == most,
        timeout: POD_TIMEOUT,
        job_port: job_port.and_then(|it| it.parse().ok()),
        ..Launcher::new(process.index("PET_NODE_RANK"), ranks, identity, hosts)
    })
}
