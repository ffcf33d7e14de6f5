//! The PCIe bridges and links between a PCI function and its root port.

use std::path::{Path, PathBuf};

use crate::root::list;
use crate::{Fault, FaultKind, Optional, Reading, Roots, attribute, devices};

/// The ACS control bits for P2P request and completion redirect, from Linux's pci_regs.h.
pub const ACS_REDIRECT: u16 = 0x0004 | 0x0008;
const ACS_DIRECT_TRANSLATED: u16 = 0x0040;
const ACS_CAPABILITY: u32 = 0x000d;
const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
const CONFIG_BYTES: usize = 4096;

/// One PCIe link. Its maximum width and speed are the lower of what its two ends can do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    /// The PCI address of the link's end that is nearer to the card.
    pub below: String,
    pub above: String,
    pub width: u32,
    pub max_width: u32,
    /// The current link speed in GT/s.
    pub speed: f64,
    pub max_speed: f64,
}

/// The PCI functions from the root port down to the function at `directory`, inclusive.
pub(crate) fn route_from_root(directory: &Path) -> Reading<Vec<PathBuf>> {
    let real = attribute::real_path(directory)?;
    let is_function = |path: &&Path| {
        let name = path.file_name().and_then(|name| name.to_str());
        name.is_some_and(|name| name.matches(':').count() == 2 && name.contains('.'))
    };
    let mut route = Vec::from_iter(real.ancestors().take_while(is_function).map(PathBuf::from));
    route.reverse();
    Ok(route)
}

pub(crate) fn address(function: &Path) -> String {
    function.file_name().unwrap_or_default().to_string_lossy().into()
}

/// The PCI addresses from the root port to an RDMA card, and the PCIe links upstream of its slot.
pub fn above(sysfs: &Path, device: &str) -> Reading<(Vec<String>, Vec<Link>)> {
    let route = route_from_root(&devices::directory(sysfs, device).join("device"))?;
    // A switch has no link inside it, so each successive pair of functions is one link's two ends.
    let link = |ends: &[PathBuf]| {
        let [above, below] = ends else { return None };
        let number = |end: &Path, file: &str| attribute::number::<f64>(&end.join(file)).ok();
        let best = |file: &str| Some(number(above, file)?.min(number(below, file)?));
        let width = |lanes: f64| (1.0..=32.0).contains(&lanes).then_some(lanes as u32);
        Some(Link {
            below: address(below),
            above: address(above),
            width: width(number(below, "current_link_width")?)?,
            max_width: width(best("max_link_width")?)?,
            speed: number(below, "current_link_speed")?,
            max_speed: best("max_link_speed")?,
        })
    };
    let links = route.rchunks(2).skip(1).filter_map(link).collect();
    Ok((route.iter().map(|it| address(it)).collect(), links))
}

/// The PCI addresses from the root port to each GPU of the host. A GPU that is passed to a guest is
/// bound to vfio-pci, and so is left out.
pub fn gpus(roots: &Roots) -> Reading<Vec<Vec<String>>> {
    let mut addresses = std::collections::BTreeSet::new();
    for directory in [
        roots.procfs.join("driver/nvidia/gpus"),
        roots.sysfs.join("bus/pci/drivers/nvidia"),
        roots.sysfs.join("bus/pci/drivers/amdgpu"),
    ] {
        let names = list(&directory).optional()?.into_iter().flatten();
        addresses.extend(names.filter(|name| name.contains(':')));
    }
    let mut routes = Vec::new();
    for gpu in addresses {
        let route = route_from_root(&roots.sysfs.join("bus/pci/devices").join(gpu)).optional()?;
        routes.extend(route.map(|route| route.iter().map(|it| address(it)).collect()));
    }
    Ok(routes)
}

/// Whether ACS makes a bridge send peer-to-peer traffic up to the root complex. The result is
/// denied without CAP_SYS_ADMIN, as the file then ends after the header: pci_read_config in
/// pci-sysfs.c.
pub fn redirects(sysfs: &Path, bridge: &str) -> Reading<bool> {
    if !bridge.chars().all(|c| c.is_ascii_hexdigit() || ":.".contains(c)) || !bridge.contains(':') {
        return Err(Fault::malformed(bridge.escape_debug(), "not a PCI address"));
    }
    let file = sysfs.join("bus/pci/devices").join(bridge).join("config");
    let config = attribute::bytes(&file, CONFIG_BYTES)?;
    if config.len() < FIRST_EXTENDED_CAPABILITY {
        let why = format!("{}: only root can read all of it", file.display());
        return Err(FaultKind::Denied.because(why));
    }
    // With Direct Translated P2P on, the traffic of a NIC that uses ATS is not redirected.
    Ok(acs_control(&config)
        .is_some_and(|it| it & ACS_REDIRECT != 0 && it & ACS_DIRECT_TRANSLATED == 0))
}

/// Finds the ACS control register among the extended capabilities of a configuration space.
pub fn acs_control(config: &[u8]) -> Option<u16> {
    let mut at = FIRST_EXTENDED_CAPABILITY;
    // The list may contain a loop, so stop after as many 8-byte capabilities as could fit.
    for _ in 0..CONFIG_BYTES / 8 {
        let header = u32::from_le_bytes(*config.get(at..)?.first_chunk()?);
        if header & 0xffff == ACS_CAPABILITY {
            return Some(u16::from_le_bytes(*config.get(at + 6..)?.first_chunk()?));
        }
        at =
            Some((header >> 20) as usize & !3).filter(|&next| next >= FIRST_EXTENDED_CAPABILITY)?;
    }
    None
}

/// Whether the host is a virtual machine, where bridges are emulated and ACS must stay on.
pub fn is_virtual_machine(roots: &Roots) -> Reading<bool> {
    // Only x86 has the `hypervisor` flag. The whole file is slow to generate, so read its start.
    let start =
        attribute::bytes(&roots.procfs.join("cpuinfo"), 8192).optional()?.unwrap_or_default();
    let start = String::from_utf8_lossy(&start);
    if let Some(flags) = start.lines().find(|line| line.starts_with("flags")) {
        return Ok(flags.split_whitespace().any(|flag| flag == "hypervisor"));
    }
    let label =
        |name: &str| attribute::text(&roots.sysfs.join("class/dmi/id").join(name)).optional();
    let maker =
        [label("sys_vendor")?, label("product_name")?].map(Option::unwrap_or_default).concat();
    let hypervisors =
        ["QEMU", "KVM", "VMware", "Virtual", "Xen", "Amazon EC2", "Google", "OpenStack"];
    Ok(hypervisors.iter().any(|name| maker.contains(name)) && !maker.contains(".metal"))
}
