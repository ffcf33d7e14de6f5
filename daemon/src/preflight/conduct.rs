//! Rank 0 turns the campaign's waves into orders, and the answers into its results.

use std::collections::{BTreeMap, HashMap};

use rdma_health_probes::verbs::traffic::{Address, Outcome, Queue, StageError, Task};

use super::coordinator::Hub;
use super::progress::Progress;
use super::wire::{Answer, Order};
use crate::preflight::campaign::{Attempt, Campaign, Loss, Wave, into_rounds};

/// How long each step of a link may take. A dead path costs one of each.
const PATIENCE_MS: u16 = 1200;
const PATIENCE_ON_A_SECOND_LOOK_MS: u16 = 2000;

pub struct Conductor<'a> {
    pub hub: &'a Hub,
    pub campaign: &'a mut Campaign,
    pub progress: &'a Progress,
}

/// One end of a link: the end, and the link's place among those that the end has open.
#[derive(Clone, Copy, PartialEq)]
struct Plug {
    end: u32,
    place: usize,
}

/// The links of a wave.
struct Wiring {
    plugs: Vec<[Plug; 2]>,
    /// What each of an end's links leads to.
    partners: BTreeMap<u32, Vec<Plug>>,
}

type Setbacks = HashMap<u32, Vec<Option<StageError>>>;

impl Wiring {
    fn of(ends: impl Iterator<Item = [u32; 2]>) -> Self {
        let mut partners = BTreeMap::<u32, Vec<Plug>>::new();
        let plug_in = |ends: [u32; 2]| {
            let plugs = ends.map(|end| Plug { end, place: partners.get(&end).map_or(0, Vec::len) });
            partners.entry(ends[0]).or_default().push(plugs[1]);
            if ends[0] != ends[1] {
                partners.entry(ends[1]).or_default().push(plugs[0]);
            }
            plugs
        };
        Self { plugs: ends.map(plug_in).collect(), partners }
    }
}

/// `None` where the end gave no answer for that link.
fn at<T: Clone>(answers: &HashMap<u32, Vec<T>>, plug: Plug) -> Option<T> {
    answers.get(&plug.end)?.get(plug.place).cloned()
}

fn setbacks(outcome: Outcome) -> Option<Vec<Option<StageError>>> {
    if let Outcome::Setbacks(setbacks) = outcome { Some(setbacks) } else { None }
}

