use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::change::{Change, Delivery, Happening, Moment, SUSPICION_LIFETIME};
use crate::node::facts::marks::Marks;
use crate::report::Code;
use crate::report::code::TrafficTest::{self, Reach, Speed};
use crate::report::notice::{Lane, Notice, PortOutcome, RunOutcome};

const ROOT: u32 = 0;
const USER: u32 = 1000;
const RAILS: [(&str, u32); 2] = [("a", 1), ("b", 1)];

struct Node {
    marks: Marks,
    now: SystemTime,
    users: Option<Vec<u32>>,
    happenings: Vec<Happening>,
}

fn port(device: &str, passed: &[TrafficTest], faults: &[Code]) -> PortOutcome {
    PortOutcome {
        device: device.into(),
        port: 1,
        passed: passed.into(),
        faults: faults.iter().map(|&code| code.into()).collect(),
        is_conclusive: true,
        ..PortOutcome::default()
    }
}

fn run(ports: impl Into<Vec<PortOutcome>>) -> Notice {
    Notice::Run(RunOutcome { ports: ports.into(), ..RunOutcome::default() })
}

fn dead(device: &str) -> Notice {
    run([port(device, &[], &[Code::PathDead])])
}

fn passed(device: &str) -> Notice {
    run([port(device, &[Reach], &[])])
}

fn drained(codes: &[Code]) -> Notice {
    Notice::Drain { launcher: "pbs".into(), codes: codes.iter().map(|&it| it.into()).collect() }
}

impl Node {
    fn new() -> Self {
        let now = UNIX_EPOCH + Duration::from_secs(1_800_000_000);
        Self { marks: Marks::default(), now, users: Some(Vec::new()), happenings: Vec::new() }
    }

    /// Returns the blames afterwards, with `!` for a confirmed one and `?` for a suspicion.
    fn tell(&mut self, uid: u32, notice: Notice) -> String {
        let moment = Moment { now: self.now, rails: &RAILS, users: self.users.as_deref() };
        let mut change = Change::new(&mut self.marks, &moment);
        change.expire();
        change.apply(Delivery { notice, uid, is_trusted: uid == ROOT });
        self.happenings.extend(change.happenings);
        let mark = |confirmed| if confirmed { "!" } else { "?" };
        self.marks.blames.iter().map(|it| format!("{}{}", it.device, mark(it.confirmed))).collect()
    }

    fn may_resume(&self) -> bool {
        self.marks.cleared.contains(&Code::PathDead.into())
    }
}

#[test]
fn a_user_suspects_and_only_a_trusted_run_confirms_or_clears() {
    let mut node = Node::new();
    assert_eq!(node.tell(USER, dead("a")), "a?");
    assert_eq!(node.tell(USER, passed("a")), "a?");
    assert_eq!(node.tell(ROOT, dead("a")), "a!");
    assert_eq!(node.tell(USER, dead("a")), "a!");
    assert_eq!(node.tell(USER, passed("a")), "a!");
    assert_eq!(node.tell(ROOT, passed("b")), "a!");
    assert_eq!(node.tell(ROOT, run([port("a", &[], &[])])), "a!", "a run without a peer");
    assert!(!node.may_resume());
    assert_eq!(node.tell(ROOT, passed("a")), "");
    assert_eq!(node.tell(USER, dead("a")), "a?");
    assert!(node.may_resume(), "a user cannot keep the node out");
    let lasting = node.happenings.iter().filter(|it| it.at_will_of.is_none());
    assert!(lasting.map(|it| it.event.after.as_deref().unwrap()).eq(["confirmed", "cleared"]));
}

#[test]
fn only_the_hosts_own_rails_and_known_codes_are_kept() {
    let mut node = Node::new();
    let mut forged = port("a", &[], &[Code::MemlockLow, Code::RankMissing]);
    forged.faults.push("<script>".to_owned().into());
    assert_eq!(node.tell(USER, run([forged, port("<script>", &[], &[Code::PathDead])])), "");
    assert!(!format!("{:?} {:?}", node.marks, node.happenings).contains("script"));
}

