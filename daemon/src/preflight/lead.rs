//! Rank 0's part: it gathers the examinations, conducts the traffic and concludes.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep, timeout};

use super::conduct::Conductor;
use super::coordinator::{Arrival, Hub};
use super::interruption::Interruptions;
use super::progress::Progress;
use super::wire::{Answer, Order};
use crate::preflight::campaign::{Absence, Campaign, Unreached};
use crate::preflight::results::{Pairs, Run};
use crate::report::Status;

const PROGRESS_EVERY: Duration = Duration::from_millis(250);
/// mpirun stops every rank once one has died, and that one's connection may close after the signal.
const WAIT_FOR_THE_DEAD: Duration = Duration::from_millis(150);
const TURNS_TO_CATCH_UP: u32 = 20;
const TERMINATED: &str = "the run was told to stop before it had tested everything.";
const SUSPENDED: &str = "rank 0 was suspended for so long that other ranks gave it up.";

pub struct Plan<'a> {
    pub pairs: Pairs,
    pub with_bandwidth: bool,
    pub expected_hosts: &'a [String],
    /// Where rank 0 listens, or why the others cannot come.
    pub port: Result<u16, String>,
}

/// Also gives whether the result lets a command start.
pub async fn lead(hub: &Hub, plan: Plan<'_>, interruptions: &Interruptions) -> (Run, bool) {
    let (start, started_at) =
        (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let progress = Progress::on_a_terminal();
    (0..hub.ranks()).for_each(|rank| hub.post(rank, Order::Examine));
    let gather = async {
        while timeout(PROGRESS_EVERY, hub.settle()).await.is_err() {
            progress.show(|| format!("Waiting for {} of {} ranks", hub.awaited(), hub.ranks()));
        }
    };
    if plan.port.is_err() {
        hub.give_up_the_silent(Duration::ZERO);
    }
    let mut is_whole = ends_before(gather, interruptions.terminated()).await;
    let examination = |rank| match hub.take_answer(rank)? {
        Answer::Examined(examination) => Some(examination),
        _ => None,
    };
    let examinations = (0..hub.ranks()).map(examination).collect();
    let mut campaign = Campaign::new(examinations, plan.pairs, plan.with_bandwidth);
    if interruptions.was_suspended(hub.patience) {
        // The connections of ranks that have given up meanwhile are still to be accepted, and each
        // takes the runtime a few turns.
        for _ in 0..TURNS_TO_CATCH_UP {
            sleep(Duration::from_millis(10)).await;
        }
    }
    // Now, since those who are not here give up at about this time.
    let unreached = unreached(hub, &plan);
    if is_whole {
        let conductor = Conductor { hub, campaign: &mut campaign, progress: &progress };
        is_whole = ends_before(conductor.conduct(), interruptions.terminated()).await;
    }
    if !is_whole {
        sleep(WAIT_FOR_THE_DEAD).await;
    }
    progress.clear();
    let is_cut_off = unreached.as_ref().is_some_and(Unreached::leaves_ranks_out);
    let absences = (0..hub.ranks()).filter_map(|rank| Some((rank, hub.absence(rank)?)));
    let absences: Vec<_> =
        absences.filter(|(_, it)| !(is_cut_off && matches!(it, Absence::NeverCame(_)))).collect();
    let mut cut_short = (!is_whole).then_some(TERMINATED);
    if !absences.is_empty() && interruptions.was_suspended(hub.patience) {
        cut_short = Some(SUSPENDED);
        campaign.excuse_the_absent();
    } else {
        absences.into_iter().for_each(|(rank, absence)| campaign.lose_rank(rank, absence));
    }
    unreached.into_iter().for_each(|it| campaign.record_unreached(it));
    let run = campaign.conclude(plan.expected_hosts, cut_short);
    // Ranks that cannot reach rank 0 start their command, so the rest must, whatever they found.
    let may_start = cut_short.is_none() && (is_cut_off || run.status != Status::Fail);
    let (started_at, seconds) = (started_at.as_secs(), start.elapsed().as_secs_f64());
    (Run { started_at, seconds, ..run }, may_start)
}

/// A missing rank is to blame only once something from another host has shown the port to be open.
fn unreached(hub: &Hub, plan: &Plan) -> Option<Unreached> {
    let port = match &plan.port {
        Ok(port) => *port,
        Err(why) => return Some(Unreached::NoRendezvous(why.clone())),
    };
    let hosts = plan.expected_hosts;
    let may_be_remote = |&rank: &u32| hosts.get(rank as usize).is_none_or(|it| *it != hosts[0]);
    let others = (1..hub.ranks()).filter(may_be_remote);
    let came = |how| others.clone().filter(move |&rank| hub.arrival(rank) == Some(how));
    let is_open = hub.has_met_a_stranger() || came(Arrival::FromAnotherHost).next().is_some();
    let never_came = |rank| matches!(hub.absence(rank), Some(Absence::NeverCame(_)));
    if let Some(rank) = (1..hub.ranks()).find(|&rank| never_came(rank) && hub.lacks_secret(rank)) {
        let host = hosts.get(rank as usize).map_or(String::new(), |host| format!(" on {host}"));
        return Some(Unreached::NoRendezvous(format!(
            "rank {rank}{host} could not join, since MUNGE does not work between it and rank 0. \
             Have `munge` and `unmunge` work on all nodes, or set RDMA_HEALTH_RUN_KEY"
        )));
    }
    if !is_open && others.clone().any(never_came) {
        return Some(Unreached::ByAll { port, wait: hub.patience });
    }
    let ranks: Vec<_> = came(Arrival::CalledBack).collect();
    (!ranks.is_empty()).then(|| Unreached::CalledBack { port, only: is_open.then_some(ranks) })
}

/// Asks each rank whether it will still start its command. Gives the first that will not, and why.
pub async fn roll_call(hub: &Hub) -> Option<(u32, &'static str)> {
    let is_present = |&rank: &u32| !matches!(hub.absence(rank), Some(Absence::NeverCame(_)));
    let present: Vec<_> = (0..hub.ranks()).filter(is_present).collect();
    present.iter().for_each(|&rank| hub.post(rank, Order::Prepare));
    hub.settle().await;
    present.into_iter().find_map(|rank| match (hub.absence(rank), hub.take_answer(rank)) {
        (None, Some(Answer::Prepared(true))) => None,
        (None, _) => Some((rank, "was told to stop")),
        (Some(_), _) => Some((rank, "has ended or fallen silent")),
    })
}

pub async fn ends_before(work: impl Future<Output = ()>, stop: impl Future<Output = ()>) -> bool {
    tokio::select! {
        biased;
        () = stop => false,
        () = work => true,
    }
}
