//! The list of cards, for accepting new nodes. Ports are grouped by model and firmware, so that an
//! odd card stands out, and so that each port adds only one short line to the page.

use std::cmp::Reverse;

use itertools::Itertools;
use maud::{Markup, html};

use crate::preflight::results::{Card, Endpoint, Run};
use crate::preflight::view::figures::{count, host_or_rank};
use crate::preflight::view::sentences::short_list;
use crate::text::printable;

/// A group with more ports starts collapsed.
const MAX_PORTS_UNFOLDED: usize = 16;
/// A longer name does not widen the column of all the others.
const MAX_COLUMN_CHARS: usize = 32;

pub fn cards(run: &Run) -> Markup {
    let groups = run.ends.iter().into_group_map_by(|end| {
        let Card { model, board_id, firmware, .. } = &end.port.card;
        [model, board_id, firmware].map(|it| it.as_deref())
    });
    let groups = groups.into_iter().sorted_by_key(|(kind, ends)| (Reverse(ends.len()), *kind));
    html! {
        h2 { "Cards" }
        @for ([model, board, firmware], ends) in groups {
            details.card open[ends.len() <= MAX_PORTS_UNFOLDED] {
                summary {
                    strong { (printable(model.unwrap_or("Unknown model"))) }
                    @if let Some(board) = board { ", board " (printable(board)) }
                    ", firmware " (printable(firmware.unwrap_or("unknown")))
                    span.about.quiet {
                        (count(ends.len(), "port")) ": "
                        (printable(&short_list(ends.iter().map(|end| end.port.name())))) " on "
                        (printable(&short_list(ends.iter().map(|end| host_or_rank(run, end)))))
                    }
                }
                pre { (lines(run, &ends)) }
            }
        }
    }
}

fn lines(run: &Run, ends: &[&Endpoint]) -> String {
    let row = |end: &&Endpoint| {
        let guid = end.port.card.node_guid.as_deref().unwrap_or("unknown");
        let note = if end.is_away_from_card { "  measured away from its NUMA node" } else { "" };
        [host_or_rank(run, end), end.port.name(), format!("{guid}{note}")]
            .map(|cell| printable(&cell).into_owned())
    };
    let heading = ["Host", "Port", "Node GUID"].map(String::from);
    let rows = Vec::from_iter(std::iter::once(heading).chain(ends.iter().map(row)));
    let [hosts, ports] = [0, 1].map(|column| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max();
        widest.unwrap_or(0).min(MAX_COLUMN_CHARS)
    });
    rows.iter().map(|[host, port, guid]| format!("{host:hosts$}  {port:ports$}  {guid}")).join("\n")
}
