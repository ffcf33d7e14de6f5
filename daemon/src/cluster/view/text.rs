//! The summary as text for 80 columns.

use super::{
    Caveats, ClusterFinding, Difference, Group, Libraries, OldReports, Survey, Unread, Version,
    history,
};
use crate::report::Status;
use crate::report::view::fix::describe_fix;
use crate::text::count;
use crate::text::table::{self, Cell};
use crate::text::wrap::{clipped, paragraph};
use crate::units::hostlist;

const DIFFERENCES_SHOWN: usize = 8;
const FIXES_SHOWN: usize = 3;
const FILES_SHOWN: usize = 5;
const VERSIONS_SHOWN: usize = 8;

pub fn text(survey: &Survey) -> String {
    let Survey { summary, caveats, fault_sizes, .. } = survey;
    let mut out = verdict(survey);
    for groups in summary.groups.chunk_by(|a, b| a.peers.cluster == b.peers.cluster) {
        out += "\n";
        if let Some(cluster) = &groups[0].peers.cluster {
            out += &paragraph("", "  ", &format!("Cluster {cluster}"));
        }
        out += &table(groups);
    }
    let mut findings = &summary.findings[..];
    for &size in fault_sizes {
        if let Some([first, others @ ..]) = findings.split_off(..size) {
            out += "\n";
            out += &describe_fault(first, others);
        }
    }
    for libraries in &survey.libraries {
        out += "\n";
        out += &describe_libraries(libraries);
    }
    if let Some(changes) = &survey.history {
        out += "\n";
        out += &history::text(changes);
    }
    if survey.versions.len() > 1 {
        out += "\n";
        out += &describe_versions(&survey.versions);
    }
    for unread in &summary.unread {
        out += "\n";
        out += &describe_unread(unread);
    }
    for note in describe_caveats(caveats) {
        out += "\n";
        out += &note;
    }
    out
}

fn describe_versions(versions: &[Version]) -> String {
    let describe = |Version { version, hosts }: &Version| {
        let version = clipped(version.as_deref().unwrap_or("0.1.0"));
        paragraph("  ", "      ", &format!("{version}: {}", hosts.folded()))
    };
    let mut out = format!("The hosts run {} versions of rdma-health:\n", versions.len());
    out.extend(versions.iter().take(VERSIONS_SHOWN).map(describe));
    if versions.len() > VERSIONS_SHOWN {
        out += &format!("  and {} more, in --json\n", versions.len() - VERSIONS_SHOWN);
    }
    out
}

/// A value is never wrapped, so that it can be pasted.
fn describe_libraries(Libraries { peers, hosts, unknown, variables }: &Libraries) -> String {
    let class = peers.class.as_ref().map(|class| format!(" ({class})")).unwrap_or_default();
    let mut out = paragraph("", "    ", &format!("For jobs on {}{class}:", hosts.folded()));
    for (name, variable) in variables {
        out += &match &variable.value {
            Some(value) => format!("  {name}={value}\n"),
            None => {
                let why = variable.why_none.as_deref().unwrap_or_default();
                paragraph("  ", "      ", &format!("No {name}: {why}."))
            }
        };
    }
    if !unknown.0.is_empty() {
        out +=
            &paragraph("  ? not known: ", "      ", &format!("the rails of {}", unknown.folded()));
    }
    out
}

/// One paragraph each.
pub fn describe_caveats(Caveats { old, passed_over }: &Caveats) -> Vec<String> {
    let mut notes: Vec<String> = old.iter().map(describe_old).collect();
    if !passed_over.is_empty() {
        let (shown, others) = passed_over.split_at(passed_over.len().min(FILES_SHOWN));
        let more =
            if others.is_empty() { "".into() } else { format!(" and {} more", others.len()) };
        let text = format!("{}{more}: not a report", shown.join(", "));
        notes.push(paragraph("PASSED OVER ", "  ", &text));
    }
    notes
}

