//! Finds processes by name without reading every process each time.
//!
//! The kernel hands out pids in rising order, so whatever has started since the last search has a
//! pid between the last one handed out then and the last one handed out now.

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::Errno;

use super::{Process, inspect, same_name};
use crate::{Fault, FaultKind, Reading, attribute};

const FLAGS: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC);
/// A periodic full search finds old processes that have since changed their name or program.
const FULL_SEARCH_EVERY: Duration = Duration::from_secs(3600);
/// After this many forks, half the smallest usual `pid_max`, assume that pids have wrapped around.
const FORKS_BEFORE_WRAP: u64 = 16_384;
/// With more new pids than this, listing /proc is cheaper than trying each pid.
const MAX_PIDS_TRIED: u32 = 2048;
const MAX_ROOT_PROCESSES: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Found {
    /// The processes that have one of the wanted names, in order of pid.
    pub processes: Vec<Process>,
    /// A failed read, because of which a wanted process may be missing from the list.
    pub unread: Option<Fault>,
}

/// The last pid that the kernel has handed out, and its count of forks since boot.
#[derive(Clone, Copy)]
struct ForkCounters {
    last_pid: u32,
    forks: u64,
}

impl ForkCounters {
    /// Returns `None` for a saved copy of procfs, and for the procfs of another pid namespace.
    fn now(procfs: &Path) -> Option<Self> {
        let own = attribute::link_name(&procfs.join("self")).ok()??;
        let is_live = rustix::fs::statfs(procfs).ok()?.f_type == rustix::fs::PROC_SUPER_MAGIC;
        if !is_live || own != std::process::id().to_string() {
            return None;
        }
        let last_pid = attribute::number(&procfs.join("sys/kernel/ns_last_pid")).ok()?;
        let stat = attribute::text(&procfs.join("stat")).ok()?;
        let forks = stat.lines().rev().find_map(|line| line.strip_prefix("processes "))?;
        Some(Self { last_pid, forks: forks.parse().ok()? })
    }
}

struct LastSearch {
    names: Vec<String>,
    full_search_at: Instant,
    /// The counters at the last two searches. A new process is examined in two searches, because it
    /// gets its name only some time after the fork.
    counters: [ForkCounters; 2],
    found: Vec<u32>,
    /// Root's newest unmatched pids. They are rechecked, as a start script may exec a daemon late.
    root_processes: VecDeque<u32>,
}

#[derive(Default)]
pub struct Watcher {
    last_search: Option<LastSearch>,
    /// How many process names the last search had to read.
    names_read: usize,
}

impl Watcher {
    /// Makes the next search examine every process.
    pub fn forget(&mut self) {
        self.last_search = None;
    }

    pub fn find(&mut self, procfs: &Path, names: &[String]) -> Reading<Found> {
        let fault = |errno: Errno| Fault::io(procfs.display(), &errno.into());
        let directory =
            rustix::fs::open(procfs, FLAGS | OFlags::DIRECTORY, Mode::empty()).map_err(fault)?;
        if procfs.join("self").is_symlink() && !attribute::exists(&procfs.join("1"))? {
            let detail = format!("{} hides other users' processes (hidepid)", procfs.display());
            return Err(FaultKind::Denied.because(detail));
        }
        let counters = ForkCounters::now(procfs);
        let earlier = self.last_search.take().zip(counters).filter(|(last_search, now)| {
            last_search.names == names
                && last_search.full_search_at.elapsed() < FULL_SEARCH_EVERY
                && now.forks.wrapping_sub(last_search.counters[0].forks) < FORKS_BEFORE_WRAP
        });
        let pids = match &earlier {
            Some((last_search, now)) => last_search.candidates(&directory, *now),
            None => listed(&directory, |_| true),
        };

        let mut search =
            Search { procfs, names, found: Found::default(), root_processes: VecDeque::new() };
        self.names_read = 0;
        for pid in pids.map_err(fault)? {
            self.names_read += usize::from(search.examine(&directory, pid));
        }
        let Search { mut found, root_processes, .. } = search;
        found.processes.sort_by_key(|process| process.pid);
        found.processes.dedup_by_key(|process| process.pid);

        let earlier = earlier.map(|(last_search, _)| last_search);
        self.last_search = counters.filter(|_| found.unread.is_none()).map(|now| LastSearch {
            names: names.into(),
            full_search_at: earlier.as_ref().map_or_else(Instant::now, |it| it.full_search_at),
            counters: [earlier.map_or(now, |it| it.counters[1]), now],
            found: found.processes.iter().map(|process| process.pid).collect(),
            root_processes,
        });
        Ok(found)
    }
}

impl LastSearch {
    /// The pids that may have a wanted name now, with the newest last.
    fn candidates(&self, directory: &OwnedFd, now: ForkCounters) -> Result<Vec<u32>, Errno> {
        let (from, to) = (self.counters[0].last_pid, now.last_pid);
        let new: Vec<u32> = match to.checked_sub(from) {
            Some(..=MAX_PIDS_TRIED) => (from + 1..=to).collect(),
            Some(_) => listed(directory, |pid| from < pid && pid <= to)?,
            None => listed(directory, |pid| from < pid || pid <= to)?,
        };
        let mut seen = BTreeSet::new();
        let all = self.found.iter().chain(&self.root_processes).copied().chain(new);
        Ok(all.filter(|&pid| seen.insert(pid)).collect())
    }
}

