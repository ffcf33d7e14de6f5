//! Limits that are too low for a launcher's jobs, and jobs that would not be started at all.

use rdma_health_probes::verbs::Step;

use super::{Case, chain_evidence, everyone, fix, profiles, trials, unknown};
use crate::node::facts::chain::{Chain, Remedy};
use crate::node::facts::environment::Environment;
use crate::node::facts::trial::Errno;
use crate::node::launchers::Kind;
use crate::node::launchers::predict::{Forecast, Job};
use crate::report::{Code, Evidence, Finding, Fix, Limit, Resource, Role, Scope, Severity};
use crate::units;

/// Adds to each finding of `rule` the chain of settings and the fix.
fn judge(
    case: &Case,
    forecast: &Forecast,
    resource: Resource,
    rule: impl Fn(&Environment, &Chain) -> Option<Finding>,
) -> Vec<Finding> {
    everyone::judge(case, forecast, resource, Scope::Node, |job| {
        let chain = &job.limits[resource];
        let finding =
            rule(job, chain)?.for_resource(resource).with_evidence(chain_evidence(resource, chain));
        Some(finding.with_fix(fix::raise(case, forecast, resource, chain)))
    })
}

pub fn refusal(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    everyone::judge(case, forecast, Resource::Memlock, Scope::Node, |job| {
        let refusal = job.refusal.as_ref()?;
        let summary = format!("{} do not start: {}.", forecast.profile.jobs(), refusal.why);
        Some(Finding::new(Code::SessionDenied, summary).with_fix(refusal.fix.clone()))
    })
}

/// `2 devices need 96 MiB`.
pub fn need(case: &Case) -> String {
    let required = units::bytes(case.node.required_memlock);
    match case.node.usable_devices {
        0 | 1 => format!("a job needs {required}"),
        many => {
            format!("{many} devices need {required}, since a buffer is charged once per device")
        }
    }
}

pub fn memlock(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let mut findings = judge(case, forecast, Resource::Memlock, |job, chain| {
        let bounds = chain.bounds();
        let low = bounds.is_below(case.node.required_memlock);
        let limit = if low { bounds.soft.or(bounds.hard) } else { bounds.soft }?.finite()?;
        let can_pin = format!("{} can pin {}", subject(case, forecast), units::bytes(limit));
        let cause = format!("Cause: {}.{}", chain.blame(), false_comfort(case, forecast, chain));
        if job.ipc_lock && case.is_measured {
            return None;
        }
        Some(match (low, job.ipc_lock) {
            (true, false) => {
                let mut summary = format!("{can_pin}; {}. {cause}", need(case));
                summary.extend(forecast.profile.on_low_memlock.map(|more| format!(" {more}")));
                Finding::new(Code::MemlockLow, summary).unless_in_doubt(need_in_doubt(case, limit))
            }
            (true, true) => {
                let summary = format!("{can_pin}, though root itself is not held to that. {cause}");
                Finding::new(Code::MemlockLow, summary).at_most(Severity::Warn)
            }
            (false, _) => Finding::new(
                Code::MemlockLimited,
                format!("{can_pin}: enough to start, but large buffers will not register. {cause}"),
            ),
        })
    });
    if let Some((device, failure)) = trials::first_failure(case, forecast) {
        for finding in findings.iter_mut().filter(|finding| finding.severity == Severity::Fail) {
            finding.step = Some(failure.step.name().into());
            finding
                .evidence
                .push(Evidence::new(format!("trial on {device}"), trials::describe(failure)));
        }
    }
    let is_required = case.node.config.job_launchers.iter().any(|it| it == forecast.profile.name);
    match forecast.profile.kind {
        Kind::Login => through_profiles(case, forecast, findings),
        // Whoever starts a container can free it of the limit. Only the site knows that nobody does.
        Kind::Runtime if !is_required => {
            findings.into_iter().map(|finding| finding.no_wider_than(Scope::Job)).collect()
        }
        _ => findings,
    }
}

/// A login's shell reads the system's profiles before it runs the job.
fn through_profiles(case: &Case, login: &Forecast, mut findings: Vec<Finding>) -> Vec<Finding> {
    let (bounds, required) = (login.job.limits.memlock.bounds(), case.node.required_memlock);
    if bounds.is_below(required) {
        return profiles::unless_raised(case, bounds, findings);
    }
    match profiles::memlock(case, bounds) {
        // On a submit host, the rules for what is sent with a job say so.
        _ if case.node.is(Role::Submit) => {}
        Ok(Some((ulimit, limit))) if limit.is_below(required) => {
            let (text, at) = (&ulimit.text, &ulimit.at);
            let summary =
                format!("Shells that reach `{text}` ({at}) can pin too little; {}.", need(case));
            let finding = Finding::new(Code::MemlockLow, summary)
                .at_most(Severity::Warn)
                .for_resource(Resource::Memlock);
            findings.push(finding.with_fix(profiles::raise(case, ulimit)));
        }
        Ok(_) => {}
        Err(why) => {
            findings.push(unknown::unreadable("What the profiles do to a login's limit", why))
        }
    }
    findings
}

