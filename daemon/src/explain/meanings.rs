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
pub const UCX_WITHOUT_RDMA: Meaning = means(
    &[Access, Provider, Gid, Link, NoDevice, DeviceSelection],
    "UCX can use no RDMA device at all, and so not the one that the job names.",
);
pub const NAMED_TRANSPORT_UNUSABLE: Meaning = means(
    &[Provider, Access, NoDevice, DeviceSelection, Link, GpuMemory],
    "UCX_TLS names a transport that UCX was built without, or has no device for.",
);
pub const PASSED_OVER: Meaning = means(
    &[DeviceSelection, Undetermined],
    "NVSHMEM skips a device whose name does not look like mlx5, even if it is an mlx5 device.",
);
pub const NO_DEVICE_FOR_NCCL: Meaning = means(
    &[Provider, Access, Link, NoDevice, DeviceSelection],
    "NCCL found no RDMA device that it could use. It then falls back to TCP sockets.",
);
pub const NETWORK_MISSING: Meaning = means(
    &[Access, Provider, DeviceSelection, NoDevice, Link],
    "The network that NCCL_NET names did not start: it found no device, or its plug-in is missing.",
);
pub const DRIVER_REFUSED: Meaning = means(
    &[Provider, NoDevice, Undetermined],
    "The device is open, and did not answer the simplest question.",
);
pub const NO_RDMA_CM: Meaning = means(
    &[Provider, Access, NoDevice],
    "librdmacm could not open /dev/infiniband/rdma_cm, which the module rdma_ucm provides.",
)
.next("Run `modprobe rdma_ucm` on the node. A job in a container needs that device node too.")
.check("ls -l /dev/infiniband/rdma_cm");
pub const NIC_NOT_FOR_PSM3: Meaning = means(
    &[DeviceSelection, Memlock, Provider],
    "PSM3 takes any RDMA device that it finds, and could not set this one up.",
)
.next(
    "If the job was not meant to use that device, name another in PSM3_NIC, or another provider \
     in FI_PROVIDER, such as mlx, verbs or tcp.",
);
pub const UCX_OVER_TCP: Meaning = means(
    &[DeviceSelection, Provider, Access, Link, NoDevice],
    "UCX sends the job's data between hosts over TCP, which is many times slower than RDMA.",
)
.with_role(Role::Slowdown);
pub const OFI_OVER_TCP: Meaning = means(
    &[Provider, Access, NoDevice, DeviceSelection],
    "NCCL's plug-in took a TCP provider of libfabric, which is many times slower than RDMA.",
)
.with_role(Role::Slowdown)
.next("`fi_info -p efa` in the job must list the devices. It needs AWS's libfabric and /dev/infiniband.")
.check("fi_info -p efa");
pub const NO_MPI_TRANSPORT: Meaning = means(
    &[DeviceSelection, Provider, Access, Link, NoDevice],
    "None of the transports that Open MPI may use reaches the peer. Nothing was sent.",
)
.with_role(Role::Consequence);
pub const GPU_CANNOT_RING: Meaning = means(
    &[GpuMemory, Access],
    "The GPU's driver would not map the device's doorbell page, which IBGDA needs.",
)
.next(
    "Set `options nvidia NVreg_RegistryDwords=\"PeerMappingOverride=1;\"` in /etc/modprobe.d on \
     the job's nodes, rebuild the initramfs and reboot. Or let the CPU ring it, with gdrcopy.",
)
.check("grep RegistryDwords /proc/driver/nvidia/params");
pub const EFA_UNREACHED: Meaning = means(
    &[Network, Path, Application],
    "The peer never answered over EFA: its packets are dropped, or it had already ended.",
);
pub const EFA_WENT_SILENT: Meaning = means(
    &[Application, Link, Network],
    "A peer that had answered over EFA no longer does: it has ended, or its instance has failed.",
);
pub const EFA_NO_ADDRESS: Meaning = means(
    &[Path, DeviceSelection],
    "The device refused the peer's address: it has no way to that peer.",
);
pub const RAILS_DIFFER: Meaning = means(
    &[NoDevice, DeviceSelection, Access],
    "Two hosts of the job have different numbers of devices.",
);
pub const NO_INTERFACE: Meaning = means(
    &[Socket],
    "No IP interface of this host fits the one that the job names for its sockets.",
);
pub const LOOPBACK: Meaning =
    means(&[Socket], "The library listens on the loopback interface, which no other host reaches.");
pub const SHARED_ADDRESS: Meaning = means(
    &[Socket],
    "Several hosts listen on the same address, as on docker0, so each connects to itself.",
);
pub const SOCKETS_OF_TWO_KINDS: Meaning =
    means(&[Socket], "Some ranks listen on an IPv6 address, and others on an IPv4 one.");
pub const NO_MESH: Meaning = means(
    &[Socket, Application],
    "The ranks could not connect to each other over TCP. No RDMA is involved in that.",
);
pub const NO_RENDEZVOUS: Meaning = means(
    &[Application, Socket],
    "Not every rank reached the first over TCP: one never started, or MASTER_ADDR is out of reach.",
);
pub const CANNOT_LISTEN: Meaning =
    means(&[Socket], "A rank could not listen on its TCP address and port.")
        .next("Give the job a port that is free on that node: `ss -ltnp` shows who holds it.");
pub const PEER_ENDED: Meaning = means(
    &[Application, Network],
    "The peer closed the connection, so it failed first. This rank only noticed.",
)
.with_role(Role::PeerEnded);
pub const COLLECTIVE_TIMED_OUT: Meaning = means(
    &[Application, Path, Link, Socket, Pcie, Undetermined],
    "A rank waited in vain for others. One of them was late or had ended, or its data was lost.",
)
.with_role(Role::Consequence);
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
    &[DeviceSelection, Path, Gid, Pkey, Link, Provider, Access, Network],
    "By their addresses, no device of this process reaches one of its peer's. Nothing was sent.",
);
pub const NO_ANSWER: Meaning = means(
    &[Network, Path, Link, Gid, Application, Mtu, Pkey, DeviceSelection],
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
    &[Socket],
    "A TCP connection between two ranks found no way to the peer. No RDMA is involved in that.",
);
pub const REJECTED: Meaning = means(
    &[Application, Undetermined],
    "The peer was reached, and refused: as a rule, nothing listens on that port.",
);
pub const FOLLOWS: Meaning = means(
    &[Network, Application, Path, Link, Gid, Mtu, Pcie, Undetermined],
    "This follows from another failure, of this process or of its peer.",
)
.with_role(Role::Consequence);
