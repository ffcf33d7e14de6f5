//! slurm.conf, parsed as in Slurm's src/common/parse_config.c, for the keys that bear on limits.

use std::path::Path;

use serde::{Deserialize, Deserializer, Serialize};

use crate::containers::privileges;
use crate::processes::{self, Process};
use crate::root::{Includes, join_continued};
use crate::{Fault, FaultKind, Location, Optional, Reading, Root};

/// In configless mode, slurmd links the slurm.conf that it fetched from the controller here.
pub const CONFIGLESS: &str = "/run/slurm/conf/slurm.conf";
/// The default paths of slurm.conf that are compiled into common builds of Slurm.
pub const BUILT_IN: [&str; 3] =
    ["/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/usr/local/etc/slurm.conf"];
/// slurmd's options that take no value.
pub const SWITCHES: &str = "bcCDGhMsvVZ";
pub const RESOURCES: [&str; 10] =
    ["CPU", "FSIZE", "DATA", "STACK", "CORE", "RSS", "NPROC", "NOFILE", "MEMLOCK", "AS"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Value {
    pub text: String,
    pub at: Location,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlurmConf {
    pub file: String,
    pub cluster_name: Option<String>,
    pub propagate: Option<Value>,
    pub propagate_except: Option<Value>,
    /// Where UsePAM is turned on.
    pub use_pam: Option<Location>,
    /// Where VSizeFactor is set to a value other than 0.
    pub vsize_factor: Option<Location>,
    /// Whether a plugin moves jobs into control groups of their own.
    pub job_cgroups: bool,
    /// The [`RESOURCES`] whose limits Slurm propagates from the submitter to the job.
    #[serde(deserialize_with = "resources")]
    pub propagated: Vec<&'static str>,
}

fn resources<'de, D: Deserializer<'de>>(names: D) -> Result<Vec<&'static str>, D::Error> {
    let names = Vec::<String>::deserialize(names)?;
    Ok(RESOURCES.into_iter().filter(|known| names.iter().any(|name| name == known)).collect())
}

/// Reads the slurm.conf of a slurmd that runs as root in a privileged container. Any other process
/// is refused, because an ordinary user may control its files.
pub(crate) fn read_contained(procfs: &Path, pid: u32) -> Reading<SlurmConf> {
    let slurmd = processes::inspect(procfs, pid).optional()?;
    match slurmd.filter(|it| it.uid == 0 && it.is_named("slurmd")) {
        Some(slurmd) if privileges(procfs, pid)?.administers => {
            let root = Root::new(procfs.join(format!("{pid}/root")));
            read_first(&root, &likely_files(&slurmd), &mut |_| {})
        }
        _ => Err(FaultKind::Denied.because(format!("process {pid} is no privileged slurmd"))),
    }
}

/// The file that slurmd's options make it read, if they decide that.
pub fn file_from_options(slurmd: &Process) -> Option<String> {
    let is_configless = slurmd.words.iter().any(|word| word.starts_with("--conf-server"));
    let file = is_configless.then_some(CONFIGLESS).or(slurmd.option_values('f', SWITCHES).pop());
    file.map(Into::into)
}

/// The files that a slurmd with this command line may read, the most likely first.
fn likely_files(slurmd: &Process) -> Vec<String> {
    if let Some(file) = file_from_options(slurmd) {
        return vec![file];
    }
    let prefix = slurmd.words.first().and_then(|program| program.strip_suffix("/sbin/slurmd"));
    let own =
        prefix.filter(|it| !["", "/usr"].contains(it)).map(|it| format!("{it}/etc/slurm.conf"));
    own.into_iter().chain(BUILT_IN.map(Into::into)).chain([CONFIGLESS.into()]).collect()
}

/// The key and value pairs of a `NodeName`, `NodeSet` or `PartitionName` line.
pub type Definition<'a> = [(&'a str, &'a str)];

/// Reads the first of `files` that exists, and passes each [`Definition`] in it to `visit`.
pub fn read_first(
    root: &Root,
    files: &[String],
    visit: &mut dyn FnMut(&Definition),
) -> Reading<SlurmConf> {
    let missing = || FaultKind::Absent.because(format!("no slurm.conf at {}", files.join(", ")));
    let (text, file) = root.read_first(files)?.ok_or_else(missing)?;
    let conf = SlurmConf { file: file.clone(), ..SlurmConf::default() };
    let mut parser = Parser { root, visit, includes: Includes::default(), conf };
    parser.file(&file, &text)?;
    let mut conf = parser.conf;
    conf.propagated = match (&conf.propagate_except, &conf.propagate) {
        (Some(except), _) => {
            let excepted = resource_list(except)?;
            RESOURCES.into_iter().filter(|name| !excepted.contains(name)).collect()
        }
        (None, Some(list)) => resource_list(list)?,
        (None, None) => RESOURCES.into(),
    };
    Ok(conf)
}

/// Parses a list of resources as parse_rlimits in src/common/slurm_rlimits_info.c does.
fn resource_list(value: &Value) -> Reading<Vec<&'static str>> {
    let resource = |word: &str| {
        let name = word.strip_prefix("RLIMIT_").unwrap_or(word);
        let problem =
            format!("Slurm refuses the resource {word:?}; names are in capitals, such as MEMLOCK");
        let known = RESOURCES.into_iter().find(|known| *known == name);
        known.ok_or_else(|| Fault::malformed(&value.at, problem))
    };
    match value.text.as_str() {
        "ALL" => Ok(RESOURCES.into()),
        "NONE" => Ok(Vec::new()),
        list => {
            list.split([',', ' ', '\t']).filter(|word| !word.is_empty()).map(resource).collect()
        }
    }
}

