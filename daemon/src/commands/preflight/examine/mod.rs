//! One rank's look at itself: observe, prove and judge, as the job.

mod daemon;

use std::sync::Arc;

use rdma_health_probes::Roots;

use crate::config::Config;
use crate::judge::job as judge;
use crate::launchers::measured;
use crate::model::own::Own;
use crate::model::preflight::{Examination, Library};
use crate::observe::job as observe;
use crate::prove::job as prove;

/// It changes nothing in this process, which may go on to become the job's command.
pub fn examine(config: &Arc<Config>, roots: Roots, library: Option<Library>) -> Examination {
    let own = &observe::own(config, &roots);
    let view = observe::observe(config, roots.clone(), own, library);
    let other = observe::other_library(own, view.library).filter(|_| library.is_none());
    let tested = prove_and_judge(view, own, config, &roots);
    let Some(other) = other else { return tested };
    let view = observe::observe(config, roots, own, Some(other));
    judge::beside(tested, other, judge::examine(&view, config, own, None))
}

fn prove_and_judge(
    mut view: observe::JobView,
    own: &Own,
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
