//! The devices, which of them jobs use, and what stands between a job and them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rdma_health_probes::kernel_log::KernelLog;
use rdma_health_probes::reader::{self, Request};
use rdma_health_probes::{FaultKind, Optional, access, cgroup, devices, processes};

use super::Cycle;
use crate::launchers::{slurm, ssh};
use crate::model::facts::{Access, Device, Facts, Launcher};

#[derive(Default)]
pub struct Devices {
    /// By PCI address. Product data never change, and reading them is slow.
    manages_switch: BTreeMap<String, bool>,
    kernel_log: Arc<Mutex<KernelLog>>,
}

impl Devices {
    pub fn read(&mut self, cycle: &mut Cycle) {
        let names = cycle.guard.read("sysfs", |roots| devices::names(&roots.sysfs)).optional();
        let names =
            names.map_err(|fault| cycle.facts.devices_fault = Some(fault)).unwrap_or_default();
        let admitted: Vec<String>;
        (admitted, cycle.facts.left_out) =
            names.into_iter().flatten().partition(|name| cycle.config.devices.admits(name));
        for name in admitted {
            let owned = name.clone();
            match cycle
                .guard
                .read_part("sysfs", &name, move |roots| devices::read(&roots.sysfs, &owned))
                .optional()
            {
                Ok(found) => cycle
                    .facts
                    .devices
                    .extend(found.map(|sysfs| Device { sysfs, ..Device::default() })),
                Err(fault) => cycle.facts.devices_fault = Some(fault),
            }
        }
        self.find_management(cycle);
        mark_usable(&mut cycle.facts.devices);
        note_unread_ports(cycle);
        if cycle.sysfs_is_live && !cycle.facts.devices.is_empty() {
            read_access(cycle);
        }
        let is_mellanox =
            |it: &Device| it.sysfs.driver.as_ref().is_some_and(|it| it.starts_with("mlx"));
        let roots = &cycle.guard.roots;
        // The live kernel's log says nothing of a copied tree.
        if cycle.facts.devices.iter().any(is_mellanox)
            && cycle.sysfs_is_live == roots.rootfs.is_live()
        {
            let log = self.kernel_log.clone();
            let refusals = cycle.guard.read("kernel_log", move |roots| {
                reader::or_ask(log.lock().refusals(roots), roots, || Request::KernelLog)
            });
            cycle.facts.refusals = refusals.unwrap_or_default();
        }
    }

    fn find_management(&mut self, cycle: &mut Cycle) {
        let address = |device: &Device| {
            let pci = device
                .sysfs
                .pci
                .as_ref()
                .filter(|pci| pci.mellanox && !device.sysfs.virtual_function);
            pci.map(|pci| pci.address.clone())
        };
        for device in &cycle.facts.devices {
            let Some(address) = address(device).filter(|it| !self.manages_switch.contains_key(it))
            else {
                continue;
            };
            let name = device.name().to_owned();
            let answer = cycle.guard.read_part("pci_data", device.name(), move |roots| {
                let request = || Request::ManagesSwitch { device: name.clone() };
                reader::or_ask(devices::manages_switch(&roots.sysfs, &name), roots, request)
            });
            match answer {
                Err(fault) if matches!(fault.kind, FaultKind::Denied | FaultKind::Timeout) => {}
                answer => drop(self.manages_switch.insert(address, answer.unwrap_or(false))),
            }
        }
        // Only some functions of such a card carry the mark.
        let marked: Vec<_> =
            self.manages_switch.iter().filter(|it| *it.1).map(|it| devices::card(it.0)).collect();
        for device in &mut cycle.facts.devices {
            device.management =
                address(device).is_some_and(|address| marked.contains(&devices::card(&address)));
        }
    }
}

/// Virtual functions are for guests and containers, unless they are all that there is.
fn mark_usable(devices: &mut [Device]) {
    let serves =
        |it: &Device| !it.management && it.sysfs.ports.iter().any(devices::Port::is_active);
    let has_physical =
        devices.iter().any(|device| serves(device) && !device.sysfs.virtual_function);
    for device in devices {
        device.usable = serves(device) && !(has_physical && device.sysfs.virtual_function);
    }
}

/// A port without a state may be the one that jobs need.
fn note_unread_ports(cycle: &mut Cycle) {
    let is_unread =
        |it: &&Device| !it.management && it.sysfs.ports.iter().any(|port| port.state.is_none());
    if let Some(device) = cycle.facts.devices.iter().find(is_unread) {
        let fault = FaultKind::Unreadable
            .because(format!("a port of {} has no readable state", device.name()));
        cycle.guard.note("sysfs", Some(&fault), Default::default());
        cycle.facts.devices_fault.get_or_insert(fault);
    }
}

fn read_access(cycle: &mut Cycle) {
    let Ok(mut uverbs) = cycle.guard.read("uverbs", access::read) else { return };
    for device in &mut cycle.facts.devices {
        device.access = uverbs.remove(device.name()).map_or(Access::NoUverbs, Access::Through);
    }
}

/// The control group under which a launcher's jobs start.
fn job_cgroup(facts: &Facts, launcher: &Launcher, unified: bool) -> Option<String> {
    let is_moved = unified && facts.moves_jobs(&launcher.name);
    match launcher.name.as_str() {
        ssh::NAME if is_moved => Some("/user.slice".into()),
        slurm::NAME if is_moved => Some("/system.slice/slurmstepd.scope".into()),
        _ => launcher.daemons.first()?.process.cgroup.rdma.clone(),
    }
}

pub fn read_cgroups(cycle: &mut Cycle) {
    if cycle.facts.usable_devices().next().is_none() {
        return;
    }
    let unified = cgroup::is_unified(&cycle.guard.roots.sysfs);
    let groups: Vec<_> =
        cycle.facts.launchers.iter().map(|it| job_cgroup(&cycle.facts, it, unified)).collect();
    let limits = cycle.guard.read("cgroup", move |roots| {
        let own =
            processes::read("/proc".as_ref(), std::process::id()).and_then(|it| it.cgroup.rdma);
        let read = |group: Option<String>| {
            group.map_or(Ok(Vec::new()), |it| cgroup::rdma_limits(&roots.sysfs, &it))
        };
        Ok((read(own)?, groups.into_iter().map(read).collect::<Result<Vec<_>, _>>()?))
    });
    let (own, of_launchers) = limits.unwrap_or_default();
    cycle.facts.own_cgroup_limits = own;
    for (launcher, limits) in cycle.facts.launchers.iter_mut().zip(of_launchers) {
        launcher.cgroup_limits = limits;
    }
}
