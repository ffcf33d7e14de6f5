//! What could not be read, where the verdict hangs on it.

use super::Case;
use crate::launchers::predict::Forecast;
use crate::model::report::{Code, Finding, Fix, Scope};

pub fn unreadable(what: &str, reason: &str) -> Finding {
    Finding::unknown(Code::SourceUnreadable, Scope::Node, format!("{what} is unknown: {reason}."))
        .with_fix(Fix::advice("Make that readable, or see `sources` in the report for more."))
}

pub fn prediction(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let chain = &forecast.job.memlock;
    let said_elsewhere = chain.bounds().is_below(case.node.required_memlock)
        || chain.oddities.iter().any(|oddity| oddity.code == Code::SettingMisread);
    if chain.bounds().soft.is_some() || said_elsewhere {
        return Vec::new();
    }
    let what = format!("The limit of jobs under {}", forecast.launcher.name);
    let finding = unreadable(&what, &chain.blame());
    let is_absent = forecast.daemon.is_none()
        && forecast.next_start.is_none()
        && case.node.facts.processes_fault.is_none();
    vec![if is_absent {
        finding.with_fix(Fix::advice("Ask on a node where it runs."))
    } else {
        finding
    }]
}

pub fn sources(case: &Case) -> Vec<Finding> {
    let facts = case.node.facts;
    let processes = facts.processes_fault.iter().map(|fault| ("Which launchers run", fault));
    let devices = facts.devices_fault.iter().map(|fault| ("The state of the devices", fault));
    processes.chain(devices).map(|(what, fault)| unreadable(what, &fault.detail)).collect()
}
