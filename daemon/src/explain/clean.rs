//! Undoes what terminals, loggers and mail do to the characters of a line.

const ESCAPE: u8 = 0x1b;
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
    if may_have_escapes(line) {
        // Dropping the NUL bytes turns UTF-16 without a byte-order mark into ASCII.
        line.retain(|&byte| byte != 0);
        rewrite(
            line,
            |rest| rest.iter().position(|&byte| STARTS_ESCAPE[usize::from(byte)]),
            unescape,
        );
    }
    strip_terminal_codes(line);
}

pub fn strip_terminal_codes(line: &mut Vec<u8>) {
    rewrite(line, |rest| memchr::memchr(ESCAPE, rest), |rest| Some((terminal_code(rest)?, None)));
}

static STARTS_ESCAPE: [bool; 256] = {
    let (mut starts, mut index) = ([false; 256], 0);
    while index < ESCAPES.len() {
        starts[ESCAPES[index].0.as_bytes()[0] as usize] = true;
        index += 1;
    }
    starts
};

/// Whether the line may have a NUL byte or one of [`ESCAPES`]. This looks at every byte of a log,
/// so it has no branch within a block, which lets the compiler use vector instructions.
pub fn may_have_escapes(line: &[u8]) -> bool {
    const BLOCK: usize = 64;
    let is_start = |[a, b, c]: [u8; 3]| {
        (a == 0)
            | (a == b'\\')
            | ((a == b'&') & (b != b' '))
            | ((a == b'^') & (b == b'['))
            | (a == 0xc2)
            | (a == 0xef)
            | ((a == 0xe2) & (b == 0x80))
            | ((a == b'#') & (b == b'0'))
            | ((a == b'=') & ((b & !3 == b'0') | (b == b'E')) & (c.wrapping_sub(b'A') < 6))
    };
    // This is true of every start, of little else, and takes a third of the time.
    let is_rare = |[a, _, c]: [u8; 3]| {
        (a.cast_signed() <= 0)
            | (a | 2 == b'^')
            | (a == b'&')
            | (a == b'#')
            | ((a == b'=') & (c.wrapping_sub(b'A') < 6))
    };
    fn any(block: &[u8; BLOCK + 2], test: impl Fn([u8; 3]) -> bool) -> bool {
        let three = |at: usize| [block[at], block[at + 1], block[at + 2]];
        (0..BLOCK).fold(0, |found, at| found | u8::from(test(three(at)))) != 0
    }
    let in_block = |block: &[u8; BLOCK + 2]| any(block, is_rare) && any(block, is_start);
    let Some(last @ &[.., y, z]) = line.last_chunk::<{ BLOCK + 2 }>() else { return true };
    let mut blocks = (0..line.len()).step_by(BLOCK).map_while(|at| line[at..].first_chunk());
    blocks.any(in_block) || in_block(last) || is_start([y, z, 1]) || z == 0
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
            let fits =
                |from: &[u8]| from[1] == second && from[0] == first && rest.starts_with(from);
            let (from, to) = ESCAPES.iter().find(|(from, _)| fits(from.as_bytes()))?;
            // A string within a string doubles each backslash. Only the last one starts the escape.
            Some((if *from == "\\\\" { 1 } else { from.len() }, to.bytes().next()))
        }
        _ => None,
    }
}

/// The length of a colour, a change of character set or a window title (ECMA-48, 5.4 and 5.6).
fn terminal_code(code: &[u8]) -> Option<usize> {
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
                assert!(may_have_escapes(line.as_bytes()), "{line}");
            }
        }
    }
}
