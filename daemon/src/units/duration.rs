//! Durations, as people write them.

use std::time::Duration;

/// Every duration that a user writes is read here.
pub fn parse_duration(text: &str) -> Option<Duration> {
    // humantime panics on a sum of just 2^64 seconds, which takes several long numbers.
    let numbers = text.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let is_safe = numbers.clone().count() == 1 || numbers.clone().all(|it| it.len() <= 9);
    humantime::parse_duration(Some(text).filter(|_| is_safe && text.len() <= 100)?).ok()
}

/// As [`parse_duration`], or a bare number of seconds.
pub fn parse_seconds_or_duration(text: &str) -> Option<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| parse_duration(text))
}
