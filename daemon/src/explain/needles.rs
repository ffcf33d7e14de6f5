//! Finds the fixed texts of the known messages in a log.
//!
//! Nearly every line has none, so that case must be fast. An automaton waits for each byte before it
//! reads the next. Here only every fourth position is hashed and looked up, and neighbouring look-ups
//! can overlap in the processor.

use std::iter::zip;
use std::ops::Range;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::known;
use super::lanes::{self, LANES, Window};
use super::messages::{Form, Message};

/// A needle's head is this many of its first bytes.
const HEAD_BYTES: usize = 8;
const STRIDE: usize = 4;
/// Wherever a head stands, a part of this length lies within it at a position that is looked up.
const PART_BYTES: usize = HEAD_BYTES - STRIDE + 1;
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
    /// By the hash of a part: a bit for each of the `STRIDE` positions up to the part's own at which
    /// a head with that part would start.
    head_starts: Box<[u8; 1 << HASH_BITS]>,
    /// By the hash of a head: where the needles with that hash begin in `needles`.
    first: Vec<u16>,
    /// Sorted by the hash of the head, and then the longest first.
    needles: Vec<Needle>,
    /// By two bytes: a bit for each place at which some head has them.
    pair_places: Box<[[u8; 256]; 256]>,
    /// Each needle that is shorter than a head costs a search of its own, and cannot be wrapped.
    short: Vec<(Finder<'static>, Needle)>,
}

static INDEX: LazyLock<Index> = LazyLock::new(|| {
    let needle = |(number, message): (usize, &Message)| {
        let (bytes, is_listed) = (message.needle.as_bytes(), message.form != Form::Unlisted);
        Needle { head: word(bytes), bytes, number, is_listed }
    };
    let all = known::ALL.iter().enumerate().map(needle);
    let (short, mut needles): (Vec<_>, Vec<_>) = all.partition(|it| it.bytes.len() < HEAD_BYTES);
    needles.sort_by_key(|it| (hash(it.head, HEAD_BYTES), usize::MAX - it.bytes.len()));
    let mut head_starts = Box::new([0; 1 << HASH_BITS]);
    let (mut first, mut pair_places) = (vec![u16::MAX; 1 << HASH_BITS], Box::new([[0; 256]; 256]));
    for (position, &Needle { head, bytes, .. }) in needles.iter().enumerate().rev() {
        first[hash(head, HEAD_BYTES)] = position as u16;
        for (place, pair) in bytes[..HEAD_BYTES].windows(2).enumerate() {
            pair_places[usize::from(pair[0])][usize::from(pair[1])] |= 1 << place;
        }
        for offset in 0..STRIDE {
            head_starts[hash(head >> (8 * offset), PART_BYTES)] |= 1 << (STRIDE - 1 - offset);
        }
    }
    let short = short.into_iter().map(|it| (Finder::new(it.bytes), it)).collect();
    Index { head_starts, first, needles, pair_places, short }
});

/// The first eight bytes, or as many as there are.
fn word(text: &[u8]) -> u64 {
    let padded = || text.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
    text.first_chunk().map_or_else(padded, |&bytes| u64::from_le_bytes(bytes))
}

/// Multiplies the first `bytes` of the word by 2^64 over the golden ratio.
const fn hash(word: u64, bytes: usize) -> usize {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15 << (64 - 8 * bytes)) >> (64 - HASH_BITS)) as usize
}

impl Index {
    fn with_head(&self, head: u64) -> impl Iterator<Item = &Needle> {
        let wanted = hash(head, HEAD_BYTES);
        let rest = self.needles.get(usize::from(self.first[wanted])..).unwrap_or_default();
        let alike = rest.iter().take_while(move |it| hash(it.head, HEAD_BYTES) == wanted);
        alike.filter(move |it| it.head == head)
    }

    /// A bit for each position of the window at which a head may start.
    fn likely_starts(&self, window: &Window) -> u64 {
        (0..LANES / STRIDE).fold(0, |starts, step| {
            let part = word(&window[step * STRIDE + STRIDE - 1..]);
            starts | u64::from(self.head_starts[hash(part, PART_BYTES)]) << (step * STRIDE)
        })
    }

    /// Visits each needle whose head is in the text, with its position and how much of it is there.
    fn for_each_head(&self, text: &[u8], mut visit: impl FnMut(usize, &Needle, usize)) {
        for at in lanes::flagged(text, |window| self.likely_starts(window)) {
            let Some((&head, rest)) = text[at..].split_first_chunk() else { break };
            for needle in self.with_head(u64::from_le_bytes(head)) {
                let pairs = zip(rest, &needle.bytes[HEAD_BYTES..]);
                visit(at, needle, HEAD_BYTES + pairs.take_while(|(a, b)| a == b).count());
            }
        }
        for (finder, needle) in &self.short {
            finder.find_iter(text).for_each(|at| visit(at, needle, needle.bytes.len()));
        }
    }
}

/// Where each needle starts, and its position in `known::ALL`. The first to start comes first, and
/// of those that start together, the longest.
pub fn find(text: &[u8], starts: Range<usize>, most: usize) -> Vec<(usize, usize)> {
    let mut found = Vec::new();
    INDEX.for_each_head(text, |at, needle, common| {
        if common == needle.bytes.len() && starts.contains(&at) {
            found.push((at, needle.number));
        }
    });
    found.sort_by_key(|&(at, _)| at);
    found.truncate(most);
    found
}

/// The text may be several lines.
pub fn presence(text: &[u8]) -> Presence {
    let mut most = Presence::None;
    INDEX.for_each_head(text, |at, needle, common| {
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
    let (&[.., second_last, last], &[next, ..]) = (left, right) else { return false };
    let index = &*INDEX;
    let places = |a: u8, b: u8| index.pair_places[usize::from(a)][usize::from(b)];
    let of_right = |at: usize| right.get(at).copied().unwrap_or(0);
    let [joint, second, third] =
        if has_space { [b' ', next, of_right(1)] } else { [next, of_right(1), of_right(2)] };
    // A bit for each number of a head's bytes that may be in `left`. A pair that would lie
    // outside the head rules nothing out, and a needle may begin with the space.
    let splits = (places(last, joint) << 1 | u8::from(has_space))
        & (places(second_last, last) << 2 | 0b11)
        & (places(joint, second) | 0b1000_0000)
        & (places(second, third) >> 1 | 0b1100_0000);
    splits != 0 && spans_at(splits, left, has_space, right)
}

fn spans_at(splits: u8, left: &[u8], has_space: bool, right: &[u8]) -> bool {
    let after = if has_space { word(right) << 8 | u64::from(b' ') } else { word(right) };
    let padded = || left.iter().fold(0, |word, &byte| word >> 8 | u64::from(byte) << 56);
    let before = left.last_chunk().map_or_else(padded, |&it| u64::from_le_bytes(it));
    let joined = u128::from(after) << 64 | u128::from(before);
    let mut splits = (0..HEAD_BYTES).filter(|split| splits & 1 << split != 0);
    splits.any(|in_left| {
        let head = (joined >> (64 - 8 * in_left)) as u64;
        let before_right = in_left + usize::from(has_space);
        let mut needles = INDEX.with_head(head);
        needles.any(|it| zip(right, &it.bytes[before_right..]).all(|(a, b)| a == b))
    })
}
