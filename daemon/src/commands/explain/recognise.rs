//! Finds a known message in a line, and reads its details.

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use super::lines::Line;
use super::messages::{self, Cause, Form, Level, Message, Stack, Step};
use super::origin::{device, host, is_host_name};
use crate::model::report::Limit;

/// How far a message's prefix and its details can be from its needle.
const REACH_BYTES: usize = 400;
/// A line that names more than this is a listing, and no message.
const NEEDLES_PER_LINE: usize = 8;

/// Name, number on Linux, and glibc's words.
const ERRNOS: [(&str, u64, &str); 16] = [
    ("EPERM", 1, "Operation not permitted"),
    ("ENOENT", 2, "No such file or directory"),
    ("EAGAIN", 11, "Resource temporarily unavailable"),
    ("ENOMEM", 12, "Cannot allocate memory"),
    ("EACCES", 13, "Permission denied"),
    ("EFAULT", 14, "Bad address"),
    ("ENODEV", 19, "No such device"),
    ("EINVAL", 22, "Invalid argument"),
    ("EMFILE", 24, "Too many open files"),
    ("ENOSPC", 28, "No space left on device"),
    ("ENOSYS", 38, "Function not implemented"),
    ("ENODATA", 61, "No data available"),
    ("EOPNOTSUPP", 95, "Operation not supported"),
    ("ENETUNREACH", 101, "Network is unreachable"),
    ("ETIMEDOUT", 110, "Connection timed out"),
    ("EHOSTUNREACH", 113, "No route to host"),
];

/// One message, as one process printed it.
#[derive(Debug)]
pub struct Sighting {
    pub line: u64,
    pub text: String,
    /// With the stack, step and level that this line gives it.
    pub message: Message,
    pub errno: Option<&'static str>,
    pub memlock: Option<Limit>,
    /// The bytes that were to be registered.
    pub length: Option<u64>,
    pub host: Option<String>,
    pub device: Option<String>,
}

static NEEDLES: LazyLock<AhoCorasick> = LazyLock::new(|| {
    let needles = messages::ALL.iter().map(|message| message.needle);
    let built = AhoCorasick::builder().kind(Some(AhoCorasickKind::DFA)).build(needles);
    built.expect("the needles are few and short")
});

pub fn has_needle(bytes: &[u8]) -> bool {
    NEEDLES.is_match(bytes)
}

pub fn recognise(line: &Line) -> Option<Sighting> {
    find(line, 0, false)
}

/// For lines that were joined on a guess. The needle must begin at `start` or later.
pub fn recognise_rejoined(line: &Line, start: usize) -> Option<Sighting> {
    find(line, start, true)
}

fn find(line: &Line, start: usize, is_rejoined: bool) -> Option<Sighting> {
    let hits = NEEDLES.find_overlapping_iter(line.bytes);
    let hits = hits.filter(|hit| (start..line.own_length).contains(&hit.start()));
    let mut hits: Vec<_> = hits.take(NEEDLES_PER_LINE).collect();
    hits.sort_by_key(|hit| (hit.start(), usize::MAX - hit.len()));
    hits.into_iter().find_map(|hit| {
        let before = &line.bytes[hit.start().saturating_sub(REACH_BYTES)..hit.start()];
        let after = &line.bytes[hit.end()..line.bytes.len().min(hit.end() + REACH_BYTES)];
        let [before, after] = [before, after].map(String::from_utf8_lossy);
        read(line, messages::ALL[hit.pattern()], &before, &after, is_rejoined)
    })
}

fn read(
    line: &Line,
    mut message: Message,
    before: &str,
    after: &str,
    is_rejoined: bool,
) -> Option<Sighting> {
    let text = format!("{before}{}{after}", message.needle);
    if !text.contains(message.with) {
        return None;
    }
    let errno = errno(after);
    let (signed_by, level) = signature(before);
    match message.form {
        Form::Call if !call_failed(before, after, errno.is_some() && !is_rejoined) => return None,
        // libfabric's own words, which programs pass on without its prefix.
        Form::Call if signed_by.is_none() && after.starts_with(": ") && after.ends_with(')') => {
            message.stack = Stack::Libfabric;
        }
        Form::Call => message.stack = signed_by.unwrap_or(message.stack),
        Form::Phrase | Form::Help => {}
    }
    // NCCL falls back to TCP with no more than an INFO line.
    if message.stack != Stack::Nccl || matches!(message.form, Form::Call) {
        message.level = message.level.max(level?);
    }
    if message.step == Step::Mr && message.cause == Cause::Undetermined && is_gpu(after) {
        message.cause = Cause::GpuMemory;
    }
    Some(Sighting {
        line: line.number,
        message,
        errno,
        memlock: stated_memlock(&message, after).map(Limit::from_raw),
        length: ["length=", "size="].iter().find_map(|key| number_after(after, key)),
        host: host(before).or(line.host.filter(|name| is_host_name(name))).map(String::from),
        device: device(&text).map(String::from),
        text: text.trim().into(),
    })
}

