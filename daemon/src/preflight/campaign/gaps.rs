//! What a run left untested, or tested only in part.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::codes::RunCode;
use super::conclude::Findings;
use super::{Campaign, MAX_HOSTS_FOR_ALL_PAIRS, rails};
use crate::report::rail::Transport;
use crate::report::{Code, Status};

impl Campaign {
    /// A link is tested at the smaller MTU of its ends, which not every program agrees on.
    pub(super) fn name_small_mtus(&self, findings: &mut Findings) {
        let mut by_rail = vec![Vec::new(); self.rails.len()];
        self.run.ends.iter().for_each(|end| by_rail[end.rail as usize].extend(end.mtu));
        by_rail.iter_mut().for_each(|mtus| mtus.sort_unstable());
        let said = findings.all.iter().filter(|it| it.finding.code == Code::MtuDiffers);
        let said: HashSet<u32> = said.flat_map(|it| &it.ranks).copied().collect();
        for (number, end) in (0..).zip(&self.run.ends).filter(|(_, end)| !said.contains(&end.rank))
        {
            let mtus = &by_rail[end.rail as usize];
            let both = end.mtu.zip(mtus.get(mtus.len() / 2).copied());
            if let Some((own, usual)) = both.filter(|(own, usual)| own < usual) {
                let name = rails::name(&end.port);
                let summary = format!(
                    "{name} has MTU {own} where its peers have {usual}, so its links were tested at {own}."
                );
                let finding = RunCode::MtuDiffers
                    .raise(summary, "Have the admin compare the interfaces' MTUs.");
                findings.add(self.on_port(finding, number), [end.rank]);
            }
        }
    }

    /// What a run without a failure must not pass over in silence.
    pub(super) fn name_gaps(&self, findings: &mut Findings) {
        if self.is_reduced {
            let why = format!(
                "all pairs are for {MAX_HOSTS_FOR_ALL_PAIRS} hosts at most, so a ring was tested."
            );
            findings.untested(why, "Run it on parts of the cluster.", []);
        }
        let mut hosts = BTreeMap::<&str, (u32, Status, BTreeSet<u32>)>::new();
        for (rank, it) in
            (0..).zip(&self.examinations).filter_map(|(rank, it)| Some((rank, it.as_ref()?)))
        {
            let known = hosts.entry(&it.host).or_insert((rank, it.status, BTreeSet::new()));
            known.1 = known.1.worst(it.status);
        }
        let mut sizes = vec![0; self.rails.len()];
        for (number, end) in (0..).zip(&self.run.ends) {
            sizes[end.rail as usize] += 1;
            hosts.entry(self.host(number)).and_modify(|it| it.2.extend([end.rail]));
            if end.port.transport == Transport::Iwarp {
                let why =
                    format!("{} is iWARP, on which no traffic was tested.", rails::name(&end.port));
                let finding = RunCode::TrafficUntested.raise(why, "Try it with rping.");
                findings.add(self.on_port(finding, number), [end.rank]);
            }
        }
        for (rail, name) in
            (0..).zip(&self.run.rails).filter(|(rail, _)| sizes[*rail as usize] * 2 > hosts.len())
        {
            for (rank, ..) in
                hosts.values().filter(|it| it.1 != Status::Fail && !it.2.contains(&rail))
            {
                let summary = format!("it has no port on the rail {name}, which most hosts have.");
                let advice =
                    "Unless it was built so, a card is gone or the job's settings leave it out.";
                findings.add(RunCode::RailMissing.raise(summary, advice).for_device(name), [*rank]);
            }
        }
        if !findings.has_failure() {
            self.name_the_untried(hosts.len() > 1, findings);
        }
    }

    fn name_the_untried(&self, has_peers: bool, findings: &mut Findings) {
        let with_peer = self.run.links.iter().filter(|link| link.tries > 0 && link.from != link.to);
        let joined: HashSet<&str> =
            with_peer.flat_map(|it| [it.from, it.to]).map(|end| self.host(end)).collect();
        for end in (0..self.run.ends.len() as u32).filter(|&end| self.is_live(end)) {
            let rank = [self.end(end).rank];
            if self.tallies[end as usize].passed == 0 {
                let why = format!(
                    "{} had no partner to pass traffic with.",
                    rails::name(&self.end(end).port)
                );
                findings.untested(
                    why,
                    "Its peers have other kinds of queues, or dropped out.",
                    rank,
                );
            } else if has_peers && !joined.contains(self.host(end)) {
                let why = "it passed no traffic with another host.";
                findings.untested(why, "No other host has a working port of its transport.", rank);
            }
        }
    }
}
