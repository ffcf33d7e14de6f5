//! Limits that are too low for a job, and jobs that would not be started at all.

use itertools::Itertools;
use rdma_health_probes::verbs::Step;

use super::{Case, JudgedJob, everyone, fix, profiles, trials, unknown};
use crate::node::facts::chain::{Chain, Remedy};
use crate::node::facts::environment::Environment;
use crate::node::facts::trial::Errno;
use crate::node::launchers::Kind;
use crate::node::launchers::predict::{Forecast, Job};
use crate::report::{Code, Evidence, Finding, Limit, Resource, Role, Scope, Severity};
use crate::units;

/// Applies `rule` to one limit, and adds the chain of settings as evidence. A predicted job's
/// finding also gets the admin's fix, and fails the node only if every ordinary job is affected.
fn judge(
    case: &Case,
    job: &JudgedJob,
    resource: Resource,
    rule: impl Fn(&Environment, &Chain) -> Option<Finding>,
) -> Vec<Finding> {
    let with_chain = |environment: &Environment| {
        let chain = &environment.limits[resource];
        Some(rule(environment, chain)?.for_resource(resource).with_evidence(steps(resource, chain)))
    };
    let Some(forecast) = job.forecast else { return Vec::from_iter(with_chain(job.environment)) };
    everyone::judge(case, forecast, resource, Scope::Node, |environment| {
        let finding = with_chain(environment)?;
        Some(finding.with_fix(fix::raise(case, forecast, resource, &environment.limits[resource])))
    })
}

/// One piece of evidence for each setting that led to a limit, with the limit after it.
pub fn steps(resource: Resource, chain: &Chain) -> impl Iterator<Item = Evidence> {
    let steps = chain.prediction().chain.into_iter();
    steps.map(move |step| Evidence::new(step.describe(), units::bounds(resource, step.bounds())))
}

pub fn refusal(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    everyone::judge(case, forecast, Resource::Memlock, Scope::Node, |job| {
        let refusal = job.refusal.as_ref()?;
        let summary = format!("{} do not start: {}.", forecast.profile.jobs(), refusal.why);
        Some(Finding::new(Code::SessionDenied, summary).with_fix(refusal.fix.clone()))
    })
}

/// A clause such as `2 devices need 96 MiB`.
pub fn need(case: &Case) -> String {
    let required = units::bytes(case.node.required_memlock);
    match case.node.usable_devices {
        0 | 1 => format!("a job needs {required}"),
        many => {
            format!("{many} devices need {required}, since a buffer is charged once per device")
        }
    }
}

