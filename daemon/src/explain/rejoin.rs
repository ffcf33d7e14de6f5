//! Recognises messages that a mail program or a terminal has wrapped over several lines.
//!
//! Each line is read alone first. Its neighbours are joined to it only if they look like its
//! continuation, and the joined text is used only if it gives more details.

use std::collections::VecDeque;

use super::lanes;
use super::lines::Line;
use super::messages::Stack;
use super::needles::{Presence, has_needle, may_span, presence};
use super::recognise::{Sighting, recognise, unlisted};
use super::skim::QuietLines;
use super::stamp::Stamp;

/// Text is assumed to be wrapped at a width between these two.
const NARROWEST: usize = 40;
const WIDEST: usize = 300;
/// How many lines a wrapped message can have before and after the phrase that identifies it.
pub const LINES_BEHIND: usize = 3;
const LINES_AHEAD: usize = 6;
const LONGEST_NEEDLE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Break {
    /// A mail program breaks a line at a space.
    BetweenWords,
    /// A terminal breaks a line at its last column, even within a word.
    AtColumn,
}

struct BufferedLine {
    number: u64,
    bytes: Vec<u8>,
    host: Option<String>,
    time: Option<Stamp>,
    presence: Presence,
}

impl BufferedLine {
    fn has_needle(&self) -> bool {
        self.presence == Presence::Whole
    }

    fn line(&self) -> Line<'_> {
        let (number, host) = (self.number, self.host.as_deref());
        Line { number, bytes: &self.bytes, own_length: self.bytes.len(), host, time: self.time }
    }
}

/// Buffers a few lines, as long as each may be continued by the next.
#[derive(Default)]
pub struct Rejoiner {
    /// The last visited lines in which no message began. They may hold the next message's prefix.
    behind: Vec<BufferedLine>,
    waiting: VecDeque<BufferedLine>,
    widest_seen: usize,
}

impl Rejoiner {
    pub fn pass_over(&mut self, quiet: &QuietLines) {
        self.widest_seen = self.widest_seen.max(quiet.widest());
    }

    /// `visit` gets every line, in order, with the message that begins in it.
    pub fn push(&mut self, line: Line, visit: &mut impl FnMut(&Line, Option<Sighting>)) {
        let Line { number, bytes, own_length, host, time } = line;
        self.widest_seen = self.widest_seen.max(bytes.len());
        let is_short = bytes.len() <= WIDEST.min(own_length);
        let goes_on =
            |last: &BufferedLine| number <= last.number + 1 && runs_on(&last.bytes, bytes);
        if !is_short || !self.waiting.back().is_some_and(goes_on) {
            self.finish(visit);
        }
        if !is_short {
            return visit(&line, recognise(&line, None).or_else(|| unlisted(&line)));
        }
        self.waiting.push_back(BufferedLine {
            number,
            bytes: bytes.into(),
            host: host.map(String::from),
            time,
            presence: presence(bytes),
        });
        if self.waiting.len() > LINES_AHEAD {
            self.pass_on(visit);
        }
    }

    pub fn finish(&mut self, visit: &mut impl FnMut(&Line, Option<Sighting>)) {
        while !self.waiting.is_empty() {
            self.pass_on(visit);
        }
        self.behind.clear();
    }

    fn pass_on(&mut self, visit: &mut impl FnMut(&Line, Option<Sighting>)) {
        let Some(held) = self.waiting.pop_front() else { return };
        let sighting = self.sighting(&held);
        let found = sighting.is_some();
        let line = held.line();
        let has_any_needle = held.presence != Presence::None;
        visit(&line, sighting.or_else(|| has_any_needle.then(|| unlisted(&line))?));
        self.behind.push(held);
        let kept = if found { 0 } else { LINES_BEHIND };
        self.behind.drain(..self.behind.len().saturating_sub(kept));
    }

    fn sighting(&self, held: &BufferedLine) -> Option<Sighting> {
        if !held.has_needle() && !self.starts_a_needle(held) {
            return None;
        }
        let opens = |it: &BufferedLine| opens_message(first_word(&it.bytes));
        let prefix = &self.behind[self.behind.iter().rposition(opens).unwrap_or(0)..];
        let prefix = if opens(held) { &[] } else { prefix };
        let mut best = held.has_needle().then(|| recognise(&held.line(), None)).flatten();
        // A line that already matches alone is taken as wrapped only if it fills the widest width.
        let width = if best.is_some() { self.widest_seen } else { 0 };
        let lacks_host = best.as_ref().is_none_or(|alone| alone.host.is_none());
        let details = |Sighting { errno, memlock, host, .. }: &Sighting| {
            u8::from(errno.is_some()) + u8::from(memlock.is_some()) + u8::from(host.is_some())
        };
        for how in [Break::BetweenWords, Break::AtColumn] {
            for behind in [&[][..], prefix].into_iter().take(1 + usize::from(lacks_host)) {
                let Some((text, start)) = self.joined(behind, held, how, width) else { continue };
                // The `+ 1` covers the space after `held`, because a needle may begin with a space.
                let line =
                    Line { bytes: &text, own_length: start + held.bytes.len() + 1, ..held.line() };
                let joined = recognise(&line, Some(start))
                    .filter(|joined| behind.is_empty() || needs_its_prefix(joined));
                if joined.as_ref().map(details) > best.as_ref().map(details) {
                    best = joined;
                }
            }
        }
        best
    }

