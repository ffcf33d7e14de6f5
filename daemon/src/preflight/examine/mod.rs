//! One rank examines itself as the job: it reads its host, runs a trial, and applies the rules.

pub mod collect;
mod daemon;
pub mod rules;
pub mod trial;

use std::sync::Arc;

use rdma_health_probes::Roots;

use crate::config::Config;
use crate::node::collect::{other_library, process_env};
use crate::node::facts::process_env::ProcessEnv;
use crate::node::launchers::measured;
use crate::preflight::examine::collect as observe;
use crate::preflight::examine::rules as judge;
use crate::preflight::examine::trial as prove;
use crate::preflight::results::{Examination, Library};

/// Changes nothing in this process, which may go on to become the job's command.
pub fn examine(config: &Arc<Config>, roots: Roots, library: Option<Library>) -> Examination {
    let own = &process_env::read(config, &roots);
    let view = observe::observe(config, roots.clone(), own, library);
    let other = other_library(own, view.library).filter(|_| library.is_none());
    let tested = prove_and_judge(view, own, config, &roots);
    let Some(other) = other else { return tested };
    let view = observe::observe(config, roots, own, Some(other));
    judge::with_other_library(tested, other, judge::examine(&view, config, own, None))
}

fn prove_and_judge(
    mut view: observe::JobView,
    own: &ProcessEnv,
    config: &Config,
    roots: &Roots,
) -> Examination {
    prove::prove(&mut view.observation, config, own);
    if view.observation.facts.hardware.usable().any(|device| device.has_unread_bridge) {
        view.daemon_findings = daemon::findings(roots);
    }
    let alone = judge::examine(&view, config, own, None);
    let has_low_limit = alone.findings.iter().any(|finding| finding.resource.is_some());
    let launcher = measured::launcher(own).filter(|_| has_low_limit);
    match launcher.and_then(|it| daemon::prediction(roots, it.name, own.variable("USER"))) {
        Some(predicted) => judge::examine(&view, config, own, Some(&predicted)),
        None => alone,
    }
}
