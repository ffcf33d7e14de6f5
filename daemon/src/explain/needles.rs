//! Finds the fixed texts of the known messages in a line.
//!
//! Nearly every line of a log has none, so that case must be fast. An automaton waits for each byte
//! before it reads the next. Here the first bytes of each needle are hashed into a table of bits,
//! and the look-ups for neighbouring positions of a line can overlap in the processor.

use std::sync::LazyLock;

use super::known;

/// How many of a needle's first bytes are hashed. No needle may be shorter.
pub const HEAD_BYTES: usize = 6;
const HASH_BITS: u32 = 18;

/// How much of a needle a line has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    None,
    /// The line ends within a needle, after its head.
    Cut,
    Whole,
}

struct Index {
    hashed_heads: Box<[u64; 1 << (HASH_BITS - 6)]>,
    /// Each needle's head and its position in `known::ALL`, sorted by head and then longest first.
    heads: Vec<(u64, usize)>,
}

static INDEX: LazyLock<Index> = LazyLock::new(|| {
    let needles = known::ALL.iter().map(|message| head(message.needle.as_bytes()));
    let mut heads: Vec<_> = needles.zip(0..).collect();
    heads
        .sort_by_key(|&(head, at): &(u64, usize)| (head, usize::MAX - known::ALL[at].needle.len()));
    let mut hashed_heads = Box::new([0; 1 << (HASH_BITS - 6)]);
    for bit in heads.iter().map(|&(head, _)| hash(head)) {
        hashed_heads[bit / 64] |= 1 << (bit % 64);
    }
    Index { hashed_heads, heads }
});

fn head(text: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..HEAD_BYTES].copy_from_slice(&text[..HEAD_BYTES]);
    u64::from_le_bytes(word)
}

/// Multiplies by 2^64 over the golden ratio. The shift drops whatever follows the head.
const fn hash(word: u64) -> usize {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15 << (64 - 8 * HEAD_BYTES)) >> (64 - HASH_BITS)) as usize
}

impl Index {
    fn may_have(&self, word: u64) -> bool {
        self.hashed_heads[hash(word) / 64] >> (hash(word) % 64) & 1 == 1
    }

    /// Visits each position at which a needle's head stands, with that needle's number.
    fn for_each_head(&self, text: &[u8], mut visit: impl FnMut(usize, usize)) {
        let mut look_up = |at: usize| {
            let wanted = head(&text[at..]);
            let first = self.heads.partition_point(|&(head, _)| head < wanted);
            let alike = self.heads[first..].iter().take_while(|&&(head, _)| head == wanted);
            alike.for_each(|&(_, number)| visit(at, number));
        };
        // Whole words are read where the text has them, since that takes one instruction.
        for (at, word) in text.windows(8).enumerate() {
            if self.may_have(u64::from_le_bytes(word.try_into().expect("a window has 8 bytes"))) {
                look_up(at);
            }
        }
        for at in text.len().saturating_sub(7)..text.len().saturating_sub(HEAD_BYTES - 1) {
            if self.may_have(head(&text[at..])) {
                look_up(at);
            }
        }
    }
}

/// Where each needle starts, and its position in `known::ALL`. The first to start comes first, and
/// of those that start together, the longest.
pub fn find(text: &[u8], starts: std::ops::Range<usize>, most: usize) -> Vec<(usize, usize)> {
    let mut found = Vec::new();
    INDEX.for_each_head(text, |at, number| {
        let is_wanted = found.len() < most && starts.contains(&at);
        if is_wanted && text[at..].starts_with(known::ALL[number].needle.as_bytes()) {
            found.push((at, number));
        }
    });
    found
}

pub fn presence(text: &[u8]) -> Presence {
    let mut most = Presence::None;
    INDEX.for_each_head(text, |at, number| {
        let (rest, needle) = (&text[at..], known::ALL[number].needle.as_bytes());
        if rest.starts_with(needle) {
            most = Presence::Whole;
        } else if needle.starts_with(rest) {
            most = most.max(Presence::Cut);
        }
    });
    most
}

pub fn has_needle(text: &[u8]) -> bool {
    presence(text) == Presence::Whole
}

/// Whether the head of a needle may begin in `left` or in `glue`, and end in `right`.
pub fn may_span(left: &[u8], glue: &[u8], right: &[u8]) -> bool {
    let mut joint = left[left.len().saturating_sub(HEAD_BYTES - 1)..].iter().chain(glue);
    let shift_in = |word: u64, &byte: &u8| word >> 8 | u64::from(byte) << (8 * (HEAD_BYTES - 1));
    let (index, mut word) = (&*INDEX, 0);
    let mut completes_a_head = |byte| {
        word = shift_in(word, byte);
        index.may_have(word)
    };
    joint.any(&mut completes_a_head) || right.iter().take(HEAD_BYTES - 1).any(completes_a_head)
}
