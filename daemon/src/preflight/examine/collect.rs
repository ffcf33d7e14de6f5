//! The host as one job sees it.

use rdma_health_probes::Roots;

use crate::config::Config;
use crate::node::collect::{CycleOptions, Observer, Viewpoint};
use crate::node::facts::process_env::ProcessEnv;
use crate::node::launchers::Observation;
use crate::node::libraries::Library;
use crate::report::Finding;

/// An observation without launchers, whose rails are the ports that the job would use.
pub struct JobView {
    pub observation: Observation,
    pub library: Library,
    /// The devices of the rails that the job's container was not given.
    pub withheld: Vec<String>,
    /// What the node's daemon has found, if it was asked.
    pub daemon_findings: Vec<Finding>,
}

pub fn observe(
    config: &Config,
    roots: Roots,
    env: &ProcessEnv,
    library: Option<Library>,
) -> JobView {
    let observation = Observer::new(config, roots, None)
        .observe_as(Viewpoint::Job { env, library }, CycleOptions::once(config));
    let hardware = &observation.facts.hardware;
    let library = hardware.library_files.job_library.unwrap_or_default();
    JobView {
        library,
        withheld: hardware.withheld.clone(),
        observation,
        daemon_findings: Vec::new(),
    }
}
