//! Jobs that have settings for both NCCL and UCX, of which `preflight` tests only one.

use crate::node::rules::Verdict;
use crate::preflight::results::{Examination, Library};
use crate::report::{Code, Finding, Severity};

/// The faults that the settings of the untested library can cause.
const OF_SETTINGS: [Code; 3] = [Code::GidIndexWrong, Code::PkeyUnusable, Code::LinkLayersMixed];

/// Adds to `tested` a warning for each failure that the job would meet if it used the library
/// `other`. `found` is the examination for that library.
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
    super::bound::fit(tested)
}