impl Conductor<'_> {
    pub async fn conduct(mut self) {
        let all = (0..self.campaign.run().ends.len() as u32).map(|end| (end, Task::Describe));
        let address = |outcome| if let Outcome::Described(it) = outcome { Some(it) } else { None };
        // A port gives its address once, so nothing is sent to any but these.
        let addresses: HashMap<u32, Address> = self.ask(all.collect(), address).await;
        addresses.iter().for_each(|(&end, address)| self.campaign.describe(end, address));
        while let Some(wave) = self.campaign.next_wave() {
            self.progress.show(|| match wave.is_second_look {
                true => format!("Trying {} links to place a fault", wave.links.len()),
                false => format!(
                    "Round {} of {}",
                    self.campaign.rounds_begun(),
                    self.campaign.run().rounds
                ),
            });
            self.pass(&wave, &addresses).await;
        }
        // A rank that had no port to speak for may have stopped unnoticed.
        (0..self.hub.ranks()).for_each(|rank| self.hub.post(rank, Order::Work(Vec::new())));
        self.hub.settle().await;
    }

    /// Ends that are out are not asked, and one that gives no fitting answer is out from then on.
    async fn ask<T>(
        &mut self,
        tasks: Vec<(u32, Task)>,
        read: impl Fn(Outcome) -> Option<T>,
    ) -> HashMap<u32, T> {
        let mut by_rank = BTreeMap::<u32, (Vec<u32>, Vec<(u8, Task)>)>::new();
        for (end, task) in tasks.into_iter().filter(|(end, _)| self.campaign.is_live(*end)) {
            let (ends, tasks) = by_rank.entry(self.campaign.end(end).rank).or_default();
            ends.push(end);
            tasks.push((self.campaign.place(end), task));
        }
        for (&rank, (_, tasks)) in &mut by_rank {
            self.hub.post(rank, Order::Work(std::mem::take(tasks)));
        }
        self.hub.settle().await;
        let mut answers = HashMap::new();
        for (rank, (ends, _)) in by_rank {
            if let Some(absence) = self.hub.absence(rank) {
                self.campaign.lose_rank(rank, absence);
                continue;
            }
            let mut outcomes = match self.hub.take_answer(rank) {
                Some(Answer::Done(outcomes)) => outcomes.into_iter(),
                _ => Vec::new().into_iter(),
            };
            for end in ends {
                let unfit = || Loss::NotDriven("its rank's answer did not fit the order".into());
                let outcome = outcomes.next().unwrap_or_else(|| Err(unfit()));
                match outcome.and_then(|outcome| read(outcome).ok_or_else(unfit)) {
                    Ok(answer) => drop(answers.insert(end, answer)),
                    Err(loss) => self.campaign.lose_port(end, loss),
                }
            }
        }
        answers
    }

    async fn pass(&mut self, wave: &Wave, addresses: &HashMap<u32, Address>) {
        let ends = wave.links.iter().map(|&link| self.campaign.link(link));
        let wiring = Wiring::of(ends.map(|link| [link.from, link.to]));
        let for_each_end = |task: &dyn Fn(u32, &[Plug]) -> Task| {
            wiring.partners.iter().map(|(&end, partners)| (end, task(end, partners))).collect()
        };
        let opened = |outcome| if let Outcome::Opened(it) = outcome { Some(it) } else { None };
        let tasks = for_each_end(&|_, partners| Task::Open { links: partners.len() });
        let queues: HashMap<u32, Vec<Queue>> = self.ask(tasks, opened).await;

        let peer = |end: u32, partner: Plug| {
            let (own, theirs) = (addresses.get(&end)?, *addresses.get(&partner.end)?);
            (own.is_reliable == theirs.is_reliable).then_some((theirs, at(&queues, partner)?))
        };
        let tasks = for_each_end(&|end, partners| Task::Connect {
            peers: partners.iter().map(|&partner| peer(end, partner)).collect(),
        });
        let connected: Setbacks = self.ask(tasks, setbacks).await;

        let patience_ms =
            if wave.is_second_look { PATIENCE_ON_A_SECOND_LOOK_MS } else { PATIENCE_MS };
        let tasks = for_each_end(&|_, partners| Task::Exchange {
            chosen: partners.iter().map(|&partner| at(&connected, partner) == Some(None)).collect(),
            patience_ms,
        });
        let sent: Setbacks = self.ask(tasks, setbacks).await;
        let received: Setbacks = self.ask(for_each_end(&|_, _| Task::Inspect), setbacks).await;

        let attempt = |[from, to]: [Plug; 2]| {
            let own = |plug| Some(at(&connected, plug)?.or(at(&sent, plug)?));
            let mtu = peer(from.end, to)?.0.mtu.min(peer(to.end, from)?.0.mtu);
            let received = [at(&received, from)?, at(&received, to)?];
            Some(Attempt { own: [own(from)?, own(to)?], received, mtu })
        };
        let mut measurable = Vec::new();
        for (&link, &plugs) in wave.links.iter().zip(&wiring.plugs) {
            let has_passed =
                attempt(plugs).is_some_and(|attempt| self.campaign.record(link, attempt));
            if has_passed
                && self.campaign.run().with_bandwidth
                && addresses[&plugs[0].end].is_reliable
            {
                measurable.push((link, plugs));
            }
        }
        // One rail at a time, since a host's rails may share a PCIe switch or a core.
        let rail = |&(_, [from, _]): &(u32, [Plug; 2])| self.campaign.end(from.end).rail;
        let rails: Vec<Vec<_>> = {
            measurable.sort_by_key(rail);
            measurable.chunk_by(|a, b| rail(a) == rail(b)).map(<[_]>::to_vec).collect()
        };
        for links in rails {
            let rounds = into_rounds(links.iter().map(|(_, [from, to])| (from.end, to.end)));
            for (number, round) in rounds.iter().enumerate() {
                let round: Vec<_> = round.iter().map(|&place| links[place]).collect();
                let rail =
                    &self.campaign.run().rails[self.campaign.end(round[0].1[0].end).rail as usize];
                self.progress
                    .show(|| format!("Measuring {rail}: {} of {}", number + 1, rounds.len()));
                self.measure(&round, wave.is_second_look).await;
            }
        }
    }

    /// The links have no end in common.
    async fn measure(&mut self, links: &[(u32, [Plug; 2])], with_gauge: bool) {
        let measured = |outcome| match outcome {
            Outcome::Measured { latency_seconds, gbps } => Some((latency_seconds, gbps)),
            _ => None,
        };
        let from_side = |side: usize| {
            let task = |plug: Plug| (plug.end, Task::Measure { link: plug.place });
            links.iter().map(|(_, plugs)| task(plugs[side])).collect()
        };
        let there = self.ask(from_side(0), measured).await;
        let back = self.ask(from_side(1), measured).await;
        for &(link, [from, to]) in links {
            if let (Some(there), Some(back)) = (there.get(&from.end), back.get(&to.end)) {
                self.campaign.record_speed(link, there.0, [there.1, back.1]);
            }
        }
        if with_gauge {
            let ends =
                links.iter().flat_map(|(_, plugs)| plugs).map(|plug| (plug.end, Task::Gauge));
            let ends: BTreeMap<u32, Task> = ends.collect();
            let share = |outcome| if let Outcome::CpuShare(it) = outcome { Some(it) } else { None };
            for (end, share) in self.ask(ends.into_iter().collect(), share).await {
                self.campaign.record_cpu_share(end, share);
            }
        }
    }
}
