use hyper::StatusCode;
use serde_json::{Value, json};

use super::daemon::Answer::{self, Broken, OthersFault, Unknown, Works};
use super::node::{Condition, MARK, Node, State};
use super::review::{Policy, World, review};

const LOW: &str = "memlock_low: Pods can pin 8 MiB. The node had 2 active ports.";

/// A Node object, and a daemon with one answer from its last cycle and one from a new cycle.
struct Fake {
    node: Value,
    answers: [Answer; 2],
    /// What each count of the other tainted nodes gives; the last one stays.
    others: Vec<Result<usize, String>>,
    asked_for: Option<String>,
    writes: usize,
}

impl World for Fake {
    fn ask(&mut self, drained_for: Option<&str>, fresh: bool) -> Answer {
        self.asked_for = drained_for.map(Into::into);
        self.answers[usize::from(fresh)].clone()
    }

    fn node(&mut self) -> Result<Node, String> {
        Ok(serde_json::from_value(self.node.clone()).unwrap())
    }

    fn set_condition(&mut self, condition: Condition) -> Result<(), String> {
        self.writes += 1;
        self.node["status"] = json!({"conditions": [condition]});
        Ok(())
    }

    fn set_taint(&mut self, code: Option<&str>) -> Result<(), String> {
        self.writes += 1;
        if let Some(mut patch) = self.node()?.taint_patch(code) {
            patch["metadata"]["labels"].as_object_mut().unwrap().retain(|_, it| !it.is_null());
            self.node["metadata"] = patch["metadata"].take();
            self.node["spec"] = patch["spec"].take();
        }
        Ok(())
    }

    fn others_tainted(&mut self) -> Result<usize, String> {
        if self.others.len() > 1 { self.others.remove(0) } else { self.others[0].clone() }
    }
}

impl Fake {
    fn new() -> Self {
        let node = json!({"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}});
        Self { node, answers: [works(), works()], others: vec![Ok(0)], asked_for: None, writes: 0 }
    }

    fn tainted() -> Self {
        let mut fake = Self::new();
        assert_eq!(fake.sees(broken(), "all"), (State::True, true));
        fake
    }

    /// The condition after a review, and whether the node has the taint.
    fn after(&mut self, answers: [Answer; 2], enforced: &str) -> (State, bool) {
        self.answers = answers;
        let enforced = enforced.split_whitespace().map(Into::into).collect();
        let _ = review(self, &Policy { enforced, max_tainted: 2 });
        assert_eq!(self.node["spec"]["taints"][0]["key"], "gpu");
        let node = self.node().unwrap();
        (node.condition().map_or(State::Unknown, |it| it.status), node.taint().is_some())
    }

    fn sees(&mut self, answer: Answer, enforced: &str) -> (State, bool) {
        self.after([answer.clone(), answer], enforced)
    }
}

fn broken() -> Answer {
    Broken(LOW.into())
}

fn works() -> Answer {
    Works("all is well".into())
}

fn unknown() -> Answer {
    Unknown("no cycle yet".into())
}

#[test]
fn only_an_enforced_failure_of_the_node_taints_it() {
    for (answer, enforced, expected) in [
        (broken(), "", (State::True, false)),
        (broken(), "no_active_port", (State::True, false)),
        (broken(), "no_active_port memlock_low", (State::True, true)),
        (OthersFault(LOW.into()), "all", (State::False, false)),
        (unknown(), "all", (State::Unknown, false)),
        (works(), "all", (State::False, false)),
    ] {
        let mut fake = Fake::new();
        assert_eq!(fake.sees(answer.clone(), enforced), expected, "{answer:?} {enforced}");
        let writes = fake.writes;
        assert_eq!((fake.sees(answer, enforced), fake.writes), (expected, writes));
    }
}

#[test]
fn a_new_check_must_confirm_each_change() {
    assert_eq!(Fake::new().after([broken(), works()], "all"), (State::False, false));
    assert_eq!(Fake::tainted().after([works(), unknown()], "all"), (State::True, true));
    assert_eq!(Fake::tainted().after([unknown(), works()], "all"), (State::False, false));
    let mut reported = Fake::new();
    reported.sees(broken(), "");
    assert_eq!(reported.after([broken(), works()], "all"), (State::True, false));
    assert_eq!(reported.sees(broken(), "all"), (State::True, true));
}

#[test]
fn a_node_comes_back_only_when_its_reason_is_mended() {
    let mut fake = Fake::tainted();
    for answer in [unknown(), OthersFault(LOW.into()), broken()] {
        assert_eq!(fake.sees(answer, ""), (State::True, true));
        assert_eq!(fake.asked_for.as_deref(), Some(LOW));
    }
    fake.node["status"] = json!({});
    assert!(fake.sees(unknown(), "").1);
    assert_eq!(fake.asked_for.as_deref(), Some("memlock_low:"));
    assert_eq!(fake.sees(works(), ""), (State::False, false));
    assert!(!fake.node().unwrap().is_marked());
}

#[test]
fn the_cap_holds_among_nodes_that_fail_together() {
    let unread = || Err("refused".to_owned());
    for (others, is_tainted) in [
        (vec![Ok(1)], true),
        (vec![Ok(2)], false),
        (vec![Ok(1), Ok(2)], false),
        (vec![unread()], false),
        (vec![Ok(0), unread()], false),
    ] {
        let mut fake = Fake { others, ..Fake::new() };
        assert_eq!(fake.sees(broken(), "all"), (State::True, is_tainted));
        assert_eq!(fake.node().unwrap().is_marked(), is_tainted);
    }
}

#[test]
fn a_taint_that_an_admin_set_stays_and_one_that_was_removed_no_longer_counts() {
    let mut fake = Fake::tainted();
    fake.node["metadata"]["labels"].as_object_mut().unwrap().remove(MARK);
    assert_eq!(fake.sees(works(), "all"), (State::False, true));

    let mut fake = Fake::tainted();
    fake.node["spec"]["taints"].as_array_mut().unwrap().pop();
    assert_eq!(fake.sees(broken(), ""), (State::True, false));
    assert!(!fake.node().unwrap().is_marked());
}

#[test]
fn only_a_failure_with_503_is_a_broken_node() {
    let parse = |http, body: &str| Answer::parse(StatusCode::from_u16(http).unwrap(), body);
    assert_eq!(parse(503, &format!("fail {LOW}\n")), broken());
    assert_eq!(parse(200, &format!("fail {LOW}\n")), OthersFault(LOW.into()));
    assert_eq!(parse(200, "ok: all is well\n"), works());
    for (http, body) in [(503, "unknown: stuck"), (503, ""), (403, "ok: x"), (200, "<html>")] {
        assert!(matches!(parse(http, body), Unknown(_)), "{http} {body}");
    }
    let long = parse(503, &format!("fail port_lost: \x1b{}", "é".repeat(2000)));
    assert!(matches!(long, Broken(it) if it.len() < 1024 && !it.contains('\x1b')));
}
