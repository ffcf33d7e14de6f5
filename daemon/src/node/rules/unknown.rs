//! Things that the verdict depends on, and that could not be read or found.

use super::Case;
use crate::node::facts::chain::Remedy;
use crate::node::facts::{Access, Device};
use crate::node::launchers::Kind;
use crate::node::launchers::predict::{Forecast, Weight};
use crate::report::{Code, Finding, Fix, Role, Scope};

pub fn unreadable(what: &str, reason: impl std::fmt::Display) -> Finding {
    Finding::new(Code::SourceUnreadable, format!("{what} is unknown: {reason}."))
        .with_advice("See that it exists and is readable. `sources` in the report has details.")
}

pub fn prediction(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let (name, chain) = (forecast.profile.name, &forecast.job.limits.memlock);
    let is_reported = chain.bounds().is_below(case.node.required_memlock)
        || chain.oddities.iter().any(|oddity| oddity.code == Code::SettingMisread);
    if chain.bounds().soft.is_some() || is_reported {
        return Vec::new();
    }
    let finding = unreadable(&format!("The limit of jobs under {name}"), chain.blame());
    if let Remedy::Ready(fix) = &chain.remedy {
        return vec![finding.with_fix(Fix::clone(fix))];
    }
    let is_absent = !forecast.found.is_there() && forecast.presence().doubt.is_none();
    let advice = match case.config.job_launchers.iter().any(|required| required == name) {
        true => "Start it, or take it out of job_launchers for this host.",
        false => "Ask on a node where it runs.",
    };
    vec![if is_absent { finding.with_advice(advice) } else { finding }]
}

pub fn sources(case: &Case) -> Vec<Finding> {
    let facts = case.facts;
    let hardware = &facts.hardware;
    // Once a trial has passed on a device, its permissions and object counts need not be known.
    let is_unproved = |device: &&Device| !case.trial_passed(device);
    let access = hardware.usable().filter(is_unproved).find_map(|device| match &device.access {
        Access::Unread(fault) => Some(fault),
        Access::Through(uverbs) => uverbs.node.as_ref().err().filter(|fault| !fault.is_absent()),
        _ => None,
    });
    let census = facts.jobs.gap.as_ref().filter(|_| hardware.usable().any(|it| is_unproved(&it)));
    let mut findings: Vec<Finding> = [
        ("Which launchers run", facts.processes.unread.as_ref()),
        ("The state of the devices", hardware.devices.gap.as_ref()),
        ("Whether programs can reach the devices", access),
        ("Whether the devices have room for a job", census),
    ]
    .into_iter()
    .filter_map(|(what, fault)| Some(unreadable(what, fault?)))
    .collect();
    findings.extend(hardware.seen.gap.iter().map(|fault| {
        let fix =
            Fix::advice("See that the node has all its HCAs, and then start the record anew.");
        unreadable("Whether the node has lost a device", fault)
            .with_fix(fix.run("rdma-health forget --all"))
    }));
    findings
}

/// Reports a class or role that is unknown, and a configured role for which no scheduler was found.
pub fn purpose(case: &Case) -> Vec<Finding> {
    let node = case.node;
    let mut findings =
        Vec::from_iter(node.class_doubt.map(|why| unreadable("The host's class", why)));
    let is_reported = node.runs_rdma() && node.facts.processes.unread.is_some();
    let role_doubt = node.role_doubt.as_ref().filter(|_| !is_reported);
    findings.extend(role_doubt.map(|why| unreadable("The host's role", why)));

    let not_found = |what: &str, role: Role| {
        let why = format!(
            "the configuration gives this host the role {role}, and no scheduler was found"
        );
        unreadable(what, why).with_advice(
            "Say in the configuration where the scheduler is, add it as a [[launcher]], or correct `roles`.",
        )
    };
    // We cannot detect the client of a scheduler defined in the configuration, so assume it exists.
    let has_added = node.config.launchers.iter().any(|added| !added.any_user);
    if node.is(Role::Submit) && !has_added && !node.duties.iter().any(|it| it.submits.is_true()) {
        let finding = match node.duties.iter().find_map(|it| it.submits.fault().cloned()) {
            Some(fault) => unreadable("What is sent with a job", fault),
            None => not_found("What is sent with a job", Role::Submit),
        };
        findings.push(finding.no_wider_than(Scope::Submit));
    }
    let starts_jobs = |it: &Forecast| {
        it.weight == Weight::Full || (it.profile.kind == Kind::Scheduler && it.daemon().is_some())
    };
    if node.is(Role::Compute) && node.runs_rdma() && !case.forecasts.iter().any(starts_jobs) {
        findings.push(not_found("What a job gets", Role::Compute));
    }
    findings
}
