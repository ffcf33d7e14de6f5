//! The survey as text for 80 columns.

use super::{
    Change, ChangeLog, ClusterFinding, Difference, Gaps, Group, Libraries, Muted, OldReports,
    Survey, Unread, Version,
};
use crate::report::Status;
use crate::report::view::{describe_fix, maintenance};
use crate::text::count;
use crate::text::table::{self, Cell};
use crate::text::wrap::{clipped, paragraph};
use crate::units::hostlist;
use crate::units::time::local_time;

const CHANGES_SHOWN: usize = 100;
const DIFFERENCES_SHOWN: usize = 8;
const FIXES_SHOWN: usize = 3;
const FILES_SHOWN: usize = 5;
const MUTES_SHOWN: usize = 8;
const VERSIONS_SHOWN: usize = 8;
const ADD_A_SUBMIT_HOST: &str = "Jobs on these nodes take the memlock limit of the host that \
    submits them, and the list has no such host. Add your login nodes to it.";

pub fn text(survey: &Survey) -> String {
    let clusters = survey.groups.chunk_by(|a, b| a.peers.cluster == b.peers.cluster);
    let mut sections = vec![heading(survey)];
    sections.extend(clusters.map(table));
    sections.extend(survey.faults.iter().map(|fault| describe_fault(fault)));
    sections.extend((!survey.muted.is_empty()).then(|| describe_muted(&survey.muted)));
    sections.extend(survey.lacks_submit_host.then(|| paragraph("", "", ADD_A_SUBMIT_HOST)));
    sections.extend(survey.libraries.iter().map(describe_libraries));
    sections.extend(survey.changes.iter().map(describe_changes));
    sections.extend((survey.versions.len() > 1).then(|| describe_versions(&survey.versions)));
    sections.extend(describe_gaps(&survey.gaps));
    sections.join("\n")
}

/// Describes the first `most` items, and then counts the rest on a line that starts with `indent`.
fn first_of<T>(items: &[T], most: usize, indent: &str, describe: impl Fn(&T) -> String) -> String {
    let rest = items.len().saturating_sub(most);
    let more = (rest > 0).then(|| format!("{indent}and {rest} more, in --json\n"));
    items.iter().take(most).map(describe).chain(more).collect()
}

fn describe_versions(versions: &[Version]) -> String {
    let describe = |Version { version, hosts }: &Version| {
        let version = clipped(version.as_deref().unwrap_or("0.1.0"));
        paragraph("  ", "      ", &format!("{version}: {}", hosts.folded()))
    };
    let title = format!("The hosts run {} versions of rdma-health:\n", versions.len());
    title + &first_of(versions, VERSIONS_SHOWN, "  ", describe)
}

/// A variable's value is never wrapped, so that it can be pasted.
fn describe_libraries(Libraries { peers, hosts, unknown, variables }: &Libraries) -> String {
    let class = peers.class.as_ref().map(|class| format!(" ({class})")).unwrap_or_default();
    let mut out = paragraph("", "    ", &format!("For jobs on {}{class}:", hosts.folded()));
    for (name, variable) in variables {
        out.extend(variable.value.iter().map(|value| format!("  {name}={value}\n")));
        let why_none = variable.why_none.as_ref().map(|why| format!("No {name}: {why}."));
        out.extend(why_none.map(|why| paragraph("  ", "      ", &why)));
    }
    if !unknown.0.is_empty() {
        let text = format!("the rails of {}", unknown.folded());
        out += &paragraph("  ? not known: ", "      ", &text);
    }
    out
}

/// Returns one paragraph for each kind of target that gave no report, or an old one.
pub fn describe_gaps(Gaps { unread, old, passed_over }: &Gaps) -> Vec<String> {
    let mut notes: Vec<_> =
        unread.iter().map(describe_unread).chain(old.iter().map(describe_old)).collect();
    if !passed_over.is_empty() {
        let (shown, others) = passed_over.split_at(passed_over.len().min(FILES_SHOWN));
        let mut text = shown.join(", ");
        text.extend((!others.is_empty()).then(|| format!(" and {} more", others.len())));
        notes.push(paragraph("PASSED OVER ", "  ", &format!("{text}: not a report")));
    }
    notes
}

