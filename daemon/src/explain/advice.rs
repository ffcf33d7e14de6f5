//! What the user should do next, for each suspected cause.
//!
//! `rdma-health check` sees one host, as it is now, under the site's settings. It cannot see a
//! broken path, a peer's fault, a job's own environment or a past flap. So it is recommended only
//! for limits, and always together with another way to find the fault.

use super::messages::Cause;

/// `was_checked` says that the hosts' reports have been read, so `check` would add nothing.
pub const fn next_step(suspects: &[Cause], was_checked: bool) -> &'static str {
    macro_rules! unless_checked {
        ($check:literal, $always:literal) => {
            if was_checked { $always } else { concat!($always, " ", $check) }
        };
    }
    match suspects {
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
            "In the job, compare NCCL_IB_HCA, NCCL_SOCKET_IFNAME, UCX_NET_DEVICES, \
             NVSHMEM_HCA_LIST or the like with `ibv_devinfo`. It must name active ports of one \
             link layer, on every node."
        }
        [Cause::Pcie, ..] => {
            "Look in dmesg for IOMMU, AER and driver errors, and in `sudo lspci -vvv` for \
             ReqRedir+ under ACSCtl. If `ib_write_bw` passes and fails with `--use_cuda=0`, the \
             fault is between the GPU and the device."
        }
        [Cause::Undetermined, ..] | [] => {
            "Nothing points to the node. Look in the job's own settings, and at what its peers \
             logged."
        }
    }
}
