//! The rails: which ports they are, how they are addressed, and what the libraries will choose on
//! them. Pure.

mod choose;
pub mod of_job;

use rdma_health_probes::devices::{Port, card};
use rdma_health_probes::wiring::{self, PortWiring};

use crate::config::PortPattern;
use crate::node::facts::container::{Lent, is_lent};
use crate::node::facts::seen::Seen;
use crate::node::facts::{Device, Devices, LibraryFiles, awaits_manager};
use crate::node::libraries::Libraries;
use crate::report::rail::{Gid, OtherPort, PKey, Rail, Transport};
use choose::{Candidate, Decision};

/// `enum rdma_node_type` in Linux's include/rdma/ib_verbs.h.
const IWARP: u32 = 4;
const USNIC: [u32; 2] = [5, 6];

/// The results of the earlier stages that bear on which ports are rails.
#[derive(Clone, Copy)]
pub struct Inventory<'a> {
    pub devices: &'a Devices,
    pub files: &'a LibraryFiles,
    pub seen: &'a Seen,
    pub lent: &'a [Lent],
}

#[derive(Default)]
pub struct Ports {
    pub rails: Vec<Rail>,
    pub others: Vec<OtherPort>,
    /// The devices that would have rails, if the job's container had been given them.
    pub withheld: Vec<String>,
}

/// Sorts the ports into rails and others. `listed` is the configuration's list of rails, if any.
pub fn choose(inventory: Inventory, listed: Option<&[PortPattern]>) -> Ports {
    choose_with(inventory, |name, number| Some(listed?.iter().any(|it| it.matches(name, number))))
}

/// `is_listed` settles whether a port is a rail, or returns `None` to leave that open.
fn choose_with(inventory: Inventory, is_listed: impl Fn(&str, u32) -> Option<bool>) -> Ports {
    let Inventory { devices, files, seen, lent } = inventory;
    let libraries = Libraries::new(files);
    let ports: Vec<(&Device, &Port)> = devices.ports().collect();
    let describe = |&(device, port): &(&Device, &Port)| {
        candidate(inventory, device, port, &libraries, is_listed(device.name(), port.number))
    };
    let mut candidates: Vec<Candidate> = ports.iter().map(describe).collect();
    let serves = |is_virtual: bool| {
        ports.iter().zip(&candidates).any(|((device, _), it)| {
            device.is_virtual() == is_virtual && it.unfit.is_none() && it.is_live()
        })
    };
    // Virtual functions are for guests and containers, unless no physical function serves jobs.
    let has_physical = ports.iter().any(|(device, _)| !device.is_virtual() && !device.management);
    if serves(false) || (has_physical && !serves(true)) {
        for ((device, _), it) in ports.iter().zip(&mut candidates) {
            let is_the_hosts = (it.has_address || it.was_rail) && devices.is_above_switch(device);
            if device.is_virtual() && !is_the_hosts {
                it.passed_over =
                    Some("it is a virtual function or a subfunction, beside a physical one");
            }
        }
    }
    let gone = seen.iter().filter(|(key, _)| devices.named(key).is_none() || is_lent(lent, key));
    let lost = gone.flat_map(|(_, seen)| seen.rails.values()).filter_map(|rail| rail.rate_gbps);
    let decisions = choose::choose(&candidates, lost.reduce(f64::max));

    let mut chosen = Ports::default();
    for (((device, port), candidate), decision) in ports.into_iter().zip(candidates).zip(decisions)
    {
        match decision {
            Decision::Rail { why, basis } => {
                let rail = rail(device, port, candidate.transport, &libraries);
                chosen.rails.push(Rail { why, basis, ..rail });
            }
            Decision::Other { why, may_be_fabric } => {
                let (device, port) = (device.name().into(), port.number);
                let is_fit = candidate.unfit.is_none();
                chosen.others.push(OtherPort { device, port, why, is_fit, may_be_fabric });
            }
        }
    }
    chosen
}

/// Sets each device's `usable`.
pub fn mark_usable(mut devices: Devices, rails: &[Rail]) -> Devices {
    for device in devices.iter_mut() {
        device.usable = rails.iter().any(|rail| rail.active && rail.device == device.sysfs.name);
    }
    devices
}

fn transport(device: &Device, port: &Port) -> Transport {
    match (device.sysfs.driver.as_deref(), port.link_layer.as_deref()) {
        (Some("hfi1" | "hfi2"), _) => Transport::OmniPath,
        (Some("efa"), _) => Transport::Efa,
        (_, Some("infiniband")) => Transport::Infiniband,
        _ if device.wiring.node_type == Some(IWARP) => Transport::Iwarp,
        (_, Some("ethernet")) => Transport::Roce,
        _ => Transport::Other,
    }
}

