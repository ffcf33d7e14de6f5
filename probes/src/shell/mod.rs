//! Works out what a shell script does to limits and variables, without running the script.

mod flow;
mod ulimit;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::root::{join_continued, read_bytes};
use crate::start_script::Ulimit;
use crate::{Fault, FaultKind, Location, Optional, Reading, Root};
use flow::Flow;

/// Files in these directories belong to the distribution, and are assumed to change no limit.
const SYSTEM_DIRECTORIES: [&str; 8] = [
    "/bin/",
    "/sbin/",
    "/lib/",
    "/usr/bin/",
    "/usr/sbin/",
    "/usr/lib",
    "/usr/share/",
    "/etc/rc.d/",
];

/// Variables beyond this number are not recorded, and stay unexpanded. Real scripts set far fewer.
const MAX_VARIABLES: usize = 2048;

pub type Variables = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Script {
    /// The script's `ulimit` commands, in the order in which they run.
    pub ulimits: Vec<Ulimit>,
    /// The last value of each variable. References to unset variables stay as written.
    pub variables: Variables,
    /// The places of the `ulimit` commands that may not run, or that run in a subshell.
    pub conditional: Vec<Location>,
    /// The first place where the script may change limits in a way that the scanner cannot follow.
    pub opaque_at: Option<Location>,
}

pub(crate) struct Scanner<'a> {
    root: &'a Root,
    pub script: Script,
    /// The script's first argument, such as `start` for an init script.
    pub argument: Option<&'a str>,
    /// `Some` while a sourced file is scanned, and true if the `source` command is certain to run.
    /// Files that a sourced file sources in turn are not read.
    sourced: Option<bool>,
}

impl<'a> Scanner<'a> {
    pub fn new(root: &'a Root) -> Self {
        Self { root, script: Script::default(), argument: None, sourced: None }
    }

    /// Scans a script. A missing file is not a fault, and has no effect.
    pub fn file(&mut self, file: &str) -> Reading<()> {
        let Some(text) = self.root.read(file).optional()? else { return Ok(()) };
        if text.lines().next().is_some_and(|line| line.starts_with("#!") && !is_bourne(line)) {
            self.script.opaque_at.get_or_insert(Location::new(file, 0));
            return Ok(());
        }
        let mut flow = Flow::default();
        for (index, line) in join_continued(text.lines().map(without_comment).enumerate(), " ") {
            if !line.is_empty() && !flow.is_text(&line) {
                self.scan(&line, &Location::new(file, index), &mut flow)?;
            }
        }
        Ok(())
    }

    pub fn line(&mut self, line: &str, at: &Location) -> Reading<()> {
        self.scan(without_comment(line), at, &mut Flow::default())
    }

    fn scan(&mut self, line: &str, at: &Location, flow: &mut Flow) -> Reading<()> {
        for (index, branch) in line.split(";;").enumerate() {
            if index > 0 {
                flow.end_branch();
            }
            for statement in branch.split(';') {
                let statement = flow.past_case_syntax(statement, self.argument);
                self.statement(statement, at, flow)?;
            }
        }
        Ok(())
    }

    /// Scans one statement, which may join several commands with `&&` and `||`.
    fn statement(&mut self, statement: &str, at: &Location, flow: &mut Flow) -> Reading<()> {
        let root = self.root;
        let holds = |words: &[&str]| match words {
            ["[" | "[[" | "test", "-f" | "-e" | "-r", file, ..] => root.has(file) == Ok(true),
            _ => matches!(words, ["ulimit", ..] | ["true"]),
        };
        for (index, alternative) in statement.split("||").enumerate() {
            let mut is_certain = index == 0;
            for command in alternative.split("&&") {
                let words = command.split_whitespace().map(|word| word.trim_matches(['"', '\'']));
                let words: Vec<&str> = words.collect();
                let was_certain = flow.is_certain();
                let is_test = words.first() == Some(&"if");
                let words = flow.past_keywords(&words, holds);
                let runs = is_certain && if is_test { was_certain } else { flow.is_certain() };
                if flow.is_reached() {
                    self.command(words, at, runs && self.sourced != Some(false))?;
                }
                is_certain &= holds(words);
            }
        }
        Ok(())
    }

