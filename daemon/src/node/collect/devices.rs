//! The devices, and what stands between a job and them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rdma_health_probes::kernel_log::KernelLog;
use rdma_health_probes::reader::{Request, or_ask};
use rdma_health_probes::{Fault, access, devices};

use super::timed_reader::TimedReader;
use crate::config::Config;
use crate::node::facts::reading::Reading;
use crate::node::facts::{Access, Device, Hardware};

#[derive(Default)]
pub struct Devices {
    /// By PCI address. Product data never change, and reading them is slow.
    manages_switch: BTreeMap<String, bool>,
    kernel_log: Arc<Mutex<KernelLog>>,
}

impl Devices {
    pub fn read(&mut self, reader: &mut TimedReader, config: &Config) -> Hardware {
        let mut hardware = list(reader, config);
        let gaps: Vec<_> = hardware.devices.iter().map(|device| device.doubt.clone()).collect();
        self.find_management(reader, &mut hardware.devices);
        let for_jobs = hardware.devices.iter().zip(gaps).filter(|(device, _)| !device.management);
        if let Some(gap) = for_jobs.into_iter().find_map(|(_, gap)| gap) {
            reader.log.note_gap("sysfs", &gap);
            hardware.devices.gap.get_or_insert(gap);
        }

        let is_live = reader.roots.sysfs_is_live();
        if is_live && !hardware.devices.is_empty() {
            read_access(reader, &mut hardware.devices);
        }
        let is_mellanox =
            |it: &Device| it.sysfs.driver.as_ref().is_some_and(|it| it.starts_with("mlx"));
        // The live kernel's log says nothing of a copied tree.
        if hardware.devices.iter().any(is_mellanox) && is_live == reader.roots.rootfs.is_running() {
            let log = self.kernel_log.clone();
            let refusals = reader.sources().read("kernel_log", move |roots| {
                or_ask(log.lock().refusals(roots), roots, || Request::KernelLog)
            });
            hardware.refusals.extend(refusals.for_display().into_iter().flatten().cloned());
        }
        hardware
    }

    pub fn find_management(&mut self, reader: &mut TimedReader, all: &mut [Device]) {
        let address = |device: &Device| {
            let pci = device
                .sysfs
                .pci
                .as_ref()
                .filter(|it| it.mellanox && !device.sysfs.virtual_function);
            pci.map(|pci| pci.address.clone())
        };
        // By card, since only some functions of such a card carry the mark.
        let mut unread = BTreeMap::<String, Fault>::new();
        for device in all.iter() {
            let Some(address) = address(device).filter(|it| !self.manages_switch.contains_key(it))
            else {
                let pci = device.sysfs.pci.as_ref().zip(device.doubt.clone());
                unread.extend(pci.map(|(pci, gap)| (devices::card(&pci.address).into(), gap)));
                continue;
            };
            let name = device.name().to_owned();
            let answer = reader.sources().read_part("pci_data", device.name(), move |roots| {
                let request = || Request::ManagesSwitch { device: name.clone() };
                or_ask(devices::manages_switch(&roots.sysfs, &name), roots, request)
            });
            match answer.optional() {
                Ok(marked) => drop(self.manages_switch.insert(address, marked == Some(&true))),
                Err(fault) => drop(unread.insert(devices::card(&address).into(), fault.clone())),
            }
        }
        let marked: Vec<_> =
            self.manages_switch.iter().filter(|it| *it.1).map(|it| devices::card(it.0)).collect();
        for device in all {
            let Some(address) = address(device) else { continue };
            device.management = marked.contains(&devices::card(&address));
            let unread =
                unread.get(devices::card(&address)).filter(|_| could_manage_switch(device));
            device.doubt = device.doubt.take().or(unread.cloned());
        }
    }
}

/// The devices as sysfs shows them. What is missing of one is its `doubt`.
pub fn list(reader: &mut TimedReader, config: &Config) -> Hardware {
    let mut hardware = Hardware::default();
    let names = match reader.sources().read("sysfs", |roots| devices::names(&roots.sysfs)) {
        Reading::Value(names) => names,
        Reading::Absent(_) => return hardware,
        Reading::Fault(fault) => {
            hardware.devices.gap = Some(fault);
            return hardware;
        }
    };
    let admitted: Vec<String>;
    (admitted, hardware.left_out) = names.into_iter().partition(|it| config.devices.admits(it));
    for name in admitted {
        let owned = name.clone();
        let read = move |roots: &rdma_health_probes::Roots| devices::read(&roots.sysfs, &owned);
        match reader.sources().read_part("sysfs", &name, read) {
            Reading::Value(sysfs) => {
                let doubt = sysfs.unread.clone();
                hardware.devices.push(Device { sysfs, doubt, ..Device::default() });
            }
            Reading::Absent(_) => {}
            Reading::Fault(fault) => hardware.devices.gap = Some(fault),
        }
    }
    hardware
}

/// NVLink switches are managed over InfiniBand, by a ConnectX-7 (MT4129) or a later chip.
pub fn could_manage_switch(device: &Device) -> bool {
    let chip =
        device.sysfs.model.as_ref().and_then(|it| it.strip_prefix("MT")?.parse::<u32>().ok());
    let is_ethernet = |port: &devices::Port| port.link_layer.as_deref() == Some("ethernet");
    chip.is_none_or(|chip| chip >= 4129) && !device.sysfs.ports.iter().any(is_ethernet)
}

pub fn read_access(reader: &mut TimedReader, devices: &mut [Device]) {
    let uverbs = reader.sources().read("uverbs", access::read).into_result();
    for device in devices {
        device.access = match &uverbs {
            Ok(uverbs) => {
                uverbs.get(device.name()).cloned().map_or(Access::NoUverbs, Access::Through)
            }
            Err(fault) => Access::Unread(fault.clone()),
        };
    }
}
