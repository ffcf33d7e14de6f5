//! Rails that are down or gone. A port that was never active, and that nothing asks for, is no fault.

use rdma_health_probes::devices::Port;

use super::{Case, unknown};
use crate::node::facts::seen::{SeenDevice, last_name};
use crate::node::facts::{Device, Hardware, awaits_manager};
use crate::report::rail::{Basis, OtherPort, Rail};
use crate::report::{Code, Evidence, Finding, Fix, Severity};
use crate::text::{self, shell_word};

const CHECK_LINK: &str = "Check the cable, the switch port and the network interface.";

const LIST_RAILS: &str = "If jobs do not use it, list the rails in the configuration.";

pub fn accept(key: &str) -> String {
    format!("If it is meant, run `rdma-health forget {}`.", shell_word(key))
}

fn state(device: &Device, port: &Port) -> Evidence {
    let words = [&port.state, &port.physical_state].into_iter().flatten().map(String::as_str);
    let source = format!("{} port {}", device.name(), port.number);
    Evidence::new(source, words.collect::<Vec<_>>().join(", ")).expecting("active")
}

/// There are rails, and none is active or waits for a subnet manager. One finding says that of all.
fn has_no_link(hardware: &Hardware) -> bool {
    hardware.devices.gap.is_none()
        && hardware.ports().next().is_some()
        && !hardware.ports().any(|(_, port)| port.is_active() || awaits_manager(port))
}

/// For a failure that holds only if no other port serves, when some could not be read.
fn unless_others_may_serve(case: &Case, finding: Finding) -> Finding {
    let unread = case.node.facts.hardware.devices.gap.as_ref();
    finding.unless_in_doubt(
        unread.map(|why| format!("Whether another port serves is unknown: {why}.")),
    )
}

/// Whether a lost port was surely for jobs. A record from before there were rails knows that of InfiniBand alone.
fn was_for_jobs(seen: &SeenDevice, number: u32) -> bool {
    seen.rails.get(&number).map_or(seen.ports.get(&number) == Some(&true), |rail| !rail.guessed)
}

/// Grades the loss of a port. Beside others, one that is not surely for jobs may be for storage or management.
pub fn as_loss(case: &Case, finding: Finding, is_for_jobs: bool) -> Finding {
    let finding = match case.fail_if_used(is_for_jobs) == Severity::Fail {
        true => finding,
        false if case.node.facts.hardware.active_ports().next().is_some() => {
            finding.at_most(Severity::Warn)
        }
        false => unless_others_may_serve(case, finding),
    };
    case.hardware_fault(finding)
}

fn no_manager(device: &Device, port: &Port) -> Finding {
    let summary = format!(
        "{} port {} has a link, but no subnet manager has activated it.",
        device.name(),
        port.number
    );
    let advice = "Start a subnet manager on that fabric (opensm, or the switch's own); `sminfo` shows whether one answers.";
    Finding::new(Code::NoSubnetManager, summary)
        .with_evidence([state(device, port)])
        .with_fix(Fix::advice(advice))
}

/// The host's inactive ports. If no rail has a link, [`none_active`] speaks for all rails at once.
pub fn down_on_host(case: &Case) -> Vec<Finding> {
    let mut findings = if has_no_link(case.hardware) { Vec::new() } else { down(case) };
    findings.extend(case.hardware.other_ports.iter().filter_map(|it| inactive_non_rail(case, it)));
    findings
}

/// One finding for each rail that is not active.
pub fn down(case: &Case) -> Vec<Finding> {
    let hardware = &case.node.facts.hardware;
    let none_active = hardware.active_ports().next().is_none();
    let mut findings = Vec::new();
    for rail in hardware.rails.iter().filter(|rail| !rail.active) {
        let Some((device, port)) = hardware
            .port(&rail.device, rail.port)
            .filter(|(_, port)| port.state.is_some() && !port.is_active())
        else {
            continue;
        };
        let (name, number) = (device.name(), port.number);
        let seen = hardware.seen.get(name).filter(|seen| seen.ports.contains_key(&number));
        let finding = match (awaits_manager(port), seen) {
            (true, Some(_)) => as_loss(case, no_manager(device, port), true),
            (true, None) if none_active => as_loss(case, no_manager(device, port), false),
            (true, None) => never_up(case, rail, no_manager(device, port)),
            (false, Some(seen)) => {
                let finding = Finding::new(
                    Code::PortLost,
                    format!("{name} port {number} was active earlier, and is not now."),
                )
                .with_evidence([state(device, port)])
                .with_fix(Fix::advice(format!("{CHECK_LINK} {}", accept(name))));
                as_loss(
                    case,
                    finding,
                    was_for_jobs(seen, number) || rail.basis == Basis::Configured,
                )
            }
            (false, None) => {
                let summary = format!(
                    "{name} port {number} is not active. It is taken for a rail, since {}.",
                    rail.why
                );
                let fix = Fix::advice(format!("{CHECK_LINK} {LIST_RAILS}"));
                never_up(
                    case,
                    rail,
                    Finding::new(Code::RailDown, summary)
                        .with_evidence([state(device, port)])
                        .with_fix(fix),
                )
            }
        };
        findings.push(finding.for_rail(rail));
    }
    findings
}

