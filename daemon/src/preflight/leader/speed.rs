//! Has the ports measure the speed of the links that they have open.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rdma_health_probes::verbs::traffic::{BulkBuffer, Outcome, Task};

use super::show_progress;
use super::traffic::{OpenLink, Traffic};
use crate::preflight::campaign::into_rounds;

/// The buffer for measurements of each endpoint that has one.
type Buffers = HashMap<u32, BulkBuffer>;

fn to_each_end<'a>(links: impl Iterator<Item = &'a OpenLink>, task: &Task) -> Vec<(u32, Task)> {
    let ends: BTreeSet<_> = links.flat_map(|(_, ends)| ends).map(|it| it.end).collect();
    ends.into_iter().map(|end| (end, task.clone())).collect()
}

impl Traffic<'_> {
    /// Measures one rail at a time, since a host's rails may share a PCIe switch or a core.
    pub async fn measure_wave(&mut self, mut links: Vec<OpenLink>) {
        if links.is_empty() {
            return;
        }
        let buffers = self.register_buffers(&links).await;
        links.retain(|(_, ends)| ends.iter().all(|it| buffers.contains_key(&it.end)));
        let mut by_rail = BTreeMap::<u32, Vec<OpenLink>>::new();
        for link @ (_, [from, _]) in links {
            by_rail.entry(self.campaign.end(from.end).rail).or_default().push(link);
        }
        for (rail, links) in by_rail {
            let rounds = into_rounds(links, |(_, ends)| ends.map(|it| it.end));
            for (number, round) in (1..).zip(&rounds) {
                let rail = &self.campaign.run().rails[rail as usize];
                show_progress(&format!("Measuring {rail}: {number} of {}", rounds.len()));
                self.measure_round(round, &buffers).await;
                self.gauge_slow_links(round).await;
            }
        }
    }

    async fn register_buffers(&mut self, links: &[OpenLink]) -> Buffers {
        let tasks = to_each_end(links.iter(), &Task::RegisterBulk);
        let mut buffers = Buffers::new();
        for (end, (buffer, is_away)) in self.ask(tasks, registered).await {
            self.campaign.record_placement(end, is_away);
            match buffer {
                Ok(buffer) => drop(buffers.insert(end, buffer)),
                Err(why) => self.campaign.record_unmeasurable(end, &why),
            }
        }
        buffers
    }

    /// Measures links that have no endpoint in common, first one way and then the other.
    async fn measure_round(&mut self, links: &[OpenLink], buffers: &Buffers) {
        let from_side = |side: usize| {
            let task = |&(number, ends): &OpenLink| {
                let (own, peer) = (ends[side], buffers[&ends[1 - side].end]);
                // Only a link without a dead flow is measured.
                let flows = self.campaign.link(number).flows.tried;
                (own.end, Task::Measure { link: own.index, flows, peer })
            };
            links.iter().map(task).collect()
        };
        let [there, back] = [0, 1].map(from_side);
        let there = self.ask(there, measured).await;
        let back = self.ask(back, measured).await;
        for &(link, [from, to]) in links {
            if let (Some(there), Some(back)) = (there.get(&from.end), back.get(&to.end)) {
                self.campaign.record_speed(link, there.0, [there.1, back.1]);
            }
        }
    }

    /// Asks the ends of slow links whether they have CPU to spare. The run sends nothing meanwhile,
    /// so that its own traffic makes no host look busy.
    async fn gauge_slow_links(&mut self, links: &[OpenLink]) {
        let slow = links.iter().filter(|(link, _)| self.campaign.is_slow(*link));
        let tasks = to_each_end(slow, &Task::Gauge);
        for (end, share) in self.ask(tasks, Outcome::try_as_cpu_share).await {
            self.campaign.record_cpu_share(end, share);
        }
    }
}

fn registered(outcome: Outcome) -> Option<(Result<BulkBuffer, String>, bool)> {
    let Outcome::Bulk { buffer, is_away_from_card } = outcome else { return None };
    Some((buffer, is_away_from_card))
}

fn measured(outcome: Outcome) -> Option<(Option<f32>, f32)> {
    let Outcome::Measured { latency_seconds, gbps } = outcome else { return None };
    (gbps.is_finite() && gbps >= 0.0).then_some((latency_seconds, gbps))
}
