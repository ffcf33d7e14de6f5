//! What changed on the hosts: the part that `--since` adds.

use std::time::SystemTime;

use serde::Serialize;

use super::Hosts;
use crate::report::event::Event;
use crate::text::count;
use crate::text::wrap::paragraph;
use crate::units::time::local_time;

const CHANGES_SHOWN: usize = 100;

#[derive(Debug, Serialize)]
pub struct History {
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// The earliest first.
    pub events: Vec<Change>,
    /// The hosts' later events that are not listed.
    pub events_left_out: usize,
    /// The hosts whose reports are of an older version, or not from a daemon.
    pub without_events: Hosts,
    /// The hosts whose record does not go back to `since`.
    pub events_begin_later: Hosts,
}

/// One change, on the hosts that had it at about one time.
#[derive(Debug, Serialize)]
pub struct Change {
    /// As the first host noticed it.
    #[serde(flatten)]
    pub event: Event,
    /// When the last one did.
    pub last_time: String,
    pub cluster: Option<String>,
    pub hosts: Hosts,
    pub description: String,
    /// The first host, where the others' figures or addresses are not the same.
    pub figures_of: Option<String>,
}

pub fn text(history: &History) -> String {
    let History { since, events, events_left_out, without_events, events_begin_later } = history;
    let title = if events.is_empty() { "No change is recorded" } else { "Changes" };
    let mut out = format!("{title} since {}\n", local_time(*since));
    let (shown, hidden) = events.split_at(events.len().min(CHANGES_SHOWN));
    out.extend(shown.iter().map(line));
    let left_out = events_left_out + hidden.iter().map(|it| it.hosts.0.len()).sum::<usize>();
    if let Some(next) = hidden.first().or(shown.last()).filter(|_| left_out > 0) {
        let (more, time) = (count(left_out, "more event"), &next.event.time);
        out += &paragraph("  ", "  ", &format!("and {more}: see --json, or --since {time}"));
    }
    let gaps = [
        (without_events, "the report has no events"),
        (events_begin_later, "the record of events begins later"),
    ];
    for (hosts, why) in gaps.into_iter().filter(|(hosts, _)| !hosts.0.is_empty()) {
        out += &paragraph("  ? not known: ", "      ", &format!("{}: {why}", hosts.folded()));
    }
    out
}

fn line(Change { event, hosts, description, figures_of, .. }: &Change) -> String {
    let time = event.noticed().map(local_time).unwrap_or_default();
    let mut text = format!("{}: {description}", hosts.folded());
    text.extend(figures_of.iter().map(|host| format!(" (figures of {host})")));
    let earliest = event.earliest.as_ref().and_then(|it| humantime::parse_rfc3339_weak(it).ok());
    text.extend(earliest.map(|time| format!(", at some time since {}", local_time(time))));
    paragraph(&format!("  {time}  "), "      ", &text)
}
