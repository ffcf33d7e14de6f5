//! Finds the reports that may no longer describe their hosts.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use super::summary::Names;
use crate::cluster::view::OldReports;
use crate::cluster::view::text::rough_age;

const DEFAULT_LIMIT: Duration = Duration::from_secs(3600);

/// When each report was made, with the index of its target.
#[derive(Default)]
pub struct Ages(Vec<(usize, Option<SystemTime>)>);

impl Ages {
    pub fn add(&mut self, index: usize, collected_at: &str) {
        self.0.push((index, humantime::parse_rfc3339_weak(collected_at).ok()));
    }

    /// Also those that have no date or one in the future, since their age is not known.
    pub fn old(
        mut self,
        now: SystemTime,
        limit: Option<Duration>,
        names: &Names,
    ) -> Vec<OldReports> {
        let limit = i64::try_from(limit.unwrap_or(DEFAULT_LIMIT).as_secs()).unwrap_or(i64::MAX);
        let age = |time| match now.duration_since(time) {
            Ok(past) => past.as_secs() as i64,
            Err(future) => -(future.duration().as_secs() as i64),
        };
        // A wrong clock on one host must not make all the others look old beside it.
        let ages = self.0.iter().filter_map(|(_, time)| time.map(age));
        let newest = ages.filter(|&age| age >= -limit).min();
        self.0.sort_unstable_by_key(|&(index, time)| (time, index));
        let mut alike = BTreeMap::<_, (OldReports, Vec<usize>)>::new();
        for (index, time) in self.0 {
            let age_seconds = time.map(age);
            let behind = age_seconds.zip(newest).map(|(age, newest)| age - newest);
            let behind_newest_seconds = behind.filter(|&behind| behind > limit);
            if age_seconds.is_some_and(|age| age.abs() <= limit) && behind_newest_seconds.is_none()
            {
                continue;
            }
            let shown = age_seconds.map(|age| (age < 0, rough_age(age)));
            let oldest = || OldReports {
                hosts: Default::default(),
                collected_at: time.map(|time| humantime::format_rfc3339_seconds(time).to_string()),
                age_seconds,
                behind_newest_seconds,
            };
            let key = (shown, behind_newest_seconds.is_some());
            alike.entry(key).or_insert_with(|| (oldest(), Vec::new())).1.push(index);
        }
        let named = |(old, members)| OldReports { hosts: names.of(members), ..old };
        let mut old: Vec<_> = alike.into_values().map(named).collect();
        old.sort_by_key(|old| std::cmp::Reverse(old.age_seconds));
        old
    }
}
