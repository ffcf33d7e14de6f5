//! A run as JSON, written as it is made: one rank, link or finding a line.

use std::io::{self, BufWriter, Write};
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

use super::figures::{ends, host};
use crate::cluster::view::Hosts;
use crate::preflight::results::{Blame, End, Link, LinkResult, Run, RunFinding, Step, Trouble};
use crate::report::Finding;

const SCHEMA: u32 = 1;

pub fn json(run: &Run, out: impl Write) -> io::Result<()> {
    let mut object = Object { out: BufWriter::new(out), before_field: "{" };
    object.field("schema", SCHEMA)?;
    object.field("status", run.status)?;
    object.field("started_at", started_at(run))?;
    object.field("seconds", run.seconds)?;
    object.field("pairs", run.pairs)?;
    object.field("bandwidth", run.with_bandwidth)?;
    object.field("rounds", run.rounds)?;
    object.field("rails", &run.rails)?;
    object.field("bad_hosts", Hosts(run.bad_hosts.clone()))?;
    object.list("findings", run.findings.iter().map(FindingRow::of))?;
    object.list("ranks", run.ranks.iter())?;
    object.list("links", run.links.iter().map(|link| LinkRow::of(run, link)))?;
    object.out.write_all(b"\n}\n")?;
    object.out.flush()
}

/// RFC 3339, in UTC.
pub fn started_at(run: &Run) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(run.started_at)).to_string()
}

struct Object<W> {
    out: W,
    before_field: &'static str,
}

impl<W: Write> Object<W> {
    fn key(&mut self, name: &str) -> io::Result<()> {
        write!(self.out, "{}\n  \"{name}\": ", std::mem::replace(&mut self.before_field, ","))
    }

    fn field(&mut self, name: &str, value: impl Serialize) -> io::Result<()> {
        self.key(name)?;
        Ok(serde_json::to_writer(&mut self.out, &value)?)
    }

    fn list(&mut self, name: &str, items: impl Iterator<Item: Serialize>) -> io::Result<()> {
        self.key(name)?;
        self.out.write_all(b"[")?;
        let mut is_empty = true;
        for item in items {
            self.out.write_all(if is_empty { b"\n    " } else { b",\n    " })?;
            serde_json::to_writer(&mut self.out, &item)?;
            is_empty = false;
        }
        self.out.write_all(if is_empty { b"]" } else { b"\n  ]" })
    }
}

#[derive(Serialize)]
struct FindingRow<'a> {
    #[serde(flatten)]
    finding: &'a Finding,
    hosts: Hosts,
    ranks: &'a [u32],
    blame: Option<Blame>,
    peers: Hosts,
}

impl<'a> FindingRow<'a> {
    fn of(RunFinding { finding, hosts, ranks, blame, peers }: &'a RunFinding) -> Self {
        let (hosts, peers) = (Hosts(hosts.clone()), Hosts(peers.clone()));
        Self { finding, hosts, ranks, blame: *blame, peers }
    }
}

#[derive(Serialize)]
struct EndRow<'a> {
    rank: u32,
    host: Option<&'a str>,
    device: &'a str,
    port: u8,
}

impl<'a> EndRow<'a> {
    fn of(run: &'a Run, end: &'a End) -> Self {
        Self { rank: end.rank, host: host(run, end), device: &end.port.device, port: end.port.port }
    }
}

#[derive(Serialize)]
struct LinkRow<'a> {
    rail: &'a str,
    from: EndRow<'a>,
    to: EndRow<'a>,
    result: LinkResult,
    step: Option<Step>,
    trouble: Option<Trouble>,
    tries: u8,
    latency_seconds: Option<f32>,
    gbps: Option<f32>,
    gbps_back: Option<f32>,
    slow: bool,
}

impl<'a> LinkRow<'a> {
    fn of(run: &'a Run, link: &Link) -> Self {
        let [from, to] = ends(run, link);
        Self {
            rail: &run.rails[from.rail as usize],
            from: EndRow::of(run, from),
            to: EndRow::of(run, to),
            result: link.result,
            step: link.step,
            trouble: link.trouble,
            tries: link.tries,
            latency_seconds: link.latency_seconds,
            gbps: link.gbps,
            gbps_back: link.gbps_back,
            slow: link.is_slow,
        }
    }
}
