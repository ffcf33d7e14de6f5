//! Launchers that set PMI_RANK, such as Hydra, the mpiexec of MPICH.
//!
//! PMI's socket is left alone. Hydra kills the job if a rank that has used it ends without
//! `finalize`, and closes it at `finalize`, so it is of use either to us or to the job.

use super::{Identity, LOOPBACK, Launcher, Process, Seat, args};

pub struct Pmi;

impl Launcher for Pmi {
    fn started(&self, process: &Process) -> bool {
        // srun's PMI plugins set PMI_JOBID. Hydra does not, but may have inherited it.
        let is_sruns = super::is_in_step(process) && process.has("PMI_JOBID");
        process.has("PMI_RANK") && (process.has("MPI_LOCALNRANKS") || !is_sruns)
    }

    fn rank(&self, process: &Process) -> Result<u32, String> {
        process.index("PMI_RANK")
    }

    fn ranks(&self, process: &Process) -> Result<u32, String> {
        process.count("PMI_SIZE")
    }

    /// Only mpiexec's host is known to all ranks. Rank 0 notices if it runs elsewhere.
    fn hosts(&self, process: &Process, seat: Seat) -> Result<Vec<String>, String> {
        if process.count("MPI_LOCALNRANKS") == Ok(seat.ranks) {
            return Ok(vec![LOOPBACK.into()]);
        }
        let host = mpiexec(process).and_then(|it| args::host(it.rsplit_once(':')?.0));
        let host = host.ok_or("PMI_RANK is set, but PMI does not tell where rank 0 runs")?;
        if seat.rank == 0 && !process.host.is(&host) {
            let own = process.host.name();
            return Err(format!("the other ranks cannot tell that mpiexec put rank 0 on {own}"));
        }
        Ok(vec![host])
    }

    fn identity(&self, process: &Process) -> Identity {
        match mpiexec(process) {
            Some(address) => Identity::Unique(vec![address]),
            None => Identity::Reusable(process.values(&["PMI_JOBID", "FLUX_JOB_ID"])),
        }
    }
}

/// mpiexec's `HOST:PORT`, from the arguments of the `hydra_pmi_proxy` that this process descends from.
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
