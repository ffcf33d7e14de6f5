//! The codes that only a run between hosts can give, and the findings made of them.

use crate::model::report::{Code, Finding, Fix, Scope, Severity};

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
        use Severity::{Fail, Info, Warn};
        let (code, severity) = match self {
            Self::PathDead => ("path_dead", Fail),
            Self::PathMtu => ("path_mtu", Fail),
            Self::TransferFailed => ("transfer_failed", Fail),
            Self::LinkSlow => ("link_slow", Warn),
            Self::LinkCrippled => ("link_slow", Fail),
            Self::RankMissing => ("rank_missing", Fail),
            Self::RendezvousUnreachable => ("rendezvous_unreachable", Info),
            Self::RailMissing => ("rail_missing", Warn),
            Self::TrafficUntested => ("traffic_untested", Info),
            Self::GidIndexWrong => (Code::GidIndexWrong.as_str(), Fail),
            Self::MtuDiffers => (Code::MtuDiffers.as_str(), Warn),
            Self::TrialFailed => (Code::TrialFailed.as_str(), Fail),
            Self::TrialStuck => (Code::TrialStuck.as_str(), Info),
            Self::TrialCrashed => (Code::TrialCrashed.as_str(), Info),
        };
        Finding {
            code: code.into(),
            severity,
            scope: Scope::Job,
            leaves_unknown: severity == Info,
            summary,
            fix: Fix::advice(advice),
            ..Finding::default()
        }
    }
}
