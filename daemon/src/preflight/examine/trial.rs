//! Runs a trial (creating queues and registering memory) under the job's own user and limits.

use std::time::Duration;

use rdma_health_probes::child::Runner;
use rdma_health_probes::verbs::{self, Load, Request, Step};

use crate::config::Config;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::facts::trial::{Errno, Failure, Trial};
use crate::node::launchers::Observation;
use crate::node::launchers::predict::{self, Node};
use crate::node::trials;
use crate::node::trials::paths::{self, PathHistory};

/// Runs no trial where sysfs is a saved copy, since no device then has a uverbs node.
pub fn prove(observation: &mut Observation, config: &Config, env: &ProcessEnv) {
    let node = Node::new(observation, config);
    let is_short = !env.ipc_lock && env.limits.memlock.is_below(node.required_memlock);
    let Some(load) = predict::load(&node, &env.limits) else { return };
    let facts = &mut observation.facts;
    let paths = paths::choose(&facts.hardware);
    let request =
        trials::request(&Vec::from_iter(facts.hardware.usable()), Some(load), Some(&paths));
    if request.devices.is_empty() {
        return;
    }
    let of_device = |name: &str| paths.get(name).map_or(&[][..], Vec::as_slice);
    let runner = Runner::new(config.trial_timeout);
    let results = verbs::run(&runner, &Request { as_caller: true, ..request });

    for device in facts.hardware.devices.iter_mut() {
        // The size of a CQ bounds how many queue pairs NCCL can have for each connection.
        let entries = results.caps.get(device.name()).and_then(|it| it.get_key_value("max_cqe"));
        device.caps.extend(entries.map(|(name, &count)| (name.clone(), count)));
    }
    for (device, outcome) in results.outcomes {
        let mut trial = Trial {
            load,
            unhindered: true,
            device,
            outcome,
            age: Duration::ZERO,
            confirmed: true,
            idle: false,
        };
        trial.unhindered = !trial.failure().is_some_and(|it| is_from_a_limit(it, &load, is_short));
        facts.proof.trials.push(trial);
    }
    for (device, found) in results.connections {
        let mut answers = PathHistory::default();
        answers.record(of_device(&device), &found);
        facts.proof.attempts.insert(device.clone(), answers.attempts(of_device(&device), true));
        facts.proof.dma_buf.extend(found.dma_buf.map(|is_taken| (device, is_taken)));
    }
}

/// Whether one of the job's limits caused the failure. A job cannot lift its limits for a second
/// trial to compare with, so this goes by the step and the error.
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