fn listed(directory: &OwnedFd, is_wanted: impl Fn(u32) -> bool) -> Result<Vec<u32>, Errno> {
    let mut buffer = Vec::with_capacity(16 << 10);
    let mut entries = RawDir::new(directory, buffer.spare_capacity_mut());
    let mut pids = Vec::new();
    while let Some(entry) = entries.next() {
        let pid = entry?.file_name().to_str().ok().and_then(|name| name.parse().ok());
        pids.extend(pid.filter(|&pid| is_wanted(pid)));
    }
    Ok(pids)
}

struct Search<'a> {
    procfs: &'a Path,
    names: &'a [String],
    found: Found,
    /// The most recently examined processes of root that do not have a wanted name.
    root_processes: VecDeque<u32>,
}

impl Search<'_> {
    /// Records the process if its name is wanted. Returns whether a process with this pid exists.
    fn examine(&mut self, directory: &OwnedFd, pid: u32) -> bool {
        let path = format!("{pid}/comm");
        let mut buffer = [0; 80];
        let read = rustix::fs::openat(directory, &path, FLAGS, Mode::empty())
            .and_then(|file| Ok((rustix::io::read(&file, &mut buffer)?, file)));
        let (comm, file) = match read {
            Ok((length, file)) => (&buffer[..length], file),
            Err(Errno::NOENT | Errno::SRCH) => return false,
            Err(errno) => {
                self.found.unread =
                    Some(Fault::io(self.procfs.join(path).display(), &errno.into()));
                return true;
            }
        };
        let name = comm.strip_suffix(b"\n").unwrap_or(comm);
        if self.names.iter().any(|wanted| same_name(name, wanted)) {
            match inspect(self.procfs, pid) {
                // /proc also answers for thread ids, so keep the entry only if it is a process.
                Ok(process) if process.pid == pid => self.found.processes.push(process),
                Err(fault) if !fault.is_absent() => self.found.unread = Some(fault),
                _ => {}
            }
        } else if name == comm && self.names.iter().any(|it| it.as_bytes().starts_with(name)) {
            self.found.unread = Some(attribute::cut_short(&self.procfs.join(path)));
        } else if !name.starts_with(b"kworker/")
            && rustix::fs::fstat(file).is_ok_and(|file| file.st_uid == 0)
        {
            if self.root_processes.len() == MAX_ROOT_PROCESSES {
                self.root_processes.pop_front();
            }
            self.root_processes.push_back(pid);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Child, Command, Stdio};

    use super::*;

    /// A shell that renames itself to each line of its input.
    struct RenamingShell(Child);

    impl RenamingShell {
        fn start() -> Self {
            let script = "while read -r name; do printf %s \"$name\" >/proc/$$/comm; echo; done";
            let mut shell = Command::new("sh");
            shell.args(["-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
            Self(shell.spawn().unwrap())
        }

        fn rename(&mut self, name: &str) {
            writeln!(self.0.stdin.as_mut().unwrap(), "{name}").unwrap();
            BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        }
    }

    impl Drop for RenamingShell {
        fn drop(&mut self) {
            drop(self.0.stdin.take());
            self.0.wait().unwrap();
        }
    }

    fn find(watcher: &mut Watcher, name: &str) -> Vec<u32> {
        let found = watcher.find(Path::new("/proc"), &[name.into()]).unwrap();
        found.processes.iter().map(|process| process.pid).collect()
    }

    #[test]
    fn a_restarted_daemon_is_found_in_the_next_search_which_passes_old_processes_by() {
        const CROWD: usize = 300;
        let name = format!("restart{}", std::process::id());
        let _crowd: Vec<_> = (0..CROWD).map(|_| RenamingShell::start()).collect();
        let mut watcher = Watcher::default();
        assert_eq!(find(&mut watcher, &name), [0; 0]);
        assert!(watcher.names_read > CROWD);

        for _restart in 0..3 {
            let mut daemon = RenamingShell::start();
            daemon.rename(&name);
            assert_eq!(find(&mut watcher, &name), [daemon.0.id()]);
            assert!(watcher.names_read < CROWD, "{} names were read", watcher.names_read);
        }
        assert_eq!(find(&mut watcher, &name), [0; 0]);
    }

    #[test]
    fn a_process_that_gets_its_name_after_one_search_is_found_in_the_next() {
        let name = format!("late{}", std::process::id());
        let mut watcher = Watcher::default();
        find(&mut watcher, &name);
        let mut script = RenamingShell::start();
        assert_eq!(find(&mut watcher, &name), [0; 0]);
        script.rename(&name);
        assert_eq!(find(&mut watcher, &name), [script.0.id()]);
    }

    #[test]
    fn pids_that_have_wrapped_around_are_candidates() {
        let (directory, _) =
            crate::root::tree(&["5/comm", "20/comm", "90/comm"].map(|it| (it, "")));
        let counters = |last_pid| ForkCounters { last_pid, forks: 0 };
        let last_search = LastSearch {
            names: Vec::new(),
            full_search_at: Instant::now(),
            counters: [counters(80); 2],
            found: Vec::new(),
            root_processes: VecDeque::new(),
        };
        let directory = rustix::fs::open(directory.path(), FLAGS, Mode::empty()).unwrap();
        let mut candidates = last_search.candidates(&directory, counters(10)).unwrap();
        candidates.sort_unstable();
        assert_eq!(candidates, [5, 90]);
    }
}
