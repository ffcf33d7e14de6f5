//! Launchers that set PMI_RANK, such as Hydra, the mpiexec of MPICH.
//!
//! PMI's socket is left alone, because only one program can use it: Hydra closes it at `finalize`,
//! and kills the job if a rank that has used it ends without `finalize`.

use super::{Identity, LOOPBACK, Launcher, Position, Process, address, slurm};

pub(super) fn detect(process: &Process) -> Option<Launcher> {
    // srun's PMI plugins set PMI_JOBID. Hydra does not, but may have inherited it.
    let is_srun = slurm::is_in_step(process) && process.has("PMI_JOBID");
    process.get("PMI_RANK").filter(|_| process.has("MPI_LOCALNRANKS") || !is_srun)?;
    let identity = match mpiexec(process) {
        Some(address) => Identity::Unique(vec![address]),
        None => Identity::Reusable(process.values(&["PMI_JOBID", "FLUX_JOB_ID"])),
    };
    let (rank, ranks) = (process.index("PMI_RANK"), process.count("PMI_SIZE"));
    Some(Launcher::new(rank, ranks, identity, leader_hosts))
}

/// Rank 0 is sought on mpiexec's host, the only one all ranks know. Elsewhere it gets an error.
fn leader_hosts(process: &Process, position: Position) -> Result<Vec<String>, String> {
    if process.count("MPI_LOCALNRANKS") == Ok(position.ranks) {
        return Ok(vec![LOOPBACK.into()]);
    }
    let host = mpiexec(process).and_then(|it| address::host(it.rsplit_once(':')?.0));
    let host = host.ok_or("PMI_RANK is set, but PMI does not tell where rank 0 runs")?;
    if position.rank == 0 && !process.host.is_own(&host) {
        return Err(process.misplaced_by("mpiexec"));
    }
    Ok(vec![host])
}

/// Reads mpiexec's `HOST:PORT` from the arguments of the `hydra_pmi_proxy` above this process.
fn mpiexec(process: &Process) -> Option<String> {
    const MAX_WRAPPERS: usize = 16;
    let read = |pid: u32, file| {
        let bytes = process.host.read(&format!("/proc/{pid}/{file}")).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    let parent = |&pid: &u32| {
        read(pid, "status")?.lines().find_map(|it| it.strip_prefix("PPid:")?.trim().parse().ok())
    };
    std::iter::successors(Some(process.host.pid()), parent).take(MAX_WRAPPERS).find_map(|pid| {
        let command = read(pid, "cmdline")?;
        let mut words = command.split('\0');
        words.next().filter(|program| program.ends_with("pmi_proxy"))?;
        words.skip_while(|word| *word != "--control-port").nth(1).map(Into::into)
    })
}
