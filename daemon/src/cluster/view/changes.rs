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
pub struct ChangeLog {
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// The earliest comes first.
    pub events: Vec<Change>,
    /// How many later events did not fit into `events`.
    pub events_left_out: usize,
    /// The hosts that record no events, because they run an old version or no daemon.
    pub without_events: Hosts,
    /// The hosts whose record does not go back to `since`.
    pub events_begin_later: Hosts,
}

/// A change that one or more hosts noticed at about the same time.
#[derive(Debug, Serialize)]
pub struct Change {
    /// The event of the first host that noticed the change.
    #[serde(flatten)]
    pub event: Event,
    /// When the last host noticed the change.
    pub last_time: String,
    pub cluster: Option<String>,
    pub hosts: Hosts,
    pub description: String,
    /// The host that `description` is about, if the other hosts' figures or addresses differ.
    pub figures_of: Option<String>,
}

pub fn text(log: &ChangeLog) -> String {
    let ChangeLog { since, events, events_left_out, without_events, events_begin_later } = log;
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
