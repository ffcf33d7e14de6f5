//! Has one rank of each host tell that host's daemon the outcome.

use crate::preflight::outcome;
use crate::preflight::protocol::{Command, Coordinator};
use crate::preflight::results::Run;

pub async fn run(coordinator: &Coordinator, run: &mut Run) {
    let outcomes = outcome::of_hosts(run);
    let ranks = Vec::from_iter(outcomes.keys().copied());
    outcomes.into_iter().for_each(|(rank, it)| coordinator.send(rank, Command::TellDaemon(it)));
    coordinator.wait_for_results().await;
    for rank in ranks {
        run.ranks[rank as usize].receipt =
            coordinator.take_result(rank).and_then(|result| result.try_as_told());
    }
}
