//! How a rank ends for reasons of its own, in its words or its launcher's.
//!
//! SIGABRT and SIGTERM are mostly left out: libraries abort after a failed transfer, and launchers end
//! the ranks that are left.

use crate::explain::messages::Cause::{Application, SharedMemory};
use crate::explain::messages::{Death, Meaning, Message, Role, Stack, Step, means, phrase};

pub const fn death(how: Death, text: &'static str, next: &'static str) -> Meaning {
    means(&[Application], text).with_role(Role::Death(how)).next(next)
}

const GPU_FULL: Meaning = death(
    Death::OutOfMemory,
    "A rank ran out of GPU memory.",
    "Make the job use less GPU memory, and look in `nvidia-smi` or `amd-smi` for another process \
     on that GPU.",
);
pub const HOST_FULL: Meaning = death(
    Death::OutOfMemory,
    "A rank ran out of the host's memory, or passed the job's limit.",
    "Give the job more memory, or run fewer ranks or data loaders on each node.",
);
const CRASHED: Meaning = death(
    Death::Crash,
    "A rank crashed.",
    "Read that rank's backtrace in the job's log, or its core dump, to see which code crashed.",
);
const BUS_ERROR: Meaning = means(
    &[SharedMemory, Application],
    "A rank touched a mapped page that had no storage behind it. As a rule, /dev/shm was full.",
)
.with_role(Role::Death(Death::Crash));
const KILLED_NEXT: &str = "Look in that node's dmesg for \"Out of memory\", and in the scheduler's \
                           record of the job for a limit that it passed.";
pub const KILLED: Meaning =
    death(Death::Kill, "A rank was killed, most often for memory.", KILLED_NEXT);
/// mpirun names only the first rank to end, and never one that it has killed itself.
const KILLED_FIRST: Meaning = KILLED.with_role(Role::Death(Death::Crash));
const RAISED: Meaning = death(
    Death::Exception,
    "A rank ended with an error of the program.",
    "Read that rank's traceback in the job's log.",
);
const GPU_FAULTED: Meaning = death(
    Death::Exception,
    "A rank's GPU, or its code on the GPU, failed.",
    "Look in that node's dmesg for an Xid. Without one, run the job with CUDA_LAUNCH_BLOCKING=1.",
);
const GPU_BROKEN: Meaning = death(
    Death::Hardware,
    "A GPU's hardware failed. That is a fault of the node, and not of the program.",
    "Take that node out of service, and look in its dmesg for the Xid.",
);
const ABORTED: Meaning = death(
    Death::Exception,
    "The program called MPI_Abort.",
    "Read what that rank printed before, in the job's log.",
);
const GPU_SHARED: Meaning = means(
    &[Application],
    "Two ranks of one communicator took the same GPU.",
)
.next(
    "Make each rank of the job select the GPU of its local rank, and check CUDA_VISIBLE_DEVICES.",
);
pub const EXITED: Meaning = death(
    Death::Exit,
    "A rank ended before its peers reported anything.",
    "Read the last lines that this rank wrote, in the job's log or in its own.",
);

pub const fn said(stack: Stack, needle: &'static str, meaning: Meaning) -> Message {
    phrase(stack, Step::Run, needle).says(meaning)
}

/// PyTorch puts `[rank3]:` only before an exception that nothing has caught.
const fn uncaught(name: &'static str) -> Message {
    said(Stack::Pytorch, name, RAISED).with("[rank")
}

/// Programs that catch the error and go on print it too.
const RECOVERIES: &[&str] = &["WARN", "arning", "etrying", "kipping", "educing"];
const OF_COMMUNICATION: &[&str] =
    &["NCCL", "nccl", "loo", "ocket", "onnect", "imeout", "imed out", "nvshmem", "DeepEP", "RDMA"];

