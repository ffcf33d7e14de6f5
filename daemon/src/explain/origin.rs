//! Finds the host and the device that a line names.

use super::known::host_by_scheduler;
use super::search::{after, after_any, around_last};

const SOURCE_SUFFIXES: [&str; 15] =
    ["c", "cc", "cpp", "cxx", "cu", "cuh", "h", "hpp", "inl", "py", "rs", "go", "sh", "f90", "F90"];
/// The kernel's IB_DEVICE_NAME_MAX, without the terminating NUL.
const LONGEST_DEVICE: usize = 63;
/// Words that look like a host name, alone or with a number: `rank3: `, `[cuda:0]`, `eth0:`.
const OTHER_LABELS: [&str; 25] = [
    "libfabric",
    "pid",
    "tid",
    "rank",
    "line",
    "task",
    "thread",
    "process",
    "step",
    "epoch",
    "iter",
    "error",
    "errno",
    "warning",
    "info",
    "debug",
    "cuda",
    "device",
    "python",
    "psm",
    "eth",
    "ib",
    "bond",
    "default",
    "localhost",
];
const LOG_SUFFIXES: [&str; 10] =
    ["out", "err", "log", "txt", "json", "gz", "stdout", "stderr", "output", "error"];

pub fn is_host_name(name: &str) -> bool {
    name.len() <= 253
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        && name.chars().any(|c| c.is_ascii_alphabetic() && c != 'T')
        && !name.rsplit_once('.').is_some_and(|(_, suffix)| SOURCE_SUFFIXES.contains(&suffix))
        && !is_log_name(name)
        && !is_time(name)
        && !is_device_name(name)
        && !is_other_label(name)
}

/// Matches `0.260s`, `1h02m`, `20260131T100000Z`, and addresses such as `0x7f00`.
fn is_time(name: &str) -> bool {
    name.starts_with("0x")
        || (name.starts_with(|c: char| c.is_ascii_digit())
            && name.split(|c: char| !c.is_ascii_alphabetic()).all(|unit| {
                ["", "h", "m", "s", "ms", "us", "ns", "min", "sec", "T", "Z"].contains(&unit)
            }))
}

fn is_other_label(name: &str) -> bool {
    let word = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.' || c == '-');
    OTHER_LABELS.iter().any(|label| word.eq_ignore_ascii_case(label))
}

