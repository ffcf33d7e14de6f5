//! Logs to standard error. Lines start with a syslog priority under journald, and otherwise with
//! the level's name.

use std::io::{self, Write};

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::text::printable;

/// Lines are cut: journald splits one at 48 KiB, and its tail could start with a forged priority.
const MAX_LINE_CHARS: usize = 4096;

struct Logger {
    to_journal: bool,
}

/// Installs the logger, and a panic hook that logs, so that panic messages are sanitised too.
pub fn start() {
    let logger = Logger { to_journal: stderr_is_journal() };
    if log::set_logger(Box::leak(Box::new(logger))).is_ok() {
        log::set_max_level(LevelFilter::Info);
        std::panic::set_hook(Box::new(|panic| {
            log::error!("thread {} {panic}", std::thread::current().name().unwrap_or("?"));
        }));
    }
}

/// `JOURNAL_STREAM` stays set after a redirection, so it is compared with the device and inode of
/// standard error, as systemd.exec(5) advises.
pub fn stderr_is_journal() -> bool {
    std::env::var("JOURNAL_STREAM").is_ok_and(|stream| {
        rustix::fs::fstat(io::stderr())
            .is_ok_and(|stderr| stream == format!("{}:{}", stderr.st_dev, stderr.st_ino))
    })
}

impl Logger {
    /// Prefixes every line, so that untrusted text in a message cannot forge a priority.
    fn lines(&self, level: Level, message: &str) -> String {
        // The priorities of sd-daemon(3).
        let (priority, word) = match level {
            Level::Error => ("<3>", "ERROR "),
            Level::Warn => ("<4>", " WARN "),
            Level::Info | Level::Debug | Level::Trace => ("<6>", " INFO "),
        };
        let prefix = if self.to_journal { priority } else { word };
        let line = |line| {
            let line = printable(line);
            match line.char_indices().nth(MAX_LINE_CHARS) {
                Some((end, _)) => format!("{prefix}{}...\n", &line[..end]),
                None => format!("{prefix}{line}\n"),
            }
        };
        message.lines().map(line).collect()
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= Level::Info
    }

    fn log(&self, record: &Record) {
        let lines = self.lines(record.level(), &record.args().to_string());
        // A log that cannot be written must not stop the daemon.
        let _ = io::stderr().write_all(lines.as_bytes());
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_text_cannot_choose_a_priority() {
        let journal = Logger { to_journal: true };
        let lines = journal.lines(Level::Warn, "<0>a\n<1>b\r<2>c\0<3>d");
        assert_eq!(lines, "<4><0>a\n<4><1>b\\r<2>c\\u{0}<3>d\n");
        let long = journal.lines(Level::Info, &"\u{10000}\u{1}<0>".repeat(50_000));
        assert!(long.len() < 48 << 10 && long.ends_with("...\n"));
    }
}
