//! Finds the reports that may no longer describe their hosts.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use super::builder::HostNames;
use super::view::OldReports;
use super::view::text::in_largest_unit;

const DEFAULT_LIMIT: Duration = Duration::from_secs(3600);

/// Takes the date of each report with the index of its target. A report that has no date, or a
/// date in the future, is listed too, because its age is unknown.
pub fn old_reports(
    mut dates: Vec<(Option<SystemTime>, usize)>,
    now: SystemTime,
    limit: Option<Duration>,
    names: &HostNames,
) -> Vec<OldReports> {
    let limit = i64::try_from(limit.unwrap_or(DEFAULT_LIMIT).as_secs()).unwrap_or(i64::MAX);
    let age = |time| match now.duration_since(time) {
        Ok(past) => past.as_secs() as i64,
        Err(future) => -(future.duration().as_secs() as i64),
    };
    // Dates far in the future are ignored, or one wrong clock would make all other hosts look old.
    let newest = dates.iter().filter_map(|it| it.0.map(age)).filter(|&age| age >= -limit).min();
    let behind = |age: Option<i64>| Some(age? - newest?).filter(|&behind| behind > limit);
    dates.sort_unstable();
    let mut by_rough_age = BTreeMap::<_, (_, Vec<usize>)>::new();
    for (time, index) in dates {
        let age = time.map(age);
        if age.is_none_or(|age| age.abs() > limit) || behind(age).is_some() {
            let key = (age.map(|age| (age < 0, in_largest_unit(age))), behind(age).is_some());
            by_rough_age.entry(key).or_insert((time, Vec::new())).1.push(index);
        }
    }
    let entry = |(oldest, indices): (Option<SystemTime>, _)| OldReports {
        hosts: names.of(indices),
        collected_at: oldest.map(|time| humantime::format_rfc3339_seconds(time).to_string()),
        age_seconds: oldest.map(age),
        behind_newest_seconds: behind(oldest.map(age)),
    };
    let mut old: Vec<_> = by_rough_age.into_values().map(entry).collect();
    old.sort_by_key(|old| std::cmp::Reverse(old.age_seconds));
    old
}
