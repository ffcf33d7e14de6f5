//! Undoes what terminals, loggers and mail do to the characters of a line.

use super::lanes;

pub const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;

/// Each escape sequence, and the character that it stands for.
const ESCAPES: [(&str, &str); 27] = [
    // These are from strings of JSON, Python and logfmt. `unescape` reads `\u001b` and `\x1b`.
    ("\\n", "\n"),
    ("\\r", "\r"),
    ("\\t", "\t"),
    ("\\\"", "\""),
    ("\\'", "'"),
    ("\\/", "/"),
    ("\\\\", ""),
    ("\\033", "\x1b"),
    // These are from rsyslog and `cat -v`.
    ("#033", "\x1b"),
    ("#012", "\n"),
    ("#011", "\t"),
    ("^[", "\x1b"),
    // These are quoted-printable. `=20` is not decoded, since that would corrupt `length=2097152`.
    ("=3D", "="),
    ("=1B", "\x1b"),
    ("=0A", "\n"),
    ("=0D", "\r"),
    ("=EF=BB=BF", ""),
    // These are from web pages and word processors.
    ("&#39;", "'"),
    ("&#x27;", "'"),
    ("&apos;", "'"),
    ("&quot;", "\""),
    ("&lt;", "<"),
    ("&gt;", ">"),
    ("&nbsp;", " "),
    ("\u{a0}", " "),
    ("\u{2019}", "'"),
    ("\u{feff}", ""),
];

pub fn clean(line: &mut Vec<u8>) {
    if lanes::positions(line, is_special).any(|at| is_escape(&line[at..])) {
        // Dropping the NUL bytes turns UTF-16 without a byte-order mark into ASCII.
        line.retain(|&byte| byte != 0);
        rewrite(line, |rest| lanes::positions(rest, is_special).next(), unescape);
    }
    rewrite(line, |rest| memchr::memchr(ESCAPE, rest), |rest| Some((terminal_code(rest)?, None)));
}

/// True at every control character that matters and at every one of [`ESCAPES`], and at little
/// else. It is asked at each byte of a log, so it has no branch and passes over `loss=0.69`.
#[inline(always)]
pub const fn is_special([byte, second, third]: [u8; 3]) -> bool {
    // In UTF-8, the boxes and blocks of a progress bar have a second byte from 0x94 to 0x97.
    (byte <= ESCAPE)
        | ((byte >= 0xc2) & (second & !3 != 0x94))
        | (byte == b'\\')
        | (byte == b'^')
        | (byte == b'&')
        | (byte == b'#')
        | ((byte == b'=') & (third.wrapping_sub(b'A') < 6))
}

/// For a first and for a second byte, a bit for each of [`ESCAPES`] that has it there.
static ESCAPES_WITH: [[u32; 256]; 2] = {
    let (mut rows, mut row) = ([[0; 256]; 2], 0);
    while row < ESCAPES.len() {
        let from = ESCAPES[row].0.as_bytes();
        rows[0][from[0] as usize] |= 1 << row;
        rows[1][from[1] as usize] |= 1 << row;
        row += 1;
    }
    rows
};

#[inline(always)]
pub fn is_escape(rest: &[u8]) -> bool {
    rest.starts_with(b"\0") || unescape(rest).is_some()
}

/// Rewrites `line` in place. At each position that `find` gives, `read` may return the number of
/// bytes to remove, and a byte to put there instead.
fn rewrite(
    line: &mut Vec<u8>,
    find: impl Fn(&[u8]) -> Option<usize>,
    read: impl Fn(&[u8]) -> Option<(usize, Option<u8>)>,
) {
    let (mut at, mut kept) = (0, 0);
    while let Some(plain) = find(&line[at..]) {
        if kept < at {
            line.copy_within(at..at + plain, kept);
        }
        (at, kept) = (at + plain, kept + plain);
        let (length, byte) = read(&line[at..]).unwrap_or((1, Some(line[at])));
        if let Some(byte) = byte {
            line[kept] = byte;
            kept += 1;
        }
        at += length;
    }
    if kept < at {
        line.drain(kept..at);
    }
}

#[inline(always)]
fn unescape(rest: &[u8]) -> Option<(usize, Option<u8>)> {
    let hex = |length: usize| {
        let code = u16::from_str_radix(str::from_utf8(rest.get(2..length)?).ok()?, 16).ok()?;
        let byte = if code == 0xfeff { None } else { Some(code.try_into().ok()?) };
        Some((length, byte))
    };
    match *rest {
        [b'\\', b'u', ..] => hex(6),
        [b'\\', b'x', ..] => hex(4),
        [first, second, ..] => {
            let rows = ESCAPES_WITH[0][usize::from(first)] & ESCAPES_WITH[1][usize::from(second)];
            let alike = ESCAPES.get(rows.trailing_zeros() as usize..)?;
            let (from, to) = alike.iter().find(|(from, _)| rest.starts_with(from.as_bytes()))?;
            // A string within a string doubles each backslash. Only the last one starts the escape.
            Some((if *from == "\\\\" { 1 } else { from.len() }, to.bytes().next()))
        }
        _ => None,
    }
}

/// The length of a colour, a change of character set or a window title (ECMA-48, 5.4 and 5.6).
#[inline]
pub fn terminal_code(code: &[u8]) -> Option<usize> {
    const LONGEST_TITLE: usize = 200;
    match code {
        [_, b'[', rest @ ..] => {
            let length = rest.iter().position(|byte| !(0x20..0x40).contains(byte))?;
            rest[length].is_ascii_alphabetic().then_some(length + 3)
        }
        [_, b'(', b'B', ..] => Some(3),
        [_, b']', rest @ ..] => {
            let mut title = rest.iter().take(LONGEST_TITLE).take_while(|&&it| it != b'\n');
            Some(title.position(|&it| it == BELL)? + 3)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_escape_is_skipped_at_any_place_in_a_line() {
        for escape in ESCAPES.iter().map(|(from, _)| *from).chain(["\0"]) {
            for (before, after) in itertools::iproduct!(0..140, 0..70) {
                let line = ["x".repeat(before), escape.into(), "x".repeat(after)].concat();
                let first = lanes::positions(line.as_bytes(), is_special).next();
                assert_eq!(first, Some(before), "{line}");
            }
        }
    }
}
