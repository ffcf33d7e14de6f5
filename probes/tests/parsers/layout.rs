//! Generates variations of spacing and comments that pam_limits, Slurm and sshd all ignore.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

#[derive(Clone, Debug)]
pub struct Layout {
    /// Blank lines and comments.
    above: Vec<&'static str>,
    indent: &'static str,
    pub gap: &'static str,
    pub tail: &'static str,
    pub end: &'static str,
    capitals: u64,
}

prop_compose! {
    /// `decoy` is a comment that would change the result if it were read.
    pub fn layout(decoy: &'static str)(
        above in vec(select(vec!["", " \t", "#", "  # it's \"é", decoy]), 0..3),
        indent in select(&["", "  ", "\t"][..]),
        gap in select(&[" ", "\t", " \t  "][..]),
        tail in select(vec!["", " \t", " # it's why", decoy]),
        end in select(&["\n", "\r\n"][..]),
        capitals in any::<u64>(),
    ) -> Layout {
        Layout { above, indent, gap, tail, end, capitals }
    }
}

impl Layout {
    pub fn any_case(&self, word: &str) -> String {
        let cased = |(index, c): (usize, char)| match self.capitals >> (index % 64) & 1 {
            0 => c.to_ascii_lowercase(),
            _ => c.to_ascii_uppercase(),
        };
        word.chars().enumerate().map(cased).collect()
    }

    /// Adds `line` to `text`, and returns its number.
    pub fn write(&self, text: &mut String, line: &str) -> u32 {
        text.extend(self.above.iter().flat_map(|line| [line, self.end]));
        let number = text.lines().count() as u32 + 1;
        text.extend([self.indent, line, self.tail, self.end]);
        number
    }
}

/// Generates text that mixes `words` at random with characters that tend to break parsers.
pub fn jumble(words: &'static [&'static str]) -> impl Strategy<Value = String> {
    let piece = prop_oneof![
        4 => select(words).prop_map(String::from),
        2 => "[ \n]",
        1 => r#"[\x00\r\t#\\"'=:*0-9é\u{a0}]"#,
    ];
    vec(piece, 0..30).prop_map(|pieces| pieces.concat())
}
