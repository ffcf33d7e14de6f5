//! Text for a terminal of 80 columns.

use std::borrow::Cow;

use textwrap::core::Word;
use textwrap::{WordSeparator, WordSplitter};

use crate::text::printable;

pub const COLUMNS: usize = 80;
/// Longer values are truncated. No real name, version or path is this long.
const LONGEST_VALUE_CHARS: usize = 300;
const WORD_ENDS: [char; 2] = [' ', ','];

/// Escapes and wraps a paragraph. Lines break only after a space or a comma, so a long hostlist
/// wraps and a path stays whole.
pub fn paragraph(first_indent: &str, indent: &str, text: &str) -> String {
    let options = at_width(COLUMNS).initial_indent(first_indent).subsequent_indent(indent);
    let text: String = printable(text).split_inclusive(WORD_ENDS).map(clipped).collect();
    textwrap::fill(&text, options) + "\n"
}

pub fn at_width(width: usize) -> textwrap::Options<'static> {
    fn words(line: &str) -> Box<dyn Iterator<Item = Word<'_>> + '_> {
        Box::new(line.split_inclusive(WORD_ENDS).map(Word::from))
    }
    textwrap::Options::new(width)
        .break_words(false)
        .word_splitter(WordSplitter::NoHyphenation)
        .word_separator(WordSeparator::Custom(words))
}

/// Truncates an implausibly long value, so that a damaged file cannot flood the screen.
pub fn clipped(value: &str) -> Cow<'_, str> {
    match value.char_indices().nth(LONGEST_VALUE_CHARS) {
        Some((end, _)) => format!("{}... ", &value[..end]).into(),
        None => value.into(),
    }
}
