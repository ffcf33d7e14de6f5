//! The finding in the cluster's reports that accounts for a message.

use std::collections::HashSet;

use super::conclude::{Conclusion, Reports};
use super::join::Place;
use super::messages::Cause;
use super::origin::short_name;
use super::scan::Match;
use crate::cluster::ClusterFinding;
use crate::node::launchers;
use crate::report::{Code, Finding, Resource, Scope, Severity};
use crate::units;

/// Of any cause that the entry leaves open, or of `only` that. `read` are the hosts with a report.
pub fn finding(
    entry: &Match,
    only: Option<Cause>,
    reports: &Reports,
    read: &HashSet<String>,
) -> Option<Conclusion> {
    let connections = reports.connections.iter().filter(|it| it.entry == entry.line);
    let hosts: HashSet<_> = entry.hosts.iter().map(|host| short_name(host)).collect();
    let scene = Scene {
        entry,
        any_read: !hosts.is_disjoint(read),
        hosts,
        places: connections
            .flat_map(|it| it.places())
            .map(|it| (short_name(&it.host), it))
            .collect(),
    };
    let nearby = reports.summary.findings.iter().filter(|shared| scene.has(shared));
    let fits = nearby.filter_map(|shared| fit(entry, shared));
    // The findings are sorted gravest first, and the first of equals is taken.
    fits.filter(|fit| only.is_none_or(|only| only == fit.cause)).min_by_key(|fit| {
        let severity = fit.finding.as_ref().map(|shared| shared.finding.severity);
        (!fit.certain, severity, entry.suspects.iter().position(|&cause| cause == fit.cause))
    })
}

/// Where a message was written, and whom it is about. Hosts go by their short names.
struct Scene<'a> {
    entry: &'a Match,
    hosts: HashSet<String>,
    any_read: bool,
    places: Vec<(String, &'a Place)>,
}

impl Scene<'_> {
    /// A log that names no host may have come from any.
    fn has(&self, shared: &ClusterFinding) -> bool {
        use Cause::*;
        let cause = cause_of(&shared.finding);
        let from_afar = shared.finding.scope == Scope::Submit;
        if from_afar && !(cause == Some(Memlock) && self.any_read) {
            return true;
        }
        // One rail's fault says nothing of a message about another.
        let is_of_one_rail = matches!(cause, Some(Link | Gid | Mtu | Pkey | Pcie));
        let device = shared.finding.device.as_ref().filter(|_| is_of_one_rail);
        let devices = &self.entry.devices;
        let is_named = device.is_none_or(|it| devices.is_empty() || devices.contains(it));
        if self.hosts.is_empty() && self.places.is_empty() {
            return is_named;
        }
        let may_be = |place: &Place| {
            device.is_none() || !place.device_is_certain || place.device.as_ref() == device
        };
        let reached = if from_afar { &shared.affected } else { &shared.hosts };
        let reached: HashSet<_> = reached.0.iter().map(|host| short_name(host)).collect();
        (is_named && !reached.is_disjoint(&self.hosts))
            || self.places.iter().any(|(host, place)| reached.contains(host) && may_be(place))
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
        // The report gives the limit of an ordinary user, not of the one whom this is about.
        _ if is(Code::MemlockLowForSomeUsers) => false,
        Some(_) if cause == Cause::Memlock => {
            (shown(entry.memlock) == shown(shared.memlock)).then_some(proved)?
        }
        _ if is_limited || (finding.severity == Severity::Info && !proved) => return None,
        _ => proved && cause != Cause::Memlock && !entry.hosts.is_empty(),
    };
    let hosts = shared.hosts.folded();
    let summary =
        if launchers::propagating().any(|(_, terms)| terms.memlock_codes().into_iter().any(is)) {
            format!("{hosts}'s {} was propagated.", shown(shared.memlock))
        } else {
            format!("{} on {hosts}. {}", finding.code, finding.summary)
        };
    Some(Conclusion { cause, certain, summary, finding: Some(shared.clone()) })
}

fn cause_of(finding: &Finding) -> Option<Cause> {
    let is_about_nofile = finding.resource.as_deref() == Some(Resource::Nofile.name());
    let of_submitter = (finding.scope == Scope::Submit && is_about_nofile).then_some(Cause::Nofile);
    finding.code.known()?.entry().explains.or(of_submitter)
}
