//! Chooses the hosts that a job should leave out. Only the findings' typed fields decide that.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::{Campaign, RankMissing};
use crate::preflight::results::Blame;
use crate::report::{Code, Severity};

impl Campaign {
    /// A fault that every host has would follow the job to other hosts, so it excludes no host. Two
    /// faults count as the same if they have the same code and resource, whatever their values.
    pub(super) fn bad_hosts(&self) -> Vec<String> {
        let ranks = &self.run.ranks;
        let known: HashSet<_> = ranks.iter().flat_map(|rank| &rank.host).collect();
        let joined: HashSet<_> = self.examinations.iter().flatten().map(|it| &it.host).collect();
        let (mut bad, mut hosts_by_fault) = (BTreeSet::new(), HashMap::<_, HashSet<_>>::new());
        for found in self.run.findings.iter().filter(|it| it.finding.severity == Severity::Fail) {
            match found.blame {
                Some(Blame::Port | Blame::Node | Blame::Partition) => bad.extend(&found.hosts),
                Some(Blame::Path | Blame::Rail | Blame::Undecided) => {}
                None => {
                    let (code, resource) = (&found.finding.code, &found.finding.resource);
                    for rank in &found.ranks {
                        let missing =
                            self.missing_ranks.get(rank).filter(|_| *code == Code::RankMissing);
                        let hosts = hosts_by_fault.entry((code, resource, missing)).or_default();
                        hosts.extend(&ranks[*rank as usize].host);
                    }
                }
            }
        }
        // If no other host joined rank 0, the fault more likely lies with rank 0 than with them.
        let never_joined = |how: &RankMissing| matches!(how, RankMissing::NeverJoined(_));
        let is_isolated = joined.len() == 1 && self.missing_ranks.values().all(never_joined);
        for ((.., missing), hosts) in hosts_by_fault {
            let all = if missing.is_some() { &known } else { &joined };
            let is_common = (all.len() > 1 && hosts == *all) || (missing.is_some() && is_isolated);
            bad.extend(hosts.into_iter().filter(|_| !is_common));
        }
        bad.into_iter().cloned().collect()
    }
}
