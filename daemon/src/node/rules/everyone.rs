//! Decides whether a limit breaks the node for everyone. It does only if it fails every ordinary
//! user, every daemon through which a login can come, and pods that follow their vendor's recipe.

use itertools::Itertools;
use rdma_health_probes::limits_conf::{Action, Domain, Entry};
use rdma_health_probes::users::{Group, User};

use super::Case;
use crate::node::facts::environment::Environment;
use crate::node::facts::{FIRST_USER_ID, NOBODY};
use crate::node::launchers::Kind;
use crate::node::launchers::predict::{Forecast, Job};
use crate::report::{Finding, Limit, Resource, Scope, Severity};

/// At most this many limits.conf lines are checked by predicting a matching user's limits.
const MAX_LINES_TRIED: usize = 16;

/// Applies a rule to the job that was asked about. The finding gets `shared_scope` only if an
/// ordinary user's job has the same fault. Otherwise its scope is `job`.
pub fn judge(
    case: &Case,
    forecast: &Forecast,
    resource: Resource,
    shared_scope: Scope,
    rule: impl Fn(&Environment) -> Option<Finding>,
) -> Vec<Finding> {
    let Some(own) = rule(&forecast.job) else { return Vec::new() };
    let ordinary = case.ordinary(forecast);
    let Some(shared) = rule(&ordinary).filter(|shared| shared.severity == own.severity) else {
        return vec![own.no_wider_than(Scope::Job)];
    };
    let fails = |job: &Environment| rule(job).is_some_and(|it| it.severity == Severity::Fail);
    let spared = (shared.severity == Severity::Fail)
        .then(|| who_is_spared(case, forecast, resource, &ordinary, &fails))
        .flatten();
    let is_same = forecast.job.limits[resource].blame() == ordinary.limits[resource].blame();
    let shared = match spared {
        None if is_same => return vec![own.no_wider_than(shared_scope)],
        None => shared,
        Some(who) => shared.adding(who).at_most(Severity::Warn),
    };
    let own = (case.job != Job::default()).then(|| own.no_wider_than(Scope::Job));
    [shared.no_wider_than(shared_scope)].into_iter().chain(own).collect()
}

fn who_is_spared(
    case: &Case,
    forecast: &Forecast,
    resource: Resource,
    ordinary: &Environment,
    fails: &dyn Fn(&Environment) -> bool,
) -> Option<&'static str> {
    if let Some(who) = forecast.found.launcher.spared_by_ipc_lock()
        && !fails(&Environment { ipc_lock: true, ..ordinary.clone() })
    {
        return Some(who);
    }
    let gives_more = |limit: Limit| Some(limit) > ordinary.limits[resource].bounds().soft;
    let users = users_with_lines(forecast, resource, gives_more);
    let mut jobs = users.iter().map(|user| Job { user: Some(user), ..Job::default() });
    if jobs.any(|job| !fails(&forecast.for_job(case.node, &job))) {
        return Some("Other lines of limits.conf spare some users.");
    }
    let job = Job::default();
    let has_other_way_in = forecast.profile.kind == Kind::Login
        && forecast.under_other_daemons(case.node, &job).any(|job| !fails(&job));
    has_other_way_in.then_some("Logins through another listener are spared.")
}

/// One imaginary user for each line of limits.conf that sets a limit which `is_wanted` accepts, or
/// that turns pam_limits off.
pub fn users_with_lines(
    forecast: &Forecast,
    resource: Resource,
    is_wanted: impl Fn(Limit) -> bool,
) -> Vec<User> {
    let Some(pam) = forecast.launchers().find_map(|it| it.pam(forecast.daemon())) else {
        return Vec::new();
    };
    let has_such_limit = |entry: &&Entry| match &entry.action {
        Action::Set(setting) => {
            setting.resource == resource
                && setting.limit().is_some_and(|(limit, _)| is_wanted(limit))
        }
        action => *action == Action::Exempt,
    };
    let entries =
        pam.entries().filter(has_such_limit).filter(|it| !pam.not_people.contains(&it.domain));
    entries.filter_map(|entry| member_of(&entry.domain)).take(MAX_LINES_TRIED).dedup().collect()
}

/// An imaginary user who matches this limits.conf domain, and as few other domains as possible.
fn member_of(domain: &str) -> Option<User> {
    /// A uid and gid as high as LDAP or AD would give, so no local id range in limits.conf matches.
    const HIGH_ID: u32 = 2_000_000_000;
    let anyone = User { uid: HIGH_ID, gid: HIGH_ID, ..User::default() };
    let in_group = |gid, name| User { groups: vec![Group { gid, name }], ..anyone.clone() };
    match Domain::parse(domain)? {
        Domain::Everyone => Some(anyone),
        Domain::Name if domain == "root" || domain.starts_with('%') => None,
        Domain::Name => Some(User { name: domain.into(), ..anyone }),
        Domain::Uids(uids) => {
            let uid = FIRST_USER_ID.max(*uids.start());
            (uids.contains(&uid) && uids != (NOBODY..=NOBODY)).then_some(User { uid, ..anyone })
        }
        Domain::Group("root") | Domain::GroupId(0) => None,
        Domain::Group(name) => Some(in_group(HIGH_ID, Some(name.into()))),
        Domain::GroupId(gid) => Some(in_group(gid, None)),
        Domain::PrimaryGids(gids) => {
            (*gids.end() > 0).then(|| User { gid: *gids.start().max(&1), ..anyone })
        }
    }
}
