//! Reads the durations in settings and options, such as `30s`, `1h30m` or `2 days`.

use std::time::Duration;

use serde::de::{Deserialize, Deserializer, Error};

/// Every number needs a unit, except `0`.
pub fn parse(text: &str) -> Option<Duration> {
    // humantime panics if the terms add up to exactly 2^64 seconds. Short numbers in a short text
    // cannot reach that sum. Spaces are dropped first, because humantime skips them within a number.
    let compact: String = text.split_whitespace().collect();
    let mut numbers = compact.split(|c: char| !c.is_ascii_digit()).filter(|it| !it.is_empty());
    let is_safe = numbers.clone().count() == 1 || numbers.all(|it| it.len() <= 9);
    humantime::parse_duration(Some(text).filter(|_| is_safe && text.len() <= 100)?).ok()
}

/// Reads a duration in config.toml or in the web configuration file.
pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let written = String::deserialize(input)?;
    parse(&written).ok_or_else(|| {
        Error::custom(format!("{written:?} is not a time such as \"30s\" or \"5m\""))
    })
}

/// Reads an option whose value must be above zero. A bare number is a number of seconds.
pub fn positive(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| parse(text)).filter(|it| !it.is_zero());
    duration.ok_or("expected a time such as 5s, 500ms or 2d")
}

/// Reads an option as [`positive`] does, and refuses less than a second or more than a day.
pub fn second_to_day(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(24 * 3600);
    positive(text).ok().filter(|it| allowed.contains(it)).ok_or("expected a time from 1s to 24h")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spellings_of_the_manual_and_of_go_are_read() {
        for (text, milliseconds) in [
            ("0", 0),
            ("500ms", 500),
            ("1000us", 1),
            ("1000µs", 1),
            ("1.5s", 1500),
            ("5m", 300_000),
            ("30min", 1_800_000),
            ("1h30m", 5_400_000),
            ("1 day 2 hours", 93_600_000),
        ] {
            assert_eq!(parse(text), Some(Duration::from_millis(milliseconds)), "{text}");
        }
    }

    #[test]
    fn only_an_option_takes_a_bare_number_for_seconds() {
        assert_eq!(parse("3"), None);
        assert_eq!(positive("0.5"), Ok(Duration::from_millis(500)));
        assert_eq!(second_to_day("1d"), second_to_day("86400"));
        assert!(["0", "-1", "nan", "inf", ""].iter().all(|text| positive(text).is_err()));
        assert!(["0.5", "25h"].iter().all(|text| second_to_day(text).is_err()));
    }

    #[test]
    fn a_sum_that_overflows_is_refused() {
        for text in ["18446744073709551615s 1000ms", "184467440 737095516 15s 1000ms"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
