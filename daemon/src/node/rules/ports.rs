//! Rails that are down, gone or have RoCE turned off. A port that was never active, and that no
//! setting asks for, is not a fault.

use itertools::Itertools;
use rdma_health_probes::devices::Port;

use super::{Case, unknown};
use crate::node::facts::container::is_lent;
use crate::node::facts::seen::{SeenDevice, last_name};
use crate::node::facts::{Device, Hardware, awaits_manager};
use crate::node::libraries::{Libraries, Library};
use crate::report::rail::{Basis, OtherPort, Rail};
use crate::report::{Code, Evidence, Finding, Fix, Severity};
use crate::text::{self, shell_word};

const CHECK_LINK: &str = "Check the cable, the switch port and the network interface.";

pub fn forget_hint(key: &str) -> String {
    format!("If it is meant, run `rdma-health forget {}`.", shell_word(key))
}

pub fn state(device: &Device, port: &Port) -> Evidence {
    let words = [&port.state, &port.physical_state].into_iter().flatten().join(", ");
    Evidence::new(format!("{} port {}", device.name(), port.number), words).expecting("active")
}

/// The port's interface, if that has been set down.
pub fn set_down<'a>(device: &'a Device, port: &Port) -> Option<&'a str> {
    let wiring = device.port_wiring(port.number).filter(|wiring| wiring.is_set_down)?;
    Some(&wiring.netdev.as_ref()?.name)
}

/// Gives a finding about inactive ports its fix. `otherwise` is a further sentence of advice.
pub fn with_link_fix<'a>(
    finding: Finding,
    ports: impl IntoIterator<Item = (&'a Device, &'a Port)>,
    otherwise: &str,
) -> Finding {
    let interfaces = ports.into_iter().map(|(device, port)| set_down(device, port)).collect_vec();
    let down = interfaces.iter().flatten().unique().collect_vec();
    let (finding, cure) = match down[..] {
        [] => (finding, ""),
        [one] => (finding.adding(format!("The interface {one} is set down.")), "Set it up. "),
        _ => {
            let names = down.iter().join(", ");
            (finding.adding(format!("The interfaces {names} are set down.")), "Set them up. ")
        }
    };
    let check = if interfaces.contains(&None) { &format!("{CHECK_LINK} ") } else { "" };
    let set_up =
        |fix: Fix, name: &&&str| fix.run(format!("ip link set dev {} up", shell_word(name)));
    finding.with_fix(down.iter().fold(Fix::advice(format!("{cure}{check}{otherwise}")), set_up))
}

/// Whether there are rails, and none of them is active or waits for a subnet manager.
fn has_no_link(hardware: &Hardware) -> bool {
    hardware.devices.gap.is_none()
        && hardware.ports().next().is_some()
        && !hardware.ports().any(|(_, port)| port.is_active() || awaits_manager(port))
}

/// Whether a lost port is known to have been for jobs. Records from older releases do not say, so
/// for those only InfiniBand ports are assumed to have been.
fn was_for_jobs(seen: &SeenDevice, number: u32) -> bool {
    seen.rails.get(&number).map_or(seen.ports.get(&number) == Some(&true), |rail| !rail.guessed)
}

/// Grades the loss of a port. A port that is only guessed to be for jobs may serve storage or
/// management, so its loss only warns while another rail is active.
fn as_loss(case: &Case, finding: Finding, is_for_jobs: bool) -> Finding {
    let finding = match case.fail_if_used(is_for_jobs) {
        Severity::Fail => finding,
        _ if case.hardware.active_ports().next().is_some() => finding.at_most(Severity::Warn),
        _ => finding.unless_in_doubt(
            (case.hardware.devices.gap.as_ref())
                .map(|why| format!("Whether another port serves is unknown: {why}.")),
        ),
    };
    case.hardware_fault(finding)
}

/// A finding about one inactive port. `fault` continues a sentence that begins with the port.
fn of_port(code: Code, device: &Device, port: &Port, fault: &str) -> Finding {
    let finding = Finding::new(code, format!("{} port {} {fault}.", device.name(), port.number));
    let finding = finding.for_device(device.name()).for_port(port.number);
    finding.with_evidence([state(device, port)])
}

fn no_manager(device: &Device, port: &Port) -> Finding {
    let fault = "has a link, but no subnet manager has activated it";
    let advice = "Start a subnet manager on that fabric (opensm, or the switch's own); `sminfo` \
                  shows whether one answers.";
    of_port(Code::NoSubnetManager, device, port, fault).with_advice(advice)
}

fn rail_down(device: &Device, port: &Port, why_it_matters: &str) -> Finding {
    let finding =
        of_port(Code::RailDown, device, port, &format!("is not active. {why_it_matters}"));
    with_link_fix(
        finding,
        [(device, port)],
        "If jobs do not use it, list the rails in the configuration.",
    )
}