#[rustfmt::skip]
pub const ALL: &[Message] = {
    use Stack::{Application, Launcher, Nccl, Pytorch};
    &[
        said(Pytorch, "CUDA out of memory", GPU_FULL).with("Error").unless(RECOVERIES),
        said(Pytorch, "HIP out of memory", GPU_FULL).with("Error").unless(RECOVERIES),
        said(Application, "CUDA error: out of memory", GPU_FULL).unless(RECOVERIES),
        said(Application, "HIP error: out of memory", GPU_FULL).unless(RECOVERIES),
        said(Application, "RESOURCE_EXHAUSTED: Out of memory", GPU_FULL).with("Error").unless(RECOVERIES),
        said(Nccl, " failure 'out of memory'", GPU_FULL),
        said(Nccl, " failure 2 'out of memory'", GPU_FULL),
        said(Nccl, "Failed to CUDA calloc", GPU_FULL),
        said(Pytorch, "DefaultCPUAllocator: can't allocate", HOST_FULL),
        said(Application, "instance of 'std::bad_alloc'", HOST_FULL),
        said(Application, "MemoryError: Unable to allocate", HOST_FULL),
        said(Application, "insufficient virtual memory", HOST_FULL),
        said(Launcher, "ut of memory: Killed process", HOST_FULL),
        said(Launcher, "OOMKilled", HOST_FULL).unless(&["false"]),
        said(Launcher, "TERM_MEMLIMIT", HOST_FULL),
        said(Launcher, "PBS: job killed: mem", HOST_FULL),
        said(Launcher, "killed due to the node running low on memory", HOST_FULL),

        said(Application, "Segmentation fault", CRASHED),
        said(Application, "segmentation fault occurred", CRASHED),
        said(Application, "Illegal instruction", CRASHED),
        said(Application, "Floating point exception", CRASHED),
        said(Application, "Bus error", BUS_ERROR).unless(&["shared memory"]),
        said(Launcher, "(SIGSEGV) received", CRASHED),
        said(Launcher, "(SIGBUS) received", BUS_ERROR),
        said(Launcher, "failed (exitcode: -11)", CRASHED),
        said(Launcher, "failed (exitcode: -7)", BUS_ERROR),
        said(Launcher, "exited on signal 9 ", KILLED_FIRST),
        said(Launcher, "failed (exitcode: -9)", KILLED),
        said(Launcher, "(SIGKILL) received", KILLED),
        // Intel MPI lists every rank, and has itself killed all but the first to end.
        said(Launcher, "KILLED BY SIGNAL: 9", KILLED.with_role(Role::Death(Death::ListedKill))),
        said(Launcher, "KILLED BY SIGNAL: 6 ", CRASHED),
        // srun and dash end the line with the word, and bash goes on with the command.
        said(Launcher, "Killed", KILLED).with("Killed\n"),
        said(Launcher, " Killed  ", KILLED),

        said(Nccl, "Duplicate GPU detected", GPU_SHARED),
        said(Nccl, "Multiple Ranks are using the same GPU", GPU_SHARED),
        said(Application, "an illegal memory access was", GPU_FAULTED),
        said(Application, "device-side assert triggered", GPU_FAULTED),
        said(Application, "unspecified launch failure", GPU_FAULTED),
        said(Application, "uncorrectable ECC error encountered", GPU_BROKEN),
        said(Application, "uncorrectable NVLink error detected", GPU_BROKEN),
        said(Application, "Memory access fault by GPU", GPU_FAULTED),
        said(Launcher, "MPI_ABORT was invoked on rank", ABORTED),
        said(Launcher, "application called MPI_Abort", ABORTED),
        uncaught("AssertionError"),
        uncaught("AttributeError: "),
        uncaught("FileNotFoundError: "),
        uncaught("ImportError: "),
        uncaught("IndexError: "),
        uncaught("KeyError: "),
        uncaught("ModuleNotFoundError: "),
        uncaught("NameError: "),
        uncaught("OSError: ").unless(OF_COMMUNICATION),
        uncaught("PermissionError: "),
        uncaught("RuntimeError: ").unless(OF_COMMUNICATION),
        uncaught("TypeError: "),
        uncaught("ValueError: "),
        uncaught("ZeroDivisionError: "),

        said(Launcher, "failed (exitcode: ", EXITED),
    ]
};