/// Who wrote the line, and how much its log level says. Libraries probe for features and log the
/// refusals when asked to be verbose: such a line has no level.
fn signature(before: &str) -> (Option<Stack>, Option<Level>) {
    let word_after = |mark| before.rsplit_once(mark)?.1.split_whitespace().next();
    if let Some(word) = word_after("UCX ") {
        let level = match word {
            "ERROR" | "FATAL" => Some(Level::Error),
            "WARN" => Some(Level::Warning),
            "DIAG" => Some(Level::Context),
            _ => None,
        };
        (Some(Stack::Ucx), level)
    } else if let Some(word) = word_after("NCCL ") {
        (Some(Stack::Nccl), (word == "WARN").then_some(Level::Error))
    } else if before.contains("libfabric:") {
        (Some(Stack::Libfabric), before.contains("<warn>").then_some(Level::Error))
    } else {
        (before.contains("btl_openib").then_some(Stack::OpenMpi), Some(Level::Error))
    }
}

/// Tells a report of a failure from a backtrace, a symbol table or quoted source code.
fn call_failed(before: &str, after: &str, has_errno: bool) -> bool {
    let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    if before.ends_with(is_name) || before.ends_with("(\"") || before.ends_with(", \"") {
        return false;
    }
    let rest = after.trim_start_matches(is_name);
    let arguments_end = rest.strip_prefix('(').and_then(|rest| rest.split_once(')'));
    let rest = arguments_end.map_or(rest, |(_, rest)| rest).trim_start_matches([' ', ':']);
    has_errno
        || rest.starts_with("failed")
        || ERRNOS.iter().any(|(.., words)| rest.starts_with(words))
}

fn errno(text: &str) -> Option<&'static str> {
    let by_words = ERRNOS.iter().find(|(_, _, words)| text.contains(words));
    let by_number = || {
        let keys = ["errno=", "errno ", "errno: ", "with error="];
        let stated = keys.iter().find_map(|key| number_after(text, key))?;
        ERRNOS.iter().find(|(_, number, _)| *number == stated)
    };
    by_words.or_else(by_number).map(|(name, ..)| *name)
}

fn is_gpu(text: &str) -> bool {
    ["cuda", "rocm", "HMEM"].iter().any(|word| text.contains(word))
}

fn leading_number(text: &str) -> Option<u64> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn number_after(text: &str, key: &str) -> Option<u64> {
    leading_number(text.split_once(key)?.1)
}

fn stated_memlock(message: &Message, after: &str) -> Option<u64> {
    if message.needle.ends_with("RLIMIT_MEMLOCK is ") {
        return leading_number(after);
    }
    // A line that was cut short may have lost digits too.
    let advice = after.split_once("(ulimit -l)")?.1.split_once(" kbytes")?.0;
    Some(number_after(advice, "(current: ")?.saturating_mul(1024))
}

impl Sighting {
    /// Takes in a later line of an Open MPI help text, and says whether the text goes on.
    pub fn read_help_line(&mut self, line: &Line) -> bool {
        const LONGEST_HELP_LINES: u64 = 40;
        let text = String::from_utf8_lossy(&line.bytes[..line.bytes.len().min(REACH_BYTES)]);
        let field = |label: &str| Some(text.split_once(label)?.1.trim());
        if let Some(host) = field("Local host:").filter(|host| is_host_name(host)) {
            self.host = Some(host.into());
        } else if let Some(name) = field("Device:").or(field("Local device:")).and_then(device) {
            self.device = Some(name.into());
        } else if let Some(error) = field("Error:") {
            self.errno = errno(error).or(self.errno);
        } else if let Some(function) = field("Function:") {
            let known = messages::ALL.iter().find(|known| function.starts_with(known.needle));
            self.message.step = known.map_or(self.message.step, |known| known.step);
        } else if let Some(limit) = field("Memlock limit:") {
            let unlimited = (limit == "unlimited").then_some(Limit::Unlimited);
            self.memlock = unlimited.or(leading_number(limit).map(Limit::from_raw));
            // Only the text about memory has this field, and it is printed for ENOMEM.
            self.errno = Some("ENOMEM");
            if self.message.step == Step::Init {
                self.message.step = Step::Mr;
            }
        }
        !text.contains("----------") && line.number < self.line + LONGEST_HELP_LINES
    }
}
