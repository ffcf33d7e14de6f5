//! A run as text for 80 columns.

use itertools::Itertools;

use super::figures::{self, Rail, Spread, Tally, rounded};
use super::sentences;
use crate::preflight::results::{Run, RunFinding};
use crate::report::Status;
use crate::text::printable;
use crate::text::table::{self, Cell};
use crate::text::wrap::paragraph;

const MAX_FINDINGS: usize = 8;
/// How many of the findings that leave the status ok are shown.
const MAX_NOTES: usize = 2;
const MAX_EVIDENCE: usize = 2;
/// With more rails than this, one line sums up the speeds of all rails.
const MAX_RAIL_ROWS: usize = 16;

/// A healthy run in the log of a job, whose owner wants to read the job's own output.
pub fn one_line(run: &Run) -> String {
    let tally = Tally::of(run, &run.links);
    let untested = (tally.ok == tally.within_host).then_some("no traffic between hosts");
    let codes = run.findings.iter().map(|found| found.finding.code.as_str()).unique();
    let notes = untested.into_iter().chain(codes).join(", ");
    let notes = if notes.is_empty() { notes } else { format!(" ({notes})") };
    format!("preflight: {}: OK{}\n", sentences::size(run, &tally), printable(&notes))
}

pub fn text(run: &Run) -> String {
    let tally = Tally::of(run, &run.links);
    let status = run.status.as_str().to_uppercase() + sentences::hidden_unknown(run).unwrap_or("");
    let ranks = sentences::rank_statuses(run).map(|it| format!(" ({it})")).unwrap_or_default();
    let heading = format!("{}: {status}{ranks}", sentences::size(run, &tally));
    let mut parts = vec![
        paragraph("", "  ", &heading),
        findings(&run.findings),
        sentences::coverage(run, &tally).iter().map(|it| paragraph("", "  ", it)).collect(),
    ];
    parts.extend(run.with_bandwidth.then(|| speeds(run)));
    // This line is never wrapped, so that the option can be pasted.
    parts.extend(sentences::exclude(run).map(|it| format!("To run without them: {it}\n")));
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

pub fn findings(all: &[RunFinding]) -> String {
    let (notes, faults): (Vec<_>, Vec<_>) =
        all.iter().partition(|found| found.finding.status() == Status::Ok);
    let mut out = String::new();
    for (findings, most) in [(faults, MAX_FINDINGS), (notes, MAX_NOTES)] {
        let (shown, rest) = sentences::choose(&findings, most);
        let mut last_fix = "";
        for found in shown {
            out += &describe(found, last_fix);
            last_fix = &found.finding.fix.summary;
        }
        out.extend(rest.map(|rest| paragraph("", "  ", &rest)));
    }
    out
}

fn describe(found: &RunFinding, last_fix: &str) -> String {
    let finding = &found.finding;
    let (grade, fix) = (finding.grade().to_uppercase(), &finding.fix.summary);
    let place = sentences::place(found).map(|it| format!(" on {it}")).unwrap_or_default();
    let title = format!("{grade} {}{place}: {}", finding.code, finding.summary);
    let mut out = paragraph("", "    ", &title);
    if finding.status() == Status::Ok {
        return out;
    }
    if found.switch.is_some() {
        out += &paragraph("  ", "    ", &format!("Hosts: {}", sentences::short_list(&found.hosts)));
    }
    if !found.peers.is_empty() {
        let peers = sentences::short_list(&found.peers);
        out += &paragraph("  ", "    ", &format!("The other side: {peers}"));
    }
    // If there is advice, print only the evidence that has an expected value, to save lines.
    let evidence = finding.evidence.iter().filter(|it| it.expected.is_some() || fix.is_empty());
    for it in evidence.take(MAX_EVIDENCE) {
        let expected = it.expected.as_ref().map(|it| format!(" (expected: {it})"));
        let line = format!("{}: {}{}", it.source, it.seen, expected.unwrap_or_default());
        out += &paragraph("  ", "    ", &line);
    }
    match fix.as_str() {
        "" => out,
        same if same == last_fix => out + "  As above.\n",
        fix => out + &paragraph("  ", "  ", fix),
    }
}

fn speeds(run: &Run) -> String {
    let mut rails = figures::rails(run);
    rails.retain(|rail| rail.gbps.is_some() || rail.latency.is_some());
    if rails.is_empty() {
        return "No link's speed was measured.\n".into();
    }
    if rails.len() > MAX_RAIL_ROWS {
        let links: Vec<_> = run.links.iter().collect();
        let gbps = Spread::of_gbps(&links)
            .map(|it| format!("median {} Gb/s, least {}", rounded(it.median), rounded(it.worst)));
        let latency = Spread::of_latency(&links).map(|it| {
            format!("median {} us, most {}", rounded(it.median * 1e6), rounded(it.worst * 1e6))
        });
        let both: Vec<_> = gbps.into_iter().chain(latency).collect();
        return paragraph("", "  ", &format!("Over all rails: {}.", both.join("; ")));
    }
    let row = |rail: &Rail| {
        let [gbps, least, latency, most] = rail.speeds();
        [rail.name, &gbps, &least, &latency, &most].map(Cell::text)
    };
    let titles = ["RAIL", "MEDIAN Gb/s", "LEAST", "MEDIAN LATENCY us", "MOST"];
    table::draw(titles, rails.iter().map(row)).concat()
}
