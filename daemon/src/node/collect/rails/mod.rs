//! The rails: which ports they are, how they are addressed, and what the libraries make of them.

mod choose;
mod links;
mod pcie;

use rdma_health_probes::devices::{Port, card};
use rdma_health_probes::library_conf::Line;
use rdma_health_probes::packages::{self, Version};
use rdma_health_probes::wiring::{self, PortWiring, Wanted};
use rdma_health_probes::{Fault, access, library_conf};

use super::timed_reader::TimedReader;
use crate::config::{Class, Config};
use crate::node::facts::reading::Reading;
use crate::node::facts::{Device, Hardware, Host, LibraryFiles};
use crate::node::libraries::{Libraries, Ucx};
use crate::report::rail::{Gid, OtherPort, PKey, Rail, Transport};
use choose::{Candidate, Place};
pub use links::Links;
pub use pcie::read_pcie;

/// `enum rdma_node_type` in Linux's include/rdma/ib_verbs.h.
const IWARP: u32 = 4;
const USNIC: [u32; 2] = [5, 6];

/// Reads the libraries' files and each device's wiring. What is missing of either leaves it unknown
/// which ports are rails.
pub fn read(
    reader: &mut TimedReader,
    config: &Config,
    class: Option<&Class>,
    host: &Host,
    hardware: &mut Hardware,
) {
    if hardware.devices.is_empty() {
        return;
    }
    let flavour = host.nccl_flavour().unwrap_or_default();
    let mut gaps = Vec::from_iter(host.nccl_flavour().err().cloned());
    let mut lines = |reading: Reading<Vec<_>>| match reading {
        Reading::Value(lines) => lines,
        Reading::Absent(_) => Vec::new(),
        Reading::Fault(fault) => {
            gaps.push(fault);
            Vec::new()
        }
    };
    let nccl = lines(reader.sources().read("nccl_conf", move |it| {
        library_conf::read_nccl_file(&it.rootfs, flavour.site_file())
    }));
    let ucx = lines(reader.sources().read("ucx_conf", |it| library_conf::read_ucx(&it.rootfs)));
    let ucx_version = read_ucx_version(reader, hardware, &ucx);
    hardware.library_files = LibraryFiles { nccl, flavour, ucx, ucx_version };
    read_wiring(reader, config, class, hardware, gaps);
}

/// `gaps` are those in the libraries' settings, which `hardware` has by now.
pub fn read_wiring(
    reader: &mut TimedReader,
    config: &Config,
    class: Option<&Class>,
    hardware: &mut Hardware,
    mut gaps: Vec<Fault>,
) {
    let libraries = Libraries::new(&hardware.library_files);
    let Libraries { nccl, ucx, .. } = &libraries;
    let gid_indexes = [Some(nccl.flid_gid_index()), nccl.gid_index(), ucx.gid_index()];
    let wanted = Wanted {
        gid_indexes: gid_indexes.into_iter().flatten().collect(),
        pkey_index: Some(nccl.pkey_index()),
        partition: ucx.partition(),
    };
    // Physical functions come first, since they decide which virtual ones matter.
    let mut order = Vec::from_iter(0..hardware.devices.len());
    order.retain(|&at| !hardware.devices[at].management);
    order.sort_by_key(|&at| hardware.devices[at].sysfs.virtual_function);
    let mut has_physical = false;
    for at in order {
        let device = &hardware.devices[at];
        let is_asked_for = device.sysfs.ports.iter().any(|port| {
            let (name, number) = (device.name(), port.number);
            config.listed_rails(class).into_iter().flatten().any(|it| it.matches(name, number))
                || libraries.selections().any(|it| it.names(name, number))
        });
        // A host may have hundreds of these for its guests.
        if device.sysfs.virtual_function
            && has_physical
            && !is_asked_for
            && !is_above_switch(hardware, device)
        {
            continue;
        }
        let device = &mut hardware.devices[at];
        let (sysfs, wanted) = (device.sysfs.clone(), wanted.clone());
        let read = reader.sources().read_part("wiring", device.name(), move |roots| {
            wiring::read(&roots.sysfs, &sysfs, &wanted)
        });
        let is_omni_path = device.sysfs.driver.as_deref() == Some("hfi1");
        // A saved sysfs says nothing of the /dev of the host that replays it.
        if is_omni_path && reader.roots.sysfs_is_live() == reader.roots.rootfs.is_running() {
            let name = device.name().to_owned();
            let mode = reader
                .sources()
                .read_part("hfi1", device.name(), move |it| access::psm_node_mode(it, &name));
            device.psm_node = mode.into_result().transpose();
        }
        match read {
            Reading::Value(wiring) => device.wiring = wiring,
            Reading::Absent(_) => {}
            Reading::Fault(fault) => gaps.push(fault),
        }
        let serves = |port: &Port| port.is_active() && !device.lacks_roce(port.number);
        has_physical |= !device.sysfs.virtual_function && device.sysfs.ports.iter().any(serves);
    }
    if let Some(gap) = gaps.into_iter().next() {
        for device in hardware.devices.iter_mut() {
            device.doubt.get_or_insert(gap.clone());
        }
        hardware.devices.gap.get_or_insert(gap);
    }
}

