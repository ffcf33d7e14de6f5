//! What the checks of a host's set-up read. A reading is absent if no check needed it.

use std::collections::BTreeMap;

use rdma_health_probes::Fault;
use rdma_health_probes::host::{Cma, Space};
use rdma_health_probes::modules::RdmaCm;
use rdma_health_probes::network::dcb::Dcb;
use rdma_health_probes::pci::{Binding, Function, Kind};

use super::reading::{Partial, Reading};

#[derive(Clone, Debug)]
pub struct Setup {
    /// The physical functions of the network cards on the PCI bus.
    pub functions: Reading<Vec<Function>>,
    /// Those of `functions` that could have an RDMA device, and for which none is listed.
    pub unlisted: Partial<Vec<(Function, Binding)>>,
    pub is_guest: Reading<bool>,
    /// The PCI addresses of the GPUs.
    pub gpus: Reading<Vec<String>>,
    pub nvidia_models: Reading<Vec<String>>,
    /// The type of IOMMU domain of each GPU and each rail's card that has one, by PCI address.
    pub iommu_domains: Reading<BTreeMap<String, String>>,
    pub has_smmu: Reading<bool>,
    /// Whether a GPU may map another device's registers, such as a NIC's doorbell.
    pub peer_mapping: Reading<bool>,
    pub gdrcopy: Reading<bool>,
    pub nvswitch: Reading<NvSwitch>,
    /// How the driver of the first EFA rail reaches GPU memory by itself. It is empty if it cannot.
    pub efa_peer: Reading<String>,
    /// The names of the network interfaces that are up, if NCCL's files name one.
    pub interfaces: Reading<Vec<String>>,
    /// The flow control of each active RoCE rail, by the name of its interface.
    pub dcb: BTreeMap<String, Reading<Dcb>>,
    pub rdma_cm: Reading<RdmaCm>,
    pub cma: Reading<Cma>,
    pub ptrace_scope: Reading<u32>,
    /// The job's own /dev/shm.
    pub shared_memory: Reading<Space>,
    pub pcie_errors: Partial<Vec<PcieErrors>>,
}

impl Setup {
    /// Whether a card reaches GPU memory by Data Direct, which needs ACS and the IOMMU to be on.
    pub fn has_data_direct(&self) -> Result<bool, &Fault> {
        Ok(self.functions.optional()?.into_iter().flatten().any(|it| it.kind == Kind::DataDirect))
    }

    /// Whether a GPU is known to be of a line that has GPUDirect RDMA, which those for desktops and
    /// the GB10 lack.
    pub fn has_gpu_direct_model(&self) -> Result<bool, &Fault> {
        let lacks_it = |model: &str| {
            model.split_whitespace().any(|word| ["GeForce", "TITAN", "GB10"].contains(&word))
        };
        Ok(self.nvidia_models.optional()?.into_iter().flatten().any(|model| !lacks_it(model)))
    }
}

/// What is known of a host whose GPUs are joined by NVSwitches.
#[derive(Clone, Debug, PartialEq)]
pub struct NvSwitch {
    /// Whether Fabric Manager must be among the processes that can be seen.
    pub expects_manager: bool,
    pub is_manager_installed: bool,
    /// Whether an HCA manages the switches, and no program can send it management datagrams.
    pub lacks_umad: bool,
}

/// One error counter of a rail's PCI function, or of a bridge above it.
#[derive(Clone, Debug, PartialEq)]
pub struct PcieErrors {
    pub address: String,
    pub counter: &'static str,
    /// The RDMA devices whose traffic passes the function.
    pub devices: Vec<String>,
    pub total: u64,
    /// The rise within `links.window`. `None` at the first reading.
    pub recent: Option<u64>,
}
