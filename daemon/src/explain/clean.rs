//! Undoes what terminals, loggers and mail do to the characters of a line.

const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;

const SPELLINGS: [(&str, &str); 27] = [
    // Strings of JSON, Python and logfmt. `\u001b` and `\x1b` are read apart.
    ("\\n", "\n"),
    ("\\r", "\r"),
    ("\\t", "\t"),
    ("\\\"", "\""),
    ("\\'", "'"),
    ("\\/", "/"),
    ("\\\\", ""),
    ("\\033", "\x1b"),
    // rsyslog, and `cat -v`.
    ("#033", "\x1b"),
    ("#012", "\n"),
    ("#011", "\t"),
    ("^[", "\x1b"),
    // Quoted-printable. Codes of two digits are left, for `length=2097152` is far commoner.
    ("=3D", "="),
    ("=1B", "\x1b"),
    ("=0A", "\n"),
    ("=0D", "\r"),
    ("=EF=BB=BF", ""),
    // Web pages and word processors.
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
    // Dropping NUL makes ASCII of UTF-16 that has no byte-order mark.
    if memchr::memchr(0, line).is_some() {
        line.retain(|&byte| byte != 0);
    }
    rewrite(line, next_spelling, spelled);
    rewrite(line, |rest| memchr::memchr(ESCAPE, rest), |rest| Some((terminal_code(rest)?, None)));
}

/// Where one of the spellings may begin, by its first two bytes. Every byte of a log passes here.
fn next_spelling(text: &[u8]) -> Option<usize> {
    /// For each first byte, a bit for the low six bits of each second one.
    static SECONDS: [u64; 256] = {
        let (mut seconds, mut index) = ([0; 256], 0);
        while index < SPELLINGS.len() {
            let from = SPELLINGS[index].0.as_bytes();
            seconds[from[0] as usize] |= 1 << (from[1] % 64);
            index += 1;
        }
        seconds[b'\\' as usize] = u64::MAX;
        seconds
    };
    let seconds = |byte: u8| SECONDS[usize::from(byte)];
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

/// At each place that `find` gives, `read` may name a length, and a byte to take its place.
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

fn spelled(rest: &[u8]) -> Option<(usize, Option<u8>)> {
    let hex = |length: usize| {
        let code = u16::from_str_radix(str::from_utf8(rest.get(2..length)?).ok()?, 16).ok()?;
        if code == 0xfeff {
            Some((length, None))
        } else {
            Some((length, Some(code.try_into().ok()?)))
        }
    };
    match *rest {
        [b'\\', b'u', ..] => hex(6),
        [b'\\', b'x', ..] => hex(4),
        [first, second, ..] => {
            let fits =
                |from: &[u8]| from[1] == second && from[0] == first && rest.starts_with(from);
            let (from, to) = SPELLINGS.iter().find(|(from, _)| fits(from.as_bytes()))?;
            // A string within a string doubles each backslash. The last begins the escape.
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