/// Drops the domain and lowers the case, because logs and reports may spell a host differently.
pub fn short_name(host: &str) -> String {
    host.split('.').next().unwrap_or(host).to_ascii_lowercase()
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Matches `job.out`, `job.log.1`, or the `job.o4711` of Grid Engine and PBS.
fn is_log_name(name: &str) -> bool {
    let suffix = name.split('.').skip(1).filter(|part| !is_number(part)).last();
    suffix.is_some_and(|it| {
        LOG_SUFFIXES.contains(&it)
            || it.strip_prefix(['o', 'e']).is_some_and(|id| id.len() > 2 && is_number(id))
    })
}

/// Finds the host in `before`, which is the line up to the message. The name that the program
/// prints is preferred, then pdsh's `n004: `, and then the name from syslog or the journal.
pub fn host(before: &str) -> Option<&str> {
    let before = without_greps_label(before.trim_start_matches(['>', ' ']));
    let before = before.strip_prefix("MESSAGE=").unwrap_or(before);
    let (logged_by, message) = syslog(before).unzip();
    // Only the text before the log level is searched, as the rest may name a peer or a device.
    let prefix = ["NCCL WARN", "NCCL ATTN", "NCCL INFO", " UCX "]
        .iter()
        .find_map(|mark| around_last(before, mark));
    let prefix = prefix.map_or(before, |(prefix, _)| prefix);
    let mut words = prefix.rsplit([' ', '\t', ']', '>', '"', '\'']);
    let in_word = |word| {
        let (outside, inside) = str::rsplit_once(word, '[').unzip();
        let bracketed = inside.and_then(|inside| host_before_process(inside, true));
        bracketed.or_else(|| host_before_process(outside.unwrap_or(word), false))
    };
    let label = || {
        let (name, _) = message.unwrap_or(before).split_once(": ")?;
        (is_host_name(name) && name.contains(char::is_numeric)).then_some(name)
    };
    words.find_map(in_word).or_else(label).or(logged_by)
}

/// Drops `FILE:`, `FILE:12:` or `12:`, and the `FILE-12-` of a line of context.
fn without_greps_label(line: &str) -> &str {
    fn without_number(text: &str, separator: char) -> Option<&str> {
        text.split_once(separator).filter(|(number, _)| is_number(number)).map(|(_, rest)| rest)
    }
    let label = line.split([':', ' ']).next().unwrap_or_default();
    if let Some((at, _)) = label.match_indices('-').find(|(at, _)| is_log_name(&label[..*at])) {
        return without_number(&line[at + 1..], '-').unwrap_or(&line[at + 1..]);
    }
    let Some(rest) = line[label.len()..].strip_prefix(':') else { return line };
    let numbered = without_number(rest, ':');
    if is_log_name(label) || is_number(label) {
        return numbered.filter(|_| !is_number(label)).unwrap_or(rest);
    }
    // In `HOST:PID:`, a thread id or a space comes next. Otherwise this is grep's `FILE:LINE:`.
    let follows_pid = |rest: &str| rest.starts_with(|c: char| c.is_ascii_digit() || c == ' ');
    numbered.filter(|rest| !follows_pid(rest) && label != "libfabric").unwrap_or(line)
}

/// Takes the host from `n004:3916:0`, `n004:mpi_rank_0`, `n004:rank3` or `n004:UCM:`, even after
/// another `label:`. `n004:3916` counts only in brackets, as it could be a port or a line number.
fn host_before_process(word: &str, is_bracketed: bool) -> Option<&str> {
    const PROCESS_MARKS: [&str; 6] = ["mpi_rank", "rank", "pid", "UCM:", "SCM:", "CMA:"];
    let word = word.trim_start_matches(':');
    let after_label = word.split_once(':').map(|(_, rest)| rest);
    [word].into_iter().chain(after_label).find_map(|word| {
        let (name, rest) = word.split_once(':')?;
        let (pid, more) = rest.split_once(':').map_or((rest, false), |(pid, _)| (pid, true));
        let is_numbered = ["gpu", "node", "worker"].iter().any(|it| name.eq_ignore_ascii_case(it));
        let is_pid = is_number(pid) && (more || (is_bracketed && !is_numbered));
        let is_process = is_pid || PROCESS_MARKS.iter().any(|mark| rest.starts_with(mark));
        (is_process && is_host_name(name)).then(|| without_fraction(name))
    })
}

/// A progress bar ends without a newline, so a message may follow its number: `loss: 0.1234n004`.
fn without_fraction(name: &str) -> &str {
    let fraction = name.split_once('.').filter(|(whole, _)| is_number(whole)).map(|it| it.1);
    let rest = fraction.map(|it| it.trim_start_matches(|c: char| c.is_ascii_digit()));
    rest.filter(|it| it.starts_with(char::is_alphabetic)).unwrap_or(name)
}

/// The host and the message of `Jan 31 10:00:00 n004 python[77]: message`, with any form of time.
fn syslog(line: &str) -> Option<(&str, &str)> {
    let (header, message) = line.split_once("]: ")?;
    let (header, pid) = header.rsplit_once('[')?;
    let mut words = header.rsplit(' ').skip(1);
    let (name, time) = (words.next()?, words.next()?);
    // `journalctl -o short-full` puts the time zone after the time.
    let is_zone = time.bytes().all(|byte| byte.is_ascii_uppercase());
    let time = if is_zone { words.next()? } else { time };
    let has_time = time.contains([':', '.']) && time.contains(|c: char| c.is_ascii_digit());
    let is_level = ["trace", "debug", "info", "warn", "warning", "error", "fatal", "critical"]
        .iter()
        .any(|level| name.eq_ignore_ascii_case(level));
    (is_number(pid) && has_time && is_host_name(name) && !is_level).then_some((name, message))
}

/// The host of the rank that ended, as the scheduler or mpirun names it.
pub fn launcher_host(text: &str) -> Option<&str> {
    let of_mpirun = || Some(after(text, " on node ")?.split_once(" exited on")?.0);
    host_by_scheduler(text).or_else(of_mpirun).filter(|name| is_host_name(name))
}

/// The host in what our hooks print into a job's output, before a finding's code.
pub fn hook_host(before: &str) -> Option<&str> {
    after(before, "RDMA will fail in this job on ")?
        .strip_suffix(": ")
        .filter(|it| is_host_name(it))
}

/// PSM starts a line with `HOST.PID` and no space after it: `n004.3916hfi_userinit: `.
pub fn psm_host(text: &str) -> Option<&str> {
    // The whole line is tried too, because `n004.3916a.out:` looks like grep's `FILE:`.
    before_pid(without_greps_label(text)).or_else(|| before_pid(text))
}

fn before_pid(text: &str) -> Option<&str> {
    let ends_pid = |rest: &str| {
        let name = rest.trim_start_matches(|c: char| c.is_ascii_digit());
        name.len() < rest.len() && name.len() > 2 && name.starts_with(char::is_alphabetic)
    };
    let words = text.split([' ', ':', ']', '>', '"', '=']);
    words.take_while(|word| !word.starts_with("/dev")).find_map(|word| {
        let (dot, _) = word.match_indices('.').find(|(at, _)| ends_pid(&word[at + 1..]))?;
        Some(&word[..dot]).filter(|name| is_host_name(name))
    })
}

/// Finds the device in a message. If the peer's is named too, the local device is returned.
pub fn device(text: &str) -> Option<&str> {
    // Sites rename devices, so after one of these labels any name with a digit is accepted.
    const LABELS: [&str; 6] =
        [" hca ", " on dev ", "local_nic: ", "Async event on ", " for context ", "NET/IB : "];
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let labelled = LABELS.iter().find_map(|label| {
        let name = after(text, label)?.split(|c| !is_in_name(c)).next()?;
        (name.len() <= LONGEST_DEVICE && name.contains(char::is_numeric)).then_some(name)
    });
    labelled.or_else(|| text.split(|c| !is_in_name(c)).find(|word| is_device_name(word)))
}

/// Matches the names that drivers give, and those that udev derives from the PCI address.
fn is_device_name(word: &str) -> bool {
    const DRIVERS: [&str; 15] = [
        "mlx5_", "mlx4_", "mthca", "hfi1_", "qib", "rxe", "siw", "efa_", "irdma", "bnxt_re",
        "uverbs", "ionic_", "erdma_", "hns_", "mana_",
    ];
    const BY_PLACE: [&str; 5] = ["ib", "roce", "rdma", "opa", "iw"];
    if word.len() > LONGEST_DEVICE || !word.bytes().any(|byte| byte.is_ascii_digit()) {
        return false;
    }
    let starts_number = |rest: &str| rest.starts_with(|c: char| c.is_ascii_digit());
    let is_place = |rest: &str| {
        rest.strip_prefix(['p', 'P']).is_some_and(|it| starts_number(it) && it.contains('s'))
    };
    let unit = after_any(word, &DRIVERS).next();
    unit.is_some_and(|unit| {
        unit.trim_start_matches("bond_").trim_start_matches("ib").parse::<u16>().is_ok()
    }) || after_any(word, &BY_PLACE).any(is_place)
}
