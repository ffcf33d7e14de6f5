//! The small files of sysfs and procfs.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::recorder::touched;
use crate::root::{read_bytes, read_text};
use crate::{Fault, Optional, Reading};

/// sysfs shows one page at most, and none of the values that we read comes near even that.
const MAX_VALUE_BYTES: usize = 4096;

pub fn text(path: &Path) -> Reading<String> {
    read_text(path).map_err(|error| Fault::io(path.display(), &error))
}

pub fn cut_short(path: &Path) -> Fault {
    Fault::malformed(path.display(), "cut short")
}

/// A file of which the kernel ends every line, so that one without a last line end is cut short.
pub fn lines(path: &Path) -> Reading<String> {
    Some(text(path)?).filter(|text| text.ends_with('\n')).ok_or_else(|| cut_short(path))
}

/// A file of one value, without the blanks around it.
pub fn value(path: &Path) -> Reading<String> {
    match text(path)?.trim() {
        "" => Err(cut_short(path)),
        long if long.len() > MAX_VALUE_BYTES => Err(Fault::malformed(path.display(), "too long")),
        value => Ok(value.into()),
    }
}

/// The number with which a value begins: 16 of `16.0 GT/s PCIe`.
pub fn number<T: FromStr>(path: &Path) -> Reading<T> {
    let value = value(path)?;
    let first = value.split_whitespace().next().and_then(|word| word.parse().ok());
    first.ok_or_else(|| Fault::malformed(path.display(), "not a number"))
}

/// Unlike `Path::exists`, this does not take a path that cannot be looked at for a missing one.
pub fn exists(path: &Path) -> Reading<bool> {
    let found = touched(path).metadata().map_err(|error| Fault::io(path.display(), &error));
    Ok(found.optional()?.is_some())
}

/// Whether there is an entry at `path`, which may be a link that leads nowhere.
pub fn has_entry(path: &Path) -> Reading<bool> {
    let found = touched(path).symlink_metadata().map_err(|error| Fault::io(path.display(), &error));
    Ok(found.optional()?.is_some())
}

/// The last part of a link's target.
pub fn link_name(path: &Path) -> Reading<Option<String>> {
    match touched(path).read_link() {
        Ok(target) => Ok(target.file_name().map(|name| name.to_string_lossy().into_owned())),
        // Some tools save a sysfs tree with folders in place of its links.
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => Ok(None),
        Err(error) => Err(Fault::io(path.display(), &error)).optional(),
    }
}

/// A binary file, of which no more than `most` bytes are read.
pub fn bytes(path: &Path, most: usize) -> Reading<Vec<u8>> {
    read_bytes(path, most as u64).map_err(|error| Fault::io(path.display(), &error))
}

/// The path without links in it.
pub fn real_path(path: &Path) -> Reading<PathBuf> {
    touched(path).canonicalize().map_err(|error| Fault::io(path.display(), &error))
}
