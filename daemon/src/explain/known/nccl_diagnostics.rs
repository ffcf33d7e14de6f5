//! What NCCL finds out about a job itself: the answers of RAS, and the lines of `NCCL DIAG`.

use crate::explain::messages::Cause::*;
use crate::explain::messages::{Meaning, Message, Role, Stack, Step, means, phrase};

const RANK_GONE: Meaning = means(
    &[Application, Socket, Undetermined],
    "A process no longer answers over TCP: it has ended or hangs, or its host is cut off. RAS does \
     not use RDMA, so this shows no fault of it.",
)
.with_role(Role::PeerEnded);
const RANKS_OUT_OF_STEP: Meaning = means(
    &[Application, Network, Undetermined],
    "Some ranks have begun fewer collectives than others. That matters only if the counts stay.",
);
const VERSIONS_DIFFER: Meaning =
    means(&[Provider], "The ranks have loaded different versions of NCCL.")
        .next("Give every node of the job the same image, or the same LD_LIBRARY_PATH.");
const SLOW_RANK: Meaning = means(
    &[Link, Pcie, Path, Undetermined],
    "In NCCL's own test, the bandwidth of the rank that the line names was far from the median.",
)
.with_role(Role::Slowdown)
.check("srun rdma-health preflight --bandwidth");
const TEST_FAILED: Meaning = means(
    &[Path, Gid, GpuMemory, Link, Undetermined],
    "NCCL's own test failed between the two devices that the line names. It uses neither the \
     job's GID index nor its traffic class, so the job may work all the same.",
);
const DEVICES_DIFFER: Meaning = means(
    &[Link, NoDevice, DeviceSelection, Undetermined],
    "A device's state or speed differs between the job's nodes, or some of them lack it.",
);
const SETTINGS_DIFFER: Meaning =
    means(&[DeviceSelection, Undetermined], "A setting of NCCL differs between the ranks.");
const DATA_DIRECT_MISSET: Meaning =
    means(&[Pcie], "ACS or the IOMMU groups are not as Data Direct needs them.").next(
        "Run `rdma_topo check` on that node of the job. Data Direct needs ACS partly on, so do not \
         clear it.",
    );
const NO_PEER_ACCESS: Meaning =
    means(&[Pcie, Undetermined], "Some GPUs of one host cannot reach each other's memory.");
const FABRIC_MANAGER_MISSING: Meaning = means(
    &[Application, Undetermined],
    "CUDA is waiting for NVIDIA's Fabric Manager, which sets up NVSwitch. No RDMA is involved.",
)
.next("Start nvidia-fabricmanager on that node. Its version must equal that of the driver.")
.check("systemctl status nvidia-fabricmanager");
const BAD_GPU: Meaning = means(&[Application], "A GPU of the job has reported a fault of its own.")
    .next("Look in that node's dmesg for the Xid, and run `nvidia-smi -q` there.");

/// These come at NCCL's levels INFO and DIAG, and end no job.
const fn remark(needle: &'static str, meaning: Meaning) -> Message {
    phrase(Stack::Nccl, Step::Init, needle).says(meaning).warning().at_any_log_level()
}

#[rustfmt::skip]
pub const ALL: &[Message] = &[
    phrase(Stack::Nccl, Step::Socket, "considered dead (unreachable via the RAS").says(RANK_GONE),
    phrase(Stack::Nccl, Step::Socket, "PEER_DEAD: Process ").says(RANK_GONE),
    phrase(Stack::Nccl, Step::Init, "Mismatched NCCL version detected").says(VERSIONS_DIFFER),
    phrase(Stack::Nccl, Step::Init, "NCCL version mismatch with remote peer").says(VERSIONS_DIFFER),
    phrase(Stack::Nccl, Step::Init, "system not yet initialized").says(FABRIC_MANAGER_MISSING),
    remark("Missing communicator data from ", RANK_GONE),
    // Healthy jobs have these too: ranks end at different times, and RAS asks while they work.
    remark("RAS declaring peer ", RANK_GONE).context(),
    remark("ranks have different collective operation", RANKS_OUT_OF_STEP).context(),
    remark("ranks have different AllReduce operation", RANKS_OUT_OF_STEP).context(),

    remark(">30% off median", SLOW_RANK).with("net bw: "),
    remark("tool run failed", TEST_FAILED).with("net bw: "),
    remark("tool run timed out", TEST_FAILED).with("net bw: "),
    remark("no bandwidth data", TEST_FAILED).with("net bw: "),
    remark(" differ from rank ", DEVICES_DIFFER).with("Net device "),
    remark("(device may be missing on some nodes)", DEVICES_DIFFER),
    remark("NCCL environment: mismatch across", SETTINGS_DIFFER).context(),
    remark("rdma_topo check: failed on rank", DATA_DIRECT_MISSET),
    remark("peer accesses passed verification", NO_PEER_ACCESS).with("p2p: only "),
    remark("ECC: uncorrected volatile errors on", BAD_GPU),
    remark("recommends resetting the affected GPU", BAD_GPU),
];
