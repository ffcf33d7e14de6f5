//! Recognises by its first bytes a file that is not plain text, and advises how to convert it.

const UTF_16: &str = "UTF-16: pipe it through iconv -f UTF-16 -t UTF-8";
const UTF_32: &str = "UTF-32: pipe it through iconv -f UTF-32 -t UTF-8";

/// Magic bytes, and the advice for each. The first match is used, so UTF-32 comes before UTF-16.
const SIGNATURES: [(&[u8], &str); 17] = [
    (b"\x1f\x8b\x08", "compressed: pipe it through zcat"),
    (b"\x1f\x9d", "compressed: pipe it through zcat"),
    (b"\x28\xb5\x2f\xfd", "compressed: pipe it through zstdcat"),
    (b"\x50\x2a\x4d\x18", "compressed: pipe it through zstdcat"),
    (b"\xfd7zXZ", "compressed: pipe it through xzcat"),
    (b"\x5d\0\0", "compressed: pipe it through lzcat"),
    (b"\x04\x22\x4d\x18", "compressed: pipe it through lz4cat"),
    (b"\x02\x21\x4c\x18", "compressed: pipe it through lz4cat"),
    (b"LZIP\x01", "compressed: pipe it through lzip -dc"),
    (b"\x89LZO", "compressed: pipe it through lzop -dc"),
    (b"PK\x03\x04", "a zip archive: unpack it with unzip"),
    (b"7z\xbc\xaf", "a 7z archive: unpack it with 7z x"),
    (b"Rar!\x1a", "a RAR archive: unpack it with unrar x"),
    (b"\xff\xfe\0\0", UTF_32),
    (b"\0\0\xfe\xff", UTF_32),
    (b"\xff\xfe", UTF_16),
    (b"\xfe\xff", UTF_16),
];

static IS_FIRST_BYTE: [bool; 256] = {
    let (mut is_first, mut index) = ([false; 256], 0);
    while index < SIGNATURES.len() {
        is_first[SIGNATURES[index].0[0] as usize] = true;
        index += 1;
    }
    is_first
};

/// Returns the advice for a file that starts with these bytes, worded to follow "it is".
#[inline(always)]
pub fn of(start: &[u8]) -> Option<&'static str> {
    if let [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] = start {
        return Some("compressed: pipe it through bzcat");
    }
    // `explain` calls this for every line of a log, and a first byte rules out nearly all.
    start.first().filter(|&&byte| IS_FIRST_BYTE[usize::from(byte)])?;
    SIGNATURES.iter().find(|(magic, _)| start.starts_with(magic)).map(|(_, advice)| *advice)
}

/// Detects compressed data in the middle of a log. Short signatures are ignored, because a long log
/// would contain them by chance.
#[inline(always)]
pub fn is_compressed(start: &[u8]) -> bool {
    of(start).is_some()
        && !matches!(start, [0xfe | 0xff | 0, ..] | [0x1f, 0x9d, ..] | [0x5d, 0, 0, ..])
}

/// Returns advice for a tar archive or binary data. Those have no signature at their start, and may
/// still contain some readable text.
pub fn suspected(start: &[u8]) -> Option<&'static str> {
    if start.get(257..262) == Some(b"ustar") {
        return Some("a tar archive: unpack it with tar -xf");
    }
    // Count control characters that text never has. About a tenth of compressed bytes are these.
    let odd = start.iter().filter(|byte| matches!(byte, 1..=6 | 0x10..=0x1a | 0x1c..=0x1f)).count();
    (odd >= 2 && odd * 40 > start.len()).then_some("not text: unpack or decrypt it first")
}
