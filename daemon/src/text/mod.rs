//! Formats text for people, and escapes untrusted text for terminals, logs, shells and HTML.

pub mod file;
pub mod file_signature;
pub mod html;
pub mod stdout;
pub mod table;
pub mod wrap;

use std::borrow::Cow;

/// Formats a number with its noun: `1 device`, `2 devices`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Makes text safe for a terminal, a log or a one-line answer, by escaping every character that
/// would move the cursor, end the line or reverse the writing direction.
pub fn printable(text: &str) -> Cow<'_, str> {
    let unsafe_to_print =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(unsafe_to_print) {
        return text.into();
    }
    let spelled =
        |c: char| if unsafe_to_print(c) { c.escape_default().collect() } else { String::from(c) };
    text.chars().map(spelled).collect()
}

/// Quotes text as one word of a shell command.
pub fn shell_word(text: &str) -> String {
    // Quoting fails only on NUL, which `printable` has already escaped.
    shlex::try_quote(&printable(text)).map_or_else(|_| "''".into(), Cow::into_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_text_stays_one_printable_line_and_one_shell_word() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}é"), "a\\u{1b}[2J\\nb\\u{202e}é");
        let hostile = "x'; $(reboot) `id` \"y\"";
        assert_eq!(shlex::split(&shell_word(hostile)), Some(vec![hostile.to_owned()]));
    }
}
