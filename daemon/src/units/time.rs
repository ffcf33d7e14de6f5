//! Times as admins type and read them, in the zone of the machine that the command runs on.

use std::time::{Duration, SystemTime};

use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime, civil};

pub const SINCE_HELP: &str = "Write 2h, \"30min ago\", yesterday, \"2026-12-26 03:00\", \
    2026-12-26T03:00:00Z, or 03:00 for the most recent such time of day. Without a zone (Z, UTC, \
    +01:00), a time is in this machine's zone, or in the one that TZ names";

/// Reads the value of `--since`, rounded down to a whole second like the times of events.
pub fn parse_since(text: &str) -> Result<SystemTime, String> {
    let time = parse(text, &ZonedDateTime::now());
    let time = time.ok_or_else(|| format!("{text:?} is not a time. {SINCE_HELP}"))?;
    Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(time.as_second().max(0).unsigned_abs()))
}

/// Reads a date with an optional time and zone. Unlike [`parse_since`], it takes nothing whose
/// meaning depends on when it is read.
pub fn parse_date(text: &str) -> Result<SystemTime, String> {
    let has_date = text.trim().get(..10).is_some_and(|it| it.parse::<civil::Date>().is_ok());
    let time = parse_since(text).ok().filter(|_| has_date);
    time.ok_or_else(|| {
        format!("{text:?} is not a date such as \"2027-01-15\" or \"2027-01-15 18:00\"")
    })
}

/// Formats a time as `2026-12-26 03:02:11 +01:00` or `2026-12-26 02:02:11 UTC`. [`parse_since`]
/// reads both forms.
pub fn local_time(time: SystemTime) -> String {
    let shown = |time: Timestamp| show(&time.to_zoned_datetime(TimeZone::system()));
    Timestamp::try_from(time).map_or_else(|_| "an impossible time".into(), shown)
}

fn show(time: &ZonedDateTime) -> String {
    let format = if time.offset().is_zero() { "%F %T UTC" } else { "%F %T %:z" };
    time.strftime(format).to_string()
}

fn parse(text: &str, now: &ZonedDateTime) -> Option<Timestamp> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    if let Some(seconds) = text.strip_prefix('@') {
        return Timestamp::from_second(seconds.parse().ok()?).ok();
    }
    let age = text.strip_prefix('-').unwrap_or(&text);
    // Try the text as typed before its lower case, because `M` means months and `m` minutes.
    let ages = [age.to_owned(), age.to_lowercase()];
    let age = ages.iter().find_map(|age| super::duration::parse(age.trim_end_matches("ago")));
    if let Some(age) = age {
        return Some(now.timestamp().checked_sub(age).unwrap_or(Timestamp::MIN));
    }

    let text = text.to_uppercase();
    let in_utc = ["UTC", "GMT", "Z"].iter().find_map(|zone| text.strip_suffix(zone));
    let now = if in_utc.is_some() { now.with_time_zone(TimeZone::UTC) } else { now.clone() };
    let text = in_utc.unwrap_or(&text).trim_end();
    let (day, hour) = text.split_once(' ').unwrap_or((text, "00:00"));
    let (today, yesterday) = (now.date(), now.date().yesterday().ok()?);
    let text = match day {
        "NOW" if day == text => return Some(now.timestamp()),
        "TODAY" => format!("{today} {}", two_digit_hour(hour)),
        "YESTERDAY" => format!("{yesterday} {}", two_digit_hour(hour)),
        _ if day.split([':', '-']).next()?.len() <= 2 && day.contains(':') => {
            let on = |date| parse(&format!("{date} {text}"), &now);
            // A time without a date means its latest occurrence. In the zone that was typed, the
            // date may be a day ahead of the local date or a day behind.
            let dates = [today.tomorrow().ok()?, today, yesterday, yesterday.yesterday().ok()?];
            return dates.into_iter().filter_map(on).find(|&time| time <= now.timestamp());
        }
        _ if day != text && !day.contains('T') => format!("{day} {}", two_digit_hour(hour)),
        _ => text.to_owned(),
    };
    let text = text.replace(" +", "+").replace(" -", "-");
    let pieces = Pieces::parse(&text).ok()?;
    let time = pieces.date().to_datetime(pieces.time().unwrap_or(civil::Time::midnight()));
    let zone = match pieces.to_numeric_offset() {
        Some(offset) => offset.to_time_zone(),
        None if pieces.time_zone_annotation().is_some() => pieces.to_time_zone().ok()??,
        None => now.time_zone().clone(),
    };
    zone.to_timestamp(time).ok()
}

