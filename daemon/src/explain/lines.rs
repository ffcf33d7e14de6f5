//! A log as plain lines, in constant memory.

use std::io::{self, BufRead, Read};

use super::attachment::Attachment;
use super::clean::clean;
use super::envelope::{self, Envelope};
use super::stamp::Stamp;
use crate::text::file_signature;

/// A longer line is given in pieces.
const PIECE_BYTES: usize = 64 << 10;
/// More than any message is long, so that each lies whole in one piece.
const OVERLAP_BYTES: usize = 1 << 10;

pub struct Line<'a> {
    pub number: u64,
    pub bytes: &'a [u8],
    /// What starts from here on is given again in the next piece.
    pub own_length: usize,
    /// The host that the logger's record names.
    pub host: Option<&'a str>,
    /// The time that the logger's record gives.
    pub time: Option<Stamp>,
}

#[derive(Default)]
pub struct Coverage {
    pub lines: u64,
    /// The first line that could not be searched, and why.
    pub gap: Option<(u64, &'static str)>,
}

/// Visits each line as its program wrote it. Lines keep the number that `grep -n` gives.
pub fn for_each(mut log: impl BufRead, mut visit: impl FnMut(Line)) -> io::Result<Coverage> {
    let mut coverage = Coverage::default();
    let mut attachment = Attachment::default();
    let bare = &Envelope::default();
    let (mut piece, mut text) = (Vec::new(), Vec::new());
    // `text` holds the start of a line whose end has not come yet. It began at `number`.
    let (mut number, mut was_cut) = (0, false);
    loop {
        piece.clear();
        let read = log.by_ref().take(PIECE_BYTES as u64).read_until(b'\n', &mut piece)?;
        if read == 0 {
            attachment.close();
            give(&mut attachment.decoded, false, coverage.lines, bare, &mut visit);
            give(&mut text, false, number, bare, &mut visit);
            return Ok(coverage);
        }
        let is_cut = read == PIECE_BYTES && !piece.ends_with(b"\n");
        let starts_line = !std::mem::replace(&mut was_cut, is_cut);
        coverage.lines += u64::from(starts_line);

        let is_base64 = text.is_empty() && attachment.take(&piece);
        let gap =
            unsearchable(&piece).filter(|_| starts_line).or(attachment.was_compressed.then_some(
                "it is compressed data in base64: decode it with base64 -d, and unpack that",
            ));
        coverage.gap = coverage.gap.or(gap.map(|gap| (coverage.lines, gap)));
        let decoded = &mut attachment.decoded;
        if let Some(end) = memchr::memrchr(b'\n', decoded) {
            give(&mut decoded.drain(..=end).collect(), false, coverage.lines, bare, &mut visit);
        }
        if decoded.len() > PIECE_BYTES {
            give(decoded, true, coverage.lines, bare, &mut visit);
        }
        if is_base64 {
            continue;
        }

        let is_whole = starts_line && !is_cut;
        let envelope = if is_whole { envelope::open(&mut piece) } else { Envelope::default() };
        if text.is_empty() {
            number = coverage.lines;
        }
        text.append(&mut piece);
        let goes_on = is_cut || envelope.is_partial;
        if !goes_on || text.len() >= PIECE_BYTES {
            give(&mut text, goes_on, number, &envelope, &mut visit);
        }
    }
}

fn unsearchable(line: &[u8]) -> Option<&'static str> {
    match line {
        [
            b'b',
            b'e',
            b'g',
            b'i',
            b'n',
            b' ',
            b'0'..=b'7',
            b'0'..=b'7',
            b'0'..=b'7',
            b' ',
            name @ ..,
        ] if !name.contains(&b' ') => Some("it is uuencoded: decode it with uudecode"),
        _ => file_signature::is_compressed(line).then_some("it is compressed: unpack that part"),
    }
}

/// Empties `text`, but for the overlap where the line goes on. A carriage return parts a line, as
/// it does on a terminal.
fn give(
    text: &mut Vec<u8>,
    goes_on: bool,
    number: u64,
    envelope: &Envelope,
    visit: &mut impl FnMut(Line),
) {
    clean(text);
    let (host, time) = (envelope.host.as_deref(), envelope.time);
    let own_length = text.len().saturating_sub(if goes_on { OVERLAP_BYTES } else { 0 });
    let mut start = 0;
    for end in memchr::memchr2_iter(b'\r', b'\n', text).chain([text.len()]) {
        let bytes = text[start..end].trim_ascii_end();
        if !bytes.is_empty() {
            visit(Line { number, bytes, own_length: own_length.saturating_sub(start), host, time });
        }
        start = end + 1;
    }
    text.drain(..own_length);
}
