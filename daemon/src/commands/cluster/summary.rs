//! Reduces the reports, as they arrive, to their summary.

use std::collections::{BTreeMap, HashSet};

use super::findings::Findings;
use super::groups::Groups;
use super::propagation::Propagation;
use crate::model::report::{Report, SCHEMA_VERSION, Status};
use crate::present::cluster::{Hosts, Summary, Unread};

/// The hosts' names, by the index of their target.
pub struct Names(Vec<String>);

impl Names {
    /// In the targets' order, whatever the order in which they answered.
    pub fn of(&self, mut members: Vec<usize>) -> Hosts {
        members.sort_unstable();
        members.dedup();
        Hosts(members.into_iter().map(|index| self.0[index].clone()).collect())
    }
}

/// The reports so far, reduced.
#[derive(Default)]
pub struct Tally {
    names: Vec<String>,
    groups: Groups,
    findings: Findings,
    propagation: Propagation,
    unread: BTreeMap<String, Vec<usize>>,
}

impl Tally {
    pub fn new(targets: usize) -> Self {
        Self { names: vec![String::new(); targets], ..Self::default() }
    }

    pub fn add(&mut self, index: usize, report: Report) {
        self.groups.add(index, &report);
        self.propagation.add(index, &report);
        self.findings.add(index, &report);
        self.names[index] = report.host;
    }

    pub fn add_unread(&mut self, index: usize, reason: String) {
        self.unread.entry(reason).or_default().push(index);
    }

    /// `label` names a target that gave no name, or one that another host of its cluster has too.
    pub fn finish(mut self, label: impl Fn(usize) -> String) -> Summary {
        let mut nameless: Vec<usize> = self.unread.values().flatten().copied().collect();
        for members in self.groups.members_by_cluster() {
            let mut taken = HashSet::new();
            nameless.extend(members.into_iter().filter(|&index| !taken.insert(&self.names[index])));
        }
        for index in nameless {
            self.names[index] = label(index);
        }
        let names = Names(self.names);

        let mut findings = self.propagation.join(&names, &mut self.findings);
        let joined = findings.iter().map(|joined| joined.finding.severity.status());
        let groups = self.groups.finish(&names);
        let status = joined
            .chain(groups.iter().map(|group| group.status))
            .chain(groups.iter().filter(|g| !g.differences.is_empty()).map(|_| Status::Warn))
            .chain(self.unread.keys().map(|_| Status::Unknown))
            .fold(Status::Ok, Status::worst);
        findings.extend(self.findings.finish(&names));
        findings.sort_by_key(|shared| {
            (shared.finding.severity, shared.finding.scope, usize::MAX - shared.hosts.0.len())
        });
        let unread = self.unread.into_iter();
        let unread = unread.map(|(reason, members)| Unread { hosts: names.of(members), reason });
        Summary { schema: SCHEMA_VERSION, status, groups, findings, unread: unread.collect() }
    }
}