struct Parser<'a> {
    root: &'a Root,
    visit: &'a mut dyn FnMut(&Definition),
    includes: Includes,
    conf: SlurmConf,
}

impl Parser<'_> {
    fn file(&mut self, file: &str, text: &str) -> Reading<()> {
        self.includes.enter(file)?;
        for (index, line) in join_continued(text.lines().map(without_comment).enumerate(), "") {
            let line = if line.contains('\\') { unescape(&line) } else { line };
            let at = || Location::new(file, index);
            match line.split_once(char::is_whitespace) {
                Some((word, name)) if word.eq_ignore_ascii_case("include") => {
                    self.include(name, &at())?
                }
                _ if is_definition(&line) => (self.visit)(&pairs(&line).collect::<Vec<_>>()),
                _ => pairs(&line).try_for_each(|(key, value)| self.set(key, value, at))?,
            }
        }
        self.includes.leave();
        Ok(())
    }

    fn include(&mut self, name: &str, at: &Location) -> Reading<()> {
        let cluster = self.conf.cluster_name.as_deref().unwrap_or_default();
        let name = name.split_whitespace().next().unwrap_or_default().replace("%c", cluster);
        if name.contains('*') {
            // Slurm does not expand a glob in an `Include`. It logs an error and skips the line.
            return Ok(());
        }
        let file = Path::new(&self.conf.file).with_file_name(name).to_string_lossy().into_owned();
        let text = self.root.read(&file).optional()?;
        let missing = || Fault::malformed(at, format!("includes {file}, which is missing"));
        self.file(&file, &text.ok_or_else(missing)?)
    }

    /// Records one setting of slurm.conf. As in Slurm, a later value replaces an earlier one.
    fn set(&mut self, key: &str, text: &str, at: impl Fn() -> Location) -> Reading<()> {
        let conf = &mut self.conf;
        let value = || Some(Value { text: text.into(), at: at() });
        match key.to_ascii_lowercase().as_str() {
            "clustername" => conf.cluster_name = Some(text.to_lowercase()),
            "propagateresourcelimits" => conf.propagate = value(),
            "propagateresourcelimitsexcept" => conf.propagate_except = value(),
            "vsizefactor" => conf.vsize_factor = (text.parse() != Ok(0)).then(&at),
            "proctracktype" | "taskplugin" => conf.job_cgroups |= text.contains("cgroup"),
            "usepam" => match text.to_ascii_lowercase().as_str() {
                "yes" | "up" | "true" | "1" => conf.use_pam = Some(at()),
                "no" | "down" | "false" | "0" => conf.use_pam = None,
                _ => {
                    let problem = format!("UsePAM={text} is neither yes nor no");
                    return Err(Fault::malformed(at(), problem));
                }
            },
            _ => {}
        }
        Ok(())
    }
}

/// `#` starts a comment, inside quotes too, unless an odd number of backslashes stands before it.
fn without_comment(line: &str) -> &str {
    let mut escaped = false;
    let end = line.find(|c| {
        let starts_comment = c == '#' && !escaped;
        escaped = c == '\\' && !escaped;
        starts_comment
    });
    &line[..end.unwrap_or(line.len())]
}

