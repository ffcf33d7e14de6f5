//! Has the ports measure the speed of the links that they have open.

use std::collections::BTreeMap;

use rdma_health_probes::verbs::traffic::{Outcome, Task};

use super::show_progress;
use super::traffic::{LinkEnd, OpenLink, Traffic};
use crate::preflight::campaign::into_rounds;

impl Traffic<'_> {
    /// Measures one rail at a time, since a host's rails may share a PCIe switch or a core.
    pub async fn measure_wave(&mut self, links: Vec<OpenLink>, with_cpu_share: bool) {
        let mut by_rail = BTreeMap::<u32, Vec<OpenLink>>::new();
        for link @ (_, [from, _]) in links {
            by_rail.entry(self.campaign.end(from.end).rail).or_default().push(link);
        }
        for (rail, links) in by_rail {
            let rounds = into_rounds(links, |(_, ends)| ends.map(|it| it.end));
            for (number, round) in (1..).zip(&rounds) {
                let rail = &self.campaign.run().rails[rail as usize];
                show_progress(&format!("Measuring {rail}: {number} of {}", rounds.len()));
                self.measure_round(round, with_cpu_share).await;
            }
        }
    }

    /// Measures links that have no endpoint in common, first one way and then the other.
    async fn measure_round(&mut self, links: &[OpenLink], with_cpu_share: bool) {
        let measured = |outcome| match outcome {
            Outcome::Measured { latency_seconds, gbps } => Some((latency_seconds, gbps)),
            _ => None,
        };
        let from_side = |side: usize| {
            let task = |it: LinkEnd| (it.end, Task::Measure { link: it.index });
            links.iter().map(|(_, ends)| task(ends[side])).collect()
        };
        let there = self.ask(from_side(0), measured).await;
        let back = self.ask(from_side(1), measured).await;
        for &(link, [from, to]) in links {
            if let (Some(there), Some(back)) = (there.get(&from.end), back.get(&to.end)) {
                self.campaign.record_speed(link, there.0, [there.1, back.1]);
            }
        }
        if with_cpu_share {
            let ends = links.iter().flat_map(|(_, ends)| ends);
            let tasks: BTreeMap<_, _> = ends.map(|it| (it.end, Task::Gauge)).collect();
            for (end, share) in self.ask(Vec::from_iter(tasks), Outcome::try_as_cpu_share).await {
                self.campaign.record_cpu_share(end, share);
            }
        }
    }
}
