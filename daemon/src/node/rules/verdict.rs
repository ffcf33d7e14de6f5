//! The one place where findings become a status. `check`, the routes, the metrics and, through
//! `/v1/check`, every hook take their status from here.

use itertools::Itertools;

use crate::report::{Finding, FindingCode, Status, drain_reason};

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub status: Status,
    /// Whether something that the verdict needs is unknown, even if the status is `warn` or `fail`.
    pub has_unknown: bool,
    /// Whether the node is broken for everyone, so that it may be drained.
    pub drains: bool,
    /// The codes of the findings that cause the status. If the node may be drained, only the codes
    /// that fail the node.
    pub codes: Vec<FindingCode>,
    pub summary: String,
}

impl Verdict {
    /// `findings` are those that bear on the question, the gravest first.
    pub fn of(findings: &[&Finding]) -> Self {
        let status = findings.iter().map(|it| it.status()).fold(Status::Ok, Status::worst);
        let drains = findings.iter().any(|finding| finding.fails_node());
        let is_behind = |finding: &&&Finding| {
            status != Status::Ok && finding.status() == status && finding.fails_node() == drains
        };
        let codes = findings.iter().filter(is_behind).map(|it| it.code.clone()).unique().collect();
        let mut summary = findings.iter().find(is_behind).map_or("", |it| &it.summary).to_owned();
        let unknown = findings.iter().find(|finding| finding.leaves_unknown);
        // An unknown is not mentioned if the node drains, because that line becomes the drain's
        // reason and should name only the fault.
        if let Some(unknown) = unknown.filter(|_| status != Status::Unknown && !drains) {
            summary += &format!(" Also unknown: {}", unknown.summary);
        }
        Self { status, has_unknown: unknown.is_some(), drains, codes, summary }
    }

    pub const fn unknown(summary: String) -> Self {
        Self {
            status: Status::Unknown,
            has_unknown: true,
            drains: false,
            codes: Vec::new(),
            summary,
        }
    }

    /// The verdict as `/v1/check` gives it: `STATUS[ CODE,CODE]: summary`.
    pub fn line(&self) -> String {
        drain_reason::verdict_line(self.status, &self.codes, &self.summary)
    }
}
