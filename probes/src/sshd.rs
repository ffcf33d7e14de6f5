//! sshd's listener, and the two settings of sshd_config that bear on limits.

use serde::{Deserialize, Serialize};

use crate::processes::Process;
use crate::root::Includes;
use crate::{Fault, FaultKind, Location, Optional, Reading, Root};

const MAIN_FILE: &str = "/etc/ssh/sshd_config";
const SWITCHES: &str = "46DdeGiqRrTtV";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub file: String,
    /// `UsePAM`, and the line that sets it unless the command line does. sshd's default is no.
    pub use_pam: Option<(bool, Option<Location>)>,
    pub pam_service: Option<String>,
}

/// Whether a process is sshd's listener, rather than one of the per-login processes named sshd.
pub fn is_listener(process: &Process) -> bool {
    let has = |word: &str| process.words.iter().any(|own| own == word);
    let retitled = process.words.first().is_some_and(|first| first.ends_with(':'));
    process.is_named("sshd")
        && (has("[listener]") || !(retitled || ["-R", "-i", "-t", "-T", "-G"].into_iter().any(has)))
}

pub fn read(root: &Root, listener: Option<&Process>) -> Reading<Settings> {
    let options =
        |letter| listener.map_or(Vec::new(), |listener| listener.option_values(letter, SWITCHES));
    // An sshd built with its own prefix has its configuration there, unless --sysconfdir was set.
    let program =
        listener.and_then(|it| it.words.iter().find_map(|word| word.strip_suffix("/sbin/sshd")));
    let own = program.filter(|prefix| !["", "/usr"].contains(prefix)).into_iter();
    let own =
        own.flat_map(|prefix| ["etc", "etc/ssh"].map(|it| format!("{prefix}/{it}/sshd_config")));
    let usual = own.chain([MAIN_FILE, "/usr/etc/ssh/sshd_config"].map(String::from));
    let files: Vec<String> =
        options('f').pop().map_or_else(|| usual.collect(), |file| vec![file.into()]);
    let missing = || FaultKind::Absent.because(format!("{}: no such file", files[0]));
    let (text, file) = root.read_first(&files)?.ok_or_else(missing)?;
    let mut parser = Parser { root, includes: Includes::default(), settings: Settings::default() };
    for (keyword, arguments) in listener.map_or(Vec::new(), option_lines) {
        parser.set(&keyword, &arguments, None)?;
    }
    parser.file(&file, &text)?;
    Ok(Settings { file, ..parser.settings })
}

/// The lines of configuration given with `-o`, which sshd reads before its file (sshd.c, main).
/// A process title does not show where an argument ends, so each runs up to the next option.
fn option_lines(listener: &Process) -> Vec<(String, Vec<String>)> {
    let arguments = listener.words.split(|word| word == "[listener]").next().unwrap_or_default();
    let options = arguments.chunk_by(|_, next| !next.starts_with('-'));
    let line = |words: &[String]| {
        let option = words[0].strip_prefix('-')?.trim_start_matches(|c| SWITCHES.contains(c));
        split(&format!("{} {}", option.strip_prefix('o')?, words[1..].join(" ")))
    };
    options.filter_map(line).collect()
}

struct Parser<'a> {
    root: &'a Root,
    includes: Includes,
    settings: Settings,
}

impl Parser<'_> {
    fn file(&mut self, file: &str, text: &str) -> Reading<()> {
        self.includes.enter(file)?;
        // A Match block ends with its file. We assume that only `Match all` applies to a job's
        // login.
        let mut applies = true;
        for (index, line) in text.lines().enumerate() {
            let Some((keyword, arguments)) = split(line) else { continue };
            match keyword.as_str() {
                "match" => {
                    applies = matches!(&arguments[..], [all] if all.eq_ignore_ascii_case("all"))
                }
                _ if !applies => {}
                "include" => arguments.iter().try_for_each(|pattern| self.include(pattern))?,
                _ => self.set(&keyword, &arguments, Some(Location::new(file, index)))?,
            }
        }
        self.includes.leave();
        Ok(())
    }

    fn include(&mut self, pattern: &str) -> Reading<()> {
        let directory = if pattern.starts_with('/') { "" } else { "/etc/ssh/" };
        for file in self.root.glob(&format!("{directory}{pattern}"))? {
            if let Some(text) = self.root.read(&file).optional()? {
                self.file(&file, &text)?;
            }
        }
        Ok(())
    }

    /// The first value of a keyword wins: servconf.c, process_server_config_line_depth.
    fn set(&mut self, keyword: &str, arguments: &[String], at: Option<Location>) -> Reading<()> {
        let value = arguments.first().map_or("", String::as_str);
        match keyword {
            "usepam" => {
                let yes = value.eq_ignore_ascii_case("yes");
                if !yes && !value.eq_ignore_ascii_case("no") {
                    let place = at.map_or("sshd's command line".into(), |at| at.to_string());
                    return Err(Fault::malformed(place, "UsePAM must be yes or no"));
                }
                self.settings.use_pam.get_or_insert((yes, at));
            }
            "pamservicename" => drop(self.settings.pam_service.get_or_insert(value.into())),
            _ => {}
        }
        Ok(())
    }
}

