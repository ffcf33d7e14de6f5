//! The failed connections and the events of their endpoints, as text.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::join::{Connection, Endpoint, EventCoverage, seconds};
use crate::report::event::Event;
use crate::text::count;
use crate::text::wrap::paragraph;

const MAX_SHOWN: usize = 5;

/// For example, `n017's mlx5_3 went down at 03:02:11 UTC on 2026-12-26`.
pub fn describe_event(endpoint: &Endpoint, event: &Event, zone: &TimeZone) -> String {
    let shown = |time| seconds(time).map_or("an unknown time".into(), |it| format_time(it, zone));
    let when = match &event.earliest {
        Some(earliest) => format!("between {} and {}", shown(earliest), shown(&event.time)),
        None => format!("at {}", shown(&event.time)),
    };
    format!("{}'s {} {when}", endpoint.host, event.describe())
}

fn format_time(seconds: i64, zone: &TimeZone) -> String {
    let Ok(time) = Timestamp::from_second(seconds) else { return "an unknown time".into() };
    let time = time.to_zoned_datetime(zone.clone());
    time.strftime(if time.offset().is_zero() { "%T UTC on %F" } else { "%T %:z on %F" }).to_string()
}

/// If some connections had a fault on an endpoint at the time, only those are shown.
pub fn text(connections: &[Connection], zone: &TimeZone) -> Option<String> {
    let says_more = |it: &&Connection| {
        it.peer_address.is_some() || it.endpoints().any(|endpoint| !endpoint.events.is_empty())
    };
    let (faulty, others): (Vec<_>, Vec<_>) =
        connections.iter().filter(says_more).partition(|it| it.faults().next().is_some());
    let worth_showing = if faulty.is_empty() { &others } else { &faulty };
    let shown = &worth_showing[..worth_showing.len().min(MAX_SHOWN)];
    let left_out = faulty.len() + others.len() - shown.len();
    let is_shown = |it: &&Endpoint| faulty.is_empty() || it.history == EventCoverage::AtTheTime;
    let mut text = String::new();
    let mut printed = Vec::new();
    for connection in shown {
        text += &paragraph("", "    ", &title(connection, zone));
        for endpoint in connection.endpoints().filter(is_shown) {
            let lines = history(endpoint, connection.time.is_some(), zone);
            if !printed.contains(&lines) {
                text += &lines;
                printed.push(lines);
            }
        }
    }
    if left_out > 0 {
        text += &format!("--json has {}.\n", count(left_out, "more connection"));
    }
    if shown.iter().any(|it| it.time_is_assumed) {
        let assumed = "The log's times name no zone, and are read in this machine's. If the job's \
                       was another, give it as TZ: in a container it is often TZ=UTC.";
        text += &paragraph("", "", assumed);
    }
    (!text.is_empty()).then_some(text)
}

fn name(endpoint: &Endpoint) -> String {
    match &endpoint.device {
        Some(device) if endpoint.device_is_certain => format!("{}'s {device}", endpoint.host),
        _ => endpoint.host.clone(),
    }
}

fn title(connection: &Connection, zone: &TimeZone) -> String {
    let Connection { line, time, local, peer, peer_address, .. } = connection;
    let time = time.map(|time| format!(", at {}", format_time(time, zone))).unwrap_or_default();
    let local = local.as_ref().map_or("an unknown host".into(), name);
    let peer = match (peer, peer_address) {
        (Some(peer), Some(at)) => match peer.device.as_ref().filter(|_| !peer.device_is_certain) {
            Some(device) => format!(" to {} ({at}, on its {device})", peer.host),
            None => format!(" to {} ({at})", name(peer)),
        },
        (None, Some(at)) => format!(" to {at}, which is in no report, or in several"),
        (_, None) => String::new(),
    };
    format!("Line {line}{time}: {local}{peer}.")
}

fn history(endpoint: &Endpoint, has_time: bool, zone: &TimeZone) -> String {
    use EventCoverage::{AtTheTime, Recent, TooOld, Unknown};
    let (host, name) = (&endpoint.host, name(endpoint));
    let heading = match endpoint.history {
        AtTheTime => None,
        Unknown => Some(format!("{host}'s report has no events.")),
        TooOld => Some(format!("{host}'s report is older than the line.")),
        Recent if has_time => Some(format!("No change of {name} is on record for then.")),
        Recent if endpoint.events.is_empty() => Some(format!("No change of {name} is on record.")),
        Recent => Some("The line has no time.".into()),
    };
    let indent = if heading.is_some() { "    " } else { "  " };
    let lead = if endpoint.events.is_empty() { "" } else { " Recent events, maybe unrelated:" };
    let heading = heading.map(|heading| paragraph("  ", "  ", &(heading + lead)));
    let events = endpoint.events.iter().map(|event| describe_event(endpoint, event, zone) + ".");
    heading.into_iter().chain(events.map(|line| paragraph(indent, "      ", &line))).collect()
}
