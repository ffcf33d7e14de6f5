//! The report in one line, for a prolog or a log.

use crate::model::report::{Code, Finding, Report, Scope, Status, TrialResult};
use crate::model::text::{count, printable};

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub status: Status,
    /// Whether a `fail` of scope `node` bears on the launcher.
    pub drains: bool,
    /// Of the findings behind the status; where the node may be drained, of those alone that say so.
    pub codes: Vec<String>,
    pub summary: String,
}

impl Answer {
    pub fn of(report: &Report, launcher: Option<&str>) -> Self {
        let bears = |finding: &&Finding| match launcher {
            Some(name) => finding.bears_on(name) && !finding.is_about_other_jobs(),
            None => finding.scope != Scope::Job,
        };
        let status = report.status;
        let mut behind: Vec<&Finding> = (report.findings.iter().filter(bears))
            .filter(|finding| status != Status::Ok && finding.status() == status)
            .collect();
        let drains = behind.iter().any(|finding| finding.fails_node());
        behind.retain(|finding| !drains || finding.fails_node());
        let mut codes: Vec<String> = Vec::new();
        for finding in &behind {
            if !codes.contains(&finding.code) {
                codes.push(finding.code.clone());
            }
        }
        let summary =
            behind.first().map_or_else(|| all_is_well(report, launcher), |it| it.summary.clone());
        Self { status, drains, codes, summary }
    }

    pub fn unknown(summary: String) -> Self {
        Self { status: Status::Unknown, drains: false, codes: Vec::new(), summary }
    }

    /// `STATUS[ CODE,CODE]: summary`.
    pub fn line(&self) -> String {
        let codes = if self.codes.is_empty() {
            String::new()
        } else {
            format!(" {}", self.codes.join(","))
        };
        format!("{}{codes}: {}", self.status, printable(&self.summary))
    }
}

/// Claims no more proof than there is.
fn all_is_well(report: &Report, launcher: Option<&str>) -> String {
    if let Some(finding) = report.findings.iter().find(|it| it.code == Code::NoDevices.as_str()) {
        return finding.summary.clone();
    }
    let trials: Vec<_> = match launcher.and_then(|name| report.launcher(name)) {
        Some(launcher) => launcher.trials.iter().collect(),
        None => report.devices.iter().flat_map(|device| &device.trial).collect(),
    };
    match trials.iter().filter(|trial| trial.result == TrialResult::Ok).count() {
        0 => "Nothing that was read stands in a job's way; no trial has proved it.".into(),
        passed => {
            format!("Nothing stands in a job's way; a trial passed on {}.", count(passed, "device"))
        }
    }
}
