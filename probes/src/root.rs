//! Reads a host's files by their paths on that host, wherever its root directory is mounted.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Fault, Optional, Reading, recorder};

/// Larger files are refused. Even a very large cluster's slurm.conf has only a few hundred KiB.
const MAX_FILE_BYTES: u64 = 8 << 20;
/// sshd and PAM allow includes to nest this deep.
const MAX_INCLUDE_DEPTH: usize = 16;
const MAX_INCLUDED_FILES: usize = 1024;

#[derive(Clone, Debug)]
pub struct Roots {
    pub rootfs: Root,
    pub procfs: PathBuf,
    pub sysfs: PathBuf,
}

impl Roots {
    pub fn live() -> Self {
        Self { rootfs: Root::new("/"), procfs: "/proc".into(), sysfs: "/sys".into() }
    }

    /// Whether the devices in `sysfs` are those of the running kernel.
    pub fn sysfs_is_live(&self) -> bool {
        const SYSFS_MAGIC: u32 = 0x6265_6572;
        rustix::fs::statfs(&self.sysfs).is_ok_and(|fs| u32::try_from(fs.f_type) == Ok(SYSFS_MAGIC))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub file: String,
    pub line: u32,
}

impl Location {
    /// The location of the line at `index`, which counts from zero.
    pub fn new(file: &str, index: usize) -> Self {
        Self { file: file.into(), line: u32::try_from(index + 1).unwrap_or(u32::MAX) }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

#[derive(Clone, Debug)]
pub struct Root {
    path: PathBuf,
    /// Whether `path` is a mount of the root directory of PID 1.
    is_hosts_mount: bool,
}

impl Root {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), is_hosts_mount: false }
    }

    /// Like [`Self::new`], but also detects whether `path` is the host's root mounted into a pod.
    pub fn beside(path: PathBuf, procfs: &Path) -> Self {
        let mounts = |pid: &str| read_text(&procfs.join(pid).join("mountinfo")).ok();
        let is_hosts = || {
            let (own, hosts) = (mounts("self")?, mounts("1")?);
            Some(mounted_at(&own, path.to_str()?)? == mounted_at(&hosts, "/")?)
        };
        let is_hosts_mount = path != Path::new("/") && is_hosts() == Some(true);
        Self { path, is_hosts_mount }
    }

    /// Whether these are the files of the running host, rather than a saved copy.
    pub fn is_running(&self) -> bool {
        self.is_live() || self.is_hosts_mount
    }

    pub fn is_live(&self) -> bool {
        self.path == Path::new("/")
    }

