//! Finds the reports in a folder, whatever their names.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use memchr::memmem;
use walkdir::{DirEntry, WalkDir};

use super::packing;
use crate::model::hostlist::MAX_HOSTS;

/// These hold earlier states of the same files.
const HISTORY_FOLDERS: [&str; 6] = [".git", ".hg", ".svn", ".snapshot", ".snapshots", ".zfs"];
const SAMPLE_BYTES: u64 = 64 << 10;
/// One of them is near the start of a report: as JSON in any order of keys, as YAML, or as text.
const REPORT_MARKS: [&str; 5] =
    ["\"schema\"", "collected_at", "submitter_memlock", "JOB MEMLOCK", "DEVICE  MODEL"];

#[derive(Debug, Default)]
pub struct Contents {
    /// All that may hold a report, so that what cannot be read is told with the reason.
    pub reports: Vec<PathBuf>,
    /// Notes, logs and whatever else is known to hold none.
    pub passed_over: Vec<PathBuf>,
}

pub fn contents(folder: &Path) -> Result<Contents, String> {
    let mut found = Contents::default();
    let mut walk = WalkDir::new(folder).follow_links(true).into_iter();
    while let Some(entry) = walk.next() {
        match entry {
            Err(error) if error.depth() == 0 => return Err(error.to_string()),
            Err(error) if error.loop_ancestor().is_some() => {}
            Err(error) => found.reports.push(error.path().unwrap_or(folder).into()),
            Ok(entry) if entry.file_type().is_dir() => {
                if entry.depth() > 0 && HISTORY_FOLDERS.iter().any(|it| entry.file_name() == *it) {
                    walk.skip_current_dir();
                    found.passed_over.push(entry.into_path());
                }
            }
            Ok(entry) if is_known_to_hold_none(&entry) => found.passed_over.push(entry.into_path()),
            Ok(entry) => found.reports.push(entry.into_path()),
        }
        if (found.reports.len() + found.passed_over.len()) as u64 > MAX_HOSTS {
            return Err(format!("{} holds more than {MAX_HOSTS} files", folder.display()));
        }
    }
    Ok(found)
}

fn is_known_to_hold_none(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy().to_lowercase();
    if name.contains(".json") {
        return false;
    }
    // Opening a pipe would wait for its writer.
    !entry.file_type().is_file()
        || sample(entry.path()).is_ok_and(|start| {
            packing::of(&start).or(packing::suspected(&start)).is_none()
                && REPORT_MARKS.iter().all(|mark| memmem::find(&start, mark.as_bytes()).is_none())
        })
}

fn sample(file: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(file)?.take(SAMPLE_BYTES).read_to_end(&mut start).map(|_| start)
}