/// Whether it is a virtual function whose physical one cannot do RDMA itself, as in switchdev mode:
/// Linux's drivers/infiniband/hw/mlx5/ib_rep.c.
fn is_above_switch(hardware: &Hardware, device: &Device) -> bool {
    let physical = device.sysfs.pci.as_ref().and_then(|pci| pci.physical_function.as_deref());
    let is_it = |other: &&Device| physical.is_some() && address(other) == physical;
    hardware.devices.iter().filter(is_it).any(|other| other.lacks_roce(1))
}

fn address(device: &Device) -> Option<&str> {
    device.sysfs.pci.as_ref().map(|pci| pci.address.as_str())
}

/// Versions differ only in the GID that they take on RoCE, and in how they read a list of devices.
pub fn read_ucx_version(
    reader: &mut TimedReader,
    hardware: &Hardware,
    ucx: &[Line],
) -> Option<Version> {
    let has_ethernet =
        hardware.all_ports().any(|(_, port)| port.link_layer.as_deref() == Some("ethernet"));
    if !has_ethernet && ucx.iter().all(|line| line.name != Ucx::DEVICES) {
        return None;
    }
    let sources = reader.sources();
    let changed = sources.read_part("packages", "time", |it| packages::changed_at(&it.rootfs));
    let version = sources.read_seldom("packages", "ucx", changed, |roots, runner| {
        packages::ucx_version(&roots.rootfs, runner)
    });
    version.for_display().copied()
}

/// Fills in `rails` and `other_ports`, and marks the devices that jobs can use.
pub fn choose(config: &Config, class: Option<&Class>, hardware: &mut Hardware) {
    let listed = config.listed_rails(class);
    choose_with(hardware, |name, number| Some(listed?.iter().any(|it| it.matches(name, number))));
}

