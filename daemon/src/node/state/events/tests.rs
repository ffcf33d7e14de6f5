use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use super::record::{Cycle, KEPT, REPORTED, Record};
use crate::config::Config;
use crate::report::Report;
use crate::report::event::{Event, Timeline};

const RAILS: usize = 8;

/// A node of eight RoCE rails, whose report the test edits between cycles.
struct Node {
    json: Value,
    config: Config,
    record: Record,
    seconds: u64,
    new_flaps: u64,
}

fn time(seconds: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(1_800_000_000 + seconds);
    humantime::format_rfc3339_seconds(time).to_string()
}

fn device(name: &str) -> Value {
    let port = json!({"number": 1, "state": "active", "rate_gbps": 400});
    json!({"name": name, "firmware": "28.39", "node_guid": name, "ports": [port]})
}

fn finding(code: &str, severity: &str, scope: &str, device: Option<&str>) -> Value {
    json!({"code": code, "severity": severity, "scope": scope, "device": device, "summary": "alice"})
}

impl Node {
    fn new() -> Self {
        let names = (0..RAILS).map(|number| format!("mlx5_{number}"));
        let rail = |name: String| {
            json!({
                "device": name, "port": 1, "transport": "roce", "active": true, "mtu": 4096,
                "gids": [{"index": 3, "address": "::ffff:10.0.0.1", "roce_version": 2}],
                "counters": {"link_downed": 5, "symbol_error": 0},
            })
        };
        let json = json!({
            "schema": 1, "host": "n1", "status": "ok", "findings": [], "sources": [],
            "devices": names.clone().map(|name| device(&name)).collect::<Vec<_>>(),
            "rails": names.map(rail).collect::<Vec<_>>(),
            "launchers": [{"name": "mpd", "in_verdict": true, "job": {"memlock": {"soft": "unlimited"}}}],
        });
        let mut node = Self {
            json,
            config: Config::default(),
            record: Record::default(),
            seconds: 0,
            new_flaps: 1,
        };
        assert!(node.advance(true) && node.timeline().events.is_empty());
        node
    }

    fn advance(&mut self, is_first: bool) -> bool {
        self.seconds += 30;
        self.json["collected_at"] = time(self.seconds).into();
        let mut report: Report = serde::Deserialize::deserialize(&self.json).unwrap();
        report.rails.iter_mut().flatten().for_each(|rail| rail.new_flaps = self.new_flaps);
        let (config, host) = (&self.config, Some(&report.host));
        self.record.advance(Cycle { report: &report, config, host, happenings: &[] }, is_first)
    }

    fn set(&mut self, pointer: &str, value: Value) -> &mut Self {
        *self.json.pointer_mut(pointer).unwrap() = value;
        self
    }

    fn timeline(&self) -> Timeline {
        self.record.events.timeline("")
    }

    /// Runs one more cycle, and describes the events that it recorded.
    fn cycle(&mut self) -> Vec<String> {
        self.advance(false);
        let events = self.timeline().events;
        events.iter().filter(|it| it.time == time(self.seconds)).map(Event::describe).collect()
    }

    fn reported(&self) -> Report {
        let mut report = Report::default();
        self.record.events.add_to(&mut report);
        report
    }
}

const NOTHING: [&str; 0] = [];

#[test]
fn each_change_is_one_event() {
    for (pointer, value, event) in [
        ("/devices/3/ports/0/state", json!("down"), "mlx5_3 went down"),
        (
            "/devices/3/ports/0/rate_gbps",
            json!(100),
            "rate on mlx5_3 changed from 400 Gb/s to 100 Gb/s",
        ),
        ("/devices/3/firmware", json!("28.41"), "firmware on mlx5_3 changed from 28.39 to 28.41"),
        ("/rails/3/mtu", json!(1024), "MTU on mlx5_3 changed from 4096 to 1024"),
        ("/rails/3/gids", json!([]), "mlx5_3 lost 10.0.0.1 (RoCE v2) at GID index 3"),
        ("/rails/3/counters/link_downed", json!(8), "mlx5_3 lost its link 3 times"),
        (
            "/launchers/0/job/memlock/soft",
            json!(65536),
            "mpd memlock changed from unlimited to 64 KiB",
        ),
        (
            "/findings",
            json!([finding("x", "warn", "node", Some("mlx5_3"))]),
            "x (warn) was raised on mlx5_3",
        ),
    ] {
        let mut node = Node::new();
        assert_eq!(node.set(pointer, value).cycle(), [event]);
        assert!(!node.advance(false), "{event} is stored twice");
        assert!(!serde_json::to_string(&node.record).unwrap().contains("alice"));
    }
}