/// Findings for inactive ports. If no rail has a link, [`none_active`] reports the rails instead.
pub fn down_on_host(case: &Case) -> Vec<Finding> {
    let mut findings = if has_no_link(case.hardware) { Vec::new() } else { down(case) };
    findings.extend(case.hardware.other_ports.iter().filter_map(|it| inactive_non_rail(case, it)));
    findings
}

/// One finding for each rail that is not active.
pub fn down(case: &Case) -> Vec<Finding> {
    let hardware = case.hardware;
    let none_active = hardware.active_ports().next().is_none();
    let of_rail = |rail: &Rail| {
        let (device, port) = (hardware.port_of(rail))
            .filter(|(_, port)| port.state.is_some() && !port.is_active())?;
        let seen = hardware.seen.get(&rail.device).filter(|it| it.ports.contains_key(&rail.port));
        let is_configured = rail.basis == Basis::Configured;
        // A port that was never active fails the node only if the configuration lists it.
        let never_up =
            |it: Finding| case.hardware_fault(it.at_most(case.fail_if_used(is_configured)));
        Some(match (awaits_manager(port), seen) {
            (true, None) if !none_active => never_up(no_manager(device, port)),
            (true, _) => as_loss(case, no_manager(device, port), seen.is_some()),
            (false, Some(seen)) => {
                let fault = "was active earlier, and is not now";
                let finding = of_port(Code::PortLost, device, port, fault);
                let finding = with_link_fix(finding, [(device, port)], &forget_hint(&rail.device));
                as_loss(case, finding, was_for_jobs(seen, rail.port) || is_configured)
            }
            (false, None) => {
                let why = format!("It is taken for a rail, since {}", rail.why);
                never_up(rail_down(device, port, &why))
            }
        })
    };
    hardware.rails.iter().filter(|rail| !rail.active).filter_map(of_rail).collect()
}

pub fn gone(case: &Case) -> Vec<Finding> {
    let hardware = case.hardware;
    let is_gone = |key: &str| hardware.device(key).is_none() && !is_lent(&hardware.lent, key);
    let gone = hardware.seen.iter().filter(|it| hardware.devices.gap.is_none() && is_gone(it.0));
    gone.map(|(key, seen)| gone_device(case, key, seen)).collect()
}

fn inactive_non_rail(case: &Case, other: &OtherPort) -> Option<Finding> {
    let (device, port) =
        case.hardware.devices.port(&other.device, other.port).filter(|_| other.is_fit)?;
    if awaits_manager(port) {
        return Some(no_manager(device, port).at_most(Severity::warn_if(other.may_be_fabric)));
    }
    let why = "It may be a spare, or the fabric that jobs should use instead of Ethernet";
    other.may_be_fabric.then(|| rail_down(device, port, why).at_most(Severity::Warn))
}

fn gone_device(case: &Case, key: &str, seen: &SeenDevice) -> Finding {
    let hardware = case.hardware;
    let mut summary = format!("{key} had an active port earlier, and is gone.");
    if key != last_name(key) {
        summary += " Another device has its name now.";
    }
    let hint = forget_hint(key);
    let advice =
        format!("Look for it in `lspci` and in the kernel log; it may need a reboot. {hint}");
    let address = seen.pci_address.iter().map(|address| Evidence::new("its PCI address", address));
    let finding = Finding::new(Code::DeviceGone, summary)
        .for_device(key)
        .with_evidence(address)
        .with_advice(advice);
    let moved = hardware.lent.gap.as_ref();
    let moved = moved.map(|why| format!("Whether a container has it is unknown: {why}."));
    let unseen = (hardware.is_containers_view && hardware.namespaces_exclusive)
        .then(|| "This container sees only the devices of its own network namespace.".into());
    as_loss(case, finding, seen.ports.keys().any(|&number| was_for_jobs(seen, number)))
        .unless_in_doubt(moved.or(unseen))
}

pub fn required(case: &Case) -> Vec<Finding> {
    if case.hardware.devices.gap.is_some() {
        return Vec::new();
    }
    of_class(case).into_iter().chain(unmatched(case)).collect()
}

/// Entries of the configured `rails` that match no port. This only warns, because one list may
/// serve hosts with fewer cards. A class's `active_ports` makes it a failure.
fn unmatched(case: &Case) -> Option<Finding> {
    let (hardware, listed) = (case.hardware, case.config.listed_rails(case.node.class)?);
    let absent = listed
        .iter()
        .filter(|it| !hardware.rails.iter().any(|rail| it.matches(&rail.device, rail.port)))
        .filter(|it| !lent_rails(hardware).any(|(device, port)| it.matches(device, port)))
        .filter(|it| !hardware.lent.iter().any(|lent| it.matches(&lent.device, 1)));
    let absent = absent.map(|pattern| &pattern.written).join(", ");
    let summary = format!(
        "The configuration lists {absent} among the rails, and this host has no such port for jobs."
    );
    let fix = Fix::advice("See that `lspci` lists every HCA, or correct `rails`.");
    (!absent.is_empty())
        .then(|| Finding::new(Code::RailDown, summary).at_most(Severity::Warn).with_fix(fix))
}