/// `is_listed` says whether a port is surely a rail, or surely none.
pub fn choose_with(hardware: &mut Hardware, is_listed: impl Fn(&str, u32) -> Option<bool>) {
    let libraries = Libraries::new(&hardware.library_files);
    let ports: Vec<(&Device, &Port)> = hardware.all_ports().collect();
    let is_virtual = |it: &Device| it.sysfs.virtual_function || it.wiring.subfunction;
    let describe = |&(device, port): &(&Device, &Port)| {
        candidate(hardware, device, port, &libraries, is_listed(device.name(), port.number))
    };
    let mut candidates: Vec<Candidate> = ports.iter().map(describe).collect();
    let serves = |wanted: bool| {
        let mut all = ports.iter().zip(&candidates);
        all.any(|((device, _), it)| {
            is_virtual(device) == wanted && it.unfit.is_none() && (it.is_active || it.was_rail)
        })
    };
    // Virtual functions are for guests and containers, unless they are all that there is.
    let has_physical = ports.iter().any(|(device, _)| !is_virtual(device) && !device.management);
    if serves(false) || (has_physical && !serves(true)) {
        for ((device, _), it) in ports.iter().zip(&mut candidates) {
            let is_the_hosts = (it.has_address || it.was_rail) && is_above_switch(hardware, device);
            if is_virtual(device) && !is_the_hosts {
                it.aside = Some("it is a virtual function or a subfunction, beside a physical one");
            }
        }
    }
    let gone = hardware
        .seen
        .iter()
        .filter(|(key, _)| hardware.device(key).is_none() || hardware.is_lent(key));
    let lost = gone.flat_map(|(_, seen)| seen.rails.values()).filter_map(|rail| rail.rate_gbps);
    let places = choose::choose(&candidates, lost.reduce(f64::max));

    let (mut rails, mut other_ports) = (Vec::new(), Vec::new());
    for (((device, port), candidate), place) in ports.into_iter().zip(candidates).zip(places) {
        match place {
            Place::Rail { why, basis } => {
                let rail = rail(device, port, candidate.transport, &libraries);
                rails.push(Rail { why, basis, ..rail });
            }
            Place::Other { why, may_be_fabric } => {
                let (device, port) = (device.name().into(), port.number);
                let is_fit = candidate.unfit.is_none();
                other_ports.push(OtherPort { device, port, why, is_fit, may_be_fabric });
            }
        }
    }
    for device in hardware.devices.iter_mut() {
        device.usable = rails.iter().any(|rail| rail.active && rail.device == device.sysfs.name);
    }
    (hardware.rails, hardware.other_ports) = (rails, other_ports);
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
    hardware: &Hardware,
    device: &Device,
    port: &Port,
    libraries: &Libraries,
    is_configured: Option<bool>,
) -> Candidate {
    let (name, number, sysfs) = (device.name(), port.number, &device.sysfs);
    let wiring = device.port_wiring(number);
    let netdev = wiring.and_then(|it| it.netdev.as_ref());
    let first = |reasons: &[(bool, &'static str)]| reasons.iter().find(|it| it.0).map(|it| it.1);
    let seen = hardware.seen.get(name);
    let seen_rail = seen.and_then(|it| it.rails.get(&number));
    let left_out_by =
        libraries.selections().map(|it| (!it.takes(name, number)).then_some(it.line.name.as_str()));
    let left_out_by = left_out_by.collect::<Option<Vec<_>>>().filter(|names| !names.is_empty());
    let gids = wiring.into_iter().flat_map(|it| it.gids.iter().flatten());
    // MANA has a device with raw queues beside each one that does RoCE.
    let has_twin = || {
        let mut others = hardware.devices.iter().filter(|it| it.name() != name);
        address(device).is_some() && others.any(|it| address(it) == address(device))
    };
    Candidate {
        may_be_turned_off: device.lacks_roce(number) && !hardware.is_lent(name) && !has_twin(),
        unfit: first(&[
            (device.management, "it manages an NVLink switch"),
            (device.wiring.sub_device, "it is a sub-device for subnet management"),
            (hardware.is_lent(name), "its interface is in another network namespace"),
            (device.lacks_roce(number), "it has raw Ethernet queues alone"),
        ]),
        aside: first(&[
            (
                device.wiring.node_type.is_some_and(|it| USNIC.contains(&it)),
                "usNIC has no verbs provider",
            ),
            // Of those functions only MANA's do RDMA.
            (
                netdev.is_some_and(|it| it.behind_netvsc)
                    && sysfs.driver.as_deref() != Some("mana"),
                "it accelerates a Hyper-V guest's Ethernet, and the cloud may take it away",
            ),
        ]),
        transport: transport(device, port),
        card: sysfs.pci.as_ref().map_or(name, |pci| card(&pci.address)).into(),
        driver: sysfs.driver.clone(),
        model: sysfs.model.clone(),
        pci_id: sysfs.chip().1.map(Into::into),
        board: sysfs.board_id.clone(),
        is_active: port.is_active(),
        is_waiting: crate::node::facts::awaits_manager(port),
        // A port that is down shows a rate that means nothing.
        rate_gbps: port
            .rate_gbps
            .filter(|_| port.is_active())
            .into_iter()
            .chain(seen_rail.and_then(|it| it.rate_gbps))
            .reduce(f64::max),
        netdev_mtu: netdev.and_then(|it| it.mtu),
        has_address: gids.into_iter().any(|gid| !gid.address.is_unicast_link_local())
            && transport(device, port) == Transport::Roce,
        // A record from before there were rails has every port that was active.
        was_rail: seen_rail.is_some()
            || (!port.is_active() && seen.is_some_and(|it| it.ports.contains_key(&number))),
        is_configured,
        named_by: libraries
            .selections()
            .find(|it| it.names(name, number))
            .map(|it| it.line.name.clone()),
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
