//! Matches the devices that are there with those that the node has had.
//!
//! Names do not tell devices apart. udev renames them, bonding makes one of two, and when a card is
//! missing at boot the next one gets its name.

use rdma_health_probes::devices::card;

use super::Time;
use crate::config::{Config, Links};
use crate::node::facts::seen::{Seen, SeenDevice, SeenRail, last_name};
use crate::node::facts::{Device, Hardware, Host};
use crate::report::rail::{Basis, Gid, Rail};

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

/// Puts each record under the name that its device has now.
pub fn recognise(seen: &mut Seen, hardware: &Hardware) {
    // A device that could not be read would seem to be missing, and another to have taken its place.
    if hardware.devices.gap.is_some() {
        return;
    }
    let mut missing = std::mem::take(seen);
    for is_same in SIGNS {
        for device in hardware.devices.iter() {
            let key =
                missing.iter().find(|(key, old)| is_same(key, old, device)).map(|it| it.0.clone());
            if let Some(key) = key.filter(|_| !seen.contains_key(device.name())) {
                seen.extend(missing.remove(&key).map(|old| (device.name().into(), old)));
            }
        }
    }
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
}

/// When, and under what, a cycle runs.
pub struct CycleContext<'a> {
    pub config: &'a Config,
    pub host: &'a Host,
    pub time: Time,
}

pub fn note(seen: &mut Seen, hardware: &Hardware, context: &CycleContext) {
    if hardware.devices.gap.is_some() {
        return;
    }
    // One that a container has is no rail for now, and must still be missed if it fails.
    for device in hardware.devices.iter().filter(|device| !hardware.is_lent(device.name())) {
        note_device(seen, hardware, device, context);
    }
    if let Some(name) = context.host.own_name() {
        seen.values_mut().for_each(|device| device.host = Some(name.clone()));
    }
    // Beside a physical function, virtual ones come and go with guests and containers.
    let has_physical = hardware.usable().any(|device| !is_virtual(device));
    seen.retain(|key, old| {
        let is_passing = has_physical && old.virtual_function && hardware.device(key).is_none();
        !(is_passing || old.ports.is_empty() && old.former_ports.is_empty())
    });
}

fn is_virtual(device: &Device) -> bool {
    device.sysfs.virtual_function || device.wiring.subfunction
}

fn note_device(seen: &mut Seen, hardware: &Hardware, device: &Device, context: &CycleContext) {
    let sysfs = &device.sysfs;
    // Azure takes such a function away to service the host.
    let may_go = device.wiring.ports.values().flat_map(|it| &it.netdev).any(|it| it.behind_netvsc);
    if may_go || !(seen.contains_key(device.name()) || device.usable) {
        seen.remove(device.name());
        return;
    }
    let new = SeenDevice { unconfirmed: true, ..SeenDevice::default() };
    let entry = seen.entry(sysfs.name.clone()).or_insert(new);
    entry.unconfirmed &= device.doubt.is_some();
    (entry.node_guid, entry.pci_address) = (sysfs.node_guid.clone(), address(device).cloned());
    entry.virtual_function = is_virtual(device);
    let rail =
        |number: u32| hardware.rails.iter().find(|it| it.device == sysfs.name && it.port == number);
    // A replacement card may have fewer ports, and an active port may have turned out to be no rail.
    // One that is down, or that the configuration leaves out, may have been dropped by mistake.
    let may_return = |number: u32| {
        let port = sysfs.ports.iter().find(|port| port.number == number);
        port.is_some_and(|port| !port.is_active() || context.lists_rails())
    };
    entry.ports.append(&mut entry.former_ports);
    (entry.ports, entry.former_ports) =
        entry.ports.iter().partition(|(number, _)| rail(**number).is_some());
    entry.former_ports.retain(|&number, _| may_return(number));
    entry
        .rails
        .retain(|number, _| rail(*number).is_some() || entry.former_ports.contains_key(number));
    for port in &sysfs.ports {
        let Some(rail) = rail(port.number) else { continue };
        if rail.active {
            entry.ports.insert(port.number, port.is_infiniband());
            let new = SeenRail { since: context.time.wall, ..SeenRail::default() };
            let record = entry.rails.entry(port.number).or_insert(new);
            record.guessed = rail.basis == Basis::Guessed;
            record.rate_gbps = port.rate_gbps.into_iter().chain(record.rate_gbps).reduce(f64::max);
            note_address(record, rail, context);
        }
        if let Some(record) = entry.rails.get_mut(&port.number) {
            note_flaps(record, rail, context);
        }
    }
}

fn note_address(record: &mut SeenRail, rail: &Rail, context: &CycleContext) {
    // A container's interface may have the name of one of the host's, which netlink then does not confirm.
    let is_the_hosts = |gid: &&Gid| gid.netdev == rail.netdev || gid.prefix_length.is_some();
    let Some(gid) = rail.routable_gid().filter(is_the_hosts) else { return };
    let boot_id = context.host.boot_id.for_display();
    let is_ours = record.boot_id.as_ref() == boot_id && !context.is_booting();
    match record.gid.as_mut().filter(|old| is_ours && old.is_ipv4()) {
        Some(old) if gid.is_ipv4() => *old = Gid { index: old.index.min(gid.index), ..gid.clone() },
        // An IPv6 address does not make up for the IPv4 one.
        Some(_) => {}
        None => (record.gid, record.boot_id) = (Some(gid.clone()), boot_id.cloned()),
    }
}

fn note_flaps(record: &mut SeenRail, rail: &Rail, context: &CycleContext) {
    // Links go up and down as they are set up.
    let new = if context.is_booting() { 0 } else { rail.new_flaps.min(Links::MAX_FLAPS) };
    record.flaps.extend((0..new).map(|_| context.time.wall));
    record.flaps.drain(..record.flaps.len().saturating_sub(Links::MAX_FLAPS as usize));
}

impl CycleContext<'_> {
    fn lists_rails(&self) -> bool {
        let class = self.host.own_name().and_then(|name| self.config.class_of(name));
        self.config.listed_rails(class).is_some()
    }

    fn is_booting(&self) -> bool {
        self.host.uptime_seconds.is_known_to(|&it| it < self.config.boot_grace.as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use rdma_health_probes::devices::{self, Pci, Port};

    use super::*;
    use crate::node::facts::reading::Partial;

    /// Each boot is a list of `NAME:ADDRESS`. An address that begins with v is a virtual function's.
    fn after(boots: &[&str]) -> String {
        let (mut seen, config) = (Seen::new(), Config::default());
        let host = crate::node::rules::tests::bare_host().facts.host;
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
            let devices: Vec<Device> = boot.split_whitespace().map(device).collect();
            let rail = |it: &Device| Rail {
                device: it.name().into(),
                port: 1,
                active: true,
                ..Rail::default()
            };
            let rails = devices.iter().map(rail).collect();
            let hardware =
                Hardware { devices: Partial::whole(devices), rails, ..Hardware::default() };
            recognise(&mut seen, &hardware);
            note(
                &mut seen,
                &hardware,
                &CycleContext { config: &config, host: &host, time: Time::default() },
            );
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
