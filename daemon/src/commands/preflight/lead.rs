//! Rank 0's part: it gathers the examinations, conducts the traffic and concludes.

use std::pin::pin;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep, timeout};

use super::conduct::Conductor;
use super::hub::Hub;
use super::progress::Progress;
use super::wire::{Answer, Order};
use crate::judge::traffic::Campaign;
use crate::model::preflight::{Pairs, Run};

const PROGRESS_EVERY: Duration = Duration::from_millis(250);
/// mpirun stops every rank once one has died, and that one's connection may close after the signal.
const WAIT_FOR_THE_DEAD: Duration = Duration::from_millis(150);
const CUT_SHORT: &str = "the run was told to stop before it had tested everything.";

pub struct Plan<'a> {
    pub pairs: Pairs,
    pub with_bandwidth: bool,
    pub expected_hosts: &'a [String],
}

/// Also gives whether the run came to its end. It is concluded from what is known once `stop` ends.
/// `when_examined` is called before any traffic.
pub async fn lead(
    hub: &Hub,
    plan: Plan<'_>,
    stop: impl Future<Output = ()>,
    when_examined: impl FnOnce(),
) -> (Run, bool) {
    let (start, started_at) =
        (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let (progress, mut stop) = (Progress::on_a_terminal(), pin!(stop));
    (0..hub.ranks()).for_each(|rank| hub.post(rank, Order::Examine));
    let gather = async {
        while timeout(PROGRESS_EVERY, hub.settle()).await.is_err() {
            progress.show(|| format!("Waiting for {} of {} ranks", hub.awaited(), hub.ranks()));
        }
    };
    let mut is_whole = ends_before(gather, &mut stop).await;
    let examination = |rank| match hub.take_answer(rank)? {
        Answer::Examined(examination) => Some(examination),
        Answer::Done(_) => None,
    };
    let examinations = (0..hub.ranks()).map(examination).collect();
    let mut campaign = Campaign::new(examinations, plan.pairs, plan.with_bandwidth);
    if is_whole {
        when_examined();
        let conductor = Conductor { hub, campaign: &mut campaign, progress: &progress };
        is_whole = ends_before(conductor.conduct(), &mut stop).await;
    }
    if !is_whole {
        sleep(WAIT_FOR_THE_DEAD).await;
    }
    progress.clear();
    for rank in 0..hub.ranks() {
        hub.absence(rank).into_iter().for_each(|absence| campaign.lose_rank(rank, absence));
    }
    let run = campaign.conclude(plan.expected_hosts, (!is_whole).then_some(CUT_SHORT));
    let (started_at, seconds) = (started_at.as_secs(), start.elapsed().as_secs_f64());
    (Run { started_at, seconds, ..run }, is_whole)
}

async fn ends_before(work: impl Future<Output = ()>, stop: impl Future<Output = ()>) -> bool {
    tokio::select! {
        biased;
        () = stop => false,
        () = work => true,
    }
}
