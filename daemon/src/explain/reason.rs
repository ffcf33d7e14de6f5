//! What a message proves. Memlock is blamed only where the log shows it.

use std::borrow::Cow;

use super::messages::{Cause, Step, Verdict};
use super::recognise::Sighting;
use super::verdicts::{NO_DESCRIPTORS, NO_GID, NO_ROUTE};
use crate::report::Limit;
use crate::units;

/// A process may have pinned this much before the call that failed: UCX takes 48 MiB a device,
/// and NCCL and MPI buffers come on top. A limit with more room than this is only a suspect.
const START_UP_BYTES: u64 = 512 << 20;

pub struct Reasoning {
    /// The causes that remain, the likeliest first.
    pub suspects: &'static [Cause],
    pub proves: Cow<'static, str>,
}

pub fn about(sighting: &Sighting) -> Reasoning {
    let (suspects, proves) = match sighting.memlock {
        Some(limit) => {
            let (suspects, proves) = from_stated_limit(limit, sighting.length);
            (suspects, proves.into())
        }
        None => {
            let (suspects, proves) = (sighting.message.verdict)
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
    let had = format!("The process could pin {}", units::bytes(bytes));
    if bytes > length.unwrap_or(0).saturating_add(START_UP_BYTES) {
        let proves = format!("{had}, which is too little only if it had pinned most of that.");
        return (&[DeviceCapacity, Memlock], proves);
    }
    match length {
        Some(length) => {
            (&[Memlock], format!("{had}, and asked for {} more.", units::bytes(length)))
        }
        None => (&[Memlock], format!("{had}.")),
    }
}

fn from_errno(step: Step, errno: Option<&str>) -> Verdict {
    use {Cause::*, Step::*};
    match (step, errno.unwrap_or("")) {
        (_, "EMFILE") => NO_DESCRIPTORS,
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
        (Connect, "ETIMEDOUT" | "ENETUNREACH" | "EHOSTUNREACH") => NO_ROUTE,
        // The kernel's answer for an empty entry of the GID table: rdma_get_gid_attr.
        (Connect, "ENODATA") => NO_GID,
        (Connect, "ENODEV" | "EADDRNOTAVAIL") => (
            &[Gid, DeviceSelection, Path, Network],
            "No interface of this device has the address, or leads to the peer's.",
        ),
        (Connect | Port | Transfer, _) => (
            &[Gid, Mtu, Pkey, Path, DeviceSelection, Link, Network, Undetermined],
            "The queues exist but did not connect.",
        ),
        (List, _) => (
            &[Provider, Access, NoDevice, Link, DeviceSelection],
            "The library found no device that it could use. Memlock plays no part in that.",
        ),
        (Open | Pd, _) => (
            &[Access, DeviceCapacity, Provider],
            "The device is there but could not be used. This step pins no memory.",
        ),
        (Init, _) => (
            &[Memlock, DeviceCapacity, Provider, Access, NoDevice, Link, DeviceSelection, Network],
            "The fabric did not start, and the message does not say at which call.",
        ),
        (Cq | Qp | Mr, _) => (
            &[Provider, GpuMemory, DeviceCapacity],
            "The call was refused, with an error that memlock does not give.",
        ),
    }
}
