//! The memory that the ranks of one host share.

use crate::explain::messages::Cause::{Application, SharedMemory};
use crate::explain::messages::{Meaning, Message, Stack, Step, means, phrase};

const FULL: Meaning = means(&[SharedMemory], "/dev/shm had no room for the job's shared memory.");
const REFUSED: Meaning = means(&[SharedMemory], "A segment of shared memory could not be made.");
const MISSING: Meaning = means(
    &[SharedMemory, Application],
    "A rank did not find the shared memory of another rank on its host.",
)
.next(
    "Ranks in separate containers need one /dev/shm, or different host names. RemoveIPC=yes in \
     logind.conf deletes the job's segments when its user logs out of the node.",
);
const NO_GPU_HANDLE: Meaning = means(
    &[SharedMemory, Application],
    "The ranks of one host could not share their GPUs' memory. No RDMA is involved in that.",
)
.next("Give the job's containers one IPC and PID namespace. NCCL_P2P_DISABLE=1 avoids the call.");
const NO_ATTACH: Meaning = means(
    &[SharedMemory],
    "A rank was not allowed to read the memory of another on its host.",
)
.next(
    "Set kernel.yama.ptrace_scope to 0, or give the job's container CAP_SYS_PTRACE and one PID \
         namespace for its ranks.",
);

#[rustfmt::skip]
pub const ALL: &[Message] = {
    use {Stack::*, Step::Shm};
    &[
        phrase(Nccl, Shm, "failed to extend /dev/shm").says(FULL),
        phrase(Nccl, Shm, "Call to posix_fallocate failed").says(FULL),
        phrase(Nccl, Shm, "failed to create shared memory file").says(REFUSED),
        phrase(Nccl, Shm, "Error while creating shared memory segment").says(REFUSED),
        phrase(Nccl, Shm, "Error while attaching to shared memory").says(MISSING),
        phrase(Nccl, Shm, "unlink shared memory ").with("No such file").says(MISSING).context(),
        phrase(Nccl, Shm, "IpcGetMemHandle failed").says(NO_GPU_HANDLE),
        phrase(Nccl, Shm, "IpcOpenMemHandle failed").says(NO_GPU_HANDLE),
        phrase(Ucx, Shm, "Not enough memory to write total of").says(FULL),
        phrase(Ucx, Shm, "mm_iface failed to allocate receive FIFO").says(REFUSED),
        phrase(Ucx, Shm, "shmget(size=").with("failed").says(REFUSED),
        phrase(Ucx, Shm, "shm_open(file_name=").with("failed").says(MISSING),
        phrase(Ucx, Shm, "mm ep failed to connect to remote FIFO").says(MISSING),
        phrase(Ucx, Shm, "process_vm_readv(").with("not permitted").says(NO_ATTACH),
        phrase(Ucx, Shm, "process_vm_writev(").with("not permitted").says(NO_ATTACH),
        phrase(OpenMpi, Shm, "It appears as if there is not enough space for").says(FULL),
        phrase(OpenMpi, Shm, "A system call failed during shared memory").says(REFUSED),
        phrase(OpenMpi, Shm, "Read -1, expected ").with("errno = 1\n").says(NO_ATTACH).warning(),
        phrase(Libfabric, Shm, "Not enough available space in").says(FULL),
        phrase(Pytorch, Shm, "insufficient shared memory (shm)").says(FULL),
        phrase(Pytorch, Shm, "workers are out of shared memory").says(FULL),
        phrase(Pytorch, Shm, "unable to write to file </torch_").says(FULL),
        phrase(Pytorch, Shm, "unable to allocate shared memory(shm)").says(FULL),
    ]
};
