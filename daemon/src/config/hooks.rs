//! Checks `hooks.conf`, the settings of the scheduler hooks.
//!
//! The hooks read it with `deploy/hooks/settings.sh`. This follows that file function by function,
//! and gives the same messages. Like the shell, it works on bytes: a comment may be in any encoding.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use memchr::memmem;

use crate::report::Code;

pub const FILE_NAME: &str = "hooks.conf";
pub const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_SETTING_LINES: usize = 1000;
const MAX_PROBLEMS: usize = 10;
const DEFAULT_SEARCH_PATH: &[u8] = b"/usr/local/bin";
const DEFAULT_SOCKET: &[u8] = crate::http::DEFAULT_SOCKET.as_bytes();
const NO_CAP: &[u8] = b"unlimited";
const SCHEDULER_CONF: &str = "SLURM_CONF";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PathKind {
    Directory,
    File,
    Socket,
}

#[derive(Debug, PartialEq)]
pub struct NamedPath {
    pub line: usize,
    pub path: PathBuf,
    pub kind: PathKind,
}

#[derive(Default)]
pub struct HookSettings {
    /// What the hooks would log.
    pub problems: Vec<String>,
    /// Those that `ENFORCE_CODES` lists.
    pub codes: Vec<Code>,
    /// The line and the value in force, by name.
    given: BTreeMap<String, (usize, Vec<u8>)>,
    line: usize,
    refused: bool,
}

impl HookSettings {
    pub fn parse(file: &[u8]) -> Self {
        // Without its zero bytes, UTF-16 is ASCII.
        let text: Vec<u8> = file.iter().copied().filter(|&byte| byte != 0).collect();
        let lines = text
            .split(|&byte| byte == b'\n')
            .flat_map(|line| trim_end(line, |byte| byte == b'\r').split(|&byte| byte == b'\r'));
        let numbered: Vec<_> =
            (1..).zip(lines.map(bare_setting)).filter(|(_, setting)| !setting.is_empty()).collect();
        let mut settings = Self::default();
        if numbered.len() > MAX_SETTING_LINES {
            settings.problems.push(format!(
                "has more than {MAX_SETTING_LINES} lines that are not comments; enforcement is off"
            ));
            return settings;
        }
        for (line, setting) in numbered {
            settings.line = line;
            if let Err(cause) = settings.take_setting(setting) {
                settings.refuse(setting, cause);
            }
        }
        settings
    }

    fn value(&self, name: &str) -> Option<&[u8]> {
        self.given.get(name).map(|(_, value)| &value[..])
    }

    pub fn enforces(&self) -> bool {
        self.value("ENFORCE_CODES").is_some_and(|it| !means_none(it) && words(it).next().is_some())
    }

    pub fn has_cap(&self) -> bool {
        self.value("MAX_DRAINED") != Some(NO_CAP)
    }

    /// The folders of the hooks' `PATH`.
    pub fn search_path(&self) -> Vec<String> {
        let own = String::from_utf8_lossy(self.value("SEARCH_PATH").unwrap_or(DEFAULT_SEARCH_PATH));
        let own = own.split(':').filter(|folder| folder.starts_with('/'));
        own.chain(["/usr/bin", "/bin"]).map(Into::into).collect()
    }

    /// The absolute paths in force, apart from the defaults, which need not exist.
    pub fn paths(&self) -> Vec<NamedPath> {
        let mut named = Vec::new();
        for (name, (line, value)) in &self.given {
            let (kind, paths) = match name.as_str() {
                "SEARCH_PATH" => (PathKind::Directory, value.split(|&it| it == b':').collect()),
                "SOCKET" => (PathKind::Socket, vec![&value[..]]),
                SCHEDULER_CONF => (PathKind::File, vec![&value[..]]),
                _ => continue,
            };
            for path in paths {
                if path.starts_with(b"/") && ![DEFAULT_SEARCH_PATH, DEFAULT_SOCKET].contains(&path)
                {
                    named.push(NamedPath {
                        line: *line,
                        path: OsStr::from_bytes(path).into(),
                        kind,
                    });
                }
            }
        }
        named
    }

