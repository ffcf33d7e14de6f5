//! Explains what is wrong with `hooks.conf`, the settings of the scheduler hooks.
//!
//! The hooks read the file with `deploy/hooks/settings.sh`, which only takes or refuses each line.
//! `tests/monitoring/test_hook_settings.py` checks that this parser refuses the same lines.

use std::collections::BTreeMap;

use super::PathKind;
use crate::http::DEFAULT_SOCKET;
use crate::report::Code;

pub const FILE_NAME: &str = "hooks.conf";
const MAX_SETTING_LINES: usize = 1000;
const MAX_PROBLEMS: usize = 10;
const DEFAULT_SEARCH_PATH: &str = "/usr/local/bin";
const NO_CAP: &str = "unlimited";
const BLANKS: [char; 2] = [' ', '\t'];

#[derive(Default)]
pub struct HookSettings {
    pub problems: Vec<String>,
    /// The finding codes that `ENFORCE_CODES` lists.
    pub codes: Vec<Code>,
    /// For each setting's name, the number and the value of the last line that sets it.
    given: BTreeMap<String, (usize, String)>,
    /// The number of the line that is being parsed.
    line: usize,
    has_refused: bool,
}

impl HookSettings {
    pub fn parse(file: &[u8]) -> Self {
        // A comment may be in any encoding, and dropping zero bytes turns UTF-16 into ASCII.
        let text = String::from_utf8_lossy(file).replace('\0', "");
        let lines = text.split('\n').flat_map(|line| line.trim_end_matches('\r').split('\r'));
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

    fn value(&self, name: &str) -> Option<&str> {
        self.given.get(name).map(|(_, value)| value.as_str())
    }

    pub fn enforces(&self) -> bool {
        self.value("ENFORCE_CODES").is_some_and(|codes| code_words(codes).next().is_some())
    }

    pub fn has_cap(&self) -> bool {
        self.value("MAX_DRAINED") != Some(NO_CAP)
    }

    /// The folders of the hooks' `PATH`.
    pub fn search_path(&self) -> Vec<String> {
        let own = self.value("SEARCH_PATH").unwrap_or(DEFAULT_SEARCH_PATH).split(':');
        let absolute = own.filter(|folder| folder.starts_with('/'));
        absolute.chain(["/usr/bin", "/bin"]).map(Into::into).collect()
    }

    /// Each absolute path in the settings, as (line number, path, required kind of file). The
    /// default paths are left out, since they need not exist.
    pub fn paths(&self) -> impl Iterator<Item = (usize, &str, PathKind)> {
        let named = self.given.iter().flat_map(|(name, (line, value))| match name.as_str() {
            "SEARCH_PATH" => value.split(':').map(|it| (*line, it, PathKind::Directory)).collect(),
            "SOCKET" => vec![(*line, value.as_str(), PathKind::Socket)],
            "SLURM_CONF" => vec![(*line, value.as_str(), PathKind::File)],
            _ => Vec::new(),
        });
        named.filter(|(_, path, _)| {
            path.starts_with('/') && ![DEFAULT_SEARCH_PATH, DEFAULT_SOCKET].contains(path)
        })
    }

    /// The error says why the hooks refuse the line.
    fn take_setting(&mut self, setting: &str) -> Result<(), &'static str> {
        let (name, value) = setting.split_once('=').ok_or("is not NAME=value")?;
        let name = name.to_ascii_uppercase();
        let exported = name.strip_prefix("EXPORT").filter(|rest| rest.starts_with(BLANKS));
        let name = exported.unwrap_or(&name).trim_matches(BLANKS);
        let value = value.trim_start_matches(BLANKS);
        let inside = |quote: char| value.strip_prefix(quote)?.strip_suffix(quote);
        let mut value = inside('"').or(inside('\'')).unwrap_or(value).to_owned();
        if ["ENFORCE_CODES", "MAX_DRAINED", "REPAIR_SUBMITTER_MEMLOCK"].contains(&name) {
            value.make_ascii_lowercase();
        }
        let need = |holds: bool, cause| if holds { Ok(()) } else { Err(cause) };
        let lacks = |special: &[char]| !value.contains(special);
        need(lacks(&['"', '\'']), "has a quote that is not one of a pair around the value")?;
        need(
            lacks(&['$', '`', '\\']),
            "has a $, a backquote or a backslash, and nothing is expanded",
        )?;
        // The hooks are shell scripts, whose arithmetic can overflow beyond 18 digits.
        let is_number =
            (1..=18).contains(&value.len()) && value.bytes().all(|it| it.is_ascii_digit());
        match name {
            "ENFORCE_CODES" => self.check_codes(&value),
            "ENFORCE_PARTITIONS" => self.check_partitions(setting, &value),
            "MAX_DRAINED" => {
                need(is_number || value == NO_CAP, "needs a whole number, or unlimited")?
            }
            "TIMEOUT" | "CONFIRM_TIMEOUT" => {
                need(is_number && !value.starts_with('0'), "needs whole seconds, from 1 up")?;
            }
            "REPAIR_SUBMITTER_MEMLOCK" => need(value == "yes" || value == "no", "needs yes or no")?,
            "SEARCH_PATH" | "SLURM_CONF" if value.is_empty() => {}
            "SEARCH_PATH" if !value.split(':').all(|folder| folder.starts_with('/')) => {
                self.warn(&describe(&value, "needs absolute paths, with colons between them"));
            }
            "SEARCH_PATH" | "SLURM_CONF" | "SOCKET" => {
                need(value.starts_with('/'), "needs an absolute path")?;
                if let Some(cause) = find_typography(&value) {
                    self.warn(&describe(&value, cause));
                }
            }
            _ => return Err("names no setting"),
        }
        if let Some((line, earlier)) = self.given.insert(name.into(), (self.line, value.clone()))
            && earlier != value
        {
            self.warn(&format!("{name} replaces the value from line {line}"));
        }
        Ok(())
    }

