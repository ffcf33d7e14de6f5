//! Reads small text files, such as YAML and PEM, in the encodings in which editors save them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// The largest file that is read. A system's whole CA bundle is about a twentieth of this size.
const MAX_MIB: u64 = 4;

/// Reads and decodes a text file. An error's message starts with the path.
pub fn read(path: &Path) -> Result<String, String> {
    let bytes = File::open(path).and_then(|file| read_at_most(file, MAX_MIB));
    bytes.map(|bytes| decode(&bytes)).map_err(|error| format!("{}: {error}", path.display()))
}

/// Reads a whole file or stream, and fails if it has more than `mib` MiB.
pub fn read_at_most(input: impl Read, mib: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if input.take((mib << 20) + 1).read_to_end(&mut bytes)? as u64 > mib << 20 {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("larger than {mib} MiB")));
    }
    Ok(bytes)
}

fn decode(bytes: &[u8]) -> String {
    // Remove every byte order mark: files that were joined with `cat` bring one mark each.
    encoding_rs::UTF_8.decode(bytes).0.replace('\u{feff}', "")
}
