//! Records what is read under one directory, so that a bundle can hold a copy of just those files.
//!
//! The recorder keeps the exact bytes that each read gave, and opens no file itself.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// In a copy, a file whose read failed holds this text and the errno, so that replaying the read
/// fails in the same way. Errors carry meaning: the attributes of an unset GID give EINVAL.
const FAILURE: &str = "rdma-health: reading this failed with errno ";
/// Linux follows at most this many symbolic links in one path.
const MAX_LINKS: u32 = 40;

/// Each path as the caller gave it, with the file's content if the file was read.
type Notes = BTreeMap<PathBuf, Option<Vec<u8>>>;

/// The directory being recorded and the reads so far. It is global because several threads read.
static RECORDING: Mutex<Option<(PathBuf, Notes)>> = Mutex::new(None);

fn recording() -> MutexGuard<'static, Option<(PathBuf, Notes)>> {
    RECORDING.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    Directory,
    /// A symbolic link, whose target is always relative.
    Link(PathBuf),
    /// A file's content, which is empty if the file was only listed or tested for.
    File(Vec<u8>),
}

/// Runs `work`, and returns the files that any thread read under `root` meanwhile, with the
/// directories and links that lead to them. The path `root` must contain no symbolic link.
pub fn record<T>(root: &Path, work: impl FnOnce() -> T) -> (T, BTreeMap<PathBuf, Node>) {
    *recording() = Some((root.into(), Notes::new()));
    let outcome = work();
    let notes = recording().take().map(|(_, notes)| notes).unwrap_or_default();
    let mut tree = Tree { root, nodes: BTreeMap::new() };
    for (path, content) in notes {
        let real = tree.follow(PathBuf::new(), &path, &mut { MAX_LINKS });
        if let Some((Node::File(kept), read)) =
            real.and_then(|it| tree.nodes.get_mut(&it)).zip(content)
        {
            *kept = read;
        }
    }
    (outcome, tree.nodes)
}

fn note(path: &Path, content: impl FnOnce() -> Option<Vec<u8>>) {
    if let Some((root, notes)) = &mut *recording()
        && let Ok(inside) = path.strip_prefix(root)
    {
        let noted = notes.entry(inside.into()).or_default();
        *noted = content().or(noted.take());
    }
}

/// Records a path that is tested for, listed or followed, but not opened.
pub(crate) fn touched(path: &Path) -> &Path {
    note(path, || None);
    path
}

pub(crate) fn listed(directory: &Path, names: &[String]) {
    if recording().is_some() {
        names.iter().for_each(|name| note(&directory.join(name), || None));
    }
}

/// Runs `read` and records its result. It also replays a failure that a copy has recorded.
pub(crate) fn read(path: &Path, read: impl FnOnce() -> io::Result<Vec<u8>>) -> io::Result<Vec<u8>> {
    let failure = |errno: Option<i32>| {
        let errno = errno.unwrap_or(rustix::io::Errno::IO.raw_os_error());
        Some(format!("{FAILURE}{errno}\n").into_bytes())
    };
    // Record a timeout first, which remains if the read never returns.
    note(path, || failure(Some(rustix::io::Errno::TIMEDOUT.raw_os_error())));
    let result = read().and_then(|bytes| {
        let errno = bytes.strip_prefix(FAILURE.as_bytes()).and_then(|it| str::from_utf8(it).ok());
        let errno = errno.and_then(|errno| errno.trim().parse().ok());
        errno.map_or(Ok(bytes), |errno| Err(io::Error::from_raw_os_error(errno)))
    });
    note(path, || {
        result.as_ref().map_or_else(|it| failure(it.raw_os_error()), |it| Some(it.clone()))
    });
    result
}

struct Tree<'a> {
    root: &'a Path,
    nodes: BTreeMap<PathBuf, Node>,
}

impl Tree<'_> {
    /// Resolves `path` from the directory `at`. Returns `None` if it is missing or leaves the root.
    fn follow(&mut self, mut at: PathBuf, path: &Path, links_left: &mut u32) -> Option<PathBuf> {
        for component in path.components() {
            match component {
                Component::CurDir => {}
                Component::ParentDir => at.pop().then_some(())?,
                Component::RootDir | Component::Prefix(_) => return None,
                Component::Normal(name) => {
                    at = match self.look_at(&at.join(name))? {
                        Some(target) => {
                            *links_left = links_left.checked_sub(1)?;
                            self.follow(at, &target, links_left)?
                        }
                        None => at.join(name),
                    }
                }
            }
        }
        Some(at)
    }

    /// Adds the entry at `path` to the tree, and returns its target if it is a link.
    fn look_at(&mut self, path: &Path) -> Option<Option<PathBuf>> {
        if !self.nodes.contains_key(path) {
            let real = self.root.join(path);
            let node = match real.symlink_metadata().ok()?.file_type() {
                kind if kind.is_dir() => Node::Directory,
                kind if kind.is_symlink() => {
                    Node::Link(self.relative(path, real.read_link().ok()?)?)
                }
                _ => Node::File(Vec::new()),
            };
            self.nodes.insert(path.into(), node);
        }
        Some(if let Node::Link(target) = &self.nodes[path] { Some(target.clone()) } else { None })
    }

    /// Makes a link's target relative. The kernel's links already are, but a saved tree's may not
    /// be.
    fn relative(&self, link: &Path, target: PathBuf) -> Option<PathBuf> {
        if target.is_relative() {
            return Some(target);
        }
        let inside = target.strip_prefix(self.root).or(target.strip_prefix("/sys")).ok()?;
        Some(link.iter().skip(1).map(|_| "..").collect::<PathBuf>().join(inside))
    }
}
