//! The rules that bear on one job that has measured itself.

use super::library_settings::setting;
use super::{
    Case, access, addresses, capacity, hardware, library_settings, limits, links, omni_path, pcie,
    ports, roce_off, trials, unknown,
};
use crate::node::facts::trial::Trial;
use crate::node::launchers::predict::Forecast;
use crate::node::libraries::Libraries;
use crate::report::{Code, Finding, Scope, Severity};

/// What they find a failure has stopped the job or one of its ports, so no silence hides it.
const VITAL_RULES: &[fn(&Case) -> Vec<Finding>] = &[
    access::devices,
    trials::of_devices,
    capacity::devices,
    ports::lost,
    roce_off::of_rails,
    addresses::of_rails,
    library_settings::of_files,
    omni_path::devices,
    unknown::sources,
];

pub fn limits(case: &Case, job: &Forecast) -> Vec<Finding> {
    [limits::memlock, limits::nofile, limits::address_space]
        .iter()
        .flat_map(|rule| rule(case, job))
        .collect()
}

/// `has_all_rails` is false for a job that asked for some of the host's ports, or was given some.
pub fn diagnose(case: &Case, job: &Forecast, has_all_rails: bool) -> Vec<Finding> {
    let facts = case.node.facts;
    let mut vital = Vec::new();
    // Without a port, no limit is what stops it.
    if !facts.hardware.rails.is_empty() {
        vital.extend(limits(case, job));
        let is_proved = facts
            .hardware
            .usable()
            .all(|device| facts.proof.of_device(device.name()).is_some_and(Trial::passed));
        vital.extend(
            capacity::cgroup(case, job).into_iter().filter(|it| !(it.leaves_unknown && is_proved)),
        );
    }
    vital.extend(VITAL_RULES.iter().flat_map(|rule| rule(case)));
    vital.extend(no_port(case));
    let mut others =
        [links::of_rails(case), hardware::devices(case), pcie::redirects(case)].concat();
    if has_all_rails {
        others.extend(ports::required(case));
    }
    let is_silenced = |it: &Finding| case.node.config.silences.iter().any(|by| by.covers(it));
    vital.retain(|it| it.severity == Severity::Fail || !is_silenced(it));
    others.retain(|it| !is_silenced(it));

    let mut findings: Vec<Finding> = Vec::new();
    for finding in vital.into_iter().chain(others).filter(|it| bears(case, it)) {
        // A full control group shows in its files and in the trial.
        let is_said = |it: &Finding| {
            it.code == Code::DeviceExhausted
                && (&it.code, &it.device) == (&finding.code, &finding.device)
        };
        if !findings.iter().any(is_said) {
            findings.push(case.unless_premises_are_in_doubt(finding).no_wider_than(Scope::Job));
        }
    }
    findings
}

fn bears(case: &Case, finding: &Finding) -> bool {
    let is = |code: Code| finding.code == code;
    let mut rails = case.node.facts.hardware.rails.iter();
    match finding.device.as_ref().zip(finding.port) {
        // If the job names the old index, that has a finding of its own.
        _ if is(Code::GidIndexMoved) => false,
        Some((device, port)) => rails.any(|rail| rail.device == *device && rail.port == port),
        None => true,
    }
}

/// A host may do without RDMA. A job that asks whether its RDMA works cannot, and would fall back to TCP.
fn no_port(case: &Case) -> Option<Finding> {
    let hardware = &case.node.facts.hardware;
    if !hardware.rails.is_empty() || hardware.devices.gap.is_some() {
        return None;
    }
    let libraries = Libraries::new(&hardware.library_files);
    let line = libraries.nccl.disabled_by().or(libraries.selections().next().map(|it| it.line));
    let summary = match (hardware.other_ports.first(), line) {
        _ if hardware.devices.is_empty() && hardware.left_out.is_empty() => {
            "This job finds no RDMA device.".into()
        }
        _ if hardware.devices.is_empty() => {
            "This job has no RDMA port to test: the configuration leaves out every device.".into()
        }
        (_, Some(line)) => {
            format!("With {}, this job is left without an RDMA port.", setting(line))
        }
        (Some(other), None) => format!(
            "This job has no RDMA port: none is a rail. {} port {} is none, since {}.",
            other.device, other.port, other.why
        ),
        (None, None) => "This job finds RDMA devices, but no port on them.".into(),
    };
    Some(Finding::new(Code::NoActivePort, summary))
}
