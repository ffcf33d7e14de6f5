//! A run as one page that needs no network. `maud` escapes every value, and the script that draws
//! the maps puts names only on a canvas or in `textContent`, so no name can inject markup.

mod cards;
mod legend;
mod map;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use maud::{Markup, PreEscaped, html};
use ring::digest::{SHA256, digest};

use self::map::{Kind, Map};
use super::figures::{self, Rail, Tally, count, grouped};
use super::json::started_at;
use super::sentences;
use crate::preflight::results::{Blame, Pairs, Run, RunFinding};
use crate::report::view::evidence::evidence_table;
use crate::report::{Code, Status};
use crate::text::html::{badge, document, prose, table};
use crate::text::printable;
use crate::units::hostlist;

const SCRIPT: &str = concat!(include_str!("unpack.js"), include_str!("draw.js"));
const MAX_FINDINGS: usize = 200;
/// Findings beyond this many are collapsed, so that the heat maps stay near the top of the page.
const FIRST_FINDINGS: usize = 6;
/// The heat map of a rail with more ports fills a screen, so it starts collapsed unless faulty.
const MAX_PORTS_UNFOLDED: usize = 32;
/// Two maps with at most this many ports fit side by side.
const MAX_PORTS_NARROW: usize = 8;

pub fn html(run: &Run) -> String {
    let (tally, rails) = (Tally::of(run, &run.links), figures::rails(run));
    let status = run.status.as_str();
    let script_hash = STANDARD.encode(digest(&SHA256, SCRIPT.as_bytes()));
    let policy = format!("{}; script-src 'sha256-{script_hash}'", crate::text::html::POLICY);
    let hosts = sentences::short_list(run.ranks.iter().filter_map(|rank| rank.host.clone()));
    let pairs = if run.pairs == Pairs::All { "all pairs" } else { "ring" };
    let body = html! {
        header class=(status) {
            h1 { "Preflight " (badge(status)) (sentences::hidden_unknown(run).unwrap_or("")) }
            p.summary {
                (sentences::size(run, &tally))
                @if let Some(ranks) = sentences::rank_statuses(run) { ". Ranks: " (ranks) }
            }
            @for sentence in sentences::coverage(run, &tally) { p { (printable(&sentence)) } }
            p.quiet {
                (printable(&hosts)) " · " (pairs) " in " (count(run.rounds as usize, "round"))
                " · started " time { (started_at(run)) }
            }
        }
        main {
            (findings(run))
            @if !rails.is_empty() {
                h2 { "Rails" }
                (rail_table(run, &rails))
                (maps(run, &rails))
                (cards::cards(run))
            }
        }
        footer.quiet { "rdma-health " (crate::report::VERSION) }
        div #tip role="status" hidden {}
        script { (PreEscaped(SCRIPT)) }
    };
    document(&format!("preflight: {status}"), Some(&policy), include_str!("map.css"), body)
}

fn findings(run: &Run) -> Markup {
    let all: Vec<_> = run.findings.iter().collect();
    let (shown, rest) = sentences::choose(&all, MAX_FINDINGS);
    let (first, _) = sentences::choose(&shown, FIRST_FINDINGS);
    let is_first = |found: &RunFinding| first.iter().any(|it| std::ptr::eq(*it, found));
    html! {
        @if !all.is_empty() { h2 { "Findings" } }
        @for found in &first { (finding(found, found.finding.status() != Status::Ok)) }
        @if all.len() > first.len() {
            details {
                summary { (count(all.len() - first.len(), "more finding")) }
                @for found in shown.iter().filter(|it| !is_first(it)) { (finding(found, false)) }
                @if let Some(rest) = rest { p { (printable(&rest)) } }
            }
        }
        @if let Some(option) = sentences::exclude(run) {
            p { "To run without the " (count(run.bad_hosts.len(), "bad host")) ":" }
            pre.option { (option) }
        }
    }
}

