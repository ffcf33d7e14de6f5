//! What lies between each rail's card, the processor and the GPUs.

use rdma_health_probes::pcie;
use rdma_health_probes::reader::{Request, or_ask};

use crate::node::collect::timed_reader::TimedReader;
use crate::node::facts::{Hardware, Redirect};

/// All this only adds warnings, so what cannot be read is noted among the sources and passed over.
pub fn read_pcie(reader: &mut TimedReader, hardware: &mut Hardware) {
    let sources = reader.sources();
    let mut gpus = None;
    for device in hardware.devices.iter_mut().filter(|it| it.usable && it.sysfs.pci.is_some()) {
        let name = device.name().to_owned();
        let above =
            sources.read_part("pcie", device.name(), move |it| pcie::above(&it.sysfs, &name));
        let Some((way, links)) = above.for_display().filter(|(_, links)| !links.is_empty()) else {
            continue;
        };
        let is_guest =
            sources.read_seldom("pcie", "guest", (), |roots, _| pcie::is_virtual_machine(roots));
        if !is_guest.is_known_to(|is_guest| !is_guest) {
            return;
        }
        device.upper_links.clone_from(links);
        let gpus = gpus.get_or_insert_with(|| sources.read_part("pcie", "gpus", pcie::gpus));
        let Some((gpu, bridges)) = gpus.for_display().and_then(|gpus| between(way, gpus)) else {
            continue;
        };
        let redirects = |bridge: &String| {
            let owned = bridge.clone();
            let answer = sources.read_seldom("acs", bridge, (), move |roots, _| {
                let request = || Request::Redirects { bridge: owned.clone() };
                or_ask(pcie::redirects(&roots.sysfs, &owned), roots, request)
            });
            device.has_unread_bridge |= answer.fault().is_some();
            answer.is_true()
        };
        let bridges: Vec<String> = bridges.into_iter().filter(redirects).collect();
        device.redirect = (!bridges.is_empty()).then_some(Redirect { gpu, bridges });
    }
}

/// A GPU that is nearest to a card, and the bridges between the card and all that are as near. Where
/// they meet in the processor, their traffic goes there anyway.
fn between(card: &[String], gpus: &[Vec<String>]) -> Option<(String, Vec<String>)> {
    let shared = |gpu: &&Vec<String>| gpu.iter().zip(card).take_while(|(a, b)| a == b).count();
    // The root port and a switch's upstream port.
    let nearest = gpus.iter().map(|gpu| shared(&gpu)).max().filter(|&count| count >= 2)?;
    let near: Vec<&[String]> =
        gpus.iter().filter(|gpu| shared(gpu) == nearest).map(|it| &it[..]).collect();
    let branches =
        near.iter().copied().chain([card]).filter_map(|way| way.get(nearest..way.len() - 1));
    let bridges = std::collections::BTreeSet::from_iter(branches.flatten().cloned());
    Some((near.first()?.last()?.clone(), bridges.into_iter().collect()))
}
