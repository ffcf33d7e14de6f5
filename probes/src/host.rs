//! Facts about the host as a whole. Each has its own function, so one failed read spoils no other.

use crate::root::list;
use crate::{Fault, Optional, Reading, Roots, attribute};

/// The host's name without its domain. A saved copy of a host may have only `/etc/hostname`.
pub fn short_name(roots: &Roots) -> Reading<String> {
    let name = match attribute::lines(&roots.procfs.join("sys/kernel/hostname")).optional()? {
        Some(name) => name,
        None => attribute::value(&roots.rootfs.resolve("/etc/hostname"))?,
    };
    Ok(name.trim().split('.').next().unwrap_or_default().into())
}

pub fn uptime_seconds(roots: &Roots) -> Reading<f64> {
    attribute::number(&roots.procfs.join("uptime"))
}

pub fn boot_id(roots: &Roots) -> Reading<String> {
    attribute::value(&roots.procfs.join("sys/kernel/random/boot_id"))
}

pub fn memory_bytes(roots: &Roots) -> Reading<u64> {
    let file = roots.procfs.join("meminfo");
    let total = |line: &str| {
        let kib = line.strip_prefix("MemTotal:")?.strip_suffix("kB")?.trim();
        kib.parse::<u64>().ok()?.checked_mul(1024)
    };
    let bytes = attribute::text(&file)?.lines().find_map(total);
    bytes.ok_or_else(|| Fault::malformed(file.display(), "no MemTotal"))
}

/// The sysctl `fs.nr_open`, which is the highest that any limit on open files can be set.
pub fn nr_open(roots: &Roots) -> Reading<u64> {
    attribute::number(&roots.procfs.join("sys/fs/nr_open"))
}

pub fn max_map_count(roots: &Roots) -> Reading<u64> {
    attribute::number(&roots.procfs.join("sys/vm/max_map_count"))
}

fn is_loaded(roots: &Roots, module: &str) -> Reading<bool> {
    attribute::exists(&roots.sysfs.join("module").join(module))
}

pub fn has_nvidia_gpu(roots: &Roots) -> Reading<bool> {
    Ok(is_loaded(roots, "nvidia")? || attribute::exists(&roots.procfs.join("driver/nvidia"))?)
}

/// Looks for a device bound to amdgpu, because the module also loads on a host without a GPU.
pub fn has_amd_gpu(roots: &Roots) -> Reading<bool> {
    let entries = list(&roots.sysfs.join("bus/pci/drivers/amdgpu")).optional()?;
    Ok(entries.into_iter().flatten().any(|name| name.contains(':')))
}

/// Whether NVIDIA's open driver is loaded. The proprietary one cannot export memory as a dma-buf.
pub fn has_open_nvidia_driver(roots: &Roots) -> Reading<bool> {
    let version = attribute::lines(&roots.procfs.join("driver/nvidia/version")).optional()?;
    Ok(version.is_some_and(|version| version.contains("Open Kernel Module")))
}

/// Whether a module is loaded through which GPU memory can be registered.
pub fn has_peer_memory(roots: &Roots) -> Reading<bool> {
    for module in ["nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"] {
        if is_loaded(roots, module)? {
            return Ok(true);
        }
    }
    let peers = list(&roots.sysfs.join("kernel/mm/memory_peers")).optional()?;
    Ok(peers.is_some_and(|peers| !peers.is_empty()))
}