fn two_digit_hour(time: &str) -> String {
    if time.find(':') == Some(1) { format!("0{time}") } else { time.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tests' fixed current time: 13:00 in central Europe.
    fn now() -> ZonedDateTime {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        "2026-12-26T12:00:00Z".parse::<Timestamp>().unwrap().to_zoned_datetime(zone)
    }

    #[test]
    fn a_time_is_local_unless_it_names_a_zone() {
        for (typed, meant) in [
            ("2026-12-26T03:00:00Z", "12-26T03:00"),
            ("2026-12-26t03:00:00.000z", "12-26T03:00"),
            ("2026-12-26T03:00:00-05:00", "12-26T08:00"),
            ("2026-12-26 03:00:00 +0530", "12-25T21:30"),
            (" 2026-12-26  3:00 ", "12-26T02:00"),
            ("2026-07-01 03:00", "07-01T01:00"),
            ("2026-12-26 03:00 utc", "12-26T03:00"),
            ("2026-12-26", "12-25T23:00"),
            ("03:00", "12-26T02:00"),
            ("3:00 UTC", "12-26T03:00"),
            ("01:00+14:00", "12-26T11:00"),
            ("23:30:00", "12-25T22:30"),
            ("today", "12-25T23:00"),
            ("Yesterday 3:00", "12-25T02:00"),
            ("now", "12-26T12:00"),
            ("2h", "12-26T10:00"),
            ("-2H", "12-26T10:00"),
            ("30min ago", "12-26T11:30"),
            ("1 day 2 hours ago", "12-25T10:00"),
            ("@1798286400", "12-26T12:00"),
        ] {
            let read = parse(typed, &now()).map(|time| time.to_string());
            assert_eq!(read, Some(format!("2026-{meant}:00Z")), "{typed}");
        }
    }

    #[test]
    fn what_could_mean_two_times_is_refused() {
        for typed in ["", "3", "300", "12/11/2026", "25:00", "03:00 CST", "3:00pm", "now 3:00"] {
            assert_eq!(parse(typed, &now()), None, "{typed}");
        }
        assert_eq!(parse("18446744073709551615s 1000ms", &now()), None);
    }

    #[test]
    fn a_printed_time_names_its_zone_and_can_be_typed() {
        let utc = now().with_time_zone(TimeZone::UTC);
        assert_eq!(show(&now()), "2026-12-26 13:00:00 +01:00");
        assert_eq!(show(&utc), "2026-12-26 12:00:00 UTC");
        assert_eq!(parse(&show(&now()), &utc), Some(utc.timestamp()));
        assert_eq!(parse(&show(&utc), &now()), Some(utc.timestamp()));
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn any_text_is_refused_or_gives_a_time_that_can_be_printed_and_typed_again(
            typed in "([0-9]{1,10}|[-+:@ TZé.]|2026-12-26|03:00|y|h|ms|ago|today|UTC){0,6}"
        ) {
            if let Ok(time) = parse_since(&typed) {
                assert_eq!(parse_since(&local_time(time)), Ok(time));
            }
        }

        #[test]
        fn a_time_without_a_date_is_within_the_last_day(
            typed in "(1?[0-9]|2[0-3]):[0-5][0-9]( ?(UTC|[+-](0[0-9]|1[0-2]):[03]0))?"
        ) {
            let age = now().timestamp().as_second() - parse(&typed, &now()).unwrap().as_second();
            assert!((0..86_400).contains(&age), "{age}");
        }
    }
}
