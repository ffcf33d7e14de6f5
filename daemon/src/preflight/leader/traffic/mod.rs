//! Turns each of the campaign's waves into tasks for the ranks' ports, and records their outcomes.

mod crossing;
mod links;

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::{Address, Outcome, Task};

use super::show_progress;
use crate::preflight::campaign::{Attempt, Campaign, PortError, Purpose, Wave};
use crate::preflight::protocol::{Command, CommandResult, Coordinator};

/// The timeout for one step of a link's test. Dead links wait in parallel, not one after another.
const STEP_TIMEOUT_MS: u16 = 1200;
const RETEST_STEP_TIMEOUT_MS: u16 = 2000;

pub struct Traffic<'a> {
    pub coordinator: &'a Coordinator,
    pub campaign: &'a mut Campaign,
    /// Each port states its address only once, so a rank cannot redirect traffic later in the run.
    addresses: HashMap<u32, Address>,
}

/// One end of a link: its endpoint, and the link's index among those that the endpoint has open.
#[derive(Clone, Copy, PartialEq)]
pub struct LinkEnd {
    pub end: u32,
    pub index: usize,
}

/// A link's number in the run, and its two ends.
pub type OpenLink = (u32, [LinkEnd; 2]);

impl LinkEnd {
    /// Picks this link's answer out of the endpoints' answers, if its endpoint gave one.
    fn answer<T: Clone>(self, answers: &HashMap<u32, Vec<T>>) -> Option<T> {
        answers.get(&self.end)?.get(self.index).cloned()
    }
}

/// Lets the ports' workers load their libraries and open their devices while other tests run.
pub async fn start_workers(coordinator: &Coordinator, campaign: &Campaign) {
    let ends = campaign.live_ends().map(|end| campaign.end(end));
    for (rank, ports) in ends.map(|end| (end.rank, end.port_index)).into_group_map() {
        coordinator.send(rank, Command::StartWorkers(ports));
    }
    coordinator.wait_for_results().await;
}

/// Tests every wave of the campaign.
pub async fn run(coordinator: &Coordinator, campaign: &mut Campaign) {
    let all = (0..campaign.run().ends.len() as u32).map(|end| (end, Task::Describe));
    let mut traffic = Traffic { coordinator, campaign, addresses: HashMap::new() };
    let addresses = traffic.ask(all.collect(), Outcome::try_as_described).await;
    addresses.iter().for_each(|(&end, address)| traffic.campaign.record_address(end, address));
    traffic.addresses = addresses;
    while let Some(wave) = traffic.campaign.next_wave() {
        let (begun, rounds) = (traffic.campaign.rounds_begun(), traffic.campaign.run().rounds);
        show_progress(&match wave.is_retest {
            true => format!("Testing {} links to locate a fault", wave.links.len()),
            false => format!("Round {begun} of {rounds}"),
        });
        let measurable = traffic.test_wave(&wave).await;
        traffic.measure_wave(measurable).await;
    }
    traffic.examine_addressing().await;
    traffic.cross_rails().await;
    // Every rank is pinged, because a rank that had no traffic task may have died unnoticed.
    (0..coordinator.ranks()).for_each(|rank| coordinator.send(rank, Command::Work(Vec::new())));
    coordinator.wait_for_results().await;
}

