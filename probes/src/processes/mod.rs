//! Processes and their limits, from procfs.

pub mod starter;
mod watcher;

use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;

use crate::cgroup::Membership;
use crate::limit::{Bounds, Limit, Limits, Resource};
use crate::root::read_text;
use crate::{Fault, FaultKind, Optional, Reading, attribute};
pub use watcher::{Found, Watcher};

/// The kernel keeps this many bytes of a process's name.
const NAME_BYTES: usize = 15;
pub(crate) const CAP_IPC_LOCK: u64 = 1 << 14;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    /// The real user id.
    pub uid: u32,
    /// The real group id.
    pub gid: Option<u32>,
    pub name: String,
    /// The words of the command line, or of the title that replaced it.
    pub words: Vec<String>,
    /// The start time, in clock ticks since boot.
    pub started: Option<u64>,
    /// The limits are unknown if we may not read `/proc/PID/limits`.
    pub limits: Limits,
    pub cgroup: Membership,
    /// Whether the process is in a nested pid namespace, as in a container.
    pub contained: bool,
    pub pinned_bytes: Option<u64>,
    /// Whether CAP_IPC_LOCK is effective, which counts only in the initial user namespace.
    pub ipc_lock: bool,
}

impl Process {
    pub fn is_named(&self, name: &str) -> bool {
        same_name(self.name.as_bytes(), name)
    }

    /// The values given to a one-letter option, as `-f VALUE`, `-fVALUE` or `-Df VALUE`.
    /// `switches` are the program's options that take no value.
    pub fn option_values(&self, letter: char, switches: &str) -> Vec<&str> {
        let mut words = self.words.iter().map(String::as_str);
        let mut values = Vec::new();
        while let Some(word) = words.next() {
            let Some(options) = word.strip_prefix('-') else { continue };
            match options.trim_start_matches(|c| switches.contains(c)).strip_prefix(letter) {
                Some("") => values.extend(words.next()),
                attached => values.extend(attached),
            }
        }
        values
    }

    /// The digits after `prefix` at the start of a word, such as the job id in a process title.
    pub fn number_after(&self, prefix: &str) -> Option<&str> {
        let rest = self.words.iter().find_map(|word| word.strip_prefix(prefix))?;
        rest.split(|c: char| !c.is_ascii_digit()).next().filter(|digits| !digits.is_empty())
    }
}

fn same_name(kept: &[u8], name: &str) -> bool {
    kept == name.as_bytes() || name.as_bytes().get(..NAME_BYTES) == Some(kept)
}

/// Reads the process with this pid or thread id. The result is absent if it has exited.
pub fn inspect(procfs: &Path, id: u32) -> Reading<Process> {
    match inspect_once(procfs, id) {
        // The files are briefly empty or unreadable while a process exits or calls exec, so retry.
        Err(fault) if !fault.is_absent() => {
            std::thread::sleep(Duration::from_millis(10));
            inspect_once(procfs, id)
        }
        reading => reading,
    }
}

/// Reads a file of a process. ESRCH means that the process has exited, and counts as absence.
fn file(directory: &Path, name: &str) -> Reading<String> {
    let path = directory.join(name);
    read_text(&path).map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::SRCH) => FaultKind::Absent.because(format!("{}: {error}", path.display())),
        _ => Fault::io(path.display(), &error),
    })
}

/// Reads a file of a process that the kernel always ends with `end`, and checks that it does.
fn whole_file(directory: &Path, name: &str, end: char) -> Reading<String> {
    let text = Some(file(directory, name)?).filter(|text| text.ends_with(end));
    text.ok_or_else(|| attribute::cut_short(&directory.join(name)))
}

