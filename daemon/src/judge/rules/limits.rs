//! Limits that are too low for a launcher's jobs.

use rdma_health_probes::limits_conf::{Action, Domain, Entry};
use rdma_health_probes::users::{Group, User};
use rdma_health_probes::verbs::Step;

use super::{Case, chain_evidence, fix, trials};
use crate::launchers::predict::{Chain, Forecast, Job, Remedy};
use crate::launchers::{Kind, sge, ssh};
use crate::model::report::{Code, Evidence, Finding, Fix, Limit, Resource, Scope, Severity};
use crate::model::text;

const MAX_RULES_TRIED: usize = 16;

/// Judges the job that was asked about. Its trouble is the node's only if an ordinary job has it too.
pub fn judge(
    (asked, ordinary): (&Chain, &Chain),
    shared_scope: Scope,
    rule: impl Fn(&Chain) -> Option<Finding>,
) -> Vec<Finding> {
    let Some(own) = rule(asked) else { return Vec::new() };
    let shared = rule(ordinary).filter(|shared| shared.severity == own.severity);
    match shared {
        Some(_) if asked.blame() == ordinary.blame() => {
            vec![Finding { scope: shared_scope, ..own }]
        }
        Some(shared) => vec![Finding { scope: shared_scope, ..shared }, own],
        None => vec![own],
    }
}

fn judge_resource(
    case: &Case,
    forecast: &Forecast,
    resource: Resource,
    rule: impl Fn(&Chain) -> Option<(Code, Severity, String)>,
) -> Vec<Finding> {
    let ordinary = case.ordinary(forecast);
    judge((&forecast.job[resource], &ordinary[resource]), Scope::Node, |chain| {
        let (code, severity, summary) = rule(chain)?;
        Some(
            Finding::new(code, severity, Scope::Job, summary)
                .for_resource(resource)
                .with_evidence(chain_evidence(resource, chain))
                .with_fix(fix::raise(case, forecast, resource, chain)),
        )
    })
}

/// `2 devices need 96 MiB`.
pub fn need(case: &Case) -> String {
    let required = text::bytes(case.node.required_memlock);
    match case.node.usable_devices {
        0 | 1 => format!("a job needs {required}"),
        many => {
            format!("{many} devices need {required}, since a buffer is charged once per device")
        }
    }
}

pub fn memlock(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let is_root = case.job.user.is_some_and(|user| user.uid == 0);
    let mut findings = judge_resource(case, forecast, Resource::Memlock, |chain| {
        let bounds = chain.bounds();
        let low = bounds.is_below(case.node.required_memlock);
        let limit = if low { bounds.soft.or(bounds.hard) } else { bounds.soft }?.finite()?;
        let can_pin = format!("{} can pin {}", subject(case, forecast), text::bytes(limit));
        let cause = format!("Cause: {}.{}", chain.blame(), false_comfort(case, forecast, chain));
        Some(match (low, is_root) {
            (true, false) => {
                (Code::MemlockLow, Severity::Fail, format!("{can_pin}; {}. {cause}", need(case)))
            }
            (true, true) => {
                let summary = format!("{can_pin}, though root itself is not held to that. {cause}");
                (Code::MemlockLow, Severity::Warn, summary)
            }
            (false, _) => {
                let summary = format!(
                    "{can_pin}: enough to start, but large buffers will not register. {cause}"
                );
                (Code::MemlockLimited, Severity::Warn, summary)
            }
        })
    });
    if let Some((device, failure)) = trials::first_failure(case, forecast) {
        let low = findings.iter_mut().filter(|finding| finding.severity == Severity::Fail);
        for finding in low {
            finding.step = Some(failure.step.name().into());
            finding
                .evidence
                .push(Evidence::new(format!("trial on {device}"), trials::describe(failure)));
        }
    }
    findings
}

fn subject(case: &Case, forecast: &Forecast) -> String {
    let launcher = &forecast.launcher;
    match (launcher.kind, forecast.daemon) {
        (Kind::Private, Some(daemon)) => {
            let process = &daemon.process;
            format!(
                "Jobs under {} (pid {}) of {}",
                launcher.name,
                process.pid,
                case.owner(process.uid)
            )
        }
        (Kind::Private | Kind::Added, _) => format!("Jobs under {}", launcher.name),
        _ => launcher.jobs.into(),
    }
}

/// Answers the admin who has just logged in and seen a good limit.
fn false_comfort(case: &Case, forecast: &Forecast, chain: &Chain) -> String {
    let login = case.login().and_then(|login| login.job.memlock.bounds().soft);
    let Some(login) = login.filter(|&login| Some(login) > chain.bounds().soft) else {
        return String::new();
    };
    let but = match (forecast.launcher.name, forecast.launcher.kind) {
        _ if chain.reads_limits_conf || chain.remedy == Remedy::Submitter => return String::new(),
        (sge::NAME, _) => "Grid Engine does not read limits.conf",
        (_, Kind::Private) => "a process keeps the limit that it started with",
        _ => "limits.conf is not read on this path",
    };
    format!(
        " `ulimit -l` over ssh says {}, but {but}.",
        text::limit(Resource::Memlock, Some(login))
    )
}

