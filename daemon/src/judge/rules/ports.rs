//! Ports that jobs need. One that was never active, and that no class asks for, is no fault.

use rdma_health_probes::devices::Port;

use super::Case;
use crate::model::facts::{Device, SeenDevice};
use crate::model::report::{Code, Evidence, Finding, Fix, Scope, Severity};
use crate::model::text;

const CHECK_LINK: &str = "Check the cable, the switch port and the network interface.";
const ACCEPT: &str = "If it is meant, remove /run/rdma-health/seen.json.";

fn ports<'a>(case: &'a Case) -> impl Iterator<Item = (&'a Device, &'a Port)> {
    let devices = case.node.facts.devices.iter().filter(|device| !device.management);
    devices.flat_map(|device| device.sysfs.ports.iter().map(move |port| (device, port)))
}

fn active_ports<'a>(case: &'a Case) -> impl Iterator<Item = (&'a Device, &'a Port)> {
    ports(case).filter(|(device, port)| device.usable && port.is_active())
}

fn state(device: &Device, port: &Port) -> Evidence {
    let words = [&port.state, &port.physical_state].into_iter().flatten().map(String::as_str);
    Evidence::new(
        format!("{} port {}", device.name(), port.number),
        words.collect::<Vec<_>>().join(", "),
    )
    .expecting("active")
}

fn lacks_manager(port: &Port) -> bool {
    port.is_infiniband() && port.state.as_deref() == Some("init")
}

/// There are ports, and none is active or waits for a subnet manager. One finding says that of all.
fn has_no_link(case: &Case) -> bool {
    case.node.facts.devices_fault.is_none()
        && ports(case).next().is_some()
        && !ports(case).any(|(_, port)| port.is_active() || lacks_manager(port))
}

/// An Ethernet port beside others may as well be for storage or management.
fn loss(case: &Case, infiniband: bool) -> Severity {
    if infiniband || active_ports(case).next().is_none() {
        case.fail_unless_only_submitting()
    } else {
        Severity::Warn
    }
}

fn no_manager(device: &Device, port: &Port, severity: Severity) -> Finding {
    let summary = format!(
        "{} port {} has a link, but no subnet manager has activated it.",
        device.name(),
        port.number
    );
    let advice = "Start a subnet manager on that fabric (opensm, or the switch's own); `sminfo` shows whether one answers.";
    Finding::new(Code::NoSubnetManager, severity, Scope::Node, summary)
        .for_device(device.name())
        .for_port(port.number)
        .with_evidence([state(device, port)])
        .with_fix(Fix::advice(advice))
}

pub fn lost(case: &Case) -> Vec<Finding> {
    let facts = case.node.facts;
    let none_active = active_ports(case).next().is_none();
    let is_cut_off = has_no_link(case);
    let mut findings = Vec::new();
    for (device, port) in ports(case).filter(|(_, port)| port.state.is_some()) {
        let (name, number) = (device.name(), port.number);
        let was_active = facts.seen.get(name).is_some_and(|seen| seen.ports.contains_key(&number));
        findings.push(match (lacks_manager(port), was_active) {
            _ if port.is_active() && device.usable && port.has_gid == Some(false) => {
                no_gid(case, device, port)
            }
            _ if port.is_active() => continue,
            (true, true) => no_manager(device, port, loss(case, true)),
            (true, false) if none_active => {
                case.unless_booting(no_manager(device, port, loss(case, true)))
            }
            (true, false) => no_manager(device, port, Severity::Info),
            (false, true) if is_cut_off => continue,
            (false, true) => {
                let summary = format!("{name} port {number} was active earlier, and is not now.");
                Finding::new(Code::PortLost, loss(case, port.is_infiniband()), Scope::Node, summary)
                    .for_device(name)
                    .for_port(number)
                    .with_evidence([state(device, port)])
                    .with_fix(Fix::advice(format!("{CHECK_LINK} {ACCEPT}")))
            }
            (false, false) => continue,
        });
    }
    if facts.devices_fault.is_none() {
        let is_gone = |name: &String| facts.devices.iter().all(|device| device.name() != name);
        findings.extend(
            facts
                .seen
                .iter()
                .filter(|(name, _)| is_gone(name))
                .map(|(name, seen)| gone(case, name, seen)),
        );
    }
    findings
}

