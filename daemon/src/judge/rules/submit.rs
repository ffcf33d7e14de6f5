//! What Slurm would send with a job that is submitted from this host.

use rdma_health_probes::start_script::Ulimit;

use super::limits::{judge, need};
use super::{Case, chain_evidence, fix, unknown};
use crate::launchers::predict::{Chain, Forecast};
use crate::launchers::slurm;
use crate::model::report::{Code, Evidence, Finding, Fix, Limit, Resource, Role, Scope, Severity};
use crate::model::text;

const SHELLS_LISTED: usize = 5;
/// The usual soft limit, which has run out in jobs of a few nodes.
const USUAL_NOFILE: u64 = 1024;

pub fn rules(case: &Case) -> Vec<Finding> {
    let unknown = |reason: &str| {
        let finding = unknown::unreadable("What Slurm sends with a job", reason);
        vec![Finding { scope: Scope::Submit, ..finding }.for_launcher(slurm::NAME)]
    };
    let conf = match &case.node.facts.slurm_conf {
        Some(Ok(conf)) if case.node.is(Role::Submit) => conf,
        Some(Err(fault)) if case.node.is(Role::Submit) && !fault.is_absent() => {
            return unknown(&fault.detail);
        }
        _ => return Vec::new(),
    };
    let mut findings = Vec::new();
    let login = case.login();
    if slurm::propagates(conf, Resource::Memlock) {
        let Some(login) = login else {
            return unknown("there is no sshd here to tell a login's limits by");
        };
        findings = match login.job.memlock.bounds().soft {
            None => unknown(&login.job.memlock.blame()),
            Some(_) => sent(case, login, Resource::Memlock, memlock),
        };
        let (bounds, required) = (login.job.memlock.bounds(), case.node.required_memlock);
        let profile = profile_memlock(case).filter(|(_, limit)| Some(*limit) <= bounds.hard);
        match (bounds.is_below(required), profile) {
            (false, profile) => {
                findings.extend(
                    profile.filter(|it| it.1.is_below(required)).map(|it| lowered(case, it.0)),
                );
                findings.extend(shells(case));
            }
            (true, Some((ulimit, limit))) if !limit.is_below(required) => {
                for finding in &mut findings {
                    finding.severity = Severity::Warn;
                    finding.summary += &format!(
                        " Shells that reach `{}` ({}) are spared.",
                        ulimit.text, ulimit.at
                    );
                }
            }
            (true, _) => {}
        }
    }
    if let Some(login) = login.filter(|_| slurm::propagates(conf, Resource::Nofile)) {
        findings.extend(sent(case, login, Resource::Nofile, nofile));
    }
    findings.into_iter().map(|finding| finding.for_launcher(slurm::NAME)).collect()
}

fn sent(
    case: &Case,
    login: &Forecast,
    resource: Resource,
    rule: impl Fn(&Case, u64) -> Option<(Code, Severity, String)>,
) -> Vec<Finding> {
    let ordinary = case.ordinary(login);
    judge((&login.job[resource], &ordinary[resource]), Scope::Submit, |chain: &Chain| {
        let (code, severity, effect) = rule(case, chain.bounds().soft?.finite()?)?;
        let mut fix = fix::raise(case, login, resource, chain);
        fix.summary += &format!(
            " Or set PropagateResourceLimitsExcept={} in every copy of slurm.conf.",
            resource.constant()
        );
        let summary = format!(
            "Slurm sends a login's limit with each job, {effect}. Cause: {}.",
            chain.blame()
        );
        Some(
            Finding::new(code, severity, Scope::Job, summary)
                .for_resource(resource)
                .with_evidence(chain_evidence(resource, chain))
                .with_fix(fix),
        )
    })
}

fn memlock(case: &Case, limit: u64) -> Option<(Code, Severity, String)> {
    let effect = format!("so jobs submitted here can pin {} on any node", text::bytes(limit));
    Some(if limit < case.node.required_memlock {
        (Code::SlurmPropagatesLowMemlock, Severity::Fail, format!("{effect}; {}", need(case)))
    } else {
        (Code::SlurmPropagatesLimitedMemlock, Severity::Warn, effect)
    })
}

fn nofile(case: &Case, limit: u64) -> Option<(Code, Severity, String)> {
    let severity = match limit {
        _ if limit < case.node.config.required_nofile => Severity::Warn,
        ..=USUAL_NOFILE => Severity::Info,
        _ => return None,
    };
    let effect = format!("so jobs submitted here can open {limit} files, which large ones outgrow");
    Some((Code::SlurmPropagatesLowNofile, severity, effect))
}

/// The last soft limit that a profile sets. No shell is run, so it may not be reached, or not by all.
fn profile_memlock<'a>(case: &'a Case) -> Option<(&'a Ulimit, Limit)> {
    let mut ulimits = case.node.facts.profile_ulimits.iter();
    let last = ulimits.rfind(|ulimit| ulimit.resource == Resource::Memlock && ulimit.soft)?;
    Some((last, last.value?))
}

fn lowered(case: &Case, ulimit: &Ulimit) -> Finding {
    let Ulimit { text, at, .. } = ulimit;
    let summary = format!(
        "Slurm would send too low a memlock limit from the shells that reach `{text}` ({at}); {}.",
        need(case)
    );
    let fix = Fix::advice(format!(
        "Raise the ulimit at {at}. Shells that are open keep their old limit."
    ));
    Finding::new(Code::SubmitShellMemlockLow, Severity::Warn, Scope::Submit, summary)
        .for_resource(Resource::Memlock)
        .with_fix(fix.run(fix::rewrite_ulimit(ulimit.resource, "unlimited", at)))
}

fn shells(case: &Case) -> Option<Finding> {
    let required = case.node.required_memlock;
    let low: Vec<_> = (case.node.facts.shells.iter())
        .filter(|shell| case.job.user.is_none_or(|user| user.uid == shell.uid))
        .filter(|shell| shell.limits.memlock.is_below(required))
        .collect();
    let evidence = low.iter().take(SHELLS_LISTED).map(|shell| {
        let source = format!("{} (pid {}) of {}", shell.name, shell.pid, case.owner(shell.uid));
        Evidence::new(source, text::bounds(Resource::Memlock, shell.limits.memlock))
            .expecting(text::bytes(required))
    });
    let summary = format!(
        "A new login is fine, but Slurm would send too low a memlock limit from {} here; {}.",
        text::count(low.len(), "live shell"),
        need(case)
    );
    let advice = "Have the owners log in anew and end old tmux or screen servers, and look for \
                  `ulimit -l` in their profiles and in /etc/profile.d.";
    let finding = Finding::new(Code::SubmitShellMemlockLow, Severity::Warn, Scope::Job, summary)
        .for_resource(Resource::Memlock)
        .with_evidence(evidence)
        .with_fix(Fix::advice(advice));
    (!low.is_empty()).then_some(finding)
}