#[test]
fn a_trusted_run_that_cannot_rule_out_another_cause_only_suspects() {
    let alone = PortOutcome { is_conclusive: false, ..port("a", &[], &[Code::PathDead]) };
    assert_eq!(Node::new().tell(ROOT, run([alone])), "a?");
    for (users, expected) in [(Some(vec![]), "a!"), (Some(vec![USER]), "a?"), (None, "a?")] {
        let slow = run([port("a", &[Reach], &[Code::LinkSlow])]);
        assert_eq!(Node { users, ..Node::new() }.tell(ROOT, slow), expected);
    }
}

#[test]
fn a_blame_is_cleared_only_by_the_test_that_failed() {
    let with_floor = |min_gbps, port| {
        Notice::Run(RunOutcome { min_gbps, ports: vec![port], ..RunOutcome::default() })
    };
    let mut node = Node::new();
    node.tell(ROOT, with_floor(Some(360.0), port("a", &[Reach], &[Code::LinkSlow])));
    assert_eq!(node.tell(ROOT, with_floor(Some(360.0), port("a", &[Reach], &[]))), "a!");
    for (floor, expected) in [(None, "a!"), (Some(100.0), "a!"), (Some(360.0), "")] {
        assert_eq!(node.tell(ROOT, with_floor(floor, port("a", &[Reach, Speed], &[]))), expected);
    }

    let classes = vec![Lane { traffic_class: 106, service_level: 0 }];
    let in_class = |port| PortOutcome { classes: classes.clone(), ..port };
    let dropping = PortOutcome { drops_a_class: true, ..port("a", &[], &[Code::PathDead]) };
    node.tell(ROOT, run([in_class(dropping)]));
    assert_eq!(node.tell(ROOT, passed("a")), "a!");
    assert_eq!(node.tell(ROOT, run([in_class(port("a", &[Reach], &[]))])), "");
}

#[test]
fn a_drained_node_that_has_lost_its_record_must_pass_on_every_rail() {
    let mut node = Node::new();
    assert_eq!(node.tell(ROOT, drained(&[Code::MemlockLow])), "");
    assert_eq!(node.tell(ROOT, drained(&[Code::PathDead])), "a?b?");
    assert_eq!((node.tell(ROOT, passed("a")), node.may_resume()), ("b?".into(), false));
    assert_eq!((node.tell(ROOT, passed("b")), node.may_resume()), (String::new(), true));
    assert_eq!(node.tell(ROOT, drained(&[Code::PathDead])), "");
    node.tell(USER, drained(&[]));
    assert!(node.may_resume());
    node.tell(ROOT, drained(&[]));
    assert!(!node.may_resume(), "the proof does not serve a later drain");
}

#[test]
fn a_renamed_card_is_cleared_by_the_present_ones() {
    let mut node = Node::new();
    node.tell(ROOT, dead("a"));
    node.marks.blames[0].device = "gone".into();
    assert_eq!(node.tell(ROOT, run([port("a", &[Reach], &[]), port("b", &[], &[])])), "gone!");
    assert_eq!(node.tell(ROOT, run([port("a", &[Reach], &[]), port("b", &[Reach], &[])])), "");
}

#[test]
fn suspicions_and_mutes_expire_and_a_confirmed_blame_does_not() {
    let mut node = Node::new();
    node.tell(USER, dead("a"));
    node.tell(ROOT, dead("b"));
    node.tell(ROOT, Notice::Mute { seconds: 3600, reason: "cable".into() });
    node.now += Duration::from_secs(3599);
    assert_eq!((node.tell(USER, run([])), node.marks.mute.is_some()), ("a?b!".into(), true));
    node.now += SUSPICION_LIFETIME;
    assert_eq!((node.tell(USER, run([])), node.marks.mute.is_some()), ("b!".into(), false));
    assert_eq!((node.tell(ROOT, Notice::ForgetBlame), node.may_resume()), (String::new(), true));
}
