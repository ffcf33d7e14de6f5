//! Launchers that set PMI_RANK, such as Hydra, the mpiexec of MPICH and Intel MPI.
//!
//! Hydra's variables name neither rank 0's host nor a secret, so rank 0 sends both through PMI.

use rdma_health_probes::FaultKind;

use super::{Identity, LOOPBACK, Launcher, Process, Seat, args};
use crate::commands::preflight::wire::random_text;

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

    fn exchange(&self, process: &Process, seat: Seat) -> Result<(), String> {
        // Only Hydra is known to serve a rank that has not sent `init`.
        let is_whole_launch =
            self.ranks(process) == Ok(seat.ranks) && process.has("MPI_LOCALNRANKS");
        let socket =
            process.get("PMI_FD").filter(|_| is_whole_launch).and_then(|it| it.parse().ok());
        let Some(socket) = socket else { return Ok(()) };
        let value = (seat.rank == 0).then(|| announcement(process)).transpose()?;
        match process.host.pmi_share(socket, value.as_deref()) {
            Ok(value) => drop(process.pmi_value.set(value)),
            // The job's MPI_Init would be given the answer that is still due.
            Err(fault) if fault.kind == FaultKind::Timeout => {
                return Err("not all of mpiexec's ranks started preflight within --timeout".into());
            }
            Err(_) => {}
        }
        Ok(())
    }

    /// Without PMI, only mpiexec's host is known to all ranks. Rank 0 notices if it runs elsewhere.
    fn hosts(&self, process: &Process, seat: Seat) -> Result<Vec<String>, String> {
        if process.count("MPI_LOCALNRANKS") == Ok(seat.ranks) {
            return Ok(vec![LOOPBACK.into()]);
        }
        let told = process.pmi_value.get().into_iter().flat_map(|it| it.split(',').skip(1));
        let told: Vec<_> = told.filter_map(args::host).collect();
        if !told.is_empty() {
            return Ok(told);
        }
        let host = mpiexec_host(process)
            .ok_or("PMI_RANK is set, but PMI does not tell where rank 0 runs")?;
        if seat.rank == 0 && !process.host.is(&host) {
            let own = process.host.name();
            return Err(format!("the other ranks cannot tell that mpiexec put rank 0 on {own}"));
        }
        Ok(vec![host])
    }

    fn identity(&self, process: &Process) -> Identity {
        match process.pmi_value.get().cloned().or_else(|| mpiexec(process)) {
            Some(value) => Identity::Unique(vec![value]),
            None => Identity::Reusable(process.values(&[
                "PMI_JOBID",
                "FLUX_JOB_ID",
                "I_MPI_HYDRA_UUID",
            ])),
        }
    }
}

/// `SECRET,HOST,...`, with the names of this host that the others may know. The variables hold the
/// one that mpiexec was given, under Intel MPI and under MPICH.
fn announcement(process: &Process) -> Result<String, String> {
    let given = ["HYDRA_BSTRAP_LOCALHOST", "MPIR_CVAR_CH3_INTERFACE_HOSTNAME"];
    let given = given.into_iter().filter_map(|name| process.get(name).map(String::from));
    let own = mpiexec_host(process).filter(|it| process.host.is(it));
    let mut words = vec![random_text().map_err(|error| error.to_string())?];
    for host in given.chain(own).chain([process.host.name()]).filter_map(|it| args::host(&it)) {
        if !words.contains(&host) {
            words.push(host);
        }
    }
    Ok(words.join(","))
}

fn mpiexec_host(process: &Process) -> Option<String> {
    args::host(mpiexec(process)?.rsplit_once(':')?.0)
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
