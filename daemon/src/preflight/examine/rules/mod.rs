//! Turns the findings about this very process into a rank's examination.

mod addressing;
mod bound;
mod classes;
mod routes;

use crate::config::Config;
use crate::node::facts::Hardware;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::launchers::{Observation, measured};
use crate::node::libraries::Libraries;
use crate::node::libraries::gpu_direct::GpuDirectSettings;
use crate::node::rules::{MeasuredJob, Verdict};
use crate::preflight::rendezvous::launchers_switches;
use crate::preflight::results::{Examination, Library};
use crate::report::{Code, Finding, PerResource, Prediction, Severity};
use crate::units::hostlist;

/// The codes that `with_other_library` reports: faults that NCCL's or UCX's settings can cause.
const OF_SETTINGS: [Code; 4] =
    [Code::GidIndexWrong, Code::PkeyUnusable, Code::LinkLayersMixed, Code::SettingRefused];

/// Builds this rank's result. `predicted` holds the limits the daemon expects under its launcher.
pub fn examine(
    observation: &Observation,
    daemon_findings: &[Finding],
    config: &Config,
    own: &ProcessEnv,
    predicted: Option<&PerResource<Prediction>>,
) -> Examination {
    let job = MeasuredJob::new(observation, config, own, predicted);
    let (facts, hardware) = (&observation.facts, &observation.facts.hardware);
    let libraries = Libraries::new(&hardware.library_files);
    let has_all_rails = libraries.selections().next().is_none() && hardware.withheld.is_empty();

    let mut findings = job.findings(has_all_rails);
    findings.extend(withheld(&hardware.withheld));
    findings.extend(unseen_redirects(hardware, daemon_findings));
    let library = hardware.library_files.job_library.unwrap_or_default();
    let ports = routes::ports(facts, library, &mut findings);
    let mut findings = Vec::from_iter(findings.into_iter().map(|finding| job.advise(finding)));
    findings.sort_by_key(Finding::sort_key);
    let host = measured::host_name(own).or(facts.host.name.for_display().map(String::as_str));
    bound::fit(Examination {
        gpu_direct: GpuDirectSettings::of(&hardware.library_files),
        host: host.unwrap_or(crate::node::rules::describe::NAMELESS).into(),
        status: Verdict::of(&Vec::from_iter(&findings)).status,
        switches: host.and_then(|host| launchers_switches(own, host)).unwrap_or_default(),
        findings,
        addressing: addressing::of(facts, &ports).into(),
        ports,
        sockets: Default::default(),
    })
}

/// A job may have settings for both NCCL and UCX, of which only one is tested. This adds to `tested`
/// a warning for each failure in `found`, the examination for the library `other`.
pub fn with_other_library(
    mut tested: Examination,
    other: Library,
    found: Examination,
) -> Examination {
    let is_fatal = |it: &Finding| {
        it.severity == Severity::Fail && OF_SETTINGS.iter().any(|code| it.code == *code)
    };
    let warning = |finding: Finding| {
        let summary =
            format!("If this job uses {other}, which was not tested: {}", finding.summary);
        Finding { summary, ..finding }.at_most(Severity::Warn)
    };
    let warnings: Vec<_> = found.findings.into_iter().filter(is_fatal).map(warning).collect();
    tested.status = tested.status.worst(Verdict::of(&Vec::from_iter(&warnings)).status);
    tested.findings.extend(warnings);
    tested.findings.sort_by_key(Finding::sort_key);
    bound::fit(tested)
}

/// Copies the daemon's findings on PCIe ACS redirection for the job's devices, because only root
/// can read a bridge's ACS settings.
fn unseen_redirects(hardware: &Hardware, of_daemon: &[Finding]) -> impl Iterator<Item = Finding> {
    let unread =
        hardware.usable().filter(|device| device.has_unread_bridge && device.redirect.is_none());
    unread.filter_map(|device| {
        let is_its = |it: &&Finding| {
            it.code == Code::AcsRedirect && it.device.as_deref() == Some(device.name())
        };
        Some(of_daemon.iter().find(is_its)?.clone().at_most(Severity::Warn))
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