/// A line's keyword in lower case, and its arguments without quotes or a trailing comment.
fn split(line: &str) -> Option<(String, Vec<String>)> {
    let line = Some(line.trim_ascii()).filter(|line| !line.is_empty() && !line.starts_with('#'))?;
    let (keyword, rest) = line.split_at(line.find([' ', '\t', '=']).unwrap_or(line.len()));
    let rest = rest.trim_ascii_start();
    let arguments = shlex::split(rest.strip_prefix('=').unwrap_or(rest)).unwrap_or_default();
    Some((keyword.to_ascii_lowercase(), arguments))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    fn sshd(title: &str) -> Process {
        Process {
            name: "sshd".into(),
            words: title.split(' ').map(Into::into).collect(),
            ..Process::default()
        }
    }

    fn use_pam(main: &str, drop_in: &str, title: &str) -> Reading<Option<bool>> {
        let (_directory, root) = tree(&[
            (MAIN_FILE, main),
            ("/opt/ssh/etc/sshd_config", "UsePAM yes"),
            ("/etc/ssh/d/a.conf", drop_in),
        ]);
        Ok(read(&root, Some(&sshd(title)))?.use_pam.map(|(yes, _)| yes))
    }

    #[test]
    fn the_first_value_wins() {
        for (main, drop_in, title, expected) in [
            ("#UsePAM yes", "", "sshd", None),
            ("UsePAM no", "", "/opt/ssh/sbin/sshd", Some(true)),
            ("usepam = \"Yes\" # why\r\nUsePAM no", "", "sshd", Some(true)),
            ("Include d/*.conf /none\nUsePAM yes", "UsePAM no", "sshd", Some(false)),
            ("Include d/*.conf\nUsePAM yes", "Match User x\n X11Forwarding no", "sshd", Some(true)),
            ("Match User x\nInclude d/*.conf", "UsePAM yes", "sshd", None),
            ("UsePAM yes", "", "sshd: /usr/sbin/sshd -D -oUsePAM=no [listener]", Some(false)),
            (
                "UsePAM no",
                "",
                "sshd: sshd -o Port 2 -Do UsePAM = yes [listener] 0 of 1",
                Some(true),
            ),
            ("UsePAM yes", "UsePAM no", "/usr/sbin/sshd -Df /etc/ssh/d/a.conf", Some(false)),
        ] {
            assert_eq!(use_pam(main, drop_in, title), Ok(expected), "{main}");
        }
    }

    #[test]
    fn loops_and_bad_values_are_named() {
        assert!(
            use_pam("Include d/*", "Include sshd_config", "sshd")
                .unwrap_err()
                .detail
                .contains("includes itself")
        );
        assert!(
            use_pam("\nUsePAM maybe", "", "sshd")
                .unwrap_err()
                .detail
                .starts_with("/etc/ssh/sshd_config:2")
        );
    }

    #[test]
    fn only_the_listener_counts() {
        for title in
            ["/usr/sbin/sshd -D", "sshd: /usr/sbin/sshd -D [listener] 0 of 10-100 startups"]
        {
            assert!(is_listener(&sshd(title)), "{title}");
        }
        for title in [
            "sshd: alice [priv]",
            "sshd: root@notty",
            "sshd: [accepted]",
            "/usr/sbin/sshd -D -R",
            "sshd -i",
        ] {
            assert!(!is_listener(&sshd(title)), "{title}");
        }
    }
}