impl Traffic<'_> {
    /// Runs each endpoint's task, and returns what `read` makes of the outcomes. An endpoint that
    /// has dropped out is skipped, and an endpoint whose outcome `read` rejects drops out.
    pub async fn ask<T>(
        &mut self,
        tasks: Vec<(u32, Task)>,
        read: impl Fn(Outcome) -> Option<T>,
    ) -> HashMap<u32, T> {
        let mut by_rank = BTreeMap::<u32, (Vec<u32>, Vec<(u8, Task)>)>::new();
        for (end, task) in tasks.into_iter().filter(|(end, _)| self.campaign.is_live(*end)) {
            let (ends, tasks) = by_rank.entry(self.campaign.end(end).rank).or_default();
            ends.push(end);
            tasks.push((self.campaign.end(end).port_index, task));
        }
        for (&rank, (_, tasks)) in &mut by_rank {
            self.coordinator.send(rank, Command::Work(std::mem::take(tasks)));
        }
        self.coordinator.wait_for_results().await;
        let mut answers = HashMap::new();
        for (rank, (ends, _)) in by_rank {
            if let Some(missing) = self.coordinator.presence(rank).missing {
                self.campaign.record_missing_rank(rank, missing);
                continue;
            }
            let done = self.coordinator.take_result(rank).and_then(CommandResult::try_as_done);
            let mut outcomes = done.into_iter().flatten();
            let unfit = || PortError::NoWorker("its rank's answer did not fit the request".into());
            for end in ends {
                let outcome = outcomes.next().transpose();
                match outcome.and_then(|outcome| outcome.and_then(&read).ok_or_else(unfit)) {
                    Ok(answer) => drop(answers.insert(end, answer)),
                    Err(error) => self.campaign.record_port_error(end, error),
                }
            }
        }
        answers
    }

    /// Tests the wave's links and records them. Returns those whose speed is to be measured.
    async fn test_wave(&mut self, wave: &Wave) -> Vec<OpenLink> {
        let links = wave.links.iter().map(|&number| self.campaign.link(number));
        let pairs: Vec<_> = links.map(|link| (link.from, link.to)).collect();
        let timeout_ms = if wave.is_retest { RETEST_STEP_TIMEOUT_MS } else { STEP_TIMEOUT_MS };
        let is_retest = wave.is_retest && !self.campaign.is_recounting();
        let purpose = if is_retest { Purpose::Retest } else { Purpose::FirstTest };
        let mut plans =
            Vec::from_iter(pairs.iter().map(|&it| self.campaign.plan_link(it, purpose)));
        for (plan, length) in plans.iter_mut().zip(self.campaign.burst_lengths(&wave.links)) {
            plan.size.burst = length;
        }
        let attempts = self.test_links(&pairs, &plans, timeout_ms).await;
        let mut measurable = Vec::new();
        for ((&number, ends), attempt) in wave.links.iter().zip(link_ends(&pairs)).zip(attempts) {
            if attempt.is_some_and(|it| self.campaign.record_attempt(number, it))
                && self.campaign.run().with_bandwidth
                && !self.campaign.is_recounting()
                && self.addresses[&ends[0].end].is_reliable
            {
                measurable.push((number, ends));
            }
        }
        measurable
    }

    /// Opens, connects and tests a link between each pair of endpoints, and records none of them.
    /// No endpoint may be in more than `MAX_LINKS` pairs. A pair has no attempt if one of its ends
    /// has dropped out. The links stay open until the next call. Each has a few flows in the class
    /// of the job's data, and its attempt has an error only if all of them fail.
    pub async fn try_pairs(
        &mut self,
        pairs: &[(u32, u32)],
        timeout_ms: u16,
    ) -> Vec<Option<Attempt>> {
        let plan = |&pair| self.campaign.plan_link(pair, Purpose::Probe);
        let plans: Vec<_> = pairs.iter().map(plan).collect();
        self.test_links(pairs, &plans, timeout_ms).await
    }
}

/// Numbers the links of each endpoint in the order of `pairs`.
fn link_ends(pairs: &[(u32, u32)]) -> Vec<[LinkEnd; 2]> {
    let mut counts = HashMap::<u32, usize>::new();
    let number = |&(from, to): &(u32, u32)| {
        let ends = [from, to].map(|end| LinkEnd { end, index: *counts.entry(end).or_default() });
        counts.extend(ends.map(|it| (it.end, it.index + 1)));
        ends
    };
    pairs.iter().map(number).collect()
}

#[cfg(test)]
mod tests;