    fn command(&mut self, words: &[&str], at: &Location, is_certain: bool) -> Reading<()> {
        match words {
            ["ulimit", arguments @ ..] => self.ulimit(arguments, at, is_certain),
            ["(ulimit", arguments @ ..] | ["(", "ulimit", arguments @ ..] => {
                self.ulimit(arguments, at, false)
            }
            ["export", words @ ..] => words.iter().for_each(|word| self.assign(word)),
            // `pathmunge` is a function that /etc/profile defines on RHEL.
            ["pathmunge", directory] => self.assign(&format!("PATH={directory}:$PATH")),
            ["pathmunge", directory, _after] => self.assign(&format!("PATH=$PATH:{directory}")),
            [word] if word.contains('=') => self.assign(word),
            _ if self.sourced.is_some() => {}
            ["." | "source", file, ..] => self.source(file, at, is_certain)?,
            _ if self.script.opaque_at.is_none() && self.may_change_limits(words) => {
                self.script.opaque_at = Some(at.clone());
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether a command is prlimit, or hands over to another of the site's scripts.
    pub fn may_change_limits(&self, words: &[&str]) -> bool {
        let is_own_script =
            |word: &&str| belongs_to_site(word) && is_script(self.root, word) != Ok(false);
        let first = words.first().and_then(|word| word.rsplit('/').next());
        let is_wrapped = matches!(first, Some("exec" | "env" | "nohup" | "numactl" | "taskset"));
        let mut programs = words.iter().take(if is_wrapped { words.len() } else { 1 });
        words.iter().any(|word| word.ends_with("prlimit")) || programs.any(is_own_script)
    }

    fn ulimit(&mut self, arguments: &[&str], at: &Location, is_certain: bool) {
        let mut found = ulimit::parse(arguments, at);
        // The command's text is kept as written, but its value is taken after expanding variables.
        let expanded: Vec<String> =
            arguments.iter().map(|it| expand(it, &self.script.variables)).collect();
        let values = ulimit::parse(&Vec::from_iter(expanded.iter().map(String::as_str)), at);
        found.iter_mut().zip(values).for_each(|(ulimit, expanded)| ulimit.value = expanded.value);
        self.script.conditional.extend((!is_certain && !found.is_empty()).then(|| at.clone()));
        self.script.ulimits.extend(found);
    }

    fn source(&mut self, file: &str, at: &Location, is_certain: bool) -> Reading<()> {
        let file = expand(file, &self.script.variables);
        if !file.starts_with('/') || file.contains(['$', '`']) {
            self.script.opaque_at.get_or_insert(at.clone());
        } else if belongs_to_site(&file) {
            self.sourced = Some(is_certain);
            let read = self.file(&file);
            self.sourced = None;
            match read {
                Err(fault) if fault.kind == FaultKind::Denied => {
                    self.script.opaque_at.get_or_insert(at.clone());
                }
                read => read?,
            }
        }
        Ok(())
    }

    fn assign(&mut self, word: &str) {
        let variables = &self.script.variables;
        let Some((name, value)) = word.split_once('=') else { return };
        let has_room = variables.len() < MAX_VARIABLES || variables.contains_key(name);
        if !name.is_empty() && name.chars().all(is_name_character) && has_room {
            let value = expand(&value.replace(['"', '\''], ""), &self.script.variables);
            self.script.variables.insert(name.into(), value);
        }
    }
}

fn belongs_to_site(path: &str) -> bool {
    path.starts_with('/') && !SYSTEM_DIRECTORIES.iter().any(|directory| path.starts_with(directory))
}

fn is_bourne(first_line: &str) -> bool {
    let mut words = first_line.split(['/', ' ']);
    words.any(|word| ["sh", "bash", "dash", "ksh", "zsh"].contains(&word.trim()))
}

pub(crate) fn is_script(root: &Root, program: &str) -> Reading<bool> {
    let magic = read_bytes(&root.resolve(program), 2).map_err(|error| Fault::io(program, &error));
    Ok(magic.optional()?.is_some_and(|magic| magic == b"#!"))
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

/// Replaces `$NAME` and `${NAME}` where the variable is known.
pub(crate) fn expand(text: &str, variables: &Variables) -> String {
    /// The cap on an expanded text, which exceeds any real search path. Without a cap, lines like
    /// `A=$A$A` would exhaust memory.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limit::Limit;
    use crate::root::tree;

    fn scanned(text: &str) -> Script {
        let (_directory, root) =
            tree(&[("/script", text), ("/site/env", "ulimit -l 9"), ("/site/run", "#!/bin/sh")]);
        let mut scanner = Scanner::new(&root);
        scanner.argument = Some("start");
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
    fn a_ulimit_that_may_not_run_is_marked_and_text_is_none() {
        for (text, found, conditional) in [
            ("ulimit -n 1 && ulimit \\\n -l 2", 2, 0),
            ("ulimit -l unlimited || ulimit -l 64", 2, 1),
            ("[ -n \"$X\" ] && ulimit -l 64", 1, 1),
            ("if x; then\n ulimit -l 1\nelse\n ulimit -l 2\nfi\nulimit -l 3", 3, 2),
            ("debug()\n{\n ulimit -l 1\n}\ndo_start(){\n ulimit -l 2\n}", 2, 1),
            ("(ulimit -l 1; x)", 1, 1),
            ("cat <<-'END'\nulimit -l 1\n\tEND\nulimit -l 2", 1, 0),
            ("D=/site\nif [ -f /site/env ]; then\n . $D/env\nfi", 1, 0),
            ("x && . /site/env", 1, 1),
        ] {
            let script = scanned(text);
            assert_eq!(
                (script.ulimits.len(), script.conditional.len()),
                (found, conditional),
                "{text}"
            );
            assert_eq!(script.opaque_at, None, "{text}");
        }
    }

    #[test]
    fn what_cannot_be_followed_is_marked() {
        for text in [
            "exec prlimit -l x",
            "exec env A=b /site/run",
            "/site/run",
            ". $(dirname $0)/env",
            "#!/bin/tcsh",
        ] {
            assert!(scanned(text).opaque_at.is_some(), "{text}");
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
