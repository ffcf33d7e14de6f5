//! From each rail's verdicts to findings on ports, nodes, paths and partitions.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::conclude::Findings;
use super::wording::Case;
use super::{Aspect, Campaign};
use crate::preflight::results::{Blame, LinkResult, Trouble};
use crate::report::Finding;

impl Campaign {
    pub(super) fn blame(&mut self, findings: &mut Findings) {
        let mut by_host = BTreeMap::<&str, Vec<(u32, Finding)>>::new();
        // By aspect: the ends and the links that a verdict accounts for.
        let mut explained: [(HashSet<u32>, HashSet<u32>); 2] = Default::default();
        for aspect in [Aspect::Reach, Aspect::Speed] {
            for verdict in
                (0..self.rails.len()).flat_map(|rail| self.graph(rail, aspect).verdicts())
            {
                let case = Case { campaign: self, verdict: &verdict, aspect };
                let Some(finding) = case.finding() else { continue };
                let (ends, links) = &mut explained[aspect as usize];
                links.extend(&verdict.links);
                ends.extend(verdict.ports.iter().filter(|_| verdict.blame != Blame::Path));
                let first = verdict.ports[0];
                match case.odd_gid() {
                    Some((end, odd)) => by_host.entry(self.host(end)).or_default().push((end, odd)),
                    None if verdict.blame == Blame::Port => {
                        by_host.entry(self.host(first)).or_default().push((first, finding));
                    }
                    None => {
                        let ranks = verdict.ports.iter().map(|&end| self.end(end).rank);
                        let added = findings.add(self.on_port(finding, first), ranks);
                        added.blame = Some(verdict.blame);
                        added.peers =
                            verdict.peers.iter().map(|&end| self.host(end).into()).collect();
                    }
                }
            }
        }
        self.blame_ports_or_nodes(by_host, findings);
        self.settle_links(&explained, findings);
    }

    fn blame_ports_or_nodes(
        &self,
        by_host: BTreeMap<&str, Vec<(u32, Finding)>>,
        findings: &mut Findings,
    ) {
        let mut live = HashMap::<&str, usize>::new();
        let ends = (0..self.run.ends.len() as u32).filter(|&end| self.is_live(end));
        ends.for_each(|end| *live.entry(self.host(end)).or_default() += 1);
        for (host, mut ports) in by_host {
            ports.sort_by_key(|(_, finding)| finding.severity);
            let is_alike = ports.iter().all(|(_, it)| it.code == ports[0].1.code);
            if is_alike && ports.len() >= 2 && live.get(host) == Some(&ports.len()) {
                let ranks = ports.iter().map(|&(end, _)| self.end(end).rank);
                let mut finding = ports[0].1.clone();
                finding.summary +=
                    &format!(" It is so with each of the host's {} rails.", ports.len());
                findings.add(finding, ranks).blame = Some(Blame::Node);
                continue;
            }
            for (end, finding) in ports {
                findings.add(self.on_port(finding, end), [self.end(end).rank]).blame =
                    Some(Blame::Port);
            }
        }
    }

    /// A bad link that no verdict accounts for becomes unknown.
    fn settle_links(
        &mut self,
        explained: &[(HashSet<u32>, HashSet<u32>); 2],
        findings: &mut Findings,
    ) {
        for number in 0..self.run.links.len() as u32 {
            let mut link = *self.link(number);
            let aspect = match link.result {
                LinkResult::Fail => Aspect::Reach,
                LinkResult::Ok if self.shortfall(number).is_some() => Aspect::Speed,
                _ => continue,
            };
            let (ends, (blamed, links)) = ([link.from, link.to], &explained[aspect as usize]);
            let is_busy =
                |end: &u32| aspect == Aspect::Speed && self.busy_hosts.contains(self.host(*end));
            let rank = |end| self.end(end).rank;
            if links.contains(&number) || ends.iter().any(|end| blamed.contains(end)) {
                link.is_slow = aspect == Aspect::Speed;
            } else if ends.iter().any(is_busy) {
                let why = "its links were slow while it had no core to spare, so their speed is not known.";
                let busy = ends.into_iter().filter(is_busy).map(rank);
                findings.untested(why, "Measure again when the host is idle.", busy);
                (link.result, link.trouble) = (LinkResult::Unknown, Some(Trouble::HostBusy));
            } else {
                if ends.iter().all(|&end| self.is_live(end)) {
                    let why = "a link failed or was slow, and could not be tried often enough to blame anything.";
                    findings.untested(why, "Run it again.", ends.map(rank));
                }
                (link.result, link.step, link.trouble) =
                    (LinkResult::Unknown, None, Some(Trouble::NotTested));
            }
            self.run.links[number as usize] = link;
        }
    }
}
