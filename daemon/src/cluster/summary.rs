//! Reduces the reports, as they arrive, to their summary.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, SystemTime};

use super::age::Ages;
use super::changes::Changes;
use super::findings::Findings;
use super::groups::Groups;
use super::propagation::Propagation;
use super::rails::Rails;
use crate::cluster::status::{self, Comparison};
use crate::cluster::view::{Caveats, Hosts, Summary, Survey, Unread, Version};
use crate::report::{Report, SCHEMA_VERSION};

/// The hosts' names, by the index of their target.
pub struct Names(Vec<String>);

impl Names {
    pub fn one(&self, index: usize) -> &str {
        &self.0[index]
    }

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
    ages: Ages,
    groups: Groups,
    findings: Findings,
    propagation: Propagation,
    rails: Rails,
    changes: Option<Changes>,
    versions: BTreeMap<Option<String>, Vec<usize>>,
    unread: BTreeMap<String, Vec<usize>>,
}

impl Tally {
    pub fn new(targets: usize, since: Option<SystemTime>) -> Self {
        let changes = since.map(Changes::new);
        Self { names: vec![String::new(); targets], changes, ..Self::default() }
    }

    pub fn add(&mut self, index: usize, report: Report) {
        self.ages.add(index, &report.collected_at);
        self.groups.add(index, &report);
        self.rails.add(index, &report);
        if let Some(changes) = &mut self.changes {
            changes.add(index, &report);
        }
        self.propagation.add(index, &report);
        self.findings.add(index, &report);
        self.versions.entry(report.version).or_default().push(index);
        self.names[index] = report.host;
    }

    pub fn add_unread(&mut self, index: usize, reason: String) {
        self.unread.entry(reason).or_default().push(index);
    }

    /// `label` names a target that gave no name, or one that another host of its cluster has too.
    /// Old reports bear on the status only where `max_age` is given.
    pub fn finish(
        mut self,
        label: impl Fn(usize) -> String,
        now: SystemTime,
        max_age: Option<Duration>,
    ) -> Survey {
        let mut nameless: Vec<usize> = self.unread.values().flatten().copied().collect();
        for members in self.groups.members_by_cluster() {
            let mut taken = HashSet::new();
            nameless.extend(members.into_iter().filter(|&index| !taken.insert(&self.names[index])));
        }
        for index in nameless {
            self.names[index] = label(index);
        }
        let names = Names(self.names);

        let joined = self.propagation.join(&names, &mut self.findings);
        let groups = self.groups.finish(&names);
        let old = self.ages.old(now, max_age, &names);
        let (remarks, libraries) = self.rails.finish(&names);
        let differing = groups.iter().filter(|group| !group.differences.is_empty());
        let differing =
            differing.flat_map(|it| it.hosts.0.iter().map(|host| (&it.peers.cluster, &**host)));
        let remarked = remarks.iter().map(|it| (&it.cluster, names.one(it.index)));
        let unlike_peers = differing.chain(remarked).collect::<HashSet<_>>().len();
        let added = Comparison {
            findings: joined.iter().map(|joined| &joined.finding).collect(),
            has_drift: unlike_peers > 0,
            has_gaps: !self.unread.is_empty() || (max_age.is_some() && !old.is_empty()),
        };
        let status = status::status(groups.iter().map(|group| group.status), &added);

        for remark in remarks {
            self.findings.add_remark(names.one(remark.index), remark);
        }
        let joined = joined.into_iter().map(|finding| vec![finding]);
        let mut faults: Vec<_> = joined.chain(self.findings.finish(&names)).collect();
        faults.sort_by_cached_key(|by_fix| {
            let hosts: usize = by_fix.iter().map(|shared| shared.hosts.0.len()).sum();
            (by_fix[0].finding.severity, by_fix[0].finding.scope, Reverse(hosts))
        });
        let fault_sizes = faults.iter().map(Vec::len).collect();
        let findings = faults.into_iter().flatten().collect();
        let unread = self.unread.into_iter();
        let unread = unread.map(|(reason, members)| Unread { hosts: names.of(members), reason });
        let version = |(version, members)| Version { version, hosts: names.of(members) };
        let mut versions: Vec<_> = self.versions.into_iter().map(version).collect();
        versions.sort_by_key(|it| Reverse(it.hosts.0.len()));
        Survey {
            summary: Summary {
                schema: SCHEMA_VERSION,
                status,
                groups,
                findings,
                unread: unread.collect(),
            },
            caveats: Caveats { old, passed_over: Vec::new() },
            versions,
            libraries,
            history: self.changes.map(|changes| changes.finish(&names)),
            fault_sizes,
            unlike_peers,
        }
    }
}
