//! The codes that only a run between hosts can give, and the findings made of them.

use crate::report::{Code, Finding, Fix, Scope, Severity};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RunCode {
    PathDead,
    PathMtu,
    TransferFailed,
    LinkSlow,
    LinkCrippled,
    RankMissing,
    RendezvousUnreachable,
    RailMissing,
    TrafficUntested,
    GidIndexWrong,
    MtuDiffers,
    TrialFailed,
    TrialStuck,
    TrialCrashed,
}

impl RunCode {
    /// Its scope is the job's: a run has the job's own settings, and so can drain no node.
    pub fn raise(self, summary: String, advice: impl Into<String>) -> Finding {
        let (code, severity) = match self {
            Self::PathDead => (Code::PathDead, Severity::Fail),
            Self::PathMtu => (Code::PathMtu, Severity::Fail),
            Self::TransferFailed => (Code::TransferFailed, Severity::Fail),
            Self::LinkSlow => (Code::LinkSlow, Severity::Warn),
            Self::LinkCrippled => (Code::LinkSlow, Severity::Fail),
            Self::RankMissing => (Code::RankMissing, Severity::Fail),
            Self::RendezvousUnreachable => (Code::RendezvousUnreachable, Severity::Info),
            Self::RailMissing => (Code::RailMissing, Severity::Warn),
            Self::TrafficUntested => (Code::TrafficUntested, Severity::Info),
            Self::GidIndexWrong => (Code::GidIndexWrong, Severity::Fail),
            Self::MtuDiffers => (Code::MtuDiffers, Severity::Warn),
            Self::TrialFailed => (Code::TrialFailed, Severity::Fail),
            Self::TrialStuck => (Code::TrialStuck, Severity::Info),
            Self::TrialCrashed => (Code::TrialCrashed, Severity::Info),
        };
        let finding = Finding::new(code, summary).at_most(severity);
        finding.no_wider_than(Scope::Job).with_fix(Fix::advice(advice))
    }
}