pub fn memlock(case: &Case, job: &JudgedJob) -> Vec<Finding> {
    // CAP_IPC_LOCK frees a measured process of the limit. A prediction for root still warns,
    // because other users of the launcher get the same limit.
    if job.environment.ipc_lock && job.forecast.is_none() {
        return Vec::new();
    }
    let mut findings = judge(case, job, Resource::Memlock, |environment, chain| {
        let bounds = chain.bounds();
        let low = bounds.is_below(case.node.required_memlock);
        let limit = if low { bounds.soft.or(bounds.hard) } else { bounds.soft }?.finite()?;
        let can_pin = format!("{} can pin {}", subject(case, job), units::bytes(limit));
        let mut cause = format!("Cause: {}.", chain.blame());
        cause.extend(job.forecast.and_then(|forecast| login_limit_note(case, forecast, chain)));
        Some(match (low, environment.ipc_lock) {
            (true, false) => {
                let mut summary = format!("{can_pin}; {}. {cause}", need(case));
                let more = job.forecast.and_then(|forecast| forecast.profile.on_low_memlock);
                summary.extend(more.map(|more| format!(" {more}")));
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
    if let Some((trial, failure)) = trials::failed_under(case, job.environment).next() {
        for finding in findings.iter_mut().filter(|finding| finding.severity == Severity::Fail) {
            finding.step = Some(failure.step.name().into());
            let source = format!("trial on {}", trial.device);
            finding.evidence.push(Evidence::new(source, trials::describe(failure)));
        }
    }
    let is_required = case.config.job_launchers.iter().any(|name| name == job.name);
    match job.forecast.map(|forecast| forecast.profile.kind) {
        Some(Kind::Login) => through_profiles(case, job.environment, findings),
        // Whoever starts a container can lift its limit, so the runtime's limit fails the node only
        // if the site lists the runtime in job_launchers.
        Some(Kind::Runtime) if !is_required => {
            findings.into_iter().map(|finding| finding.no_wider_than(Scope::Job)).collect()
        }
        _ => findings,
    }
}

/// A login's shell reads the system's profiles, which may change the limit, before it runs the job.
fn through_profiles(case: &Case, login: &Environment, mut findings: Vec<Finding>) -> Vec<Finding> {
    let (bounds, required) = (login.limits.memlock.bounds(), case.node.required_memlock);
    if bounds.is_below(required) {
        return profiles::unless_raised(case, bounds, findings);
    }
    findings.extend(match profiles::memlock(case, bounds) {
        // On a submit host, `submit::propagation` already reports a profile's low `ulimit`.
        _ if case.node.is(Role::Submit) => None,
        Ok(last) => last.filter(|(_, limit)| limit.is_below(required)).map(|(ulimit, _)| {
            let (text, at) = (&ulimit.text, &ulimit.at);
            let summary =
                format!("Shells that reach `{text}` ({at}) can pin too little; {}.", need(case));
            let finding = Finding::new(Code::MemlockLow, summary).at_most(Severity::Warn);
            finding.for_resource(Resource::Memlock).with_fix(profiles::raise(case, ulimit))
        }),
        Err(why) => Some(unknown::unreadable("What the profiles do to a login's limit", why)),
    });
    findings
}

/// A low limit is unknown, not a failure, if it suffices without the devices that may be unused.
fn need_in_doubt(case: &Case, limit: u64) -> Option<String> {
    let doubts: Vec<_> = case.hardware.usable().filter_map(|it| it.doubt.as_ref()).collect();
    let least = case.node.required_for(case.node.usable_devices - doubts.len());
    let why = doubts.first().filter(|_| limit >= least)?;
    Some(format!("Whether jobs use all these devices is unknown: {why}."))
}

/// The summary's subject, such as `Jobs under ssh`. A user-run launcher adds its process and user.
fn subject(case: &Case, job: &JudgedJob) -> String {
    let private = job.forecast.filter(|forecast| forecast.profile.kind == Kind::Private);
    match private.and_then(Forecast::daemon).map(|daemon| &daemon.process) {
        Some(it) => format!("{} (pid {}) of {}", job.subject, it.pid, case.user_name(it.uid)),
        None => job.subject.clone(),
    }
}

/// Explains why `ulimit -l` in a login shows a higher limit than the launcher's jobs get.
fn login_limit_note(case: &Case, forecast: &Forecast, chain: &Chain) -> Option<String> {
    let is_explained = chain.reads_limits_conf || chain.remedy == Remedy::Submitter;
    let login = case.login().filter(|_| !is_explained)?;
    let soft = login.job.limits.memlock.bounds().soft;
    let (name, limit) = (login.profile.name, units::limit(Resource::Memlock, soft));
    let why = forecast.profile.unlike_a_login;
    (soft > chain.bounds().soft)
        .then(|| format!(" `ulimit -l` over {name} says {limit}, but {why}."))
}

/// Lines of limits.conf that give some users too low a limit, while an ordinary user has enough.
pub fn memlock_of_some_users(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let required = case.node.required_memlock;
    if case.job != Job::default() || forecast.job.limits.memlock.bounds().is_below(required) {
        return Vec::new();
    }
    let users = everyone::users_with_lines(forecast, Resource::Memlock, |it| it.is_below(required));
    let jobs = users.iter().map(|user| Job { user: Some(user), ..Job::default() });
    let chains = jobs.map(|job| forecast.for_job(case.node, &job).limits.memlock);
    let finding = |chain: Chain| {
        let limit = units::limit(Resource::Memlock, chain.bounds().soft);
        let summary = format!("Some users' jobs can pin only {limit}; {}.", need(case));
        let finding =
            Finding::new(Code::MemlockLowForSomeUsers, summary).for_resource(Resource::Memlock);
        if case.hide_names {
            return finding.with_advice(
                "Run `rdma-health check` on the node to see whose line of limits.conf it is.",
            );
        }
        finding
            .adding(format!("Cause: {}.", chain.blame()))
            .with_evidence(steps(Resource::Memlock, &chain))
            .with_fix(fix::raise(case, forecast, Resource::Memlock, &chain))
    };
    chains.filter(|it| it.bounds().is_below(required)).map(finding).dedup().collect()
}

pub fn nofile(case: &Case, job: &JudgedJob) -> Vec<Finding> {
    let required = case.config.required_nofile;
    let failure = trials::failed_under(case, job.environment).next();
    let ran_out = failure.is_some_and(|(_, it)| it.errno == Errno::TooManyFiles);
    let tried = job.environment.limits.nofile.bounds().soft;
    judge(case, job, Resource::Nofile, |_, chain| {
        let fatal = ran_out && chain.bounds().soft <= tried;
        let limit = chain.bounds().soft?.finite()?;
        let why = match chain.oddities.iter().find(|it| it.code == Code::NofileLow) {
            Some(oddity) => &oddity.why,
            None if fatal || limit < required => &format!("a job needs {required}"),
            None => return None,
        };
        let (subject, cause) = (subject(case, job), chain.blame());
        let summary = format!("{subject} can open {limit} files; {why}. Cause: {cause}.");
        Some(Finding::new(Code::NofileLow, summary).at_most(Severity::fail_if(fatal)))
    })
}

pub fn address_space(case: &Case, job: &JudgedJob) -> Vec<Finding> {
    let buffer = case.node.required_per_device();
    let failure = trials::failed_under(case, job.environment).next();
    let unmapped = failure.is_some_and(|(_, it)| it.step == Step::Map);
    let tried = job.environment.limits.address_space.bounds().soft;
    judge(case, job, Resource::As, |_, chain| {
        let soft = chain.bounds().soft;
        let is_too_low = |&limit: &u64| limit <= buffer || (unmapped && soft <= tried);
        let limit = soft.and_then(Limit::finite).filter(is_too_low)?;
        let summary = format!(
            "{} can use {} of address space, too little for a program and a buffer of {}. Cause: {}.",
            subject(case, job),
            units::bytes(limit),
            units::bytes(buffer),
            chain.blame()
        );
        Some(Finding::new(Code::AddressSpaceLow, summary))
    })
}
