//! The hosts' events since some time, with one change on many hosts as one.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use super::summary::Names;
use crate::cluster::view::{Change, History};
use crate::report::Report;
use crate::report::event::{Event, EventKind};

/// Hosts notice one change up to a cycle apart, and their clocks differ a little.
const AT_ONCE: Duration = Duration::from_secs(60);
/// The earliest are kept, so that a later `--since` shows the rest.
const EVENTS_KEPT: usize = 100_000;
const CHANGES_LISTED: usize = 1000;

pub struct Changes {
    since: SystemTime,
    seen: Vec<Seen>,
    /// How many events there are since then, kept or not.
    total: usize,
    without_events: Vec<usize>,
    events_begin_later: Vec<usize>,
}

struct Seen {
    /// The time, the index of the target, and the event's place in its report.
    order: (SystemTime, usize, usize),
    cluster: Option<Box<str>>,
    event: Event,
}

/// The folds of one kind of change.
#[derive(Default)]
struct Run {
    /// Places in the list of all folds, the earliest first.
    folds: Vec<usize>,
    /// How many of them are too old to be joined.
    closed: usize,
    /// For each target, how many of them it can no longer join: a second flap is a second line.
    passed: HashMap<usize, usize>,
}

impl Changes {
    pub fn new(since: SystemTime) -> Self {
        Self {
            since,
            seen: Vec::new(),
            total: 0,
            without_events: Vec::new(),
            events_begin_later: Vec::new(),
        }
    }

    pub fn add(&mut self, index: usize, report: &Report) {
        match report.events_since.as_deref().map(humantime::parse_rfc3339_weak) {
            Some(Ok(start)) if start > self.since => self.events_begin_later.push(index),
            None if report.events.is_empty() => self.without_events.push(index),
            _ => {}
        }
        for (place, event) in report.events.iter().enumerate() {
            if let Some(time) = event.noticed().filter(|&time| time >= self.since) {
                let cluster = report.cluster.as_deref().map(Box::from);
                self.seen.push(Seen { order: (time, index, place), cluster, event: event.clone() });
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

    pub fn finish(mut self, names: &Names) -> History {
        self.keep_earliest();
        let mut folds = Vec::<Vec<&Seen>>::new();
        let mut runs = HashMap::<_, Run>::new();
        for seen in &self.seen {
            let (time, index, _) = seen.order;
            let run = runs.entry((&seen.cluster, likeness(&seen.event))).or_default();
            let is_old = |&fold: &usize| folds[fold][0].order.0 + AT_ONCE < time;
            run.closed += run.folds[run.closed..].iter().take_while(|it| is_old(it)).count();
            let passed = run.passed.entry(index).or_default();
            let at = run.closed.max(*passed);
            if at == run.folds.len() {
                run.folds.push(folds.len());
                folds.push(Vec::new());
            }
            folds[run.folds[at]].push(seen);
            *passed = at + 1;
        }
        folds.truncate(CHANGES_LISTED);
        let change = |fold: &Vec<&Seen>| {
            let (first, description) = (fold[0], fold[0].event.describe());
            let is_alike = fold.iter().all(|seen| seen.event.describe() == description);
            Change {
                event: first.event.clone(),
                last_time: fold[fold.len() - 1].event.time.clone(),
                cluster: first.cluster.as_deref().map(String::from),
                hosts: names.of(fold.iter().map(|seen| seen.order.1).collect()),
                figures_of: (!is_alike).then(|| names.one(first.order.1).into()),
                description,
            }
        };
        History {
            since: self.since,
            events: folds.iter().map(change).collect(),
            events_left_out: self.total - folds.iter().map(Vec::len).sum::<usize>(),
            without_events: names.of(self.without_events),
            events_begin_later: names.of(self.events_begin_later),
        }
    }
}

/// What two events must share to be one change. Totals, addresses and LIDs are each host's own.
fn likeness(event: &Event) -> impl Eq + std::hash::Hash {
    let Event { kind, device, port, what, before, after, .. } = event;
    let is_own = matches!(kind, EventKind::Counter | EventKind::Address) || what == "lid";
    let values = [before, after].map(|it| it.as_deref().map(|it| if is_own { "" } else { it }));
    (kind, device, port, what, values)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::tests::{node, tally};
    use crate::cluster::text;
    use crate::cluster::view::Survey;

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
        let changes = &survey.history.as_ref().unwrap().events;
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
            let history = survey.history.as_ref().unwrap();
            assert_eq!((history.events.len(), history.events_left_out), (1000, 300 * hosts));
            assert!(history.events.iter().all(|change| change.hosts.0.len() == hosts));
            let text = text(&survey);
            let next = format!("--since {}", down(100 * 100).time);
            assert!(text.lines().count() < 110 && text.contains(&next), "{text}");
        }
    }
}
