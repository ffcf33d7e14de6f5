//! What the launcher's variables say about the kind of program that a job runs.

use crate::node::facts::process_env::ProcessEnv;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobKind {
    Torch,
    Mpi,
    Unknown,
}

impl JobKind {
    /// The variables of PMI and PMIx prove nothing, as many sites have srun set them for all jobs.
    pub fn of(env: &ProcessEnv) -> Self {
        let has_any = |names: &[&str]| names.iter().any(|name| env.variable(name).is_some());
        if has_any(&["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "PET_MASTER_ADDR", "PET_NNODES"]) {
            Self::Torch
        } else if has_any(&["OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID", "PALS_RANKID"])
            || env.variable("SLURM_MPI_TYPE").is_some_and(|it| it != "none")
        {
            Self::Mpi
        } else {
            Self::Unknown
        }
    }
}