    fn check_codes(&mut self, value: &str) {
        for word in code_words(value).filter(|word| *word != "all") {
            let meant = word.replace('-', "_");
            let code = Code::of_hosts().find(|code| code.as_str() == meant);
            self.codes.extend(code);
            if code.is_none() || meant != word {
                let instead = code.map_or("all, or codes from findings.md", |_| &meant);
                self.warn(&describe(word, &format!("enforces nothing; write {instead}")));
            }
        }
    }

    fn check_partitions(&mut self, setting: &str, value: &str) {
        if words(value).next().is_none() {
            self.warn(&describe(setting, "enforces nowhere; write all, or names"));
        }
        // Partition names are case-sensitive, so only lower-case `all` means every partition.
        let cause =
            "is taken as the exact name of one partition or queue; for every one, write all";
        for word in words(value).filter(|word| *word != "all") {
            let is_usual = |c: char| c.is_ascii_alphanumeric() || "_.:/@+-".contains(c);
            let means_every = ["all", "yes", "true"].iter().any(|it| it.eq_ignore_ascii_case(word));
            if means_every || !word.chars().all(is_usual) {
                self.warn(&describe(word, cause));
            }
        }
    }

    /// Records a problem with a line that the hooks still accept.
    fn warn(&mut self, problem: &str) {
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(format!("line {}: {problem}", self.line));
        }
    }

    /// Records a line that the hooks reject. The first such line is kept even past `MAX_PROBLEMS`.
    fn refuse(&mut self, setting: &str, cause: &str) {
        if !self.has_refused || self.problems.len() < MAX_PROBLEMS {
            let described = describe(setting, cause);
            self.problems.push(format!("line {}: {described}; enforcement is off", self.line));
        }
        self.has_refused = true;
    }
}

/// Strips a line's comment, the blanks around the rest, and a leading byte order mark.
fn bare_setting(line: &str) -> &str {
    let setting = line.split('#').next().unwrap_or(line);
    let setting = setting.trim_start_matches(|c: char| !c.is_ascii_graphic());
    setting.trim_end_matches([' ', '\t', '\x0b', '\x0c'])
}

/// Quotes the faulty text and says what is wrong with it. If the text has a character such as a
/// curly quote, that character is named instead of `cause`, as it is the likelier mistake.
fn describe(text: &str, cause: &str) -> String {
    let prints = |c: char| c == ' ' || c.is_ascii_graphic();
    let is_plain = text.chars().all(|c| prints(c) || c == '\t');
    let usual = if is_plain { cause } else { "has a character that is not plain ASCII" };
    let shown: String = text.chars().take(80).map(|c| if prints(c) { c } else { '?' }).collect();
    format!("`{shown}` {}", find_typography(text).unwrap_or(usual))
}

/// Finds the characters that word processors put in place of quotes and spaces.
fn find_typography(text: &str) -> Option<&'static str> {
    let quote = text.contains(['‘', '’', '“', '”', '„']).then_some("has a curly quote");
    quote.or(text.contains('\u{a0}').then_some("has a non-breaking space"))
}

/// The words of `ENFORCE_CODES`. A value that turns enforcement off has none.
fn code_words(list: &str) -> impl Iterator<Item = &str> {
    words(if ["none", "no", "off", "false"].contains(&list) { "" } else { list })
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split([' ', '\t', ',']).filter(|word| !word.is_empty())
}
