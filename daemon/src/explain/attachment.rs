//! Decodes runs of base64 lines, such as a log that is attached to a mail.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::general_purpose::{GeneralPurpose, NO_PAD};

use super::lanes;
use crate::text::file_signature;

/// A shorter line is probably an ordinary word, and so cannot start a run of base64.
const SHORTEST_FIRST_LINE: usize = 16;
const DECODER: GeneralPurpose =
    GeneralPurpose::new(&STANDARD, NO_PAD.with_decode_allow_trailing_bits(true));

#[derive(Default)]
pub struct Attachment {
    is_open: bool,
    /// The last few characters, which do not yet make three bytes.
    undecoded: Vec<u8>,
    pub decoded: Vec<u8>,
    /// Whether a run held compressed data, which cannot be searched.
    pub was_compressed: bool,
}

fn is_digit(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/')
}

fn without_padding(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"==").or(line.strip_suffix(b"=")).unwrap_or(line)
}

#[inline]
pub fn may_start(line: &[u8]) -> bool {
    let line = line.trim_ascii_start();
    line.len() >= SHORTEST_FIRST_LINE
        && line.first_chunk().and_then(lanes::first_space).is_none()
        && without_padding(line.trim_ascii_end()).iter().all(is_digit)
}

impl Attachment {
    pub const fn is_open(&self) -> bool {
        self.is_open
    }

    /// Decodes the line if it is base64, and returns whether it was. Any other line ends the run.
    pub fn take(&mut self, line: &[u8]) -> bool {
        let line = line.trim_ascii();
        let digits = without_padding(line);
        let shortest = if self.is_open { 1 } else { SHORTEST_FIRST_LINE };
        if line.len() < shortest || !digits.iter().all(is_digit) {
            self.close();
            return false;
        }
        let start = self.decoded.len();
        self.undecoded.extend(digits);
        self.decode(self.undecoded.len() / 4 * 4);
        if !std::mem::replace(&mut self.is_open, true) {
            self.was_compressed |= file_signature::is_compressed(&self.decoded[start..]);
        }
        if digits.len() < line.len() {
            self.close();
        }
        true
    }

    pub fn close(&mut self) {
        if std::mem::take(&mut self.is_open) {
            self.decode(self.undecoded.len());
            self.decoded.push(b'\n');
        }
    }

    fn decode(&mut self, length: usize) {
        // Decoding fails only on a single leftover character, which does not make a byte anyway.
        self.decoded.extend(DECODER.decode(&self.undecoded[..length]).into_iter().flatten());
        self.undecoded.drain(..length);
    }
}
