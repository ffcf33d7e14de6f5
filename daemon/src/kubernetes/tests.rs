use hyper::StatusCode;
use serde_json::{Value, json};

use super::cap::Cap;
use super::daemon::DaemonVerdict::{self, Broken, NotTheNodesFault, Unknown, Works};
use super::node::{Condition, MARK, Mark, Node, State};
use super::review::{NodeAccess, Policy, review};

const LOW: &str = "memlock_low: Pods can pin 8 MiB. The node had 2 active ports.";

/// A Node object, and a daemon with one answer from its last cycle and one from a new cycle.
struct Fake {
    node: Value,
    answers: [DaemonVerdict; 2],
    /// The results of successive calls to `other_marked_nodes`. The last result is repeated.
    others: Vec<Result<Vec<Node>, String>>,
    policy: Option<Policy>,
    has_been_tainted: bool,
    asked_for: Option<String>,
    writes: usize,
}

impl NodeAccess for Fake {
    fn ask(&mut self, drained_for: Option<&str>, fresh: bool) -> DaemonVerdict {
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

    fn set_mark(&mut self, mark: Mark) -> Result<(), String> {
        self.writes += 1;
        self.has_been_tainted |= matches!(mark, Mark::Taint(_));
        let mut patch = self.node()?.mark_patch(mark);
        patch["metadata"]["labels"].as_object_mut().unwrap().retain(|_, it| !it.is_null());
        self.node["metadata"]["labels"] = patch["metadata"]["labels"].take();
        self.node["spec"] = patch["spec"].take();
        Ok(())
    }

    fn other_marked_nodes(&mut self) -> Result<Vec<Node>, String> {
        if self.others.len() > 1 { self.others.remove(0) } else { self.others[0].clone() }
    }

    fn pause(&mut self) {}
}

impl Fake {
    fn new() -> Self {
        let taints = json!([{"key": "gpu", "effect": "NoSchedule"}]);
        Self {
            node: json!({"metadata": {"name": "m"}, "spec": {"taints": taints}}),
            answers: [works(), works()],
            others: vec![Ok(Vec::new())],
            policy: None,
            has_been_tainted: false,
            asked_for: None,
            writes: 0,
        }
    }

    fn tainted() -> Self {
        let mut fake = Self::new();
        assert_eq!(fake.sees(broken(), "all"), (State::True, true));
        fake
    }

    /// The condition after a review, and whether the node has the taint.
    fn after(&mut self, answers: [DaemonVerdict; 2], enforced: &str) -> (State, bool) {
        self.answers = answers;
        let enforced = enforced.split_whitespace().map(Into::into).collect();
        let cap = self.policy.take().map_or(Cap::new(2), |it| it.cap);
        let mut policy = Policy { enforced, cap };
        let _ = review(self, &mut policy);
        self.policy = Some(policy);
        assert_eq!(self.node["spec"]["taints"][0]["key"], "gpu");
        let node = self.node().unwrap();
        (node.condition().map_or(State::Unknown, |it| it.status), node.taint().is_some())
    }

