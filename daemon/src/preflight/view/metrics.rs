//! A run as a file for node_exporter's textfile collector. No series stands for a pair of hosts.
//!
//! The collector refuses a sample with a timestamp, and a series that occurs twice. Escaping can
//! make two names equal, so values are grouped by their labels after those have been escaped.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::figures::{self, Spread, Tally, host};
use crate::preflight::results::{Link, Run};
use crate::report::Status;
use crate::report::view::series::Series;
use crate::text::printable;

#[rustfmt::skip]
pub(super) const HELP: [(&str, &str); 12] = [
    ("preflight_end_timestamp_seconds", "When the run ended."),
    ("preflight_duration_seconds", "How long the run took."),
    ("preflight_status", "1 for the run's status, 0 for the others."),
    ("preflight_ranks", "How many ranks had this status."),
    ("preflight_bad_hosts", "How many hosts a job should leave out."),
    ("preflight_finding", "How many such findings name the host."),
    ("preflight_links", "How many links between two ports had this result."),
    ("preflight_slow_links", "How many links passed, but slowly."),
    ("preflight_retried_links", "How many links passed only when tried again."),
    ("preflight_unpaired_ports", "How many ports had no partner."),
    ("preflight_bandwidth_bytes_per_second", "The median of the host's links, each in its slower direction."),
    ("preflight_latency_seconds", "The median of the host's links."),
];

pub fn metrics(run: &Run) -> String {
    let mut series = Series::default();
    let ended_at = run.started_at as f64 + run.seconds.round();
    series.add("preflight_end_timestamp_seconds", &[], ended_at);
    series.add("preflight_duration_seconds", &[], run.seconds);
    series.status("preflight_status", &[], run.status);
    for status in [Status::Ok, Status::Warn, Status::Fail, Status::Unknown] {
        let ranks = run.ranks.iter().filter(|rank| rank.status == status).count();
        series.add("preflight_ranks", &[("status", status.as_str())], ranks as f64);
    }
    series.add("preflight_bad_hosts", &[], run.bad_hosts.len() as f64);
    findings(&mut series, run);
    let mut rails = BTreeMap::<Cow<str>, Vec<&Link>>::new();
    for mut rail in figures::rails(run) {
        rails.entry(printable(rail.name)).or_default().append(&mut rail.links);
    }
    for (rail, links) in &rails {
        let (tally, label) = (Tally::of(run, links.iter().copied()), ("rail", &**rail));
        for (result, n) in [("ok", tally.ok), ("fail", tally.fail), ("unknown", tally.unknown)] {
            series.add("preflight_links", &[label, ("result", result)], n as f64);
        }
        series.add("preflight_slow_links", &[label], tally.slow as f64);
        series.add("preflight_retried_links", &[label], tally.retried as f64);
        series.add("preflight_unpaired_ports", &[label], tally.alone as f64);
        if run.with_bandwidth {
            speeds(&mut series, run, rail, links);
        }
    }
    series.text(&HELP)
}

fn findings(series: &mut Series, run: &Run) {
    let mut counts = BTreeMap::new();
    for found in &run.findings {
        let (finding, blame) = (&found.finding, found.blame.map_or("", |it| it.as_str()));
        let device = finding.device.as_deref().unwrap_or_default();
        let nameless = found.hosts.is_empty().then_some("");
        for host in found.hosts.iter().map(String::as_str).chain(nameless) {
            let values =
                [host, device, finding.code.as_str(), finding.grade(), blame].map(printable);
            *counts.entry(values).or_insert(0.0) += 1.0;
        }
    }
    for (values, count) in counts {
        let names = ["host", "device", "code", "severity", "blame"];
        let labels: Vec<_> = names.into_iter().zip(values.iter().map(AsRef::as_ref)).collect();
        series.add("preflight_finding", &labels, count);
    }
}

fn speeds(series: &mut Series, run: &Run, rail: &str, links: &[&Link]) {
    let mut hosts = BTreeMap::<Cow<str>, Vec<&Link>>::new();
    for link in links {
        for host in run.ends_of(link).into_iter().filter_map(|end| host(run, end)) {
            hosts.entry(printable(host)).or_default().push(link);
        }
    }
    for (host, links) in hosts {
        let labels = [("host", &*host), ("rail", rail)];
        // Rounded to 1 kB/s and 1 ns, since the digits beyond an f32's are noise.
        let bytes = Spread::of_gbps(&links).map(|it| (f64::from(it.median) * 125e3).round() * 1e3);
        let seconds =
            Spread::of_latency(&links).map(|it| (f64::from(it.median) * 1e9).round() / 1e9);
        series.add("preflight_bandwidth_bytes_per_second", &labels, bytes);
        series.add("preflight_latency_seconds", &labels, seconds);
    }
}
