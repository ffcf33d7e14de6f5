//! Applies the table of rules to this very process, for `preflight` and for the caller of `check`.

use rdma_health_probes::Fault;

use super::{Case, InPreflight, JudgedJob, RULES, Rule};
use crate::config::Config;
use crate::node::facts::environment::Environment;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::launchers::predict::Node;
use crate::node::launchers::{Kind, Observation, measured};
use crate::report::{Code, Finding, PerResource, Prediction, Role, Severity};
use crate::units::hostlist;

pub struct MeasuredJob<'a> {
    pub(super) node: Node<'a>,
    pub(super) process: &'a ProcessEnv,
    pub(super) environment: Environment,
}

impl<'a> MeasuredJob<'a> {
    /// `predicted` is what the node's daemon predicts for the launcher that started this process.
    pub fn new(
        observation: &'a Observation,
        config: &'a Config,
        process: &'a ProcessEnv,
        predicted: Option<&PerResource<Prediction>>,
    ) -> Self {
        // A job is running here, whatever the host is otherwise for.
        let node = Node { roles: vec![Role::Compute], ..Node::new(observation, config) };
        Self { node, process, environment: measured::environment(process, predicted) }
    }

    /// `has_all_rails` is false for a job that selected, or was given, only some of the ports.
    pub fn findings(&self, has_all_rails: bool) -> Vec<Finding> {
        let (case, job) = (&Case::inside_job(&self.node), self.judged("this job", "This job"));
        let rails = &case.hardware.rails;
        let is_proved = case.hardware.usable().all(|device| case.trial_passed(device));
        let apply = |rule: &Rule| {
            let (mut findings, is_vital) = match rule {
                // Skip the rules about limits if the job has no RDMA port to use anyway.
                Rule::Job(rule) if !rails.is_empty() => {
                    let mut findings = rule(case, &job);
                    // The job's own trials have shown that an unreadable limit does not stop it.
                    findings.retain(|it| !(is_proved && it.code == Code::SourceUnreadable));
                    (findings, true)
                }
                Rule::Host(rule, _, InPreflight::Vital) => (rule(case), true),
                Rule::Host(rule, _, InPreflight::Applies) => (rule(case), false),
                Rule::Host(rule, _, InPreflight::IfAllRails) if has_all_rails => {
                    (rule(case), false)
                }
                _ => return Vec::new(),
            };
            findings
                .retain(|it| (is_vital && it.severity == Severity::Fail) || !case.is_silenced(it));
            findings
        };
        let mut findings: Vec<Finding> = Vec::new();
        for finding in RULES.iter().flat_map(apply) {
            let is_of_unused_port = (finding.device.as_ref().zip(finding.port))
                .is_some_and(|port| rails.iter().all(|rail| (&rail.device, rail.port) != port));
            // A full rdma cgroup is found twice, from its files and by the trial. Report it once.
            let is_repeated = finding.code == Code::DeviceExhausted
                && findings.iter().any(|it| it.code == finding.code && it.device == finding.device);
            if !is_of_unused_port && !is_repeated {
                findings.push(case.unless_premises_are_in_doubt(finding));
            }
        }
        findings
    }

    fn judged(&self, name: &'a str, subject: &str) -> JudgedJob<'_> {
        JudgedJob { environment: &self.environment, name, subject: subject.into(), forecast: None }
    }
}

/// The failures that await programs started by the caller of `check`. Their scope is `job`, so the
/// host's status does not change. `closed` are the devices that the caller may not open.
pub fn of_caller(
    observation: &Observation,
    config: &Config,
    process: &ProcessEnv,
    closed: &[(String, Fault)],
) -> Vec<Finding> {
    let mut caller = MeasuredJob::new(observation, config, process, None);
    if caller.node.usable_devices == 0 {
        return Vec::new();
    }
    // Ignore the caller's cgroup limits: the trials run in that cgroup and already report them.
    caller.environment.cgroup_limits = Environment::no_cgroup();
    let profile = measured::caller();
    let is_job = process.container.is_some()
        || process.wrapper.is_some()
        || measured::launcher(process).is_some_and(|it| it.kind == Kind::Scheduler);
    let subject = if is_job { "This job".into() } else { profile.jobs() };
    let (case, job) = (Case::inside_job(&caller.node), caller.judged(profile.name, &subject));
    let mut findings = Vec::from_iter(RULES.iter().flat_map(|rule| match rule {
        Rule::Job(rule) => rule(&case, &job),
        _ => Vec::new(),
    }));
    // A container is often given only some devices on purpose, so only the lack of all fails.
    if let Some((_, why)) = closed.first().filter(|_| closed.len() == caller.node.usable_devices) {
        let code = if why.is_absent() { Code::DeviceNodeMissing } else { Code::DeviceNodeClosed };
        let devices = hostlist::fold(closed.iter().map(|(device, _)| device));
        let summary = format!("{subject} cannot open {devices}: {why}.");
        findings.push(Finding::new(code, summary).at_step("open"));
    }
    let failures = findings.into_iter().filter(|it| it.severity == Severity::Fail).map(|finding| {
        (caller.advise(finding).for_launcher(profile.name))
            .adding("`rdma-health preflight`, run in the same place, tests it as the job.")
    });
    failures.filter(|finding| !case.is_silenced(finding)).collect()
}
