//! The one cause that a log comes to, alone or beside the cluster's reports.

use std::collections::HashSet;

use serde::Serialize;

use super::messages::{Cause, Level};
use super::scan::{Match, Scan};
use crate::commands::cluster::{ClusterFinding, Hosts, Summary, Unread};
use crate::launchers;
use crate::model::report::{Code, Finding, Resource, SCHEMA_VERSION, Scope, Severity, Status};
use crate::model::text;

/// What `--json` prints.
#[derive(Debug, Serialize)]
pub struct Explanation {
    pub schema: u32,
    pub status: Status,
    pub lines: u64,
    pub matches: Vec<Match>,
    /// `null` where nothing matched.
    pub conclusion: Option<Conclusion>,
    /// The targets of `--cluster` that gave no report.
    pub unread: Vec<Unread>,
}

#[derive(Debug, Serialize)]
pub struct Conclusion {
    pub cause: Cause,
    /// False where the cause fits the log, but the log does not prove it.
    pub certain: bool,
    pub summary: String,
    /// The finding in the cluster's reports that accounts for the log.
    pub finding: Option<ClusterFinding>,
}

pub fn conclude(scan: Scan, cluster: Option<Summary>) -> Explanation {
    let Scan { lines, matches } = scan;
    let gravest = matches.iter().map(|entry| entry.level).min();
    // The earliest comes first, for later errors tend to follow from it.
    let leading: Vec<&Match> = matches.iter().filter(|m| Some(m.level) == gravest).collect();
    let conclusion = leading.first().map(|first| {
        let proof = proof(&leading, &matches);
        let subjects = proof.map_or_else(|| leading.clone(), |(entry, _)| vec![entry]);
        let by_log = from_log(proof, first);
        match &cluster {
            Some(cluster) => with_reports(by_log, &subjects, cluster),
            None => by_log,
        }
    });
    let status = match gravest {
        Some(Level::Error) => Status::Fail,
        Some(_) => Status::Warn,
        None => Status::Ok,
    };
    let unread = cluster.map(|cluster| cluster.unread).unwrap_or_default();
    Explanation { schema: SCHEMA_VERSION, status, lines, matches, conclusion, unread }
}

/// The entry that names a cause, and whether it is the failure itself rather than a warning that
/// would account for the failure.
fn proof<'a>(leading: &[&'a Match], all: &'a [Match]) -> Option<(&'a Match, bool)> {
    let names_cause = |entry: &&Match| entry.cause != Cause::Undetermined;
    // A rank that dies leaves its peers without an answer, whatever it died of.
    let only_follows =
        |entry: &Match| entry.cause == Cause::Network && entry.line > leading[0].line;
    let direct = leading.iter().copied().filter(names_cause).find(|entry| !only_follows(entry));
    let accounts = |entry: &&Match| {
        entry.level > leading[0].level && leading.iter().any(|m| m.suspects.contains(&entry.cause))
    };
    let indirect = || all.iter().filter(names_cause).filter(accounts).min_by_key(|m| m.level);
    direct.map(|entry| (entry, true)).or_else(|| Some((indirect()?, false)))
}

fn from_log(proof: Option<(&Match, bool)>, first: &Match) -> Conclusion {
    let (cause, certain, summary) = match proof {
        Some((entry, certain)) => (
            entry.cause,
            certain,
            format!("{} (line {}). {}", entry.cause, entry.line, entry.proves),
        ),
        None => {
            let named = first.suspects.iter().filter(|&&cause| cause != Cause::Undetermined);
            let named: Vec<_> = named.map(|cause| cause.as_str()).collect();
            let summary = format!("undetermined. Line {} fits: {}.", first.line, named.join(", "));
            (Cause::Undetermined, false, summary)
        }
    };
    Conclusion { cause, certain, summary, finding: None }
}

