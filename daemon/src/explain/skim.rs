//! Passes quickly over blocks of lines in which no message can begin, which is most of any log.
//!
//! A block is searched whole, without taking its lines apart as `lines` does. Anything that `lines`
//! would decode, join or recognise makes the block be read in full, so skimming changes no result.

use std::ops::Range;

use memchr::memmem;

use super::clean::{may_have_escapes, strip_terminal_codes};
use super::lines::{Line, unsearchable};
use super::needles::{Presence, may_span, presence};
use super::rejoin::{LINES_BEHIND, unquoted};
use super::{attachment, envelope};

const BLOCK_BYTES: usize = 16 << 10;
/// This many lines after a block with a message are read in full too, for Open MPI's help texts.
const LINES_AFTER_A_MESSAGE: u64 = 48;

#[derive(Default)]
pub struct Skimmer {
    /// Nothing is skimmed until this many lines have been read.
    resumes_at: u64,
    without_colours: Vec<u8>,
    /// Each line of the block that is not blank, with the number of newlines before it.
    lines: Vec<(u64, Range<usize>)>,
}

impl Skimmer {
    /// Visits the first lines of `buffered`, if they are quiet. Returns their bytes and their number.
    pub fn skim(
        &mut self,
        buffered: &[u8],
        lines_read: u64,
        visit: &mut impl FnMut(Line),
    ) -> Option<(usize, u64)> {
        (lines_read >= self.resumes_at).then_some(())?;
        let window = &buffered[..buffered.len().min(BLOCK_BYTES)];
        let mut ends = memchr::memrchr_iter(b'\n', window);
        let block = &window[..=ends.next()?];
        // The last lines stay unread, since a message in the next block may need them.
        let skimmed_bytes = ends.nth(LINES_BEHIND)? + 1;
        let newlines = memchr::memchr_iter(b'\n', block).count() as u64;
        let mut text = block;
        if memchr::memchr(0x1b, block).is_some() {
            block.clone_into(&mut self.without_colours);
            strip_terminal_codes(&mut self.without_colours);
            text = &self.without_colours;
        }
        if may_have_escapes(block) || !is_quiet(text, &mut self.lines) {
            self.resumes_at = lines_read + newlines + LINES_AFTER_A_MESSAGE;
            return None;
        }
        let skimmed = newlines - (LINES_BEHIND as u64 + 1);
        for (before, range) in self.lines.iter().take_while(|(before, _)| *before < skimmed) {
            let (number, bytes) = (lines_read + before + 1, &text[range.clone()]);
            let (host, time) = (None, None);
            visit(Line { number, bytes, own_length: bytes.len(), host, time, is_quiet: true });
        }
        Some((skimmed_bytes, skimmed))
    }
}

fn is_quiet(text: &[u8], lines: &mut Vec<(u64, Range<usize>)>) -> bool {
    let is_record = memchr::memchr(b'{', text).is_some()
        && envelope::MESSAGE_KEYS.iter().any(|key| memmem::find(text, key).is_some());
    if is_record || presence(text) != Presence::None {
        return false;
    }
    lines.clear();
    let (mut start, mut newlines, mut last) = (0, 0, &[][..]);
    for end in memchr::memchr2_iter(b'\r', b'\n', text) {
        let line = text[start..end].trim_ascii_end();
        if !line.is_empty() {
            let is_encoded = envelope::may_be_framed(line)
                || attachment::may_start(line)
                || unsearchable(line).is_some();
            if is_encoded || may_span(last, true, unquoted(line)) || may_span(last, false, line) {
                return false;
            }
            lines.push((newlines, start..start + line.len()));
            last = line;
        }
        newlines += u64::from(text[end] == b'\n');
        start = end + 1;
    }
    true
}
