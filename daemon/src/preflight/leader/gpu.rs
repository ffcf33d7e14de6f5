//! Has a peer put bytes into each GPU's memory. All GPUs of the run are tested at the same time.

use std::collections::{BTreeMap, HashMap};

use rdma_health_probes::gpu::{Obstacle, ObstacleKind};
use rdma_health_probes::verbs::traffic::gpu::{Answer, Outcome, Side};

use super::show_progress;
use crate::preflight::campaign::Campaign;
use crate::preflight::campaign::gpu::{GpuAttempt, GpuTrial};
use crate::preflight::protocol::{Command, Coordinator, GpuCommand, GpuReply, GpuTask};

/// The index of each side in a trial's pairs. A child's number is twice its trial's, plus this.
const TARGET: usize = 0;
const SOURCE: usize = 1;

pub async fn run(coordinator: &Coordinator, campaign: &mut Campaign) {
    show_progress("Testing GPUs");
    let everyone = (0..coordinator.ranks()).map(|rank| (rank, GpuCommand::List));
    let replies = ask(coordinator, everyone).await;
    campaign.plan_gpus(replies.filter_map(|(rank, reply)| Some((rank, reply.try_as_listed()?))));
    while let trials @ [_, ..] = &campaign.next_gpu_trials()[..] {
        let attempts = vec![GpuAttempt::default(); trials.len()];
        let mut round = Round { coordinator, trials, attempts };
        round.test().await;
        for (trial, attempt) in trials.iter().zip(round.attempts) {
            campaign.record_gpu_attempt(trial, attempt);
        }
        let ranks = trials.iter().flat_map(|trial| trial.ends.map(|end| end.rank));
        let closing = BTreeMap::from_iter(ranks.map(|rank| (rank, GpuCommand::Close)));
        drop(ask(coordinator, closing).await);
    }
}

/// Returns the replies of the ranks that gave one.
async fn ask(
    coordinator: &Coordinator,
    commands: impl IntoIterator<Item = (u32, GpuCommand)>,
) -> impl Iterator<Item = (u32, GpuReply)> {
    let mut ranks = Vec::new();
    for (rank, command) in commands {
        coordinator.send(rank, Command::Gpu(command));
        ranks.push(rank);
    }
    coordinator.wait_for_results().await;
    ranks.into_iter().filter_map(|rank| Some((rank, coordinator.take_result(rank)?.try_as_gpu()?)))
}

fn unfit() -> Obstacle {
    ObstacleKind::Other.because("its rank gave no answer that fits the request")
}

struct Round<'a> {
    coordinator: &'a Coordinator,
    trials: &'a [GpuTrial],
    attempts: Vec<GpuAttempt>,
}

impl Round<'_> {
    async fn test(&mut self) {
        let trials = self.trials;
        let open = |number: usize, side: usize| {
            let GpuTrial { ends, gpu_index, .. } = trials[number];
            let gpu = (side == TARGET).then_some(gpu_index);
            Some(GpuTask::Open { port: ends[side].port_index, gpu })
        };
        let mut sides = HashMap::<_, Side>::new();
        for (at @ (number, side), answer) in self.step(open).await {
            // A rank must not direct a peer's traffic to an address other than its port's.
            let opened = answer.try_as_opened();
            match opened.filter(|it| it.0.address.gid == trials[number].ends[side].gid) {
                Some((own, registration)) if registration.is_some() == (side == TARGET) => {
                    sides.insert(at, own);
                    let known = &mut self.attempts[number].registration;
                    *known = known.take().or(registration);
                }
                _ => self.attempts[number].obstacles[side] = Some(unfit()),
            }
        }
        self.check(|number, side| Some(GpuTask::Connect(*sides.get(&(number, 1 - side))?))).await;
        self.check(|_, _| Some(GpuTask::Transfer)).await;
        self.check(|_, side| (side == TARGET).then_some(GpuTask::Inspect)).await;
    }

    /// Runs a step whose answers say only what went wrong.
    async fn check(&mut self, task: impl Fn(usize, usize) -> Option<GpuTask>) {
        for ((number, side), answer) in self.step(task).await {
            let attempt = &mut self.attempts[number];
            match answer {
                Answer::Done(setback) => attempt.setback = attempt.setback.take().or(setback),
                _ => attempt.obstacles[side] = Some(unfit()),
            }
        }
    }

    /// Runs a task on each side of each trial that is going well. Returns the answers by trial and
    /// side, and records an obstacle for each side that gave none.
    async fn step(
        &mut self,
        task: impl Fn(usize, usize) -> Option<GpuTask>,
    ) -> Vec<((usize, usize), Answer)> {
        let mut by_rank = BTreeMap::<u32, Vec<(u32, GpuTask)>>::new();
        for (number, trial) in self.trials.iter().enumerate() {
            for side in [TARGET, SOURCE] {
                if let Some(task) =
                    task(number, side).filter(|_| !self.attempts[number].has_ended())
                {
                    let child = (2 * number + side) as u32;
                    by_rank.entry(trial.ends[side].rank).or_default().push((child, task));
                }
            }
        }
        let commands = by_rank.iter().map(|(&rank, tasks)| (rank, GpuCommand::Work(tasks.clone())));
        let replies = ask(self.coordinator, commands).await;
        let mut replies: HashMap<u32, Vec<Outcome>> =
            replies.filter_map(|(rank, reply)| Some((rank, reply.try_as_done()?))).collect();
        let mut answers = Vec::new();
        for (rank, tasks) in &by_rank {
            let mut outcomes = replies.remove(rank).into_iter().flatten();
            for &(child, _) in tasks {
                let (number, side) = (child as usize / 2, child as usize % 2);
                match outcomes.next().unwrap_or_else(|| Err(unfit())) {
                    Ok(answer) => answers.push(((number, side), answer)),
                    Err(obstacle) => self.attempts[number].obstacles[side] = Some(obstacle),
                }
            }
        }
        answers
    }
}
