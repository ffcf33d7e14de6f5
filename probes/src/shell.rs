//! What a shell script does to limits and variables, as far as that shows without running it.
//!
//! Every command is taken to be reached, except in the other branches of a `case "$1"`.

use std::collections::BTreeMap;

use crate::limit::{Limit, Resource};
use crate::start_script::Ulimit;
use crate::{Location, Optional, Reading, Root};

/// Words that can stand before a command.
const LEAD_INS: [&str; 11] =
    ["if", "then", "elif", "else", "do", "{", "(", "!", "builtin", "command", "function"];

pub type Variables = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Script {
    /// In the order in which they run.
    pub ulimits: Vec<Ulimit>,
    /// The last value of each. A reference to a variable that the script has not set stays as written.
    pub variables: Variables,
}

/// One `case` that the scan is inside of.
struct Case {
    is_reached: bool,
    /// Whether it chooses by the script's first argument, and that is known.
    is_decided: bool,
    expects_pattern: bool,
    has_matched: bool,
    is_in_taken_branch: bool,
}

pub(crate) struct Scanner<'a> {
    pub root: &'a Root,
    pub script: Script,
    /// Whether files in /etc that the script sources are read too.
    pub follows_sourced: bool,
    /// `$1`, such as an init script's `start`.
    pub argument: Option<&'a str>,
}

impl Scanner<'_> {
    /// A file that is not there does nothing.
    pub fn file(&mut self, file: &str) -> Reading<()> {
        let Some(text) = self.root.read(file).optional()? else { return Ok(()) };
        let mut cases = Vec::new();
        let mut lines = text.lines().enumerate();
        lines.try_for_each(|(index, line)| {
            self.scan(line, &|| Location::new(file, index), &mut cases)
        })
    }

    pub fn line(&mut self, line: &str, at: &Location) -> Reading<()> {
        self.scan(line, &|| at.clone(), &mut Vec::new())
    }

    fn scan(
        &mut self,
        line: &str,
        at: &dyn Fn() -> Location,
        cases: &mut Vec<Case>,
    ) -> Reading<()> {
        for (index, branch) in without_comment(line).split(";;").enumerate() {
            if let Some(case) = cases.last_mut().filter(|_| index > 0) {
                case.expects_pattern = true;
            }
            for statement in branch.split(';') {
                let statement = self.past_case_syntax(statement, cases);
                if cases.last().is_none_or(|case| case.is_in_taken_branch) {
                    statement.split(['&', '|']).try_for_each(|it| self.command(it, at))?;
                }
            }
        }
        Ok(())
    }

    /// Takes `case WORD in`, a branch's patterns or `esac` off the front of a statement.
    fn past_case_syntax<'s>(&self, mut statement: &'s str, cases: &mut Vec<Case>) -> &'s str {
        loop {
            statement = statement.trim();
            let opening = statement.strip_prefix("case ").and_then(|rest| rest.split_once(" in"));
            if statement.split_whitespace().next() == Some("esac") {
                cases.pop();
                return "";
            } else if let Some((word, rest)) = opening {
                let is_first_argument = word.trim_matches(['"', '$', '{', '}', ' ']) == "1";
                let is_reached = cases.last().is_none_or(|outer| outer.is_in_taken_branch);
                cases.push(Case {
                    is_reached,
                    is_decided: is_first_argument && self.argument.is_some(),
                    expects_pattern: true,
                    has_matched: false,
                    is_in_taken_branch: is_reached,
                });
                statement = rest;
            } else if let Some(case) = cases.last_mut().filter(|case| case.expects_pattern)
                && let Some((patterns, rest)) = statement.split_once(')')
            {
                let matches = patterns.split('|').any(|pattern| {
                    let pattern = glob::Pattern::new(pattern.trim().trim_matches(['(', '"', '\'']));
                    pattern.is_ok_and(|pattern| self.argument.is_some_and(|it| pattern.matches(it)))
                });
                let is_taken = !case.is_decided || (matches && !case.has_matched);
                case.is_in_taken_branch = case.is_reached && is_taken;
                (case.expects_pattern, case.has_matched) = (false, case.has_matched || matches);
                statement = rest;
            } else {
                return statement;
            }
        }
    }

    fn command(&mut self, command: &str, at: &dyn Fn() -> Location) -> Reading<()> {
        let opens_function = |word: &str| word.contains("()");
        let words = command.split_whitespace().map(|word| word.trim_matches(['"', '\'']));
        let words = words.skip_while(|word| LEAD_INS.contains(word) || opens_function(word));
        let words: Vec<&str> = words.collect();
        match words[..] {
            ["." | "source", file] if self.follows_sourced && file.starts_with("/etc/") => {
                self.follows_sourced = false;
                self.file(file)?;
                self.follows_sourced = true;
            }
            ["ulimit" | "(ulimit", ref arguments @ ..] => {
                self.script.ulimits.extend(ulimits(arguments, &at()))
            }
            ["export", ref words @ ..] => words.iter().for_each(|word| self.assign(word)),
            [word] => self.assign(word),
            _ => {}
        }
        Ok(())
    }

    fn assign(&mut self, word: &str) {
        if let Some((name, value)) = word.split_once('=').filter(|(name, _)| is_name(name)) {
            let value = expand(&value.replace(['"', '\''], ""), &self.script.variables);
            self.script.variables.insert(name.into(), value);
        }
    }
}

