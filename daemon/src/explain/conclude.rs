//! Picks the one cause of a failure, from the log alone or together with the hosts' reports.

use std::collections::HashSet;

use itertools::Itertools;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::entry::Match;
use super::join::Connection;
use super::messages::{Cause, Death, Level, Role, Step};
use super::origin::short_name;
use super::ranking::{self, Suspect};
use super::runtimes::LowRuntimes;
use super::scan::Scan;
use super::timeline::describe_event;
use super::{blame, first_cause, nccl_setup};
use crate::cluster::Survey;
use crate::cluster::view::{ClusterFinding, Gaps};
use crate::report::event::EventKind;
use crate::report::{SCHEMA_VERSION, Status};

/// What `--json` prints. `gaps` and `connections` are empty without `--cluster`.
#[derive(Debug, Serialize)]
pub struct Explanation {
    pub schema: u32,
    pub status: Status,
    pub lines: u64,
    pub matches: Vec<Match>,
    /// `null` if nothing matched.
    pub conclusion: Option<Conclusion>,
    #[serde(flatten)]
    pub gaps: Gaps,
    pub connections: Vec<Connection>,
    pub nccl: Vec<nccl_setup::Group>,
}

#[derive(Debug, Default, Serialize)]
pub struct Conclusion {
    pub cause: Cause,
    /// False if the cause fits the log, but the log does not prove it.
    pub certain: bool,
    pub summary: String,
    /// The likeliest of the causes that are still open.
    pub suspects: Vec<Suspect>,
    /// The finding in the cluster's reports that accounts for the log.
    pub finding: Option<ClusterFinding>,
}

/// What the cluster's reports add to a log.
pub struct Reports {
    pub survey: Survey,
    pub connections: Vec<Connection>,
    pub runtimes: LowRuntimes,
    /// The time zone in which the times of events are printed.
    pub zone: TimeZone,
}

pub fn conclude(scan: Scan, reports: Option<Reports>) -> Explanation {
    let (status, lines, mut matches) = (scan.status(), scan.lines, scan.matches);
    let hosts = reports.iter().flat_map(|it| &it.survey.groups).flat_map(|it| &it.hosts.0);
    let read: HashSet<_> = hosts.map(|host| short_name(host)).collect();
    let leading = leading(&matches);
    let conclusion = leading.first().map(|first| {
        let proof = proof(&leading, &matches);
        let subjects = match proof {
            Some((entry, _)) if entry.cause != Cause::Network => vec![entry],
            _ => leading.clone(),
        };
        let by_log = from_log(proof, first, &matches);
        let Some(reports) = &reports else { return by_log };
        if by_log.cause == Cause::Application {
            // The rank may have ended because its link did, which only the hosts' events show.
            let symptoms: Vec<_> = matches.iter().filter(|_| !by_log.certain).collect();
            return from_events(&symptoms, reports).unwrap_or(by_log);
        }
        with_reports(by_log, &subjects, reports, &read)
    });
    let settled = conclusion.as_ref().map(|it| it.cause).filter(|it| *it != Cause::Undetermined);
    for entry in matches.iter_mut().filter(|_| reports.is_some()) {
        let was_checked = entry.hosts.iter().all(|host| read.contains(&short_name(host)));
        entry.advise(settled, was_checked && !read.is_empty());
    }
    let (gaps, connections) =
        reports.map(|it| (it.survey.gaps, it.connections)).unwrap_or_default();
    let (schema, nccl) = (SCHEMA_VERSION, scan.nccl);
    Explanation { schema, status, lines, matches, conclusion, gaps, connections, nccl }
}

/// The gravest entries that are nearest to the root cause. The earliest of them comes first.
fn leading(matches: &[Match]) -> Vec<&Match> {
    let says_little = |entry: &Match| entry.explains_no_error() || !entry.is_listed;
    let mut leading = matches.iter().min_set_by_key(|it| (it.level, distance(it), says_little(it)));
    // If every error only follows from something, a warning of a fault says more than they do.
    let is_a_fault = |it: &&Match| {
        (it.level, it.role, distance(it)) == (Level::Warning, Role::Ordinary, Distance::Root)
    };
    if leading.first().is_some_and(|it| distance(it) == Distance::Follows)
        && matches.iter().any(|it| is_a_fault(&it))
    {
        leading = matches.iter().filter(is_a_fault).collect();
    }
    if let Some(earliest) = leading.iter().position_min_by(|a, b| first_cause::order(a, b)) {
        leading[..=earliest].rotate_right(1);
    }
    leading
}

/// How far a message may be from the root cause. Its position in the log does not matter.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// The process reports a failure of its own.
    Root,
    /// The message may be a consequence of another failure: a timeout because a peer died, or a
    /// vague "failed to start" from a library whose lower layer has already logged the reason.
    MayFollow,
    Follows,
}

pub fn distance(entry: &Match) -> Distance {
    let is_vague = entry.step == Step::Init && entry.errno.is_none() && entry.suspects.len() > 1;
    match entry.suspects[..] {
        _ if entry.follows_something() => Distance::Follows,
        _ if entry.death().is_some() => Distance::Root,
        [Cause::Network, ..] => Distance::MayFollow,
        [_, _, ..] if entry.may_follow_a_death() => Distance::MayFollow,
        _ if is_vague && entry.role != Role::Slowdown => Distance::MayFollow,
        _ => Distance::Root,
    }
}

