//! torchrun (`_start_workers` in local_elastic_agent.py), and whatever else sets the variables
//! that PyTorch's `env://` reads.

use super::{Identity, Launcher, Process, Seat, args};

pub struct Variables;

/// torchrun is known by a variable of its own. RANK may also be a script's copy of another
/// launcher's, or be left from outside it. But a launcher that has made more ranks than `outer`
/// has, as DeepSpeed's does, is inside it.
pub fn is_inside(process: &Process, outer: &dyn Launcher) -> bool {
    let has_more = || Some(Variables.ranks(process).ok()? > outer.ranks(process).ok()?);
    process.has("TORCHELASTIC_RUN_ID") || process.has("LOCAL_RANK") && has_more() == Some(true)
}

impl Launcher for Variables {
    fn started(&self, process: &Process) -> bool {
        process.has("RANK") && (process.has("WORLD_SIZE") || process.has("MASTER_ADDR"))
    }

    fn rank(&self, process: &Process) -> Result<u32, String> {
        process.index("RANK")
    }

    fn ranks(&self, process: &Process) -> Result<u32, String> {
        process.count("WORLD_SIZE")
    }

    fn hosts(&self, process: &Process, _: Seat) -> Result<Vec<String>, String> {
        let host = args::host(process.required("MASTER_ADDR")?);
        Ok(vec![host.ok_or_else(|| process.is_not("MASTER_ADDR", "a host's name or address"))?])
    }

    /// Not MASTER_ADDR, which may be `localhost` for rank 0 alone, nor TORCHELASTIC_RESTART_COUNT,
    /// which each node counts for itself. Two jobs cannot hold one MASTER_PORT on one host.
    fn identity(&self, process: &Process) -> Identity {
        Identity::Reusable(process.values(&["TORCHELASTIC_RUN_ID", "MASTER_PORT"]))
    }

    fn is_under_slurm(&self, process: &Process) -> bool {
        super::slurm::spans_nodes(process)
    }

    fn taken_port(&self, process: &Process) -> Option<u16> {
        process.get("MASTER_PORT")?.parse().ok()
    }
}
