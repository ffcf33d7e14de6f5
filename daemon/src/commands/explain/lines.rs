//! A log as plain lines, in constant memory.

use std::io::{self, BufRead, Read};

const ESCAPE: u8 = 0x1b;
/// A longer line is given in pieces.
const PIECE_BYTES: usize = 64 << 10;
/// More than any message is long, so that each lies whole in one piece.
const OVERLAP_BYTES: usize = 1 << 10;

pub struct Line<'a> {
    pub number: u64,
    pub bytes: &'a [u8],
    /// What starts from here on is given again in the next piece.
    pub own_length: usize,
}

/// Visits each line without its colour codes, and returns how many there were. A carriage return
/// parts a line as it does on a terminal, but the parts keep the number that `grep -n` gives.
pub fn for_each(mut log: impl BufRead, mut visit: impl FnMut(Line)) -> io::Result<u64> {
    let mut buffer = Vec::new();
    let mut number = 0;
    loop {
        let continued = !buffer.is_empty();
        let read = log.by_ref().take(PIECE_BYTES as u64).read_until(b'\n', &mut buffer)?;
        if buffer.is_empty() {
            return Ok(number);
        }
        number += u64::from(!continued);
        let is_cut = read == PIECE_BYTES && !buffer.ends_with(b"\n");
        strip_colours(&mut buffer);
        let own_length = buffer.len().saturating_sub(if is_cut { OVERLAP_BYTES } else { 0 });
        let mut start = 0;
        for end in memchr::memchr_iter(b'\r', &buffer).chain([buffer.len()]) {
            let bytes = buffer[start..end].trim_ascii_end();
            if !bytes.is_empty() {
                visit(Line { number, bytes, own_length: own_length.saturating_sub(start) });
            }
            start = end + 1;
        }
        buffer.drain(..own_length);
    }
}

/// Removes each `ESC [`, up to and with the letter that ends it.
fn strip_colours(bytes: &mut Vec<u8>) {
    let Some(first) = memchr::memchr(ESCAPE, bytes) else { return };
    let (mut read, mut kept) = (first, first);
    while read < bytes.len() {
        if let [ESCAPE, b'[', rest @ ..] = &bytes[read..]
            && let Some(length) = rest.iter().position(|byte| !(0x20..0x40).contains(byte))
            && rest[length].is_ascii_alphabetic()
        {
            read += length + 3;
        } else {
            bytes[kept] = bytes[read];
            (read, kept) = (read + 1, kept + 1);
        }
    }
    bytes.truncate(kept);
}
