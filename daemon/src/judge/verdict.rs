//! The one place where findings become a status. `check`, the routes, the metrics and, through
//! `/v1/check`, every hook take theirs from here.

use crate::model::report::{Finding, Status};
use crate::model::text::printable;

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub status: Status,
    /// Whether the node is broken for everyone, so that it may be drained.
    pub drains: bool,
    /// Of the findings behind the status; where the node may be drained, of those alone that say so.
    pub codes: Vec<String>,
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
        let mut verdict = Self { status, drains, codes: Vec::new(), summary: String::new() };
        verdict.summary.extend(findings.iter().find(is_behind).map(|it| it.summary.as_str()));
        findings.iter().filter(is_behind).for_each(|finding| verdict.add_code(&finding.code));
        verdict
    }

    pub const fn unknown(summary: String) -> Self {
        Self { status: Status::Unknown, drains: false, codes: Vec::new(), summary }
    }

    pub(super) fn add_code(&mut self, code: &str) {
        if self.codes.iter().all(|known| known != code) {
            self.codes.push(code.into());
        }
    }

    pub(super) fn or_summary(self, summary: impl FnOnce() -> String) -> Self {
        if self.summary.is_empty() { Self { summary: summary(), ..self } } else { self }
    }

    /// `STATUS[ CODE,CODE]: summary`.
    pub fn line(&self) -> String {
        let gap = if self.codes.is_empty() { "" } else { " " };
        format!("{}{gap}{}: {}", self.status, self.codes.join(","), printable(&self.summary))
    }
}
