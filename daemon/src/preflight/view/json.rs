//! A run as JSON, with one rank, port, link or finding on each line. It is streamed, as it can be huge.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

use super::figures::host;
use crate::cluster::view::Hosts;
use crate::preflight::results::{Card, Endpoint, Link, Run, RunFinding};
use crate::report::SettingEdit;

const SCHEMA: u32 = 1;

pub fn json(run: &Run, out: impl Write) -> io::Result<()> {
    let out = &mut BufWriter::new(out);
    write!(out, "{{\n  \"schema\": {SCHEMA}")?;
    field(out, "status", run.status)?;
    field(out, "started_at", started_at(run))?;
    field(out, "seconds", run.seconds)?;
    field(out, "pairs", run.pairs)?;
    field(out, "bandwidth", run.with_bandwidth)?;
    field(out, "min_gbps", run.min_gbps)?;
    field(out, "cross_rail", run.crossings)?;
    field(out, "rounds", run.rounds)?;
    field(out, "rails", &run.rails)?;
    field(out, "bad_hosts", Hosts(run.bad_hosts.clone()))?;
    field(out, "good_hosts", Hosts(run.good_hosts().into_iter().cloned().collect()))?;
    list(out, "findings", run.findings.iter().map(finding_row))?;
    if !run.sockets.is_empty() {
        list(out, "sockets", run.sockets.iter())?;
    }
    list(out, "ranks", run.ranks.iter())?;
    list(out, "ports", run.ends.iter().map(|end| port_row(run, end)))?;
    if let Some(gpus) = &run.gpus {
        field(out, "gpu_counts", super::gpus::Counts::of(gpus))?;
        list(out, "gpus", gpus.iter())?;
    }
    list(out, "links", run.links.iter().map(|link| link_row(run, link)))?;
    out.write_all(b"\n}\n")?;
    out.flush()
}

/// The start of the run in RFC 3339 format, in UTC.
pub fn started_at(run: &Run) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(run.started_at)).to_string()
}

fn field(out: &mut impl Write, name: &str, value: impl Serialize) -> io::Result<()> {
    write!(out, ",\n  \"{name}\": ")?;
    Ok(serde_json::to_writer(out, &value)?)
}

fn list(out: &mut impl Write, name: &str, items: impl Iterator<Item: Serialize>) -> io::Result<()> {
    write!(out, ",\n  \"{name}\": [")?;
    let mut is_empty = true;
    for item in items {
        out.write_all(if is_empty { b"\n    " } else { b",\n    " })?;
        serde_json::to_writer(&mut *out, &item)?;
        is_empty = false;
    }
    out.write_all(if is_empty { b"]" } else { b"\n  ]" })
}

#[derive(Serialize)]
struct FindingRow<'a> {
    #[serde(flatten)]
    found: &'a RunFinding,
    /// The variables that cure the finding, so that a script need not read the fix's summary.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    export: BTreeMap<&'a str, &'a str>,
}

fn finding_row(found: &RunFinding) -> FindingRow<'_> {
    let export = match &found.finding.fix.edit {
        Some(SettingEdit::Export(all)) => all.iter().map(|it| (it.0, it.1.as_str())).collect(),
        _ => BTreeMap::new(),
    };
    FindingRow { found, export }
}

#[derive(Serialize)]
struct EndRow<'a> {
    rank: u32,
    host: Option<&'a str>,
    device: &'a str,
    port: u8,
}

fn end_row<'a>(run: &'a Run, end: &'a Endpoint) -> EndRow<'a> {
    EndRow { rank: end.rank, host: host(run, end), device: &end.port.device, port: end.port.port }
}

#[derive(Serialize)]
struct PortRow<'a> {
    rail: &'a str,
    #[serde(flatten)]
    end: EndRow<'a>,
    #[serde(flatten)]
    card: &'a Card,
    numa_node: Option<u32>,
    away_from_card: bool,
}

fn port_row<'a>(run: &'a Run, end: &'a Endpoint) -> PortRow<'a> {
    PortRow {
        rail: &run.rails[end.rail as usize],
        end: end_row(run, end),
        card: &end.port.card,
        numa_node: end.port.numa_node,
        away_from_card: end.is_away_from_card,
    }
}

#[derive(Serialize)]
struct LinkRow<'a> {
    rail: &'a str,
    from: EndRow<'a>,
    to: EndRow<'a>,
    #[serde(flatten)]
    link: &'a Link,
}

fn link_row<'a>(run: &'a Run, link: &'a Link) -> LinkRow<'a> {
    let ends = run.ends_of(link);
    let [from, to] = ends.map(|end| end_row(run, end));
    LinkRow { rail: &run.rails[ends[0].rail as usize], from, to, link }
}
