//! Packs a rail's links for `unpack.js`, so that half a million links still make a small page.
//!
//! The format is base64 of zlib of a line of JSON and then five columns of LEB128 numbers. A link's
//! cell is `low * ports + high`, and the links are in the order of their cells. The columns are the
//! distance from the last cell, an index into `outcomes`, and three speeds as [`Scale`] codes them.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use itertools::Itertools;
use serde::Serialize;

use crate::preflight::link_flows::FirstFailure;
use crate::preflight::results::{Blame, Endpoint, Link, LinkResult, Pairs, Run};
use crate::preflight::view::figures::{Rail, Spread, host_or_rank, measured};
use crate::preflight::view::sentences;
use crate::report::Status;
use crate::text::printable;

/// A ring test of more ports is drawn as one tile per port, as its matrix would be nearly empty.
const MAX_RING_PORTS_IN_MATRIX: usize = 12;
/// With more links than this, speeds are stored coarsely, since their noise does not compress.
const MAX_EXACT_LINKS: usize = 20_000;

pub struct Map {
    pub ports: usize,
    pub is_matrix: bool,
    /// The kinds of the cells that are drawn.
    pub kinds: BTreeSet<Kind>,
    pub has_leaves: bool,
    pub flagged_hosts: BTreeSet<String>,
    pub packed: String,
}

#[derive(Serialize)]
struct Head {
    is_matrix: bool,
    is_exact: bool,
    ports: Vec<Port>,
    links: usize,
    outcomes: Vec<Outcome>,
    gbps: Scale,
    latency: Scale,
}

#[derive(Serialize)]
struct Port {
    host: String,
    rank: u32,
    device: String,
    /// On the first port of each leaf, the leaf's name. It is empty for the ports without a leaf.
    #[serde(skip_serializing_if = "Option::is_none")]
    leaf: Option<String>,
    is_flagged: bool,
}

#[derive(Serialize)]
struct Outcome {
    kind: Kind,
    text: String,
}

/// How a link is drawn, ordered with the gravest kind first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[cfg_attr(test, derive(strum::EnumIter))]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Failed,
    Lossy,
    Slow,
    /// The link's result is unknown.
    Open,
    Retried,
    Passed,
}

impl Kind {
    fn of(link: &Link) -> Self {
        match link.result {
            LinkResult::Fail => Self::Failed,
            LinkResult::Unknown => Self::Open,
            LinkResult::Ok if link.packets.is_lossy() => Self::Lossy,
            LinkResult::Ok if link.slow => Self::Slow,
            LinkResult::Ok if link.retried.is_some() => Self::Retried,
            LinkResult::Ok => Self::Passed,
        }
    }
}

impl Outcome {
    fn of(link: &Link) -> Self {
        let kind = Kind::of(link);
        let at = link.step.map(|step| format!(" at {}", sentences::step(step))).unwrap_or_default();
        let why = sentences::link_error(link.error);
        let text = match kind {
            Kind::Failed => format!("Failed{at}: {why}"),
            Kind::Open => format!("Unknown: {why}"),
            Kind::Slow => "Slow".into(),
            Kind::Lossy => "Loses packets".into(),
            Kind::Retried => {
                format!(
                    "Passed when tried again: at first, {}",
                    link.retried.map_or("", FirstFailure::describe)
                )
            }
            Kind::Passed => "Passed".into(),
        };
        Self { kind, text }
    }
}

/// Stores a speed as an integer: 0 for none, else `median * 2^((code - median_code) / steps)`.
#[derive(Clone, Copy, Serialize)]
struct Scale {
    median: f32,
    steps: f32,
    median_code: f32,
}

impl Scale {
    /// How often the median can be halved before the codes run out.
    const HALVINGS: f32 = 20.0;

    fn new(spread: Option<Spread>, steps: f32) -> Self {
        let median = spread.map(|it| it.median).filter(|&median| median > 0.0).unwrap_or(1.0);
        Self { median, steps, median_code: steps * Self::HALVINGS }
    }

    fn code(self, value: Option<f32>) -> u64 {
        let code = |value: f32| (value / self.median).log2() * self.steps + self.median_code;
        measured(value).map_or(0, |value| code(value).round().clamp(1.0, 1e6) as u64)
    }
}

/// Flags each endpoint that a failure or a warning names, unless that is about its whole rail.
pub fn flagged_ends(run: &Run) -> Vec<bool> {
    let mut named = BTreeSet::new();
    for found in run.findings.iter().filter(|found| found.blame != Some(Blame::Rail)) {
        let finding = &found.finding;
        if matches!(finding.status(), Status::Fail | Status::Warn) {
            let (device, port) = (finding.device.as_deref(), finding.port);
            named.extend(found.ranks.iter().map(|&rank| (rank, device, device.and(port))));
        }
    }
    let is_flagged = |Endpoint { rank, port, .. }: &Endpoint| {
        let (device, number) = (Some(port.device.as_str()), Some(u32::from(port.port)));
        let keys = [(*rank, None, None), (*rank, device, None), (*rank, device, number)];
        keys.iter().any(|key| named.contains(key))
    };
    run.ends.iter().map(is_flagged).collect()
}

