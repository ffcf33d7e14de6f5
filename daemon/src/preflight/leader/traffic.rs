//! Turns each of the campaign's waves into tasks for the ranks' ports, and records their outcomes.

use std::collections::{BTreeMap, HashMap};

use rdma_health_probes::verbs::traffic::{Address, Outcome, Task};

use super::show_progress;
use crate::preflight::campaign::{Attempt, Campaign, PortError, Wave, into_rounds};
use crate::preflight::protocol::{Command, CommandResult, Coordinator};

/// The timeout for one step of a link's test. Dead links wait in parallel, not one after another.
const STEP_TIMEOUT_MS: u16 = 1200;
const RETEST_STEP_TIMEOUT_MS: u16 = 2000;

struct Traffic<'a> {
    coordinator: &'a Coordinator,
    campaign: &'a mut Campaign,
}

/// One end of a link: its endpoint, and the link's index among those that the endpoint has open.
#[derive(Clone, Copy, PartialEq)]
struct LinkEnd {
    end: u32,
    index: usize,
}

/// A link's number in the run, and its two ends.
type OpenLink = (u32, [LinkEnd; 2]);

impl LinkEnd {
    /// Picks this link's answer out of the endpoints' answers, if its endpoint gave one.
    fn answer<T: Clone>(self, answers: &HashMap<u32, Vec<T>>) -> Option<T> {
        answers.get(&self.end)?.get(self.index).cloned()
    }
}

/// Tests every wave of the campaign.
pub async fn run(coordinator: &Coordinator, campaign: &mut Campaign) {
    let all = (0..campaign.run().ends.len() as u32).map(|end| (end, Task::Describe));
    let mut traffic = Traffic { coordinator, campaign };
    // Each port states its address only once, so a rank cannot redirect traffic later in the run.
    let addresses = traffic.ask(all.collect(), Outcome::try_as_described).await;
    addresses.iter().for_each(|(&end, address)| traffic.campaign.record_address(end, address));
    while let Some(wave) = traffic.campaign.next_wave() {
        let (begun, rounds) = (traffic.campaign.rounds_begun(), traffic.campaign.run().rounds);
        show_progress(&match wave.is_retest {
            true => format!("Testing {} links to locate a fault", wave.links.len()),
            false => format!("Round {begun} of {rounds}"),
        });
        let measurable = traffic.test_wave(&wave, &addresses).await;
        traffic.measure_wave(measurable, wave.is_retest).await;
    }
    // Every rank is pinged, because a rank that had no traffic task may have died unnoticed.
    (0..coordinator.ranks()).for_each(|rank| coordinator.send(rank, Command::Work(Vec::new())));
    coordinator.wait_for_results().await;
}

