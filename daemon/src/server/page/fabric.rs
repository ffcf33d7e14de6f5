//! The page's rails and events.

use maud::{Markup, html};

use super::{badge, or_dash, prose, table};
use crate::report::Report;
use crate::report::event::Event;
use crate::report::rail::Rail;
use crate::report::view::rails;
use crate::text::{count, printable};

/// The rows beyond this number are shown in a collapsed section.
const SHOWN_EVENTS: usize = 12;
const SHOWN_RAILS: usize = 16;

pub fn rails(report: &Report) -> Markup {
    let (taken, passed_over) = (rails::reasons(report), rails::passed_over(report));
    if taken.is_empty() && passed_over.is_empty() {
        return html! {};
    }
    let rows = html! { @for one in report.rails() { (rail(one, report)) } };
    let each = table(&["Rail", "Link", "Address", "Recent errors"], rows);
    let active = report.rails().iter().filter(|rail| rail.active).count();
    let libraries = rails::libraries(report);
    html! {
        h2 { "Rails" }
        @if taken.is_empty() { p { "No port counts as a rail." } }
        @else if report.rails().len() <= SHOWN_RAILS { (each) }
        @else { details { summary { (count(report.rails().len(), "rail")) ", " (active) " active" } (each) } }
        (table(&["Ports", "Why"], html! {
            @for [ports, why] in &taken {
                tr { th { (printable(ports)) } td { "Rail: " (prose(why)) } }
            }
            @for [ports, why] in &passed_over {
                tr.quiet { th { (printable(ports)) } td { "Not a rail: " (prose(why)) } }
            }
        }))
        @if !libraries.is_empty() {
            (table(&["Library", "Would choose"], html! {
                @for library in libraries {
                    tr {
                        th { (library.name) }
                        td {
                            @for [ports, choice] in &library.choices {
                                div { span.quiet { (printable(ports)) } " " (choice) }
                            }
                            @if library.settings.is_empty() { div.quiet { "No site setting affects this choice." } }
                            @for [setting, place] in library.settings.into_iter().map(rails::setting) {
                                div { code { (printable(&setting)) } " " span.quiet { (printable(&place)) } }
                            }
                        }
                    }
                }
            }))
        }
    }
}

fn rail(rail: &Rail, report: &Report) -> Markup {
    let is_its = |device: &str, port| (device, port) == (&*rail.device, rail.port);
    let blames = Vec::from_iter(report.blames.iter().filter(|it| is_its(&it.device, it.port)));
    let is_fall = |it: &&Event| {
        it.what == "state"
            && it.before.as_deref() == Some("active")
            && it.device.as_deref().zip(it.port).is_some_and(|(device, port)| is_its(device, port))
    };
    let fall = report.events.iter().rfind(is_fall);
    let is_calm = rail.active && blames.is_empty();
    let lid = rail.lid.map(|lid| format!("LID {lid}"));
    let address = rail.routable_gid().map(|gid| gid.ip().to_string()).or(lid);
    let risen: Vec<_> = rail.recent.iter().filter(|(_, rise)| **rise > 0).collect();
    html! {
        tr {
            th { (printable(&rail.name())) @if !rail.active { " " (badge("inactive")) } }
            td {
                (rails::link(rail))
                @if let Some(netdev) = &rail.netdev { " " span.quiet { (printable(netdev)) } }
            }
            td { (or_dash(address.as_deref())) }
            td {
                @if !rail.active {
                    div { "down" @if let Some(fall) = fall { " since " (time(&fall.time)) " UTC" } }
                }
                @for blame in &blames {
                    div { (printable(blame.code.as_str())) @if !blame.confirmed { " is suspected" } }
                }
                @if is_calm && risen.is_empty() { span.quiet { @if rail.counters.is_empty() { "–" } @else { "none" } } }
                @for (name, rise) in risen { div { (printable(name)) " +" (rise) } }
            }
        }
    }
}

pub fn events(report: &Report) -> Markup {
    let Some(since) = &report.events_since else { return html! {} };
    let (older, newer) = report.events.split_at(report.events.len().saturating_sub(SHOWN_EVENTS));
    let list = |events: &[Event]| {
        let rows = html! {
            @for event in events.iter().rev() {
                tr {
                    td.value { (time(&event.time)) }
                    td {
                        (event.describe())
                        @if let Some(earliest) = &event.earliest {
                            " " span.quiet { "at some time since " (time(earliest)) }
                        }
                    }
                }
            }
        };
        table(&["Noticed, in UTC", "What changed"], rows)
    };
    html! {
        h2 { "Events" }
        @if newer.is_empty() { p { "Nothing has changed since " (time(since)) " UTC." } }
        @else {
            (list(newer))
            @if !older.is_empty() {
                details { summary { (count(older.len(), "earlier event")) } (list(older)) }
            }
            p.quiet {
                "Complete since " (time(since)) " UTC. " code { "rdma-health history" }
                " on the host has all that is kept, in local time."
            }
        }
    }
}

/// Shows an RFC 3339 time in UTC as `2026-12-26 03:02:11`.
pub fn time(rfc3339: &str) -> Markup {
    html! { time { (printable(&rfc3339.trim_end_matches('Z').replacen('T', " ", 1))) } }
}
