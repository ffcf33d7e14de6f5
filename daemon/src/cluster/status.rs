//! The status of many hosts together.

use crate::report::{Finding, Status};

/// What only a comparison of the hosts shows.
#[derive(Debug, Default)]
pub struct Comparison<'a> {
    /// Those that take the reports of several hosts.
    pub findings: Vec<&'a Finding>,
    /// Whether a host differs from its peers.
    pub has_drift: bool,
    /// Whether a host that was asked about has no report to go by.
    pub has_gaps: bool,
}

/// Each host's own status counts as it is. The comparison can only add to them.
pub fn status(own: impl IntoIterator<Item = Status>, added: &Comparison) -> Status {
    let own = own.into_iter().reduce(Status::worst).unwrap_or(Status::Unknown);
    (added.findings.iter().map(|finding| finding.status()))
        .chain(added.has_drift.then_some(Status::Warn))
        .chain(added.has_gaps.then_some(Status::Unknown))
        .fold(own, Status::worst)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Code, Scope, Severity};

    #[test]
    fn the_gravest_of_the_hosts_and_of_what_the_comparison_adds_wins() {
        use Status::*;
        let fails = Finding {
            severity: Severity::Fail,
            scope: Scope::Submit,
            ..Finding::new(Code::MemlockLow, "")
        };
        let unsure = Finding::new(Code::SourceUnreadable, "");
        let found = |finding| Comparison { findings: vec![finding], ..Comparison::default() };
        let with = |has_drift, has_gaps| Comparison { findings: vec![], has_drift, has_gaps };
        for (own, added, expected) in [
            (&[Ok, Ok][..], with(false, false), Ok),
            (&[], with(false, false), Unknown),
            (&[Ok, Warn], with(false, false), Warn),
            (&[Ok], with(true, false), Warn),
            (&[Ok], with(false, true), Unknown),
            (&[Fail, Ok], with(true, true), Fail),
            (&[Ok, Warn], found(&fails), Fail),
            (&[Ok], found(&unsure), Unknown),
        ] {
            assert_eq!(status(own.iter().copied(), &added), expected, "{own:?} {added:?}");
        }
    }
}
