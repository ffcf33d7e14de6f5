//! What the user should do next, for each suspected cause.
//!
//! `rdma-health check` sees one host, as it is now, under the site's settings. It cannot see a
//! broken path, a peer's fault, a job's own environment or a past flap. So it is recommended only
//! for limits, and always together with another way to find the fault.

use super::messages::Cause;

/// EFA has neither GIDs to choose nor rdma_cm, so most advice for verbs is wrong there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    Verbs,
    Efa,
}

impl Fabric {
    /// aws-ofi-nccl also serves other providers, so the advice for EFA says that it is for EFA.
    pub fn of_line(text: &str) -> Self {
        const MARKS: [&str; 6] =
            ["NET/OFI", "EFA", ":efa:", "efa_", "Unresponsive re", "Unreachable remote"];
        if MARKS.iter().any(|mark| text.contains(mark)) { Self::Efa } else { Self::Verbs }
    }
}

/// The command whose answer tells this cause from the others. It is run in the job, or on its node.
pub const fn telling_command(cause: Cause, fabric: Fabric) -> &'static str {
    use Cause::*;
    match (cause, fabric) {
        (Provider | DeviceSelection, Fabric::Efa) => "fi_info -p efa",
        (Network | Path, Fabric::Efa) => "aws ec2 describe-security-group-rules",
        (Memlock, _) => "ulimit -l",
        (Nofile, _) => "ulimit -n",
        (AddressSpace, _) => "ulimit -v",
        (DeviceCapacity, _) => "rdma resource",
        (Provider, _) => "ibv_devices",
        (Access, _) => "ls -l /dev/infiniband",
        (NoDevice, _) => "ls /sys/class/infiniband",
        (Link, _) => "rdma-health history --since TIME",
        (Network | Path | Undetermined, _) => "srun rdma-health preflight",
        (Gid, _) => "ibv_devinfo -v | grep GID",
        (Mtu, _) => "ibv_devinfo | grep active_mtu",
        (Pkey, _) => "grep -v 0x0000 /sys/class/infiniband/*/ports/*/pkeys/*",
        (DeviceSelection, _) => "env | grep -E 'HCA|NET_DEVICES|_TLS|_NIC|PROVIDER|_MCA_'",
        (GpuMemory, _) => "srun rdma-health preflight --gpu",
        (Pcie, _) => "dmesg | grep -E 'DMAR|AMD-Vi|smmu|AER'",
        (Socket, _) => "ip route get PEER_ADDRESS",
        (SharedMemory, _) => "df -h /dev/shm",
        (Application, _) => "dmesg | grep -E 'Killed process|segfault|Xid'",
    }
}

