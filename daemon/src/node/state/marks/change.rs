//! How notices and the passing of time change a node's marks. Pure.

use std::time::{Duration, SystemTime};

use itertools::Itertools;

use crate::node::facts::marks::Marks;
use crate::report::FindingCode;
use crate::report::code::TrafficTest;
use crate::report::event::{Event, EventKind};
use crate::report::notice::{MAX_MUTE, Mute, Notice, PortBlame, PortOutcome, RunOutcome};

/// A suspicion that nobody repeats, confirms or clears is dropped after this long.
pub const SUSPICION_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_CLASSES: usize = 8;

/// A notice with its sender. The server has refused those that the sender may not give.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub notice: Notice,
    pub uid: u32,
    pub is_trusted: bool,
}

/// The host at the time of a cycle.
pub struct Moment<'a> {
    pub now: SystemTime,
    /// The device and the port of each rail.
    pub rails: &'a [(&'a str, u32)],
    /// The ordinary users whose processes hold a device, or `None` if they are unknown.
    pub users: Option<&'a [u32]>,
}

/// An event that a change of the marks gives rise to.
#[derive(Clone, Debug, PartialEq)]
pub struct Happening {
    pub event: Event,
    /// The sender, if the event is of a kind that any user can cause as often as they like.
    pub at_will_of: Option<u32>,
}

pub struct Change<'a> {
    marks: &'a mut Marks,
    moment: &'a Moment<'a>,
    pub happenings: Vec<Happening>,
}

fn stamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

const fn state(blame: &PortBlame) -> &'static str {
    if blame.confirmed { "confirmed" } else { "suspected" }
}

impl<'a> Change<'a> {
    pub const fn new(marks: &'a mut Marks, moment: &'a Moment<'a>) -> Self {
        Self { marks, moment, happenings: Vec::new() }
    }

    /// Ends a mute whose time is up, and drops old suspicions. A confirmed blame never expires.
    pub fn expire(&mut self) {
        let now = self.moment.now;
        let is_past = |time: &str, more| {
            humantime::parse_rfc3339(time).ok().is_none_or(|time| time + more <= now)
        };
        if self.marks.mute.as_ref().is_some_and(|mute| is_past(&mute.until, Duration::ZERO)) {
            self.set_mute(None);
        }
        self.marks
            .blames
            .retain(|it| it.confirmed || !is_past(&it.last_blamed, SUSPICION_LIFETIME));
    }

    pub fn apply(&mut self, Delivery { notice, uid, is_trusted }: Delivery) {
        match notice {
            Notice::Run(outcome) => self.note_run(&outcome, uid, is_trusted),
            Notice::Drain { launcher, codes } => {
                self.suspect_anew(&codes, uid);
                if is_trusted {
                    self.note_drain(launcher, codes);
                }
            }
            Notice::Mute { seconds, reason } => {
                let until = stamp(self.moment.now + Duration::from_secs(seconds).min(MAX_MUTE));
                self.set_mute(Some(Mute { until, reason }));
            }
            Notice::EndMute => self.set_mute(None),
            Notice::ForgetBlame => {
                self.marks.cleared.extend(self.marks.drains.values().flatten().cloned());
                self.clear("forgotten", uid, |_| true);
            }
        }
    }

    fn is_rail(&self, device: &str, port: u32) -> bool {
        self.moment.rails.contains(&(device, port))
    }

    fn note_run(&mut self, outcome: &RunOutcome, uid: u32, is_trusted: bool) {
        let ports = outcome.ports.iter().filter(|it| self.is_rail(&it.device, it.port));
        let ports = ports.collect_vec();
        let has_fault = ports.iter().any(|it| !it.faults.is_empty());
        let has_passed = !has_fault
            && !ports.is_empty()
            && ports.iter().all(|it| it.passed.contains(&TrafficTest::Reach));
        let result = match (has_fault, has_passed) {
            (true, _) => "blamed",
            (_, true) => "passed",
            _ => "undecided",
        };
        self.record(EventKind::Preflight, "run", None, Some(result.into())).at_will_of = Some(uid);

        if is_trusted {
            let rails = self.moment.rails;
            self.clear("cleared", uid, |blame| {
                let is_passed = |port: &&PortOutcome| clears(port, outcome.min_gbps, blame);
                match ports.iter().find(|it| (&it.device, it.port) == (&blame.device, blame.port)) {
                    Some(port) => is_passed(port),
                    // The card has been renamed or removed, so only the present ones can be tested.
                    None if !rails.contains(&(&blame.device, blame.port)) => {
                        has_passed && ports.iter().all(is_passed)
                    }
                    None => false,
                }
            });
        }
        // Another user's job can slow a port or fill a GPU, and must not get the node drained.
        let is_alone = self.moment.users.is_some_and(|all| all.iter().all(|&it| it == uid));
        for port in ports {
            for code in &port.faults {
                let Some(test) = code.traffic_test() else { continue };
                let confirmed =
                    is_trusted && port.is_conclusive && (test == TrafficTest::Reach || is_alone);
                let classes = port.classes.iter().filter(|_| confirmed && port.drops_a_class);
                self.blame(PortBlame {
                    code: code.clone(),
                    device: port.device.clone(),
                    port: port.port,
                    confirmed,
                    uid,
                    min_gbps: outcome.min_gbps.filter(|_| confirmed && test == TrafficTest::Speed),
                    classes: classes.take(MAX_CLASSES).copied().collect(),
                    ..PortBlame::default()
                });
            }
        }
    }