pub fn gone(case: &Case) -> Vec<Finding> {
    let hardware = case.hardware;
    let is_gone = |key: &str| {
        hardware.devices.gap.is_none() && hardware.device(key).is_none() && !hardware.is_lent(key)
    };
    let gone = hardware.seen.iter().filter(|(key, _)| is_gone(key));
    gone.map(|(key, seen)| gone_device(case, key, seen)).collect()
}

/// Only the admin's word makes it sure that a port is meant to be up.
fn never_up(case: &Case, rail: &Rail, finding: Finding) -> Finding {
    as_loss(case, finding.at_most(case.fail_if_used(rail.basis == Basis::Configured)), true)
}

fn inactive_non_rail(case: &Case, other: &OtherPort) -> Option<Finding> {
    let (device, port) =
        case.node.facts.hardware.port(&other.device, other.port).filter(|_| other.is_fit)?;
    let finding = match (awaits_manager(port), other.may_be_fabric) {
        (true, false) => no_manager(device, port).at_most(Severity::Info),
        (true, true) => no_manager(device, port).at_most(Severity::Warn),
        (false, true) => {
            let summary = format!(
                "{} port {} is not active. It may be a spare, or the fabric that jobs should use instead of Ethernet.",
                other.device, other.port
            );
            let fix = Fix::advice(format!("{CHECK_LINK} {LIST_RAILS}"));
            Finding::new(Code::RailDown, summary)
                .at_most(Severity::Warn)
                .with_evidence([state(device, port)])
                .with_fix(fix)
        }
        (false, false) => return None,
    };
    Some(finding.for_device(&other.device).for_port(other.port))
}

fn gone_device(case: &Case, key: &str, seen: &SeenDevice) -> Finding {
    let hardware = &case.node.facts.hardware;
    let mut summary = format!("{key} had an active port earlier, and is gone.");
    if key != last_name(key) {
        summary += " Another device has its name now.";
    }
    let advice = format!(
        "Look for it in `lspci` and in the kernel log; it may need a reboot. {}",
        accept(key)
    );
    let finding = Finding::new(Code::DeviceGone, summary)
        .for_device(key)
        .with_evidence(
            seen.pci_address.iter().map(|address| Evidence::new("its PCI address", address)),
        )
        .with_fix(Fix::advice(advice));
    let moved = hardware
        .lent
        .gap
        .as_ref()
        .map(|why| format!("Whether a container has it is unknown: {why}."));
    let unseen = (hardware.is_containers_view && hardware.namespaces_exclusive)
        .then(|| "This container sees only the devices of its own network namespace.".into());
    as_loss(case, finding, seen.ports.keys().any(|&number| was_for_jobs(seen, number)))
        .unless_in_doubt(moved.or(unseen))
}

pub fn required(case: &Case) -> Vec<Finding> {
    let hardware = &case.node.facts.hardware;
    if hardware.devices.gap.is_some() {
        return Vec::new();
    }
    of_class(case).into_iter().chain(unmatched(case)).collect()
}

/// The same list may serve hosts with fewer cards, so this only warns. A class's `active_ports` fails.
fn unmatched(case: &Case) -> Option<Finding> {
    let (hardware, listed) =
        (&case.node.facts.hardware, case.node.config.listed_rails(case.node.class)?);
    let absent = listed
        .iter()
        .filter(|it| !hardware.rails.iter().any(|rail| it.matches(&rail.device, rail.port)))
        .filter(|it| !lent_rails(hardware).any(|(device, port)| it.matches(device, port)))
        .filter(|it| !hardware.lent.iter().any(|lent| it.matches(&lent.device, 1)));
    let absent = Vec::from_iter(absent.map(|pattern| pattern.written.as_str())).join(", ");
    let summary = format!(
        "The configuration lists {absent} among the rails, and this host has no such port for jobs."
    );
    let fix = Fix::advice("See that `lspci` lists every HCA, or correct `rails`.");
    (!absent.is_empty())
        .then(|| Finding::new(Code::RailDown, summary).at_most(Severity::Warn).with_fix(fix))
}

