//! The limits that a scheduler would send with a job that is submitted from this host.

use rdma_health_probes::start_script::Ulimit;

use super::limits::{need, steps};
use super::{Case, everyone, fix, profiles, unknown};
use crate::node::facts::reading::Reading;
use crate::node::launchers::Propagating;
use crate::node::launchers::predict::Forecast;
use crate::report::{Bounds, Code, Evidence, Finding, Fix, Limit, Resource, Role, Scope, Severity};
use crate::text;
use crate::units;

const SHELLS_LISTED: usize = 5;
/// The usual soft limit on open files. Sending so low a limit is reported: small jobs exceed it.
const USUAL_NOFILE: u64 = 1024;

/// One scheduler, as seen from a submit host.
struct Sender<'a> {
    case: &'a Case<'a>,
    terms: &'a Propagating,
}

pub fn propagation(case: &Case) -> Vec<Finding> {
    let doubt = case.node.role_doubt.as_ref();
    let doubt = doubt.map(|why| format!("Whether jobs are submitted here is unknown: {why}."));
    let mut findings = Vec::new();
    for forecast in case.forecasts.iter().filter(|_| case.node.is(Role::Submit)) {
        let Some(terms) = forecast.profile.propagating else { continue };
        let sent = Sender { case, terms }.findings(forecast).into_iter();
        let name = forecast.profile.name;
        findings.extend(sent.map(|it| it.for_launcher(name).unless_in_doubt(doubt.clone())));
    }
    findings
}

impl Sender<'_> {
    fn findings(&self, scheduler: &Forecast) -> Vec<Finding> {
        let propagation = match scheduler.found.launcher.propagation(true) {
            Reading::Value(propagation) => propagation,
            Reading::Absent(_) => return Vec::new(),
            Reading::Fault(_) if self.no_limit_could_be_sent() => return Vec::new(),
            Reading::Fault(fault) => return vec![self.unknown(&fault.detail)],
        };
        let sends =
            |resource: Resource| propagation.resources.iter().any(|it| it == resource.name());
        let mut findings = match self.case.login() {
            _ if !sends(Resource::Memlock) => Vec::new(),
            Some(login) => self.memlock(login),
            None => {
                vec![self.unknown("there is no login service here to tell a login's limits by")]
            }
        };
        if let Some(login) = self.case.login().filter(|_| sends(Resource::Nofile)) {
            findings.extend(self.sent(login, Resource::Nofile, Self::finite_nofile));
        }
        findings
    }

    fn unknown(&self, why: &str) -> Finding {
        unknown::unreadable(&format!("What {} sends with a job", self.terms.title), why)
            .no_wider_than(Scope::Submit)
    }

    fn no_limit_could_be_sent(&self) -> bool {
        let none = Bounds::both(Limit::Unlimited);
        self.case.login().is_some_and(|login| login.job.limits.memlock.bounds() == none)
            && matches!(profiles::memlock(self.case, none), Ok(None | Some((_, Limit::Unlimited))))
    }

    fn memlock(&self, login: &Forecast) -> Vec<Finding> {
        let (chain, required) = (&login.job.limits.memlock, self.case.node.required_memlock);
        let bounds = chain.bounds();
        let mut findings = match bounds.soft {
            None => vec![self.unknown(&chain.blame())],
            Some(_) => self.sent(login, Resource::Memlock, Self::finite_memlock),
        };
        if bounds.is_below(required) {
            return profiles::unless_raised(self.case, bounds, findings);
        }
        findings.extend(match profiles::memlock(self.case, bounds) {
            Ok(profile) => {
                profile.filter(|it| it.1.is_below(required)).map(|it| self.lowered(it.0))
            }
            Err(why) => Some(self.unknown(why)),
        });
        findings.extend(self.shells());
        findings
    }

    /// Judges one limit that a login would send with its jobs. `rule` gets the limit, and the
    /// opening of the summary, which it completes with the effect on jobs.
    fn sent(
        &self,
        login: &Forecast,
        resource: Resource,
        rule: fn(&Self, u64, &str) -> Option<Finding>,
    ) -> Vec<Finding> {
        let Propagating { title, except_key, file, .. } = self.terms;
        everyone::judge(self.case, login, resource, Scope::Submit, |job| {
            let chain = &job.limits[resource];
            let opening =
                format!("{title} sends a login's limit with each job, so jobs submitted here");
            let finding = rule(self, chain.bounds().soft?.finite()?, &opening)?;
            let or =
                format!("Or set {except_key}={} in every copy of {file}.", resource.constant());
            let fix = fix::raise(self.case, login, resource, chain).explain_restart();
            let finding =
                finding.adding(format!("Cause: {}.", chain.blame())).for_resource(resource);
            Some(finding.with_evidence(steps(resource, chain)).with_fix(fix.and(Fix::advice(or))))
        })
    }

    fn finite_memlock(&self, limit: u64, opening: &str) -> Option<Finding> {
        let effect = format!("{opening} can pin {} on any node", units::bytes(limit));
        Some(match limit < self.case.node.required_memlock {
            true => Finding::new(self.terms.low_memlock, format!("{effect}; {}.", need(self.case))),
            false => Finding::new(self.terms.limited_memlock, effect + "."),
        })
    }

    fn finite_nofile(&self, limit: u64, opening: &str) -> Option<Finding> {
        let is_too_low = limit < self.case.config.required_nofile;
        let summary = format!("{opening} can open {limit} files, which large ones outgrow.");
        let finding = Finding::new(self.terms.low_nofile, summary);
        (is_too_low || limit <= USUAL_NOFILE)
            .then(|| finding.at_most(Severity::warn_if(is_too_low)))
    }

    fn lowered(&self, ulimit: &Ulimit) -> Finding {
        let Ulimit { text, at, .. } = ulimit;
        let summary = format!(
            "{} would send too low a memlock limit from the shells that reach `{text}` ({at}); {}.",
            self.terms.title,
            need(self.case)
        );
        Finding::new(Code::SubmitShellMemlockLow, summary)
            .for_resource(Resource::Memlock)
            .with_fix(profiles::raise(self.case, ulimit))
    }

    fn shells(&self) -> Option<Finding> {
        let case = self.case;
        let required = case.node.required_memlock;
        let low: Vec<_> = (case.facts.processes.shells())
            .filter(|shell| case.job.user.is_none_or(|user| user.uid == shell.uid))
            .filter(|shell| shell.limits.memlock.is_below(required))
            .collect();
        let evidence = low.iter().take(SHELLS_LISTED).map(|shell| {
            let source =
                format!("{} (pid {}) of {}", shell.name, shell.pid, case.user_name(shell.uid));
            Evidence::new(source, units::bounds(Resource::Memlock, shell.limits.memlock))
                .expecting(units::bytes(required))
        });
        let summary = format!(
            "{} would send too low a memlock limit from {} here; {}. A login starts with enough, \
             so the shell is old, or its owner's own profile lowers the limit.",
            self.terms.title,
            text::count(low.len(), "live shell"),
            need(case)
        );
        let advice = "Have the owners take any `ulimit -l` out of ~/.bashrc, ~/.profile and similar files, \
                      or each new login will be as low. Then have them log in anew, and end old tmux \
                      or screen servers.";
        let finding = Finding::new(Code::SubmitShellMemlockLow, summary)
            .no_wider_than(Scope::Job)
            .for_resource(Resource::Memlock)
            .with_evidence(evidence)
            .with_advice(advice);
        (!low.is_empty()).then_some(finding)
    }
}