fn finding(found: &RunFinding, is_open: bool) -> Markup {
    let finding = &found.finding;
    let (place, hosts) = (sentences::place(found), hostlist::fold(&found.hosts));
    html! {
        details class={ "card " (finding.grade()) } open[is_open] {
            summary {
                (badge(finding.grade())) " "
                @if let Some(place) = &place { strong { (printable(place)) ": " } }
                (prose(&finding.summary))
                span.about.quiet {
                    code { (printable(finding.code.as_str())) }
                    @if let Some(device) = &finding.device { " · " (printable(device)) }
                    @if let Some(blame) = shown_blame(found) { " · " (blamed(blame)) }
                }
            }
            @if !hosts.is_empty() && place.as_ref() != Some(&hosts) {
                p { "Hosts: " code { (printable(&hosts)) } }
            }
            @if !found.peers.is_empty() {
                p { "The other side: " code { (printable(&hostlist::fold(&found.peers))) } }
            }
            @if !finding.evidence.is_empty() { (evidence_table(&finding.evidence)) }
            @if !finding.fix.summary.is_empty() { p { (prose(&finding.fix.summary)) } }
        }
    }
}

/// A fault of all hosts' sockets has the blame `rail`, though it lies on no rail.
fn shown_blame(found: &RunFinding) -> Option<Blame> {
    found.blame.filter(|&it| it != Blame::Rail || found.finding.code != Code::SocketUnreachable)
}

const fn blamed(blame: Blame) -> &'static str {
    match blame {
        Blame::Port => "the port is to blame",
        Blame::Node => "the node is to blame",
        Blame::Path => "the path between them is to blame",
        Blame::Partition => "the fabric is split",
        Blame::Switch => "a switch or its uplinks are to blame",
        Blame::Rail => "the whole rail is to blame",
        Blame::Undecided => "too few hosts to tell which is to blame",
    }
}

fn rail_table(run: &Run, rails: &[Rail]) -> Markup {
    let counts = ["Rail", "Links passed", "Failed", "Unknown"];
    let speeds = ["Slow", "Median Gb/s", "Least", "Median latency, µs", "Most"];
    let headings = if run.with_bandwidth { [&counts[..], &speeds].concat() } else { counts.into() };
    let faults = |number: usize, tone: &str| {
        html! { td { @if number == 0 { span.quiet { "0" } } @else { span class={ "badge " (tone) } { (grouped(number)) } } } }
    };
    let rows = html! {
        @for rail in rails {
            tr {
                td { a href={ "#rail-" (rail.index) } { (printable(rail.name)) } }
                td { (grouped(rail.tally.ok)) }
                (faults(rail.tally.fail, "fail"))
                (faults(rail.tally.unknown, "unknown"))
                @if run.with_bandwidth {
                    (faults(rail.tally.slow, "warn"))
                    @for speed in rail.speeds() { td { (speed) } }
                }
            }
        }
    };
    table(&headings, rows)
}

fn maps(run: &Run, rails: &[Rail]) -> Markup {
    let flagged = map::flagged_ends(run);
    let maps: Vec<_> = rails.iter().map(|rail| Map::of(run, rail, &flagged)).collect();
    html! {
        h2 { "Links" }
        p.quiet {
            @if maps.iter().any(|map| map.is_matrix) {
                "A cell is the link from its row's port to its column's. "
                @if run.with_bandwidth { "A number in it is its Gb/s. " }
            }
            @if maps.iter().any(|map| !map.is_matrix) {
                "A tile is a port, with a stripe for each of its links: a bad port is bad all over, "
                "and its partners in one stripe. "
            }
            "Point at a link to see its ends. A host that a finding names is in bold."
        }
        noscript { p { "The maps need JavaScript." } }
        div.maps {
            @for (rail, map) in rails.iter().zip(&maps) { (rail_map(rail, map)) }
        }
    }
}

fn rail_map(rail: &Rail, map: &Map) -> Markup {
    let is_notable =
        map.kinds.iter().any(|&it| it != Kind::Passed) || !map.flagged_hosts.is_empty();
    let is_open = is_notable || rail.index == 0 || map.ports <= MAX_PORTS_UNFOLDED;
    html! {
        details.map.narrow[map.ports <= MAX_PORTS_NARROW] id={ "rail-" (rail.index) } open[is_open] data-map=(map.packed) {
            summary {
                strong { (printable(rail.name)) }
                span.quiet {
                    " · " (count(map.ports, "port"))
                    @if !is_notable && rail.tally.ok > 0 { " · every link passed" }
                    @if !map.flagged_hosts.is_empty() {
                        " · findings name " (printable(&sentences::short_list(&map.flagged_hosts)))
                    }
                }
            }
            (legend::legend(rail, map))
            canvas role="img" aria-label={ "The links of " (printable(rail.name)) } {}
        }
    }
}
