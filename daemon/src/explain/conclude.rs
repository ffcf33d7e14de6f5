//! The one cause that a log comes to, alone or beside the cluster's reports.

use std::collections::HashSet;

use jiff::tz::TimeZone;
use serde::Serialize;

use super::join::Connection;
use super::messages::{Cause, Level, Step};
use super::origin::short_name;
use super::runtimes::LowRuntimes;
use super::scan::{Match, Scan};
use super::timeline::sentence;
use super::verdicts::{BACKEND_FAILED, FOLLOWS, PORT_DOWN};
use super::{advice, blame};
use crate::cluster::{ClusterFinding, Summary, Unread};
use crate::report::event::EventKind;
use crate::report::{SCHEMA_VERSION, Status};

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

/// What the cluster's reports add to a log.
pub struct Reports<'a> {
    pub summary: Summary,
    pub connections: &'a [Connection],
    pub runtimes: LowRuntimes,
    /// In which times are told.
    pub zone: &'a TimeZone,
}

pub fn conclude(scan: Scan, cluster: Option<Summary>) -> Explanation {
    let zone = &TimeZone::UTC;
    let reports =
        |summary| Reports { summary, connections: &[], runtimes: Default::default(), zone };
    conclude_with(scan, cluster.map(reports))
}

pub fn conclude_with(scan: Scan, reports: Option<Reports>) -> Explanation {
    let Scan { lines, mut matches } = scan;
    let gravest = matches.iter().map(|entry| entry.level).min();
    let leading = leading(&matches);
    let conclusion = leading.first().map(|first| {
        let proof = proof(&leading, &matches);
        let subjects = match proof {
            Some((entry, _)) if entry.cause != Cause::Network => vec![entry],
            _ => leading.clone(),
        };
        let by_log = from_log(proof, first);
        match &reports {
            Some(reports) => with_reports(by_log, &subjects, reports),
            None => by_log,
        }
    });
    if let Some(reports) = &reports {
        let read = hosts_read(&reports.summary);
        for entry in &mut matches {
            let was_checked = entry.hosts.iter().all(|host| read.contains(&short_name(host)));
            let settled = conclusion.as_ref().map(|it| [it.cause]);
            let settled =
                settled.filter(|[it]| *it != Cause::Undetermined && entry.suspects.contains(it));
            let suspects = settled.as_ref().map_or(entry.suspects, |only| only);
            entry.next = advice::next_step(suspects, was_checked && !read.is_empty());
        }
    }
    let status = match gravest {
        Some(Level::Error) => Status::Fail,
        Some(_) => Status::Warn,
        None => Status::Ok,
    };
    let unread = reports.map(|reports| reports.summary.unread).unwrap_or_default();
    Explanation { schema: SCHEMA_VERSION, status, lines, matches, conclusion, unread }
}

/// How far a message may be from the root of a failure, wherever in the log it stands.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// The process says what failed in it.
    Root,
    /// A rank that dies leaves its peers without an answer, whatever it died of. And a library
    /// says that it did not start after the one below it has said why.
    MayFollow,
    Follows,
}

pub fn distance(entry: &Match) -> Distance {
    let is_vague = entry.step == Step::Init && entry.errno.is_none() && entry.suspects.len() > 1;
    match entry.suspects {
        suspects if suspects == FOLLOWS.0 || suspects == BACKEND_FAILED.0 => Distance::Follows,
        [Cause::Network, ..] => Distance::MayFollow,
        _ if is_vague => Distance::MayFollow,
        _ => Distance::Root,
    }
}

/// The gravest entries that are nearest the root. The earliest comes first.
fn leading(matches: &[Match]) -> Vec<&Match> {
    let rank = |entry: &Match| (entry.level, distance(entry));
    let best = matches.iter().map(rank).min();
    matches.iter().filter(|entry| Some(rank(entry)) == best).collect()
}