impl Map {
    pub fn of(run: &Run, rail: &Rail, flagged: &[bool]) -> Self {
        let ends = run.ends.iter().positions(|end| end.rail == rail.index);
        let has_switches = run.has_switches();
        let switches = |at: usize| {
            let rank = run.ranks.get(run.ends[at].rank as usize).filter(|_| has_switches);
            rank.map_or(&[][..], |rank| rank.switches.names())
        };
        // Shorter names sort first, so that leaf9 comes before leaf10.
        let key = |&at: &usize| {
            (switches(at).iter().map(|name| (name.len(), name)).collect_vec(), run.ends[at].rank)
        };
        let ends: Vec<_> = ends.sorted_by_cached_key(key).collect();
        let port = |(place, &at): (usize, &usize)| {
            let is_first = place == 0 || switches(ends[place - 1]) != switches(at);
            let leaf = switches(at).last().map_or("", String::as_str);
            let leaf = (has_switches && is_first).then(|| printable(leaf).into_owned());
            let end = &run.ends[at];
            let names = [host_or_rank(run, end), end.port.name()];
            let [host, device] = names.map(|it| printable(&it).into_owned());
            Port { host, rank: end.rank, device, leaf, is_flagged: flagged[at] }
        };
        let is_exact = rail.links.len() <= MAX_EXACT_LINKS;
        let mut head = Head {
            is_matrix: run.pairs == Pairs::All || ends.len() <= MAX_RING_PORTS_IN_MATRIX,
            is_exact,
            ports: ends.iter().enumerate().map(port).collect(),
            links: 0,
            outcomes: Vec::new(),
            gbps: Scale::new(rail.gbps, if is_exact { 4096.0 } else { 6.0 }),
            latency: Scale::new(rail.latency, if is_exact { 4096.0 } else { 2.0 }),
        };
        let columns = columns(&mut head, &cells(run, rail, &ends));
        let flagged_ports = head.ports.iter().filter(|port| port.is_flagged);
        Self {
            ports: ends.len(),
            is_matrix: head.is_matrix,
            kinds: head.outcomes.iter().map(|outcome| outcome.kind).collect(),
            has_leaves: has_switches,
            flagged_hosts: flagged_ports.map(|port| port.host.clone()).collect(),
            packed: pack(&head, &columns).expect("a Vec takes every write"),
        }
    }
}

struct Cell<'a> {
    number: u64,
    link: &'a Link,
    /// Whether the link starts at the port with the higher index.
    is_reversed: bool,
}

/// Returns the cells in order. Of several links between two ports, the gravest gets the cell.
fn cells<'a>(run: &Run, rail: &Rail<'a>, ends: &[usize]) -> Vec<Cell<'a>> {
    let mut places = vec![None; run.ends.len()];
    for (&end, place) in ends.iter().zip(0u64..) {
        places[end] = Some(place);
    }
    let cell = |&link: &&'a Link| {
        let (from, to) = (places[link.from as usize]?, places[link.to as usize]?);
        let number = from.min(to) * ends.len() as u64 + from.max(to);
        Some(Cell { number, link, is_reversed: from > to })
    };
    let mut cells: Vec<_> = rail.links.iter().filter_map(cell).collect();
    cells.sort_unstable_by_key(|cell| (cell.number, Kind::of(cell.link)));
    cells.dedup_by_key(|cell| cell.number);
    cells
}

fn columns(head: &mut Head, cells: &[Cell]) -> [Vec<u8>; 5] {
    let mut columns: [Vec<u8>; 5] = Default::default();
    let mut outcomes = HashMap::new();
    let mut last = 0;
    for &Cell { number, link, is_reversed } in cells {
        let key = (Kind::of(link), link.step, link.error, link.retried);
        let outcome = *outcomes.entry(key).or_insert_with(|| {
            head.outcomes.push(Outcome::of(link));
            head.outcomes.len() as u64 - 1
        });
        let mut gbps = [link.gbps, link.gbps_back].map(|it| head.gbps.code(it));
        if is_reversed {
            gbps.reverse();
        }
        let latency = head.latency.code(link.latency_seconds);
        let row = [number - last, outcome, gbps[0], gbps[1], latency];
        for (column, mut value) in columns.iter_mut().zip(row) {
            while value >= 0x80 {
                column.push(value as u8 | 0x80);
                value >>= 7;
            }
            column.push(value as u8);
        }
        last = number;
    }
    head.links = cells.len();
    columns
}

fn pack(head: &Head, columns: &[Vec<u8>]) -> std::io::Result<String> {
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::default());
    zlib.write_all(&serde_json::to_vec(head)?)?;
    zlib.write_all(b"\n")?;
    columns.iter().try_for_each(|column| zlib.write_all(column))?;
    Ok(STANDARD.encode(zlib.finish()?))
}
