//! torchrun (`_start_workers` in local_elastic_agent.py), and whatever else sets the variables
//! that PyTorch's `env://` reads.

use super::{FindHosts, Identity, Launcher, Process, slurm};

pub(super) fn detect(process: &Process) -> Option<Launcher> {
    process.get("RANK").and(process.get("WORLD_SIZE").or(process.get("MASTER_ADDR")))?;
    // The identity leaves out MASTER_ADDR, which may be `localhost` for rank 0 alone, and
    // TORCHELASTIC_RESTART_COUNT, which each node counts for itself. MASTER_PORT is in it because
    // two jobs cannot hold the same port on one host.
    let identity = Identity::Reusable(process.values(&["TORCHELASTIC_RUN_ID", "MASTER_PORT"]));
    let hosts: FindHosts = |process, _| Ok(vec![process.host_in("MASTER_ADDR")?]);
    Some(Launcher {
        is_under_slurm: slurm::spans_nodes(process),
        job_port: process.get("MASTER_PORT").and_then(|it| it.parse().ok()),
        ..Launcher::new(process.index("RANK"), process.count("WORLD_SIZE"), identity, hosts)
    })
}

/// Whether torch's launcher runs inside `outer`. RANK alone may be a script's copy or inherited, so
/// this needs torchrun's run id, or more ranks than `outer` has, as with DeepSpeed's launcher.
pub(super) fn is_inside(process: &Process, torch: &Launcher, outer: &Launcher) -> bool {
    let has_more = matches!((&torch.ranks, &outer.ranks), (Ok(inner), Ok(outer)) if inner > outer);
    process.has("TORCHELASTIC_RUN_ID") || (process.has("LOCAL_RANK") && has_more)
}
