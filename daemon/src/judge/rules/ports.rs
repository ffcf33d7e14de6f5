//! Ports that jobs need. One that was never active, and that no class asks for, is no fault.

use rdma_health_probes::devices::Port;

use super::{Case, unknown};
use crate::judge::codes::{Soften, raise};
use crate::model::facts::{Device, Hardware};
use crate::model::report::{Code, Evidence, Finding, Fix, Severity};
use crate::model::seen::{SeenDevice, last_name};
use crate::model::text::{self, shell_word};

const CHECK_LINK: &str = "Check the cable, the switch port and the network interface.";

fn accept(key: &str) -> String {
    format!("If it is meant, run `rdma-health forget {}`.", shell_word(key))
}

fn state(device: &Device, port: &Port) -> Evidence {
    let words = [&port.state, &port.physical_state].into_iter().flatten().map(String::as_str);
    let source = format!("{} port {}", device.name(), port.number);
    Evidence::new(source, words.collect::<Vec<_>>().join(", ")).expecting("active")
}

fn lacks_manager(port: &Port) -> bool {
    port.is_infiniband() && port.state.as_deref() == Some("init")
}

/// There are ports, and none is active or waits for a subnet manager. One finding says that of all.
fn has_no_link(hardware: &Hardware) -> bool {
    hardware.unread.is_none()
        && hardware.ports().next().is_some()
        && !hardware.ports().any(|(_, port)| port.is_active() || lacks_manager(port))
}

/// For a failure that holds only if no other port serves, when some could not be read.
fn unless_others_may_serve(case: &Case, finding: Finding) -> Finding {
    let unread = case.node.facts.hardware.unread.as_ref();
    finding.unless_in_doubt(
        unread.map(|why| format!("Whether another port serves is unknown: {why}.")),
    )
}

/// Grades the loss of a port. An Ethernet port beside others may as well be for storage or management.
fn as_loss(case: &Case, finding: Finding, infiniband: bool) -> Finding {
    let finding = match infiniband {
        true => finding,
        false if case.node.facts.hardware.active_ports().next().is_some() => {
            finding.at_most(Severity::Warn)
        }
        false => unless_others_may_serve(case, finding),
    };
    case.unless_booting(case.where_jobs_run(finding))
}

fn no_manager(device: &Device, port: &Port) -> Finding {
    let summary = format!(
        "{} port {} has a link, but no subnet manager has activated it.",
        device.name(),
        port.number
    );
    let advice = "Start a subnet manager on that fabric (opensm, or the switch's own); `sminfo` shows whether one answers.";
    raise(Code::NoSubnetManager, summary)
        .with_evidence([state(device, port)])
        .with_fix(Fix::advice(advice))
}

pub fn lost(case: &Case) -> Vec<Finding> {
    let hardware = &case.node.facts.hardware;
    let none_active = hardware.active_ports().next().is_none();
    let is_cut_off = has_no_link(hardware);
    let mut findings = Vec::new();
    for (device, port) in hardware.ports().filter(|(_, port)| port.state.is_some()) {
        let (name, number) = (device.name(), port.number);
        let was_infiniband = hardware.seen.get(name).and_then(|seen| seen.ports.get(&number));
        let finding = match (lacks_manager(port), was_infiniband) {
            _ if port.is_active() && device.usable && port.has_gid == Some(false) => {
                no_gid(case, device, port)
            }
            _ if port.is_active() => continue,
            (true, Some(_)) => as_loss(case, no_manager(device, port), true),
            (true, None) if none_active => as_loss(case, no_manager(device, port), false),
            (true, None) => no_manager(device, port).at_most(Severity::Info),
            (false, Some(&infiniband)) if !is_cut_off => {
                let finding = raise(
                    Code::PortLost,
                    format!("{name} port {number} was active earlier, and is not now."),
                )
                .with_evidence([state(device, port)])
                .with_fix(Fix::advice(format!("{CHECK_LINK} {}", accept(name))));
                as_loss(case, finding, infiniband)
            }
            (false, _) => continue,
        };
        findings.push(finding.for_device(name).for_port(number));
    }
    let missing = hardware.seen.iter().filter(|(key, _)| hardware.device(key).is_none());
    findings.extend(
        missing.filter(|_| hardware.unread.is_none()).map(|(key, seen)| gone(case, key, seen)),
    );
    findings
}

fn no_gid(case: &Case, device: &Device, port: &Port) -> Finding {
    let summary = format!(
        "The RoCE port {} of {} has no GID, so no peer can address it.",
        port.number,
        device.name()
    );
    let finding = raise(Code::RoceGidMissing, summary)
        .with_fix(Fix::advice("Bring its network interface up, and give it an IP address."));
    if case.node.facts.hardware.active_ports().any(|(_, other)| other.has_gid != Some(false)) {
        return finding.at_most(Severity::Warn);
    }
    case.unless_booting(case.where_jobs_run(unless_others_may_serve(case, finding)))
}

fn gone(case: &Case, key: &str, seen: &SeenDevice) -> Finding {
    let hardware = &case.node.facts.hardware;
    let mut summary = format!("{key} had an active port earlier, and is gone.");
    if key != last_name(key) {
        summary += " Another device has its name now.";
    }
    if hardware.namespaces_exclusive {
        summary += " It may have been moved to a container's network namespace.";
    }
    let advice = format!(
        "Look for it in `lspci` and in the kernel log; it may need a reboot. {}",
        accept(key)
    );
    let finding = raise(Code::DeviceGone, summary)
        .at_most(if hardware.namespaces_exclusive { Severity::Info } else { Severity::Fail })
        .for_device(key)
        .with_evidence(
            seen.pci_address.iter().map(|address| Evidence::new("its PCI address", address)),
        )
        .with_fix(Fix::advice(advice));
    let moved = hardware
        .census_unread
        .as_ref()
        .map(|why| format!("Whether a container has it is unknown: {why}."));
    as_loss(case, finding, seen.ports.values().any(|&infiniband| infiniband)).unless_in_doubt(moved)
}

pub fn required(case: &Case) -> Vec<Finding> {
    let hardware = &case.node.facts.hardware;
    if hardware.unread.is_some() {
        return Vec::new();
    }
    no_active_port(case).into_iter().chain(of_class(case)).collect()
}

fn inactive(hardware: &Hardware) -> impl Iterator<Item = Evidence> {
    hardware.ports().filter(|(_, port)| !port.is_active()).map(|(device, port)| state(device, port))
}

fn no_active_port(case: &Case) -> Option<Finding> {
    let hardware = &case.node.facts.hardware;
    let advice = format!(
        "{CHECK_LINK} If this host needs no RDMA, exclude its devices in the configuration."
    );
    let finding =
        raise(Code::NoActivePort, "No RDMA port is active.").with_evidence(inactive(hardware));
    has_no_link(hardware).then(|| as_loss(case, finding.with_fix(Fix::advice(advice)), true))
}

fn of_class(case: &Case) -> Option<Finding> {
    let (class, hardware) = (case.node.class?, &case.node.facts.hardware);
    let (active, needed) = (hardware.active_ports().count(), class.required_ports());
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
        raise(Code::TooFewActivePorts, format!("{needs}; this node has {active}."))
            .with_evidence(inactive(hardware))
    } else if fast < needed {
        raise(Code::PortRateLow, format!("{needs} at {wanted} Gb/s; this node has {fast}."))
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
