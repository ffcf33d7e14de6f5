//! What a message proves, and what to do next. Memlock is blamed only where the log shows it.

use super::messages::{Cause, Step};
use super::recognise::Sighting;
use crate::model::report::Limit;
use crate::model::text;

/// A process may have pinned this much before the call that failed: UCX takes 48 MiB a device,
/// and NCCL and MPI buffers come on top. A limit with more room than this is only a suspect.
const START_UP_BYTES: u64 = 512 << 20;

pub struct Reasoning {
    /// The causes that remain, the likeliest first. A single one is proved.
    pub suspects: &'static [Cause],
    pub proves: String,
}

impl Reasoning {
    pub const fn cause(&self) -> Cause {
        if let [only] = self.suspects { *only } else { Cause::Undetermined }
    }
}

pub fn about(sighting: &Sighting) -> Reasoning {
    let (suspects, proves) = match sighting.memlock {
        Some(limit) => from_stated_limit(limit, sighting.length),
        None => {
            let (suspects, proves) = from_words(sighting.message.cause)
                .unwrap_or_else(|| from_errno(sighting.message.step, sighting.errno));
            (suspects, proves.into())
        }
    };
    Reasoning { suspects, proves }
}

fn from_stated_limit(limit: Limit, length: Option<u64>) -> (&'static [Cause], String) {
    use Cause::*;
    let Limit::Finite(bytes) = limit else {
        let proves = "The process had no memlock limit, so memlock is not the cause.";
        return (&[DeviceCapacity, AddressSpace], proves.into());
    };
    let had = format!("The process could pin {}", text::bytes(bytes));
    if bytes > length.unwrap_or(0).saturating_add(START_UP_BYTES) {
        let proves = format!("{had}, which is too little only if it had pinned most of that.");
        return (&[DeviceCapacity, Memlock], proves);
    }
    match length {
        Some(length) => (&[Memlock], format!("{had}, and asked for {} more.", text::bytes(length))),
        None => (&[Memlock], format!("{had}.")),
    }
}

type Verdict = (&'static [Cause], &'static str);

fn from_words(cause: Cause) -> Option<Verdict> {
    use Cause::*;
    Some(match cause {
        Memlock => (&[Memlock], "The library read the memlock limit and found it too low."),
        DeviceCapacity => (&[DeviceCapacity], "The device cannot map all of the host's memory."),
        Provider => (&[Provider], "libibverbs, or its driver for the device, could not be used."),
        Access => (&[Access], "The kernel's RDMA interface is missing, or closed to this user."),
        GpuMemory => (&[GpuMemory], "The buffer that would not register is GPU memory."),
        Nofile => (&[Nofile], "The process ran out of file descriptors."),
        Network => (&[Network], "A port is not active, or a peer did not answer."),
        NoDevice | AddressSpace | Undetermined => return None,
    })
}

fn from_errno(step: Step, errno: Option<&str>) -> Verdict {
    use {Cause::*, Step::*};
    match (step, errno.unwrap_or("")) {
        (_, "EMFILE") => (&[Nofile], "The process ran out of file descriptors."),
        (Open | Pd | Cq | Qp | Mr, "EAGAIN" | "ENOSPC") => (
            &[DeviceCapacity],
            "The rdma cgroup or the device refused one more object. Memlock gives another error.",
        ),
        (List | Open, "EACCES" | "EPERM" | "ENOENT") => {
            (&[Access], "The device node is missing, or closed to this user.")
        }
        (Open | Pd, "ENOMEM") => {
            (&[DeviceCapacity], "This step pins no memory, so memlock is not the cause.")
        }
        (Mr, "EPERM") => (&[Memlock], "The kernel gives this error where the memlock limit is 0."),
        (Mr, "EFAULT") => (
            &[GpuMemory, Undetermined],
            "The buffer could not be pinned at all: GPU memory without peer memory, or a bad \
             or read-only address. Memlock gives another error.",
        ),
        (Cq | Qp | Mr | Init, "ENOMEM") => (
            &[Memlock, DeviceCapacity, AddressSpace],
            "Memory was refused, and no limit is stated. A low memlock limit and a full device \
             both give this error.",
        ),
        (Cq | Qp | Mr, "") => (
            &[Memlock, DeviceCapacity, AddressSpace],
            "The message gives neither an error nor a limit. A low memlock limit and a full \
             device both lead to it.",
        ),
        (Cq, "EINVAL") => (
            &[DeviceCapacity],
            "The device does not offer such a CQ; compare its size with max_cqe. Memlock gives \
             another error.",
        ),
        (Qp, "EINVAL") => (
            &[DeviceCapacity, Provider],
            "The device does not offer a queue of this size or kind; compare it with \
             max_qp_wr. Memlock gives another error.",
        ),
        (Connect, "ETIMEDOUT" | "ENETUNREACH" | "EHOSTUNREACH" | "ENODEV") => {
            (&[Network], "There is no path to the peer.")
        }
        (Connect | Port, _) => (&[Network, Undetermined], "The queues exist but did not connect."),
        (List, _) => (
            &[Provider, Access, NoDevice, Network],
            "The library found no device that it could use. Memlock plays no part in that.",
        ),
        (Open | Pd, _) => (
            &[Access, DeviceCapacity, Provider],
            "The device is there but could not be used. This step pins no memory.",
        ),
        (Init, _) => (
            &[Memlock, DeviceCapacity, Provider, Access, NoDevice, Network],
            "The fabric did not start, and the message does not say at which call.",
        ),
        (Cq | Qp | Mr, _) => (
            &[Provider, GpuMemory],
            "The call was refused, with an error that memlock does not give.",
        ),
    }
}

pub const fn next_step(cause: Cause) -> &'static str {
    match cause {
        Cause::Memlock => {
            "Find who set the limit: `rdma-health check` on the node and on the submit host. \
             `ulimit -l` in a login shell does not show a job's limit."
        }
        Cause::DeviceCapacity => {
            "On the node, run `rdma-health check` and `rdma resource`, and look at the job's \
             rdma.max and at dmesg for \"limits exceeded\"."
        }
        Cause::Provider => {
            "Install libibverbs and the provider that matches the kernel driver, where the job \
             runs (its container, if it has one); `ibv_devices` must list the device."
        }
        Cause::Access => {
            "Check that ib_uverbs is loaded and that the job's user can open \
             /dev/infiniband/uverbs*, from inside its container if it has one."
        }
        Cause::GpuMemory => "Load nvidia_peermem, or use a driver and library with dma-buf.",
        Cause::Nofile => "Raise the job's nofile limit; `rdma-health check` shows who sets it.",
        Cause::Network => {
            "Check `ibstat` at both ends, the subnet manager, and on RoCE the GID index."
        }
        Cause::NoDevice => "Check that the node still has its device: `rdma link` and dmesg.",
        Cause::AddressSpace => "Raise the job's address-space limit (`ulimit -v`).",
        Cause::Undetermined => {
            "Run `rdma-health check` on the node, or give the nodes and the submit host to \
             `explain --cluster`."
        }
    }
}
