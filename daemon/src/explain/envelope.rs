//! Takes a program's line out of the record that a logger or a mail program made of it.

use memchr::memmem;
use serde::Deserialize;

use super::needles::has_needle;
use super::stamp::{self, Stamp};

/// Docker's json-file driver splits a line at this length (`defaultBufSize` in its copier.go).
const DOCKER_PART_BYTES: usize = 16 << 10;
/// Quoted-printable breaks a line at 76 columns or a little before (RFC 2045, 6.7).
const SOFT_BREAK_COLUMNS: std::ops::RangeInclusive<usize> = 60..=77;

/// A record in JSON has one of these.
pub const MESSAGE_KEYS: [&[u8]; 2] = [b"\"log\"", b"\"MESSAGE\""];

#[derive(Default)]
pub struct Envelope {
    /// The host on which the line was written, according to the logger.
    pub host: Option<String>,
    pub time: Option<Stamp>,
    /// Whether the next record holds more of the same line.
    pub is_partial: bool,
}

/// Reduces `record` to the program's own text, and returns what the logger had added.
pub fn open(record: &mut Vec<u8>) -> Envelope {
    json(record).or_else(|| cri(record)).or_else(|| quoted_printable(record)).unwrap_or_default()
}

/// Whether a line without its end may be a record of the CRI, or of quoted-printable.
#[inline]
pub fn may_be_framed(line: &[u8]) -> bool {
    let is_soft_break = line.ends_with(b"=") && !line.ends_with(b"==");
    is_soft_break || line.ends_with(b"=20") || cri_fields(line).is_some()
}

/// Reads the records of Docker and of `journalctl -o json`. Other JSON is searched as plain text.
fn json(record: &mut Vec<u8>) -> Option<Envelope> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Message {
        Text(String),
        /// The journal's form for a message with control characters.
        Bytes(Vec<u8>),
    }
    #[derive(Deserialize)]
    struct Record {
        #[serde(alias = "MESSAGE")]
        log: Message,
        #[serde(rename = "_HOSTNAME")]
        host: Option<String>,
        #[serde(default, alias = "__REALTIME_TIMESTAMP")]
        time: serde_json::Value,
    }
    let object = &record[memchr::memchr(b'{', record)?..];
    MESSAGE_KEYS.iter().find_map(|key| memmem::find(object, key))?;
    // grep's `FILE:` may precede the object. If words do, the line is a message and not a record.
    if record[..record.len() - object.len()].contains(&b' ') {
        return None;
    }
    let Record { log, host, time } = serde_json::from_slice(object).ok()?;
    let message = match log {
        Message::Text(text) => text.into_bytes(),
        Message::Bytes(bytes) => bytes,
    };
    // If a known message is only in another field, this is a program's own JSON, and is kept whole.
    if !has_needle(&message) && has_needle(object) {
        return None;
    }
    *record = message;
    let is_partial = record.len() >= DOCKER_PART_BYTES && !record.ends_with(b"\n");
    Some(Envelope { host, time: time.as_str().and_then(stamp::of_record), is_partial })
}

/// Reads `TIME stderr F message`, or `P` for a partial line: see `parseCRILog` in Kubernetes.
fn cri(record: &mut Vec<u8>) -> Option<Envelope> {
    let (time, tag, message) = cri_fields(record)?;
    let is_partial = tag == b"P";
    let time = str::from_utf8(time).ok().and_then(stamp::of_record);
    *record = message.strip_suffix(b"\n").unwrap_or(message).to_vec();
    Some(Envelope { host: None, time, is_partial })
}

#[inline(always)]
fn cri_fields(record: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    record.get("2026-01-31".len()).filter(|&&byte| byte == b'T')?;
    let (time, rest) = record.split_at(memchr::memchr(b' ', record)?);
    let rest = rest.strip_prefix(b" stdout ").or(rest.strip_prefix(b" stderr "))?;
    let (tag, message) = rest.split_at_checked(1)?;
    matches!(tag, b"F" | b"P").then_some((time, tag, message.strip_prefix(b" ")?))
}

fn quoted_printable(record: &mut Vec<u8>) -> Option<Envelope> {
    let line = record.trim_ascii_end();
    let is_partial =
        SOFT_BREAK_COLUMNS.contains(&line.len()) && line.ends_with(b"=") && !line.ends_with(b"==");
    let length = line.len();
    if is_partial {
        record.truncate(length - 1);
    } else if line.ends_with(b"=20") && !line.ends_with(b"errno=20") {
        record.truncate(length - 3);
    }
    Some(Envelope { is_partial, ..Envelope::default() })
}