    fn sees(&mut self, answer: DaemonVerdict, enforced: &str) -> (State, bool) {
        self.after([answer.clone(), answer], enforced)
    }
}

/// Makes one node with `mark` for each letter of `names`. The node under test is named "m".
fn marked(names: &str, mark: Mark) -> Vec<Node> {
    let node = |name| {
        let mut node = Node::default().mark_patch(mark);
        node["metadata"]["name"] = json!(name);
        serde_json::from_value(node).unwrap()
    };
    names.chars().map(node).collect()
}

fn tainted(names: &str) -> Vec<Node> {
    marked(names, Mark::Taint("memlock_low"))
}

fn claiming(names: &str) -> Vec<Node> {
    marked(names, Mark::Claim)
}

fn broken() -> DaemonVerdict {
    Broken(LOW.into())
}

fn works() -> DaemonVerdict {
    Works("all is well".into())
}

fn unknown() -> DaemonVerdict {
    Unknown("no cycle yet".into())
}

#[test]
fn only_an_enforced_failure_of_the_node_taints_it() {
    for (answer, enforced, expected) in [
        (broken(), "", (State::True, false)),
        (broken(), "no_active_port", (State::True, false)),
        (broken(), "no_active_port memlock_low", (State::True, true)),
        (NotTheNodesFault(LOW.into()), "all", (State::False, false)),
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
    for answer in [unknown(), NotTheNodesFault(LOW.into()), broken()] {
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
fn a_node_is_never_tainted_before_it_has_won_a_place() {
    let unread = || Err("refused".to_owned());
    let none = || Ok(Vec::new());
    for (case, others, is_tainted) in [
        ("room", vec![Ok(tainted("a"))], true),
        ("full", vec![Ok(tainted("yz"))], false),
        ("filled meanwhile", vec![none(), Ok(tainted("yz"))], false),
        ("behind two claims", vec![none(), Ok(claiming("ab")), none()], false),
        ("ahead of a claim that goes", vec![none(), Ok(claiming("az")), Ok(claiming("a"))], true),
        ("ahead of a claim that stays", vec![none(), Ok(claiming("az"))], false),
        ("no count", vec![unread()], false),
        ("no second count", vec![none(), unread()], false),
    ] {
        let mut fake = Fake { others, ..Fake::new() };
        assert_eq!(fake.sees(broken(), "all"), (State::True, is_tainted), "{case}");
        assert_eq!(fake.has_been_tainted, is_tainted, "{case}");
        assert_eq!(fake.node().unwrap().is_marked(), is_tainted, "{case}");
    }
}

#[test]
fn a_claim_that_was_left_behind_holds_no_place() {
    let old = json!({"metadata": {"name": "a", "labels": {MARK: "claimed-1000"}}});
    let others = vec![Ok(vec![serde_json::from_value(old).unwrap(); 2])];
    assert!(Fake { others, ..Fake::new() }.sees(broken(), "all").1);

    let mut fake = Fake::new();
    fake.set_mark(Mark::Claim).unwrap();
    fake.sees(unknown(), "all");
    assert!(!fake.node().unwrap().is_marked());
}

#[test]
fn taints_above_the_cap_come_off_whatever_the_verdict() {
    for answer in [broken(), unknown()] {
        for (others, rounds_kept) in [
            (Ok(tainted("ab")), 0),
            (Ok(tainted("az")), 3),
            (Ok([tainted("a"), claiming("bc")].concat()), 9),
            (Err("refused".to_owned()), 9),
        ] {
            let mut fake = Fake { others: vec![others], ..Fake::tainted() };
            let kept = (0..9).take_while(|_| fake.sees(answer.clone(), "all").1).count();
            assert_eq!(kept, rounds_kept, "{answer:?}");
            assert_eq!(fake.node().unwrap().condition().unwrap().message, LOW);
        }
    }
}

#[test]
fn the_reason_follows_the_ports_that_the_node_had_and_no_other_figure() {
    let more_ports = LOW.replace("2 active", "8 active");
    for (verdict, kept) in [(LOW.replace("8 MiB", "9 MiB"), LOW), (more_ports.clone(), &more_ports)]
    {
        let mut fake = Fake::tainted();
        fake.sees(Broken(verdict), "all");
        assert_eq!(fake.node().unwrap().condition().unwrap().message, kept);
    }
}

#[test]
fn a_taint_that_an_admin_set_stays_and_one_that_was_removed_no_longer_counts() {
    let mut fake = Fake::tainted();
    fake.node["metadata"]["labels"].as_object_mut().unwrap().remove(MARK);
    assert_eq!(fake.sees(works(), "all"), (State::False, true));
    fake.node["metadata"]["labels"][MARK] = json!("claimed-1000");
    assert_eq!(fake.sees(broken(), "all"), (State::True, true));
    assert!(!fake.node().unwrap().is_marked());

    let mut fake = Fake::tainted();
    fake.node["spec"]["taints"].as_array_mut().unwrap().pop();
    assert_eq!(fake.sees(broken(), ""), (State::True, false));
    assert!(!fake.node().unwrap().is_marked());
}

#[test]
fn only_a_failure_with_503_is_a_broken_node() {
    let parse = |http, body: &str| DaemonVerdict::parse(StatusCode::from_u16(http).unwrap(), body);
    assert_eq!(parse(503, &format!("fail {LOW}\n")), broken());
    assert_eq!(parse(200, &format!("fail {LOW}\n")), NotTheNodesFault(LOW.into()));
    assert_eq!(parse(200, "ok: all is well\n"), works());
    for (http, body) in [(503, "unknown: stuck"), (503, ""), (403, "ok: x"), (200, "<html>")] {
        assert!(matches!(parse(http, body), Unknown(_)), "{http} {body}");
    }
    let long = parse(503, &format!("fail port_lost: \x1b{}", "é".repeat(2000)));
    assert!(matches!(long, Broken(it) if it.len() < 1024 && !it.contains('\x1b')));
}
