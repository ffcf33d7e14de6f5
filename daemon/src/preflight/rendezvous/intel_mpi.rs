//! Intel MPI's Hydra. Its proxies form a tree, one on each host, with mpiexec at the root.
//!
//! No variable or argument names another proxy's host. But each rank inherits its proxy's
//! connection to the parent, as seen with version 2021.19.

use super::{Identity, LOOPBACK, Launcher, Position, Process, pmi, slurm};

const UPSTREAM: &str = "HYDRA_BSTRAP_UPSTREAM_FD";

pub(super) fn detect(process: &Process) -> Option<Launcher> {
    let Launcher { rank, ranks, .. } = process.get(UPSTREAM).and_then(|_| pmi::detect(process))?;
    // The UUID is mpiexec's pid and start time in µs. Other users cannot see it in a command line.
    let identity = Identity::Unique(process.values(&["I_MPI_HYDRA_UUID"]));
    // Ranks under child proxies know only this host, so its first rank tells them rank 0's address.
    let has_children = process.has("HYDRA_BSTRAP_DOWNSTREAM_HOSTS");
    let redirects = has_children && process.get("MPI_LOCALRANKID") == Some("0");
    Some(Launcher { redirects, ..Launcher::new(rank, ranks, identity, leader_hosts) })
}

/// Returns where to look for rank 0: the parent proxy's host and the first node of Slurm's
/// allocation. A rank 0 that runs on neither gets an error.
fn leader_hosts(process: &Process, position: Position) -> Result<Vec<String>, String> {
    if process.count("MPI_LOCALNRANKS") == Ok(position.ranks) {
        return Ok(vec![LOOPBACK.into()]);
    }
    let parent = process.get(UPSTREAM).and_then(|it| process.host.peer(it.parse().ok()?));
    let parent = parent.ok_or_else(|| process.invalid(UPSTREAM, "an open connection"))?;
    let mut hosts = vec![parent.to_string()];
    hosts.extend(slurm::first_node_of_job(process));
    match position.rank {
        1.. => Ok(hosts),
        // Rank 0 uses its host name, as its parent's address may be loopback, useless to others.
        0 if hosts.iter().any(|host| process.host.is_own(host)) => Ok(vec![process.host.name()]),
        0 => Err(process.misplaced_by("mpiexec")),
    }
}
