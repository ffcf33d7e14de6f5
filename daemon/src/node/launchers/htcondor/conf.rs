//! Reads HTCondor's configuration as real_config in condor_config.cpp and Parse_macros in
//! config.cpp do. No command is run, and a value under an `if` that we cannot evaluate is unknown.

use rdma_health_probes::shell::Variables;
use rdma_health_probes::{Fault, FaultKind, Location, Optional, Reading, Root};

use super::macros::{Macros, Text, is_name};

const USUAL_FILES: [&str; 2] = ["/etc/condor/condor_config", "/usr/local/etc/condor_config"];
/// The endings that the default `LOCAL_CONFIG_DIR_EXCLUDE_REGEXP` skips, besides `.*` and `#*`.
const SKIPPED_ENDINGS: [&str; 9] =
    [".pl", ".py", ".sh", "~", ".rpmsave", ".rpmnew", ".dpkg-old", ".dpkg-dist", ".cfsaved"];
const MAX_DEPTH: usize = 20;
const MAX_FILES: usize = 1024;

/// `None` stands for a condition that only HTCondor can evaluate.
type Truth = Option<bool>;

fn both(one: Truth, other: Truth) -> Truth {
    if one == Some(false) || other == Some(false) { Some(false) } else { one.and(other) }
}

/// The current branch of an `if` whose `endif` is still to come.
struct Branch {
    holds: Truth,
    /// Whether this branch and all earlier branches of the `if` are false.
    none_held: Truth,
}

struct Reader<'a> {
    root: &'a Root,
    macros: Macros,
    files_read: usize,
}

/// The settings of one daemon, whose environment is `variables`.
pub fn read(
    root: &Root,
    subsystem: &'static str,
    host: Option<&str>,
    variables: &Variables,
) -> Reading<Macros> {
    let mut reader = Reader { root, macros: Macros::new(subsystem), files_read: 0 };
    host.into_iter().for_each(|host| reader.macros.set("HOSTNAME", Ok(host.into()), None));
    let main = match variables.get("CONDOR_CONFIG") {
        Some(named) => named.clone(),
        None => root.read_first(&USUAL_FILES)?.map(|(_, path)| path).ok_or_else(|| {
            FaultKind::Absent.because("condor_config is not found; htcondor.conf can name it")
        })?,
    };
    if !main.eq_ignore_ascii_case("ONLY_ENV") {
        let directory = main.rsplit_once('/').map_or("", |(directory, _)| directory);
        reader.macros.set("CONFIG_ROOT", Ok(directory.into()), None);
        reader.file(&main, Some(true), 0).and_then(|()| reader.local()).map_err(Fault::required)?;
    }
    for (name, value) in variables {
        if let Some(name) = name.to_ascii_uppercase().strip_prefix("_CONDOR_") {
            reader.macros.set(name, Ok(value.clone()), None);
        }
    }
    Ok(reader.macros)
}

pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ' ', '\t', '\n']).filter(|item| !item.is_empty())
}

fn boolean(text: &str) -> Truth {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "t" => Some(true),
        "false" | "no" | "f" => Some(false),
        number => number.parse::<i64>().ok().map(|number| number != 0),
    }
}

fn not_followed(subject: impl std::fmt::Display, why: &str) -> Fault {
    FaultKind::Unreadable.because(format!("{subject} is not followed: {why}"))
}

