//! The summary as text for 80 columns.

use textwrap::core::{Word, display_width};
use textwrap::{WordSeparator, WordSplitter};

use super::groups::{Difference, Group};
use super::summary::{ClusterFinding, Summary, Unread};
use crate::model::report::{Fix, FixHost, Status};
use crate::model::text::{count, printable};

const COLUMNS: usize = 80;
const HOSTS_COLUMNS: usize = 24;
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

/// Wrapped and printable. A long hostlist breaks after a comma, and no other word breaks.
pub fn paragraph(first_indent: &str, indent: &str, text: &str) -> String {
    let options = wrapping(COLUMNS).initial_indent(first_indent).subsequent_indent(indent);
    textwrap::fill(&printable(text), options) + "\n"
}

fn wrapping(width: usize) -> textwrap::Options<'static> {
    fn words(line: &str) -> Box<dyn Iterator<Item = Word<'_>> + '_> {
        Box::new(line.split_inclusive([' ', ',']).map(Word::from))
    }
    textwrap::Options::new(width)
        .break_words(false)
        .word_splitter(WordSplitter::NoHyphenation)
        .word_separator(WordSeparator::Custom(words))
}

/// Each cell is a list of lines.
type Row = [Vec<String>; 5];

fn row(group: &Group) -> Row {
    let lines = |text: &str, width| {
        textwrap::wrap(&printable(text), wrapping(width)).iter().map(|l| l.to_string()).collect()
    };
    let roles: Vec<_> = group.peers.roles.iter().map(|role| role.as_str().to_owned()).collect();
    let class = group.peers.class.iter().map(|class| format!("({})", printable(class)));
    [
        lines(&group.hosts.folded(), HOSTS_COLUMNS),
        roles.into_iter().chain(class).collect(),
        vec![group.status.to_string()],
        vec![group.usable_devices.map_or_else(|| "?".into(), |number| number.to_string())],
        group.headline.iter().map(|line| printable(line).into()).collect(),
    ]
}

fn table(groups: &[Group]) -> String {
    let heading = ["HOSTS", "ROLE", "STATUS", "HCAS", "MEMLOCK"].map(|title| vec![title.into()]);
    let rows: Vec<Row> = groups.iter().map(row).collect();
    let widths = [0, 1, 2, 3].map(|column| {
        let lines = rows.iter().chain([&heading]).flat_map(|row| &row[column]);
        lines.map(|line| display_width(line)).max().unwrap_or(0) + 2
    });
    let room = COLUMNS.saturating_sub(widths.iter().sum()).max(16);
    let draw = |mut row: Row| {
        let last = row[4].iter().flat_map(|line| textwrap::wrap(line, wrapping(room)));
        row[4] = last.map(|line| line.into_owned()).collect();
        let mut out = String::new();
        for at in 0..row.iter().map(Vec::len).max().unwrap_or(0) {
            let cells = row.iter().map(|cell| cell.get(at).map_or("", String::as_str));
            for (cell, width) in cells.zip(widths.into_iter().chain([0])) {
                out.push_str(cell);
                out.push_str(&" ".repeat(width.saturating_sub(display_width(cell))));
            }
            out.truncate(out.trim_end().len());
            out.push('\n');
        }
        out
    };
    let mut out = draw(heading);
    for (row, group) in rows.into_iter().zip(groups) {
        out += &draw(row);
        if !group.unreadable.is_empty() {
            out += &paragraph("  ? not known: ", "      ", &group.unreadable.join(", "));
        }
        out += &differences(&group.differences);
    }
    out
}

fn differences(all: &[Difference]) -> String {
    let describe = |Difference { setting, value, usual, usual_count }: &Difference| {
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

/// Commands are never wrapped, so that they can be pasted.
pub fn describe_fix(fix: &Fix, here: &str) -> String {
    let mut out = String::new();
    if !fix.summary.is_empty() {
        out += &paragraph("  Fix: ", "  ", &fix.summary);
    }
    if !fix.commands.is_empty() || !fix.restart.is_empty() {
        let place = match fix.host {
            FixHost::Controller => "the controller",
            FixHost::Here => here,
        };
        out += &paragraph("  ", "  ", &format!("As root on {place}:"));
    }
    for command in fix.commands.iter().chain(&fix.restart) {
        out += &format!("    {}\n", printable(command));
    }
    out
}
