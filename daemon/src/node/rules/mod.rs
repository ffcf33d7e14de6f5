//! The rules. Each is a pure function from a case to findings, and a line in one of the lists below.

mod access;
mod addresses;
mod capacity;
mod class;
mod connecting;
mod containers;
pub mod describe;
pub mod evaluate;
mod everyone;
mod fix;
mod hardware;
mod jobs;
mod library_settings;
mod limits;
mod links;
pub mod measured;
mod omni_path;
mod pcie;
mod ports;
mod profiles;
pub mod resume;
mod roce_off;
mod settings;
mod submit;
mod trials;
mod unknown;
pub mod verdict;

use std::borrow::Cow;

use crate::node::facts::Device;
use crate::node::facts::chain::Chain;
use crate::node::facts::environment::Environment;
use crate::node::facts::reading::Reading;
use crate::node::facts::trial::Trial;
use crate::node::launchers::Kind;
use crate::node::launchers::predict::{Forecast, Job, Node, Weight};
use crate::report::{Evidence, Finding, Resource, Role, Scope, Severity};
use crate::units;
pub use capacity::CGROUP_REFUSES;
pub use evaluate::{Judgement, Question, evaluate};
pub use verdict::Verdict;

/// Rules about one launcher's jobs.
const LAUNCHER_RULES: &[fn(&Case, &Forecast) -> Vec<Finding>] = &[
    limits::refusal,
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
const NODE_RULES: &[fn(&Case) -> Vec<Finding>] = &[
    access::devices,
    trials::of_devices,
    capacity::devices,
    capacity::firmware,
    ports::lost,
    roce_off::of_rails,
    ports::required,
    addresses::of_rails,
    links::of_rails,
    class::hardware,
    library_settings::of_files,
    omni_path::devices,
    pcie::devices,
    hardware::devices,
    jobs::running,
    containers::running,
    unknown::sources,
];

/// Rules about any host.
const HOST_RULES: &[fn(&Case) -> Vec<Finding>] =
    &[submit::propagation, unknown::purpose, hardware::no_devices];

/// All that a rule may look at.
pub struct Case<'a> {
    pub node: &'a Node<'a>,
    pub forecasts: &'a [Forecast<'a>],
    /// The launcher that was asked about.
    pub named: Option<&'a str>,
    pub job: Job<'a>,
    pub hide_names: bool,
    /// Whether the one forecast is this process's own environment, the rails are the ports that it
    /// would use, and it ran the trials itself. Much that may harm a predicted job then surely does.
    pub is_measured: bool,
}

/// A finding, and how far it reaches beyond its own launcher.
struct Raised {
    finding: Finding,
    is_shown: bool,
    /// Whether it counts when no launcher is named.
    counts_for_host: bool,
}

/// The gravest first.
pub struct Diagnosis(Vec<Raised>);

pub fn diagnose(case: &Case) -> Diagnosis {
    // Among equals, limits come first: they are what an admin can mend.
    let mut all: Vec<Raised> = case.forecasts.iter().flat_map(|it| of_launcher(case, it)).collect();
    let node_rules = NODE_RULES.iter().filter(|_| case.node.runs_rdma());
    let of_host = HOST_RULES.iter().chain(node_rules).flat_map(|rule| rule(case));
    all.extend(of_host.map(|finding| Raised { finding, is_shown: true, counts_for_host: true }));
    all.retain(|it| !case.node.config.silences.iter().any(|silence| silence.covers(&it.finding)));
    for raised in &mut all {
        raised.finding = case.unless_premises_are_in_doubt(std::mem::take(&mut raised.finding));
    }
    all.sort_by_key(|Raised { finding, .. }| {
        (finding.severity, !finding.leaves_unknown, finding.scope)
    });
    Diagnosis(all)
}

fn of_launcher(case: &Case, forecast: &Forecast) -> Vec<Raised> {
    let findings = match forecast.weight {
        Weight::Submitting => Vec::new(),
        _ if case.node.runs_rdma() => {
            LAUNCHER_RULES.iter().flat_map(|rule| rule(case, forecast)).collect()
        }
        _ if !forecast.found.is_there() => unknown::prediction(case, forecast),
        _ => Vec::new(),
    };
    let is_unconfirmed = forecast.weight == Weight::Advisory
        && forecast.found.is_known_by_name_alone(case.node.config);
    let weighed = |finding: Finding| {
        let name = forecast.profile.name;
        let mut finding = finding.for_launcher(name);
        if is_unconfirmed && finding.severity == Severity::Fail {
            finding.summary += &format!(
                " Only the name of a process shows that {name} runs here; if it does, add it to \
                 job_launchers."
            );
        }
        // Beside a scheduler, logins that cannot be predicted do not make the node unknown.
        let is_side_door = forecast.profile.kind == Kind::Login && finding.leaves_unknown;
        let (finding, counts_for_host) = match forecast.weight {
            Weight::Full => (finding, true),
            Weight::Advisory => (finding.at_most(Severity::Warn), !is_side_door),
            Weight::Private => (finding.no_wider_than(Scope::Job), false),
            Weight::Shown | Weight::Submitting => (finding, false),
        };
        Raised { finding, is_shown: forecast.weight != Weight::Shown, counts_for_host }
    };
    findings.into_iter().map(weighed).collect()
}

