//! One line on the terminal that says how far the run has come.

use std::io::{IsTerminal, Write, stderr};

/// Replaces the last progress line. Prints nothing unless standard error is a capable terminal.
pub fn show(line: &str) {
    if stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb") {
        let _ = write!(stderr(), "\r\x1b[K{}", crate::text::printable(line));
    }
}
