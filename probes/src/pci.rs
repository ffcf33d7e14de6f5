//! The functions on the PCI bus, whether or not a driver has made an RDMA device of them. The files
//! are those of Linux's drivers/pci/pci-sysfs.c.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::pcie::{address, route_from_root};
use crate::root::list;
use crate::{Fault, Optional, Reading, attribute, devices};

const MELLANOX: u32 = 0x15b3;
const AMAZON: u32 = 0x1d0f;
const INTEL: u32 = 0x8086;
const CORNELIS: u32 = 0x434e;
/// The function through which a ConnectX-8 reaches a GPU's memory: rdma-core's rdma_topo.
const DATA_DIRECT: u32 = 0x2100;
/// The files in which the kernel counts a function's errors: sysfs-bus-pci-devices-aer_stats.
pub const AER_COUNTERS: [&str; 3] = ["aer_dev_correctable", "aer_dev_nonfatal", "aer_dev_fatal"];

#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    pub address: String,
    pub vendor: u32,
    pub id: u32,
    pub kind: Kind,
}

impl Function {
    pub const fn is_mellanox(&self) -> bool {
        self.vendor == MELLANOX
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// InfiniBand, Omni-Path or EFA, which are of no use without an RDMA device.
    Fabric,
    /// A ConnectX-3 or older, whose class does not say whether it runs InfiniBand or Ethernet.
    EitherLayer,
    Ethernet,
    DataDirect,
}

/// `class` is a class and subclass of include/linux/pci_ids.h, without the programming interface.
const fn kind(class: u32, vendor: u32, id: u32) -> Option<Kind> {
    match (class, vendor, id) {
        (_, MELLANOX, DATA_DIRECT) => Some(Kind::DataDirect),
        (0x0207 | 0x0c06, ..) | (0x0200, AMAZON, 0xefa0..=0xefaf) => Some(Kind::Fabric),
        (0x0208, CORNELIS, _) | (0x0208, INTEL, 0x24f0 | 0x24f1) => Some(Kind::Fabric),
        (0x0280, MELLANOX, _) => Some(Kind::EitherLayer),
        (0x0200, ..) => Some(Kind::Ethernet),
        _ => None,
    }
}

fn directory(sysfs: &Path, address: &str) -> PathBuf {
    sysfs.join("bus/pci/devices").join(address)
}

/// Reads a number that the kernel prints with `0x` and exactly `digits` digits.
fn hexadecimal(file: &Path, digits: usize) -> Reading<u32> {
    let text = attribute::value(file)?;
    let number = text.strip_prefix("0x").filter(|it| it.len() == digits);
    let number = number.and_then(|it| u32::from_str_radix(it, 16).ok());
    number.ok_or_else(|| Fault::malformed(file.display(), format!("not {digits} hex digits")))
}

/// The network cards' functions, without virtual functions. No driver is called for this.
pub fn network_functions(sysfs: &Path) -> Reading<Vec<Function>> {
    let read = |address: String| {
        let directory = directory(sysfs, &address);
        let class = hexadecimal(&directory.join("class"), 6)? >> 8;
        // Most of a server's hundreds of functions are bridges or parts of the processor.
        if matches!(class >> 8, 0x06 | 0x11) || attribute::has_entry(&directory.join("physfn"))? {
            return Ok(None);
        }
        let vendor = hexadecimal(&directory.join("vendor"), 4)?;
        if vendor != MELLANOX && class >> 8 != 0x02 && class != 0x0c06 {
            return Ok(None);
        }
        let id = hexadecimal(&directory.join("device"), 4)?;
        Ok(kind(class, vendor, id).map(|kind| Function { address, vendor, id, kind }))
    };
    let mut functions = Vec::new();
    for address in list(&sysfs.join("bus/pci/devices"))? {
        // A function may be removed while the bus is read.
        functions.extend(read(address).optional()?.flatten());
    }
    Ok(functions)
}

/// What the kernel has made of a function.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Binding {
    pub driver: Option<String>,
    /// The only driver that may take the function, if an admin has named one.
    pub reserved_for: Option<String>,
    /// Whether it has an RDMA device in any network namespace.
    pub has_rdma_device: bool,
    /// Whether it has an interface in any network namespace.
    pub has_interface: bool,
    /// Whether one of its interfaces belongs to a bond, a bridge or the like.
    pub has_master: bool,
}

/// The result is absent if the function has left the bus.
pub fn binding(sysfs: &Path, address: &str) -> Reading<Binding> {
    let directory = directory(sysfs, address);
    // sysfs hides another namespace's devices, but not the directories that hold them.
    let has = |name: &str| attribute::exists(&directory.join(name));
    let interfaces = list(&directory.join("net")).optional()?;
    let mut has_master = false;
    for name in interfaces.iter().flatten() {
        has_master |= has(&format!("net/{name}/master"))?;
    }
    let reserved = attribute::text(&directory.join("driver_override")).optional()?;
    let binding = Binding {
        driver: attribute::link_name(&directory.join("driver"))?,
        reserved_for: reserved
            .map(|it| it.trim().to_owned())
            .filter(|it| !it.is_empty() && it != "(null)"),
        has_rdma_device: has("infiniband")? || has("infiniband_verbs")?,
        has_interface: interfaces.is_some(),
        has_master,
    };
    attribute::real_path(&directory).map(|_| binding)
}

/// The type of a function's IOMMU domain, such as `identity` or `DMA-FQ`. It is absent if the IOMMU
/// is off. See iommu_group_show_type in drivers/iommu/iommu.c.
pub fn iommu_domain(sysfs: &Path, address: &str) -> Reading<String> {
    Ok(attribute::lines(&directory(sysfs, address).join("iommu_group/type"))?.trim().into())
}

/// Whether the host's IOMMU is Arm's, whose drivers name each unit `smmu...`.
pub fn has_smmu(sysfs: &Path) -> Reading<bool> {
    let units = list(&sysfs.join("class/iommu")).optional()?;
    Ok(units.into_iter().flatten().any(|name| name.starts_with("smmu")))
}

/// The totals of [`AER_COUNTERS`] for an RDMA device's function and each bridge above it, by address
/// and file. A function without Advanced Error Reporting has no such files.
pub fn errors(sysfs: &Path, device: &str) -> Reading<BTreeMap<(String, &'static str), u64>> {
    let mut totals = BTreeMap::new();
    for function in route_from_root(&devices::directory(sysfs, device).join("device"))? {
        for name in AER_COUNTERS {
            let file = function.join(name);
            let Some(text) = attribute::lines(&file).optional()? else { break };
            let total = text.lines().find_map(|it| it.strip_prefix("TOTAL_ERR_")?.split_once(' '));
            let total = total.and_then(|(_, count)| count.parse().ok());
            let total = total.ok_or_else(|| Fault::malformed(file.display(), "no total"))?;
            totals.insert((address(&function), name), total);
        }
    }
    Ok(totals)
}