pub fn describe_unread(Unread { hosts, reason }: &Unread) -> String {
    paragraph("NOT READ ", "  ", &format!("{}: {reason}", hosts.folded()))
}

fn describe_muted(all: &[Muted]) -> String {
    first_of(all, MUTES_SHOWN, "", |Muted { hosts, mute }| {
        paragraph("MUTED ", "  ", &format!("{} {}", hosts.folded(), maintenance::mute(mute)))
    })
}

fn describe_old(old: &OldReports) -> String {
    let rough_age = |seconds| {
        let (number, unit) = in_largest_unit(seconds);
        count(number as usize, unit)
    };
    let (label, mut text) = match old.age_seconds.zip(old.collected_at.as_ref()) {
        None => ("AGE UNKNOWN ", "the report has no date in UTC".into()),
        Some((age @ ..0, at)) => {
            ("AGE UNKNOWN ", format!("dated {at}, {} ahead of this host's clock", rough_age(age)))
        }
        Some((age, at)) => ("OLD ", format!("the report is {} old ({at})", rough_age(age))),
    };
    let behind = old.behind_newest_seconds.map(rough_age);
    text.extend(behind.map(|behind| format!(", {behind} older than the newest")));
    paragraph(label, "  ", &format!("{}: {text}", old.hosts.folded()))
}

/// Rounds a time down to whole years, months, days, hours or minutes, and drops its sign.
pub fn in_largest_unit(seconds: i64) -> (u64, &'static str) {
    const UNITS: [(u64, &str); 5] = [
        (31_536_000, "year"),
        (2_592_000, "month"),
        (86_400, "day"),
        (3600, "hour"),
        (60, "minute"),
    ];
    let seconds = seconds.unsigned_abs();
    let (size, unit) = UNITS.into_iter().find(|unit| seconds >= unit.0).unwrap_or((1, "second"));
    (seconds / size, unit)
}

fn heading(survey: &Survey) -> String {
    let hosts = |wanted: &dyn Fn(&Group) -> bool| {
        survey.groups.iter().filter(|g| wanted(g)).map(|g| g.hosts.0.len()).sum::<usize>()
    };
    let unread = survey.gaps.unread.iter().map(|unread| unread.hosts.0.len()).sum();
    let statuses = [Status::Fail, Status::Warn, Status::Unknown, Status::Ok];
    let counts = statuses.map(|status| (hosts(&|g| g.status == status), status.as_str()));
    let old = survey.gaps.old.iter().filter(|old| old.age_seconds >= Some(0));
    let others = [
        (hosts(&|g| g.has_unknown && g.status != Status::Unknown), "also unknown"),
        (unread, "not read"),
        (survey.unlike_peers, "unlike peers"),
        (old.map(|old| old.hosts.0.len()).sum(), "from old reports"),
    ];
    let counts = counts.into_iter().chain(others).filter(|&(number, _)| number > 0);
    let counts: Vec<_> = counts.map(|(number, what)| format!("{number} {what}")).collect();
    let total = count(hosts(&|_| true) + unread, "host");
    let status = survey.status.as_str().to_uppercase();
    paragraph("", "  ", &format!("{total}: {status} ({})", counts.join(", ")))
}

fn row(group: &Group) -> [Cell; 5] {
    let roles = group.peers.roles.iter().map(|role| role.to_string());
    let class = group.peers.class.iter().map(|class| format!("({class})"));
    [
        Cell::hostlist(&group.hosts.folded()),
        Cell::lines(roles.chain(class)),
        Cell::text(group.status.in_words(group.has_unknown)),
        Cell::text(group.usable_devices.map_or_else(|| "?".into(), |number| number.to_string())),
        Cell::lines(&group.memlock_column),
    ]
}

fn table(groups: &[Group]) -> String {
    let titles = ["HOSTS", "ROLE", "STATUS", "HCAS", "MEMLOCK"];
    let mut rows = table::draw(titles, groups.iter().map(row)).into_iter();
    let cluster = groups[0].peers.cluster.iter();
    let title = cluster.map(|name| paragraph("", "  ", &format!("Cluster {name}")));
    let mut out: String = title.chain(rows.next()).collect();
    for (row, group) in rows.zip(groups) {
        out += &row;
        if !group.unreadable.is_empty() {
            out += &paragraph("  ? not known: ", "      ", &group.unreadable.join(", "));
        }
        out += &first_of(&group.differences, DIFFERENCES_SHOWN, "  ! ", describe_difference);
    }
    out
}

