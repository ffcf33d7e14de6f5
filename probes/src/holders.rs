//! Counts the open files and memory mappings of a process that holds RDMA objects.

use std::io::{BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{Fault, Reading};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub open_files: u64,
    pub mappings: u64,
}

/// Only root may count the files and mappings of another user's process.
pub(crate) fn usage(procfs: &Path, pid: u32) -> Reading<Usage> {
    let directory = procfs.join(pid.to_string());
    let count = || -> std::io::Result<Usage> {
        let mut maps =
            BufReader::with_capacity(64 << 10, std::fs::File::open(directory.join("maps"))?);
        let mut mappings = 0;
        while maps.skip_until(b'\n')? > 0 {
            mappings += 1;
        }
        Ok(Usage { open_files: std::fs::read_dir(directory.join("fd"))?.count() as u64, mappings })
    };
    count().map_err(|error| Fault::io(directory.display(), &error))
}
