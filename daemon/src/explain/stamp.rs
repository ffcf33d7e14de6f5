//! Reads the time at which a line was written.

use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::tz::{Offset, TimeZone};

const MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
const DAY_SECONDS: i64 = 86_400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIs)]
pub enum Stamp {
    /// Seconds since 1970.
    Exact(i64),
    /// A date and time without a time zone.
    Local { year: Option<i16>, month: i8, day: i8, time: Time },
}

impl Stamp {
    /// Converts to seconds since 1970. If the year is missing, the latest year is taken that puts
    /// the date no more than a day after `now`.
    pub fn seconds(self, zone: &TimeZone, now: i64) -> Option<i64> {
        let (year, month, day, time) = match self {
            Self::Exact(seconds) => return Some(seconds),
            Self::Local { year, month, day, time } => (year, month, day, time),
        };
        let in_year = |year| {
            let local = Date::new(year, month, day).ok()?.to_datetime(time);
            Some(zone.to_timestamp(local).ok()?.as_second())
        };
        if let Some(year) = year {
            return in_year(year);
        }
        let this_year = TimeZone::UTC.to_datetime(Timestamp::from_second(now).ok()?).year();
        let years = (this_year - 4..=this_year + 1).rev();
        years.filter_map(in_year).find(|&seconds| seconds <= now + DAY_SECONDS)
    }

    /// How much later this is than `other`. Times without a zone are taken to share one, and are
    /// compared only within a month, since many logs leave out the year.
    pub fn seconds_after(self, other: Self) -> Option<i64> {
        match (self, other) {
            (Self::Exact(own), Self::Exact(other)) => Some(own - other),
            (
                Self::Local { month, day, time, .. },
                Self::Local { month: other_month, day: other_day, time: other, .. },
            ) => {
                let days = i64::from(day - other_day);
                (month == other_month)
                    .then(|| days * DAY_SECONDS + time.duration_since(other).as_secs())
            }
            _ => None,
        }
    }
}

/// Finds a time in a line. A time that is exact is preferred, and otherwise the first is taken.
pub fn of_line(text: &str) -> Option<Stamp> {
    let by_clock = text.match_indices(':').filter_map(|(at, _)| around(text, at.checked_sub(2)?));
    since_1970(text).or_else(|| by_clock.min_by_key(|stamp| !stamp.is_exact()))
}

/// Reads a logger's time field: RFC 3339 from container runtimes, or the journal's microseconds.
pub fn of_record(field: &str) -> Option<Stamp> {
    let in_microseconds = || Some(Stamp::Exact(digits::<i64>(field, 16..=16)? / 1_000_000));
    around(field, "2026-01-31T".len()).or_else(in_microseconds)
}

/// Reads UCX's `[1759800000.000001]` and libfabric's `libfabric:PID:1759800000:`.
fn since_1970(text: &str) -> Option<Stamp> {
    let of_ucx = text.split('[').skip(1).filter_map(|rest| Some(rest.split_once('.')?.0));
    let of_libfabric = text.split_once("libfabric:").and_then(|(_, rest)| rest.split(':').nth(1));
    of_ucx.chain(of_libfabric).find_map(|word| digits(word, 10..=10)).map(Stamp::Exact)
}

fn digits<T: std::str::FromStr>(word: &str, count: std::ops::RangeInclusive<usize>) -> Option<T> {
    let fits = count.contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_digit());
    word.parse().ok().filter(|_| fits)
}

/// Reads the date and time whose `HH:MM:SS` begins at `start`.
fn around(text: &str, start: usize) -> Option<Stamp> {
    let (before, rest) = text.split_at_checked(start)?;
    let (clock, after) = rest.split_at_checked("HH:MM:SS".len())?;
    let mut fields = clock.split(':').map(|field| digits(field, 2..=2));
    let time = Time::new(fields.next()??, fields.next()??, fields.next()??, 0).ok()?;
    let fraction = after.strip_prefix(['.', ',']);
    let after = fraction.map_or(after, |it| it.trim_start_matches(|c: char| c.is_ascii_digit()));
    let (year, month, day) = date(before.strip_suffix([' ', 'T', '_'])?, after)?;
    // 2000 was a leap year, so 29 February is accepted if the year is missing.
    let date = Date::new(year.unwrap_or(2000), month, day).ok()?;
    let Some(offset) = offset(after).filter(|_| year.is_some()) else {
        return Some(Stamp::Local { year, month, day, time });
    };
    Some(Stamp::Exact(offset.to_timestamp(date.to_datetime(time)).ok()?.as_second()))
}

/// Reads the date at the end of `before`. `01/02/2026` is refused, because it is ambiguous.
fn date(before: &str, after: &str) -> Option<(Option<i16>, i8, i8)> {
    let is_in_date = |c: char| c.is_ascii_digit() || c == '-' || c == '/';
    let (head, word) = before.split_at(before.trim_end_matches(is_in_date).len());
    let two = |word| digits(word, 1..=2);
    let fields: Vec<&str> = word.split(['-', '/']).collect();
    match fields[..] {
        [.., year, month, day] => Some((Some(digits(year, 4..=4)?), two(month)?, two(day)?)),
        // vLLM writes `ERROR 09-02`.
        [month, day] if word.contains('-') => Some((None, two(month)?, two(day)?)),
        // glog writes `E0902` or `E20260902`, and PyTorch writes `E902`.
        [_] if head.ends_with(['I', 'W', 'E', 'F']) => {
            let (rest, day) = word.split_at_checked(word.len().checked_sub(2)?)?;
            let (year, month) = rest.split_at(rest.len().saturating_sub(2));
            let year = if year.is_empty() { None } else { Some(digits(year, 4..=4)?) };
            Some((year, two(month)?, two(day)?))
        }
        // syslog writes `Jan  2`. ctime and `date` give the year after the time.
        [day] => {
            let month = MONTHS.iter().position(|month| head.trim_end().ends_with(month))?;
            let words = after.split([' ', ']']).filter(|word| !word.is_empty());
            let is_zone = |word: &&str| word.bytes().all(|byte| byte.is_ascii_uppercase());
            let year = words.take(2).find(|word| !is_zone(word)).and_then(|it| digits(it, 4..=4));
            Some((year, month as i8 + 1, two(day)?))
        }
        _ => None,
    }
}

/// Reads `Z`, `UTC`, `+01:00` or `+0100`. Abbreviations such as `CST` are ambiguous, and ignored.
fn offset(after: &str) -> Option<Offset> {
    let spaced = after.strip_prefix(' ').unwrap_or(after);
    if after.starts_with('Z') || ["UTC", "GMT"].iter().any(|zone| spaced.starts_with(zone)) {
        return Some(Offset::UTC);
    }
    let sign = if spaced.starts_with('-') { -1 } else { 1 };
    let (hours, rest) = spaced.strip_prefix(['+', '-'])?.split_at_checked(2)?;
    let minutes = rest.strip_prefix(':').unwrap_or(rest).get(..2)?;
    let (hours, minutes): (i32, i32) = (digits(hours, 2..=2)?, digits(minutes, 2..=2)?);
    Offset::from_seconds(sign * (hours * 3600 + minutes * 60)).ok()
}
