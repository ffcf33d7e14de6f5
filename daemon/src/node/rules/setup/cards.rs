//! Hardware that is missing in silence: jobs start, and do without it.

use std::cmp::Reverse;

use itertools::Itertools;
use rdma_health_probes::devices::{Port, card};
use rdma_health_probes::pci::{Binding, Function, Kind};

use super::Outcome;
use crate::node::facts::Device;
use crate::node::libraries::Libraries;
use crate::node::rules::{Case, fix, ports};
use crate::report::rail::Basis;
use crate::report::{Code, Evidence, Finding, Fix, Severity};
use crate::text;
use crate::units::hostlist;

/// Parts of the names of the drivers that hand a function to a guest or to one program.
const HANDING_ON: [&str; 4] = ["vfio", "stub", "pciback", "uio"];
/// The drivers that leave the RDMA device to a second module, and that module.
const RDMA_MODULES: [(&str, &str); 5] = [
    ("mlx5_core", "mlx5_ib"),
    ("mlx4_core", "mlx4_ib"),
    ("bnxt_en", "bnxt_re"),
    ("ice", "irdma"),
    ("ionic", "ionic_rdma"),
];
const NO_GUID: &str = "0000:0000:0000:0000";

/// Whether the configuration says which ports jobs need. Other rules then report a missing one.
fn has_stated_rails(case: &Case) -> bool {
    case.config.listed_rails(case.node.class).is_some()
        || case.node.class.is_some_and(|class| class.required_ports() > 0)
}

fn card_of(device: &Device) -> &str {
    device.pci_address().map_or(device.name(), card)
}

pub fn without_device<'a>(case: &Case<'a>) -> Outcome<'a> {
    let (setup, hardware) = (&case.facts.setup, case.hardware);
    let Some(all) = setup.functions.optional()? else { return Ok(Vec::new()) };
    if let Some(gap) = &setup.unlisted.gap {
        return Err(gap);
    }
    let is_ethernet = |function: &Function, binding: &Binding| {
        function.kind == Kind::Ethernet
            || (function.kind == Kind::EitherLayer && binding.has_interface)
    };
    let is_missing = |(function, binding): &&(Function, Binding)| {
        let mut drivers = binding.driver.iter().chain(&binding.reserved_for);
        let is_handed_on = drivers.any(|name| HANDING_ON.iter().any(|it| name.contains(it)));
        // The functions of a bond share one RDMA device: mlx5's lag.c.
        let shares_one = is_ethernet(function, binding)
            && binding.driver.is_some()
            && (hardware.devices.iter().any(|it| card_of(it) == card(&function.address))
                || (binding.has_master && !hardware.devices.is_empty()));
        let is_reported_gone =
            hardware.seen.values().any(|it| it.pci_address.as_ref() == Some(&function.address));
        !(binding.has_rdma_device || is_handed_on || shares_one || is_reported_gone)
    };
    let missing = setup.unlisted.iter().filter(is_missing).collect_vec();
    let fabric = missing.iter().filter(|(function, binding)| !is_ethernet(function, binding));
    let fabric_cards = fabric.map(|(function, _)| card(&function.address)).unique().count();
    let rail_cards = hardware.usable().map(card_of).unique().count();
    // GPU servers have Mellanox's Ethernet cards for RoCE, and many other hosts only for TCP.
    let needs_roce = hardware.devices.is_empty()
        && hardware.left_out.is_empty()
        && case.facts.host.gpu().is_true()
        && setup.is_guest.optional()? == Some(&false);
    let harms = |(function, binding): &&(Function, Binding)| {
        let is_like_rails = hardware.has_rail_like(function, all);
        !has_stated_rails(case)
            && match is_ethernet(function, binding) {
                // An Ethernet card that works may have its RDMA turned off on purpose.
                true => needs_roce || (is_like_rails && binding.driver.is_none()),
                false => is_like_rails || fabric_cards >= rail_cards,
            }
    };
    let (harmful, harmless): (Vec<_>, Vec<_>) = missing.iter().copied().partition(harms);
    // Beside working rails, a card of another model without RDMA is nothing to mention.
    let is_notable = |(function, binding): &&(Function, Binding)| {
        rail_cards == 0 || !is_ethernet(function, binding) || hardware.has_rail_like(function, all)
    };
    let harmless = harmless.into_iter().filter(is_notable).collect_vec();
    let findings = [(harmful, Severity::Warn), (harmless, Severity::Info)];
    Ok(findings.into_iter().filter_map(|(all, severity)| deviceless(&all, severity)).collect())
}

fn deviceless(all: &[&(Function, Binding)], severity: Severity) -> Option<Finding> {
    let (first, _) = all.first()?;
    let subject = match all.len() {
        1 => format!("The card at {} is on the PCI bus, but has", first.address),
        count => {
            format!("{count} functions, from {} on, are on the PCI bus, but have", first.address)
        }
    };
    let harm = match severity {
        Severity::Info => "That may be on purpose.",
        _ => "Jobs run on fewer rails, or over TCP.",
    };
    let evidence = all.iter().map(|(Function { address, vendor, id, .. }, binding)| {
        let driver = binding.driver.as_deref().unwrap_or("no driver");
        Evidence::new(format!("{address} [{vendor:04x}:{id:04x}]"), format!("bound to {driver}"))
    });
    let look = Fix::advice(format!(
        "`dmesg | grep {}` shows why its driver gave up, such as for its firmware. If jobs do not \
         use it, list the rails in the configuration.",
        first.address
    ));
    let drivers = all.iter().filter_map(|(_, binding)| binding.driver.as_deref());
    let module = drivers.filter_map(|it| RDMA_MODULES.iter().find(|known| known.0 == it)).next();
    let fix = match module {
        Some((_, module)) => {
            fix::load_module(module).and(Fix::advice("If that makes no device:")).and(look)
        }
        None => look,
    };
    let finding =
        Finding::new(Code::CardWithoutDevice, format!("{subject} no RDMA device. {harm}"));
    Some(finding.at_most(severity).with_evidence(evidence).with_fix(fix))
}

