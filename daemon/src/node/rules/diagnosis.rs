//! Applies the table of rules to a host, and decides whose verdict each finding counts for.

use itertools::Itertools;

use super::{Case, InReport, JudgedJob, RULES, Rule, unknown};
use crate::node::launchers::Kind;
use crate::node::launchers::predict::{Forecast, Weight};
use crate::report::{Finding, Scope, Severity};

pub struct Diagnosis {
    /// The findings of the host, the gravest first.
    raised: Vec<Raised>,
    /// The findings that the report would list without its silences.
    pub silenced: Vec<Finding>,
}

struct Raised {
    finding: Finding,
    /// Whether the report lists the finding.
    is_shown: bool,
    /// Whether the finding counts for the status when no launcher is named.
    counts_for_host: bool,
}

impl Diagnosis {
    pub fn of(case: &Case) -> Self {
        let of_launchers = case.forecasts.iter().flat_map(|it| of_launcher(case, it));
        let of_host = RULES.iter().flat_map(|rule| match rule {
            Rule::Host(rule, InReport::Always, _) => rule(case),
            Rule::Host(rule, InReport::IfRdma, _) if case.node.runs_rdma() => rule(case),
            _ => Vec::new(),
        });
        let for_host = |finding| Raised { finding, is_shown: true, counts_for_host: true };
        // Among equally grave findings, limits come first, because an admin can fix them at once.
        let (silenced, all): (Vec<_>, Vec<_>) =
            of_launchers.chain(of_host.map(for_host)).partition(|it| case.is_silenced(&it.finding));
        let all = (all.into_iter())
            .map(|it| Raised { finding: case.unless_premises_are_in_doubt(it.finding), ..it });
        Self {
            raised: all.sorted_by_key(|it| it.finding.sort_key()).collect(),
            silenced: shown(silenced),
        }
    }

    /// The findings that decide the status of one launcher, or else the status of the host.
    pub fn bearing_on(&self, launcher: Option<&Forecast>) -> Vec<&Finding> {
        let bears = |Raised { finding, counts_for_host, .. }: &&Raised| match launcher {
            None => *counts_for_host && finding.scope != Scope::Job,
            Some(it) if finding.is_about_other_jobs() || !finding.bears_on(it.profile.name) => {
                false
            }
            // A scheduler that only submits from here is judged by the limits that it sends. Even
            // so, no launcher is ok on a node that is, or may be, broken for everyone.
            Some(forecast) if forecast.weight == Weight::Submitting => {
                finding.launcher.is_some() || finding.fails_node() || finding.leaves_unknown
            }
            Some(forecast) => finding.scope != Scope::Submit || forecast.places_no_jobs(),
        };
        self.raised.iter().filter(bears).map(|raised| &raised.finding).collect()
    }

    pub fn into_shown(self) -> Vec<Finding> {
        shown(self.raised)
    }
}

fn shown(raised: Vec<Raised>) -> Vec<Finding> {
    raised.into_iter().filter(|it| it.is_shown).map(|it| it.finding).collect()
}

fn of_launcher(case: &Case, forecast: &Forecast) -> Vec<Raised> {
    let (name, subject) = (forecast.profile.name, forecast.profile.jobs());
    let job = JudgedJob { environment: &forecast.job, name, subject, forecast: Some(forecast) };
    let apply = |rule: &Rule| match rule {
        Rule::Launcher(rule) => rule(case, forecast),
        Rule::Job(rule) => rule(case, &job),
        Rule::Host(..) => Vec::new(),
    };
    let findings = match forecast.weight {
        Weight::Submitting => Vec::new(),
        _ if case.node.runs_rdma() => RULES.iter().flat_map(apply).collect(),
        _ if !forecast.found.is_there() => unknown::prediction(case, forecast),
        _ => Vec::new(),
    };
    let is_unconfirmed =
        forecast.weight == Weight::Advisory && forecast.found.is_known_by_name_alone(case.config);
    let weighed = |finding: Finding| {
        let mut finding = finding.for_launcher(name);
        if is_unconfirmed && finding.severity == Severity::Fail {
            finding = finding.adding(format!(
                "Only the name of a process shows that {name} runs here; if it does, add it to \
                 job_launchers."
            ));
        }
        // On a scheduler's node, a login that cannot be predicted does not make the node unknown.
        let is_unknown_login = forecast.profile.kind == Kind::Login && finding.leaves_unknown;
        let (finding, counts_for_host) = match forecast.weight {
            Weight::Full => (finding, true),
            Weight::Advisory => (finding.at_most(Severity::Warn), !is_unknown_login),
            Weight::Private => (finding.no_wider_than(Scope::Job), false),
            Weight::Shown | Weight::Submitting => (finding, false),
        };
        Raised { finding, is_shown: forecast.weight != Weight::Shown, counts_for_host }
    };
    findings.into_iter().map(weighed).collect()
}
