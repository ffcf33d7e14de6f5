//! Matches the devices that are there with those that the node has had.
//!
//! Names do not tell devices apart. udev renames them, bonding makes one of two, and when a card is
//! missing at boot the next one gets its name.

use rdma_health_probes::devices::card;

use crate::model::facts::{Device, Hardware};
use crate::model::seen::{Seen, SeenDevice, last_name};

fn address(device: &Device) -> Option<&String> {
    device.sysfs.pci.as_ref().map(|pci| &pci.address)
}

/// Ways to recognise a device, the surest first. The last is for a new card in another slot, and
/// for a virtual machine that gets new addresses at each start.
const SIGNS: [fn(&str, &SeenDevice, &Device) -> bool; 4] = [
    |key, old, new| {
        last_name(key) == new.name()
            && old.pci_address.as_ref() == address(new)
            && old.node_guid == new.sysfs.node_guid
    },
    |_, old, new| old.node_guid.is_some() && old.node_guid == new.sysfs.node_guid,
    |_, old, new| old.pci_address.is_some() && old.pci_address.as_ref() == address(new),
    |key, _, new| last_name(key) == new.name(),
];

pub fn update(seen: &mut Seen, hardware: &Hardware, host: Option<&String>) {
    // A device that could not be read would seem to be missing, and another to have taken its place.
    if hardware.unread.is_some() {
        return;
    }
    let mut missing = std::mem::take(seen);
    for is_same in SIGNS {
        for device in &hardware.devices {
            let key =
                missing.iter().find(|(key, old)| is_same(key, old, device)).map(|it| it.0.clone());
            if let Some(key) = key.filter(|_| !seen.contains_key(device.name())) {
                seen.extend(missing.remove(&key).map(|old| (device.name().into(), old)));
            }
        }
    }
    let has_physical = hardware.usable().any(|device| !device.sysfs.virtual_function);
    let is_bonded = |old: &SeenDevice| {
        let mut bonds = hardware.devices.iter().filter(|device| device.name().contains("bond"));
        let old_card = old.pci_address.as_deref().map(card);
        old_card.is_some() && bonds.any(|bond| address(bond).map(|it| card(it)) == old_card)
    };
    for (key, old) in missing.into_iter().filter(|(_, old)| !is_bonded(old)) {
        let place = old.pci_address.as_ref().or(old.node_guid.as_ref());
        let key = match place.filter(|_| hardware.device(&key).is_some()) {
            Some(place) => format!("{key}@{place}"),
            None => key,
        };
        seen.insert(key, old);
    }
    for device in &hardware.devices {
        note(seen, device);
    }
    if host.is_some() {
        seen.values_mut().for_each(|device| device.host = host.cloned());
    }
    // Beside a physical function, virtual ones come and go with guests and containers.
    seen.retain(|_, old| !(old.ports.is_empty() || (has_physical && old.virtual_function)));
}

fn note(seen: &mut Seen, device: &Device) {
    let sysfs = &device.sysfs;
    if device.management {
        seen.remove(device.name());
    } else if seen.contains_key(device.name()) || device.usable {
        let new = SeenDevice { unconfirmed: true, ..SeenDevice::default() };
        let entry = seen.entry(sysfs.name.clone()).or_insert(new);
        entry.unconfirmed &= device.doubt.is_some();
        (entry.node_guid, entry.pci_address) = (sysfs.node_guid.clone(), address(device).cloned());
        entry.virtual_function = sysfs.virtual_function;
        // A replacement card may have fewer ports.
        entry.ports.retain(|number, _| sysfs.ports.iter().any(|port| port.number == *number));
        let active = sysfs.ports.iter().filter(|port| port.is_active());
        entry.ports.extend(active.map(|port| (port.number, port.is_infiniband())));
    }
}

#[cfg(test)]
mod tests {
    use rdma_health_probes::devices::{self, Pci, Port};

    use super::*;

    /// Each boot is a list of `NAME:ADDRESS`. An address that begins with v is a virtual function's.
    fn after(boots: &[&str]) -> String {
        let mut seen = Seen::new();
        for boot in boots {
            let device = |word: &str| {
                let (name, address) = word.split_once(':').unwrap();
                let sysfs = devices::Device {
                    name: name.into(),
                    pci: Some(Pci { address: address.into(), ..Pci::default() }),
                    virtual_function: address.starts_with('v'),
                    ports: vec![Port {
                        number: 1,
                        state: Some("active".into()),
                        ..Port::default()
                    }],
                    ..Default::default()
                };
                Device { sysfs, usable: true, ..Device::default() }
            };
            let devices = boot.split_whitespace().map(device).collect();
            update(&mut seen, &Hardware { devices, ..Hardware::default() }, None);
        }
        Vec::from_iter(seen.into_keys()).join(" ")
    }

    #[test]
    fn a_lost_card_is_kept_and_a_renamed_bonded_or_moved_one_is_not_lost() {
        for (boots, expected) in [
            (&["m0:a.0 m1:b.0", "m0:a.0"][..], "m0 m1"),
            (&["m0:a.0 m1:b.0", "m0:b.0"], "m0 m0@a.0"),
            (&["m0:a.0 m1:b.0", "m0:b.0", "m0:b.0"], "m0 m0@a.0"),
            (&["m0:a.0 m1:b.0", "m0:b.0", "m0:a.0 m1:b.0"], "m0 m1"),
            (&["m0:a.0", "ibp1:a.0"], "ibp1"),
            (&["m0:a.0 m1:a.1", "m_bond_0:a.0"], "m_bond_0"),
            (&["m0:a.0 m1:b.0", "m0:c.0 m1:d.0"], "m0 m1"),
            (&["m0:v.1", ""], "m0"),
            (&["m1:v.1", "m0:a.0"], "m0"),
        ] {
            assert_eq!(after(boots), expected, "{boots:?}");
        }
    }
}