#[test]
fn a_failed_read_is_no_change_and_hides_none() {
    for (pointer, unread, changed) in [
        ("/devices/3/ports/0/state", json!("unknown"), json!("down")),
        ("/devices/3/firmware", Value::Null, json!("28.41")),
        ("/rails/3/mtu", Value::Null, json!(1024)),
        ("/rails/3/gids", Value::Null, json!([])),
        ("/rails/3/gids/0/roce_version", Value::Null, json!(1)),
        ("/rails/3/counters", json!({}), json!({"link_downed": 6})),
        ("/rails", Value::Null, json!([{"device": "mlx5_3", "port": 1, "gids": []}])),
        ("/launchers/0/job/memlock/soft", Value::Null, json!(65536)),
    ] {
        let mut node = Node::new();
        let same = node.json.pointer(pointer).unwrap().clone();
        for value in [&unread, &same, &unread, &unread] {
            assert_eq!(node.set(pointer, value.clone()).cycle(), NOTHING, "{pointer}");
        }
        assert_eq!(node.set(pointer, changed).cycle().len(), 1, "{pointer}");
        assert_eq!(node.timeline().events[0].earliest, Some(time(90)), "{pointer}");
    }
}

#[test]
fn a_device_or_a_finding_goes_only_when_its_absence_can_be_seen() {
    let mut node = Node::new();
    let broken = json!({"name": "qconf", "state": "timeout"});
    node.set("/sources", json!([broken]));
    node.set("/findings", json!([finding("port_lost", "fail", "node", None)])).cycle();
    node.json["devices"].as_array_mut().unwrap().pop();
    node.set("/sources", json!([broken, {"name": "sysfs", "state": "timeout"}]));
    assert_eq!(node.set("/findings", json!([])).cycle(), NOTHING);
    let seen = node.set("/sources", json!([broken])).cycle();
    assert_eq!(seen, ["mlx5_7 disappeared", "port_lost (fail) is no longer reported"]);

    node.json["devices"].as_array_mut().unwrap().push(device("mlx5_7"));
    let seen = node.set("/devices/7/firmware", json!("28.41")).cycle();
    assert_eq!(seen, ["firmware on mlx5_7 changed from 28.39 to 28.41", "mlx5_7 appeared"]);

    node.config.devices = serde_json::from_value(json!({"exclude": ["mlx5_7"]})).unwrap();
    node.json["devices"].as_array_mut().unwrap().pop();
    assert_eq!(node.cycle(), NOTHING);
}

#[test]
fn a_counter_that_keeps_rising_is_one_event_and_one_that_is_reset_is_none() {
    let mut node = Node::new();
    for total in 1..=10 {
        node.set("/rails/0/counters/symbol_error", total.into()).cycle();
    }
    assert_eq!(node.set("/rails/0/counters/symbol_error", 0.into()).cycle(), NOTHING);
    let [event] = &node.timeline().events[..] else { panic!() };
    assert_eq!(event.describe(), "symbol_error on mlx5_0 rose by 10, to 10");
    assert_eq!((&event.earliest, &event.time), (&Some(time(60)), &time(330)));
}

#[test]
fn flaps_are_those_that_were_counted_or_that_a_pause_hid() {
    let mut node = Node::new();
    node.new_flaps = 0;
    assert_eq!(node.set("/rails/0/counters/link_downed", 70.into()).cycle(), NOTHING);
    node.set("/rails/0/counters/link_downed", 72.into()).advance(true);
    assert_eq!(node.timeline().events[0].describe(), "mlx5_0 lost its link 2 times");
}

