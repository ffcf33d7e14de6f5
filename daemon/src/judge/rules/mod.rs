//! Findings. Pure: facts and predictions in, findings out. A rule is a file and a line in a list.

mod access;
mod capacity;
mod fix;
mod hardware;
mod jobs;
mod limits;
mod ports;
mod settings;
mod submit;
mod trials;
mod unknown;

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::launchers::predict::{Chain, Chains, Forecast, Job, Node, Weight};
use crate::launchers::ssh;
use crate::model::report::{Evidence, Finding, Resource, Scope, Severity, Status};
use crate::model::text;

/// Rules about one launcher's jobs.
const LAUNCHER_RULES: [fn(&Case, &Forecast) -> Vec<Finding>; 10] = [
    limits::memlock,
    limits::memlock_of_some_users,
    limits::nofile,
    limits::address_space,
    settings::oddities,
    settings::restart,
    access::of_unit,
    capacity::cgroup,
    trials::of_launcher,
    unknown::prediction,
];

/// Rules about the node, which matter only where it runs RDMA.
const NODE_RULES: [fn(&Case) -> Vec<Finding>; 9] = [
    access::devices,
    trials::of_devices,
    capacity::devices,
    capacity::firmware,
    ports::lost,
    ports::required,
    hardware::devices,
    jobs::running,
    unknown::sources,
];

/// All that a rule may look at.
pub struct Case<'a> {
    pub node: &'a Node<'a>,
    pub forecasts: &'a [Forecast<'a>],
    pub job: Job<'a>,
    pub hide_names: bool,
}

pub struct Diagnosis {
    /// The gravest first.
    pub findings: Vec<Finding>,
    /// The fate of the job under each launcher.
    pub statuses: BTreeMap<String, Status>,
    /// The status when no launcher is named.
    pub overall: Status,
}

pub fn diagnose(case: &Case) -> Diagnosis {
    let silences = &case.node.config.silences;
    let heard = |finding: &Finding| !silences.iter().any(|silence| silence.covers(finding));
    let mut findings = submit::rules(case);
    if case.node.runs_rdma() {
        findings.extend(NODE_RULES.iter().flat_map(|rule| rule(case)));
    } else {
        findings.push(hardware::no_devices(case));
    }
    findings.retain(heard);

    let mut overall = worst(findings.iter().filter(|finding| finding.scope != Scope::Job));
    let mut statuses = BTreeMap::new();
    let mut of_launchers = Vec::new();
    for forecast in case.forecasts {
        let name = forecast.launcher.name;
        let mut own = of_launcher(case, forecast);
        own.retain(heard);
        // What a host sends is the fate of its jobs only if it runs none itself.
        let bears = |finding: &&Finding| match forecast.weight {
            Weight::Submitting => finding.launcher.as_deref() == Some(name),
            _ => finding.bears_on(name) && finding.scope != Scope::Submit,
        };
        let bearing = findings.iter().filter(bears).chain(&own);
        statuses.insert(name.into(), worst(bearing.filter(|it| !it.is_about_other_jobs())));
        let counts = |finding: &&Finding| match forecast.weight {
            Weight::Advisory => finding.scope != Scope::Job && !finding.leaves_unknown,
            weight => weight == Weight::Full && finding.scope != Scope::Job,
        };
        overall = overall.worst(worst(own.iter().filter(counts)));
        if forecast.weight != Weight::Shown {
            of_launchers.append(&mut own);
        }
    }
    // Among equals, limits come first: they are what an admin can mend.
    of_launchers.append(&mut findings);
    of_launchers.sort_by_key(|it| (it.severity, !it.leaves_unknown, it.scope));
    Diagnosis { findings: of_launchers, statuses, overall }
}

fn of_launcher(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let mut findings = match forecast.weight {
        Weight::Submitting => Vec::new(),
        _ if case.node.runs_rdma() => {
            LAUNCHER_RULES.iter().flat_map(|rule| rule(case, forecast)).collect()
        }
        _ if forecast.seen.is_none() => unknown::prediction(case, forecast),
        _ => Vec::new(),
    };
    for finding in &mut findings {
        finding.launcher = Some(forecast.launcher.name.into());
        match forecast.weight {
            Weight::Advisory => finding.severity = finding.severity.max(Severity::Warn),
            Weight::Private => finding.scope = Scope::Job,
            _ => {}
        }
    }
    findings
}

fn worst<'a>(findings: impl Iterator<Item = &'a Finding>) -> Status {
    findings.map(Finding::status).fold(Status::Ok, Status::worst)
}

impl Case<'_> {
    fn forecast(&self, name: &str) -> Option<&Forecast<'_>> {
        self.forecasts.iter().find(|forecast| forecast.launcher.name == name)
    }

    /// The limits of an ordinary user's job, which is mostly the one that was asked about.
    fn ordinary<'f>(&self, forecast: &'f Forecast) -> Cow<'f, Chains> {
        if self.job == Job::default() && forecast.weight != Weight::Submitting {
            Cow::Borrowed(&forecast.job)
        } else {
            Cow::Owned(forecast.for_job(self.node, &Job::default()))
        }
    }

    fn login(&self) -> Option<&Forecast<'_>> {
        self.forecast(ssh::NAME).filter(|login| login.seen.is_some())
    }

    fn owner(&self, uid: u32) -> String {
        match self.node.facts.user_names.get(&uid) {
            Some(name) if !self.hide_names => name.clone(),
            _ => format!("uid {uid}"),
        }
    }

    /// After a boot, links take minutes to come up, and modules and device nodes come one by one.
    fn unless_booting(&self, finding: Finding) -> Finding {
        let grace = self.node.config.boot_grace.as_secs_f64();
        let is_booting = self.node.facts.host.uptime_seconds.is_some_and(|uptime| uptime < grace);
        if !is_booting || finding.severity != Severity::Fail {
            return finding;
        }
        let summary = format!("{} The node has only just booted.", finding.summary);
        Finding { severity: Severity::Info, leaves_unknown: true, summary, ..finding }
    }

    /// Fail where jobs run. On a host that only takes them in, a broken HCA harms few.
    fn fail_unless_only_submitting(&self) -> Severity {
        if self.node.only_submits() { Severity::Warn } else { Severity::Fail }
    }
}

/// Each step of a chain, with the limit after it.
fn chain_evidence(resource: Resource, chain: &Chain) -> Vec<Evidence> {
    let steps = chain.prediction().chain.into_iter();
    steps
        .map(|step| Evidence::new(step.describe(), text::bounds(resource, step.bounds())))
        .collect()
}

#[cfg(test)]
mod tests;