impl Reader<'_> {
    fn list(&self, name: &str) -> Reading<Vec<String>> {
        let list = self.macros.get(name).value.map_err(|why| not_followed(name, &why))?;
        if list.ends_with('|') {
            return Err(not_followed(name, "it runs a command"));
        }
        Ok(items(&list).map(Into::into).collect())
    }

    fn local(&mut self) -> Reading<()> {
        let directories = self.list("LOCAL_CONFIG_DIR")?;
        self.directories(&directories)?;
        let required = self.macros.get("REQUIRE_LOCAL_CONFIG_FILE").value;
        let is_optional = required.is_ok_and(|it| boolean(&it) == Some(false));
        // Each file can change `LOCAL_CONFIG_FILE`, so the list is looked up again after each.
        let mut done = Vec::new();
        while let Some(file) =
            self.list("LOCAL_CONFIG_FILE")?.into_iter().find(|file| !done.contains(file))
        {
            match self.file(&file, Some(true), 0) {
                Err(fault) if fault.is_absent() && is_optional => done.push(file),
                read => read.map(|()| done.push(file))?,
            }
        }
        let now = self.list("LOCAL_CONFIG_DIR")?;
        if now == directories { Ok(()) } else { self.directories(&now) }
    }

    fn directories(&mut self, directories: &[String]) -> Reading<()> {
        for directory in directories {
            let exclusion = self.macros.get("LOCAL_CONFIG_DIR_EXCLUDE_REGEXP").value;
            let is_usual = exclusion.is_ok_and(|it| it.is_empty());
            for file in self.root.glob(&format!("{}/*", glob::Pattern::escape(directory)))? {
                let is_skipped = SKIPPED_ENDINGS.iter().any(|ending| file.ends_with(ending))
                    || file.rsplit('/').next().is_some_and(|name| name.starts_with('#'));
                if !(self.root.resolve(&file).is_dir() || is_usual && is_skipped) {
                    self.file(&file, is_usual.then_some(true), 0)?;
                }
            }
        }
        Ok(())
    }

    /// The error is `Absent` only if this file is missing, not if a file that it includes is.
    fn file(&mut self, path: &str, is_read: Truth, depth: usize) -> Reading<()> {
        self.files_read += 1;
        if depth > MAX_DEPTH || self.files_read > MAX_FILES {
            return Err(Fault::malformed(path, "too many files are included"));
        } else if !path.starts_with('/') {
            return Err(not_followed(path, "it is not an absolute path"));
        }
        let mut lines = logical_lines(&self.root.read(path)?).into_iter();
        let mut branches = Vec::new();
        while let Some((index, line)) = lines.next() {
            let at = Location::new(path, index);
            let no_if = || Fault::malformed(&at, "no if is open");
            if self.conditional(&line, &mut branches).ok_or_else(no_if)? {
                continue;
            }
            let holds = branches.iter().fold(is_read, |all, branch| both(all, branch.holds));
            if holds != Some(false) {
                self.statement(&line, &at, holds, depth, &mut lines).map_err(Fault::required)?;
            }
        }
        if branches.is_empty() { Ok(()) } else { Err(Fault::malformed(path, "an if has no endif")) }
    }

    /// Handles `if`, `elif`, `else` and `endif`, and says whether the line was one of them. `None`
    /// if the line needs an open `if` and there is none.
    fn conditional(&self, line: &str, branches: &mut Vec<Branch>) -> Option<bool> {
        let (keyword, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let (earlier, condition) = match keyword.to_ascii_lowercase().as_str() {
            "if" => (Some(true), self.condition(rest)),
            "elif" => (branches.pop()?.none_held, self.condition(rest)),
            "else" => (branches.pop()?.none_held, Some(true)),
            "endif" => return branches.pop().map(|_| true),
            _ => return Some(false),
        };
        let none_held = both(earlier, condition.map(|it| !it));
        branches.push(Branch { holds: both(earlier, condition), none_held });
        Some(true)
    }

    /// Evaluates the simple forms of Evaluate_config_if in config.cpp.
    fn condition(&self, text: &str) -> Truth {
        let text = self.macros.expand(text).ok()?.to_ascii_uppercase();
        let (is_negated, text) = text.strip_prefix('!').map_or((false, &*text), |it| (true, it));
        let holds = match text.split_whitespace().collect::<Vec<_>>()[..] {
            ["DEFINED", name] => !self.macros.get(name).value.ok()?.is_empty(),
            [word] => boolean(word)?,
            _ => return None,
        };
        Some(holds != is_negated)
    }

    fn statement(
        &mut self,
        line: &str,
        at: &Location,
        holds: Truth,
        depth: usize,
        lines: &mut impl Iterator<Item = (usize, String)>,
    ) -> Reading<()> {
        let no_setting = || Fault::malformed(at, "this line is not `NAME = value`");
        let Some(operator) = line.find(['=', ':']) else {
            return if line.starts_with('[') { Ok(()) } else { Err(no_setting()) };
        };
        let (left, right) = (line[..operator].to_ascii_uppercase(), line[operator + 1..].trim());
        let words: Vec<&str> = left.trim_start_matches('@').split_whitespace().collect();
        let (name, value) = match (&line[operator..=operator], &words[..]) {
            (":", ["INCLUDE", options @ ..]) => {
                let file = self.macros.expand(right).map_err(|why| not_followed(at, &why))?;
                if file.ends_with('|') || options.contains(&"COMMAND") {
                    return Err(not_followed(at, "it runs a command"));
                }
                let read = self.file(&file, holds, depth + 1);
                let may_be_absent = options.contains(&"IFEXIST") || holds.is_none();
                return if may_be_absent { read.optional().map(drop) } else { read };
            }
            // Of the `use` templates, only `ROLE` affects which daemons run, and none sets a limit.
            (":", ["USE", "ROLE"]) => ("DAEMON_LIST", self.roles(right)),
            (":", ["USE" | "WARNING", ..]) => return Ok(()),
            (":", ["ERROR", ..]) if holds.is_none() => return Ok(()),
            (":", ["ERROR", ..]) => return Err(Fault::malformed(at, "HTCondor stops here")),
            (_, [name, "@"]) => {
                let end = format!("@{right}");
                let text = lines.map(|(_, line)| line).take_while(|line| *line != end);
                (*name, Ok(text.collect::<Vec<_>>().join("\n")))
            }
            (_, [name, more]) if more.starts_with('+') => (*name, Err("it uses +=".into())),
            (_, [name, ..]) => (*name, Ok(right.into())),
            (_, []) => return Err(no_setting()),
        };
        let name = match name.strip_prefix('$').filter(|name| is_name(name)) {
            Some(_template) => name.into(),
            None => match self.macros.expand(name).map_err(|why| not_followed(at, &why))? {
                name if is_name(&name) => name,
                _ => return Err(no_setting()),
            },
        };
        let in_doubt = || Err("only HTCondor can tell whether that line is read".into());
        self.macros.set(&name, if holds.is_some() { value } else { in_doubt() }, Some(at));
        Ok(())
    }

    /// The `DAEMON_LIST` that `use ROLE` gives for these roles, as defined in param_info.in.
    fn roles(&self, names: &str) -> Text {
        let names = self.macros.expand(names)?.to_ascii_uppercase();
        items(&names).try_fold("$(DAEMON_LIST)".to_owned(), |list, name| {
            match name.strip_prefix("GET_HTCONDOR_").unwrap_or(name) {
                "PERSONAL" => Ok("MASTER COLLECTOR NEGOTIATOR STARTD SCHEDD".into()),
                "EXECUTE" => Ok(list + " STARTD"),
                "SUBMIT" => Ok(list + " SCHEDD"),
                "CENTRALMANAGER" | "CENTRAL_MANAGER" => Ok(list + " COLLECTOR NEGOTIATOR"),
                _ => Err("it uses a role of the site's own".into()),
            }
        })
    }
}

/// Joins continued lines and drops comments, as getline_implementation in config.cpp does. Each
/// line has the index of its first part. A `#` after a value is part of that value.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines: Vec<(usize, String)> = Vec::new();
    let mut continues = false;
    for (index, line) in text.lines().map(str::trim_ascii).enumerate() {
        let part = line.strip_suffix('\\');
        match lines.last_mut().filter(|_| continues) {
            Some(_) if line.starts_with('#') => {}
            Some((_, joined)) => *joined += part.unwrap_or(line),
            None if line.starts_with('#') || line.is_empty() => continue,
            None => lines.push((index, part.unwrap_or(line).into())),
        }
        continues = part.is_some();
    }
    lines.retain(|(_, line)| !line.trim().is_empty());
    lines
}
