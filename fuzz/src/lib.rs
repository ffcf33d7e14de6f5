//! What the targets for configuration files share.

use std::fs;

use rdma_health_probes::Root;

/// Calls `read` with a root that holds only `text`, so that no `Include` can reach this machine's
/// files. Form feeds split the text among `files`, and the last file takes the remainder.
pub fn with_files<T>(files: &[&str], text: &str, read: impl FnOnce(&Root) -> T) -> T {
    // A directory in memory is many times faster than one on disk.
    let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    for (file, text) in files.iter().zip(text.splitn(files.len(), '\x0c')) {
        let path = directory.path().join(file.trim_start_matches('/'));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    read(&Root::new(directory.path()))
}

/// Converts line ends to CRLF, as an editor on Windows would.
pub fn with_crlf(text: &str) -> String {
    text.replace('\n', "\r\n")
}
