//! The legend of a heat map. It is made from the map's own cells, so that it lacks none of them.

use maud::{Markup, html};

use super::map::{Kind, Map};
use crate::preflight::view::figures::{Rail, rounded};

/// The class of a kind's colour, the mark that `draw.js` writes on its cells, and its meaning.
const fn entry(kind: Kind) -> [&'static str; 3] {
    match kind {
        Kind::Passed => ["passed", "✓", "passed"],
        Kind::Retried => ["retried", "↻", "passed when tried again"],
        Kind::Open => ["open", "?", "unknown"],
        Kind::Slow => ["slow", "▼", "slow"],
        Kind::Lossy => ["lossy", "%", "loses packets"],
        Kind::Failed => ["failed", "✕", "failed"],
    }
}

pub fn legend(rail: &Rail, map: &Map) -> Markup {
    html! {
        p.legend.quiet {
            @for [class, mark, meaning] in map.kinds.iter().rev().copied().map(entry) {
                span { i class=(class) {} (mark) " " (meaning) }
            }
            @if let Some(gbps) = rail.gbps.filter(|_| map.kinds.contains(&Kind::Passed)) {
                span {
                    "passed at " (rounded(gbps.median / 2.0)) " or less " i.ramp {}
                    (rounded(gbps.median)) " Gb/s or more"
                }
            }
            span { i.untried {} "not tried" }
            @if !map.flagged_hosts.is_empty() { span { i.flagged {} "named by a finding" } }
            @if map.has_leaves { span { i.leaf {} "marks off a switch's ports" } }
            span.zoom {}
        }
    }
}

#[test]
fn each_kind_has_the_same_name_and_mark_in_the_legend_the_script_and_the_style() {
    use strum::IntoEnumIterator;

    let (script, style) = (include_str!("draw.js"), include_str!("map.css"));
    let marks = script.lines().find(|line| line.starts_with("const MARKS")).unwrap();
    assert_eq!(marks.matches(':').count(), Kind::iter().count());
    for kind in Kind::iter() {
        let [class, mark, _] = entry(kind);
        assert_eq!(serde_json::to_value(kind).unwrap(), class);
        assert!(marks.contains(&format!("{class}: \"{mark}\"")), "{class}");
        assert!(style.contains(&format!(".{class} {{ background: var(--{class}) }}")), "{class}");
        assert_eq!(style.matches(&format!("--{class}: #")).count(), 2, "{class} in each scheme");
    }
}
