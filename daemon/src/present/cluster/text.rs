//! The summary as text for 80 columns.

use super::{ClusterFinding, Difference, Group, Summary, Unread};
use crate::model::report::Status;
use crate::model::text::count;
use crate::present::fix_text::describe_fix;
use crate::present::table::{self, Cell};
use crate::present::wrap::{clipped, paragraph};

const DIFFERENCES_SHOWN: usize = 8;

pub fn text(summary: &Summary) -> String {
    let mut out = verdict(summary);
    for groups in summary.groups.chunk_by(|a, b| a.peers.cluster == b.peers.cluster) {
        out += "\n";
        if let Some(cluster) = &groups[0].peers.cluster {
            out += &paragraph("", "  ", &format!("Cluster {cluster}"));
        }
        out += &table(groups);
    }
    for shared in &summary.findings {
        out += "\n";
        out += &describe_finding(shared);
    }
    for unread in &summary.unread {
        out += "\n";
        out += &describe_unread(unread);
    }
    out
}

pub fn describe_unread(Unread { hosts, reason }: &Unread) -> String {
    paragraph("NOT READ ", "  ", &format!("{}: {reason}", hosts.folded()))
}

fn verdict(summary: &Summary) -> String {
    let hosts = |wanted: &dyn Fn(&Group) -> bool| {
        summary.groups.iter().filter(|g| wanted(g)).map(|g| g.hosts.0.len()).sum::<usize>()
    };
    let unread = summary.unread.iter().map(|unread| unread.hosts.0.len()).sum();
    let statuses = [Status::Fail, Status::Warn, Status::Unknown, Status::Ok];
    let counts = statuses.map(|status| (hosts(&|g| g.status == status), status.as_str()));
    let others = [(unread, "not read"), (hosts(&|g| !g.differences.is_empty()), "unlike peers")];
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
        Cell::text(group.status.as_str()),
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
    let ClusterFinding { finding, hosts, .. } = shared;
    let severity = finding.grade().to_uppercase();
    let mut out =
        paragraph("", "    ", &format!("{severity} {} on {}", finding.code, hosts.folded()));
    out += &paragraph("  ", "  ", &finding.summary);
    if finding.status() == Status::Ok {
        return out;
    }
    if let [first, _, ..] = &hosts.0[..] {
        out += &paragraph("  ", "  ", &format!("Figures and process ids are those of {first}."));
    }
    for evidence in &finding.evidence {
        let expected = evidence.expected.as_ref().map(|value| format!(" (expected: {value})"));
        let text =
            format!("{}: {}{}", evidence.source, evidence.seen, expected.unwrap_or_default());
        out += &paragraph("    ", "      ", &text);
    }
    out + &describe_fix(&finding.fix, &hosts.folded())
}