/// The ports that were active rails when a container took their device.
fn lent_rails(hardware: &Hardware) -> impl Iterator<Item = (&str, u32)> {
    let lent = hardware.seen.iter().filter(|(key, _)| hardware.is_lent(key));
    lent.flat_map(|(key, seen)| seen.ports.keys().map(|&number| (last_name(key), number)))
}

/// Why the host may have this many more rails than it is known to.
fn may_have_lent(hardware: &Hardware, lacking: usize) -> Option<String> {
    let has_physical = hardware.usable().any(|device| !device.sysfs.virtual_function);
    let unseen = hardware.lent.iter().filter(|it| !hardware.seen.contains_key(&it.device));
    let unseen = unseen.filter(|it| !(it.virtual_function && has_physical));
    match &hardware.lent.gap {
        Some(why) => Some(format!("Whether a container has the others is unknown: {why}.")),
        None => (unseen.count() >= lacking)
            .then(|| "Containers have devices that were never seen on the host.".into()),
    }
}

fn inactive(hardware: &Hardware) -> impl Iterator<Item = Evidence> {
    let is_for_jobs = |device: &Device| {
        !device.management && !device.sysfs.virtual_function && !device.wiring.sub_device
    };
    let ports =
        hardware.all_ports().filter(move |(device, port)| is_for_jobs(device) && !port.is_active());
    ports.map(|(device, port)| state(device, port))
}

pub fn none_active(case: &Case) -> Vec<Finding> {
    let hardware = case.hardware;
    if !has_no_link(hardware) {
        return Vec::new();
    }
    let advice = format!(
        "{CHECK_LINK} If these are not the ports that jobs use, list the rails in the configuration."
    );
    let down = hardware.ports().map(|(device, port)| state(device, port));
    let summary = if hardware.all_ports().any(|(_, port)| port.is_active()) {
        "No rail is active. The ports that are, are not for jobs."
    } else {
        "No RDMA port is active."
    };
    // The driver of Intel's server NICs offers RDMA unasked.
    let is_unasked = |rail: &Rail| {
        let driver = hardware.device(&rail.device).and_then(|it| it.sysfs.driver.as_deref());
        rail.basis == Basis::Guessed && matches!(driver, Some("i40e" | "ice"))
    };
    let gravest =
        if hardware.rails.iter().all(is_unasked) { Severity::Warn } else { Severity::Fail };
    let finding = Finding::new(Code::NoActivePort, summary).at_most(gravest).with_evidence(down);
    vec![as_loss(case, finding.with_advice(advice), true)]
}

fn of_class(case: &Case) -> Option<Finding> {
    let (class, hardware) = (case.node.class?, &case.node.facts.hardware);
    let active = hardware.active_ports().count() + lent_rails(hardware).count();
    let needed = class.required_ports();
    let wanted = class.rate_gbps.unwrap_or(0.0);
    let slow: Vec<Evidence> = (hardware.active_ports())
        .filter_map(|(device, port)| {
            let rate = port.rate_gbps.filter(|&rate| rate < wanted)?;
            let source = format!("{} port {}", device.name(), port.number);
            Some(Evidence::new(source, format!("{rate} Gb/s")).expecting(format!("{wanted} Gb/s")))
        })
        .collect();
    let needs = format!("The class {} needs {}", class.name, text::count(needed, "active port"));
    let fast = active - slow.len();
    let finding = if active < needed {
        Finding::new(Code::TooFewActivePorts, format!("{needs}; this node has {active}."))
            .with_evidence(inactive(hardware))
            .unless_in_doubt(may_have_lent(hardware, needed - active))
    } else if fast < needed {
        Finding::new(Code::PortRateLow, format!("{needs} at {wanted} Gb/s; this node has {fast}."))
            .with_evidence(slow)
    } else {
        let doubt = |(device, port): (&Device, &Port)| match (&device.doubt, port.rate_gbps) {
            (_, Some(rate)) if rate < wanted => None,
            (Some(fault), _) => Some(fault.detail.clone()),
            (None, None) if wanted > 0.0 => {
                Some(format!("the rate of {} cannot be read", device.name()))
            }
            _ => None,
        };
        let doubts: Vec<String> = hardware.active_ports().filter_map(doubt).collect();
        let why = doubts.first().filter(|_| fast - doubts.len() < needed)?;
        return Some(unknown::unreadable("Whether the node has the ports of its class", why));
    };
    let advice = format!("{CHECK_LINK} See that `lspci` lists every HCA.");
    Some(case.unless_booting(finding.with_fix(Fix::advice(advice))))
}
