//! Reduces the reports, as they arrive, to a survey.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, SystemTime};

use super::addressing::Holders;
use super::age;
use super::changes::Changes;
use super::findings::Findings;
use super::groups::Groups;
use super::propagation::Propagation;
use super::rails::Rails;
use super::view::{Gaps, Hosts, Muted, Survey, Unread, Version};
use crate::report::notice::Mute;
use crate::report::{Report, SCHEMA_VERSION, Status};

/// The name of each host. Until the survey is finished, a host goes by the index of its target.
pub struct HostNames(Vec<String>);

impl HostNames {
    pub fn one(&self, index: usize) -> &str {
        &self.0[index]
    }

    /// Lists hosts in the order of their targets, whatever the order in which they answered.
    pub fn of(&self, mut indices: Vec<usize>) -> Hosts {
        indices.sort_unstable();
        indices.dedup();
        Hosts(indices.into_iter().map(|index| self.0[index].clone()).collect())
    }
}

#[derive(Default)]
pub struct SurveyBuilder {
    names: Vec<String>,
    dates: Vec<(Option<SystemTime>, usize)>,
    groups: Groups,
    findings: Findings,
    propagation: Propagation,
    rails: Rails,
    holders: Holders,
    changes: Option<Changes>,
    versions: BTreeMap<Option<String>, Vec<usize>>,
    unread: BTreeMap<String, Vec<usize>>,
    /// By reason: the latest end of a mute, and the hosts.
    muted: BTreeMap<String, (String, Vec<usize>)>,
}

impl SurveyBuilder {
    pub fn new(targets: usize, since: Option<SystemTime>) -> Self {
        let changes = since.map(Changes::new);
        Self { names: vec![String::new(); targets], changes, ..Self::default() }
    }

    pub fn add(&mut self, index: usize, report: Report) {
        self.dates.push((humantime::parse_rfc3339_weak(&report.collected_at).ok(), index));
        self.groups.add(index, &report);
        self.rails.add(index, &report);
        self.holders.add(index, &report);
        if let Some(changes) = &mut self.changes {
            changes.add(index, &report);
        }
        self.propagation.add(index, &report);
        self.findings.add_report(index, &report);
        if let Some(Mute { until, reason }) = report.mute {
            let (end, hosts) = self.muted.entry(reason).or_default();
            *end = until.max(std::mem::take(end));
            hosts.push(index);
        }
        self.versions.entry(report.version).or_default().push(index);
        self.names[index] = report.host;
    }

    pub fn add_unread(&mut self, index: usize, reason: String) {
        self.unread.entry(reason).or_default().push(index);
    }

    /// `label` names a target that gave no report, or whose host name is already taken in its
    /// cluster. Old reports affect the status only if `max_age` is given.
    pub fn finish(
        mut self,
        label: impl Fn(usize) -> String,
        now: SystemTime,
        max_age: Option<Duration>,
    ) -> Survey {
        let mut nameless: Vec<usize> = self.unread.values().flatten().copied().collect();
        let mut taken = HashSet::new();
        for (index, cluster) in self.groups.cluster_of_each_host() {
            nameless.extend((!taken.insert((cluster, &self.names[index]))).then_some(index));
        }
        for index in nameless {
            self.names[index] = label(index);
        }
        let names = HostNames(self.names);

        let groups = self.groups.finish(&names);
        let (mut on_rails, libraries) = self.rails.finish(&names, &mut self.findings);
        on_rails.extend(self.holders.finish(&names, &mut self.findings));
        let mut faults = self.findings.finish(&names);
        let lacks_submit_host = self.propagation.lacks_submit_host();
        let propagated = self.propagation.join(&names, &mut faults);
        faults.sort_by_cached_key(|fault| {
            let first = &fault[0].finding;
            let hosts: usize = fault.iter().map(|it| it.hosts.0.len()).sum();
            (first.severity, first.scope, Reverse(hosts), fault[0].affected.0.is_empty())
        });
        let old = age::old_reports(self.dates, now, max_age, &names);

        let differing = groups.iter().filter(|group| !group.differences.is_empty());
        let in_settings =
            differing.flat_map(|it| it.hosts.0.iter().map(|host| (&it.peers.cluster, &**host)));
        let on_rails = on_rails.iter().map(|(cluster, index)| (cluster, names.one(*index)));
        let unlike_peers = in_settings.chain(on_rails).collect::<HashSet<_>>().len();
        let has_gaps = !self.unread.is_empty() || (max_age.is_some() && !old.is_empty());
        // Comparing the hosts can make the status graver than any host's own, but never milder.
        let status = (groups.iter().map(|group| group.status).chain([propagated]))
            .chain((unlike_peers > 0).then_some(Status::Warn))
            .chain((has_gaps || groups.is_empty()).then_some(Status::Unknown))
            .fold(Status::Ok, Status::worst);

        let unread = |(reason, indices)| Unread { hosts: names.of(indices), reason };
        let unread = self.unread.into_iter().map(unread).collect();
        let version = |(version, indices)| Version { version, hosts: names.of(indices) };
        let mut versions: Vec<_> = self.versions.into_iter().map(version).collect();
        versions.sort_by_key(|it| Reverse(it.hosts.0.len()));
        let muted = |(reason, (until, hosts))| Muted {
            hosts: names.of(hosts),
            mute: Mute { until, reason },
        };
        Survey {
            schema: SCHEMA_VERSION,
            status,
            groups,
            faults,
            gaps: Gaps { unread, old, passed_over: Vec::new() },
            versions,
            libraries,
            muted: self.muted.into_iter().map(muted).collect(),
            lacks_submit_host,
            changes: self.changes.map(|changes| changes.finish(&names)),
            unlike_peers,
        }
    }
}
