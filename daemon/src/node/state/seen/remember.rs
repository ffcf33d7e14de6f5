//! Matches the devices that are present with those on record, and updates the record. Pure.
//!
//! Names do not tell devices apart. udev renames them, bonding merges two into one, and when a
//! card is missing at boot the next one gets its name.

use rdma_health_probes::devices::card;

use super::CycleContext;
use crate::config::Links;
use crate::node::facts::container::{Lent, is_lent};
use crate::node::facts::seen::{Seen, SeenDevice, SeenRail, last_name};
use crate::node::facts::{Device, Devices};
use crate::report::rail::{Basis, Gid, Rail};

pub fn is_same_card(old: &SeenDevice, new: &Device) -> bool {
    old.pci_address.as_deref() == new.pci_address() && old.node_guid == new.sysfs.node_guid
}

/// Tests of whether a recorded device is a present one, the surest first. The last, by name alone,
/// is for a new card in another slot, or a virtual machine whose addresses change at each start.
const SIGNS: [fn(&str, &SeenDevice, &Device) -> bool; 4] = [
    |key, old, new| last_name(key) == new.name() && is_same_card(old, new),
    |_, old, new| old.node_guid.is_some() && old.node_guid == new.sysfs.node_guid,
    |_, old, new| old.pci_address.is_some() && old.pci_address.as_deref() == new.pci_address(),
    |key, _, new| last_name(key) == new.name(),
];

/// Puts each record under the name that its device has now.
pub fn recognise(seen: &mut Seen, devices: &Devices) {
    // An unreadable device would seem to be missing, and its record might pass to another device.
    if devices.gap.is_some() {
        return;
    }
    let mut missing = std::mem::take(seen);
    for is_same in SIGNS {
        for device in devices.iter() {
            let key =
                missing.iter().find(|(key, old)| is_same(key, old, device)).map(|it| it.0.clone());
            if let Some(key) = key.filter(|_| !seen.contains_key(device.name())) {
                seen.extend(missing.remove(&key).map(|old| (device.name().into(), old)));
            }
        }
    }
    let is_bonded = |old: &SeenDevice| {
        let mut bonds = devices.iter().filter(|device| device.name().contains("bond"));
        let old_card = old.pci_address.as_deref().map(card);
        old_card.is_some() && bonds.any(|bond| bond.pci_address().map(card) == old_card)
    };
    for (key, old) in missing.into_iter().filter(|(_, old)| !is_bonded(old)) {
        let place = old.pci_address.as_ref().or(old.node_guid.as_ref());
        let key = match place.filter(|_| devices.named(&key).is_some()) {
            Some(place) => format!("{key}@{place}"),
            None => key,
        };
        seen.insert(key, old);
    }
}

pub fn note(
    seen: &mut Seen,
    context: &CycleContext,
    devices: &Devices,
    lent: &[Lent],
    rails: &[Rail],
) {
    if devices.gap.is_some() {
        return;
    }
    // Skip devices that containers have taken, so that their records stay as they were.
    for device in devices.iter().filter(|device| !is_lent(lent, device.name())) {
        note_device(seen, rails, device, context);
    }
    if let Some(name) = context.host.own_name() {
        seen.values_mut().for_each(|device| device.host = Some(name.clone()));
    }
    // If a physical function serves jobs, forget vanished virtual ones: guests come and go.
    let has_physical = devices.iter().any(|device| device.usable && !device.is_virtual());
    seen.retain(|key, old| {
        let is_transient = has_physical && old.virtual_function && devices.named(key).is_none();
        !(is_transient || old.ports.is_empty() && old.former_ports.is_empty())
    });
}

