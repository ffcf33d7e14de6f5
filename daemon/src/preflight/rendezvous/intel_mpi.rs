//! Intel MPI's Hydra. Its proxies form a tree, one on each host, with mpiexec at the root.
//!
//! No variable or argument names another proxy's host. But each rank inherits its proxy's
//! connection to the parent, as seen with version 2021.19.

use super::pmi::Pmi;
use super::{Identity, LOOPBACK, Launcher, Process, Seat, slurm};

const UPSTREAM: &str = "HYDRA_BSTRAP_UPSTREAM_FD";

pub struct IntelMpi;

impl Launcher for IntelMpi {
    fn started(&self, process: &Process) -> bool {
        Pmi.started(process) && process.has(UPSTREAM)
    }

    fn rank(&self, process: &Process) -> Result<u32, String> {
        Pmi.rank(process)
    }

    fn ranks(&self, process: &Process) -> Result<u32, String> {
        Pmi.ranks(process)
    }

    /// Rank 0 is on mpiexec's host or on the first of Slurm's allocation, and notices if it is not.
    fn hosts(&self, process: &Process, seat: Seat) -> Result<Vec<String>, String> {
        if process.count("MPI_LOCALNRANKS") == Ok(seat.ranks) {
            return Ok(vec![LOOPBACK.into()]);
        }
        let parent = process.get(UPSTREAM).and_then(|it| process.host.peer(it.parse().ok()?));
        let parent = parent.ok_or_else(|| process.is_not(UPSTREAM, "an open connection"))?;
        let mut hosts = vec![parent.to_string()];
        hosts.extend(slurm::first_node_of_job(process));
        if seat.rank > 0 {
            return Ok(hosts);
        }
        let own = process.host.name();
        if !hosts.iter().any(|host| process.host.is(host)) {
            return Err(format!("the other ranks cannot tell that mpiexec put rank 0 on {own}"));
        }
        // Its parent may be on loopback, which is not where the others come.
        Ok(vec![own])
    }

    /// The UUID holds mpiexec's pid and the microsecond of its start, and is in no command line.
    fn identity(&self, process: &Process) -> Identity {
        Identity::Unique(process.values(&["I_MPI_HYDRA_UUID"]))
    }

    fn has_ranks_below(&self, process: &Process) -> bool {
        process.has("HYDRA_BSTRAP_DOWNSTREAM_HOSTS") && process.get("MPI_LOCALRANKID") == Some("0")
    }
}
