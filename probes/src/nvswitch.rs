//! A host's NVSwitches, and the service that sets them up: see NVIDIA's Fabric Manager User Guide.

use crate::root::list;
use crate::{Optional, Reading, Roots, attribute};

pub const MANAGER_PROCESS: &str = "nv-fabricmanager";
pub const MANAGER_UNIT: &str = "nvidia-fabricmanager.service";

/// Whether NVIDIA's driver has taken a switch. From B200 on, an HCA manages them instead.
pub fn has_driven_switch(roots: &Roots) -> Reading<bool> {
    let switches = list(&roots.procfs.join("driver/nvidia-nvswitch/devices")).optional()?;
    Ok(switches.is_some_and(|all| !all.is_empty()))
}

pub fn is_manager_installed(roots: &Roots) -> Reading<bool> {
    let has = |directory| roots.rootfs.has(&format!("{directory}/systemd/system/{MANAGER_UNIT}"));
    Ok(has("/usr/lib")? || has("/lib")?)
}

/// Whether programs can send management datagrams, as the manager must to such an HCA.
pub fn has_umad(roots: &Roots) -> Reading<bool> {
    attribute::exists(&roots.sysfs.join("class/infiniband_mad"))
}
