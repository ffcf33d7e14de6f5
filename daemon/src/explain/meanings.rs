//! The meanings of messages whose words prove something without an error number.

use super::messages::Cause::*;
use super::messages::{Meaning, Role, means};

pub const LIMIT_TOO_LOW: Meaning =
    means(&[Memlock], "The library read the memlock limit and found it too low.");
pub const NO_DESCRIPTORS: Meaning = means(&[Nofile], "The process ran out of file descriptors.");
pub const TABLE_TOO_SMALL: Meaning =
    means(&[DeviceCapacity], "The device cannot map all of the host's memory.");
pub const NO_CONTEXT: Meaning = means(
    &[DeviceCapacity],
    "The card has no free context. Each process takes one for each endpoint.",
);
pub const NO_PROVIDER: Meaning =
    means(&[Provider], "The library, or its driver for the device, could not be used.");
pub const UNUSED_DEVICE: Meaning = means(
    &[Undetermined],
    "The job found a device that it could use, so this is about another device.",
);
pub const NO_ACCESS: Meaning =
    means(&[Access], "The kernel's RDMA interface is missing, or closed to this user.");
pub const NO_DEVICE_NODE: Meaning = means(
    &[NoDevice, Access],
    "There is no device node: the host has no such card, or the job cannot see it.",
);
pub const DEVICE_REMOVED: Meaning =
    means(&[NoDevice], "The device was removed while it was in use.");
pub const NO_DOORBELL: Meaning = means(
    &[Access, GpuMemory, DeviceCapacity],
    "The device's doorbell page could not be allocated or mapped. That needs the right to use \
     DEVX, and a GPU driver that may map it.",
);
pub const FORKED: Meaning = means(
    &[Undetermined],
    "The program forked, and the EFA provider aborted it to protect registered memory. Set \
     FI_EFA_FORK_SAFE=1 in the job's environment (RDMAV_FORK_SAFE=1 for an old libfabric).",
);
pub const GPU_BUFFER: Meaning =
    means(&[GpuMemory], "The buffer that would not register is GPU memory.");
pub const GPU_BUFFER_DOUBTFUL: Meaning = means(
    &[GpuMemory, Access],
    "The device was skipped, because it could not use a buffer in GPU memory.",
);
pub const NO_PEER_MEMORY: Meaning =
    means(&[GpuMemory], "The library found no way to register GPU memory.");
pub const UCX_WITHOUT_GPU: Meaning = means(
    &[GpuMemory],
    "UCX does not know GPU memory: it was built without CUDA or ROCm, or UCX_TLS leaves them \
     out.",
);
pub const NO_GPU_TRANSPORT: Meaning = means(
    &[GpuMemory, Access, Provider, DeviceSelection, Link, NoDevice],
    "A transport did not start, and the message does not say why.",
);
pub const BACKEND_FAILED: Meaning = means(
    &[Memlock, GpuMemory, DeviceCapacity, DeviceSelection, Network, Undetermined],
    "UCX or libfabric failed, and the message does not say at what.",
)
.with_role(Role::Consequence);
pub const NAMED_DEVICE_UNUSABLE: Meaning = means(
    &[DeviceSelection, Link, Provider, Access, NoDevice],
    "A device that the job names is not among those that it can use.",
);
pub const NAMED_TRANSPORT_UNUSABLE: Meaning = means(
    &[Provider, Access, NoDevice, DeviceSelection, Link, GpuMemory],
    "UCX_TLS names a transport that UCX was built without, or has no device for.",
);
pub const PASSED_OVER: Meaning = means(
    &[DeviceSelection, Undetermined],
    "NVSHMEM skips a device whose name does not look like mlx5, even if it is an mlx5 device.",
);
pub const NO_INTERFACE: Meaning =
    means(&[DeviceSelection], "No IP interface fits the job's NCCL_SOCKET_IFNAME.");
pub const MIXED_LINK_LAYERS: Meaning = means(
    &[DeviceSelection],
    "The job took both InfiniBand and RoCE ports, which cannot reach each other.",
);
pub const NOT_AN_RDMA_ADDRESS: Meaning = means(
    &[DeviceSelection, Gid, Undetermined],
    "The address is not that of an RDMA device of this host, or is in use.",
);
pub const PORT_DOWN: Meaning = means(&[Link], "A port is not active.").with_role(Role::UnusedPort);
pub const PORT_WENT_DOWN: Meaning = means(&[Link], "A port went down while the job ran.");
pub const PORT_REFUSED: Meaning = means(
    &[Pkey, DeviceSelection, Undetermined],
    "The device refused the port number or the P_Key index.",
);
pub const NO_GID: Meaning = means(&[Gid], "The port has no GID that fits the job's settings.");
pub const EMPTY_GID: Meaning = means(&[Gid], "The GID in use is empty.");
pub const GID_UNREADABLE: Meaning =
    means(&[Gid], "An entry of the GID table is missing, or belongs to another network namespace.");
pub const GIDS_OF_TWO_KINDS: Meaning =
    means(&[Gid], "One end's GID is an IPv4 address, and the other's is not.");
pub const ADDRESS_CHANGED: Meaning = means(
    &[Gid, Link, Undetermined],
    "An address of the port came or went. That harms a job only if it was the one in use.",
);
pub const NO_PKEY: Meaning = means(&[Pkey], "The port has no partition key that the job can use.");
pub const PKEY_UNREADABLE: Meaning =
    means(&[Pkey, Undetermined], "An entry of the P_Key table could not be read.");
pub const OTHER_PARTITION: Meaning = means(&[Pkey], "The two ends are in different partitions.");
pub const BAD_MTU: Meaning =
    means(&[Mtu], "The job asks for a size that does not fit the port's MTU.");
pub const OTHER_SUBNET: Meaning =
    means(&[Path, DeviceSelection, Gid], "The two ends' ports are in different subnets.");
pub const NO_COMMON_TRANSPORT: Meaning = means(
    &[DeviceSelection, Path, Gid, Pkey, Link, Provider, Network],
    "By their addresses, no device of this process reaches one of its peer's. Nothing was sent.",
);
pub const NO_ANSWER: Meaning = means(
    &[Network, Link, Path, Gid, Mtu, Pkey, DeviceSelection],
    "A peer did not answer: it could not be reached, or had died of something else.",
);
pub const NO_ROUTE: Meaning = means(
    &[Network, Path, Gid, Link, DeviceSelection],
    "There is no path from the address in use to the peer's.",
);
pub const UNRESOLVED: Meaning = means(
    &[Network, Path, Gid, Link, DeviceSelection, Undetermined],
    "The peer's address could not be resolved through an RDMA device.",
);
pub const NO_TCP_PATH: Meaning = means(
    &[Network, Path, DeviceSelection, Undetermined],
    "The TCP connection that comes before RDMA found no way to the peer.",
);
pub const REJECTED: Meaning = means(
    &[Undetermined],
    "The peer was reached, and refused: as a rule, nothing listens on that port.",
);
pub const FOLLOWS: Meaning = means(
    &[Network, Link, Path, Gid, Mtu, Pcie, Undetermined],
    "This follows from another failure, of this process or of its peer.",
)
.with_role(Role::Consequence);