/// Finds ports that were never seen active, on cards of the rails' own model. Cards are compared by
/// how many of their ports are in use, so a second port that no card has cabled does not count.
pub fn down<'a>(case: &Case<'a>) -> Outcome<'a> {
    let hardware = case.hardware;
    if has_stated_rails(case) {
        return Ok(Vec::new());
    }
    let libraries = Libraries::new(&hardware.library_files);
    let model = |(device, port): &(&'a Device, &'a Port)| {
        (device.sysfs.chip(), &device.sysfs.board_id, &port.link_layer)
    };
    let is_unused = |(device, port): &(&Device, &Port)| {
        let mut others = hardware.other_ports.iter();
        !port.is_active()
            && others.any(|it| it.is_fit && it.device == device.name() && it.port == port.number)
    };
    let is_wanted = |(device, port): &(&Device, &Port)| {
        device.doubt.is_none()
            && libraries.selections().all(|it| it.takes(device.name(), port.number))
    };
    let is_physical = |(device, _): &(&Device, &Port)| {
        let is_for_jobs = !device.management && !device.wiring.sub_device;
        is_for_jobs && !device.is_virtual() && !device.sysfs.is_software()
    };
    let rails = hardware.active_rails().filter(|rail| rail.basis != Basis::Guessed);
    let mut findings = Vec::new();
    for wanted in rails.filter_map(|rail| hardware.port_of(rail)).map(|it| model(&it)).unique() {
        let like = hardware.devices.ports().filter(is_physical).filter(|it| model(it) == wanted);
        let cards = like.into_group_map_by(|(device, _)| card_of(device));
        let in_use = |ports: &Vec<_>| ports.iter().filter(|it| !is_unused(it)).count();
        let counts = cards.values().map(in_use).filter(|&count| count > 0).counts();
        let usual = counts.into_iter().max_by_key(|&(ports, cards)| (cards, Reverse(ports)));
        let Some((usual, whole)) = usual else { continue };
        let short = cards.values().filter(|ports| in_use(ports) < usual);
        let down = short.flatten().copied().filter(is_unused).filter(is_wanted);
        let down = down.sorted_by_key(|(device, port)| (device.name(), port.number)).collect_vec();
        let Some(&(first, first_port)) = down.first() else { continue };
        // Many sites cable half of their cards or one for each GPU, and leave a spare set down.
        let gpus = case.facts.setup.gpus.optional()?.map_or(0, Vec::len);
        let is_odd = down.iter().map(|(it, _)| card_of(it)).unique().count() < whole
            && gpus != whole * usual
            && down.iter().any(|(device, port)| ports::set_down(device, port).is_none());
        let summary = format!(
            "No link is active on {}, unlike on {} of the same model. {}",
            hostlist::fold(down.iter().map(|(device, _)| device.name()).dedup()),
            text::count(whole, "card"),
            if is_odd { "Jobs run on fewer rails." } else { "That may be on purpose." }
        );
        let finding = Finding::new(Code::CardDown, summary)
            .at_most(Severity::warn_if(is_odd))
            .for_device(first.name())
            .for_port(first_port.number)
            .with_evidence(down.iter().map(|(device, port)| ports::state(device, port)));
        let otherwise = "If it is a spare, list the rails in the configuration.";
        findings.push(ports::with_link_fix(finding, down, otherwise));
    }
    Ok(findings)
}

/// mlx5 makes a virtual function without GUIDs, and no subnet manager activates such a port. Many
/// sites assign them only when a guest or a pod takes the function.
pub fn without_guid<'a>(case: &Case<'a>) -> Outcome<'a> {
    let hardware = case.hardware;
    let lacks_one = |device: &&Device| {
        device.sysfs.node_guid.as_deref() == Some(NO_GUID)
            && !device.management
            && device.sysfs.ports.iter().any(|port| port.is_infiniband() && !port.is_active())
    };
    let all = hardware.devices.iter().filter(lacks_one).collect_vec();
    let Some(first) = all.first() else { return Ok(Vec::new()) };
    let is_rail = |it: &&Device| hardware.rails.iter().any(|rail| rail.device == it.name());
    let summary = format!(
        "No GUID is set on {}. A virtual function stays down on InfiniBand until it has one.",
        hostlist::fold(all.iter().map(|device| device.name()))
    );
    let advice = "Unless a CNI plugin or a hypervisor assigns them later, run `ip link set dev PF vf N \
                  node_guid GUID port_guid GUID` on the physical host, with a GUID of its own for each \
                  function. Then bind the function to its driver again.";
    let finding = Finding::new(Code::GuidMissing, summary).for_device(first.name());
    Ok(vec![finding.at_most(Severity::warn_if(all.iter().any(is_rail))).with_advice(advice)])
}
