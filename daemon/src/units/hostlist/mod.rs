//! Hostlists, as `scontrol show hostnames` reads them (`hostlist_create` in hostlist.c):
//! `head,n[004-008,010]`, `rack[1-2]n[01-16]`.

mod fold;

pub use fold::fold;
use itertools::Itertools;

/// The most hosts that a list may expand to. The largest clusters have fewer nodes.
pub const MAX_HOSTS: u64 = 200_000;
/// The longest name accepted, which leaves room for the longest DNS name and a port.
const MAX_NAME_BYTES: usize = 260;
/// The most digits that a number in a range may have, so that it always fits a `u64`.
const MAX_DIGITS: usize = 18;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the hostlist names no host")]
    Empty,
    #[error("a '[' in the hostlist is not closed")]
    Unclosed,
    #[error("{0:?} cannot be part of a host's name")]
    Character(char),
    #[error("{0:?} in the hostlist is not a number or a rising range such as 004-008")]
    Range(String),
    #[error("the hostlist names more than {MAX_HOSTS} hosts")]
    TooMany,
    #[error("a name in the hostlist is longer than {MAX_NAME_BYTES} bytes")]
    NameTooLong,
}

/// A list of host names, stored as patterns and expanded on demand.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hostlist {
    patterns: Vec<Pattern>,
}

impl Hostlist {
    /// Commas and white space separate names. The numbers of a range are padded with zeros to the
    /// width of its first number.
    pub fn parse(text: &str) -> Result<Self, Error> {
        let is_separator = |c: char| c == ',' || c.is_whitespace();
        let mut patterns = Vec::new();
        let mut hosts = 0;
        let mut rest = text.trim_start_matches(is_separator);
        while !rest.is_empty() {
            let mut in_brackets = false;
            let end = rest.find(|c| {
                in_brackets = c == '[' || (in_brackets && c != ']');
                !in_brackets && is_separator(c)
            });
            let (word, after) = rest.split_at(end.unwrap_or(rest.len()));
            let pattern = Pattern::parse(word)?;
            hosts = pattern.count().saturating_add(hosts);
            if hosts > MAX_HOSTS {
                return Err(Error::TooMany);
            }
            patterns.push(pattern);
            rest = after.trim_start_matches(is_separator);
        }
        if patterns.is_empty() { Err(Error::Empty) } else { Ok(Self { patterns }) }
    }

    /// The names as listed, repeats included.
    pub fn iter(&self) -> impl Iterator<Item = String> {
        self.patterns.iter().flat_map(Pattern::names)
    }

    /// Ignores letter case, as DNS does.
    pub fn contains(&self, host: &str) -> bool {
        self.iter().any(|name| name.eq_ignore_ascii_case(host))
    }
}

/// One word of a hostlist, such as `rack[1-2]n[01-16]`, in which text and brackets alternate.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Pattern {
    brackets: Vec<Bracket>,
    suffix: String,
}

impl Pattern {
    fn parse(word: &str) -> Result<Self, Error> {
        let mut brackets = Vec::new();
        let mut longest = 0;
        let mut rest = word;
        while let Some((prefix, after)) = rest.split_once('[') {
            let (ranges, after) = after.split_once(']').ok_or(Error::Unclosed)?;
            let bracket = Bracket::parse(prefix, ranges)?;
            longest += bracket.longest();
            if longest > MAX_NAME_BYTES {
                return Err(Error::NameTooLong);
            }
            brackets.push(bracket);
            rest = after;
        }
        if longest + rest.len() > MAX_NAME_BYTES {
            return Err(Error::NameTooLong);
        }
        Ok(Self { brackets, suffix: literal(rest)? })
    }

    fn count(&self) -> u64 {
        self.brackets.iter().map(Bracket::count).fold(1, u64::saturating_mul)
    }

    /// Expands the pattern. The numbers in the last bracket change fastest.
    fn names(&self) -> impl Iterator<Item = String> {
        let choices: Vec<Vec<String>> = self.brackets.iter().map(Bracket::texts).collect();
        let count = self.count() as usize;
        (0..count).map(move |index| {
            let mut name = String::new();
            let mut period = count;
            for texts in &choices {
                period /= texts.len();
                name += &texts[index / period % texts.len()];
            }
            name + &self.suffix
        })
    }
}

/// Checks the text outside brackets. A colon is allowed so that a name can include a port.
fn literal(text: &str) -> Result<String, Error> {
    match text.chars().find(|&c| !c.is_ascii_alphanumeric() && !"-_.:".contains(c)) {
        Some(character) => Err(Error::Character(character)),
        None => Ok(text.into()),
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Bracket {
    prefix: String,
    ranges: Vec<Range>,
}

impl Bracket {
    fn parse(prefix: &str, ranges: &str) -> Result<Self, Error> {
        let range = |text: &str| {
            Range::parse(text).ok_or_else(|| Error::Range(text.chars().take(40).collect()))
        };
        Ok(Self { prefix: literal(prefix)?, ranges: ranges.split(',').map(range).try_collect()? })
    }

    fn count(&self) -> u64 {
        self.ranges.iter().map(|range| range.last - range.first + 1).fold(0, u64::saturating_add)
    }

    fn longest(&self) -> usize {
        let digits = self.ranges.iter().map(|range| range.text(range.last).len()).max();
        self.prefix.len() + digits.unwrap_or(0)
    }

    fn texts(&self) -> Vec<String> {
        let numbers = self.ranges.iter().flat_map(|r| (r.first..=r.last).map(|n| r.text(n)));
        numbers.map(|number| format!("{}{number}", self.prefix)).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Range {
    first: u64,
    last: u64,
    width: usize,
}

impl Range {
    fn parse(text: &str) -> Option<Self> {
        let number = |digits: &str| {
            let plain = digits.len() <= MAX_DIGITS && digits.bytes().all(|b| b.is_ascii_digit());
            digits.parse::<u64>().ok().filter(|_| plain)
        };
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range = Self { first: number(first)?, last: number(last)?, width: first.len() };
        (range.first <= range.last).then_some(range)
    }

    fn text(self, number: u64) -> String {
        format!("{number:0width$}", width = self.width)
    }
}

#[cfg(test)]
pub(crate) mod tests;