impl Traffic<'_> {
    /// Runs each endpoint's task, and returns what `read` makes of the outcomes. An endpoint that
    /// has dropped out is skipped, and an endpoint whose outcome `read` rejects drops out.
    async fn ask<T>(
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

    /// Opens, connects and tests the wave's links. Returns those whose speed is to be measured.
    async fn test_wave(&mut self, wave: &Wave, addresses: &HashMap<u32, Address>) -> Vec<OpenLink> {
        // For each endpoint, the far end of each of its links.
        let mut partners = BTreeMap::<u32, Vec<LinkEnd>>::new();
        let mut links = Vec::new();
        for &number in &wave.links {
            let link = self.campaign.link(number);
            let next_free = |end| LinkEnd { end, index: partners.get(&end).map_or(0, Vec::len) };
            let [from, to] = [link.from, link.to].map(next_free);
            partners.entry(from.end).or_default().push(to);
            partners.entry(to.end).or_default().extend((from != to).then_some(from));
            links.push((number, [from, to]));
        }
        let for_each_end = |task: &dyn Fn(u32, &[LinkEnd]) -> Task| {
            partners.iter().map(|(&end, partners)| (end, task(end, partners))).collect()
        };
        let tasks = for_each_end(&|_, partners| Task::Open { links: partners.len() });
        let queues = self.ask(tasks, Outcome::try_as_opened).await;

        let peer = |end: u32, partner: LinkEnd| {
            let (own, theirs) = (addresses.get(&end)?, *addresses.get(&partner.end)?);
            (own.is_reliable == theirs.is_reliable).then_some((theirs, partner.answer(&queues)?))
        };
        let tasks = for_each_end(&|end, partners| Task::Connect {
            peers: partners.iter().map(|&partner| peer(end, partner)).collect(),
        });
        let connected = self.ask(tasks, Outcome::try_as_setbacks).await;

        let tasks = for_each_end(&|_, partners| Task::Exchange {
            chosen: partners.iter().map(|it| it.answer(&connected) == Some(None)).collect(),
            patience_ms: if wave.is_retest { RETEST_STEP_TIMEOUT_MS } else { STEP_TIMEOUT_MS },
        });
        let sent = self.ask(tasks, Outcome::try_as_setbacks).await;
        let tasks = for_each_end(&|_, _| Task::Inspect);
        let received = self.ask(tasks, Outcome::try_as_setbacks).await;

        let attempt = |[from, to]: [LinkEnd; 2]| {
            let sending = |end: LinkEnd| Some(end.answer(&connected)?.or(end.answer(&sent)?));
            let mtu = peer(from.end, to)?.0.mtu.min(peer(to.end, from)?.0.mtu);
            let receiving = [from.answer(&received)?, to.answer(&received)?];
            Some(Attempt { sending: [sending(from)?, sending(to)?], receiving, mtu })
        };
        links.retain(|&(link, ends)| {
            let has_passed = attempt(ends).is_some_and(|it| self.campaign.record_attempt(link, it));
            has_passed && self.campaign.run().with_bandwidth && addresses[&ends[0].end].is_reliable
        });
        links
    }

    /// Measures one rail at a time, since a host's rails may share a PCIe switch or a core.
    async fn measure_wave(&mut self, links: Vec<OpenLink>, with_cpu_share: bool) {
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

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;
    use std::sync::Arc;
    use std::time::Duration;

    use rdma_health_probes::verbs::traffic::{Queue, Stage, TransferError};

    use super::*;
    use crate::preflight::campaign::tests::world::World;
    use crate::preflight::protocol::Response;
    use crate::preflight::rank::run_commands;
    use crate::preflight::results::{LinkResult, Pairs};

    const DEAD_PORT: u16 = 21;

    /// A fake port whose LID is 10 * rank + port index. Its queues identify their port and link.
    #[derive(Default)]
    struct FakePort {
        peers: Vec<u16>,
    }

    impl FakePort {
        fn run(&mut self, lid: u16, task: Task) -> Outcome {
            let silence = |peer: &u16| {
                [lid, *peer].contains(&DEAD_PORT).then_some((Stage::Small, TransferError::Silence))
            };
            match task {
                Task::Describe => Outcome::Described(Address {
                    gid: Ipv6Addr::LOCALHOST,
                    lid,
                    mtu: 4096,
                    is_reliable: true,
                }),
                Task::Open { links } => {
                    let queue = |link| Queue { number: lid.into(), link, ..Queue::default() };
                    Outcome::Opened((0..links as u8).map(queue).collect())
                }
                Task::Connect { peers } => {
                    let peers = peers.into_iter().map(Option::unwrap);
                    let check = |(address, queue): &(Address, Queue)| {
                        assert_eq!(
                            (u32::from(address.lid), address.lid % 10),
                            (queue.number, lid % 10)
                        );
                    };
                    self.peers = peers.inspect(check).map(|(address, _)| address.lid).collect();
                    Outcome::Setbacks(vec![None; self.peers.len()])
                }
                Task::Exchange { .. } | Task::Inspect => {
                    Outcome::Setbacks(self.peers.iter().map(silence).collect())
                }
                Task::Measure { link } => Outcome::Measured {
                    latency_seconds: None,
                    gbps: 300.0 + f32::from(self.peers[link]),
                },
                Task::Gauge => Outcome::CpuShare(1.0),
            }
        }
    }

    async fn fake_rank(coordinator: Arc<Coordinator>, rank: u32) {
        let mut ports: [FakePort; 2] = Default::default();
        let send = async |request| {
            Ok(Response {
                message: coordinator.respond(rank, request, true).await,
                poll_again_ms: None,
            })
        };
        let work = async |command| {
            let Command::Work(tasks) = command else { panic!("{command:?}") };
            let run = |(index, task): (u8, Task)| {
                Ok(ports[usize::from(index)].run(rank as u16 * 10 + u16::from(index), task))
            };
            CommandResult::Done(tasks.into_iter().map(run).collect())
        };
        run_commands(coordinator.heartbeat(), send, work).await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn each_outcome_is_recorded_for_the_link_that_had_it() {
        let coordinator = Arc::new(Coordinator::new(5, Duration::from_secs(60)));
        let mut campaign = Campaign::new(World::new(5, 2).ranks, Pairs::All, true);
        let ranks = tokio::task::LocalSet::new();
        (0..5).for_each(|rank| drop(ranks.spawn_local(fake_rank(coordinator.clone(), rank))));
        ranks.run_until(run(&coordinator, &mut campaign)).await;
        let run = campaign.conclude(&[], None, None);
        assert_eq!((run.links.len(), &run.bad_hosts[..]), (20, &["n00002".to_owned()][..]));
        for link in &run.links {
            let [from, to] =
                run.ends_of(link).map(|it| it.rank as u16 * 10 + u16::from(it.port_index));
            let expected = match [from, to].contains(&DEAD_PORT) {
                true => (LinkResult::Fail, [None; 2]),
                false => (LinkResult::Ok, [to, from].map(|lid| Some(300.0 + f32::from(lid)))),
            };
            assert_eq!((link.result, [link.gbps, link.gbps_back]), expected);
        }
    }
}
