//! This very process, judged by the rules for a prediction.

mod advice;
mod bound;
mod library;
mod routes;

use rdma_health_probes::Fault;

use crate::config::Config;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::launchers::predict::{Forecast, Job, Node};
use crate::node::launchers::{Kind, Observation, Profile, measured};
use crate::node::libraries::Libraries;
use crate::node::rules::Verdict;
use crate::node::rules::{Case, measured as rules};
use crate::preflight::examine::collect::JobView;
use crate::preflight::results::Examination;
use crate::report::{Code, Finding, PerResource, Prediction, Role, Scope, Severity};
use crate::units::hostlist;
use advice::Adviser;
pub use library::beside;

/// `predicted` is what the node's daemon says that this job's launcher gives it.
pub fn examine(
    view: &JobView,
    config: &Config,
    own: &ProcessEnv,
    predicted: Option<&PerResource<Prediction>>,
) -> Examination {
    let node = Node { roles: vec![Role::Compute], ..Node::new(&view.observation, config) };
    let (profile, found) = measured::caller();
    let profile = Profile { name: "this job", ..profile.starting("This job") };
    let jobs = [Forecast::measured(profile, &found, measured::environment(own, predicted))];
    let hardware = &node.facts.hardware;
    let libraries = Libraries::new(&hardware.library_files);
    let has_all_rails = libraries.selections().next().is_none() && view.withheld.is_empty();

    let mut findings = rules::diagnose(&case(&node, &jobs), &jobs[0], has_all_rails);
    findings.extend(withheld(&view.withheld));
    findings.extend(unseen_redirects(view));
    findings.extend(library::ucx_without_rdma(hardware));
    let ports = routes::ports(node.facts, view.library, &mut findings);
    let adviser = Adviser { own, node: &node, job: &jobs[0].job };
    for finding in &mut findings {
        (finding.fix, finding.scope) = (adviser.advise(finding), Scope::Job);
    }
    findings.sort_by_key(|finding| (finding.severity, !finding.leaves_unknown));
    let host = measured::host_name(own).or(node.facts.host.name.for_display().map(String::as_str));
    bound::fit(Examination {
        host: host.unwrap_or(crate::node::rules::describe::NAMELESS).into(),
        status: Verdict::of(&Vec::from_iter(&findings)).status,
        findings,
        ports,
    })
}

/// What dooms the programs that the caller of `check` starts. Their scope is `job`, so the host's
/// status stays what it is. `closed` are the devices that the caller may not open.
pub fn of_caller(
    observation: &Observation,
    config: &Config,
    own: &ProcessEnv,
    closed: &[(String, Fault)],
) -> Vec<Finding> {
    let node = Node::new(observation, config);
    if node.usable_devices == 0 {
        return Vec::new();
    }
    let (mut profile, found) = measured::caller();
    let launcher = measured::launcher(own);
    if own.container.is_some()
        || own.wrapper.is_some()
        || launcher.as_ref().is_some_and(|it| it.kind == Kind::Scheduler)
    {
        profile = profile.starting("This job");
    }
    let (name, subject) = (profile.name, profile.jobs());
    let jobs = [Forecast::measured(profile, &found, measured::environment(own, None))];
    let mut findings = rules::limits(&case(&node, &jobs), &jobs[0]);
    // A container is often given some of the host's devices on purpose.
    if let Some((_, why)) = closed.first().filter(|_| closed.len() == node.usable_devices) {
        let code = if why.is_absent() { Code::DeviceNodeMissing } else { Code::DeviceNodeClosed };
        let devices = hostlist::fold(closed.iter().map(|(device, _)| device));
        findings.push(
            Finding::new(code, format!("{subject} cannot open {devices}: {why}.")).at_step("open"),
        );
    }
    let adviser = Adviser { own, node: &node, job: &jobs[0].job };
    let for_caller = |mut finding: Finding| {
        finding.fix = adviser.advise(&finding);
        finding.summary += " `rdma-health preflight`, run in the same place, tests it as the job.";
        finding.no_wider_than(Scope::Job).for_launcher(name)
    };
    let findings = findings.into_iter().filter(|it| it.severity == Severity::Fail).map(for_caller);
    findings.filter(|it| !config.silences.iter().any(|silence| silence.covers(it))).collect()
}

fn case<'a>(node: &'a Node<'a>, forecasts: &'a [Forecast<'a>]) -> Case<'a> {
    Case { node, forecasts, named: None, job: Job::default(), hide_names: true, is_measured: true }
}

/// Only root can read a bridge's ACS settings, so the daemon's word is taken for the job's devices.
fn unseen_redirects(view: &JobView) -> impl Iterator<Item = Finding> {
    let unread = view.observation.facts.hardware.usable();
    let unread = unread.filter(|device| device.has_unread_bridge && device.redirect.is_none());
    unread.filter_map(|device| {
        let is_its = |it: &&Finding| {
            it.code == Code::AcsRedirect && it.device.as_deref() == Some(device.name())
        };
        Some(view.daemon_findings.iter().find(is_its)?.clone().at_most(Severity::Warn))
    })
}

fn withheld(devices: &[String]) -> Option<Finding> {
    let summary = format!(
        "This container was not given {}, so the job does without.",
        hostlist::fold(devices)
    );
    (!devices.is_empty())
        .then(|| Finding::new(Code::DeviceNodeMissing, summary).at_most(Severity::Info))
}
