//! Passes quickly over blocks of lines in which no message can begin, which is most of any log.
//!
//! A block is searched whole, without taking its lines apart as `lines` does. Anything that `lines`
//! would decode, join or recognise makes the block be read in full, so skimming changes no result.

use std::ops::Range;

use memchr::memmem;

use super::clean::{ESCAPE, is_escape, is_special, terminal_code};
use super::lines::{Line, unsearchable};
use super::needles::{Presence, may_span, presence};
use super::rejoin::{LINES_BEHIND, runs_on, unquoted};
use super::{attachment, envelope, lanes};

pub const BLOCK_BYTES: usize = 16 << 10;
/// This many lines after a block with a message are read in full too, for Open MPI's help texts.
const LINES_AFTER_A_MESSAGE: u64 = 48;

/// Lines that have no message in them or near them.
pub struct QuietLines<'a> {
    /// It has no colours, and may go on after the last line.
    pub text: &'a [u8],
    lines: &'a [(u64, Range<usize>)],
}

impl QuietLines<'_> {
    pub fn iter(&self) -> impl Iterator<Item = Line<'_>> {
        self.lines.iter().map(|(number, range)| {
            let bytes = &self.text[range.clone()];
            Line { number: *number, bytes, own_length: bytes.len(), host: None, time: None }
        })
    }

    pub fn widest(&self) -> usize {
        self.lines.iter().map(|(_, range)| range.len()).max().unwrap_or(0)
    }
}

#[derive(Default)]
pub struct Skimmer {
    /// Nothing is skimmed until this many lines have been read.
    resumes_at: u64,
    /// It is empty if the block has no colours.
    without_colours: Vec<u8>,
    /// The number of each line of the block that is not empty, and its place without the colours.
    lines: Vec<(u64, Range<usize>)>,
}

impl Skimmer {
    /// Visits the first lines of `buffered`, if they are quiet. Returns their bytes and their number.
    pub fn skim(
        &mut self,
        buffered: &[u8],
        lines_read: u64,
        visit: impl FnOnce(QuietLines),
    ) -> Option<(usize, u64)> {
        (lines_read >= self.resumes_at).then_some(())?;
        let window = &buffered[..buffered.len().min(BLOCK_BYTES)];
        // A progress bar writes megabytes with carriage returns alone.
        let is_end = |&at: &usize| window[at] == b'\n' || window.get(at + 1) > Some(&b'\r');
        let mut ends = memchr::memrchr2_iter(b'\r', b'\n', window).filter(is_end);
        let block = &window[..=ends.next()?];
        // The last lines stay unread, since a message in the next block may need them.
        let skimmed = &block[..=ends.nth(LINES_BEHIND)?];
        let newlines = |bytes| memchr::memchr_iter(b'\n', bytes).count() as u64;
        let skimmed_lines = self.split(block, skimmed.len(), lines_read + 1);
        let text = if self.without_colours.is_empty() { block } else { &self.without_colours };
        let is_quiet = |_: &_| !has_record(text) && is_quiet(text, &mut self.lines);
        let Some(skimmed_lines) = skimmed_lines.filter(is_quiet) else {
            self.resumes_at = lines_read + newlines(block) + LINES_AFTER_A_MESSAGE;
            return None;
        };
        visit(QuietLines { text, lines: &self.lines[..skimmed_lines] });
        Some((skimmed.len(), newlines(skimmed)))
    }

    /// Finds the lines and takes out the colours, in one pass. Returns how many lines end before
    /// `boundary`, or nothing if the block has an escape.
    fn split(&mut self, block: &[u8], boundary: usize, mut number: u64) -> Option<usize> {
        self.lines.clear();
        self.without_colours.clear();
        // `copied` is a place in the block, and `start` one in the text without colours.
        let (mut copied, mut start, mut before_boundary) = (0, 0, 0);
        for at in lanes::positions(block, is_special) {
            match block[at] {
                // Only a window's title has these within it.
                b'\n' | b'\r' | ESCAPE if at < copied => {}
                byte @ (b'\n' | b'\r') => {
                    let end = self.without_colours.len() + at - copied;
                    if start < end {
                        self.lines.push((number, start..end));
                        before_boundary += usize::from(at < boundary);
                    }
                    number += u64::from(byte == b'\n');
                    start = end + 1;
                }
                ESCAPE => {
                    if let Some(length) = terminal_code(&block[at..]) {
                        if copied < at {
                            self.without_colours.extend(&block[copied..at]);
                        }
                        copied = at + length;
                    }
                }
                _ if is_escape(&block[at..]) => return None,
                _ => {}
            }
        }
        if copied > 0 {
            self.without_colours.extend(&block[copied..]);
        }
        Some(before_boundary)
    }
}

fn has_record(text: &[u8]) -> bool {
    memchr::memchr(b'{', text).is_some()
        && envelope::MESSAGE_KEYS.iter().any(|key| memmem::find(text, key).is_some())
}

/// Also trims the ends of the lines, as `lines` does.
fn is_quiet(text: &[u8], lines: &mut [(u64, Range<usize>)]) -> bool {
    if presence(text) != Presence::None {
        return false;
    }
    let mut last = &[][..];
    for (_, range) in lines {
        let line = text[range.clone()].trim_ascii_end();
        range.end = range.start + line.len();
        if line.is_empty() {
            continue;
        }
        let is_encoded = envelope::may_be_framed(line)
            || attachment::may_start(line)
            || unsearchable(line).is_some();
        if is_encoded || is_wrapped_in_a_needle(last, line) {
            return false;
        }
        last = line;
    }
    true
}

fn is_wrapped_in_a_needle(line: &[u8], next: &[u8]) -> bool {
    runs_on(line, next) && (may_span(line, true, unquoted(next)) || may_span(line, false, next))
}
