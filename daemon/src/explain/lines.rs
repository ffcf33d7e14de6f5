//! Reads a log as plain lines, in constant memory.

use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;

use super::attachment::Attachment;
use super::clean::clean;
use super::envelope::{self, Envelope};
use super::read_ahead::ReadAhead;
use super::skim::{QuietLines, Skimmer};
use super::stamp::Stamp;
use crate::text::file_signature;

/// A line that is longer than this is visited in pieces.
const PIECE_BYTES: usize = 64 << 10;
/// Pieces overlap by more than the length of any message, so each message is whole in one piece.
const OVERLAP_BYTES: usize = 1 << 10;

pub struct Line<'a> {
    pub number: u64,
    pub bytes: &'a [u8],
    /// A message that starts at or after this offset is ignored, as the next piece repeats it.
    pub own_length: usize,
    /// The host that the logger's record names.
    pub host: Option<&'a str>,
    /// The time that the logger's record gives.
    pub time: Option<Stamp>,
}

pub enum Part<'a> {
    Line(Line<'a>),
    Quiet(QuietLines<'a>),
}

/// Opens a file or standard input, and refuses it if it is certainly not text. If it only seems to
/// be something else, the suspected format is returned too.
pub fn open(path: Option<&Path>) -> io::Result<(impl BufRead + use<>, Option<&'static str>)> {
    const SAMPLE_BYTES: u64 = 4096;
    let mut source: Box<dyn Read> = match path {
        Some(path) => Box::new(File::open(path)?),
        None if io::stdin().is_terminal() => {
            return Err(io::Error::other("it is a terminal: name a log, before --cluster"));
        }
        None => Box::new(io::stdin()),
    };
    let mut start = Vec::new();
    source.by_ref().take(SAMPLE_BYTES).read_to_end(&mut start)?;
    if let Some(format) = file_signature::of(&start) {
        return Err(io::Error::other(format!("it is {format}")));
    }
    let suspected = file_signature::suspected(&start);
    Ok((ReadAhead::new(start, source), suspected))
}

/// Visits each line as its program wrote it, with the number that `grep -n` gives it. Returns the
/// number of lines, and a note on the first line that could not be searched.
pub fn for_each(
    mut log: impl BufRead,
    mut visit: impl FnMut(Part),
) -> io::Result<(u64, Option<String>)> {
    let (mut lines, mut unsearched) = (0, None);
    let (mut attachment, mut skimmer) = (Attachment::default(), Skimmer::default());
    let bare = &Envelope::default();
    let (mut piece, mut text) = (Vec::new(), Vec::new());
    // `text` holds the start of an unfinished line, and `number` is that line's number.
    let (mut number, mut was_cut) = (0, false);
    loop {
        if !was_cut
            && text.is_empty()
            && !attachment.is_open()
            && let Some((bytes, skimmed)) =
                skimmer.skim(log.fill_buf()?, lines, |quiet| visit(Part::Quiet(quiet)))
        {
            log.consume(bytes);
            lines += skimmed;
            continue;
        }
        piece.clear();
        let read = log.by_ref().take(PIECE_BYTES as u64).read_until(b'\n', &mut piece)?;
        if read == 0 {
            attachment.close();
            emit(&mut attachment.decoded, false, lines, bare, &mut visit);
            emit(&mut text, false, number, bare, &mut visit);
            return Ok((lines, unsearched));
        }
        let is_cut = read == PIECE_BYTES && !piece.ends_with(b"\n");
        let starts_line = !std::mem::replace(&mut was_cut, is_cut);
        lines += u64::from(starts_line);

        let is_base64 = text.is_empty() && attachment.take(&piece);
        if unsearched.is_none() {
            let why = unsearchable(&piece).filter(|_| starts_line);
            let in_base64 =
                "it is compressed data in base64: decode it with base64 -d, and unpack that";
            let why = why.or(attachment.was_compressed.then_some(in_base64));
            unsearched = why.map(|why| format!("from line {lines} {why}"));
        }
        let decoded = &mut attachment.decoded;
        if !decoded.is_empty()
            && let Some(end) = memchr::memrchr(b'\n', decoded)
        {
            emit(&mut decoded.drain(..=end).collect(), false, lines, bare, &mut visit);
        }
        if decoded.len() > PIECE_BYTES {
            emit(decoded, true, lines, bare, &mut visit);
        }
        if is_base64 {
            continue;
        }

        let is_whole = starts_line && !is_cut;
        let envelope = if is_whole { envelope::open(&mut piece) } else { Envelope::default() };
        if text.is_empty() {
            number = lines;
            std::mem::swap(&mut text, &mut piece);
        } else {
            text.append(&mut piece);
        }
        let goes_on = is_cut || envelope.is_partial;
        if !goes_on || text.len() >= PIECE_BYTES {
            emit(&mut text, goes_on, number, &envelope, &mut visit);
        }
    }
}

#[inline(always)]
pub fn unsearchable(line: &[u8]) -> Option<&'static str> {
    match line.strip_prefix(b"begin ") {
        Some([b'0'..=b'7', b'0'..=b'7', b'0'..=b'7', b' ', name @ ..]) if !name.contains(&b' ') => {
            Some("it is uuencoded: decode it with uudecode")
        }
        _ => file_signature::is_compressed(line).then_some("it is compressed: unpack that part"),
    }
}

/// Visits `text` and empties it, except for the overlap if the line goes on. A carriage return
/// starts a new line, as it does on a terminal.
fn emit(
    text: &mut Vec<u8>,
    goes_on: bool,
    number: u64,
    envelope: &Envelope,
    visit: &mut impl FnMut(Part),
) {
    clean(text);
    let (host, time) = (envelope.host.as_deref(), envelope.time);
    let own_length = text.len().saturating_sub(if goes_on { OVERLAP_BYTES } else { 0 });
    let mut start = 0;
    let trimmed = text.trim_ascii_end();
    for end in memchr::memchr2_iter(b'\r', b'\n', trimmed).chain([trimmed.len()]) {
        let bytes = text[start..end].trim_ascii_end();
        if !bytes.is_empty() {
            let own_length = own_length.saturating_sub(start);
            visit(Part::Line(Line { number, bytes, own_length, host, time }));
        }
        start = end + 1;
    }
    if goes_on {
        text.drain(..own_length);
    } else {
        text.clear();
    }
}
