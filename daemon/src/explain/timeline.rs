//! The failed connections and their ends' events, in words.

use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::join::{Connection, History, Place, seconds};
use crate::report::event::Event;
use crate::text::count;
use crate::text::wrap::paragraph;

const MAX_SHOWN: usize = 5;

/// `n017's mlx5_3 went down at 03:02:11 UTC on 2026-12-26`.
pub fn sentence(place: &Place, event: &Event, zone: &TimeZone) -> String {
    let shown = |time| seconds(time).map_or("an unknown time".into(), |time| moment(time, zone));
    let when = match &event.earliest {
        Some(earliest) => format!("between {} and {}", shown(earliest), shown(&event.time)),
        None => format!("at {}", shown(&event.time)),
    };
    format!("{}'s {} {when}", place.host, event.describe())
}

fn moment(seconds: i64, zone: &TimeZone) -> String {
    let Ok(time) = Timestamp::from_second(seconds) else { return "an unknown time".into() };
    let time = time.to_zoned_datetime(zone.clone());
    time.strftime(if time.offset().is_zero() { "%T UTC on %F" } else { "%T %:z on %F" }).to_string()
}

/// Where some end had a fault at the time, the others are left to `--json`.
pub fn text(connections: &[Connection], zone: &TimeZone) -> Option<String> {
    let says_more = |it: &&Connection| {
        it.peer_address.is_some() || it.places().any(|place| !place.events.is_empty())
    };
    let mut telling: Vec<_> = connections.iter().filter(says_more).collect();
    telling.sort_by_key(|it| it.faults().next().is_none());
    let faulty = telling.partition_point(|it| it.faults().next().is_some());
    let worth_showing = if faulty > 0 { faulty } else { telling.len() };
    let (shown, rest) = telling.split_at(worth_showing.min(MAX_SHOWN));
    let mut text = String::new();
    let mut told = Vec::new();
    for connection in shown {
        text += &paragraph("", "    ", &title(connection, zone));
        for place in
            connection.places().filter(|it| faulty == 0 || it.history == History::AtTheTime)
        {
            let lines = history(place, connection.time.is_some(), zone);
            if !told.contains(&lines) {
                text += &lines;
                told.push(lines);
            }
        }
    }
    if !rest.is_empty() {
        text += &format!("--json has {}.\n", count(rest.len(), "more connection"));
    }
    if shown.iter().any(|it| it.time_is_assumed) {
        let assumed = "The log's times name no zone, and are read in this machine's. If the job's \
                       was another, give it as TZ: in a container it is often TZ=UTC.";
        text += &paragraph("", "", assumed);
    }
    (!text.is_empty()).then_some(text)
}

fn name(place: &Place) -> String {
    match &place.device {
        Some(device) if place.device_is_certain => format!("{}'s {device}", place.host),
        _ => place.host.clone(),
    }
}

fn title(connection: &Connection, zone: &TimeZone) -> String {
    let Connection { line, time, local, peer, peer_address, .. } = connection;
    let time = time.map(|time| format!(", at {}", moment(time, zone))).unwrap_or_default();
    let local = local.as_ref().map_or("an unknown host".into(), name);
    let peer = match (peer, peer_address) {
        (Some(peer @ Place { device: Some(device), device_is_certain: false, .. }), Some(at)) => {
            format!(" to {} ({at}, on its {device})", peer.host)
        }
        (Some(peer), Some(at)) => format!(" to {} ({at})", name(peer)),
        (None, Some(at)) => format!(" to {at}, which no report has, or several"),
        (_, None) => String::new(),
    };
    format!("Line {line}{time}: {local}{peer}.")
}

fn history(place: &Place, has_time: bool, zone: &TimeZone) -> String {
    let (host, name) = (&place.host, name(place));
    let heading = match place.history {
        History::AtTheTime => None,
        History::Unknown => Some(format!("{host}'s report has no events.")),
        History::TooOld => Some(format!("{host}'s report is older than the line.")),
        History::Recent if has_time => Some(format!("No change of {name} is on record for then.")),
        History::Recent if place.events.is_empty() => {
            Some(format!("No change of {name} is on record."))
        }
        History::Recent => Some("The line has no time.".into()),
    };
    let indent = if heading.is_some() { "    " } else { "  " };
    let lead = if place.events.is_empty() { "" } else { " Recent events, maybe unrelated:" };
    let heading = heading.map(|heading| paragraph("  ", "  ", &(heading + lead)));
    let events = place.events.iter().map(|event| sentence(place, event, zone) + ".");
    heading.into_iter().chain(events.map(|line| paragraph(indent, "      ", &line))).collect()
}
