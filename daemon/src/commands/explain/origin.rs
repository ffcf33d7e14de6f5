//! The host and the device that a line names.

const SOURCE_SUFFIXES: [&str; 8] = ["c", "cc", "cpp", "cu", "h", "hpp", "inl", "py"];
const LOG_SUFFIXES: [&str; 10] =
    ["out", "err", "log", "txt", "json", "gz", "stdout", "stderr", "output", "error"];

pub fn is_host_name(name: &str) -> bool {
    name.len() <= 253
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        && name.chars().any(|c| c.is_ascii_alphabetic() && c != 'T')
        && !name.rsplit_once('.').is_some_and(|(_, suffix)| SOURCE_SUFFIXES.contains(&suffix))
        && !is_log_name(name)
        && !["libfabric", "pid", "rank", "line"].contains(&name)
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// `job.out`, `job.log.1`, or the `job.o4711` of Grid Engine and PBS.
fn is_log_name(name: &str) -> bool {
    let suffix = name.split('.').skip(1).filter(|part| !is_number(part)).last();
    suffix.is_some_and(|it| {
        LOG_SUFFIXES.contains(&it)
            || it.strip_prefix(['o', 'e']).is_some_and(|id| id.len() > 2 && is_number(id))
    })
}

/// `before` is the line up to the message. What the program says of its host counts first, then
/// pdsh's `n004: `, then the name that syslog or the journal gives.
pub fn host(before: &str) -> Option<&str> {
    let before = without_greps_label(before.trim_start_matches(['>', ' ']));
    let before = before.strip_prefix("MESSAGE=").unwrap_or(before);
    let (logged_by, message) = syslog(before).unzip();
    let name = (before.rsplit([' ', '\t', '[', ']', '>', '"', '\'']).find_map(beside_process))
        .or_else(|| labelled(message.unwrap_or(before)))
        .or(logged_by)?;
    (device(name) != Some(name)).then_some(name)
}

/// Drops `FILE:`, `FILE:12:` or `12:`, and the `FILE-12-` of a line of context.
fn without_greps_label(line: &str) -> &str {
    fn without_number(text: &str, separator: char) -> Option<&str> {
        text.split_once(separator).filter(|(number, _)| is_number(number)).map(|(_, rest)| rest)
    }
    let label = line.split([':', ' ']).next().unwrap_or_default();
    if let Some(rest) = line[label.len()..].strip_prefix(':') {
        let numbered = without_number(rest, ':');
        if is_log_name(label) || is_number(label) {
            return numbered.filter(|_| !is_number(label)).unwrap_or(rest);
        }
        // A process id has a thread's after it, or a space.
        if let Some(rest) =
            numbered.filter(|it| !it.starts_with(|c: char| c.is_ascii_digit() || c == ' '))
            && label != "libfabric"
        {
            return rest;
        }
    }
    let file_end = label.match_indices('-').map(|(at, _)| at).find(|&at| is_log_name(&label[..at]));
    file_end.map_or(line, |at| without_number(&line[at + 1..], '-').unwrap_or(&line[at + 1..]))
}

/// From `n004:3916:0`, `n004:mpi_rank_0`, `n004:rank3` or `n004:UCM:`, also after one label.
fn beside_process(word: &str) -> Option<&str> {
    const PROCESS_MARKS: [&str; 6] = ["mpi_rank", "rank", "pid", "UCM:", "SCM:", "CMA:"];
    let word = word.trim_start_matches(':');
    let after_label = word.split_once(':').map(|(_, rest)| rest);
    [word].into_iter().chain(after_label).find_map(|word| {
        let (name, rest) = word.split_once(':')?;
        let is_pid = rest.starts_with(|c: char| c.is_ascii_digit());
        let is_process = is_pid || PROCESS_MARKS.iter().any(|mark| rest.starts_with(mark));
        (is_process && is_host_name(name)).then_some(name)
    })
}

fn labelled(line: &str) -> Option<&str> {
    let (name, _) = line.split_once(": ")?;
    let is_host = is_host_name(name) && name.contains(char::is_numeric);
    (is_host && !name.starts_with("rank")).then_some(name)
}

/// The host and the message of `Jan 31 10:00:00 n004 python[77]: message`, with any form of time.
fn syslog(line: &str) -> Option<(&str, &str)> {
    let (header, message) = line.split_once("]: ")?;
    let (header, pid) = header.rsplit_once('[')?;
    let mut words = header.rsplit(' ').skip(1);
    let (name, time) = (words.next()?, words.next()?);
    // `short-full` ends its time with the zone.
    let is_zone = time.bytes().all(|byte| byte.is_ascii_uppercase());
    let time = if is_zone { words.next()? } else { time };
    let is_time = time.contains([':', '.']) && time.contains(|c: char| c.is_ascii_digit());
    let is_level = ["trace", "debug", "info", "warn", "warning", "error", "fatal", "critical"]
        .iter()
        .any(|level| name.eq_ignore_ascii_case(level));
    (is_number(pid) && is_time && is_host_name(name) && !is_level).then_some((name, message))
}

pub fn device(text: &str) -> Option<&str> {
    const DRIVERS: [&str; 11] = [
        "mlx5_", "mlx4_", "mthca", "hfi1_", "qib", "rxe", "siw", "efa_", "irdma", "bnxt_re",
        "uverbs",
    ];
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').find(|word| {
        let unit = DRIVERS.iter().find_map(|driver| word.strip_prefix(driver));
        unit.is_some_and(|unit| unit.trim_start_matches("bond_").parse::<u16>().is_ok())
    })
}
