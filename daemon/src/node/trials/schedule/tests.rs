//! The schedule on a clock that the tests set, with one cycle a minute and trials every five.

use rdma_health_probes::access::Uverbs;
use rdma_health_probes::verbs::{Path, Step};

use super::*;
use crate::node::facts::trial::{Chooser, Errno, Failure};
use crate::report::Limit;

const MINUTE: Duration = Duration::from_secs(60);
const REQUIRED: u64 = 48 << 20;
const AMPLE: Load = Load {
    memlock: Limit::Unlimited,
    nofile: None,
    address_space: None,
    bytes_per_device: REQUIRED,
};
const PASSED: Outcome = Outcome::Finished { failure: None, pinned_bytes: REQUIRED };
const REFUSED: Outcome = Outcome::Finished {
    failure: Some(Failure { step: Step::Cq, errno: Errno::NoMemory }),
    pinned_bytes: 0,
};

struct Rig {
    schedule: Schedule,
    now: Instant,
    device: Device,
    loads: Vec<Load>,
    paths: Paths,
    outcome: Outcome,
    fresh: bool,
    announced: bool,
    spares_jobs: bool,
}

impl Rig {
    fn new(holding: Holding) -> Self {
        let node = Err(FaultKind::Skipped.because("not looked at"));
        let access = Access::Through(Uverbs { path: String::new(), numbers: None, node });
        Self {
            schedule: Schedule::default(),
            now: Instant::now(),
            device: Device { usable: true, access, holding, ..Device::default() },
            loads: vec![AMPLE],
            paths: Paths::new(),
            outcome: PASSED,
            fresh: false,
            announced: false,
            spares_jobs: true,
        }
    }

    /// Runs `cycles` cycles, and returns the number of the cycle in which each trial ran.
    fn run(&mut self, cycles: u32) -> Vec<u32> {
        let mut tried = Vec::new();
        for cycle in 0..cycles {
            let inputs = CycleInputs {
                now: self.now,
                fresh: self.fresh,
                announced: self.announced,
                spares_jobs: self.spares_jobs,
                interval: 5 * MINUTE,
                jitter: 0.49,
                required_memlock: REQUIRED,
                loads: &self.loads,
                paths: &self.paths,
                devices: std::slice::from_ref(&self.device),
            };
            for trial in self.schedule.plan(&inputs) {
                self.schedule.record(
                    &trial,
                    [(String::new(), self.outcome.clone())].into(),
                    self.now,
                );
                self.schedule.record_paths(&trial, &self.paths, &Results::default());
                tried.push(cycle);
            }
            self.now += MINUTE;
        }
        tried
    }

    fn last(&self) -> Trial {
        self.schedule.trials(&self.loads, self.now, false).remove(0)
    }
}

#[test]
fn an_idle_device_is_tried_at_the_start_and_then_at_the_interval() {
    assert_eq!(Rig::new(Holding::Idle).run(12), [0, 5, 10]);
}

#[test]
fn a_schedulers_job_is_left_alone_for_as_long_as_it_runs() {
    let mut rig = Rig::new(Holding::Job);
    assert_eq!(rig.run(1001), [0; 0]);
    rig.device.holding = Holding::Idle;
    assert_eq!(rig.run(1), [0]);
}

#[test]
fn any_other_holder_only_puts_trials_off() {
    assert_eq!(Rig::new(Holding::Unscheduled).run(120), [50, 100]);
    assert_eq!(Rig::new(Holding::Unknown).run(120), [0, 50, 100]);
}

#[test]
fn a_held_device_is_tried_when_that_is_asked_for() {
    let mut rig = Rig { fresh: true, ..Rig::new(Holding::Job) };
    assert_eq!(rig.run(2), [0, 1]);
    assert!(!rig.last().idle);
    assert_eq!(Rig { spares_jobs: false, ..Rig::new(Holding::Job) }.run(6), [0, 5]);
}

#[test]
fn a_failure_is_believed_once_it_repeats_and_is_retried_quickly_for_a_while() {
    let mut rig = Rig { outcome: REFUSED, ..Rig::new(Holding::Idle) };
    assert_eq!((rig.run(1), rig.last().confirmed), (vec![0], false));
    assert_eq!((rig.run(1), rig.last().confirmed), (vec![0], true));
    assert_eq!(rig.run(15), [0, 1, 2, 3, 4, 5, 6, 7, 8, 13]);
}

#[test]
fn a_failure_is_retried_beside_a_job_and_must_then_repeat_on_the_idle_device() {
    let mut rig = Rig { outcome: REFUSED, ..Rig::new(Holding::Idle) };
    rig.run(12);
    rig.device.holding = Holding::Job;
    assert_eq!(rig.run(2), [0, 1]);
    rig.device.holding = Holding::Idle;
    assert_eq!((rig.run(1), rig.last().confirmed), (vec![0], false));
}

#[test]
fn a_failure_that_the_limit_explains_is_not_retried() {
    let loads = vec![Load { memlock: Limit::Finite(65536), ..AMPLE }];
    assert_eq!(Rig { outcome: REFUSED, loads, ..Rig::new(Holding::Idle) }.run(6), [0, 5]);
}

#[test]
fn nothing_is_tried_behind_a_trial_that_hung_until_the_next_is_due() {
    let outcome = Outcome::Interrupted { step: Step::Qp, fault: FaultKind::Timeout.because("") };
    let mut rig = Rig { outcome, ..Rig::new(Holding::Idle) };
    rig.run(1);
    rig.loads.push(Load { nofile: Some(Limit::Finite(64)), ..AMPLE });
    assert_eq!(rig.run(4), [0; 0]);
    assert!(rig.schedule.lacking_caps(std::slice::from_ref(&rig.device)).is_empty());
    rig.outcome = PASSED;
    assert_eq!(rig.run(1), [0, 0]);
}

#[test]
fn a_new_limit_or_a_changed_device_is_tried_at_once_and_its_old_trial_is_dropped() {
    let mut rig = Rig::new(Holding::Idle);
    rig.run(2);
    rig.loads = vec![Load { memlock: Limit::Finite(1 << 30), ..AMPLE }];
    assert_eq!((rig.run(2), rig.schedule.records.len()), (vec![0], 1));

    (rig.device.sysfs.firmware, rig.device.holding) = (Some("new".into()), Holding::Job);
    assert_eq!((rig.run(1), rig.schedule.records.len()), (vec![], 0));
}

#[test]
fn an_announced_cycle_tries_only_what_has_no_trial_and_confirms_no_failure() {
    let mut rig = Rig { outcome: REFUSED, announced: true, ..Rig::new(Holding::Idle) };
    assert_eq!((rig.run(60), rig.last().confirmed), (vec![0], false));
    rig.announced = false;
    assert_eq!((rig.run(1), rig.last().confirmed), (vec![0], true));
}

#[test]
fn a_new_gid_is_tried_once_in_the_next_regular_cycle() {
    let mut rig = Rig::new(Holding::Idle);
    rig.run(1);
    let path = Path {
        port: 1,
        gid_index: 1,
        gid: std::net::Ipv6Addr::LOCALHOST,
        pkey_index: 0,
        mtu: None,
    };
    (rig.paths, rig.announced) = ([(String::new(), vec![(Chooser::Port, path)])].into(), true);
    assert_eq!(rig.run(1), [0; 0]);
    rig.announced = false;
    assert_eq!(rig.run(3), [0]);
}