    fn take_setting(&mut self, setting: &[u8]) -> Result<(), &'static str> {
        let equals = memchr::memchr(b'=', setting).ok_or("is not NAME=value")?;
        let name = String::from_utf8_lossy(&setting[..equals]).to_ascii_uppercase();
        let name =
            name.strip_prefix("EXPORT").filter(|it| it.starts_with([' ', '\t'])).unwrap_or(&name);
        let name = name.trim_matches([' ', '\t']);
        let mut value = match trim_start(&setting[equals + 1..], is_blank) {
            [b'"', quoted @ .., b'"'] | [b'\'', quoted @ .., b'\''] => quoted.to_vec(),
            bare => bare.to_vec(),
        };
        let lacks = |special: &[u8]| !value.iter().any(|byte| special.contains(byte));
        need(lacks(b"\"'"), "has a quote that is not one of a pair around the value")?;
        need(lacks(b"$`\\"), "has a $, a backquote or a backslash, and nothing is expanded")?;
        match name {
            "ENFORCE_CODES" => {
                value.make_ascii_lowercase();
                self.check_codes(&value);
            }
            "ENFORCE_PARTITIONS" => self.check_partitions(setting, &value),
            "SEARCH_PATH" => self.check_search_path(&value),
            "MAX_DRAINED" => {
                value.make_ascii_lowercase();
                need(is_number(&value) || value == NO_CAP, "needs a whole number, or unlimited")?;
            }
            "TIMEOUT" | "CONFIRM_TIMEOUT" => {
                need(is_number(&value) && value[0] != b'0', "needs whole seconds, from 1 up")?;
            }
            "REPAIR_SUBMITTER_MEMLOCK" => {
                value.make_ascii_lowercase();
                need(value == b"yes" || value == b"no", "needs yes or no")?;
            }
            SCHEDULER_CONF if value.is_empty() => {}
            SCHEDULER_CONF | "SOCKET" => {
                need(value.starts_with(b"/"), "needs an absolute path")?;
                self.check_typography(&value);
            }
            _ => return Err("names no setting"),
        }
        if let Some((line, earlier)) = self.given.insert(name.into(), (self.line, value.clone()))
            && earlier != value
        {
            self.point_out(&format!("{name} replaces the value from line {line}"));
        }
        Ok(())
    }

    fn check_codes(&mut self, value: &[u8]) {
        if means_none(value) {
            return;
        }
        for word in words(value).filter(|word| word != b"all") {
            let meant = String::from_utf8_lossy(word).replace('-', "_");
            let code = Code::of_hosts().find(|code| code.as_str() == meant);
            self.codes.extend(code);
            if code.is_none() {
                self.doubt(word, "enforces nothing; write all, or codes from findings.md");
            } else if meant.as_bytes() != word {
                self.doubt(word, &format!("enforces nothing; write {meant}"));
            }
        }
    }

    fn check_partitions(&mut self, setting: &[u8], value: &[u8]) {
        if words(value).next().is_none() {
            self.doubt(setting, "enforces nowhere; write all, or names");
        }
        for word in words(value).filter(|word| word != b"all") {
            let usual = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.:/@+-".contains(byte);
            let means_every = matches!(&word.to_ascii_lowercase()[..], b"all" | b"yes" | b"true");
            if means_every || !word.iter().all(usual) {
                self.doubt(
                    word,
                    "is taken as the exact name of one partition or queue; for every one, write all",
                );
            }
        }
    }

    fn check_search_path(&mut self, value: &[u8]) {
        if value.is_empty() || value.split(|&byte| byte == b':').all(|it| it.starts_with(b"/")) {
            self.check_typography(value);
        } else {
            self.doubt(value, "needs absolute paths, with colons between them");
        }
    }

    fn check_typography(&mut self, path: &[u8]) {
        if let Some(cause) = find_typography(path) {
            self.doubt(path, cause);
        }
    }

    fn point_out(&mut self, cause: &str) {
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(format!("line {}: {cause}", self.line));
        }
    }

    fn doubt(&mut self, text: &[u8], cause: &str) {
        self.point_out(&describe(text, cause));
    }

    /// The first refusal is told even after too many other problems.
    fn refuse(&mut self, setting: &[u8], cause: &str) {
        if !self.refused || self.problems.len() < MAX_PROBLEMS {
            let described = describe(setting, cause);
            self.problems.push(format!("line {}: {described}; enforcement is off", self.line));
        }
        self.refused = true;
    }
}

/// A line without its comment and the blanks around it. A byte order mark goes with those in front.
fn bare_setting(line: &[u8]) -> &[u8] {
    let setting = &line[..memchr::memchr(b'#', line).unwrap_or(line.len())];
    let setting = trim_start(setting, |byte| !byte.is_ascii_graphic());
    trim_end(setting, |byte| b" \t\x0b\x0c".contains(&byte))
}

/// A character that a word processor put in the text is the likelier cause, so it wins.
fn describe(text: &[u8], cause: &str) -> String {
    let prints = |byte: u8| byte == b' ' || byte.is_ascii_graphic();
    let cause = if text.iter().all(|&byte| prints(byte) || is_blank(byte)) {
        cause
    } else {
        find_typography(text).unwrap_or("has a character that is not plain ASCII")
    };
    let shown: String =
        text.iter().take(80).map(|&byte| if prints(byte) { byte.into() } else { '?' }).collect();
    format!("`{shown}` {cause}")
}

fn find_typography(text: &[u8]) -> Option<&'static str> {
    let has = |character: &str| memmem::find(text, character.as_bytes()).is_some();
    if ["‘", "’", "“", "”", "„"].into_iter().any(has) {
        Some("has a curly quote")
    } else {
        has("\u{a0}").then_some("has a non-breaking space")
    }
}

fn need(holds: bool, cause: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(cause) }
}

/// Digits only, and few enough for the shell's arithmetic.
fn is_number(value: &[u8]) -> bool {
    (1..=18).contains(&value.len()) && value.iter().all(u8::is_ascii_digit)
}

fn means_none(codes: &[u8]) -> bool {
    matches!(codes, b"none" | b"no" | b"off" | b"false")
}

fn is_blank(byte: u8) -> bool {
    byte == b' ' || byte == b'\t'
}

fn words(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|&byte| is_blank(byte) || byte == b',').filter(|word| !word.is_empty())
}

fn trim_start(text: &[u8], unwanted: impl Fn(u8) -> bool) -> &[u8] {
    &text[text.iter().take_while(|&&byte| unwanted(byte)).count()..]
}

fn trim_end(text: &[u8], unwanted: impl Fn(u8) -> bool) -> &[u8] {
    &text[..text.len() - text.iter().rev().take_while(|&&byte| unwanted(byte)).count()]
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_hooks_know_the_same_codes_as_the_daemon() {
        let script = include_str!("../../../deploy/hooks/settings.sh");
        let (_, list) = script.split_once("finding_codes='").unwrap();
        let listed: BTreeSet<_> = list.split_once('\'').unwrap().0.split_whitespace().collect();
        let known: BTreeSet<_> = Code::of_hosts().map(|code| code.as_str()).collect();
        let odd: Vec<_> = listed.symmetric_difference(&known).collect();
        assert!(odd.is_empty(), "finding_codes in deploy/hooks/settings.sh differs in {odd:?}");
    }
}
