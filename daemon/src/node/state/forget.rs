//! Removes devices from `seen.json`. In its next cycle, the daemon drops the devices that have left
//! the file, and records again those that are active.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rdma_health_probes::{FaultKind, Optional};

use super::file;
use super::seen::FILE;
use crate::error::Failure;
use crate::node::facts::seen::Seen;

/// With `devices` of `None`, every device is forgotten and a malformed file is replaced.
pub fn forget(directories: &[PathBuf], devices: Option<&[String]>) -> Result<(), Failure> {
    let real = |directory: &PathBuf| directory.canonicalize().unwrap_or(directory.clone());
    // The set makes every process lock each file once and in the same order, which avoids deadlock.
    let files: BTreeSet<PathBuf> = directories.iter().map(|it| real(it).join(FILE)).collect();
    let stored = files.iter().filter(|file| file.exists());
    let _locks: Vec<File> =
        stored.map(|it| file::lock(it).map_err(cannot_write(it))).collect::<Result<_, _>>()?;
    let mut records: Vec<(PathBuf, Seen)> = Vec::new();
    for file in files {
        match file::load(&file).optional() {
            Ok(seen) => records.extend(seen.map(|seen| (file, seen))),
            Err(fault) if devices.is_none() && fault.kind == FaultKind::Malformed => {
                records.push((file, Seen::new()))
            }
            Err(fault) => return Err(Failure::Other(fault.detail)),
        }
    }
    let known: BTreeSet<String> = records.iter().flat_map(|it| it.1.keys().cloned()).collect();
    if let Some(name) = devices.into_iter().flatten().find(|name| !known.contains(*name)) {
        let known = if known.is_empty() { "none".into() } else { Vec::from_iter(known).join(", ") };
        return Err(Failure::Usage(format!("{name:?} is not remembered; these are: {known}")));
    }
    if records.is_empty() {
        return Err(Failure::Usage(format!("there is no {FILE}; --directory can say where it is")));
    }
    for (file, mut seen) in records {
        seen.retain(|name, _| devices.is_some_and(|devices| !devices.contains(name)));
        file::store(&file, &seen).map_err(cannot_write(&file))?;
    }
    Ok(())
}

fn cannot_write(file: &Path) -> impl Fn(io::Error) -> Failure {
    move |error| {
        let is_denied = error.kind() == ErrorKind::PermissionDenied;
        let hint = if is_denied { "; run this as root" } else { "" };
        Failure::Other(format!("{}: {error}{hint}", file.display()))
    }
}
