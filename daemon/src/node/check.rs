//! Checks this host once, without a daemon, and also judges the process that runs the check.

use std::sync::Arc;

use rdma_health_probes::Roots;

use super::collect::process_env;
use super::cycle::Collector;
use super::facts::reading::Reading;
use super::launchers::Observation;
use super::launchers::predict::Job;
use super::rules::{self, Question};
use crate::config::Config;
use crate::report::{Finding, Report};

pub fn report(config: &Arc<Config>, roots: &Roots, question: &Question) -> Report {
    let observation = Collector::new(config.clone(), roots.clone(), None).collect(true, question);
    let mut report = rules::evaluate(&observation, config, question).report;
    if question.launcher.is_none() && question.job() == Job::default() {
        report.findings.extend(of_caller(&observation, config, roots));
        report.findings.sort_by_key(Finding::sort_key);
    }
    report
}

/// The findings about a job started from the calling shell. They do not change the report's status:
/// a scheduler's health check drains the node by that status, and runs under limits that no job
/// gets.
fn of_caller(observation: &Observation, config: &Config, roots: &Roots) -> Vec<Finding> {
    let facts = &observation.facts;
    if !matches!(facts.processes.caller, Reading::Value(_)) {
        return Vec::new();
    }
    // A caller that inspects the host's root from a container does not intend to run a job in that
    // container, so the devices that the container lacks are not reported.
    let closed = match roots.rootfs.is_live() {
        true => process_env::closed_devices(&facts.hardware),
        false => Vec::new(),
    };
    rules::of_caller(observation, config, &process_env::read(config, roots), &closed)
}
