//! Facts about the host as a whole. Each has its own function, so one failed read spoils no other.

use crate::root::list;
use crate::{Fault, FaultKind, Optional, Reading, Roots, attribute, devices, netdev};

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
    let bytes = meminfo_bytes(&attribute::text(&file)?, "MemTotal:");
    bytes.ok_or_else(|| Fault::malformed(file.display(), "no MemTotal"))
}

fn meminfo_bytes(meminfo: &str, label: &str) -> Option<u64> {
    let kib = meminfo.lines().find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"))?;
    kib.trim().parse::<u64>().ok()?.checked_mul(1024)
}

/// The memory of the contiguous memory allocator, whose pages cannot be pinned for long.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cma {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// The result is absent if the kernel was built without CMA.
pub fn cma(roots: &Roots) -> Reading<Cma> {
    let meminfo = attribute::lines(&roots.procfs.join("meminfo"))?;
    let both = meminfo_bytes(&meminfo, "CmaTotal:").zip(meminfo_bytes(&meminfo, "CmaFree:"));
    both.map(|(total_bytes, free_bytes)| Cma { total_bytes, free_bytes })
        .ok_or_else(|| FaultKind::Absent.because("the kernel has no CMA"))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub has_free_inodes: bool,
}

/// The room in /dev/shm. The result is absent if there is no limit, or if the root is a saved copy.
pub fn shared_memory(roots: &Roots) -> Reading<Space> {
    const PATH: &str = "/dev/shm";
    if !roots.rootfs.is_live() {
        return Err(FaultKind::Absent.because("this process does not use that root's /dev/shm"));
    }
    let found = rustix::fs::statvfs(PATH).map_err(|errno| Fault::io(PATH, &errno.into()))?;
    // A tmpfs without a limit reports no blocks, or no inodes: shmem_statfs in mm/shmem.c.
    if found.f_blocks == 0 {
        return Err(FaultKind::Absent.because("/dev/shm has no limit"));
    }
    Ok(Space {
        total_bytes: found.f_blocks.saturating_mul(found.f_frsize),
        free_bytes: found.f_bavail.saturating_mul(found.f_frsize),
        has_free_inodes: found.f_files == 0 || found.f_ffree > 0,
    })
}

/// The result is absent if the kernel has no Yama.
pub fn ptrace_scope(roots: &Roots) -> Reading<u32> {
    attribute::number(&roots.procfs.join("sys/kernel/yama/ptrace_scope"))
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

/// The model of each NVIDIA GPU, such as `NVIDIA H100 80GB HBM3`.
pub fn nvidia_models(roots: &Roots) -> Reading<Vec<String>> {
    let (directory, mut models) = (roots.procfs.join("driver/nvidia/gpus"), Vec::new());
    for address in list(&directory)? {
        let text = attribute::text(&directory.join(address).join("information")).optional()?;
        let model = text.iter().flat_map(|it| it.lines()).find_map(|it| it.strip_prefix("Model:"));
        // The driver cannot name a GPU that it has not yet started.
        models.extend(model.map(str::trim).filter(|it| *it != "Unknown").map(String::from));
    }
    Ok(models)
}

/// Whether NVIDIA's driver was loaded with `PeerMappingOverride=1`, for all GPUs or for some.
pub fn has_peer_mapping(roots: &Roots) -> Reading<bool> {
    let parameters = attribute::lines(&roots.procfs.join("driver/nvidia/params"))?;
    let lines = parameters.lines().filter(|line| line.starts_with("RegistryDwords"));
    let mut keys =
        lines.flat_map(|line| line.split(['"', ';', ','])).filter_map(|it| it.split_once('='));
    Ok(keys.any(|(key, value)| {
        key.trim().eq_ignore_ascii_case("PeerMappingOverride")
            && !value.trim().trim_start_matches(['0', 'x']).is_empty()
    }))
}

pub fn has_gdrcopy(roots: &Roots) -> Reading<bool> {
    is_loaded(roots, "gdrdrv")
}

/// How AWS's own build of the EFA driver reaches an accelerator's memory, such as `NVIDIA peermem`.
/// It is empty if there is no way. The kernel's build lacks the file: efa_sysfs.c in amzn-drivers.
pub fn efa_peer(roots: &Roots, device: &str) -> Reading<String> {
    let file = devices::directory(&roots.sysfs, device).join("device/p2p");
    Ok(attribute::lines(&file)?.trim().into())
}

/// Whether procfs has only a container's processes. The kernel numbers the first pid namespace with
/// PROC_PID_INIT_INO. A saved copy, and a host's procfs that is mounted in a container, have no `self`.
pub fn hides_host_processes(roots: &Roots) -> Reading<bool> {
    let namespace = attribute::link_name(&roots.procfs.join("self/ns/pid"))?;
    Ok(namespace.is_some_and(|it| it != "pid:[4026531836]"))
}

/// The names of the network interfaces that are not set down. The result is absent for a saved copy
/// that has only some, which shows in that it lacks the loopback interface.
pub fn interfaces(roots: &Roots) -> Reading<Vec<String>> {
    let mut names = list(&roots.sysfs.join("class/net"))?;
    let is_whole = names.iter().any(|name| name == "lo");
    names.retain(|name| name != "bonding_masters" && !netdev::is_set_down(&roots.sysfs, name));
    is_whole.then_some(names).ok_or_else(|| FaultKind::Absent.because("not all interfaces show"))
}