impl Diagnosis {
    /// The findings that decide the fate of a job under one launcher, or else the host's status.
    pub fn bearing_on(&self, launcher: Option<&Forecast>) -> Vec<&Finding> {
        let bears = |Raised { finding, counts_for_host, .. }: &&Raised| match launcher {
            None => *counts_for_host && finding.scope != Scope::Job,
            Some(forecast)
                if finding.is_about_other_jobs() || !finding.bears_on(forecast.profile.name) =>
            {
                false
            }
            // What a host sends is the fate of its jobs only if it runs none itself. Even so, no
            // launcher is ok on a node that is broken for everyone, or may be.
            Some(forecast) if forecast.weight == Weight::Submitting => {
                finding.launcher.is_some() || finding.fails_node() || finding.leaves_unknown
            }
            Some(forecast) => finding.scope != Scope::Submit || forecast.places_no_jobs(),
        };
        self.0.iter().filter(bears).map(|raised| &raised.finding).collect()
    }

    pub fn into_shown(self) -> Vec<Finding> {
        self.0.into_iter().filter(|raised| raised.is_shown).map(|raised| raised.finding).collect()
    }
}

impl Case<'_> {
    pub fn forecast(&self, name: &str) -> Option<&Forecast<'_>> {
        self.forecasts.iter().find(|forecast| forecast.profile.name == name)
    }

    /// The launcher through which users log in.
    pub fn login(&self) -> Option<&Forecast<'_>> {
        self.forecasts.iter().find(|it| it.profile.kind == Kind::Login && it.found.is_there())
    }

    /// Beside HCAs that work, a device of another make is most likely a NIC that jobs do not use.
    pub fn is_needed(&self, device: &Device) -> bool {
        let facts = self.node.facts;
        let works =
            |other: &&Device| facts.proof.of_device(other.name()).is_some_and(Trial::passed);
        let drivers: Vec<_> =
            facts.hardware.usable().filter(works).map(|it| &it.sysfs.driver).collect();
        self.is_measured || drivers.is_empty() || drivers.contains(&&device.sysfs.driver)
    }

    /// What an ordinary user's job gets. Mostly, that is the job that was asked about.
    fn ordinary<'f>(&self, forecast: &'f Forecast) -> Cow<'f, Environment> {
        if self.job == Job::default() && forecast.weight != Weight::Submitting {
            Cow::Borrowed(&forecast.job)
        } else {
            Cow::Owned(forecast.for_job(self.node, &Job::default()))
        }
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
        finding.unless_in_doubt(match &self.node.facts.host.uptime_seconds {
            Reading::Value(uptime) if *uptime < grace => {
                Some("The node has only just booted.".into())
            }
            Reading::Fault(fault) if grace > 0.0 => {
                Some(format!("It may have only just booted: {fault}."))
            }
            _ => None,
        })
    }

    /// On a host that only takes jobs in, a broken HCA harms few.
    fn where_jobs_run(&self, finding: Finding) -> Finding {
        // A scheduler's hook runs only where that scheduler is about to start jobs.
        let asked = self.named.and_then(|name| self.forecast(name));
        let is_hook =
            asked.is_some_and(|it| it.profile.kind == Kind::Scheduler && it.daemon().is_some());
        let is_declared =
            self.node.config.declared_roles(self.node.facts.host.name.for_display()).is_some();
        if self.node.roles == [Role::Submit] && (is_declared || !is_hook) {
            return finding.at_most(Severity::Warn);
        }
        let doubt = self.node.role_doubt.as_ref();
        finding
            .unless_in_doubt(doubt.map(|why| format!("Whether jobs run here is unknown: {why}.")))
    }

    /// Every failure rests on what the host's class asks of it, and on its device being one for jobs.
    fn unless_premises_are_in_doubt(&self, finding: Finding) -> Finding {
        let node = self.node;
        let classes_matter = node
            .config
            .classes
            .iter()
            .any(|it| it.roles.is_some() || it.required_memlock.is_some());
        let class = node.class_doubt.filter(|_| classes_matter);
        let device = finding
            .device
            .as_ref()
            .and_then(|name| node.facts.hardware.device(name)?.doubt.as_ref());
        finding
            .unless_in_doubt(class.map(|why| format!("The host's class is unknown: {why}.")))
            .unless_in_doubt(
                device.map(|why| format!("Whether jobs use this device is unknown: {why}.")),
            )
    }
}

/// Each step of a chain, with the limit after it.
fn chain_evidence(resource: Resource, chain: &Chain) -> Vec<Evidence> {
    let steps = chain.prediction().chain.into_iter();
    steps
        .map(|step| Evidence::new(step.describe(), units::bounds(resource, step.bounds())))
        .collect()
}

#[cfg(test)]
pub mod tests;
