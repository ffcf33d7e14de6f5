//! Finds the reports in a folder, whatever their names.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use memchr::memmem;
use walkdir::{DirEntry, WalkDir};

use crate::text::file_signature;
use crate::units::hostlist::MAX_HOSTS;

/// Version control and snapshots keep old copies of the reports in these folders.
const HISTORY_FOLDERS: [&str; 6] = [".git", ".hg", ".svn", ".snapshot", ".snapshots", ".zfs"];
const SAMPLE_BYTES: u64 = 64 << 10;
/// A report has one of these near its start, whether it is JSON in any key order, YAML or text.
const REPORT_MARKS: [&str; 5] =
    ["\"schema\"", "collected_at", "submitter_memlock", "JOB MEMLOCK", "DEVICE  MODEL"];

#[derive(Debug, Default)]
pub struct Contents {
    /// Every file that may hold a report. Any that cannot be read is later listed with the reason.
    pub reports: Vec<PathBuf>,
    /// Notes, logs and other files that surely hold no report.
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
            Ok(entry) if is_surely_no_report(&entry) => found.passed_over.push(entry.into_path()),
            Ok(entry) => found.reports.push(entry.into_path()),
        }
        if (found.reports.len() + found.passed_over.len()) as u64 > MAX_HOSTS {
            return Err(format!("{} holds more than {MAX_HOSTS} files", folder.display()));
        }
    }
    // A failed `ssh n005 ... >n005` leaves a file that is named like the reports, and is empty or
    // holds an error. That host must be listed as not read.
    let without_digits =
        |file: &PathBuf| file.to_string_lossy().replace(|c: char| c.is_ascii_digit(), "");
    let usual: HashSet<String> = found.reports.iter().map(without_digits).collect();
    let may_be_failed_report = |file: &mut PathBuf| {
        let is_hidden =
            file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let is_empty = || !is_hidden && file.metadata().is_ok_and(|it| it.len() == 0);
        file.is_file() && (usual.contains(&without_digits(file)) || is_empty())
    };
    found.reports.extend(found.passed_over.extract_if(.., may_be_failed_report));
    Ok(found)
}

fn is_surely_no_report(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy().to_lowercase();
    if name.contains(".json") {
        return false;
    }
    // Opening a pipe would wait for its writer.
    !entry.file_type().is_file()
        || read_start(entry.path(), SAMPLE_BYTES).is_ok_and(|start| {
            file_signature::of(&start).or(file_signature::suspected(&start)).is_none()
                && REPORT_MARKS.iter().all(|mark| memmem::find(&start, mark.as_bytes()).is_none())
        })
}

pub fn read_start(file: &Path, bytes: u64) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(file)?.take(bytes).read_to_end(&mut start).map(|_| start)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_failed_collection_leaves_is_not_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let files = [
            ("n004", "{\"schema\""),
            ("n005", "ssh: no route"),
            ("head", ""),
            ("notes", "x"),
            (".keep", ""),
        ];
        files
            .iter()
            .for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
        let mut passed_over = contents(folder.path()).unwrap().passed_over;
        passed_over.sort();
        assert_eq!(passed_over, [".keep", "notes"].map(|name| folder.path().join(name)));
    }
}