/// The ports that were active rails when a container took their device.
fn lent_rails(hardware: &Hardware) -> impl Iterator<Item = (&str, u32)> {
    let lent = hardware.seen.iter().filter(|(key, _)| is_lent(&hardware.lent, key));
    lent.flat_map(|(key, seen)| seen.ports.keys().map(|&number| (last_name(key), number)))
}

/// If containers may have taken the `lacking` missing rails, returns a sentence that says so.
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
    let ports = hardware
        .devices
        .ports()
        .filter(move |(device, port)| is_for_jobs(device) && !port.is_active());
    ports.map(|(device, port)| state(device, port))
}

pub fn none_active(case: &Case) -> Vec<Finding> {
    let hardware = case.hardware;
    if !has_no_link(hardware) {
        return Vec::new();
    }
    let advice = "If these are not the ports that jobs use, list the rails in the configuration.";
    let down = hardware.ports().map(|(device, port)| state(device, port));
    let summary = if hardware.devices.ports().any(|(_, port)| port.is_active()) {
        "No rail is active. The active ports are not for jobs."
    } else {
        "No RDMA port is active."
    };
    // Intel's NIC drivers enable RDMA by default, so such a port being down only warns.
    let is_unasked = |rail: &Rail| {
        let driver = hardware.device(&rail.device).and_then(|it| it.sysfs.driver.as_deref());
        rail.basis == Basis::Guessed && matches!(driver, Some("i40e" | "ice"))
    };
    let gravest = Severity::fail_if(!hardware.rails.iter().all(is_unasked));
    let finding = Finding::new(Code::NoActivePort, summary).at_most(gravest).with_evidence(down);
    vec![case.hardware_fault(with_link_fix(finding, hardware.ports(), advice))]
}

fn of_class(case: &Case) -> Option<Finding> {
    let (class, hardware) = (case.node.class?, &case.hardware);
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
    Some(case.unless_booting(finding.with_advice(advice)))
}

/// Rails whose link is up, and whose RoCE is turned off.
pub fn roce_off(case: &Case) -> Vec<Finding> {
    let hardware = case.hardware;
    let of_rail = |rail: &Rail| {
        let (device, port) = hardware.port_of(rail)?;
        (port.is_active() && device.lacks_roce(port.number))
            .then(|| without_roce(case, device, rail))
    };
    hardware.rails.iter().filter_map(of_rail).collect()
}

fn without_roce(case: &Case, device: &Device, rail: &Rail) -> Finding {
    let hardware = case.hardware;
    let summary = format!(
        "{rail} has a link but no GID table: its RoCE is turned off. It is taken for a rail, since {}.",
        rail.why
    );
    let finding =
        Finding::new(Code::RoceGidMissing, summary).for_rail(rail).with_fix(turn_roce_on(device));
    // NCCL opens each active port that its setting names, and dies when it asks for the port's GID:
    // net_ib/connect.cc.
    let nccl = Libraries::new(&hardware.library_files).nccl;
    let stops_nccl = nccl.takes(&rail.device, rail.port)
        && nccl.selection.is_some_and(|it| it.names(&rail.device, rail.port));
    let finding = match rail.basis {
        Basis::Configured => finding,
        _ if hardware.record(rail).is_some_and(|it| !it.guessed) => finding,
        Basis::Named if stops_nccl => Library::Nccl.weigh(case, finding),
        Basis::Named => finding.at_most(case.fail_if_used(false)),
        _ => finding.at_most(Severity::Warn),
    };
    case.hardware_fault(finding)
}

/// The commands follow `enable_roce` in Linux's Documentation/networking/devlink/mlx5.rst.
fn turn_roce_on(device: &Device) -> Fix {
    let fix = Fix::advice(format!(
        "Turn RoCE on, and find out what turned it off. A port in switchdev mode has none: name its \
         virtual functions instead. If jobs do not use it, leave it out of the rails. {}",
        forget_hint(device.name())
    ));
    let Some(pci) = device.sysfs.pci.as_ref().filter(|pci| pci.mellanox) else { return fix };
    let handle = shell_word(&format!("pci/{}", pci.address));
    let set =
        format!("devlink dev param set {handle} name enable_roce value true cmode driverinit");
    fix.then_restart(set).then_restart(format!("devlink dev reload {handle}"))
}