fn note_device(seen: &mut Seen, rails: &[Rail], device: &Device, context: &CycleContext) {
    let sysfs = &device.sysfs;
    // Do not record a function behind netvsc: Azure removes it during host maintenance.
    let may_go = device.wiring.ports.values().flat_map(|it| &it.netdev).any(|it| it.behind_netvsc);
    if may_go || !(seen.contains_key(device.name()) || device.usable) {
        seen.remove(device.name());
        return;
    }
    let new = SeenDevice { unconfirmed: true, ..SeenDevice::default() };
    let entry = seen.entry(sysfs.name.clone()).or_insert(new);
    entry.unconfirmed &= device.doubt.is_some();
    entry.node_guid.clone_from(&sysfs.node_guid);
    entry.pci_address = device.pci_address().map(Into::into);
    entry.virtual_function = device.is_virtual();
    let rail = |number: u32| rails.iter().find(|it| it.device == sysfs.name && it.port == number);
    // A port that is no longer a rail is forgotten if it is gone or active. If it is down, or the
    // configuration leaves it out, that may be a mistake, so it is kept among `former_ports`.
    let may_return = |number: u32| {
        let port = sysfs.ports.iter().find(|port| port.number == number);
        port.is_some_and(|port| !port.is_active() || context.listed_rails().is_some())
    };
    entry.ports.append(&mut entry.former_ports);
    (entry.ports, entry.former_ports) =
        entry.ports.iter().partition(|(number, _)| rail(**number).is_some());
    entry.former_ports.retain(|&number, _| may_return(number));
    let former = &entry.former_ports;
    entry.rails.retain(|number, _| rail(*number).is_some() || former.contains_key(number));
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
    // Ignore a GID of a container's interface. Such a GID has no prefix length, since netlink does
    // not find its address on the host.
    let is_the_hosts = |gid: &&Gid| gid.netdev == rail.netdev || gid.prefix_length.is_some();
    let Some(gid) = rail.routable_gid().filter(is_the_hosts) else { return };
    // The recorded address is kept only within one boot, so record none without the boot id.
    let Ok(boot_id) = context.host.boot_id.optional() else { return };
    let is_of_this_boot = record.boot_id.as_ref() == boot_id && !context.is_booting();
    match record.gid.as_mut().filter(|old| is_of_this_boot && old.is_ipv4()) {
        Some(old) if gid.is_ipv4() => *old = Gid { index: old.index.min(gid.index), ..gid.clone() },
        // Only an IPv6 address is left. Keep the IPv4 one on record, so that its loss shows.
        Some(_) => {}
        None => (record.gid, record.boot_id) = (Some(gid.clone()), boot_id.cloned()),
    }
}

fn note_flaps(record: &mut SeenRail, rail: &Rail, context: &CycleContext) {
    // Links go up and down while a boot sets them up, which is no flap.
    let new = if context.is_booting() { 0 } else { rail.new_flaps.min(Links::MAX_FLAPS) };
    record.flaps.extend((0..new).map(|_| context.time.wall));
    record.flaps.drain(..record.flaps.len().saturating_sub(Links::MAX_FLAPS as usize));
}

#[cfg(test)]
mod tests {
    use rdma_health_probes::devices::{self, Pci, Port};

    use super::*;
    use crate::config::Config;
    use crate::node::facts::reading::Reading;
    use crate::node::state::seen::Time;

    /// Records `boots` of `NAME:PCI_ADDRESS` devices. A virtual function's address begins with v.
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
            let rails: Vec<Rail> = devices.iter().map(rail).collect();
            let devices = Devices::whole(devices);
            recognise(&mut seen, &devices);
            let context = CycleContext { config: &config, host: &host, time: Time::default() };
            note(&mut seen, &context, &devices, &[], &rails);
        }
        Vec::from_iter(seen.into_keys()).join(" ")
    }

    #[test]
    fn a_lost_address_is_not_forgotten_while_the_boot_id_is_unreadable() {
        let gid = |address: &str| Gid {
            index: 3,
            address: address.parse().unwrap(),
            roce_version: Some(2),
            netdev: None,
            prefix_length: None,
        };
        let (config, mut host) =
            (Config::default(), crate::node::rules::tests::bare_host().facts.host);
        let mut record = SeenRail::default();
        let unreadable = Reading::Fault(rdma_health_probes::FaultKind::Timeout.because("hung"));
        for (boot_id, address) in
            [(Reading::Value("a".into()), "::ffff:10.0.0.4"), (unreadable, "fd00::4")]
        {
            host.boot_id = boot_id;
            let (transport, gids) =
                (crate::report::rail::Transport::Roce, Some(vec![gid(address)]));
            let context = CycleContext { config: &config, host: &host, time: Time::default() };
            note_address(&mut record, &Rail { transport, gids, ..Rail::default() }, &context);
        }
        assert_eq!(record.gid, Some(gid("::ffff:10.0.0.4")));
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
