//! A buffer that always holds a whole block for `skim`, until the log ends.
//!
//! `BufReader` refills only when it is empty, so the lines at each of its ends would be read in full.
//! A large one also begins 16 bytes into a page, and on some of AMD's processors the kernel copies
//! a file to such an address four times more slowly.

use std::io::{self, BufRead, Read};

use super::skim::BLOCK_BYTES;

const READ_BYTES: u64 = 128 << 10;

pub struct ReadAhead<R> {
    source: R,
    buffer: Vec<u8>,
    consumed: usize,
    has_ended: bool,
}

impl<R: Read> ReadAhead<R> {
    /// `start` is what has already been read from `source`.
    pub const fn new(start: Vec<u8>, source: R) -> Self {
        Self { source, buffer: start, consumed: 0, has_ended: false }
    }
}

impl<R: Read> BufRead for ReadAhead<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.buffer.len() - self.consumed < BLOCK_BYTES && !self.has_ended {
            self.buffer.drain(..std::mem::take(&mut self.consumed));
            let read = self.source.by_ref().take(READ_BYTES).read_to_end(&mut self.buffer)?;
            self.has_ended = (read as u64) < READ_BYTES;
        }
        Ok(&self.buffer[self.consumed..])
    }

    fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
    }
}

impl<R: Read> Read for ReadAhead<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let read = self.fill_buf()?.read(into)?;
        self.consume(read);
        Ok(read)
    }
}
