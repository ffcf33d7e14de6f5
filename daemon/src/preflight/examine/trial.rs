//! The one trial that a job runs as itself.

use std::time::Duration;

use rdma_health_probes::child::Runner;
use rdma_health_probes::verbs::{self, Load, Request, Step, Target};

use crate::config::Config;
use crate::node::facts::process_env::Own;
use crate::node::facts::trial::{Errno, Failure, Outcome, Trial};
use crate::node::facts::{Access, Device, Hardware};
use crate::node::launchers::Observation;
use crate::node::launchers::predict::{self, Node};
use crate::node::trials::paths::{self, Answers};

/// There is none where sysfs is a saved copy, since no device then has a way to it.
pub fn prove(observation: &mut Observation, config: &Config, own: &Own) {
    let node = Node::new(observation, config);
    let is_short = !own.ipc_lock && own.limits.memlock.is_below(node.required_memlock);
    let Some(load) = predict::load(&node, &own.limits) else { return };
    let facts = &mut observation.facts;
    let request = request(&facts.hardware, load);
    if request.devices.is_empty() {
        return;
    }
    let paths = paths::choose(&facts.hardware);
    let of_device = |name: &str| paths.get(name).map_or(&[][..], Vec::as_slice);
    let asked =
        |it: &Target| (it.name.clone(), of_device(&it.name).iter().map(|it| it.1).collect());
    let runner = Runner::new(config.trial_timeout);
    let (results, connections) =
        verbs::run_as_caller(&runner, &request, request.devices.iter().map(asked).collect());

    for (device, outcome) in results.outcomes {
        let mut trial = Trial {
            load,
            unhindered: true,
            device,
            outcome: Outcome::from(outcome),
            age: Duration::ZERO,
            confirmed: true,
            idle: false,
        };
        trial.unhindered = !trial.failure().is_some_and(|it| is_from_a_limit(it, &load, is_short));
        facts.proof.trials.push(trial);
    }
    for (device, found) in connections {
        let mut answers = Answers::default();
        answers.record(of_device(&device), &found);
        facts.proof.attempts.insert(device.clone(), answers.attempts(of_device(&device), true));
        facts.proof.dma_buf.extend(found.dma_buf.map(|is_taken| (device, is_taken)));
    }
}

fn request(hardware: &Hardware, load: Load) -> Request {
    let target = |device: &Device| {
        let Access::Through(uverbs) = &device.access else { return None };
        Some(Target { name: device.name().into(), node: Some(uverbs.path.clone()) })
    };
    Request {
        devices: hardware.usable().filter_map(target).collect(),
        user: None,
        load: Some(load),
    }
}

/// A job cannot lift its limits for a second trial, so the failure itself must tell.
fn is_from_a_limit(failure: &Failure, load: &Load, lacks_memlock: bool) -> bool {
    match (failure.step, &failure.errno) {
        (_, Errno::TooManyFiles) => true,
        (Step::Map, _) => load.address_space.is_some(),
        (Step::List, _)
        | (Step::Open, Errno::AccessDenied | Errno::NotPermitted | Errno::NotFound) => false,
        (_, Errno::TryAgain) => false,
        _ => lacks_memlock,
    }
}