/// Finds the entry that names a cause. The flag is true if that entry is the failure itself, and
/// false if it is a warning that would account for the failure.
fn proof<'a>(leading: &[&'a Match], all: &'a [Match]) -> Option<(&'a Match, bool)> {
    let is_specific =
        |entry: &&Match| ![Cause::Undetermined, Cause::Network].contains(&entry.cause);
    let direct = leading.iter().copied().find(is_specific);
    let accounts = |entry: &&Match| {
        let was_unused = entry.role == Role::UnusedPort;
        let fits = |m: &&Match| {
            m.suspects.contains(&entry.cause) && !(was_unused && m.suspects[0] == Cause::Network)
        };
        let is_a_warning = entry.level > leading[0].level && entry.death().is_none();
        is_a_warning && !entry.explains_no_error() && leading.iter().any(fits)
    };
    let indirect = || all.iter().filter(is_specific).filter(accounts).min_by_key(|m| m.level);
    let unanswered = || (leading[0].cause == Cause::Network).then_some((leading[0], true));
    direct.map(|entry| (entry, true)).or_else(|| Some((indirect()?, false))).or_else(unanswered)
}

fn from_log(proof: Option<(&Match, bool)>, first: &Match, all: &[Match]) -> Conclusion {
    let (entry, is_the_failure) = proof.unwrap_or((first, false));
    let Match { cause, line, proves, .. } = entry;
    let is_gravest = all.iter().all(|other| other.level >= entry.level);
    let certain = is_the_failure
        && is_gravest
        && match entry.death() {
            Some(death) => death != Death::Exit,
            // The peer may have died, and have said so in another log.
            None => *cause == Cause::Application || !entry.may_follow_a_death(),
        };
    let mut summary = format!("{cause} (line {line}). {proves}");
    let suspects = ranking::likeliest(entry);
    let names = suspects.iter().map(|suspect| suspect.cause).join(", then ");
    if entry.death().is_some() && all.iter().any(Match::follows_something) {
        summary += if certain {
            " RDMA is not to blame: the errors of its peers follow from that."
        } else {
            " The errors of its peers may follow from that."
        };
    } else if certain && matches!(entry.death(), Some(Death::Hardware | Death::OutOfMemory)) {
        summary += " RDMA is not to blame.";
    }
    if !suspects.is_empty() {
        let is_of_network = entry.suspects[0] == Cause::Network && *cause != Cause::Network;
        let kind = if is_of_network { " It may be the network." } else { "" };
        summary += &format!("{kind} Suspect {names}.");
    }
    Conclusion { cause: *cause, certain, summary, suspects, finding: None }
}

fn with_reports(
    mut by_log: Conclusion,
    subjects: &[&Match],
    reports: &Reports,
    read: &HashSet<String>,
) -> Conclusion {
    let by_event = from_events(subjects, reports);
    let only = by_event.as_ref().map(|by_event| by_event.cause);
    let by_finding = subjects.iter().find_map(|entry| blame::finding(entry, only, reports, read));
    if let Some(by_event) = by_event {
        return Conclusion { finding: by_finding.and_then(|it| it.finding), ..by_event };
    }
    if let Some(fit) = by_finding {
        return Conclusion { certain: fit.certain && by_log.certain, ..fit };
    }
    if let Some(remark) = subjects.iter().find_map(|entry| reports.runtimes.describe_for(entry)) {
        return Conclusion { summary: format!("{} {remark}", by_log.summary), ..by_log };
    }
    let missing = subjects[0].hosts.iter().filter(|host| !read.contains(&short_name(host)));
    by_log.summary += &match crate::units::hostlist::fold(missing) {
        _ if read.is_empty() => " No report could be read.".into(),
        missing if !missing.is_empty() => format!(" There is no report from {missing}."),
        _ if by_log.cause == Cause::Memlock => " No report shows that limit: it came from the \
            user's own shell or script, from a submit host that was not asked, or has been changed."
            .into(),
        _ => " The reports show no such fault now.".to_owned(),
    };
    by_log
}

/// Blames a port or device event at either end of a failed connection. The blame is certain only if
/// the job surely used the lost link or device, and both log line and event have exact times.
fn from_events(subjects: &[&Match], reports: &Reports) -> Option<Conclusion> {
    let faults = subjects.iter().flat_map(|entry| {
        let fits = |cause| {
            entry.suspects.contains(&cause)
                || (cause == Cause::NoDevice && entry.suspects.contains(&Cause::Link))
        };
        let connections = reports.connections.iter().filter(|it| it.entry_line == entry.line);
        let faults = connections.flat_map(|it| it.faults().map(move |fault| (it, fault)));
        faults.filter(move |(_, (cause, ..))| fits(*cause))
    });
    let weighed = faults.map(|(connection, (cause, endpoint, event))| {
        let is_loss = matches!(cause, Cause::Link | Cause::NoDevice);
        let is_timed = !connection.time_is_assumed && event.earliest.is_none();
        let certain = is_loss && endpoint.device_is_certain && is_timed;
        // Counter events rank last, because they are dated only by the poll that noticed them.
        let rank = (!certain, !is_loss, event.kind == EventKind::Counter);
        (rank, connection.line, cause, endpoint, event)
    });
    let ((is_guess, ..), line, cause, endpoint, event) = weighed.min_by_key(|(rank, ..)| *rank)?;
    let summary =
        format!("{cause} (line {line}). {}.", describe_event(endpoint, event, &reports.zone));
    Some(Conclusion { cause, certain: !is_guess, summary, ..Conclusion::default() })
}
