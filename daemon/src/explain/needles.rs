//! Finds the fixed texts of the known messages in a log.
//!
//! Nearly every line has none, so that case must be fast. An automaton waits for each byte before it
//! reads the next. Here the first bytes of each needle are hashed into a table, and the look-ups for
//! neighbouring positions can overlap in the processor.

use std::iter::zip;
use std::ops::Range;
use std::sync::LazyLock;

use super::known;
use super::messages::{Form, Message};

/// How many of a needle's first bytes are hashed. No needle may be shorter.
const HEAD_BYTES: usize = 6;
/// A head without its first or its last byte. Each head covers such a part at an odd position.
const PART_BYTES: usize = HEAD_BYTES - 1;
const HASH_BITS: u32 = 17;

/// How much of a needle a text has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    None,
    /// There is only the needle of an unlisted error.
    Unlisted,
    /// A line ends within a needle, after its head.
    Cut,
    Whole,
}

struct Needle {
    head: u64,
    bytes: &'static [u8],
    /// Its position in `known::ALL`.
    number: usize,
    is_listed: bool,
}

struct Index {
    /// By hash: whether it is that of some head or part.
    is_known: Box<[bool; 1 << HASH_BITS]>,
    /// By the hash of a head: where the needles with that hash begin in `needles`.
    first: Vec<u16>,
    /// Sorted by the hash of the head, and then the longest first.
    needles: Vec<Needle>,
    /// Whether some head has one byte right after another.
    has_pair: Vec<[bool; 256]>,
}

static INDEX: LazyLock<Index> = LazyLock::new(|| {
    let needle = |(number, message): (usize, &Message)| {
        let (bytes, is_listed) = (message.needle.as_bytes(), message.form != Form::Unlisted);
        Needle { head: head(word(bytes)), bytes, number, is_listed }
    };
    let mut needles: Vec<_> = known::ALL.iter().enumerate().map(needle).collect();
    needles.sort_by_key(|it| (hash(it.head, HEAD_BYTES), usize::MAX - it.bytes.len()));
    let mut is_known = Box::new([false; 1 << HASH_BITS]);
    let (mut first, mut has_pair) = (vec![u16::MAX; 1 << HASH_BITS], vec![[false; 256]; 256]);
    for (place, &Needle { head, bytes, .. }) in needles.iter().enumerate().rev() {
        first[hash(head, HEAD_BYTES)] = place as u16;
        for pair in bytes[..HEAD_BYTES].windows(2) {
            has_pair[usize::from(pair[0])][usize::from(pair[1])] = true;
        }
        for hash in [hash(head, HEAD_BYTES), hash(head, PART_BYTES), hash(head >> 8, PART_BYTES)] {
            is_known[hash] = true;
        }
    }
    Index { is_known, first, needles, has_pair }
});

/// The first eight bytes, or as many as there are.
fn word(text: &[u8]) -> u64 {
    let padded = || text.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
    text.first_chunk().map_or_else(padded, |&bytes| u64::from_le_bytes(bytes))
}

const fn head(word: u64) -> u64 {
    word & ((1 << (8 * HEAD_BYTES)) - 1)
}

/// Multiplies the first `bytes` of the word by 2^64 over the golden ratio.
const fn hash(word: u64, bytes: usize) -> usize {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15 << (64 - 8 * bytes)) >> (64 - HASH_BITS)) as usize
}

impl Index {
    /// The needles that begin as the word does.
    fn with_head(&self, word: u64) -> impl Iterator<Item = &Needle> {
        let wanted = hash(word, HEAD_BYTES);
        let rest =
            self.is_known[wanted].then(|| self.needles.get(usize::from(self.first[wanted])..));
        let alike = rest.flatten().unwrap_or_default().iter();
        let alike = alike.take_while(move |it| hash(it.head, HEAD_BYTES) == wanted);
        alike.filter(move |it| it.head == head(word))
    }