fn with_reports(mut by_log: Conclusion, subjects: &[&Match], cluster: &Summary) -> Conclusion {
    let read: HashSet<_> = cluster.groups.iter().flat_map(|group| short(&group.hosts)).collect();
    for entry in subjects {
        let hosts: HashSet<_> = entry.hosts.iter().map(|host| short_name(host)).collect();
        let any_read = !hosts.is_disjoint(&read);
        let nearby = cluster.findings.iter().filter(|shared| bears_on(shared, &hosts, any_read));
        // The findings are sorted gravest first, and the first of equals is taken.
        let best = nearby.filter_map(|shared| fit(entry, shared)).min_by_key(|fit| !fit.certain);
        if let Some(fit) = best {
            let certain = fit.certain && by_log.certain;
            return Conclusion { certain, ..fit };
        }
    }
    let missing = subjects[0].hosts.iter().filter(|host| !read.contains(&short_name(host)));
    by_log.summary += &match crate::model::hostlist::fold(missing) {
        _ if read.is_empty() => " No report could be read.".into(),
        missing if !missing.is_empty() => format!(" There is no report from {missing}."),
        _ if by_log.cause == Cause::Memlock => " No report shows that limit: it came from the \
            user's own shell or script, from a submit host that was not asked, or has been changed."
            .into(),
        _ => " The reports show no such fault now.".to_owned(),
    };
    by_log
}

/// Logs and reports do not agree on whether a name has its domain.
fn short_name(host: &str) -> String {
    host.split('.').next().unwrap_or(host).to_ascii_lowercase()
}

fn short(hosts: &Hosts) -> impl Iterator<Item = String> {
    hosts.0.iter().map(|host| short_name(host))
}

/// A log that names no host may have come from any.
fn bears_on(shared: &ClusterFinding, hosts: &HashSet<String>, any_read: bool) -> bool {
    let from_afar = shared.finding.scope == Scope::Submit;
    let reached = if from_afar { &shared.affected } else { &shared.hosts };
    let is_joined = cause_of(&shared.finding) == Some(Cause::Memlock) && any_read;
    hosts.is_empty()
        || (from_afar && !is_joined)
        || short(reached).any(|host| hosts.contains(&host))
}

fn fit(entry: &Match, shared: &ClusterFinding) -> Option<Conclusion> {
    let finding = &shared.finding;
    let cause = cause_of(finding).filter(|cause| entry.suspects.contains(cause))?;
    let proved = entry.cause == cause;
    let shown = |limit| text::limit(Resource::Memlock, limit);
    let is = |code: Code| finding.code == code.as_str();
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
    use Code::*;
    let about_nofile = finding.resource.as_deref() == Some(Resource::Nofile.name());
    Some(match *Code::ALL.iter().find(|known| known.as_str() == finding.code)? {
        MemlockLow | MemlockLimited | MemlockLowForSomeUsers | SubmitShellMemlockLow => {
            Cause::Memlock
        }
        code if launchers::propagating().any(|(_, it)| it.memlock_codes().contains(&code)) => {
            Cause::Memlock
        }
        NofileLow => Cause::Nofile,
        _ if finding.scope == Scope::Submit && about_nofile => Cause::Nofile,
        AddressSpaceLow => Cause::AddressSpace,
        DeviceExhausted
        | DeviceNearlyFull
        | FirmwareRefused
        | TranslationTableSmall
        | JobHoldsManyObjects => Cause::DeviceCapacity,
        ProviderMissing | LibibverbsMissing => Cause::Provider,
        UverbsMissing | DeviceNodeMissing | DeviceNodeClosed | DeviceNodeRestricted
        | NetnsExclusive => Cause::Access,
        NoDevices | DeviceGone => Cause::NoDevice,
        NoActivePort | NoSubnetManager | RoceGidMissing | PortLost | TooFewActivePorts => {
            Cause::Network
        }
        GpuPeerMemoryMissing => Cause::GpuMemory,
        _ => return None,
    })
}
