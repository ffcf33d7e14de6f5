//! How a job's library would connect on each of its ports.

use std::net::IpAddr;

use ipnet::IpNet;

use super::classes;
use crate::node::facts::seen::last_name;
use crate::node::facts::trial::Trial;
use crate::node::facts::{Access, Facts};
use crate::node::libraries::Libraries;
use crate::preflight::results::{Card, JobPort, Library, Route};
use crate::report::rail::{Choice, Rail, Transport};
use crate::report::{Code, Finding, Severity, Status};

/// The most ports that a rank reports. It is twice as many as NCCL opens at most.
const MAX_PORTS: usize = 64;
/// The most routed networks that a rank reports, for all of its ports together.
const MAX_NETWORKS: usize = 192;
/// A failure with one of these codes leaves an active port without an address to connect with.
const NO_ADDRESS: [Code; 3] = [Code::RoceGidMissing, Code::GidIndexWrong, Code::PkeyUnusable];

/// The job's ports. If a port cannot be tested and no finding says why, one is added to `findings`.
pub fn ports(facts: &Facts, library: Library, findings: &mut Vec<Finding>) -> Vec<JobPort> {
    let hardware = &facts.hardware;
    let libraries = Libraries::new(&hardware.library_files);
    let is_strictly_ordered = libraries.forbids_relaxed_ordering(library);
    let pairing = |transport| libraries.pairing(library, transport);
    let mut ports = Vec::new();
    for rail in &hardware.rails {
        let route =
            route(facts, &libraries, library, rail).filter(|_| !lacks_address(rail, findings));
        let tells_why = |it: &Finding| {
            let is_its = it.device.as_ref().is_none_or(|device| *device == rail.device);
            is_its && matches!(it.status(), Status::Fail | Status::Unknown)
        };
        if route.is_none() && rail.transport != Transport::Iwarp && !findings.iter().any(tells_why)
        {
            let summary = format!(
                "Whether this job can use {} port {} is unknown: no queue pair could be set up as its library would.",
                rail.device, rail.port
            );
            findings.push(Finding::new(Code::SourceUnreadable, summary).for_rail(rail));
        }
        let sysfs = hardware.port_of(rail);
        let card = sysfs.map(|(device, _)| Card::of(&device.sysfs)).unwrap_or_default();
        let pci = sysfs.and_then(|(device, _)| device.sysfs.pci.as_ref());
        let sysfs = sysfs.filter(|(device, _)| !device.sysfs.is_software());
        let rate = sysfs.and_then(|(_, port)| port.rate_gbps).filter(|_| rail.active);
        ports.extend(u8::try_from(rail.port).map(|port| JobPort {
            device: rail.device.clone(),
            port,
            transport: rail.transport,
            library,
            pairing: pairing(rail.transport),
            kernel_index: hardware.device(&rail.device).and_then(|it| it.kernel_index),
            routes: networks(rail).filter(|it| it.len() * hardware.rails.len() <= MAX_NETWORKS),
            netdev: rail.netdev.clone(),
            netdev_mtu: rail.netdev_mtu,
            rate_gbps: rate.map(|it| it as f32),
            pci_address: pci.map(|it| it.address.clone()),
            numa_node: pci.and_then(|it| it.numa_node),
            card,
            is_strictly_ordered,
            route,
        }));
    }
    // Devices that are gone are listed too, unless another device now has the name and would be
    // mistaken for them.
    let gone = hardware.seen.iter().filter(|(key, _)| hardware.device(last_name(key)).is_none());
    for (key, seen) in gone.filter(|_| hardware.devices.gap.is_none()) {
        ports.extend(seen.ports.iter().filter_map(|(&port, &is_infiniband)| {
            let transport = if is_infiniband { Transport::Infiniband } else { Transport::Roce };
            let (device, port) = (last_name(key).into(), port.try_into().ok()?);
            let (pairing, pci_address) = (pairing(transport), seen.pci_address.clone());
            Some(JobPort {
                device,
                port,
                transport,
                library,
                pairing,
                pci_address,
                ..JobPort::default()
            })
        }));
    }
    if ports.len() > MAX_PORTS {
        let summary =
            format!("This job has {} ports, and only {MAX_PORTS} are tested.", ports.len());
        findings.push(Finding::new(Code::SourceUnreadable, summary));
        ports.truncate(MAX_PORTS);
    }
    ports
}

/// The networks that are routed through the rail, with adjacent ones merged.
fn networks(rail: &Rail) -> Option<Vec<(IpAddr, u8)>> {
    let all = rail.routes.as_ref()?.iter().map(|it| it.parse().ok()).collect::<Option<_>>()?;
    Some(IpNet::aggregate(&all).iter().map(|it| (it.addr(), it.prefix_len())).collect())
}

fn lacks_address(rail: &Rail, findings: &[Finding]) -> bool {
    findings.iter().any(|it| {
        // Whether a port that lacks its IP address is tested depends on its peers, so rank 0 decides.
        let is_final = it.severity == Severity::Fail && it.code != Code::RoceGidMissing;
        (is_final || it.leaves_unknown)
            && NO_ADDRESS.iter().any(|code| it.code == *code)
            && (it.device.as_ref(), it.port) == (Some(&rail.device), Some(rail.port))
    })
}

fn route(facts: &Facts, libraries: &Libraries, library: Library, rail: &Rail) -> Option<Route> {
    let is_checked = facts.hardware.device(&rail.device)?.access != Access::NotChecked;
    let mut trials = facts.proof.trials.iter().filter(|trial| trial.device == rail.device);
    if !rail.active || (is_checked && !trials.any(Trial::passed)) {
        return None;
    }
    let plain = Choice { gid: rail.gid(0).cloned(), ..Choice::default() };
    let choice = match rail.transport {
        Transport::Efa => &plain,
        _ => rail.nccl.as_ref().or(rail.ucx.as_ref())?,
    };
    let has_partitions = matches!(rail.transport, Transport::Infiniband | Transport::OmniPath);
    let gid = choice.gid.clone().filter(|_| choice.pkey.is_some() || !has_partitions)?;
    let wiring = facts.hardware.device(&rail.device)?.port_wiring(rail.port);
    let forced = wiring.and_then(|it| it.traffic_class);
    let (data, other_classes) =
        classes::of_port(libraries, library, rail.transport, choice, forced);
    Some(Route {
        better_gid_index: rail.routable_gid().map(|it| it.index).filter(|&it| it != gid.index),
        gid,
        pkey: choice.pkey,
        mtu: choice.mtu,
        traffic_class: data.value,
        service_level: data.service_level,
        class_setting: data.setting,
        other_classes,
    })
}
