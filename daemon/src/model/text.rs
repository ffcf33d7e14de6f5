//! Values as people read and write them, and foreign text made safe for where it goes.

use std::borrow::Cow;
use std::time::Duration;

use crate::model::report::{Bounds, Limit, Resource};

const UNITS: [(&str, u32); 4] = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];

/// `64 KiB`, `245.6 MiB`. Rounds down, so that a limit never looks larger than it is.
pub fn bytes(count: u64) -> String {
    let Some((unit, shift)) = UNITS.into_iter().find(|(_, shift)| count >> shift > 0) else {
        return format!("{count} B");
    };
    let tenths = (u128::from(count) * 10) >> shift;
    if count.is_multiple_of(1 << shift) {
        format!("{} {unit}", count >> shift)
    } else {
        format!("{}.{} {unit}", tenths / 10, tenths % 10)
    }
}

pub fn limit(resource: Resource, limit: Option<Limit>) -> String {
    match limit {
        None => "unknown".into(),
        Some(Limit::Unlimited) => "unlimited".into(),
        Some(Limit::Finite(count)) if resource.counts_bytes() => bytes(count),
        Some(Limit::Finite(count)) => count.to_string(),
    }
}

/// One value where soft and hard agree, otherwise `soft/hard`.
pub fn bounds(resource: Resource, bounds: Bounds) -> String {
    let soft = limit(resource, bounds.soft);
    if bounds.soft == bounds.hard {
        soft
    } else {
        format!("{soft}/{}", limit(resource, bounds.hard))
    }
}

/// `1 device`, `2 devices`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Reads `65536`, `64KiB` or `1 GiB`. `64K` and `64KB` are refused: tools disagree on what they mean.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let mut units = UNITS.into_iter().chain([("B", 0), ("", 0)]);
    let shift =
        units.find(|(name, _)| name.eq_ignore_ascii_case(unit.trim())).map(|(_, shift)| shift);
    shift
        .and_then(|shift| digits.parse::<u64>().ok()?.checked_mul(1 << shift))
        .ok_or_else(|| format!("{text:?} is not a whole number of bytes, KiB, MiB, GiB or TiB"))
}

/// Every duration that a user writes is read here.
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    // humantime panics on a sum of just 2^64 seconds, which takes several long numbers.
    let numbers = text.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let is_safe = numbers.clone().count() == 1 || numbers.clone().all(|it| it.len() <= 9);
    humantime::parse_duration(Some(text).filter(|_| is_safe && text.len() <= 100)?).ok()
}

/// As [`parse_duration`], or a bare number of seconds.
pub(crate) fn parse_seconds_or_duration(text: &str) -> Option<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| parse_duration(text))
}

/// As [`parse_bytes`], or `unlimited`.
pub fn parse_limit(text: &str) -> Result<Limit, String> {
    if text.trim().eq_ignore_ascii_case("unlimited") {
        return Ok(Limit::Unlimited);
    }
    parse_bytes(text).map(Limit::from_raw).map_err(|error| error + ", nor \"unlimited\"")
}

/// Text for a terminal, a log or a one-line answer: whatever would move the cursor, end the line
/// or reverse its direction is spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    let unsafe_to_print =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(unsafe_to_print) {
        return text.into();
    }
    let spelled =
        |c: char| if unsafe_to_print(c) { c.escape_default().collect() } else { String::from(c) };
    text.chars().map(spelled).collect()
}

/// One word of a shell command.
pub fn shell_word(text: &str) -> String {
    // Quoting fails only on NUL, which `printable` has spelled out.
    shlex::try_quote(&printable(text)).map_or_else(|_| "''".into(), Cow::into_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_down_and_say_when_they_are_inexact() {
        let shown =
            [0, 1023, 65536, 64_000_000, 257_581_056, (48 << 20) - 1, (1 << 30) + 1].map(bytes);
        assert_eq!(
            shown,
            ["0 B", "1023 B", "64 KiB", "61.0 MiB", "245.6 MiB", "47.9 MiB", "1.0 GiB"]
        );
    }

    #[test]
    fn sizes_need_an_unambiguous_unit() {
        assert_eq!(parse_limit("65536"), Ok(Limit::Finite(65536)));
        assert_eq!(parse_limit(" 96 mib"), Ok(Limit::Finite(96 << 20)));
        assert_eq!(parse_limit("Unlimited"), Ok(Limit::Unlimited));
        assert_eq!(parse_limit("18446744073709551615"), Ok(Limit::Unlimited));
        for refused in ["", "64K", "64MB", "-1", "1.5GiB", "99999999999TiB"] {
            assert!(parse_limit(refused).is_err(), "{refused}");
        }
    }

    #[test]
    fn foreign_text_stays_one_printable_line_and_one_shell_word() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}é"), "a\\u{1b}[2J\\nb\\u{202e}é");
        let hostile = "x'; $(reboot) `id` \"y\"";
        assert_eq!(shlex::split(&shell_word(hostile)), Some(vec![hostile.to_owned()]));
    }
}
