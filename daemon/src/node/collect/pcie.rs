//! The PCIe links and bridges between each rail's card, the processor and the GPUs.

use rdma_health_probes::pcie;
use rdma_health_probes::reader::{Request, or_ask};

use super::TimedReader;
use crate::node::facts::reading::{Partial, Reading};
use crate::node::facts::{Devices, Redirect};

/// Sets `upper_links` and `redirect` of each usable device. These lead only to warnings about
/// speed, so a fault shows among the report's sources and leaves no verdict unknown.
pub fn add(reader: &mut TimedReader, mut devices: Devices) -> Devices {
    let sources = reader.sources();
    let mut gpus = None;
    for device in devices.iter_mut().filter(|it| it.usable && it.sysfs.pci.is_some()) {
        let name = device.name().to_owned();
        let above =
            sources.read_part("pcie", device.name(), move |it| pcie::above(&it.sysfs, &name));
        let (path, links) = Partial::from(above).known;
        if links.is_empty() {
            continue;
        }
        // Skip virtual machines: their PCIe tree is made up by the hypervisor.
        let is_guest =
            sources.read_cached("pcie", "guest", (), |roots, _| pcie::is_virtual_machine(roots));
        if is_guest != Reading::Value(false) {
            break;
        }
        device.upper_links = links;
        let gpus = gpus
            .get_or_insert_with(|| Partial::from(sources.read_part("pcie", "gpus", pcie::gpus)));
        let Some((gpu, bridges)) = between(&path, gpus) else { continue };
        let redirects = |bridge: &String| {
            let owned = bridge.clone();
            let answer = sources.read_cached("acs", bridge, (), move |roots, _| {
                let request = || Request::Redirects { bridge: owned.clone() };
                or_ask(pcie::redirects(&roots.sysfs, &owned), roots, request)
            });
            device.has_unread_bridge |= answer.fault().is_some();
            answer.is_true()
        };
        let bridges: Vec<String> = bridges.into_iter().filter(redirects).collect();
        device.redirect = (!bridges.is_empty()).then_some(Redirect { gpu, bridges });
    }
    devices
}

/// One of the GPUs nearest to a card, and the bridges between the card and all of those GPUs. Each
/// argument is a path of PCI addresses from the root port down. `None` if no GPU shares a PCIe
/// switch with the card, since their traffic then passes through the processor anyway.
fn between(card: &[String], gpus: &[Vec<String>]) -> Option<(String, Vec<String>)> {
    let shared = |gpu: &&Vec<String>| gpu.iter().zip(card).take_while(|(a, b)| a == b).count();
    // Devices under one switch share at least the root port and the switch's upstream port.
    let nearest = gpus.iter().map(|gpu| shared(&gpu)).max().filter(|&count| count >= 2)?;
    let near: Vec<&[String]> =
        gpus.iter().filter(|gpu| shared(gpu) == nearest).map(|it| &it[..]).collect();
    let branches =
        near.iter().copied().chain([card]).filter_map(|path| path.get(nearest..path.len() - 1));
    let bridges = std::collections::BTreeSet::from_iter(branches.flatten().cloned());
    Some((near.first()?.last()?.clone(), bridges.into_iter().collect()))
}