fn candidate(
    inventory: Inventory,
    device: &Device,
    port: &Port,
    libraries: &Libraries,
    is_configured: Option<bool>,
) -> Candidate {
    let (name, number, sysfs) = (device.name(), port.number, &device.sysfs);
    let wiring = device.port_wiring(number);
    let netdev = wiring.and_then(|it| it.netdev.as_ref());
    let is_lent = is_lent(inventory.lent, name);
    let first = |reasons: &[(bool, &'static str)]| reasons.iter().find(|it| it.0).map(|it| it.1);
    let seen = inventory.seen.get(name);
    let seen_rail = seen.and_then(|it| it.rails.get(&number));
    let left_out_by =
        libraries.selections().map(|it| (!it.takes(name, number)).then_some(it.line.name.as_str()));
    let left_out_by = left_out_by.collect::<Option<Vec<_>>>().filter(|names| !names.is_empty());
    let transport = transport(device, port);
    let mut gids = wiring.into_iter().flat_map(|it| it.gids.iter().flatten());
    // MANA registers a raw-queue device beside each RoCE one. That twin lacks RoCE by design.
    let has_twin = || {
        let mut others = inventory.devices.iter().filter(|it| it.name() != name);
        device.pci_address().is_some() && others.any(|it| it.pci_address() == device.pci_address())
    };
    // A port that is down shows a rate that means nothing.
    let rate = port.rate_gbps.filter(|_| port.is_active());
    let named_by = libraries.selections().find(|it| it.names(name, number));
    let is_usnic = device.wiring.node_type.is_some_and(|it| USNIC.contains(&it));
    // Among the functions behind a Hyper-V guest's netvsc interface, only MANA's do RDMA.
    let accelerates =
        netdev.is_some_and(|it| it.behind_netvsc) && sysfs.driver.as_deref() != Some("mana");
    Candidate {
        may_be_turned_off: device.lacks_roce(number) && !is_lent && !has_twin(),
        unfit: first(&[
            (device.management, "it manages an NVLink switch"),
            (device.wiring.sub_device, "it is a sub-device for subnet management"),
            (is_lent, "its interface is in another network namespace"),
            (device.lacks_roce(number), "it has only raw Ethernet queues, and no RoCE"),
        ]),
        passed_over: first(&[
            (is_usnic, "usNIC has no verbs provider"),
            (
                accelerates,
                "it accelerates a Hyper-V guest's Ethernet, and the cloud may take it away",
            ),
        ]),
        transport,
        card: device.pci_address().map_or(name, card).into(),
        driver: sysfs.driver.clone(),
        model: sysfs.model.clone(),
        pci_id: sysfs.chip().1.map(Into::into),
        board: sysfs.board_id.clone(),
        is_active: port.is_active(),
        is_waiting: awaits_manager(port),
        rate_gbps: rate.into_iter().chain(seen_rail.and_then(|it| it.rate_gbps)).reduce(f64::max),
        netdev_mtu: netdev.and_then(|it| it.mtu),
        has_address: transport == Transport::Roce
            && gids.any(|gid| !gid.address.is_unicast_link_local()),
        // Older releases stored no `rails` in seen.json, so a recorded port now down counts too.
        was_rail: seen_rail.is_some()
            || (!port.is_active() && seen.is_some_and(|it| it.ports.contains_key(&number))),
        is_configured,
        named_by: named_by.map(|it| it.line.name.clone()),
        left_out_by: left_out_by.map(|names| names.join(" and ")),
    }
}

/// The largest of InfiniBand's MTUs that fits a frame with its headers: iboe_get_mtu in Linux's
/// include/rdma/ib_addr.h, and rxe_set_mtu for soft-RoCE.
fn roce_mtu(netdev_mtu: u32, driver: Option<&str>) -> Option<u32> {
    let headers = if driver == Some("rdma_rxe") { 80 } else { 96 };
    [4096, 2048, 1024, 512, 256].into_iter().find(|mtu| mtu + headers <= netdev_mtu)
}

fn rail(device: &Device, port: &Port, transport: Transport, libraries: &Libraries) -> Rail {
    let unread = PortWiring::default();
    let wiring = device.port_wiring(port.number).unwrap_or(&unread);
    let netdev_mtu = wiring.netdev.as_ref().and_then(|it| it.mtu);
    let gid = |gid: &wiring::Gid| Gid {
        index: gid.index,
        address: gid.address,
        roce_version: gid.roce_version.filter(|_| transport == Transport::Roce),
        netdev: gid.netdev.clone(),
        prefix_length: None,
    };
    let pkey = |&(index, key): &(u32, u16)| PKey { index, key };
    let roce_frame = netdev_mtu.filter(|_| transport == Transport::Roce);
    let mut rail = Rail {
        device: device.name().into(),
        port: port.number,
        transport,
        active: port.is_active() && !wiring.raw_only,
        netdev: wiring.netdev.as_ref().map(|it| it.name.clone()),
        netdev_mtu,
        mtu: roce_frame.and_then(|mtu| roce_mtu(mtu, device.sysfs.driver.as_deref())),
        lid: wiring.lid,
        gids: wiring.gids.as_ref().map(|gids| gids.iter().map(gid).collect()),
        pkeys: wiring.pkeys.as_ref().map(|keys| keys.iter().map(pkey).collect()),
        ..Rail::default()
    };
    libraries.predict(&mut rail, device);
    rail
}
