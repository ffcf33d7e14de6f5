//! Finds a known message in a line, and reads its details.

use super::lines::Line;
use super::meanings::{EMPTY_GID, GIDS_OF_TWO_KINDS, GPU_BUFFER};
use super::messages::{Death, Form, Level, Meaning, Message, Role, Stack, Step};
use super::origin::{device, hook_host, host, is_host_name, launcher_host, psm_host};
use super::search::{self, around_last};
use super::stamp::Stamp;
use super::{endpoint, known, needles, statuses};
use crate::report::Limit;

/// How far a message's prefix and details can be from its needle, the text that is searched for.
const REACH_BYTES: usize = 400;
/// At most this many matches are tried per line. A line with more is a listing, not an error.
const NEEDLES_PER_LINE: usize = 8;

/// Each error's name, its number on Linux, and glibc's description.
const ERRNOS: [(&str, u64, &str); 23] = [
    ("EPERM", 1, "Operation not permitted"),
    ("ENOENT", 2, "No such file or directory"),
    ("EIO", 5, "Input/output error"),
    ("EAGAIN", 11, "Resource temporarily unavailable"),
    ("ENOMEM", 12, "Cannot allocate memory"),
    ("EACCES", 13, "Permission denied"),
    ("EFAULT", 14, "Bad address"),
    ("EBUSY", 16, "Device or resource busy"),
    ("ENODEV", 19, "No such device"),
    ("EINVAL", 22, "Invalid argument"),
    ("EMFILE", 24, "Too many open files"),
    ("ENOSPC", 28, "No space left on device"),
    ("EPIPE", 32, "Broken pipe"),
    ("ENOSYS", 38, "Function not implemented"),
    ("ENODATA", 61, "No data available"),
    ("EOPNOTSUPP", 95, "Operation not supported"),
    ("EADDRNOTAVAIL", 99, "Cannot assign requested address"),
    ("ENETUNREACH", 101, "Network is unreachable"),
    ("ECONNABORTED", 103, "Software caused connection abort"),
    ("ECONNRESET", 104, "Connection reset by peer"),
    ("ETIMEDOUT", 110, "Connection timed out"),
    ("ECONNREFUSED", 111, "Connection refused"),
    ("EHOSTUNREACH", 113, "No route to host"),
];

/// One message, as one process printed it.
#[derive(Debug)]
pub struct Sighting {
    pub line: u64,
    pub text: String,
    /// The known message, with the stack, step and level adjusted to this line.
    pub message: Message,
    pub errno: Option<&'static str>,
    pub memlock: Option<Limit>,
    /// The bytes that were to be registered.
    pub length: Option<u64>,
    pub host: Option<String>,
    pub device: Option<String>,
    /// The time that a logger's record gives the line.
    pub logged_at: Option<Stamp>,
}

/// If `line` was joined from lines that seemed wrapped, `rejoined_at` is the offset of the line
/// being examined. Matches that begin before that offset are ignored.
pub fn recognise(line: &Line, rejoined_at: Option<usize>) -> Option<Sighting> {
    let (start, is_rejoined) = (rejoined_at.unwrap_or(0), rejoined_at.is_some());
    let hits = needles::find(line.bytes, start..line.own_length, NEEDLES_PER_LINE);
    let listed = hits.into_iter().filter(|&(_, number)| known::ALL[number].form != Form::Unlisted);
    let mut sightings =
        listed.filter_map(|(at, number)| read(line, known::ALL[number], at, is_rejoined));
    let first = sightings.next()?;
    // In `RuntimeError: CUDA out of memory`, the exception only carries the message.
    let is_carrier =
        first.message.meaning.is_some_and(|it| it.role == Role::Death(Death::Exception));
    is_carrier.then(|| sightings.next()).flatten().or(Some(first))
}

/// Finds an error in a line for which [`recognise`] has found no message.
pub fn unlisted(line: &Line) -> Option<Sighting> {
    const FAILURES: [&str; 7] =
        ["fail", "error", "unable", "invalid", "mismatch", "cannot", "duplicate"];
    let hits = needles::find(line.bytes, 0..line.own_length, NEEDLES_PER_LINE).into_iter();
    let mut hits = hits.map(|(at, number)| (at, known::ALL[number]));
    let (at, message) = hits.find(|(_, message)| message.form == Form::Unlisted)?;
    let mut sighting = read(line, message, at, false)?;
    let rest = String::from_utf8_lossy(&line.bytes[at..line.bytes.len().min(at + REACH_BYTES)]);
    let rest = rest.to_ascii_lowercase();
    FAILURES.iter().find(|word| rest.contains(*word))?;
    sighting.message.meaning =
        sighting.errno.and_then(known::unlisted::by_errno).or(message.meaning);
    if sighting.errno == Some("EMFILE") {
        sighting.message.level = Level::Error;
    }
    Some(sighting)
}

