//! Notes what is read under one directory, so that a copy of just that can be made.
//!
//! It holds the very bytes that each read gave, and opens no file itself.

use std::collections::BTreeMap;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A copy has this and a number in place of a file whose read failed, and reading it fails alike.
/// A failure is often an answer: a GID's attributes give EINVAL while it is not set.
const FAILURE: &str = "rdma-health: reading this failed with errno ";
/// As Linux allows.
const MAX_LINKS: u32 = 40;

/// Each path as it was given, with what was read from it if it was opened.
type Notes = BTreeMap<PathBuf, Option<Vec<u8>>>;

/// Reads run on several threads, and are far below whoever wants them noted.
static RECORDING: Mutex<Option<(PathBuf, Notes)>> = Mutex::new(None);

fn recording() -> MutexGuard<'static, Option<(PathBuf, Notes)>> {
    RECORDING.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    Directory,
    /// Its target is relative.
    Link(PathBuf),
    /// Empty if it was only listed or looked for.
    File(Vec<u8>),
}

/// Runs `work`, and returns what any thread read under `root` meanwhile, by its real path below
/// `root`, with the directories and links on the way. `root` itself has no link in it.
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

/// For a path that is looked for, listed or followed, and not opened.
pub(crate) fn touched(path: &Path) -> &Path {
    note(path, || None);
    path
}

pub(crate) fn listed(directory: &Path, names: &[String]) {
    if recording().is_some() {
        names.iter().for_each(|name| note(&directory.join(name), || None));
    }
}

/// Every read of a file passes through here.
pub(crate) fn read(path: &Path, read: impl FnOnce() -> io::Result<Vec<u8>>) -> io::Result<Vec<u8>> {
    let failure = |errno: Option<i32>| {
        let errno = errno.unwrap_or(rustix::io::Errno::IO.raw_os_error());
        Some(format!("{FAILURE}{errno}\n").into_bytes())
    };
    // So it stays if the read never returns.
    note(path, || failure(Some(rustix::io::Errno::TIMEDOUT.raw_os_error())));
    let result = read().and_then(|bytes| {
        let errno = bytes.strip_prefix(FAILURE.as_bytes()).and_then(|it| str::from_utf8(it).ok());
        match errno.and_then(|errno| errno.trim().parse().ok()) {
            Some(errno) => Err(io::Error::from_raw_os_error(errno)),
            None => Ok(bytes),
        }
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
    /// Where `path` leads from `at`. `None` if that is nowhere, or outside the root.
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

    /// Adds what is there, and returns its target if it is a link.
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

    /// The kernel's links are all relative, but those of a saved tree may not be.
    fn relative(&self, link: &Path, target: PathBuf) -> Option<PathBuf> {
        if target.is_relative() {
            return Some(target);
        }
        let inside = target.strip_prefix(self.root).or(target.strip_prefix("/sys")).ok()?;
        Some(link.iter().skip(1).map(|_| "..").collect::<PathBuf>().join(inside))
    }
}
