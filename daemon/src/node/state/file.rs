//! Reads and replaces the daemon's stored files.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use rdma_health_probes::{Fault, Optional};
use rustix::fs::{FlockOperation, OFlags, flock};
use serde::de::DeserializeOwned;

use crate::node::facts::seen::Seen;

/// The limit for `seen.json`, in which a thousand devices take about 200 KiB.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub fn load(file: &Path) -> Result<Seen, Fault> {
    load_json(file, MAX_FILE_BYTES)
}

pub fn load_json<T: DeserializeOwned>(file: &Path, max_bytes: u64) -> Result<T, Fault> {
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|it| it.take(max_bytes).read_to_end(&mut bytes));
    read.map_err(|error| Fault::io(file.display(), &error))?;
    serde_json::from_slice(&bytes).map_err(|error| Fault::malformed(file.display(), error))
}

/// Keeps other writers from `file` until the result is dropped. The lock is a file of its own,
/// which only root and the service can open, so that no user can hold it.
pub fn lock(file: &Path) -> io::Result<File> {
    let path = file.with_extension("lock");
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let mut options = File::options();
    options.write(true).mode(0o600).custom_flags(flags.bits() as i32);
    let lock = match options.clone().create_new(true).open(&path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => options.open(&path)?,
        created => {
            let lock = created?;
            if rustix::process::geteuid().is_root() {
                // Give the lock file to the directory's owner, so that the service can open it too.
                fchown(&lock, Some(fs::metadata(file.with_file_name("."))?.uid()), None)?;
            }
            lock
        }
    };
    flock(&lock, FlockOperation::LockExclusive)?;
    Ok(lock)
}

/// Writes `seen` to `file`. The caller must hold the file's [`lock`].
pub fn store(file: &Path, seen: &Seen) -> io::Result<()> {
    replace(file, &serde_json::to_vec(seen)?)
}

/// Returns false, and writes nothing, if `forget` has changed the file since it held `last`.
pub fn store_unless_edited(file: &Path, last: Option<&Seen>, seen: &Seen) -> io::Result<bool> {
    let _lock = lock(file)?;
    let stored = load(file).optional().ok().map(Option::unwrap_or_default);
    if stored.as_ref().zip(last).is_some_and(|(stored, last)| stored != last) {
        return Ok(false);
    }
    store(file, seen).map(|()| true)
}

/// Replaces `file` atomically.
pub fn replace(file: &Path, content: &[u8]) -> io::Result<()> {
    // `forget` runs this as root in the service's directory, so it must not follow a symlink.
    let partial = file.with_extension("partial");
    let _ = fs::remove_file(&partial);
    let mut output = File::create_new(&partial)?;
    output.write_all(content)?;
    // Any user who runs `check` reads the file.
    output.set_permissions(PermissionsExt::from_mode(0o644))?;
    output.sync_all()?;
    fs::rename(partial, file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(names: &[&str]) -> Seen {
        names.iter().map(|name| (name.to_string(), Default::default())).collect()
    }

    #[test]
    fn the_daemon_does_not_write_over_what_was_just_forgotten() {
        let folder = tempfile::tempdir().unwrap();
        let (file, last) = (folder.path().join("seen.json"), of(&["a", "b"]));
        assert!(store_unless_edited(&file, Some(&of(&[])), &last).unwrap());
        store(&file, &of(&["a"])).unwrap();
        assert!(!store_unless_edited(&file, Some(&last), &of(&["a", "b", "c"])).unwrap());
        assert_eq!(load(&file).unwrap(), of(&["a"]));
    }

    #[test]
    fn the_lock_is_closed_to_users_and_is_no_link() {
        let folder = tempfile::tempdir().unwrap();
        let held = lock(&folder.path().join("seen.json")).unwrap();
        assert_eq!(held.metadata().unwrap().mode() & 0o077, 0);
        std::os::unix::fs::symlink("seen.lock", folder.path().join("linked.lock")).unwrap();
        assert!(lock(&folder.path().join("linked.json")).is_err());
    }
}