fn read(line: &Line, mut message: Message, at: usize, is_rejoined: bool) -> Option<Sighting> {
    let end = at + message.needle.len();
    let before = &line.bytes[at.saturating_sub(REACH_BYTES)..at];
    let after = &line.bytes[end..line.bytes.len().min(end + REACH_BYTES)];
    let [before, after] = &[before, after].map(String::from_utf8_lossy);
    let (before, after): (&str, &str) = (before, after);
    let text = [before, message.needle, after].concat();
    let end = message.with.strip_suffix('\n');
    if !end.map_or_else(|| text.contains(message.with), |end| text.ends_with(end)) {
        return None;
    }
    if message.unless.iter().any(|word| text.contains(word)) || is_traced_command(before) {
        return None;
    }
    let mut errno = errno(after);
    let (library, level) = library_and_level(before);
    let is_source_code =
        || ["== IBV_", "!= IBV_", "case IBV_", "[IBV_"].iter().any(|code| text.contains(code));
    match message.form {
        Form::Call if !call_failed(before, after, errno.is_some() && !is_rejoined) => return None,
        // libfabric writes `CALL: ERROR (NUMBER)`, and programs pass that on without its prefix.
        Form::Call if library.is_none() && after.starts_with(": ") && after.ends_with(')') => {
            message.stack = Stack::Libfabric;
        }
        Form::Completion | Form::Event if is_source_code() => return None,
        Form::Completion => message = statuses::completion(message, &text, before.len())?,
        Form::Event => message = statuses::event(message, &text[before.len()..])?,
        Form::Finding => message.level = finding_level(before, after)?,
        Form::Call | Form::Phrase | Form::Unlisted | Form::Help | Form::Fact(_) => {}
    }
    if message.stack == Stack::Application {
        message.stack = library.unwrap_or(message.stack);
    }
    if !message.at_any_log_level {
        message.level = message.level.max(level?);
    }
    let is_gpu = || ["cuda", "rocm", "HMEM"].iter().any(|word| after.contains(word));
    match message.step {
        Step::Mr if message.meaning.is_none() && is_gpu() => message = message.says(GPU_BUFFER),
        Step::Connect if message.form == Form::Call || message.meaning.is_none() => {
            // NVSHMEM prints the return value before the name of the call.
            errno = errno.or_else(|| errno_named(number_after(before, "non-zero status: ")?));
            message.meaning = from_gids(after).or(message.meaning);
        }
        _ => {}
    }
    let is_psm = message.stack == Stack::Psm || message.needle.starts_with("PSM3");
    let host = match message.step {
        _ if message.form == Form::Finding => hook_host(before),
        Step::Run => launcher_host(&text).or_else(|| host(before)),
        _ => is_psm.then(|| psm_host(&text)).flatten().or_else(|| host(before)),
    };
    Some(Sighting {
        line: line.number,
        message,
        errno,
        memlock: stated_memlock(&message, after).map(Limit::from_raw),
        length: ["length=", "size="].iter().find_map(|key| number_after(after, key)),
        host: host.or(line.host.filter(|name| is_host_name(name))).map(String::from),
        device: device(&text).map(String::from),
        logged_at: line.time,
        text: text.trim().into(),
    })
}

/// With `set -x`, a job's script prints the very words that it searches for.
fn is_traced_command(before: &str) -> bool {
    before.starts_with("+ ") || before.starts_with("++ ") || before.contains("+ grep ")
}

/// Reads `FAIL path_dead on n003: ` of `preflight`, and `WARN memlock_limited (node)` of `check`.
fn finding_level(before: &str, after: &str) -> Option<Level> {
    [" on ", ": ", " ("].iter().find(|next| after.starts_with(*next))?;
    if hook_host(before).is_some() {
        return Some(Level::Error);
    }
    let grades = [("FAIL ", Level::Error), ("WARN ", Level::Warning)];
    grades.into_iter().find(|(grade, _)| before.ends_with(grade)).map(|(_, level)| level)
}

/// What the local and the peer's GID prove, if the message gives them.
fn from_gids(text: &str) -> Option<Meaning> {
    match (endpoint::local_gid(text), endpoint::peer_gid(text)) {
        (Some(gid), _) | (_, Some(gid)) if gid.is_unspecified() => Some(EMPTY_GID),
        (Some(own), Some(peer)) if own.is_ipv4() != peer.is_ipv4() => Some(GIDS_OF_TWO_KINDS),
        _ => None,
    }
}

