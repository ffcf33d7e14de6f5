//! Tells a device that a container has taken from one that is gone.

use std::collections::BTreeSet;
use std::time::Duration;

use rdma_health_probes::{Fault, FaultKind, Optional, Roots, namespaces};

use super::timed_reader::TimedReader;
use crate::node::facts::container::Lent;
use crate::node::facts::seen::{Seen, SeenDevice, last_name};
use crate::node::facts::{Device, Hardware};

const REGISTERED: &str = "/sys/class/infiniband_verbs still has it";
const NO_INTERFACE: &str = "its card has an interface, which the host does not see";
const SOFT_INTERFACE: &str = "its interface is up in another namespace";
/// A device on its way between two namespaces is in neither.
const MOVE_TAKES: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Loans {
    /// The devices that the last cycle found nowhere.
    gone: BTreeSet<String>,
}

impl Loans {
    pub fn read(&mut self, reader: &mut TimedReader, hardware: &mut Hardware) {
        // From inside a container, it is the host that seems to have taken them.
        if hardware.devices.gap.is_some() || hardware.is_containers_view {
            return;
        }
        let gone = look(reader, hardware);
        let is_news = !gone.is_subset(&self.gone) && reader.roots.sysfs_is_live();
        self.gone = gone;
        if is_news {
            std::thread::sleep(MOVE_TAKES);
            self.gone = look(reader, hardware);
        }
        let bare = hardware.devices.iter_mut().filter(|device| lacks_interfaces(device));
        for device in bare {
            let name = device.name().to_owned();
            let read = reader.sources().read_part("wiring", device.name(), move |roots| {
                namespaces::has_interfaces_elsewhere(&roots.sysfs, &name)
            });
            device.doubt = device.doubt.take().or(read.fault().cloned());
            hardware.lent.extend(read.is_true().then(|| Lent {
                device: device.name().into(),
                evidence: NO_INTERFACE,
                virtual_function: device.sysfs.virtual_function,
            }));
        }
    }
}

/// RoCE has its addresses from an interface. InfiniBand does without.
fn lacks_interfaces(device: &Device) -> bool {
    let ports = &device.wiring.ports;
    !ports.is_empty()
        && ports.values().all(|port| port.netdev.is_none())
        && device.sysfs.ports.iter().all(|port| port.link_layer.as_deref() == Some("ethernet"))
}

/// Finds the devices that sysfs does not list. Returns those of the record that are nowhere.
fn look(reader: &mut TimedReader, hardware: &mut Hardware) -> BTreeSet<String> {
    let mut missing = hardware.seen.known.clone();
    missing.retain(|key, _| hardware.device(key).is_none());
    let mut known = hardware.left_out.clone();
    known.extend(hardware.devices.iter().map(|device| device.name().to_owned()));
    let asked = missing.clone();
    let read = move |roots: &Roots| elsewhere(roots, &known, &asked);
    match reader.sources().read_part("sysfs", "/elsewhere", read).into_result().optional() {
        Ok(lent) => (hardware.lent.known, hardware.lent.gap) = (lent.unwrap_or_default(), None),
        Err(fault) => (hardware.lent.known, hardware.lent.gap) = (Vec::new(), Some(fault)),
    }
    missing.into_keys().filter(|key| !hardware.is_lent(key)).collect()
}

fn elsewhere(roots: &Roots, known: &[String], missing: &Seen) -> Result<Vec<Lent>, Fault> {
    let mut lent = Vec::new();
    for found in namespaces::other_devices(&roots.sysfs, known)? {
        // A container may rename it.
        let is_it = |(key, seen): &(&String, &SeenDevice)| match &seen.pci_address {
            Some(_) => seen.pci_address == found.pci_address,
            None => last_name(key) == found.name,
        };
        let mut free =
            missing.iter().filter(|it| lent.iter().all(|old: &Lent| old.device != *it.0));
        let device = match free.find(is_it) {
            Some((key, _)) => key.clone(),
            // It must not pass for the lost device whose name it has.
            None if missing.contains_key(&found.name) => continue,
            None => found.name.clone(),
        };
        lent.push(Lent { device, evidence: REGISTERED, virtual_function: found.virtual_function });
    }
    // The kernel deletes a soft-RoCE device when its interface leaves: rxe_net.c, rxe_notify.
    for (key, seen) in missing.iter().filter(|(_, seen)| seen.pci_address.is_none()) {
        if let Some(guid) = &seen.node_guid
            && lent.iter().all(|it| it.device != *key)
            && namespaces::has_soft_interface_elsewhere(&roots.procfs, guid)?
        {
            let device = key.clone();
            lent.push(Lent { device, evidence: SOFT_INTERFACE, virtual_function: false });
        }
    }
    // So that the source stays absent on a host without devices.
    Some(lent).filter(|it| !it.is_empty()).ok_or_else(|| FaultKind::Absent.because("none is lent"))
}
