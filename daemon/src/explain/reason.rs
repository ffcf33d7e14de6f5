//! Decides what a message proves. Memlock is blamed only if the log shows it.

use super::meanings::{
    NO_DESCRIPTORS, NO_GID, NO_MESH, NO_ROUTE, NO_TCP_PATH, PEER_ENDED, REJECTED,
};
use super::messages::{Cause, Meaning, Step, means};
use super::recognise::Sighting;
use crate::report::Limit;
use crate::units;

/// A process may have pinned this much before the failed call: 48 MiB per device for UCX, plus NCCL
/// and MPI buffers. If the limit leaves more room than this, memlock is not proved at fault.
const START_UP_BYTES: u64 = 512 << 20;

pub fn about(sighting: &Sighting) -> Meaning {
    use Cause::*;
    let Sighting { message, errno, memlock, length, .. } = *sighting;
    let may_have_needed = length.unwrap_or(0).saturating_add(START_UP_BYTES);
    match memlock {
        None if errno == Some("EMFILE") => NO_DESCRIPTORS,
        None => message.meaning.unwrap_or_else(|| from_errno(message.step, errno)),
        Some(Limit::Unlimited) => means(
            &[DeviceCapacity, AddressSpace],
            "The process had no memlock limit, so memlock is not the cause.",
        ),
        Some(Limit::Finite(had)) if had > may_have_needed => means(&[DeviceCapacity, Memlock], ""),
        Some(Limit::Finite(_)) => means(&[Memlock], ""),
    }
}

/// Puts the result of [`about`] into words, with the figures if the message states a finite limit.
pub fn describe(sighting: &Sighting, meaning: Meaning) -> String {
    let Some(Limit::Finite(bytes)) = sighting.memlock else { return meaning.text.into() };
    let had = format!("The process could pin {}", units::bytes(bytes));
    match (meaning.cause(), sighting.length) {
        (Cause::Memlock, Some(more)) => {
            format!("{had}, and asked for {} more.", units::bytes(more))
        }
        (Cause::Memlock, None) => format!("{had}."),
        _ => format!("{had}, which is too little only if it had pinned most of that."),
    }
}

fn from_errno(step: Step, errno: Option<&str>) -> Meaning {
    use {Cause::*, Step::*};
    match (step, errno.unwrap_or("")) {
        (Step::Socket, "ETIMEDOUT" | "ENETUNREACH" | "EHOSTUNREACH") => NO_TCP_PATH,
        (Step::Socket, "ECONNRESET" | "EPIPE") => PEER_ENDED,
        (Step::Socket | Shm | Run, _) => NO_MESH,
        (Connect, "ECONNREFUSED") => REJECTED,
        (Open | Pd | Cq | Qp | Mr, "EAGAIN" | "ENOSPC") => means(
            &[DeviceCapacity],
            "The rdma cgroup or the device refused one more object. Memlock gives another error.",
        ),
        (List | Open, "EACCES" | "EPERM" | "ENOENT") => {
            means(&[Access], "The device node is missing, or closed to this user.")
        }
        (Open | Pd, "ENOMEM") => {
            means(&[DeviceCapacity], "This step pins no memory, so memlock is not the cause.")
        }
        (Mr, "EPERM") => {
            means(&[Memlock], "The kernel gives this error where the memlock limit is 0.")
        }
        (Mr, "EFAULT") => means(
            &[GpuMemory, Undetermined],
            "The buffer could not be pinned at all: GPU memory without peer memory, or a bad \
             or read-only address. Memlock gives another error.",
        ),
        (Cq | Qp | Mr | Init, "ENOMEM") => means(
            &[Memlock, DeviceCapacity, AddressSpace],
            "Memory was refused, and no limit is stated. A low memlock limit and a full device \
             both give this error.",
        ),
        (Cq | Qp | Mr, "") => means(
            &[Memlock, DeviceCapacity, AddressSpace],
            "The message gives neither an error nor a limit. A low memlock limit and a full \
             device both lead to it.",
        ),
        (Cq, "EINVAL") => means(
            &[DeviceCapacity],
            "The device does not offer such a CQ; compare its size with max_cqe. Memlock gives \
             another error.",
        ),
        (Qp, "EINVAL") => means(
            &[DeviceCapacity, Provider],
            "The device does not offer a queue of this size or kind; compare it with \
             max_qp_wr. Memlock gives another error.",
        ),
        (Connect, "ETIMEDOUT" | "ENETUNREACH" | "EHOSTUNREACH") => NO_ROUTE,
        // The kernel's rdma_get_gid_attr returns this for an empty entry of the GID table.
        (Connect, "ENODATA") => NO_GID,
        (Connect, "ENODEV" | "EADDRNOTAVAIL") => means(
            &[Gid, DeviceSelection, Path, Network],
            "No interface of this device has the address, or leads to the peer's.",
        ),
        (Connect | Port | Transfer, _) => means(
            &[Gid, DeviceSelection, Mtu, Pkey, Path, Link, Network, Undetermined],
            "The queues exist but did not connect.",
        ),
        (List, _) => means(
            &[Provider, Access, Link, NoDevice, DeviceSelection],
            "The library found no device that it could use. Memlock plays no part in that.",
        ),
        (Open | Pd, _) => means(
            &[Access, DeviceCapacity, Provider],
            "The device is there but could not be used. This step pins no memory.",
        ),
        (Init, _) => means(
            &[Memlock, DeviceCapacity, Provider, Access, NoDevice, Link, DeviceSelection, Network],
            "The fabric did not start, and the message does not say at which call.",
        ),
        (Cq | Qp, "EFAULT") => means(
            &[Provider, Undetermined],
            "The driver could not read the provider's request, as when rdma-core is older than the \
             kernel's driver.",
        ),
        (Cq | Qp | Mr, _) => means(
            &[Provider, GpuMemory, DeviceCapacity],
            "The call was refused, with an error that memlock does not give.",
        ),
    }
}