/// Reads the library and the log level from a line's prefix. Verbose levels give `None`, because
/// libraries probe for features and log the harmless refusals at those levels.
fn library_and_level(before: &str) -> (Option<Stack>, Option<Level>) {
    const MARKS: [(&str, Stack); 3] =
        [("UCX ", Stack::Ucx), ("NCCL ", Stack::Nccl), ("NVSHMEM ", Stack::Nvshmem)];
    const FILES: [(&str, Stack); 6] = [
        ("btl_openib", Stack::OpenMpi),
        ("modules/transport/", Stack::Nvshmem),
        ("rdma_context.cpp", Stack::Mooncake),
        ("rdma_endpoint.cpp", Stack::Mooncake),
        ("libfabric_rail.cpp", Stack::Nixl),
        ("cma event ", Stack::Rping),
    ];
    for (mark, stack) in MARKS {
        let rest = around_last(before, mark).map(|(_, rest)| rest);
        let level = match rest.and_then(|rest| rest.split_whitespace().next()) {
            Some("WARN") if stack == Stack::Ucx => Some(Level::Warning),
            Some("ATTN") => Some(Level::Warning),
            Some("ERROR" | "FATAL" | "WARN") => Some(Level::Error),
            Some("DIAG") => Some(Level::Context),
            Some("INFO" | "DEBUG" | "TRACE" | "REQ" | "DATA" | "ASYNC" | "FUNC" | "POLL") => None,
            _ => continue,
        };
        return (Some(stack), level);
    }
    if before.contains("libfabric:") {
        return (Some(Stack::Libfabric), before.contains("<warn>").then_some(Level::Error));
    }
    let file = FILES.iter().find(|(file, _)| before.contains(file));
    (file.map(|(_, stack)| *stack), (!is_glog_info(before)).then_some(Level::Error))
}

/// Matches `I0902 10:00:01.104586 111 file.cpp:271]`, as Mooncake and NIXL write it.
fn is_glog_info(before: &str) -> bool {
    let is_date = |date: &str| matches!(date.len(), 4 | 8) && date.parse::<u32>().is_ok();
    before.contains(".cpp:")
        && before.split([' ', ':']).any(|word| word.strip_prefix('I').is_some_and(is_date))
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
        // UCX writes `ibv_create_ah(...) for UD connect on mlx5_0 failed: `.
        || (arguments_end.is_some() && rest.contains(" on ") && rest.contains(" failed: "))
        || ERRNOS.iter().any(|(.., words)| rest.starts_with(words))
}

fn errno(text: &str) -> Option<&'static str> {
    let by_words = ERRNOS.iter().find(|(_, _, words)| text.contains(words));
    let by_number = || {
        let keys = ["errno=", "errno ", "errno: ", "with error=", "RC: -"];
        errno_named(keys.iter().find_map(|key| number_after(text, key))?)
    };
    by_words.map(|(name, ..)| *name).or_else(by_number)
}

fn errno_named(stated: u64) -> Option<&'static str> {
    ERRNOS.iter().find(|(_, number, _)| *number == stated).map(|(name, ..)| *name)
}

fn leading_number(text: &str) -> Option<u64> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

pub fn number_after(text: &str, key: &str) -> Option<u64> {
    leading_number(search::after(text, key)?)
}

fn stated_memlock(message: &Message, after: &str) -> Option<u64> {
    if message.needle.ends_with("RLIMIT_MEMLOCK is ") {
        return leading_number(after);
    }
    // The unit must follow the number, because a line that was cut short may have lost digits.
    let advice = search::after(after, "(ulimit -l)")?.split_once(" kbytes")?.0;
    Some(number_after(advice, "(current: ")?.saturating_mul(1024))
}

impl Sighting {
    pub const fn bare(line: u64, text: String, message: Message) -> Self {
        let (errno, memlock, length, logged_at) = (None, None, None, None);
        Self { line, text, message, errno, memlock, length, host: None, device: None, logged_at }
    }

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
            let known = known::ALL.iter().find(|known| function.starts_with(known.needle));
            self.message.step = known.map_or(self.message.step, |known| known.step);
        } else if let Some(limit) = field("Memlock limit:") {
            let unlimited = (limit == "unlimited").then_some(Limit::Unlimited);
            self.memlock = unlimited.or(leading_number(limit).map(Limit::from_raw));
            // Only the help text that Open MPI prints for ENOMEM has this field.
            self.errno = Some("ENOMEM");
            if self.message.step == Step::Init {
                self.message.step = Step::Mr;
            }
        }
        !text.contains("----------") && line.number < self.line + LONGEST_HELP_LINES
    }
}
