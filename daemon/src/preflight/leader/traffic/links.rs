//! Takes a set of links through their test, with one round trip to the ranks for each step.

use std::collections::{BTreeMap, HashMap};

use rdma_health_probes::verbs::traffic::{Outcome, Peer, Task};

use super::{LinkEnd, Traffic, link_ends};
use crate::preflight::campaign::{Attempt, LinkPlan};

/// For each endpoint, its links in order: each link's place among the pairs, and the endpoint's
/// side of it.
struct Sides(BTreeMap<u32, Vec<(usize, usize)>>);

impl Sides {
    fn of(pairs: &[(u32, u32)]) -> Self {
        let mut sides = BTreeMap::<u32, Vec<_>>::new();
        for (link, &(from, to)) in pairs.iter().enumerate() {
            sides.entry(from).or_default().push((link, 0));
            sides.entry(to).or_default().extend((from != to).then_some((link, 1)));
        }
        Self(sides)
    }

    /// Makes a task for each endpoint, out of one item for each of its links.
    fn tasks<T>(
        &self,
        item: impl Fn(usize, usize) -> T,
        task: impl Fn(Vec<T>) -> Task,
    ) -> Vec<(u32, Task)> {
        let items = |links: &[(usize, usize)]| links.iter().map(|it| item(it.0, it.1)).collect();
        self.0.iter().map(|(&end, links)| (end, task(items(links)))).collect()
    }
}

fn both<T: Clone>([from, to]: [LinkEnd; 2], answers: &HashMap<u32, Vec<T>>) -> Option<[T; 2]> {
    Some([from.answer(answers)?, to.answer(answers)?])
}

impl Traffic<'_> {
    /// Tests each pair as its plan says. See [`Traffic::try_pairs`].
    pub(super) async fn test_links(
        &mut self,
        pairs: &[(u32, u32)],
        plans: &[LinkPlan],
        patience_ms: u16,
    ) -> Vec<Option<Attempt>> {
        let (links, sides) = (link_ends(pairs), Sides::of(pairs));
        let with_counters = self.campaign.is_recounting();
        let tasks =
            sides.tasks(|link, _| plans[link].size, |links| Task::Open { links, with_counters });
        let opened = self.ask(tasks, Outcome::try_as_opened).await;

        let addresses = |link: usize| {
            let [from, to] = links[link].map(|it| self.addresses.get(&it.end).copied());
            Some([from?, to?]).filter(|[from, to]| from.fits(to))
        };
        let peer = |link: usize, side: usize| {
            let end = links[link][1 - side].answer(&opened)?;
            let plan = plans[link].ends[side].clone();
            Some(Peer { address: addresses(link)?[1 - side], end, plan })
        };
        let tasks = sides.tasks(peer, |peers| Task::Connect { peers });
        let mtu = |link| addresses(link).map(|[from, to]| from.mtu.min(to.mtu));
        let mtus: Vec<Option<u16>> = (0..links.len()).map(mtu).collect();
        let connected = self.ask(tasks, Outcome::try_as_connected).await;

        let flows = |link: usize| match both(links[link], &connected) {
            Some([Ok(from), Ok(to)]) => from.min(to).min(plans[link].size.flows),
            _ => 0,
        };
        let tasks =
            sides.tasks(|link, _| flows(link), |flows| Task::Exchange { flows, patience_ms });
        let sent = self.ask(tasks, Outcome::try_as_exchanged).await;

        // A burst on a link with a dead flow would only show that flow again.
        let has_burst = |link: usize| {
            let attempt =
                |sent| Attempt::new(&plans[link], flows(link), 0, sent, Default::default());
            let has_passed =
                both(links[link], &sent).map(attempt).is_some_and(|it| it.has_passed());
            plans[link].size.burst > 0 && flows(link) > 0 && has_passed
        };
        let mut bursts = HashMap::new();
        if plans.iter().any(|plan| plan.size.burst > 0) {
            let tasks = sides.tasks(|link, _| has_burst(link), |chosen| Task::Burst { chosen });
            bursts = self.ask(tasks, Outcome::try_as_burst_sent).await;
        }

        let tasks = sides.tasks(|_, _| (), |_| Task::Inspect);
        let mut received = HashMap::new();
        for (end, (links, rises)) in self.ask(tasks, Outcome::try_as_inspected).await {
            rises.into_iter().for_each(|rises| self.campaign.record_counters(end, rises));
            received.insert(end, links);
        }

        for (ends, plan) in links.iter().zip(plans) {
            for end in ends.iter().filter(|it| opened.contains_key(&it.end)) {
                if end.answer(&opened).is_none_or(|it| it.flows.len() + 1 < plan.job_classes) {
                    self.campaign.record_shortage(end.end);
                }
            }
        }
        let attempt = |(link, plan): (usize, &LinkPlan)| {
            let (ends, mut sent) = (links[link], both(links[link], &sent)?);
            for (sent, connected) in sent.iter_mut().zip(both(ends, &connected)?) {
                sent.error = connected.err().or(sent.error.take());
            }
            let received = both(ends, &received)?;
            let arrived = [received[1].datagrams, received[0].datagrams];
            let mut attempt = Attempt::new(plan, flows(link), mtus[link]?, sent, received);
            for (side, end) in ends.into_iter().enumerate() {
                // If nothing arrives where RC passes, UD is filtered, or its one path is dead.
                if let (Some(true), Some(arrived @ 1..)) = (end.answer(&bursts), arrived[side]) {
                    attempt.flows.packets.sent[side] = plan.size.burst;
                    attempt.flows.packets.lost[side] = plan.size.burst.saturating_sub(arrived);
                }
            }
            Some(attempt)
        };
        plans.iter().enumerate().map(attempt).collect()
    }
}
