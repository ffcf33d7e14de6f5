//! Hands the socket test's tasks to the ranks, and records their answers.

use crate::preflight::protocol::{Command, CommandResult, Coordinator};
use crate::preflight::sockets::Survey;

pub async fn run(coordinator: &Coordinator, survey: &mut Survey) {
    while let Some(tasks) = survey.next_tasks() {
        let ranks = Vec::from_iter(tasks.iter().map(|(rank, _)| *rank));
        tasks.into_iter().for_each(|(rank, task)| coordinator.send(rank, Command::Sockets(task)));
        coordinator.wait_for_results().await;
        for rank in ranks {
            let result = coordinator.take_result(rank);
            survey.record(rank, result.and_then(CommandResult::try_as_sockets));
        }
    }
}