fn describe_difference(Difference { setting, value, usual, usual_count }: &Difference) -> String {
    let [setting, value, usual] = [setting, value, usual].map(|text| clipped(text));
    let text = format!("{setting}: {value} ({}: {usual})", count(*usual_count, "peer"));
    paragraph("  ! ", "      ", &text)
}

/// Describes a fault once, and then each fix with the hosts that it is for.
pub fn describe_fault(fault: &[ClusterFinding]) -> String {
    let by_fix: Vec<_> = fault.iter().flat_map(ClusterFinding::by_fix).collect();
    let hosts_of = |all: &[&ClusterFinding]| hostlist::fold(all.iter().flat_map(|it| &it.hosts.0));
    let ClusterFinding { finding, hosts, example_host, .. } = by_fix[0];
    let (grade, list) = (finding.grade().to_uppercase(), hosts_of(&by_fix));
    let line = |text: &str| paragraph("  ", "  ", text);
    let mut out = paragraph("", "    ", &format!("{grade} {} on {list}", finding.code));
    out += &line(&finding.summary);
    if let Some(host) = example_host.as_ref().or(hosts.0.first().filter(|_| by_fix.len() > 1)) {
        out +=
            &line(&format!("This example is from {host}; the other cases may have other causes."));
    }
    if finding.status() == Status::Ok {
        return out;
    }
    for evidence in &finding.evidence {
        let mut text = format!("{}: {}", evidence.source, evidence.seen);
        text.extend(evidence.expected.iter().map(|value| format!(" (expected: {value})")));
        out += &paragraph("    ", "      ", &text);
    }
    if by_fix.len() == 1 {
        return out + &describe_fix(&finding.fix, &list);
    }
    let (shown, hidden) = by_fix.split_at(by_fix.len().min(FIXES_SHOWN));
    for (position, ClusterFinding { finding, hosts, .. }) in shown.iter().enumerate() {
        out += &line(&format!("For {} only:", hosts.folded()));
        if position > 0 {
            out += &line(&format!("On {}: {}", hosts.0[0], finding.summary));
        }
        out += &describe_fix(&finding.fix, &hosts.folded());
    }
    if !hidden.is_empty() {
        let advice = "see --json, or run `rdma-health check` there";
        out += &line(&format!("For {} the fix differs again: {advice}.", hosts_of(hidden)));
    }
    out
}

fn describe_changes(log: &ChangeLog) -> String {
    let ChangeLog { since, events, events_left_out, without_events, events_begin_later } = log;
    let title = if events.is_empty() { "No change is recorded" } else { "Changes" };
    let mut out = format!("{title} since {}\n", local_time(*since));
    let (shown, hidden) = events.split_at(events.len().min(CHANGES_SHOWN));
    out.extend(shown.iter().map(describe_change));
    let left_out = events_left_out + hidden.iter().map(|it| it.hosts.0.len()).sum::<usize>();
    if let Some(next) = hidden.first().or(shown.last()).filter(|_| left_out > 0) {
        let (more, time) = (count(left_out, "more event"), &next.event.time);
        out += &paragraph("  ", "  ", &format!("and {more}: see --json, or --since {time}"));
    }
    let gaps = [
        (without_events, "the report has no events"),
        (events_begin_later, "the record of events begins later"),
    ];
    for (hosts, why) in gaps.into_iter().filter(|(hosts, _)| !hosts.0.is_empty()) {
        out += &paragraph("  ? not known: ", "      ", &format!("{}: {why}", hosts.folded()));
    }
    out
}

fn describe_change(Change { event, hosts, description, figures_of, .. }: &Change) -> String {
    let time = event.noticed().map(local_time).unwrap_or_default();
    let mut text = format!("{}: {description}", hosts.folded());
    text.extend(figures_of.iter().map(|host| format!(" (figures of {host})")));
    let earliest = event.earliest.as_ref().and_then(|it| humantime::parse_rfc3339_weak(it).ok());
    text.extend(earliest.map(|time| format!(", at some time since {}", local_time(time))));
    paragraph(&format!("  {time}  "), "      ", &text)
}