/// Lines of limits.conf that starve some users while the ordinary one is served.
pub fn memlock_of_some_users(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let (facts, required) = (case.node.facts, case.node.required_memlock);
    let ordinary = &forecast.job.memlock;
    if case.job != Job::default()
        || !ordinary.reads_limits_conf
        || ordinary.bounds().is_below(required)
    {
        return Vec::new();
    }
    let stack =
        if forecast.launcher.name == ssh::NAME { &facts.sshd_pam } else { &facts.slurm_pam };
    let entries =
        stack.iter().flatten().flat_map(|stack| &stack.limits).flat_map(|call| &call.entries);
    let may_starve = |entry: &&Entry| match &entry.action {
        Action::Set(setting) => {
            setting.resource == Resource::Memlock
                && setting.limit().is_some_and(|(limit, _)| limit.is_below(required))
        }
        action => *action == Action::Exempt,
    };
    let mut users: Vec<User> = entries
        .filter(may_starve)
        .filter_map(|entry| member_of(&entry.domain))
        .take(MAX_RULES_TRIED)
        .collect();
    users.dedup();
    let starved = users.iter().filter_map(|user| {
        let chain =
            forecast.for_job(case.node, &Job { user: Some(user), ..Job::default() }).memlock;
        chain.bounds().is_below(required).then_some(chain)
    });
    let finding = |chain: Chain| {
        let limit = text::limit(Resource::Memlock, chain.bounds().soft);
        let mut summary = format!("Some users' jobs can pin only {limit}; {}.", need(case));
        let finding = |summary| {
            Finding::new(Code::MemlockLowForSomeUsers, Severity::Warn, Scope::Job, summary)
                .for_resource(Resource::Memlock)
        };
        if case.hide_names {
            let advice =
                "Run `rdma-health check` on the node to see whose line of limits.conf it is.";
            return finding(summary).with_fix(Fix::advice(advice));
        }
        summary += &format!(" Cause: {}.", chain.blame());
        finding(summary)
            .with_evidence(chain_evidence(Resource::Memlock, &chain))
            .with_fix(fix::raise(case, forecast, Resource::Memlock, &chain))
    };
    starved.map(finding).collect()
}

/// A made-up user whom this domain, and as little else as can be, matches.
fn member_of(domain: &str) -> Option<User> {
    const UNUSED_ID: u32 = u32::MAX - 2;
    let nobody = User { uid: UNUSED_ID, gid: UNUSED_ID, ..User::default() };
    let in_group = |gid, name| User { groups: vec![Group { gid, name }], ..nobody.clone() };
    // System accounts run no jobs.
    let people = |ids: std::ops::RangeInclusive<u32>| {
        Some((*ids.start()).max(1000)).filter(|id| ids.contains(id))
    };
    match Domain::parse(domain)? {
        Domain::Everyone => None,
        Domain::Name if domain == "root" || domain.starts_with('%') => None,
        Domain::Name => Some(User { name: domain.into(), ..nobody }),
        Domain::Uids(uids) => Some(User { uid: people(uids)?, ..nobody }),
        Domain::Group(name) => Some(in_group(UNUSED_ID, Some(name.into()))),
        Domain::GroupId(gid) => Some(in_group(gid, None)),
        Domain::PrimaryGids(gids) => Some(User { gid: *gids.start(), ..nobody }),
    }
}

pub fn nofile(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let required = case.node.config.required_nofile;
    let ran_out = trials::first_failure(case, forecast).is_some_and(|(_, it)| it.errno == "EMFILE");
    let tried = forecast.job.nofile.bounds().soft;
    judge_resource(case, forecast, Resource::Nofile, |chain| {
        let fatal = ran_out && chain.bounds().soft <= tried;
        let limit = chain.bounds().soft?.finite().filter(|&limit| fatal || limit < required)?;
        let summary = format!(
            "{} can open {limit} files; a job needs {required}. Cause: {}.",
            subject(case, forecast),
            chain.blame()
        );
        Some((Code::NofileLow, if fatal { Severity::Fail } else { Severity::Warn }, summary))
    })
}

pub fn address_space(case: &Case, forecast: &Forecast) -> Vec<Finding> {
    let buffer = case.node.required_per_device();
    let unmapped =
        trials::first_failure(case, forecast).is_some_and(|(_, it)| it.step == Step::Map);
    let tried = forecast.job.address_space.bounds().soft;
    judge_resource(case, forecast, Resource::As, |chain| {
        let soft = chain.bounds().soft;
        let limit = soft
            .and_then(Limit::finite)
            .filter(|&it| it <= buffer || (unmapped && soft <= tried))?;
        let summary = format!(
            "{} get {} of address space, too little for a program and a buffer of {}. Cause: {}.",
            subject(case, forecast),
            text::bytes(limit),
            text::bytes(buffer),
            chain.blame()
        );
        Some((Code::AddressSpaceLow, Severity::Fail, summary))
    })
}
