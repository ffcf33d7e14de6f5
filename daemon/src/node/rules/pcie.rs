//! The PCIe paths from a card to the processor and to its GPU.

use rdma_health_probes::pcie::{ACS_REDIRECT, Link};

use super::{Case, unknown};
use crate::node::facts::Device;
use crate::report::{Code, Evidence, Finding, Fix};
use crate::text::shell_word;

pub fn links(case: &Case) -> Vec<Finding> {
    case.each_device(|device| own_link(device).or_else(|| upper_link(device)))
}

/// Data Direct needs ACS partly on, exactly as rdma-core's rdma_topo sets it.
pub fn redirects(case: &Case) -> Vec<Finding> {
    let findings = case.each_device(acs);
    match case.facts.setup.has_data_direct() {
        Ok(true) => Vec::new(),
        Err(why) if !findings.is_empty() => {
            vec![unknown::unreadable("Whether Data Direct needs the ACS redirect that is on", why)]
        }
        _ => findings,
    }
}

/// Evidence for a width or speed below the maximum. Each pair is the current value and the maximum.
fn shortfalls(width: Option<(u32, u32)>, speed: Option<(f64, f64)>) -> Vec<Evidence> {
    let width = width.filter(|(now, most)| now < most);
    let width = width
        .map(|(now, most)| Evidence::new("width", format!("x{now}")).expecting(format!("x{most}")));
    let speed = speed.filter(|(now, most)| now < most);
    let speed = speed.map(|(now, most)| {
        Evidence::new("speed", format!("{now} GT/s")).expecting(format!("{most} GT/s"))
    });
    width.into_iter().chain(speed).collect()
}

fn own_link(device: &Device) -> Option<Finding> {
    let pci = device.sysfs.pci.as_ref().filter(|_| !device.sysfs.virtual_function)?;
    let evidence = shortfalls(pci.width.zip(pci.max_width), pci.speed.zip(pci.max_speed));
    let name = device.name();
    let summary =
        format!("The PCIe link of {name} is narrower or slower than card and slot allow.");
    let finding = Finding::new(Code::PcieLinkDegraded, summary)
        .with_advice("Reseat the card, and check the slot's settings in the BIOS.");
    (!evidence.is_empty()).then(|| finding.with_evidence(evidence))
}

/// Finds a degraded bottleneck link above the card. See pcie_bandwidth_available in Linux's pci.c.
fn upper_link(device: &Device) -> Option<Finding> {
    let pci = device.sysfs.pci.as_ref()?;
    let now = |link: &Link| f64::from(link.width) * link.speed;
    let own = pci.max_width.zip(pci.max_speed).map(|(width, speed)| f64::from(width) * speed);
    let links = &device.upper_links;
    let best = links.iter().map(|it| f64::from(it.max_width) * it.max_speed).chain(own);
    let best = best.reduce(f64::min)?;
    let link = links.iter().min_by(|a, b| now(a).total_cmp(&now(b))).filter(|it| now(it) < best)?;
    let summary = format!(
        "The PCIe link from {} to {}, between {} and the processor, is narrower or slower than its ends allow.",
        link.below,
        link.above,
        device.name()
    );
    let evidence =
        shortfalls(Some((link.width, link.max_width)), Some((link.speed, link.max_speed)));
    let advice =
        "Reseat the riser or the cable of that PCIe switch, and check the BIOS's settings for it.";
    Some(Finding::new(Code::PcieLinkDegraded, summary).with_evidence(evidence).with_advice(advice))
}

fn acs(device: &Device) -> Option<Finding> {
    let redirect = device.redirect.as_ref()?;
    let summary = format!(
        "ACS redirect sends traffic between {} and the GPU at {} through the processor, so GPUDirect is slow or hangs.",
        device.name(),
        redirect.gpu
    );
    let mut fix = Fix::advice(
        "Turn ACS off in the BIOS, or boot with pci=disable_acs_redir for these bridges. Until the next boot, \
         setpci does it. Not where devices are passed to guests, or the IOMMU translates for them (see iommu=pt).",
    );
    let clear = |bridge: &String| {
        format!("setpci -s {} ECAP_ACS+0x6.w=0000:{ACS_REDIRECT:04x}", shell_word(bridge))
    };
    fix.restart.extend(redirect.bridges.iter().map(clear));
    let evidence =
        redirect.bridges.iter().map(|it| Evidence::new(format!("bridge {it}"), "redirects"));
    Some(Finding::new(Code::AcsRedirect, summary).with_evidence(evidence).with_fix(fix))
}
