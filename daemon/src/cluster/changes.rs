//! Lists the hosts' events since some time. A change that many hosts noticed is listed once.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use super::builder::HostNames;
use super::view::{Change, ChangeLog};
use crate::report::Report;
use crate::report::event::{Event, EventKind};

/// Events this close can be one change: hosts poll at different times, and their clocks differ.
const SAME_TIME: Duration = Duration::from_secs(60);
/// Beyond this many events the latest are dropped. A later `--since` shows those.
const EVENTS_KEPT: usize = 100_000;
const CHANGES_LISTED: usize = 1000;

pub struct Changes {
    since: SystemTime,
    seen: Vec<HostEvent>,
    /// How many events there are after `since`, including those that were dropped.
    total: usize,
    without_events: Vec<usize>,
    events_begin_later: Vec<usize>,
}

struct HostEvent {
    /// The sort key: the time, the index of the target, and the event's position in its report.
    order: (SystemTime, usize, usize),
    cluster: Option<String>,
    event: Event,
}

/// The output lines of the events that have the same [`change_key`].
#[derive(Default)]
struct LinesOfKey {
    /// Indices into the list of all output lines, the earliest first.
    lines: Vec<usize>,
    /// For each target, the first line that it can still join. A host's second flap is a new line.
    next_line: HashMap<usize, usize>,
}

impl Changes {
    pub fn new(since: SystemTime) -> Self {
        let (without_events, events_begin_later) = Default::default();
        Self { since, seen: Vec::new(), total: 0, without_events, events_begin_later }
    }

    pub fn add(&mut self, index: usize, report: &Report) {
        match report.events_since.as_deref().map(humantime::parse_rfc3339_weak) {
            Some(Ok(start)) if start > self.since => self.events_begin_later.push(index),
            None if report.events.is_empty() => self.without_events.push(index),
            _ => {}
        }
        for (place, event) in report.events.iter().enumerate() {
            if let Some(time) = event.noticed().filter(|&time| time >= self.since) {
                let (order, cluster) = ((time, index, place), report.cluster.clone());
                self.seen.push(HostEvent { order, cluster, event: event.clone() });
                self.total += 1;
            }
        }
        if self.seen.len() > EVENTS_KEPT + EVENTS_KEPT / 4 {
            self.keep_earliest();
        }
    }

    fn keep_earliest(&mut self) {
        self.seen.sort_unstable_by_key(|seen| seen.order);
        self.seen.truncate(EVENTS_KEPT);
    }

    pub fn finish(mut self, names: &HostNames) -> ChangeLog {
        self.keep_earliest();
        let mut lines = Vec::<Vec<&HostEvent>>::new();
        let mut by_key = HashMap::<_, LinesOfKey>::new();
        for seen in &self.seen {
            let (time, index, _) = seen.order;
            let same_key = by_key.entry((&seen.cluster, change_key(&seen.event))).or_default();
            let is_old = |&line: &usize| lines[line][0].order.0 + SAME_TIME < time;
            let next_line = same_key.next_line.entry(index).or_default();
            let at = same_key.lines.partition_point(is_old).max(*next_line);
            if at == same_key.lines.len() {
                same_key.lines.push(lines.len());
                lines.push(Vec::new());
            }
            lines[same_key.lines[at]].push(seen);
            *next_line = at + 1;
        }
        lines.truncate(CHANGES_LISTED);
        let change = |line: &Vec<&HostEvent>| {
            let (first, description) = (line[0], line[0].event.describe());
            let is_alike = line.iter().all(|seen| seen.event.describe() == description);
            Change {
                event: first.event.clone(),
                last_time: line[line.len() - 1].event.time.clone(),
                cluster: first.cluster.clone(),
                hosts: names.of(line.iter().map(|seen| seen.order.1).collect()),
                figures_of: (!is_alike).then(|| names.one(first.order.1).into()),
                description,
            }
        };
        ChangeLog {
            since: self.since,
            events: lines.iter().map(change).collect(),
            events_left_out: self.total - lines.iter().map(Vec::len).sum::<usize>(),
            without_events: names.of(self.without_events),
            events_begin_later: names.of(self.events_begin_later),
        }
    }
}

