//! The series of a host's blamed ports, its mute and its silences.

use std::collections::BTreeMap;

use super::seconds_since_epoch;
use crate::report::Report;
use crate::report::view::series::Series;

pub fn add_mute(series: &mut Series, report: &Report) {
    if let Some(mute) = &report.mute {
        let labels = [("host", &*report.host), ("reason", &mute.reason)];
        series.add("mute_end_timestamp_seconds", &labels, seconds_since_epoch(&mute.until));
    }
}

pub fn add(series: &mut Series, report: &Report) {
    for blame in &report.blames {
        let state = if blame.confirmed { "confirmed" } else { "suspected" };
        let (code, port) = (blame.code.as_str(), blame.port.to_string());
        let labels = [("code", code), ("device", &blame.device), ("port", &port), ("state", state)];
        series.add("blame_timestamp_seconds", &labels, seconds_since_epoch(&blame.since));
    }
    // Two silences that differ only in their hosts or their end share a series.
    let mut hidden = BTreeMap::<_, u64>::new();
    for silence in &report.silences {
        let fields = [&silence.code, &silence.launcher, &silence.device];
        *hidden.entry(fields.map(|it| it.as_deref().unwrap_or_default())).or_default() +=
            silence.hides.len() as u64;
    }
    for ([code, launcher, device], count) in hidden {
        let labels = [("code", code), ("launcher", launcher), ("device", device)];
        series.count("silenced_findings", &labels, Some(count));
    }
}
