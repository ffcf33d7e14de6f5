//! Reads small text files, such as YAML and PEM, in the encodings in which editors save them.

use std::io::Read;
use std::path::Path;

/// A system's whole bundle of CA certificates is about a twentieth of this size.
const MAX_BYTES: u64 = 4 << 20;

/// The text of an error starts with the path.
pub fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    match std::fs::File::open(path).and_then(|it| it.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(length) if length as u64 <= MAX_BYTES => Ok(decode(&bytes)),
        Ok(_) => Err(format!("{}: larger than 4 MiB", path.display())),
        Err(error) => Err(format!("{}: {error}", path.display())),
    }
}

fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into(),
    };
    // Remove every byte order mark: files that were joined with `cat` bring one mark each.
    text.replace('\u{feff}', "")
}