/// `was_checked` says that the hosts' reports have been read, so `check` would add nothing.
pub const fn next_step(suspects: &[Cause], fabric: Fabric, was_checked: bool) -> &'static str {
    macro_rules! unless_checked {
        ($check:literal, $always:literal) => {
            if was_checked { $always } else { concat!($always, " ", $check) }
        };
    }
    let is_efa = matches!(fabric, Fabric::Efa);
    match suspects {
        [Cause::Network | Cause::Path, ..] if is_efa => {
            "Look for an earlier error of the peer. On EFA, the job's instances need one \
             availability zone, and a security group that allows all traffic to and from itself: \
             a rule for 0.0.0.0/0 does not cover EFA."
        }
        [Cause::Provider | Cause::Access | Cause::DeviceSelection, ..] if is_efa => {
            "On EFA, `fi_info -p efa` in the job must list the devices. It needs /dev/infiniband, \
             and a libfabric and an rdma-core as new as the plug-in asks for."
        }
        [Cause::Application, ..] => {
            "Find the first rank that ended or hung, in the job's other logs: this one only waited \
             for it."
        }
        [Cause::Socket, ..] => {
            "Set the job's NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME or btl_tcp_if_include to an \
             interface on which all its nodes reach each other, and let TCP pass on it."
        }
        [Cause::SharedMemory, ..] => {
            "Run `df -h /dev/shm` in the job. Remove what earlier jobs left there. In a container, \
             enlarge it with --shm-size, or with an emptyDir of medium Memory."
        }
        [Cause::Memlock] => unless_checked!(
            "If neither lowers it, `rdma-health check` on the node and on the submit host names \
             who does.",
            "Look for `ulimit -l` in the job's script and the user's shell start-up files, and \
             print it in the job: a login shell does not show a job's limit."
        ),
        [Cause::Memlock, ..] => unless_checked!(
            "If the limit is low, `rdma-health check` on the node and on the submit host names \
             who sets it.",
            "Print `ulimit -l` and `ulimit -v` in the job, and look in the node's dmesg for \
             \"limits exceeded\", which means a full device."
        ),
        [Cause::Nofile, ..] => unless_checked!(
            "If its script does not set it, `rdma-health check` shows who does.",
            "Print `ulimit -n` in the job, and raise it."
        ),
        [Cause::DeviceCapacity, ..] => {
            "While the job runs, look at `rdma resource` and at its rdma.max; afterwards, in dmesg \
             for \"limits exceeded\". On Omni-Path, compare its processes with the card's nctxts."
        }
        [Cause::Provider] => {
            "Install libibverbs and the provider that matches the kernel driver, where the job \
             runs (its container, if it has one); `ibv_devices` in the job must list the device."
        }
        [Cause::Provider | Cause::Access, ..] => {
            "Run `ibv_devinfo` and `ls -l /dev/infiniband` in the job, as its user and in its \
             container: it needs ib_uverbs, the device's nodes and provider, and an active port."
        }
        [Cause::GpuMemory, ..] => {
            "Load nvidia_peermem, or use a driver and library with dma-buf. `ib_write_bw \
             --use_cuda=0` in the job's container shows whether GPU memory registers."
        }
        [Cause::NoDevice, ..] => {
            "`rdma-health history --since TIME` on the node shows a device that went, and dmesg \
             why. Look for its node under /dev in the job too."
        }
        [Cause::AddressSpace, ..] => "Print `ulimit -v` in the job, and raise it.",
        [Cause::Link, ..] => {
            "The port may be up again. `rdma-health history --since TIME` on the node shows when \
             it went down, and `rdma-health cluster --since TIME NODES` whether others did too."
        }
        [Cause::Network, ..] => {
            "Look for an earlier error of the peer. `rdma-health cluster --since TIME NODES` shows \
             a link that flapped. To try the path, run `ib_write_bw -d DEVICE -x GID_INDEX -s \
             65536` between the two ends, on the job's devices."
        }
        [Cause::Path, ..] => {
            "Try the path between the job's two devices with `rping -c -I OWN_ADDRESS -a \
             PEER_ADDRESS`, against `rping -s`. Rails that do not meet need NCCL_CROSS_NIC=0."
        }
        [Cause::Gid, ..] => {
            "In the job, compare NCCL_IB_GID_INDEX, UCX_IB_GID_INDEX or the like with the GIDs of \
             `ibv_devinfo -v`, at both ends: a container has its own. `rdma-health history --since \
             TIME` shows an address that moved."
        }
        [Cause::Mtu, ..] => {
            "Compare active_mtu in `ibv_devinfo` at both ends. If `ib_write_bw -s 64` passes \
             between them and `-s 65536` does not, an end or a switch has a lower MTU."
        }
        [Cause::Pkey, ..] => {
            "In the job, compare UCX_IB_PKEY, PSM2_PKEY or PSM3_PKEY (keys) or NCCL_IB_PKEY (an \
             index) with /sys/class/infiniband/*/ports/*/pkeys at both ends. The subnet manager \
             assigns them."
        }
        [Cause::DeviceSelection, ..] => {
            "In the job, compare NCCL_IB_HCA, UCX_NET_DEVICES, \
             NVSHMEM_HCA_LIST or the like with `ibv_devinfo`. It must name active ports of one \
             link layer, on every node."
        }
        [Cause::Pcie, ..] => {
            "Look in dmesg for IOMMU, AER and driver errors, and in `sudo lspci -vvv` for \
             ReqRedir+ under ACSCtl. If `ib_write_bw` passes and fails with `--use_cuda=0`, the \
             fault is between the GPU and the device. With Data Direct, ACS must stay partly on."
        }
        [Cause::Undetermined, ..] | [] => {
            "Nothing points to the node. Look in the job's own settings, and at what its peers \
             logged."
        }
    }
}