    /// Visits each position at which a needle's head stands, with that needle.
    fn for_each_head(&self, text: &[u8], mut visit: impl FnMut(usize, &Needle)) {
        const STEP: usize = 8;
        let mut look_up = |at: usize| {
            self.with_head(word(&text[at..])).for_each(|needle| visit(at, needle));
        };
        let mut at = 0;
        while let Some(bytes) = text[at..].first_chunk::<{ 2 * STEP }>() {
            let is_part = |from: usize| self.is_known[hash(word(&bytes[from..]), PART_BYTES)];
            if is_part(1) | is_part(3) | is_part(5) | is_part(7) {
                for part in (1..STEP).step_by(2).filter(|&from| is_part(from)) {
                    look_up(at + part - 1);
                    look_up(at + part);
                }
            }
            at += STEP;
        }
        (at..text.len().saturating_sub(HEAD_BYTES - 1)).for_each(look_up);
    }
}

/// Where each needle starts, and its position in `known::ALL`. The first to start comes first, and
/// of those that start together, the longest.
pub fn find(text: &[u8], starts: Range<usize>, most: usize) -> Vec<(usize, usize)> {
    let mut found = Vec::new();
    INDEX.for_each_head(text, |at, needle| {
        if found.len() < most && starts.contains(&at) && text[at..].starts_with(needle.bytes) {
            found.push((at, needle.number));
        }
    });
    found
}

/// The text may be several lines.
pub fn presence(text: &[u8]) -> Presence {
    let mut most = Presence::None;
    INDEX.for_each_head(text, |at, needle| {
        let rest = zip(&text[at + HEAD_BYTES..], &needle.bytes[HEAD_BYTES..]);
        let common = HEAD_BYTES + rest.take_while(|(have, want)| have == want).count();
        if common == needle.bytes.len() {
            most = most.max(if needle.is_listed { Presence::Whole } else { Presence::Unlisted });
        } else if needle.is_listed && may_go_on(&text[at + common..], &needle.bytes[common..]) {
            most = most.max(Presence::Cut);
        }
    });
    most
}

/// Whether `text` begins with the end of a line, and its next line may begin with the `missing` part.
fn may_go_on(text: &[u8], missing: &[u8]) -> bool {
    let next = text.iter().find(|byte| !matches!(byte, b' ' | b'\t'));
    let is_layout = |byte: &&u8| byte.is_ascii_whitespace() || **byte == b'>';
    let [have, want] = [text, missing].map(|it| it.iter().filter(move |byte| !is_layout(byte)));
    matches!(next, None | Some(b'\r' | b'\n')) && zip(want, have).all(|(want, have)| have == want)
}

pub fn has_needle(text: &[u8]) -> bool {
    presence(text) == Presence::Whole
}

/// Whether a needle may have its head broken between two lines, which join directly or by a space.
#[inline(always)]
pub fn may_span(left: &[u8], has_space: bool, right: &[u8]) -> bool {
    let (Some(&last), Some(&next)) = (left.last(), right.first()) else { return false };
    let index = &*INDEX;
    let joint = if has_space { b' ' } else { next };
    let is_in_a_head = index.has_pair[usize::from(last)][usize::from(joint)];
    let padded = || left.iter().fold(0, |word, &byte| word >> 8 | u64::from(byte) << 56);
    let before = left.last_chunk().map_or_else(padded, |&it| u64::from_le_bytes(it));
    let after = if has_space { word(right) << 8 | u64::from(b' ') } else { word(right) };
    let joined = u128::from(after) << 64 | u128::from(before);
    let head_with = |in_left: usize| (joined >> (64 - 8 * in_left)) as u64;
    let is_known = |in_left| index.is_known[hash(head_with(in_left), HEAD_BYTES)];
    // A needle may also begin with the space.
    let is_likely = (has_space && is_known(0))
        || (is_in_a_head && (1..HEAD_BYTES).fold(false, |any, in_left| any | is_known(in_left)));
    is_likely
        && (usize::from(!has_space)..HEAD_BYTES).any(|in_left| {
            let before_right = in_left + usize::from(has_space);
            let mut needles = index.with_head(head_with(in_left));
            needles.any(|it| zip(right, &it.bytes[before_right..]).all(|(a, b)| a == b))
        })
}
