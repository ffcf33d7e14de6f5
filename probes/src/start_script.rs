//! Scans the scripts that a unit's start command runs, and the system's shell profiles.
//!
//! Sites often raise a daemon's limit in such a script, which the unit's properties do not show.

use serde::{Deserialize, Serialize};

use crate::limit::{Limit, Resource};
use crate::shell::{Scanner, Script, is_script};
use crate::{FaultKind, Location, Reading, Root};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ulimit {
    pub resource: Resource,
    pub soft: bool,
    pub hard: bool,
    /// The value is `None` if only running the shell could work it out.
    pub value: Option<Limit>,
    pub text: String,
    pub at: Location,
}

/// Scans what a start command does before it runs the daemon. A binary gives an empty result.
pub(crate) fn of_command(root: &Root, words: &[String], at: &Location) -> Reading<Script> {
    let mut scanner = Scanner::new(root);
    let script = match words {
        [shell, option, line, ..]
            if shell.ends_with("sh") && option.starts_with('-') && option.ends_with('c') =>
        {
            scanner.line(line, at)?;
            &[]
        }
        [shell, script @ ..] if shell.ends_with("/sh") || shell.ends_with("/bash") => script,
        [program, ..] if is_script(root, program)? => words,
        _ => {
            if scanner.may_change_limits(&Vec::from_iter(words.iter().map(String::as_str))) {
                scanner.script.opaque_at = Some(at.clone());
            }
            &[]
        }
    };
    if let [file, arguments @ ..] = script {
        scanner.argument = arguments.first().map(String::as_str);
        scanner.file(file)?;
    }
    Ok(scanner.script)
}

/// Scans a launcher's wrapper for jobs. If it is no shell script, its effect is marked unknown.
pub fn of_program(root: &Root, path: &str) -> Reading<Script> {
    let mut scanner = Scanner::new(root);
    if root.has(path)? && is_script(root, path)? {
        scanner.file(path)?;
    } else {
        scanner.script.opaque_at = Some(Location::new(path, 0));
    }
    Ok(scanner.script)
}

/// Scans the files that every user's login shell reads.
pub fn profiles(root: &Root) -> Reading<Script> {
    let mut scanner = Scanner::new(root);
    let first = ["/etc/environment", "/etc/profile"].map(String::from);
    let last = ["/etc/bash.bashrc", "/etc/bashrc"].map(String::from);
    for file in first.into_iter().chain(root.glob("/etc/profile.d/*.sh")?).chain(last) {
        match scanner.file(&file) {
            // Skip a profile that we may not read, since users' shells cannot read it either.
            Err(fault) if fault.kind == FaultKind::Denied => {}
            scanned => scanned?,
        }
    }
    Ok(scanner.script)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    #[test]
    fn ulimits_are_found_in_scripts_sourced_files_and_inline() {
        let (_directory, root) = tree(&[
            (
                "/etc/init.d/x",
                "#!/bin/sh\n# ulimit -l 1\nulimit -l\n[ -f /etc/default/x ] && . /etc/default/x\nulimit -Sl $L\n",
            ),
            ("/etc/default/x", "if true; then ulimit -H -l 64 2>/dev/null; fi\n"),
        ]);
        let seen = |command| -> Vec<_> {
            let words = shlex::split(command).unwrap();
            of_command(&root, &words, &Location::new("unit", 0))
                .unwrap()
                .ulimits
                .into_iter()
                .map(|ulimit| (ulimit.at.to_string(), ulimit.soft, ulimit.hard, ulimit.value))
                .collect()
        };
        let in_script = [
            ("/etc/default/x:1".into(), false, true, Some(Limit::Finite(65536))),
            ("/etc/init.d/x:5".into(), true, false, None),
        ];
        assert_eq!(seen("/etc/init.d/x start"), in_script);
        assert_eq!(
            seen("/bin/sh -c 'ulimit -l unlimited; exec x'"),
            [("unit:1".into(), true, true, Some(Limit::Unlimited))]
        );
    }
}
