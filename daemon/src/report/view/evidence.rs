//! A finding's evidence as a table, for the status page and the page of `preflight`.

use maud::{Markup, html};

use crate::report::Evidence;
use crate::text::html::{prose, table};

pub fn evidence_table(all: &[Evidence]) -> Markup {
    let expects = all.iter().any(|evidence| evidence.expected.is_some());
    let rows = html! {
        @for evidence in all {
            tr {
                td { (prose(&evidence.source)) }
                td { (prose(&evidence.seen)) }
                @if expects { td { (prose(evidence.expected.as_deref().unwrap_or_default())) } }
            }
        }
    };
    table(&["Source", "Seen", "Expected"][..2 + usize::from(expects)], rows)
}