/// `#` starts a comment only at the start of a word.
fn without_comment(line: &str) -> &str {
    let starts_word =
        |at: &usize| line[..*at].chars().next_back().is_none_or(|c| " \t;".contains(c));
    &line[..line.match_indices('#').map(|(at, _)| at).find(starts_word).unwrap_or(line.len())]
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(is_name_character)
}

/// Replaces `$NAME` and `${NAME}` where the variable is known.
pub(crate) fn expand(text: &str, variables: &Variables) -> String {
    /// Above any real search path. Without a limit, `A=$A$A` lines would double it without end.
    const MAX_BYTES: usize = 16 << 10;
    let mut parts = text.split('$');
    let mut expanded = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let braced = part.strip_prefix('{').and_then(|inner| inner.split_once('}'));
        let end = part.find(|c| !is_name_character(c)).unwrap_or(part.len());
        let (name, rest) = braced.unwrap_or(part.split_at(end));
        match variables.get(name).filter(|value| expanded.len() + value.len() <= MAX_BYTES) {
            Some(value) => expanded.extend([value, rest]),
            None => expanded.extend(["$", part]),
        }
    }
    expanded
}

/// As bash reads the arguments: builtins/ulimit.def. With neither -S nor -H, both bounds are set.
fn ulimits(arguments: &[&str], at: &Location) -> Vec<Ulimit> {
    let arguments: Vec<_> =
        arguments.iter().copied().take_while(|word| !word.contains('>')).collect();
    let flag = |letter| arguments.iter().any(|word| word.starts_with('-') && word.contains(letter));
    let (soft, hard) = (flag('S') || !flag('H'), flag('H') || !flag('S'));
    let mut resource = None;
    let mut found = Vec::new();
    for word in &arguments {
        if let Some(letters) = word.strip_prefix('-') {
            resource = match letters.trim_matches(['S', 'H']) {
                "" => resource,
                "l" => Some(Resource::Memlock),
                "n" => Some(Resource::Nofile),
                "s" => Some(Resource::Stack),
                "v" => Some(Resource::As),
                "u" => Some(Resource::Nproc),
                _ => None,
            };
        } else if let Some(resource) = resource.take() {
            let unit = if resource.counts_bytes() { 1024 } else { 1 };
            let value = match *word {
                "unlimited" => Some(Limit::Unlimited),
                number => {
                    number.parse::<u64>().ok().map(|it| Limit::from_raw(it.saturating_mul(unit)))
                }
            };
            let text = format!("ulimit {}", arguments.join(" "));
            found.push(Ulimit { resource, soft, hard, value, text, at: at.clone() });
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    fn scanned(text: &str) -> Script {
        let (_directory, root) = tree(&[("/script", text)]);
        let (script, argument) = (Script::default(), Some("start"));
        let mut scanner = Scanner { root: &root, script, follows_sourced: false, argument };
        scanner.file("/script").unwrap();
        scanner.script
    }

    #[test]
    fn a_ulimit_counts_wherever_the_start_reaches_it() {
        for (text, expected) in [
            ("case \"$1\" in\nstart) ulimit -l 1\n x ;;\nstop) ulimit -l 2 ;;\nesac", vec![1]),
            ("case $1 in stop) ulimit -l 2;; 'start'|restart) ulimit -l 1;; esac", vec![1]),
            (
                "case ${1} in\n(st*t)\n ulimit -l 1\n ;;\n*)\n ulimit -l 2\nesac\nulimit -l 3",
                vec![1, 3],
            ),
            (
                "case $1 in\nstop) case $x in a) : ;; b) ulimit -l 2 ;; esac ;;\n*) ulimit -l 1\nesac",
                vec![1],
            ),
            ("case $(hostname) in\nn*) ulimit -l 1 ;;\nesac", vec![1]),
            (
                "start() { ulimit -l 1; x; }\nif ulimit -l 2; then :; fi\n(ulimit -l 3; x)",
                vec![1, 2, 3],
            ),
            ("[ $# -gt 0 ] && ulimit -l 1 # ulimit -l 2\r\necho ulimit -l 3", vec![1]),
        ] {
            let values = scanned(text).ulimits.into_iter().map(|ulimit| ulimit.value.unwrap());
            let expected = expected.into_iter().map(|kib| Limit::Finite(kib << 10));
            assert!(values.eq(expected), "{text}");
        }
    }

    #[test]
    fn variables_are_expanded_from_earlier_lines_and_stay_bounded() {
        let text = "A=/opt; export A\nexport B=\"${A}/x\" C=1\nPATH=$PATH:$B/bin\nD=1 command";
        let variables = scanned(text).variables;
        assert_eq!((&*variables["PATH"], variables.get("D")), ("$PATH:/opt/x/bin", None));
        let doubled = scanned(&format!("A=x\n{}", "A=$A$A\n".repeat(200))).variables;
        assert!(doubled["A"].len() < 1 << 20);
    }
}