    /// A node that is drained for a blame, and has lost the record of it, must still be retested.
    fn suspect_anew(&mut self, codes: &[FindingCode], uid: u32) {
        for code in codes.iter().filter(|code| code.traffic_test().is_some()) {
            let is_on_record = |it: &PortBlame| {
                it.code == *code && it.confirmed && self.is_rail(&it.device, it.port)
            };
            if self.marks.cleared.contains(code) || self.marks.blames.iter().any(is_on_record) {
                continue;
            }
            for &(device, port) in self.moment.rails {
                let (code, device) = (code.clone(), device.into());
                self.blame(PortBlame { code, device, port, uid, ..PortBlame::default() });
            }
        }
    }

    fn blame(&mut self, mut new: PortBlame) {
        let now = stamp(self.moment.now);
        (new.since, new.last_blamed) = (now.clone(), now);
        let is_same =
            |it: &PortBlame| (&it.code, &it.device, it.port) == (&new.code, &new.device, new.port);
        let at = self.marks.blames.iter().position(is_same);
        if new.confirmed {
            self.marks.cleared.remove(&new.code);
        }
        match at.map(|at| &mut self.marks.blames[at]) {
            Some(old) if old.confirmed && !new.confirmed => {}
            Some(old) if old.confirmed == new.confirmed => {
                old.last_blamed = new.last_blamed;
                old.min_gbps = old.min_gbps.into_iter().chain(new.min_gbps).reduce(f32::max);
            }
            old => {
                let before = old.map(|it| state(it));
                self.record_port(&new, before, state(&new)).at_will_of =
                    (!new.confirmed).then_some(new.uid);
                if let Some(at) = at {
                    self.marks.blames.remove(at);
                }
                self.marks.blames.push(new);
            }
        }
    }

    fn clear(&mut self, how: &str, uid: u32, is_cleared: impl Fn(&PortBlame) -> bool) {
        let (gone, kept): (Vec<_>, _) = self.marks.blames.drain(..).partition(is_cleared);
        self.marks.blames = kept;
        for blame in gone {
            self.record_port(&blame, Some(state(&blame)), how).at_will_of =
                (!blame.confirmed).then_some(uid);
            // A port that is still suspected may be the one whose record was lost.
            let stays =
                |it: &PortBlame| it.code == blame.code && (it.confirmed || !blame.confirmed);
            if !self.marks.blames.iter().any(stays) {
                self.marks.cleared.insert(blame.code);
            }
        }
    }

    fn note_drain(&mut self, launcher: String, codes: Vec<FindingCode>) {
        let before = self.marks.drains.remove(&launcher).unwrap_or_default();
        if before != codes {
            let words = |all: &[FindingCode]| (!all.is_empty()).then(|| all.iter().join(","));
            self.record(EventKind::Drain, &launcher, words(&before), words(&codes));
        }
        if !codes.is_empty() {
            self.marks.drains.insert(launcher, codes);
        } else if !before.is_empty() && self.marks.drains.is_empty() {
            // The proof has served, and must not pass for that of a later drain.
            self.marks.cleared.clear();
        }
    }

    fn set_mute(&mut self, mute: Option<Mute>) {
        let before = std::mem::replace(&mut self.marks.mute, mute.clone());
        if let Some(Mute { reason, .. }) = mute.as_ref().or(before.as_ref()) {
            let [before, after] = [&before, &mute].map(|it| Some(it.as_ref()?.until.clone()));
            self.record(EventKind::Mute, reason, before, after);
        }
    }

    fn record_port(&mut self, of: &PortBlame, before: Option<&str>, after: &str) -> &mut Happening {
        let (before, after) = (before.map(Into::into), Some(after.into()));
        let happening = self.record(EventKind::Preflight, of.code.as_str(), before, after);
        (happening.event.device, happening.event.port) = (Some(of.device.clone()), Some(of.port));
        happening
    }

    fn record(
        &mut self,
        kind: EventKind,
        what: &str,
        before: Option<String>,
        after: Option<String>,
    ) -> &mut Happening {
        let (time, what) = (stamp(self.moment.now), what.into());
        let event = Event { time, kind, what, before, after, ..Event::default() };
        self.happenings.push(Happening { event, at_will_of: None });
        self.happenings.last_mut().expect("one has just been added")
    }
}

/// Whether the port has passed the very test for which it was blamed.
fn clears(port: &PortOutcome, min_gbps: Option<f32>, blame: &PortBlame) -> bool {
    blame.code.traffic_test().is_some_and(|test| port.passed.contains(&test))
        && !port.faults.contains(&blame.code)
        && blame.min_gbps <= min_gbps
        && blame.classes.iter().all(|class| port.classes.contains(class))
}
