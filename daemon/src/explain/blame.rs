//! Looks in the hosts' reports for the finding that accounts for a message.

use std::collections::HashSet;

use super::conclude::{Conclusion, Reports};
use super::entry::Match;
use super::join::Endpoint;
use super::messages::Cause;
use super::origin::short_name;
use crate::cluster::view::ClusterFinding;
use crate::node::launchers;
use crate::report::{Code, Finding, Resource, Scope, Severity};
use crate::units;

/// Finds a finding whose cause is one of `entry.suspects`, and is `only` if that is given. `read`
/// has the short names of the hosts that gave a report.
pub fn finding(
    entry: &Match,
    only: Option<Cause>,
    reports: &Reports,
    read: &HashSet<String>,
) -> Option<Conclusion> {
    let findings = reports.survey.faults.iter().flatten().flat_map(ClusterFinding::by_fix);
    let nearby = findings.filter(applies_to(entry, reports, read));
    let fits = nearby.filter_map(|shared| fit(entry, shared));
    // The findings are sorted gravest first, and `min_by_key` takes the first in a tie.
    fits.filter(|fit| only.is_none_or(|only| only == fit.cause)).min_by_key(|fit| {
        let severity = fit.finding.as_ref().map(|shared| shared.finding.severity);
        (!fit.certain, severity, entry.suspects.iter().position(|&cause| cause == fit.cause))
    })
}

/// Makes a test for whether a finding applies to the hosts that printed a message, or to the
/// endpoints of its connections. A message that names no host may have come from any.
fn applies_to(
    entry: &Match,
    reports: &Reports,
    read: &HashSet<String>,
) -> impl Fn(&&ClusterFinding) -> bool {
    let hosts: HashSet<_> = entry.hosts.iter().map(|host| short_name(host)).collect();
    let any_read = !hosts.is_disjoint(read);
    let connections = reports.connections.iter().filter(|it| it.entry_line == entry.line);
    let endpoints = connections.flat_map(|it| it.endpoints());
    let endpoints: Vec<_> = endpoints.map(|it| (short_name(&it.host), it)).collect();
    move |shared| {
        use Cause::*;
        let cause = cause_of(&shared.finding);
        let is_of_submit_host = shared.finding.scope == Scope::Submit;
        if is_of_submit_host && !(cause == Some(Memlock) && any_read) {
            return true;
        }
        // A fault of one rail does not explain a message about another rail.
        let is_of_one_rail = matches!(cause, Some(Link | Gid | Mtu | Pkey | Pcie))
            || shared.finding.code.traffic_test().is_some();
        let device = shared.finding.device.as_ref().filter(|_| is_of_one_rail);
        let devices = &entry.devices;
        let is_named = device.is_none_or(|it| devices.is_empty() || devices.contains(it));
        if hosts.is_empty() && endpoints.is_empty() {
            return is_named;
        }
        let may_be = |endpoint: &Endpoint| {
            device.is_none() || !endpoint.device_is_certain || endpoint.device.as_ref() == device
        };
        let reached = if is_of_submit_host { &shared.affected } else { &shared.hosts };
        let reached: HashSet<_> = reached.0.iter().map(|host| short_name(host)).collect();
        (is_named && !reached.is_disjoint(&hosts))
            || endpoints.iter().any(|(host, end)| reached.contains(host) && may_be(end))
    }
}

fn fit(entry: &Match, shared: &ClusterFinding) -> Option<Conclusion> {
    let finding = &shared.finding;
    let cause = cause_of(finding).filter(|cause| entry.suspects.contains(cause))?;
    let proved = entry.cause == cause;
    let shown = |limit| units::limit(Resource::Memlock, limit);
    let is = |code: Code| finding.code == code;
    let is_limited = is(Code::MemlockLimited)
        || launchers::propagating().any(|(_, terms)| is(terms.limited_memlock));
    let certain = match entry.memlock {
        // The report gives an ordinary user's limit, which may not be that of the job's user.
        _ if is(Code::MemlockLowForSomeUsers) => false,
        _ if finding.is_suspicion() => false,
        Some(_) if cause == Cause::Memlock => {
            (shown(entry.memlock) == shown(shared.memlock)).then_some(proved)?
        }
        _ if is_limited || (finding.severity == Severity::Info && !proved) => return None,
        _ => proved && cause != Cause::Memlock && !entry.hosts.is_empty(),
    };
    let hosts = shared.hosts.folded();
    let mut propagated = launchers::propagating().flat_map(|(_, terms)| terms.memlock_codes());
    let summary = if propagated.any(is) {
        format!("{hosts}'s {} was propagated.", shown(shared.memlock))
    } else {
        let example = shared.example_host.as_ref().map(|it| format!("For example, on {it}: "));
        format!("{} on {hosts}. {}{}", finding.code, example.unwrap_or_default(), finding.summary)
    };
    Some(Conclusion {
        cause,
        certain,
        summary,
        suspects: Vec::new(),
        finding: Some(shared.clone()),
    })
}

fn cause_of(finding: &Finding) -> Option<Cause> {
    let is_about_nofile = finding.resource.as_deref() == Some(Resource::Nofile.name());
    let of_submitter = (finding.scope == Scope::Submit && is_about_nofile).then_some(Cause::Nofile);
    finding.code.known()?.entry().explains.or(of_submitter)
}
