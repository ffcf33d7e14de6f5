//! A daemon's events as text, in the time zone of the machine that prints them.

use std::time::SystemTime;

use itertools::Itertools;

use crate::report::event::{EventKind, Pause, Timeline};
use crate::text::wrap::paragraph;
use crate::text::{count, printable};
use crate::units::time::local_time;

/// The caller must already have dropped the events before `since` and after `until`.
pub fn text(timeline: &Timeline, since: Option<SystemTime>, until: Option<SystemTime>) -> String {
    let parse = |time: &str| humantime::parse_rfc3339(time).ok();
    let show = |time: &str| parse(time).map_or_else(|| printable(time).into(), local_time);
    let bound = |(word, time): (_, Option<_>)| Some(format!(" {word} {}", local_time(time?)));
    let asked = [("since", since), ("until", until)].into_iter().filter_map(bound).join("");
    let number = count(timeline.events.len(), "event");
    let mut out = paragraph("", "  ", &format!("{}: {number}{asked}", timeline.host));

    // Events are not wrapped, so that grep finds each as a whole line.
    let mut lines = Vec::new();
    let mut pauses = timeline.pauses.iter().peekable();
    let paused = |Pause { from, to }: &Pause| {
        format!("{}  rdma-health started; it had not looked since {}\n", show(to), show(from))
    };
    for event in &timeline.events {
        // Times are whole seconds, so an event can share its second with a whole pause of the
        // daemon. It is then printed after the pause only if it may have happened during the pause.
        let began = event.earliest.as_ref();
        let is_over =
            |it: &&Pause| it.to <= event.time && (it.from < event.time || began.is_some());
        lines.extend(pauses.peeking_take_while(is_over).map(paused));
        let word = if event.kind == EventKind::Counter { "since" } else { "at some time since" };
        let span = event.earliest.as_ref().map(|earliest| format!(", {word} {}", show(earliest)));
        let (time, what) = (show(&event.time), event.describe());
        lines.push(format!("{time}  {what}{}\n", span.unwrap_or_default()));
    }
    lines.extend(pauses.map(paused));
    if !lines.is_empty() {
        out += &format!("\n{}", lines.concat());
    }

    let (from, until) = (show(&timeline.complete_since), show(&timeline.until));
    out += &format!("\nThe record is complete from {from} to {until}.\n");
    let earliest = since.or(timeline.events.first().and_then(|event| event.noticed()));
    if earliest.is_some_and(|earliest| Some(earliest) < parse(&timeline.complete_since)) {
        out += "Before that, events may be missing.\n";
    }
    if !timeline.pauses.is_empty() {
        out += "It lacks changes that were undone while rdma-health was stopped.\n";
    }
    if let Some(why) = &timeline.unsaved {
        out += &paragraph("", "  ", &format!("A reboot or a restart may lose it: {why}."));
    }
    out
}
