//! The parts of a report's presentation that several commands share.

pub mod containers;
pub mod evidence;
pub mod history;
pub mod maintenance;
pub mod rails;
pub mod series;

use crate::report::{Fix, FixHost};
use crate::text::printable;
use crate::text::wrap::paragraph;

/// A fix as text. Commands are never wrapped, so that they can be pasted.
pub fn describe_fix(fix: &Fix, here: &str) -> String {
    let mut out = String::new();
    if !fix.summary.is_empty() {
        out += &paragraph("  Fix: ", "  ", &fix.summary);
    }
    if !fix.commands.is_empty() || !fix.restart.is_empty() {
        let place = match fix.host {
            FixHost::Controller => "the controller",
            FixHost::Here => here,
        };
        out += &paragraph("  ", "  ", &format!("As root on {place}:"));
    }
    for command in fix.commands.iter().chain(&fix.restart) {
        out += &format!("    {}\n", printable(command));
    }
    out
}