/// Where the limit would do if the devices that may not be for jobs are not.
fn need_in_doubt(case: &Case, limit: u64) -> Option<String> {
    let node = case.node;
    let doubts: Vec<_> = node.facts.hardware.usable().filter_map(|it| it.doubt.as_ref()).collect();
    let least = node.required_for(node.usable_devices - doubts.len());
    let why = doubts.first().filter(|_| limit >= least)?;
    Some(format!("Whether jobs use all these devices is unknown: {why}."))
}

fn subject(case: &Case, forecast: &Forecast) -> String {
    let jobs = forecast.profile.jobs();
    match forecast.daemon().filter(|_| forecast.profile.kind == Kind::Private) {
        Some(daemon) => {
            format!("{jobs} (pid {}) of {}", daemon.process.pid, case.owner(daemon.process.uid))
        }
        None => jobs,
    }
}

/// Answers the admin who has just logged in and seen a good limit.
fn false_comfort(case: &Case, forecast: &Forecast, chain: &Chain) -> String {
    let is_explained = chain.reads_limits_conf || chain.remedy == Remedy::Submitter;
    let better = case.login().filter(|_| !is_explained).and_then(|login| {
        let limit =
            login.job.limits.memlock.bounds().soft.filter(|&it| Some(it) > chain.bounds().soft)?;
        Some((login.profile.name, units::limit(Resource::Memlock, Some(limit))))
    });
    better.map_or(String::new(), |(login, limit)| {
        format!(" `ulimit -l` over {login} says {limit}, but {}.", forecast.profile.unlike_a_login)
    })
}

/// Lines of limits.conf that starve some users while the ordinary one is served.
pub fn memlock_of_some_users(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let required = case.node.required_memlock;
    if case.job != Job::default() || forecast.job.limits.memlock.bounds().is_below(required) {
        return Vec::new();
    }
    let users = everyone::users_with_lines(forecast, Resource::Memlock, |it| it.is_below(required));
    let starved = users.iter().filter_map(|user| {
        let chain =
            forecast.for_job(case.node, &Job { user: Some(user), ..Job::default() }).limits.memlock;
        chain.bounds().is_below(required).then_some(chain)
    });
    let finding = |chain: Chain| {
        let limit = units::limit(Resource::Memlock, chain.bounds().soft);
        let summary = format!("Some users' jobs can pin only {limit}; {}.", need(case));
        let finding = |summary| {
            Finding::new(Code::MemlockLowForSomeUsers, summary).for_resource(Resource::Memlock)
        };
        if case.hide_names {
            let advice =
                "Run `rdma-health check` on the node to see whose line of limits.conf it is.";
            return finding(summary).with_fix(Fix::advice(advice));
        }
        finding(format!("{summary} Cause: {}.", chain.blame()))
            .with_evidence(chain_evidence(Resource::Memlock, &chain))
            .with_fix(fix::raise(case, forecast, Resource::Memlock, &chain))
    };
    let mut findings: Vec<Finding> = starved.map(finding).collect();
    findings.dedup();
    findings
}

pub fn nofile(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let required = case.node.config.required_nofile;
    let ran_out = trials::first_failure(case, forecast)
        .is_some_and(|(_, it)| it.errno == Errno::TooManyFiles);
    let tried = forecast.job.limits.nofile.bounds().soft;
    judge(case, forecast, Resource::Nofile, |_, chain| {
        let fatal = ran_out && chain.bounds().soft <= tried;
        let trap = chain.oddities.iter().find(|it| it.code == Code::NofileLow);
        let limit = chain.bounds().soft?.finite()?;
        let trouble = match trap {
            Some(trap) => &trap.why,
            None if fatal || limit < required => &format!("a job needs {required}"),
            None => return None,
        };
        let summary = format!(
            "{} can open {limit} files; {trouble}. Cause: {}.",
            subject(case, forecast),
            chain.blame()
        );
        Some(Finding::new(Code::NofileLow, summary).at_most(if fatal {
            Severity::Fail
        } else {
            Severity::Warn
        }))
    })
}

pub fn address_space(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let buffer = case.node.required_per_device();
    let unmapped =
        trials::first_failure(case, forecast).is_some_and(|(_, it)| it.step == Step::Map);
    let tried = forecast.job.limits.address_space.bounds().soft;
    judge(case, forecast, Resource::As, |_, chain| {
        let soft = chain.bounds().soft;
        let limit = soft
            .and_then(Limit::finite)
            .filter(|&it| it <= buffer || (unmapped && soft <= tried))?;
        let summary = format!(
            "{} can use {} of address space, too little for a program and a buffer of {}. Cause: {}.",
            subject(case, forecast),
            units::bytes(limit),
            units::bytes(buffer),
            chain.blame()
        );
        Some(Finding::new(Code::AddressSpaceLow, summary))
    })
}
