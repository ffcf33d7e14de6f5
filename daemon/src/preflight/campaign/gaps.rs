//! Reports what a run left untested, or tested only in part.

use std::collections::{BTreeMap, HashSet};

use super::conclude::{Findings, finding};
use super::{Campaign, MAX_HOSTS_FOR_ALL_PAIRS};
use crate::preflight::results::Rank;
use crate::report::rail::Transport;
use crate::report::{Code, Severity, Status};

impl Campaign {
    /// Warns of a port whose MTU is below its rail's median, unless its rank has an MTU warning. We
    /// test a link at the smaller MTU of its ends, but not every library does so.
    pub(super) fn report_small_mtus(&self, findings: &mut Findings) {
        let mut by_rail = vec![Vec::new(); self.rails.len()];
        self.run.ends.iter().for_each(|end| by_rail[end.rail as usize].extend(end.mtu));
        by_rail.iter_mut().for_each(|mtus| mtus.sort_unstable());
        let warnings = findings.all.iter().filter(|it| it.finding.code == Code::MtuDiffers);
        let warned: HashSet<u32> = warnings.flat_map(|it| &it.ranks).copied().collect();
        for (number, end) in (0..).zip(&self.run.ends).filter(|it| !warned.contains(&it.1.rank)) {
            let (name, mtus) = (end.port.name(), &by_rail[end.rail as usize]);
            if let (Some(own), Some(&usual)) = (end.mtu, mtus.get(mtus.len() / 2))
                && own < usual
            {
                let summary = format!(
                    "{name} has MTU {own} where its peers have {usual}, so its links were tested at {own}."
                );
                let advice = "Have the admin compare the interfaces' MTUs.";
                let finding = self.on_port(finding(Code::MtuDiffers, summary, advice), number);
                findings.add(finding, None, [end.rank]);
            }
        }
    }

    /// Adds findings for what went untested, so that an incomplete run is not reported as ok.
    pub(super) fn report_gaps(&self, findings: &mut Findings) {
        self.report_unmeasured(findings);
        if self.is_reduced {
            let why = format!(
                "a ring was tested, as all pairs take {MAX_HOSTS_FOR_ALL_PAIRS} hosts at most."
            );
            findings.untested(&why, "Run it on parts of the cluster.", []);
        }
        let mut hosts_on_rail = vec![HashSet::new(); self.rails.len()];
        for (number, end) in (0..).zip(&self.run.ends) {
            hosts_on_rail[end.rail as usize].insert(self.host(number));
            if end.port.transport == Transport::Iwarp {
                let why = format!("{} is iWARP, on which no traffic was tested.", end.port.name());
                let finding = finding(Code::TrafficUntested, why, "Try it with rping.");
                findings.add(self.on_port(finding, number), None, [end.rank]);
            }
        }
        let mut hosts = BTreeMap::<&str, Vec<&Rank>>::new();
        for (rank, examination) in self.run.ranks.iter().zip(&self.examinations) {
            examination.iter().for_each(|it| hosts.entry(&it.host).or_default().push(rank));
        }
        let rails = self.run.rails.iter().zip(hosts_on_rail);
        for (name, on_rail) in rails.filter(|(_, on_rail)| on_rail.len() * 2 > hosts.len()) {
            let summary = format!("it has no port on the rail {name}, which most hosts have.");
            let advice =
                "Unless it was built so, a card is gone or the job's settings leave it out.";
            let finding = finding(Code::RailMissing, summary, advice).for_device(name);
            for (host, ranks) in &hosts {
                if !on_rail.contains(host) && ranks.iter().all(|it| it.status != Status::Fail) {
                    findings.add(finding.clone(), None, [ranks[0].rank]);
                }
            }
        }
        if findings.all.iter().all(|it| it.finding.severity != Severity::Fail) {
            self.report_unpaired(hosts.len() > 1, findings);
        }
    }

    fn report_unpaired(&self, has_peers: bool, findings: &mut Findings) {
        let tried = self.run.links.iter().filter(|link| link.tries > 0 && link.from != link.to);
        let paired: HashSet<_> =
            tried.flat_map(|it| [it.from, it.to]).map(|it| self.host(it)).collect();
        for number in self.live_ends() {
            let (name, rank) = (self.end(number).port.name(), [self.end(number).rank]);
            if self.scores[number as usize].passed == 0 {
                let why = format!("{name} had no partner to pass traffic with.");
                findings.untested(&why, "Its peers use another QP type, or dropped out.", rank);
            } else if has_peers && !paired.contains(self.host(number)) {
                let why = "it passed no traffic with another host.";
                findings.untested(why, "No other host has a working port of its transport.", rank);
            }
        }
    }
}