fn describe_old(old: &OldReports) -> String {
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

/// In its largest unit, rounded down, and without its sign.
pub fn rough_age(seconds: i64) -> String {
    const UNITS: [(u64, &str); 5] = [
        (31_536_000, "year"),
        (2_592_000, "month"),
        (86_400, "day"),
        (3600, "hour"),
        (60, "minute"),
    ];
    let seconds = seconds.unsigned_abs();
    let (size, unit) = UNITS.into_iter().find(|unit| seconds >= unit.0).unwrap_or((1, "second"));
    count((seconds / size) as usize, unit)
}

pub fn describe_unread(Unread { hosts, reason }: &Unread) -> String {
    paragraph("NOT READ ", "  ", &format!("{}: {reason}", hosts.folded()))
}

fn verdict(Survey { summary, caveats, unlike_peers, .. }: &Survey) -> String {
    let hosts = |wanted: &dyn Fn(&Group) -> bool| {
        summary.groups.iter().filter(|g| wanted(g)).map(|g| g.hosts.0.len()).sum::<usize>()
    };
    let unread = summary.unread.iter().map(|unread| unread.hosts.0.len()).sum();
    let statuses = [Status::Fail, Status::Warn, Status::Unknown, Status::Ok];
    let counts = statuses.map(|status| (hosts(&|g| g.status == status), status.as_str()));
    let old = caveats.old.iter().filter(|old| old.age_seconds >= Some(0));
    let others = [
        (hosts(&|g| g.has_unknown && g.status != Status::Unknown), "also unknown"),
        (unread, "not read"),
        (*unlike_peers, "unlike peers"),
        (old.map(|old| old.hosts.0.len()).sum(), "from old reports"),
    ];
    let counts = counts.into_iter().chain(others).filter(|&(number, _)| number > 0);
    let counts: Vec<_> = counts.map(|(number, what)| format!("{number} {what}")).collect();
    let total = count(hosts(&|_| true) + unread, "host");
    let status = summary.status.as_str().to_uppercase();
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
        Cell::lines(&group.headline),
    ]
}

fn table(groups: &[Group]) -> String {
    let titles = ["HOSTS", "ROLE", "STATUS", "HCAS", "MEMLOCK"];
    let mut rows = table::draw(titles, groups.iter().map(row)).into_iter();
    let mut out: String = rows.by_ref().take(1).collect();
    for (row, group) in rows.zip(groups) {
        out += &row;
        if !group.unreadable.is_empty() {
            out += &paragraph("  ? not known: ", "      ", &group.unreadable.join(", "));
        }
        out += &differences(&group.differences);
    }
    out
}

fn differences(all: &[Difference]) -> String {
    let describe = |Difference { setting, value, usual, usual_count }: &Difference| {
        let [setting, value, usual] = [setting, value, usual].map(|text| clipped(text));
        let text = format!("{setting}: {value} ({}: {usual})", count(*usual_count, "peer"));
        paragraph("  ! ", "      ", &text)
    };
    let mut out: String = all.iter().take(DIFFERENCES_SHOWN).map(describe).collect();
    if all.len() > DIFFERENCES_SHOWN {
        out += &format!("  ! and {} more, in --json\n", all.len() - DIFFERENCES_SHOWN);
    }
    out
}

/// The finding with its hosts, its evidence and its fix. A command is never wrapped.
pub fn describe_finding(shared: &ClusterFinding) -> String {
    describe_fault(shared, &[])
}

/// `others` are the same fault on hosts that need another fix.
fn describe_fault(first: &ClusterFinding, others: &[ClusterFinding]) -> String {
    let finding = &first.finding;
    let hosts: Vec<_> = [first].into_iter().chain(others).flat_map(|it| &it.hosts.0).collect();
    let (severity, list) = (finding.grade().to_uppercase(), hostlist::fold(&hosts));
    let mut out = paragraph("", "    ", &format!("{severity} {} on {list}", finding.code));
    out += &paragraph("  ", "  ", &finding.summary);
    if finding.status() == Status::Ok {
        return out;
    }
    if let [first, _, ..] = &hosts[..] {
        out += &paragraph("  ", "  ", &format!("Figures and process ids are those of {first}."));
    }
    for evidence in &finding.evidence {
        let expected = evidence.expected.as_ref().map(|value| format!(" (expected: {value})"));
        let text =
            format!("{}: {}{}", evidence.source, evidence.seen, expected.unwrap_or_default());
        out += &paragraph("    ", "      ", &text);
    }
    if others.is_empty() {
        return out + &describe_fix(&finding.fix, &list);
    }
    let (shown, hidden) = others.split_at(others.len().min(FIXES_SHOWN - 1));
    for ClusterFinding { finding, hosts, .. } in [first].into_iter().chain(shown) {
        out += &paragraph("  ", "  ", &format!("For {} only:", hosts.folded()));
        out += &describe_fix(&finding.fix, &hosts.folded());
    }
    if !hidden.is_empty() {
        let list = hostlist::fold(hidden.iter().flat_map(|it| &it.hosts.0));
        let advice = "see --json, or run `rdma-health check` there";
        out += &paragraph("  ", "  ", &format!("For {list} the fix differs again: {advice}."));
    }
    out
}