    /// Where `path` is in our own file system. Links, even absolute ones, stay inside the root.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        if self.is_live() {
            return self.path.join(path);
        }
        let mut inside = PathBuf::new();
        self.descend(&mut inside, path.as_ref(), &mut 40);
        self.path.join(inside)
    }

    fn descend(&self, inside: &mut PathBuf, path: &Path, links_left: &mut u32) {
        for component in path.components() {
            match component {
                Component::RootDir => inside.clear(),
                Component::ParentDir => drop(inside.pop()),
                Component::Normal(name) => {
                    match fs::read_link(self.path.join(&inside).join(name)) {
                        Ok(target) if *links_left > 0 => {
                            *links_left -= 1;
                            self.descend(inside, &target, links_left);
                        }
                        _ => inside.push(name),
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
    }

    /// Whether a file exists. If the path cannot be examined, the result is a fault.
    pub fn has(&self, path: &str) -> Reading<bool> {
        let found = self.resolve(path).metadata().map_err(|error| Fault::io(path, &error));
        Ok(found.optional()?.is_some())
    }

    pub fn read(&self, path: &str) -> Reading<String> {
        read_text(&self.resolve(path)).map_err(|error| Fault::io(path, &error))
    }

    /// The text and path of the first of `paths` that exists.
    pub fn read_first(&self, paths: &[impl AsRef<str>]) -> Reading<Option<(String, String)>> {
        for path in paths.iter().map(AsRef::as_ref) {
            if let Some(text) = self.read(path).optional()? {
                return Ok(Some((text, path.into())));
            }
        }
        Ok(None)
    }

    /// The paths that an absolute shell pattern matches, in byte order. A directory that cannot
    /// be listed is a fault, since a file in it might change the result.
    pub fn glob(&self, pattern: &str) -> Reading<Vec<String>> {
        let options =
            glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let mut paths = vec![String::new()];
        for part in pattern.split('/').filter(|part| !part.is_empty()) {
            let wildcard = glob::Pattern::new(part).ok().filter(|_| part.contains(['*', '?', '[']));
            let mut deeper = Vec::new();
            for parent in &paths {
                let Some(wildcard) = &wildcard else {
                    deeper.push(format!("{parent}/{part}"));
                    continue;
                };
                let names = list(&self.resolve(parent)).optional()?.unwrap_or_default();
                let matching = names.iter().filter(|name| wildcard.matches_with(name, options));
                deeper.extend(matching.map(|name| format!("{parent}/{name}")));
            }
            paths = deeper;
        }
        Ok(paths)
    }

    /// Lists `*.conf` in `directories` by file name. An earlier directory shadows a later one.
    pub fn drop_ins(&self, directories: &[impl AsRef<str>]) -> Reading<Vec<String>> {
        let mut by_name = std::collections::BTreeMap::new();
        for directory in directories {
            for path in self.glob(&format!("{}/*.conf", directory.as_ref()))? {
                let name = path.rsplit('/').next().unwrap_or_default().to_owned();
                by_name.entry(name).or_insert(path);
            }
        }
        Ok(by_name.into_values().collect())
    }
}

/// The device and source directory of the topmost mount at `point`: proc_pid_mountinfo(5).
fn mounted_at<'a>(mountinfo: &'a str, point: &str) -> Option<(&'a str, &'a str)> {
    mountinfo.lines().rev().find_map(|line| {
        let mut fields = line.split(' ').skip(2);
        let source = (fields.next()?, fields.next()?);
        (fields.next()? == point).then_some(source)
    })
}

/// Guards against include loops, and against too many or too deeply nested includes.
#[derive(Default)]
pub(crate) struct Includes {
    open: Vec<String>,
    seen: usize,
}

impl Includes {
    pub fn enter(&mut self, path: &str) -> Reading<()> {
        self.seen += 1;
        let problem = if self.open.iter().any(|open| open == path) {
            "includes itself".into()
        } else if self.open.len() > MAX_INCLUDE_DEPTH {
            format!("includes are nested more than {MAX_INCLUDE_DEPTH} deep")
        } else if self.seen > MAX_INCLUDED_FILES {
            format!("more than {MAX_INCLUDED_FILES} files are included")
        } else {
            self.open.push(path.into());
            return Ok(());
        };
        Err(Fault::malformed(path, problem))
    }

    pub fn leave(&mut self) {
        self.open.pop();
    }
}

pub(crate) fn read_bytes(path: &Path, most: u64) -> io::Result<Vec<u8>> {
    recorder::read(path, || {
        let mut bytes = Vec::with_capacity(4096);
        File::open(path)?.take(most).read_to_end(&mut bytes).map(|_| bytes)
    })
}

pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    let bytes = read_bytes(path, MAX_FILE_BYTES + 1)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The names in a directory, in byte order.
pub(crate) fn list(directory: &Path) -> Reading<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
    let names =
        fs::read_dir(recorder::touched(directory)).and_then(|entries| entries.map(name).collect());
    let mut names: Vec<String> = names.map_err(|error| Fault::io(directory.display(), &error))?;
    names.sort();
    recorder::listed(directory, &names);
    Ok(names)
}

/// Joins each line that ends in a backslash to the next, with `glue` in between. Each result comes
/// with the index of its first line.
pub(crate) fn join_continued<S: AsRef<str>>(
    lines: impl Iterator<Item = (usize, S)>,
    glue: &'static str,
) -> impl Iterator<Item = (usize, String)> {
    let mut lines = lines.fuse();
    std::iter::from_fn(move || {
        let (mut first_index, mut joined) = (None, String::new());
        for (index, part) in lines.by_ref() {
            first_index.get_or_insert(index);
            let text = part.as_ref().trim_end();
            let backslashes = text.len() - text.trim_end_matches('\\').len();
            if backslashes.is_multiple_of(2) {
                return Some((first_index?, joined + text));
            }
            joined = joined + &text[..text.len() - 1] + glue;
        }
        Some((first_index?, joined))
    })
}

#[cfg(test)]
pub(crate) fn tree(files: &[(&str, &str)]) -> (tempfile::TempDir, Root) {
    let directory = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = directory.path().join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let root = Root::new(directory.path());
    (directory, root)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_stay_inside_the_root() {
        let (directory, root) = tree(&[("/spool/cache/site.conf", "inside")]);
        symlink("/spool/cache", directory.path().join("conf")).unwrap();
        symlink("loop", directory.path().join("loop")).unwrap();
        assert_eq!(root.read("/conf/site.conf").unwrap(), "inside");
        assert!(root.read("/../../etc/passwd").unwrap_err().is_absent());
        assert!(root.read("/loop").is_err());
    }

    #[test]
    fn drop_ins_merge_by_name_and_skip_hidden_files() {
        let files = ["/etc/b.conf", "/usr/b.conf", "/usr/a.conf", "/etc/.c.conf", "/etc/d.conf~"];
        let (_directory, root) = tree(&files.map(|file| (file, "")));
        assert_eq!(
            root.drop_ins(&["/etc", "/none", "/usr"]).unwrap(),
            ["/usr/a.conf", "/etc/b.conf"]
        );
    }

    #[test]
    fn only_a_mount_of_the_first_processs_root_is_the_running_host() {
        let own = "7 1 0:40 / / rw\n8 7 8:1 / /host ro\n9 7 8:1 /srv/copy /copy ro\n";
        let (procfs, _) = tree(&[("/1/mountinfo", "2 1 8:1 / / rw\n"), ("/self/mountinfo", own)]);
        let is_running = |path: &str| Root::beside(path.into(), procfs.path()).is_running();
        assert_eq!(["/", "/host", "/copy", "/tmp"].map(is_running), [true, true, false, false]);
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert_eq!(
            Root::new("/").read("/dev/zero").unwrap_err().detail,
            "/dev/zero: larger than 8 MiB"
        );
    }
}
