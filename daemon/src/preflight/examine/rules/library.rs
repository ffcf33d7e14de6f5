//! What a job's library settings do to it as a whole, whichever ports it has.

use crate::node::facts::Hardware;
use crate::node::libraries::{self, Libraries, Ucx};
use crate::node::rules::Verdict;
use crate::preflight::results::{Examination, Library};
use crate::report::{Code, Finding, Severity};
use rdma_health_probes::library_conf::Line;

/// What a setting of the library that was not tested can be blamed for.
const OF_SETTINGS: [Code; 3] = [Code::GidIndexWrong, Code::PkeyUnusable, Code::LinkLayersMixed];

/// The line that keeps UCX off every rail, though it selects some.
pub fn ucx_obstacle<'a>(hardware: &Hardware, ucx: &Ucx<'a>) -> Option<&'a Line> {
    let has_mlx5 = hardware
        .devices
        .iter()
        .any(|it| it.sysfs.driver.as_ref().is_none_or(|it| it.contains("mlx5")));
    let has_rail = hardware.rails.iter().any(|rail| rail.ucx.is_some());
    ucx.refused().or_else(|| ucx.without_rdma(has_mlx5)).filter(|_| has_rail)
}

pub fn ucx_without_rdma(hardware: &Hardware) -> Option<Finding> {
    let line = ucx_obstacle(hardware, &Libraries::new(&hardware.library_files).ucx)?;
    let (text, place) = (libraries::text(line), libraries::place(line));
    let finding = Finding::new(
        Code::NoActivePort,
        format!("With `{text}` ({place}), UCX uses no RDMA port."),
    );
    let is_on_purpose =
        line.name == Ucx::TRANSPORTS && line.value.split(',').any(|it| it == "tcp" || it == "^ib");
    Some(if is_on_purpose { finding.at_most(Severity::Warn) } else { finding })
}

/// Adds what would stop the job if it used `other` too, which it has settings for.
pub fn beside(mut tested: Examination, other: Library, found: Examination) -> Examination {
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
    tested.findings.sort_by_key(|finding| (finding.severity, !finding.leaves_unknown));
    super::bound::fit(tested)
}