fn is_definition(line: &str) -> bool {
    let kinds = ["NodeName", "NodeSet", "PartitionName"];
    pairs(line).next().is_some_and(|(key, _)| kinds.iter().any(|it| it.eq_ignore_ascii_case(key)))
}

fn unescape(line: &str) -> String {
    let mut characters = line.chars();
    std::iter::from_fn(|| {
        characters.next().and_then(|c| if c == '\\' { characters.next() } else { Some(c) })
    })
    .collect()
}

/// The `key=value` pairs with which a line begins.
fn pairs(mut rest: &str) -> impl Iterator<Item = (&str, &str)> {
    std::iter::from_fn(move || {
        let (key, after) = rest.split_once('=')?;
        let after = after.trim_start();
        let quoted = after.strip_prefix('"').and_then(|quoted| quoted.split_once('"'));
        let (value, after) =
            quoted.or_else(|| after.split_once(char::is_whitespace)).unwrap_or((after, ""));
        rest = after;
        Some((key.trim(), value)).filter(|_| !value.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    fn conf(main: &str, included: &str) -> Reading<SlurmConf> {
        let (_directory, root) = tree(&[(BUILT_IN[0], main), ("/etc/slurm/alpha.conf", included)]);
        read_first(&root, &[BUILT_IN[0].into()], &mut |_| {})
    }

    #[test]
    fn memlock_is_propagated_as_slurm_would() {
        const EXCEPT: &str = "PropagateResourceLimitsExcept=MEMLOCK";
        for (main, expected) in [
            ("", true),
            ("#PropagateResourceLimitsExcept=MEMLOCK", true),
            ("propagateresourcelimitsexcept = \"CORE,RLIMIT_MEMLOCK\" # why\r\n", false),
            ("PropagateResourceLimitsExcept=CORE,\\  # why\nMEMLOCK", false),
            ("PropagateResourceLimitsExcept=CORE\nPropagateResourceLimits=NONE", true),
            ("PropagateResourceLimits=ALL\nMpiDefault=none PropagateResourceLimits=STACK", false),
            ("PropagateResourceLimitsExcept=NONE", true),
            ("PropagateResourceLimitsExcept=ALL", false),
            ("ClusterName=Alpha\nINCLUDE %c.conf\r\n", false),
            ("Include /etc/slurm/*.conf", true),
        ] {
            assert_eq!(
                conf(main, EXCEPT).unwrap().propagated.contains(&"MEMLOCK"),
                expected,
                "{main}"
            );
        }
    }

    #[test]
    fn what_slurm_refuses_is_named_with_its_line() {
        for (main, included, expected) in [
            (
                "\nPropagateResourceLimitsExcept=memlock",
                "",
                "/etc/slurm/slurm.conf:2: Slurm refuses",
            ),
            ("Include alpha.conf", "UsePAM=maybe", "/etc/slurm/alpha.conf:1: UsePAM"),
            ("Include gone.conf", "", "/etc/slurm/slurm.conf:1: includes /etc/slurm/gone.conf"),
            ("Include alpha.conf", "Include slurm.conf", "/etc/slurm/slurm.conf: includes itself"),
        ] {
            let detail = conf(main, included).unwrap_err().detail;
            assert!(detail.starts_with(expected), "{detail}");
        }
    }

    #[test]
    fn the_file_is_found_as_slurmd_finds_it() {
        let files = [BUILT_IN[0], CONFIGLESS, "/x.conf", "/opt/slurm/etc/slurm.conf"];
        let (_directory, root) = tree(&files.map(|file| (file, "")));
        for (line, expected) in [
            ("/usr/sbin/slurmd -D", files[0]),
            ("/usr/sbin/slurmd --conf-server=head -f /x.conf", files[1]),
            ("/usr/sbin/slurmd -D -f /x.conf", files[2]),
            ("/opt/slurm/sbin/slurmd", files[3]),
        ] {
            let slurmd =
                Process { words: line.split(' ').map(Into::into).collect(), ..Process::default() };
            let conf = read_first(&root, &likely_files(&slurmd), &mut |_| {});
            assert_eq!(conf.unwrap().file, expected, "{line}");
        }
    }
}
