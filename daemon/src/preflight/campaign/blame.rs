//! Turns each rail's diagnoses into findings on ports, nodes, switches, paths and partitions, and
//! names the bad hosts.

use std::collections::{BTreeSet, HashMap, HashSet};

use itertools::Itertools;

use super::conclude::Findings;
use super::wording::Describer;
use super::{Aspect, Campaign, RankMissing};
use crate::preflight::results::{Blame, Link, LinkError, LinkResult};
use crate::report::{Code, Finding, Severity};

/// The endpoints and links whose faults a diagnosis accounts for.
#[derive(Default)]
struct Explained {
    ends: HashSet<u32>,
    links: HashSet<u32>,
}

impl Explained {
    fn covers(&self, number: u32, link: &Link) -> bool {
        self.links.contains(&number) || [link.from, link.to].iter().any(|it| self.ends.contains(it))
    }
}

impl Campaign {
    pub(super) fn blame(&mut self, findings: &mut Findings) {
        let mut bad_ports = Vec::new();
        let explained = [Aspect::Reach, Aspect::Speed, Aspect::Loss].map(|aspect| {
            let mut explained = Explained::default();
            let diagnoses = (0..self.rails.len()).flat_map(|it| {
                self.without_bad_luck(it, aspect, self.diagnose(it, aspect, findings))
            });
            for diagnosis in diagnoses.collect_vec() {
                let describer = Describer { campaign: self, diagnosis: &diagnosis, aspect };
                let Some(finding) = describer.finding() else { continue };
                let (blame, first) = (diagnosis.blame, diagnosis.ports[0]);
                explained.links.extend(&diagnosis.links);
                explained.ends.extend(diagnosis.ports.iter().filter(|_| blame != Blame::Path));
                match describer.mismatched_gid() {
                    Some(bad_port) => bad_ports.push(bad_port),
                    None if blame == Blame::Port => {
                        bad_ports.push((first, self.with_lone_leaf(finding, first)));
                    }
                    // `diagnose` has added the finding of a switch.
                    None if blame == Blame::Switch => {}
                    None => {
                        let ranks = diagnosis.ports.iter().map(|&end| self.end(end).rank);
                        let added = findings.add(self.on_port(finding, first), Some(blame), ranks);
                        added.peers.extend(diagnosis.peers.iter().map(|&it| self.host(it).into()));
                    }
                }
            }
            explained
        });
        self.blame_ports_or_nodes(bad_ports, findings);
        self.settle_links(&explained, findings);
        let Explained { ends, links } = &explained[Aspect::Loss as usize];
        self.report_flows(ends, links, findings);
    }

    /// A host with several ports that all have the same fault gets one finding, on the whole node.
    fn blame_ports_or_nodes(&self, bad_ports: Vec<(u32, Finding)>, findings: &mut Findings) {
        let live = self.live_ends().counts_by(|end| self.host(end));
        let by_host = bad_ports.into_iter().into_group_map_by(|(end, _)| self.host(*end));
        for (host, mut ports) in by_host.into_iter().sorted_by_key(|(host, _)| *host) {
            ports.sort_by_key(|(_, finding)| finding.severity);
            let (mut gravest, count) = (ports[0].1.clone(), ports.len());
            let is_alike = ports.iter().all(|(_, it)| it.code == gravest.code);
            if is_alike && count >= 2 && live.get(host) == Some(&count) {
                gravest.summary +=
                    &format!(" The same holds for each of the host's {count} rails.");
                let ranks = ports.iter().map(|(end, _)| self.end(*end).rank);
                findings.add(gravest, Some(Blame::Node), ranks);
                continue;
            }
            for (end, finding) in ports {
                findings.add(self.on_port(finding, end), Some(Blame::Port), [self.end(end).rank]);
            }
        }
    }

    /// A failed or slow link that no diagnosis accounts for becomes unknown.
    fn settle_links(&mut self, [reach, speed, _]: &[Explained; 3], findings: &mut Findings) {
        for number in 0..self.run.links.len() as u32 {
            let mut link = *self.link(number);
            if link.result == LinkResult::Fail && !reach.covers(number, &link) {
                self.leave_unconfirmed(&mut link, findings);
                self.run.links[number as usize] = link;
            }
        }
        self.settle_slow_links(|number, link| speed.covers(number, link), findings);
    }

    pub(super) fn leave_unconfirmed(&self, link: &mut Link, findings: &mut Findings) {
        const UNCONFIRMED: &str =
            "a link failed or was slow, and could not be tried often enough to blame anything.";
        let ends = [link.from, link.to];
        if ends.iter().all(|&end| self.is_live(end)) {
            findings.untested(UNCONFIRMED, "Run it again.", ends.map(|end| self.end(end).rank));
        }
        (link.result, link.step) = (LinkResult::Unknown, None);
        link.error = Some(LinkError::NotTested);
    }

    /// Chooses the hosts that a job should leave out. The wording of the findings plays no part.
    ///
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
                Some(Blame::Switch) if found.switch.as_ref().is_some_and(|it| it.is_avoidable) => {
                    bad.extend(&found.hosts);
                }
                Some(Blame::Switch | Blame::Path | Blame::Rail | Blame::Undecided) => {}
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
