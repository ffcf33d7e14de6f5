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
    // Dropping the NUL bytes turns UTF-16 without a byte-order mark into ASCII.
    if memchr::memchr(0, line).is_some() {
        line.retain(|&byte| byte != 0);
    }
    rewrite(line, next_escape, unescape);
    rewrite(line, |rest| memchr::memchr(ESCAPE, rest), |rest| Some((terminal_code(rest)?, None)));
}

/// Finds where one of [`ESCAPES`] may begin, judging by its first two bytes. This looks at every
/// byte of a log, so it skips eight bytes at a time.
fn next_escape(text: &[u8]) -> Option<usize> {
    /// For each first byte, the set of possible second bytes, as bit number `byte % 64`.
    static SECOND_BYTES: [u64; 256] = {
        let (mut seconds, mut index) = ([0; 256], 0);
        while index < ESCAPES.len() {
            let from = ESCAPES[index].0.as_bytes();
            seconds[from[0] as usize] |= 1 << (from[1] % 64);
            index += 1;
        }
        seconds[b'\\' as usize] = u64::MAX;
        seconds
    };
    let seconds = |byte: u8| SECOND_BYTES[usize::from(byte)];
    let mut start = 0;
    loop {
        while let Some(&[a, b, c, d, e, f, g, h]) = text[start..].first_chunk()
            && (seconds(a) | seconds(b) | seconds(c) | seconds(d)) == 0
            && (seconds(e) | seconds(f) | seconds(g) | seconds(h)) == 0
        {
            start += 8;
        }
        let at = start + text[start..].iter().position(|&byte| seconds(byte) != 0)?;
        if seconds(text[at]) >> (text.get(at + 1)? % 64) & 1 == 1 {
            return Some(at);
        }
        start = at + 1;
    }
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
        line.copy_within(at..at + plain, kept);
        (at, kept) = (at + plain, kept + plain);
        let (length, byte) = read(&line[at..]).unwrap_or((1, Some(line[at])));
        if let Some(byte) = byte {
            line[kept] = byte;
            kept += 1;
        }
        at += length;
    }
    line.drain(kept..at);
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
            Some(rest.iter().take(LONGEST_TITLE).position(|&it| it == BELL)? + 3)
        }
        _ => None,
    }
}
