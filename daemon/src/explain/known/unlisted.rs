//! Errors that no other table lists. They are known only by the way their library marks an error.
//!
//! A log that has such a line must not pass for a healthy one. Its error number may still tell the
//! cause.

use crate::explain::messages::Cause::*;
use crate::explain::messages::{Form, Meaning, Message, Role, Stack, Step, means, phrase};

const UNLISTED: Meaning = means(
    &[Application, Provider, DeviceSelection, Undetermined],
    "The library reported an error that rdma-health does not know. The line itself may say more.",
)
.with_role(Role::Consequence)
.next("Read that line. `srun rdma-health preflight` in the job shows whether RDMA works for it.");
const NCCL_GAVE_UP: Meaning = means(
    &[Socket, SharedMemory, Memlock, Application, Provider, Undetermined],
    "A call of NCCL failed, and this line does not say why.",
)
.with_role(Role::Consequence)
.next("Run the job with NCCL_DEBUG=INFO. NCCL gives the reason in its first WARN line.");
const GPU_REFUSED: Meaning = means(
    &[Application, Undetermined],
    "A call to the GPU's driver failed. No RDMA is involved in that.",
)
.with_role(Role::Consequence)
.next("Check that the job's CUDA or ROCm fits the node's driver, and look in dmesg for an Xid.");
const MPI_GAVE_UP: Meaning = means(
    &[Provider, DeviceSelection, Memlock, Application, Undetermined],
    "MPI did not start, and this line does not say why.",
)
.with_role(Role::Consequence)
.next("Run the job with FI_LOG_LEVEL=warn and UCX_LOG_LEVEL=diag, which make the reason appear.");

/// What an error number proves of any call.
pub fn by_errno(errno: &str) -> Option<Meaning> {
    Some(match errno {
        "ENOMEM" => {
            means(&[Memlock, AddressSpace, DeviceCapacity, Undetermined], "Memory was refused.")
        }
        "ENOSPC" => {
            means(&[SharedMemory, DeviceCapacity, Undetermined], "Something had no room left.")
        }
        "EACCES" | "EPERM" => {
            means(&[Access, SharedMemory, Undetermined], "A call was not permitted.")
        }
        "ENOSYS" | "EOPNOTSUPP" => means(
            &[Provider, GpuMemory, Undetermined],
            "The driver does not offer what the library asked for.",
        ),
        "ENETUNREACH" | "EHOSTUNREACH" => {
            means(&[Socket, Path, Undetermined], "A peer's address is out of reach.")
        }
        _ => return None,
    })
}

const fn marked(stack: Stack, needle: &'static str, meaning: Meaning) -> Message {
    Message { form: Form::Unlisted, ..phrase(stack, Step::Init, needle).says(meaning) }
}

#[rustfmt::skip]
pub const ALL: &[Message] = &[
    // Healthy jobs have NCCL's warnings too, so they count only beside a failure.
    marked(Stack::Nccl, "NCCL WARN ", UNLISTED).context(),
    // This is AWS Neuron's name for it.
    marked(Stack::Nccl, "CCOM WARN ", UNLISTED).context(),
    marked(Stack::Nccl, "NCCL WARN Cuda failure", GPU_REFUSED),
    marked(Stack::Nccl, "NCCL WARN HIP failure", GPU_REFUSED),
    marked(Stack::Nccl, "unhandled cuda error", GPU_REFUSED),
    marked(Stack::Nccl, "unhandled system error", NCCL_GAVE_UP),
    marked(Stack::Nccl, "ncclSystemError: ", NCCL_GAVE_UP),
    marked(Stack::Nccl, "ncclInternalError: ", NCCL_GAVE_UP),
    marked(Stack::Nccl, "internal error - please report", NCCL_GAVE_UP),
    marked(Stack::Nccl, "NCCL error: invalid usage", NCCL_GAVE_UP),
    marked(Stack::Nccl, "ncclInvalidUsage: ", NCCL_GAVE_UP),
    marked(Stack::Ucx, "UCX  ERROR ", UNLISTED),
    marked(Stack::Ucx, "UCX ERROR ", UNLISTED),
    marked(Stack::Libfabric, "Libfabric error: (", UNLISTED),
    marked(Stack::OpenMpi, "*** An error occurred in MPI_Init", MPI_GAVE_UP),
    marked(Stack::Mpich, "Fatal error in PMPI_Init", MPI_GAVE_UP),
    marked(Stack::Mpich, "Fatal error in MPI_Init", MPI_GAVE_UP),
    marked(Stack::Mpich, "Fatal error in internal_Init", MPI_GAVE_UP),
];