/// What two events must share to be the same change. Counter totals, addresses and LIDs are left
/// out, because they differ between hosts anyway.
fn change_key(event: &Event) -> impl Eq + std::hash::Hash {
    let Event { kind, device, port, what, before, after, .. } = event;
    let is_per_host = matches!(kind, EventKind::Counter | EventKind::Address) || what == "lid";
    let values =
        [before, after].map(|it| it.as_deref().map(|it| if is_per_host { "" } else { it }));
    (kind, device, port, what, values)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixtures::{node, tally};
    use crate::cluster::view::Survey;
    use crate::cluster::view::text::text;

    const SINCE: u64 = 1_900_000_000;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn event(seconds: u64, kind: EventKind, [what, before, after]: [&str; 3]) -> Event {
        Event {
            time: humantime::format_rfc3339_seconds(at(seconds)).to_string(),
            kind,
            device: Some("mlx5_3".into()),
            what: what.into(),
            before: Some(before.into()),
            after: Some(after.into()),
            ..Event::default()
        }
    }

    fn down(after: u64) -> Event {
        event(SINCE + after, EventKind::Port, ["state", "active", "down"])
    }

    fn up(after: u64) -> Event {
        event(SINCE + after, EventKind::Port, ["state", "down", "active"])
    }

    fn survey(hosts: impl IntoIterator<Item = Vec<Event>>) -> Survey {
        let host = |(number, events): (usize, _)| Report { events, ..node(&format!("n{number}")) };
        tally((1..).zip(hosts).map(host).collect(), None, Some(at(SINCE)))
    }

    fn lines(survey: &Survey) -> Vec<String> {
        let changes = &survey.changes.as_ref().unwrap().events;
        changes.iter().map(|it| format!("{} {}", it.hosts.folded(), it.description)).collect()
    }

    #[test]
    fn one_change_at_about_one_time_is_one_line_and_a_repeat_is_another() {
        let earlier = event(SINCE - 1, EventKind::Port, ["mtu", "1024", "4096"]);
        let survey = survey([
            vec![earlier, down(0), up(4), down(8), up(12)],
            vec![down(25), up(29)],
            vec![down(500)],
            vec![],
        ]);
        let expected = [
            "n[1-2] mlx5_3 went down",
            "n[1-2] mlx5_3 came up",
            "n1 mlx5_3 went down",
            "n1 mlx5_3 came up",
            "n3 mlx5_3 went down",
        ];
        assert_eq!(lines(&survey), expected);
        assert!(text(&survey).ends_with("? not known: n4: the report has no events\n"));
    }

    #[test]
    fn a_quiet_host_is_told_from_one_whose_record_is_too_short() {
        let from = |name, start| {
            let events_since = Some(humantime::format_rfc3339(at(start)).to_string());
            Report { events_since, ..node(name) }
        };
        let survey = tally(vec![from("n1", SINCE), from("n2", SINCE + 1)], None, Some(at(SINCE)));
        let text = text(&survey);
        assert!(text.contains("No change is recorded since"), "{text}");
        assert!(text.ends_with("? not known: n2: the record of events begins later\n"), "{text}");
    }

    #[test]
    fn totals_are_each_hosts_own_and_other_values_are_not() {
        let flap = |before, after| event(SINCE, EventKind::Counter, ["link_downed", before, after]);
        let mtu = |after| event(SINCE, EventKind::Port, ["mtu", "4096", after]);
        let same = survey([vec![flap("1", "2"), mtu("1024")], vec![flap("7", "8"), mtu("2048")]]);
        assert_eq!(
            (lines(&same).len(), &*lines(&same)[0]),
            (3, "n[1-2] mlx5_3 lost its link once")
        );
        assert!(!text(&same).contains("figures of"));
        assert!(
            text(&survey([vec![flap("1", "2")], vec![flap("1", "9")]])).contains("(figures of n1)")
        );
    }

    #[test]
    fn a_flood_keeps_its_beginning_and_counts_the_rest() {
        let flood = |hosts| survey(vec![(0..1300).map(|n| down(n * 100)).collect(); hosts]);
        for hosts in [1, 100] {
            let survey = flood(hosts);
            let history = survey.changes.as_ref().unwrap();
            assert_eq!((history.events.len(), history.events_left_out), (1000, 300 * hosts));
            assert!(history.events.iter().all(|change| change.hosts.0.len() == hosts));
            let text = text(&survey);
            let next = format!("--since {}", down(100 * 100).time);
            assert!(text.lines().count() < 115 && text.contains(&next), "{text}");
        }
    }
}