fn inspect_once(procfs: &Path, id: u32) -> Reading<Process> {
    let status = whole_file(&procfs.join(id.to_string()), "status", '\n')?;
    let field =
        |key: &str| status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    let first = |key: &str| field(key)?.split_whitespace().next();
    let number = |key: &str| first(key)?.parse::<u32>().ok();
    // A status with `Threads` but no `VmSize` belongs to a kernel thread or an exiting process.
    let lacks_memory = field("Threads").is_some() && field("VmSize").is_none();
    if lacks_memory || matches!(first("State"), Some("Z" | "X")) {
        return Err(FaultKind::Absent.because(format!("process {id} has exited")));
    }
    let pid = number("Tgid").unwrap_or(id);
    let directory = procfs.join(pid.to_string());
    let uid = number("Uid").ok_or_else(|| attribute::cut_short(&directory.join("status")))?;
    // Reading a command line takes a lock on the process's memory, which its owner could hold for
    // long. We need only the command lines of root's processes.
    let command_line =
        if uid == 0 { whole_file(&directory, "cmdline", '\0').optional()? } else { None };
    let cgroup = whole_file(&directory, "cgroup", '\n').optional()?;
    let effective = first("CapEff").and_then(|mask| u64::from_str_radix(mask, 16).ok());
    let ipc_lock = effective.is_some_and(|mask| mask & CAP_IPC_LOCK != 0)
        && is_in_initial_user_namespace(&directory)?;
    let started = file(&directory, "stat").ok().and_then(|stat| start_time(&stat));
    // Every process has `limits` and `comm`. Reading them last proves that the process was still
    // alive during the reads above, so that any file found missing there really is missing.
    let limits = match file(&directory, "limits") {
        Ok(text) if text.is_empty() => return Err(attribute::cut_short(&directory.join("limits"))),
        Ok(text) => parse_limits(&text),
        Err(fault) if fault.kind == FaultKind::Denied => Limits::default(),
        Err(fault) => return Err(fault),
    };
    let name = file(&directory, "comm")?;
    Ok(Process {
        pid,
        parent: number("PPid").unwrap_or(0),
        uid,
        gid: number("Gid"),
        name: name.strip_suffix('\n').unwrap_or(&name).into(),
        words: (command_line.iter().flat_map(|line| line.split(['\0', ' '])))
            .filter(|word| !word.is_empty())
            .map(Into::into)
            .collect(),
        started,
        limits,
        cgroup: cgroup.map(|text| Membership::parse(&text)).unwrap_or_default(),
        contained: field("NSpid").is_some_and(|pids| pids.split_whitespace().count() > 1),
        pinned_bytes: first("VmPin").and_then(|kib| kib.parse::<u64>().ok()?.checked_mul(1024)),
        ipc_lock,
    })
}

/// A kernel without user namespaces has no `uid_map`, and every process is then in the initial one.
pub(crate) fn is_in_initial_user_namespace(directory: &Path) -> Reading<bool> {
    let map = file(directory, "uid_map").optional()?;
    Ok(map.is_none_or(|map| map.split_whitespace().eq(["0", "0", "4294967295"])))
}

/// The start time is field 22 of `stat`. Field 2 is the name, which can hold blanks and brackets.
fn start_time(stat: &str) -> Option<u64> {
    stat.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()
}

/// Parses `/proc/PID/limits`. A line without its unit may have been cut short, and is ignored.
fn parse_limits(text: &str) -> Limits {
    Limits::from_fn(|resource| {
        let label = match resource {
            Resource::Memlock => "Max locked memory",
            Resource::Nofile => "Max open files",
            Resource::Stack => "Max stack size",
            Resource::As => "Max address space",
            Resource::Nproc => "Max processes",
        };
        let columns = text.lines().find_map(|line| line.strip_prefix(label)).unwrap_or_default();
        let limit = |word| Limit::parse(word, "unlimited");
        match columns.split_whitespace().collect::<Vec<_>>()[..] {
            [soft, hard, _unit] => Bounds { soft: limit(soft), hard: limit(hard) },
            _ => Bounds::UNKNOWN,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_above_i64_with_one_space_between_are_unlimited() {
        let limits = parse_limits(
            "\nMax\nMax locked memory         18446744073708503040 18446744073708503040 bytes\n\
             Max open files            1024                 524288               files\nMax stack size  x\n",
        );
        assert_eq!(limits.memlock, Bounds::both(Limit::Unlimited));
        assert_eq!(limits.nofile, Bounds::new(Limit::Finite(1024), Limit::Finite(524_288)));
        assert_eq!((limits.stack, limits.nproc), (Bounds::UNKNOWN, Bounds::UNKNOWN));
    }

    #[test]
    fn own_limits_agree_with_getrlimit() {
        let own = inspect(Path::new("/proc"), std::process::id()).unwrap();
        assert_eq!(own.limits, crate::process::own_limits());
    }

    #[test]
    fn a_line_that_is_cut_short_gives_no_limit() {
        assert_eq!(parse_limits("Max locked memory 68719476736 6871").memlock, Bounds::UNKNOWN);
    }

    #[test]
    fn the_start_time_is_found_behind_any_name() {
        let fields = "S 1 1 1 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 4711 0";
        assert_eq!(start_time(&format!("7 (a) b (c) {fields}")), Some(4711));
        assert_eq!([start_time("7 (a)"), start_time("7 (a")], [None, None]);
    }

    #[test]
    fn options_are_found_however_they_are_joined() {
        let words =
            ["daemon", "-Df", "/a", "-f/b", "-L/var/f", "--conf-server"].map(String::from).to_vec();
        assert_eq!(Process { words, ..Process::default() }.option_values('f', "Dv"), ["/a", "/b"]);
    }
}