#[test]
fn noise_displaces_only_itself() {
    let flapping: fn(&mut Node, usize) = |node, turn| {
        node.set("/devices/0/ports/0/state", ["down", "active"][turn % 2].into());
        node.set("/rails/0/counters/link_downed", (6 + turn).into());
    };
    let jobs: fn(&mut Node, usize) = |node, turn| {
        let device = format!("mlx5_{}", turn % RAILS);
        node.set("/findings/1", finding("job_near_limit", "warn", "job", Some(&device)));
    };
    let guests: fn(&mut Node, usize) = |node, turn| {
        node.set(&format!("/devices/{RAILS}"), device(&format!("vf{turn}")));
    };
    for noise in [flapping, jobs, guests] {
        let mut node = Node::new();
        node.json["devices"].as_array_mut().unwrap().push(device("vf"));
        node.cycle();
        let findings = ["node", "job"].map(|scope| finding(scope, "warn", scope, None));
        node.set("/devices/3/ports/0/state", json!("down")).set("/devices/4/firmware", json!("1"));
        let mut quiet =
            node.set("/rails/0/mtu", json!(1024)).set("/findings", json!(findings)).cycle();
        quiet.retain(|event| !event.starts_with("job"));
        assert_eq!(quiet.len(), 4);
        for turn in 0..KEPT.events {
            noise(&mut node, turn);
            node.advance(false);
        }
        let (kept, reported) = (node.timeline(), node.reported());
        for (events, since, retention) in [
            (kept.events, kept.complete_since, KEPT),
            (reported.events, reported.events_since.unwrap(), REPORTED),
        ] {
            let lines: Vec<_> = events.iter().map(Event::describe).collect();
            assert!(quiet.iter().all(|event| lines.contains(event)), "{lines:?}");
            assert_eq!(events.len(), retention.events);
            // Each noisy cycle made two events. None from the time `since` onward may be missing.
            let cycles = (0..=node.seconds).step_by(30).filter(|&at| time(at) >= since).count();
            assert!(cycles > retention.events / 4, "{cycles}");
            assert_eq!(events.iter().filter(|it| it.time >= since).count(), 2 * cycles);
        }
    }
}

#[test]
fn a_report_prefers_the_last_day() {
    let mut node = Node::new();
    for turn in 0..REPORTED.events {
        node.set("/findings", json!([finding(&turn.to_string(), "warn", "node", None)])).cycle();
    }
    node.seconds += 2 * 24 * 3600;
    for turn in 0..80 {
        node.set("/devices/0/ports/0/state", ["down", "active"][turn % 2].into()).cycle();
    }
    assert_eq!(node.reported().events.iter().filter(|it| it.what == "state").count(), 80);
}

#[test]
fn an_event_leaves_the_report_after_a_day_and_the_history_after_30() {
    const HOUR: u64 = 3600;
    let mut node = Node::new();
    node.set("/rails/0/mtu", json!(1024)).advance(true);
    let noticed = node.seconds;
    let mut after = |hours: u64| {
        node.seconds = noticed + hours * HOUR;
        node.advance(false);
        let (reported, kept) = (node.reported(), node.timeline());
        assert_eq!(reported.events.is_empty(), reported.events_since.unwrap() > time(noticed));
        assert_eq!(kept.events.is_empty(), kept.complete_since > time(noticed));
        [reported.events.len(), kept.events.len(), kept.pauses.len()]
    };
    let expected = [[1, 1, 1], [0, 1, 1], [0, 1, 1], [0, 0, 0]];
    assert_eq!([23, 25, 30 * 24 - 1, 30 * 24 + 1].map(&mut after), expected);
    assert_eq!(after(1), [1, 1, 1], "a clock that was wrong has erased nothing");

    node.seconds += 31 * 24 * HOUR;
    node.set("/devices/3/firmware", json!("28.41")).cycle();
    let stored = serde_json::to_value(&node.record).unwrap();
    assert_eq!(stored["events"]["entries"].as_array().unwrap().len(), 1);
}

#[test]
fn a_record_follows_the_cards_and_not_the_disk_image() {
    let mut node = Node::new();
    node.set("/rails/3/mtu", json!(1024)).cycle();
    node.set("/host", json!("renamed")).advance(true);
    assert_eq!((node.timeline().events.len(), node.timeline().pauses.len()), (1, 1));

    node.set("/host", json!("n2")).set("/devices", json!([device("other")])).advance(true);
    let timeline = node.timeline();
    assert_eq!((timeline.events, timeline.pauses), (vec![], vec![]));
    assert_eq!(timeline.complete_since, time(node.seconds));
}