    /// Whether the phrase of a known message may begin in `held` and end in a later line.
    fn starts_a_needle(&self, held: &BufferedLine) -> bool {
        let next = self.waiting.front().filter(|next| !matches!(next.bytes[0], b'[' | b'#'));
        let Some(next) = next else { return false };
        let may_fill_a_terminal = held.bytes.len() >= next.bytes.len();
        let has_its_head = held.presence == Presence::Cut
            || may_span(&held.bytes, true, unquoted(&next.bytes))
            || (may_fill_a_terminal && may_span(&held.bytes, false, &next.bytes));
        if !has_its_head {
            return false;
        }
        let end = &held.bytes[held.bytes.len().saturating_sub(LONGEST_NEEDLE)..];
        let spans = |glue: &[u8], strip: fn(&[u8]) -> &[u8]| {
            let limit = end.len() + LONGEST_NEEDLE;
            let mut text = Vec::with_capacity(limit + 1);
            text.extend(end);
            for line in self.waiting.iter().take(2).map(|it| strip(&it.bytes)) {
                text.extend(glue);
                text.extend(&line[..line.len().min(limit.saturating_sub(text.len()))]);
            }
            has_needle(&text)
        };
        spans(b" ", unquoted) || (may_fill_a_terminal && spans(b"", |line| line))
    }

    /// Joins `held` with its neighbours. Returns the text and the offset of `held` in it, or `None`
    /// if no line could be joined.
    fn joined(
        &self,
        behind: &[BufferedLine],
        held: &BufferedLine,
        how: Break,
        width: usize,
    ) -> Option<(Vec<u8>, usize)> {
        // The rest of a broken needle may be a needle itself, as in `signal 9 (Killed)`.
        let is_rest = |at| at == 0 && !held.has_needle();
        let ahead = self.waiting.iter().enumerate();
        let ahead =
            ahead.take_while(|&(at, next)| !next.has_needle() || is_rest(at)).map(|it| it.1);
        let mut lines = behind.iter().chain([held]).chain(ahead).map(|it| &it.bytes[..]);
        let column = lines.clone().take(behind.len() + 2).map(<[u8]>::len).fold(width, usize::max);
        let mut last = lines.next()?;
        let (mut text, mut start, mut joins) = (Vec::new(), 0, 0);
        for next in lines {
            let (glue, rest) = match how {
                Break::BetweenWords if is_full(last, next, width) => (1, unquoted(next)),
                // Spaces at the end of a line have been trimmed.
                Break::AtColumn if (column.saturating_sub(2)..=column).contains(&last.len()) => {
                    (column - last.len(), next)
                }
                _ => break,
            };
            let word_start = last.rsplit(|&byte| byte == b' ').next().filter(|_| glue == 0);
            let word = [word_start.unwrap_or_default(), first_word(rest)].concat();
            let is_within_needle =
                has_needle(&word) || (joins == behind.len() && !held.has_needle());
            if joins >= behind.len() && opens_message(&word) && !is_within_needle {
                break;
            }
            if joins == 0 {
                text.extend(last);
            }
            text.resize(text.len() + glue, b' ');
            joins += 1;
            if joins == behind.len() {
                start = text.len();
            }
            text.extend(rest);
            last = next;
        }
        (joins >= behind.len().max(1)).then_some((text, start))
    }
}

/// Whether `line` is long enough to have been wrapped before `next`.
#[inline]
pub fn runs_on(line: &[u8], next: &[u8]) -> bool {
    is_full(line, next, NARROWEST.max(next.len()))
}

/// Whether the next line's first word would not have fitted on this one.
#[inline]
fn is_full(line: &[u8], next: &[u8], width: usize) -> bool {
    line.len() + 1 >= width || line.len() + 1 + first_word(next).len() >= width
}

pub fn unquoted(line: &[u8]) -> &[u8] {
    &line[line.iter().take_while(|byte| matches!(byte, b'>' | b' ' | b'\t')).count()..]
}

#[inline]
fn first_word(line: &[u8]) -> &[u8] {
    let line = unquoted(line);
    let end = line.first_chunk().and_then(lanes::first_space);
    &line[..end.or_else(|| memchr::memchr(b' ', line)).unwrap_or(line.len())]
}

/// Whether a word looks like the start of a new message: `[rank3]`, `#4`, `malloc:`, `n1:77:78`.
fn opens_message(word: &[u8]) -> bool {
    const WITHIN_MESSAGES: [&[u8]; 11] = [
        b"failed:",
        b"rror:",
        b"errno:",
        b"):",
        b">:",
        b"status:",
        b"event:",
        b"RC:",
        b"_nic:",
        b"(opcode:",
        b"NET/IB:",
    ];
    match word {
        [b'[' | b'#', ..] => true,
        [b'(', ..] | [b':'] => false,
        _ if word.contains(&b'=') => false,
        [.., b':'] => !WITHIN_MESSAGES.iter().any(|end| word.ends_with(end)),
        _ => word.iter().filter(|&&byte| byte == b':').count() > 1,
    }
}

/// Whether earlier lines may be joined to this message. UCX and NCCL print the host before it, and
/// some messages need words before their needle. Others would only pick up unrelated text.
fn needs_its_prefix(sighting: &Sighting) -> bool {
    let signatures = ["UCX ", "NCCL "].map(|mark| sighting.text.matches(mark).count());
    match sighting.message.stack {
        Stack::Ucx | Stack::Nccl => signatures.iter().sum::<usize>() <= 1,
        _ => !sighting.message.with.is_empty() && sighting.host.is_none(),
    }
}
