//! Finds out whether a missing device was moved into a container ("lent") or is really gone.

use std::collections::BTreeSet;
use std::time::Duration;

use rdma_health_probes::{Fault, FaultKind, Roots, namespaces};

use super::TimedReader;
use crate::node::facts::container::{Lent, is_lent};
use crate::node::facts::reading::Partial;
use crate::node::facts::seen::{Seen, SeenDevice, last_name};
use crate::node::facts::{Device, Devices};

const REGISTERED: &str = "/sys/class/infiniband_verbs still has it";
const NO_INTERFACE: &str = "its card has an interface, which the host does not see";
const SOFT_INTERFACE: &str = "its interface is up in another namespace";
/// A device that is moving between two namespaces is in neither, for at most this long.
const MOVE_TAKES: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct LentDevices {
    /// The devices that the last cycle found in no namespace.
    gone: BTreeSet<String>,
}

impl LentDevices {
    /// Finds the devices that are in another network namespace, or whose interfaces are. If that
    /// cannot be read for a device, the error is stored in its `doubt`.
    pub fn read(
        &mut self,
        reader: &mut TimedReader,
        mut devices: Devices,
        left_out: &[String],
        seen: &Seen,
    ) -> (Devices, Partial<Vec<Lent>>) {
        if devices.gap.is_some() {
            return (devices, Partial::default());
        }
        let mut missing = seen.clone();
        missing.retain(|key, _| devices.named(key).is_none());
        let mut here = left_out.to_vec();
        here.extend(devices.iter().map(|device| device.name().to_owned()));
        let look = |reader: &mut TimedReader| {
            let (here, asked) = (here.clone(), missing.clone());
            let read = move |roots: &Roots| elsewhere(roots, &here, &asked);
            let lent = Partial::from(reader.sources().read_part("sysfs", "/elsewhere", read));
            let gone: BTreeSet<_> =
                missing.keys().filter(|key| !is_lent(&lent, key)).cloned().collect();
            (lent, gone)
        };
        let (mut lent, mut gone) = look(reader);
        if !gone.is_subset(&self.gone) && reader.roots.sysfs_is_live() {
            std::thread::sleep(MOVE_TAKES);
            (lent, gone) = look(reader);
        }
        self.gone = gone;
        for device in devices.iter_mut().filter(|device| lacks_interfaces(device)) {
            let name = device.name().to_owned();
            let read = reader.sources().read_part("wiring", device.name(), move |roots| {
                namespaces::has_interfaces_elsewhere(&roots.sysfs, &name)
            });
            device.doubt = device.doubt.take().or(read.fault().cloned());
            lent.extend(read.is_true().then(|| Lent {
                device: device.name().into(),
                evidence: NO_INTERFACE,
                virtual_function: device.sysfs.virtual_function,
            }));
        }
        (devices, lent)
    }
}

/// Whether an Ethernet device has no network interface here, which RoCE needs for its addresses.
fn lacks_interfaces(device: &Device) -> bool {
    let ports = &device.wiring.ports;
    !ports.is_empty()
        && ports.values().all(|port| port.netdev.is_none())
        && device.sysfs.ports.iter().all(|port| port.is_ethernet())
}

/// Lists the devices in other network namespaces. `missing` has the devices seen earlier but not
/// now. A device that matches one of them is listed under the name that it had then.
fn elsewhere(roots: &Roots, here: &[String], missing: &Seen) -> Result<Vec<Lent>, Fault> {
    let mut lent = Vec::new();
    for found in namespaces::other_devices(&roots.sysfs, here)? {
        // A container may rename a device, so the PCI address is the better sign.
        let is_same = |(key, seen): &(&String, &SeenDevice)| match &seen.pci_address {
            Some(_) => seen.pci_address == found.pci_address,
            None => last_name(key) == found.name,
        };
        let mut unmatched =
            missing.iter().filter(|it| lent.iter().all(|old: &Lent| old.device != *it.0));
        let device = match unmatched.find(is_same) {
            Some((key, _)) => key.clone(),
            // A different device has taken a missing one's name. Listing it would hide the loss.
            None if missing.contains_key(&found.name) => continue,
            None => found.name.clone(),
        };
        lent.push(Lent { device, evidence: REGISTERED, virtual_function: found.virtual_function });
    }
    // The kernel deletes a soft-RoCE device when its interface moves to another namespace
    // (rxe_net.c, rxe_notify). If the interface is found there, a container has the device.
    for (key, seen) in missing.iter().filter(|(_, seen)| seen.pci_address.is_none()) {
        if let Some(guid) = &seen.node_guid
            && lent.iter().all(|it| it.device != *key)
            && namespaces::has_soft_interface_elsewhere(&roots.procfs, guid)?
        {
            let device = key.clone();
            lent.push(Lent { device, evidence: SOFT_INTERFACE, virtual_function: false });
        }
    }
    // Report "absent" if none is lent, or a host without devices would show its sysfs as "ok".
    Some(lent).filter(|it| !it.is_empty()).ok_or_else(|| FaultKind::Absent.because("none is lent"))
}