fn no_gid(case: &Case, device: &Device, port: &Port) -> Finding {
    let others_serve = active_ports(case).any(|(_, other)| other.has_gid != Some(false));
    let severity = if others_serve { Severity::Warn } else { case.fail_unless_only_submitting() };
    let summary = format!(
        "The RoCE port {} of {} has no GID, so no peer can address it.",
        port.number,
        device.name()
    );
    let finding = Finding::new(Code::RoceGidMissing, severity, Scope::Node, summary)
        .for_device(device.name())
        .for_port(port.number)
        .with_fix(Fix::advice("Bring its network interface up, and give it an IP address."));
    case.unless_booting(finding)
}

fn gone(case: &Case, name: &str, seen: &SeenDevice) -> Finding {
    let mut summary = format!("{name} had an active port earlier, and is gone.");
    let mut severity = loss(case, seen.ports.values().any(|&infiniband| infiniband));
    if case.node.facts.namespaces_exclusive {
        summary += " It may have been moved to a container's network namespace.";
        severity = Severity::Info;
    }
    let advice =
        format!("Look for it in `lspci` and in the kernel log; it may need a reboot. {ACCEPT}");
    Finding::new(Code::DeviceGone, severity, Scope::Node, summary)
        .for_device(name)
        .with_evidence(
            seen.pci_address.iter().map(|address| Evidence::new("its PCI address", address)),
        )
        .with_fix(Fix::advice(advice))
}

pub fn required(case: &Case) -> Vec<Finding> {
    let facts = case.node.facts;
    if facts.devices_fault.is_some() {
        return Vec::new();
    }
    let active = active_ports(case).count();
    let inactive = || {
        ports(case).filter(|(_, port)| !port.is_active()).map(|(device, port)| state(device, port))
    };
    let mut findings = Vec::new();
    if has_no_link(case) {
        let advice = format!(
            "{CHECK_LINK} If this host needs no RDMA, exclude its devices in the configuration."
        );
        let finding = Finding::new(
            Code::NoActivePort,
            loss(case, true),
            Scope::Node,
            "No RDMA port is active.",
        )
        .with_evidence(inactive())
        .with_fix(Fix::advice(advice));
        findings.push(if facts.seen.is_empty() { case.unless_booting(finding) } else { finding });
    }
    let Some(class) = case.node.class else { return findings };
    let (name, needed) = (&class.name, class.required_ports());
    let slow: Vec<Evidence> = active_ports(case)
        .filter_map(|(device, port)| {
            let (rate, wanted) =
                port.rate_gbps.zip(class.rate_gbps).filter(|(rate, wanted)| rate < wanted)?;
            let source = format!("{} port {}", device.name(), port.number);
            Some(Evidence::new(source, format!("{rate} Gb/s")).expecting(format!("{wanted} Gb/s")))
        })
        .collect();
    let needs = format!("The class {name} needs {}", text::count(needed, "active port"));
    let (code, summary, evidence) = if active < needed {
        (Code::TooFewActivePorts, format!("{needs}; this node has {active}."), inactive().collect())
    } else if let Some(rate) = class.rate_gbps.filter(|_| active - slow.len() < needed) {
        (
            Code::PortRateLow,
            format!("{needs} at {rate} Gb/s; this node has {}.", active - slow.len()),
            slow,
        )
    } else {
        return findings;
    };
    let advice = format!("{CHECK_LINK} See that `lspci` lists every HCA.");
    let finding = Finding::new(code, Severity::Fail, Scope::Node, summary);
    findings
        .push(case.unless_booting(finding.with_evidence(evidence).with_fix(Fix::advice(advice))));
    findings
}