/// The entry that names a cause, and whether it is the failure itself rather than a warning that
/// would account for the failure.
fn proof<'a>(leading: &[&'a Match], all: &'a [Match]) -> Option<(&'a Match, bool)> {
    let is_specific =
        |entry: &&Match| ![Cause::Undetermined, Cause::Network].contains(&entry.cause);
    let direct = leading.iter().copied().find(is_specific);
    let accounts = |entry: &&Match| {
        // A port that was down from the start was never used, and so left no peer waiting.
        let was_unused = entry.proves == PORT_DOWN.1;
        let fits = |m: &&Match| {
            m.suspects.contains(&entry.cause) && !(was_unused && m.suspects[0] == Cause::Network)
        };
        entry.level > leading[0].level && leading.iter().any(fits)
    };
    let indirect = || all.iter().filter(is_specific).filter(accounts).min_by_key(|m| m.level);
    let unanswered = || (leading[0].cause == Cause::Network).then_some((leading[0], true));
    direct.map(|entry| (entry, true)).or_else(|| Some((indirect()?, false))).or_else(unanswered)
}

fn from_log(proof: Option<(&Match, bool)>, first: &Match) -> Conclusion {
    let (entry, certain) = proof.unwrap_or((first, false));
    let Match { cause, line, proves, suspects, .. } = entry;
    let open = suspects.iter().filter(|it| ![Cause::Undetermined, *cause].contains(it));
    let open = open.map(|cause| cause.as_str()).collect::<Vec<_>>().join(", ");
    let summary = match proof {
        _ if open.is_empty() => format!("{cause} (line {line}). {proves}"),
        Some(_) => format!("{cause} (line {line}). {proves} It fits: {open}."),
        None => format!("undetermined. Line {line} fits: {open}."),
    };
    Conclusion { cause: *cause, certain, summary, finding: None }
}

fn with_reports(mut by_log: Conclusion, subjects: &[&Match], reports: &Reports) -> Conclusion {
    let read = hosts_read(&reports.summary);
    let by_event = from_events(subjects, reports);
    let only = by_event.as_ref().map(|by_event| by_event.cause);
    let by_finding = subjects.iter().find_map(|entry| blame::finding(entry, only, reports, &read));
    match (by_event, by_finding) {
        (Some(by_event), by_finding) => {
            return Conclusion { finding: by_finding.and_then(|it| it.finding), ..by_event };
        }
        (None, Some(fit)) => return Conclusion { certain: fit.certain && by_log.certain, ..fit },
        (None, None) => {}
    }
    if let Some(remark) = subjects.iter().find_map(|entry| reports.runtimes.remark(entry)) {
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

fn hosts_read(summary: &Summary) -> HashSet<String> {
    summary.groups.iter().flat_map(|group| &group.hosts.0).map(|host| short_name(host)).collect()
}

/// What happened to an end at the time. It is certain only for a link that is known to have been
/// in use, and a time that needs no guess.
fn from_events(subjects: &[&Match], reports: &Reports) -> Option<Conclusion> {
    let faults = subjects.iter().flat_map(|entry| {
        let fits = |cause| {
            entry.suspects.contains(&cause)
                || (cause == Cause::NoDevice && entry.suspects.contains(&Cause::Link))
        };
        let connections = reports.connections.iter().filter(|it| it.entry == entry.line);
        let faults = connections.flat_map(|it| it.faults().map(move |fault| (it, fault)));
        faults.filter(move |(_, (cause, ..))| fits(*cause))
    });
    let weighed = faults.map(|(connection, (cause, place, event))| {
        let is_loss = matches!(cause, Cause::Link | Cause::NoDevice);
        let is_timed = !connection.time_is_assumed && event.earliest.is_none();
        let certain = is_loss && place.device_is_certain && is_timed;
        // A change of state has its own time, and a counter only that of the next cycle.
        let rank = (!certain, !is_loss, event.kind == EventKind::Counter);
        (rank, connection.line, cause, place, event)
    });
    let ((is_guess, ..), line, cause, place, event) = weighed.min_by_key(|(rank, ..)| *rank)?;
    let summary = format!("{cause} (line {line}). {}.", sentence(place, event, reports.zone));
    Some(Conclusion { cause, certain: !is_guess, summary, finding: None })
}
