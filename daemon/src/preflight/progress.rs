//! One line that says how far the run is, where somebody is watching.

use std::io::{IsTerminal, Write, stderr};

use crate::text::printable;

pub struct Progress {
    is_shown: bool,
}

impl Progress {
    pub fn on_a_terminal() -> Self {
        let is_dumb = std::env::var_os("TERM").is_some_and(|it| it == "dumb");
        Self { is_shown: stderr().is_terminal() && !is_dumb }
    }

    /// In place of the last one.
    pub fn show(&self, line: impl FnOnce() -> String) {
        if self.is_shown {
            let _ = write!(stderr(), "\r\x1b[K{}", printable(&line()));
        }
    }

    pub fn clear(&self) {
        self.show(String::new);
    }
}
