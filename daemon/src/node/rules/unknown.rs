//! What could not be read or found, where the verdict hangs on it.

use super::Case;
use crate::node::facts::chain::Remedy;
use crate::node::facts::trial::Trial;
use crate::node::facts::{Access, Device};
use crate::node::launchers::Kind;
use crate::node::launchers::predict::{Forecast, Weight};
use crate::report::{Code, Finding, Fix, Role, Scope};

pub fn unreadable(what: &str, reason: impl std::fmt::Display) -> Finding {
    Finding::new(Code::SourceUnreadable, format!("{what} is unknown: {reason}."))
        .with_fix(Fix::advice("Make that readable, or see `sources` in the report for more."))
}

pub fn prediction(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let (name, chain) = (forecast.profile.name, &forecast.job.limits.memlock);
    let said_elsewhere = chain.bounds().is_below(case.node.required_memlock)
        || chain.oddities.iter().any(|oddity| oddity.code == Code::SettingMisread);
    if chain.bounds().soft.is_some() || said_elsewhere {
        return Vec::new();
    }
    let finding = unreadable(&format!("The limit of jobs under {name}"), chain.blame());
    if let Remedy::Ready(fix) = &chain.remedy {
        return vec![finding.with_fix(Fix::clone(fix))];
    }
    let is_absent = !forecast.found.is_there() && forecast.presence().doubt.is_none();
    let advice = match case.node.config.job_launchers.iter().any(|required| required == name) {
        true => "Start it, or take it out of job_launchers for this host.",
        false => "Ask on a node where it runs.",
    };
    vec![if is_absent { finding.with_fix(Fix::advice(advice)) } else { finding }]
}

pub fn sources(case: &Case) -> Vec<Finding> {
    let facts = case.node.facts;
    let hardware = &facts.hardware;
    // A trial that has passed shows more than access and counts could.
    let is_unproved =
        |device: &&Device| !facts.proof.of_device(device.name()).is_some_and(Trial::passed);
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

/// What the host is for: its class and its roles, and whether a declared role has a scheduler.
pub fn purpose(case: &Case) -> Vec<Finding> {
    let node = case.node;
    let mut findings =
        Vec::from_iter(node.class_doubt.map(|why| unreadable("The host's class", why)));
    let is_said = node.runs_rdma() && node.facts.processes.unread.is_some();
    findings.extend(
        node.role_doubt.iter().filter(|_| !is_said).map(|why| unreadable("The host's role", why)),
    );

    let not_found = |what: &str, role: Role| {
        let why = format!(
            "the configuration gives this host the role {role}, and no scheduler was found"
        );
        unreadable(what, why).with_fix(Fix::advice(
            "Say in the configuration where the scheduler is, add it as a [[launcher]], or correct `roles`.",
        ))
    };
    // What an added scheduler's client looks like is not known.
    let has_added = node.config.launchers.iter().any(|added| !added.any_user);
    if node.is(Role::Submit) && !has_added && !node.duties().any(|it| it.submits.is_true()) {
        let finding = match node.duties().find_map(|it| it.submits.fault().cloned()) {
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
