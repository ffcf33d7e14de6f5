//! What the status page and the page of `preflight` have in common.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::printable;

/// The Content-Security-Policy, which allows only inline styles and the page's empty icon.
pub const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";
const STYLE: &str = include_str!("page.css");

/// Renders a sentence, with the parts between backticks as `<code>`.
pub fn prose(sentence: &str) -> Markup {
    let sentence = printable(sentence);
    let parts: Vec<_> = sentence.split('`').collect();
    html! {
        @for (at, part) in parts.iter().enumerate() {
            @if at % 2 == 0 { (part) }
            @else if at + 1 < parts.len() { code { (part) } }
            @else { "`" (part) }
        }
    }
}

pub fn badge(word: &str) -> Markup {
    html! { span class={ "badge " (word) } { (word) } }
}

pub fn table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        div.scroll {
            table.wide[headings.len() > 4] {
                thead { tr { @for heading in headings { th { (heading) } } } }
                tbody { (rows) }
            }
        }
    }
}

/// A whole page. A page that is opened as a file gets no HTTP header, so it carries its `policy`.
pub fn document(title: &str, policy: Option<&str>, extra_style: &str, body: Markup) -> String {
    let head = html! {
        meta charset="utf-8";
        @if let Some(policy) = policy { meta http-equiv="Content-Security-Policy" content=(policy); }
        meta name="viewport" content="width=device-width, initial-scale=1";
        title { (title) " · rdma-health" }
        link rel="icon" href="data:,";
        style { (PreEscaped(STYLE)) (PreEscaped(extra_style)) }
    };
    html! { (DOCTYPE) html lang="en" { head { (head) } body { (body) } } }.into_string()
}
