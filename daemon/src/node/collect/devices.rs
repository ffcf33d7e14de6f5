//! The RDMA devices in sysfs: which there are, which are for jobs, and how programs reach them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rdma_health_probes::devices::{self, Port, card};
use rdma_health_probes::kernel_log::{KernelLog, Refusal};
use rdma_health_probes::netlink::Netlink;
use rdma_health_probes::reader::{Request, or_ask};
use rdma_health_probes::{Fault, Roots, access};

use super::TimedReader;
use crate::config::Config;
use crate::node::facts::reading::{Partial, Reading};
use crate::node::facts::seen::Seen;
use crate::node::facts::{Access, Device, Devices};

/// The devices that the configuration admits, and the names of the others. A fault in reading a
/// part of a device becomes that device's `doubt`.
pub fn list(reader: &mut TimedReader, config: &Config) -> (Devices, Vec<String>) {
    let names = Partial::from(reader.sources().read("sysfs", |it| devices::names(&it.sysfs)));
    let mut all = Devices { known: Vec::new(), gap: names.gap };
    let (admitted, left_out): (Vec<_>, _) =
        names.known.into_iter().partition(|name| config.devices.admits(name));
    for name in admitted {
        let owned = name.clone();
        let read = move |roots: &Roots| devices::read(&roots.sysfs, &owned);
        match reader.sources().read_part("sysfs", &name, read) {
            Reading::Value(sysfs) => {
                all.push(Device { doubt: sysfs.unread.clone(), sysfs, ..Device::default() });
            }
            Reading::Absent(_) => {}
            Reading::Fault(fault) => all.gap = Some(fault),
        }
    }
    (all, left_out)
}

/// Caches, by PCI address, whether a function's Vital Product Data (VPD) say that it manages an
/// NVLink switch. VPD never change, and reading them is slow.
#[derive(Default)]
pub struct SwitchManagers(BTreeMap<String, bool>);

impl SwitchManagers {
    /// Sets each device's `management` from the VPD of the devices that `is_asked` accepts. With
    /// `doubts_unread`, a failure to read VPD is stored in the device's `doubt`. A job's check
    /// passes false, since only root can read VPD.
    pub fn mark(
        &mut self,
        reader: &mut TimedReader,
        mut all: Devices,
        is_asked: impl Fn(&Device) -> bool,
        doubts_unread: bool,
    ) -> Devices {
        let address = |device: &Device| {
            let pci = device.sysfs.pci.as_ref().filter(|pci| pci.mellanox)?;
            (!device.sysfs.virtual_function).then(|| pci.address.clone())
        };
        // Keep read errors per card: one function's VPD can mark the whole card as a manager.
        let mut unread = BTreeMap::<String, Fault>::new();
        for device in all.iter().filter(|device| is_asked(device)) {
            let Some(address) = address(device).filter(|it| !self.0.contains_key(it)) else {
                let gap = device.pci_address().zip(device.doubt.clone());
                unread.extend(gap.map(|(address, gap)| (card(address).into(), gap)));
                continue;
            };
            let name = device.name().to_owned();
            let answer = reader.sources().read_part("pci_data", device.name(), move |roots| {
                let request = || Request::ManagesSwitch { device: name.clone() };
                or_ask(devices::manages_switch(&roots.sysfs, &name), roots, request)
            });
            match answer.optional() {
                Ok(marked) => drop(self.0.insert(address, marked == Some(&true))),
                Err(fault) => drop(unread.insert(card(&address).into(), fault.clone())),
            }
        }
        let marked: Vec<_> = self.0.iter().filter(|it| *it.1).map(|it| card(it.0)).collect();
        let mut gap = None;
        for device in all.iter_mut() {
            let address = address(device);
            let card = address.as_deref().map(card);
            device.management = card.is_some_and(|card| marked.contains(&card));
            // An unreadable device makes the device list incomplete only if jobs might use it.
            gap = gap.or(device.doubt.clone().filter(|_| !device.management));
            if doubts_unread && device.doubt.is_none() && could_manage_switch(device) {
                device.doubt = card.and_then(|card| unread.get(card)).cloned();
            }
        }
        if let Some(gap) = gap {
            reader.log.note_gap("sysfs", &gap);
            all.gap.get_or_insert(gap);
        }
        all
    }
}

/// NVLink switches are managed over InfiniBand, by a ConnectX-7 (MT4129) or a later chip.
pub fn could_manage_switch(device: &Device) -> bool {
    let chip =
        device.sysfs.model.as_ref().and_then(|it| it.strip_prefix("MT")?.parse::<u32>().ok());
    chip.is_none_or(|chip| chip >= 4129) && !device.sysfs.ports.iter().any(Port::is_ethernet)
}

/// Clears the `doubt` of each device that seen.json confirms to be no NVLink switch manager. Only
/// root can read that from the card, and `check` must work without root.
pub fn confirmed_by(seen: &Seen, mut all: Devices) -> Devices {
    for device in all.known.iter_mut().filter(|_| all.gap.is_none()) {
        if seen.get(device.name()).is_some_and(|record| !record.unconfirmed) {
            device.doubt = None;
        }
    }
    all
}

/// Sets each device's `kernel_index`, if it takes that to order them: if several have no PCI parent.
pub fn with_indexes(reader: &mut TimedReader, mut all: Devices) -> Devices {
    if all.iter().filter(|it| it.sysfs.pci.is_none()).count() > 1 && reader.roots.sysfs_is_live() {
        let read = reader.sources().read("netlink", |_| Netlink::open()?.summaries());
        if let Reading::Value(summaries) = read {
            all.iter_mut()
                .for_each(|it| it.kernel_index = summaries.get(it.name()).map(|it| it.index));
        }
    }
    all
}

/// Sets each device's `access`, unless sysfs is a saved copy.
pub fn with_access(reader: &mut TimedReader, mut all: Devices) -> Devices {
    if all.is_empty() || !reader.roots.sysfs_is_live() {
        return all;
    }
    let uverbs = reader.sources().read("uverbs", access::read).into_result();
    for device in all.iter_mut() {
        device.access = match uverbs.as_ref().map(|uverbs| uverbs.get(device.name())) {
            Ok(found) => found.cloned().map_or(Access::NoUverbs, Access::Through),
            Err(fault) => Access::Unread(fault.clone()),
        };
    }
    all
}

/// Follows the kernel log for commands that Mellanox firmware has refused.
#[derive(Default)]
pub struct Refusals(Arc<Mutex<KernelLog>>);

impl Refusals {
    pub fn read(&self, reader: &mut TimedReader, all: &Devices) -> Vec<Refusal> {
        let mut drivers = all.iter().filter_map(|device| device.sysfs.driver.as_ref());
        if !drivers.any(|driver| driver.starts_with("mlx")) || !reader.roots_agree() {
            return Vec::new();
        }
        let log = self.0.clone();
        let refusals = reader.sources().read("kernel_log", move |roots| {
            or_ask(log.lock().refusals(roots), roots, || Request::KernelLog)
        });
        // Ignore read errors: most users may not read the log, and it only adds evidence.
        Partial::from(refusals).known
    }
}
