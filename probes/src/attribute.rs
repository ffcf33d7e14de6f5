//! The small files of sysfs and procfs.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::recorder::touched;
use crate::root::{read_bytes, read_text};
use crate::{Fault, Optional, Reading};

/// The most bytes read from one file. A sysfs attribute is at most one page long.
const MAX_VALUE_BYTES: usize = 4096;

pub fn text(path: &Path) -> Reading<String> {
    read_text(path).map_err(|error| Fault::io(path.display(), &error))
}

pub fn cut_short(path: &Path) -> Fault {
    Fault::malformed(path.display(), "cut short")
}

/// Reads a file that the kernel always ends with a newline. Without one, the file was cut short.
pub fn lines(path: &Path) -> Reading<String> {
    Some(text(path)?).filter(|text| text.ends_with('\n')).ok_or_else(|| cut_short(path))
}

/// Reads a file that holds one value, and trims the blanks around the value.
pub fn value(path: &Path) -> Reading<String> {
    match text(path)?.trim() {
        "" => Err(cut_short(path)),
        long if long.len() > MAX_VALUE_BYTES => Err(Fault::malformed(path.display(), "too long")),
        value => Ok(value.into()),
    }
}

/// Reads the number at the start of a file, such as 16 from `16.0 GT/s PCIe`.
pub fn number<T: FromStr>(path: &Path) -> Reading<T> {
    let value = value(path)?;
    let first = value.split_whitespace().next().and_then(|word| word.parse().ok());
    first.ok_or_else(|| Fault::malformed(path.display(), "not a number"))
}

/// Unlike `Path::exists`, this returns a fault if the path cannot be examined.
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

/// Reads at most the first `most` bytes of a binary file.
pub fn bytes(path: &Path, most: usize) -> Reading<Vec<u8>> {
    read_bytes(path, most as u64).map_err(|error| Fault::io(path.display(), &error))
}

/// Resolves all symbolic links in a path.
pub fn real_path(path: &Path) -> Reading<PathBuf> {
    touched(path).canonicalize().map_err(|error| Fault::io(path.display(), &error))
}
