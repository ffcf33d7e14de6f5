//! Gathers the evidence for faults of addressing. A healthy run has nothing to ask.

use itertools::Itertools;

use super::show_progress;
use super::traffic::Traffic;
use crate::preflight::protocol::{Command, CommandResult};

const PROBE_TIMEOUT_MS: u16 = 1200;

impl Traffic<'_> {
    /// The neighbour tables are read first, since the probes would change them.
    pub async fn examine_addressing(&mut self) {
        let queries = self.campaign.neighbour_queries();
        if !queries.is_empty() {
            show_progress("Looking at the addresses of the dead links");
            for (&rank, queries) in &queries {
                let queries = queries.iter().map(|(_, query)| query.clone()).collect_vec();
                self.coordinator.send(rank, Command::Neighbours(queries));
            }
            self.coordinator.wait_for_results().await;
            for (rank, queries) in queries {
                if let Some(CommandResult::Neighbours(table)) = self.coordinator.take_result(rank) {
                    self.campaign.record_neighbours(rank, &queries, table);
                }
            }
        }
        let pairs = self.campaign.addressing_probes();
        if !pairs.is_empty() {
            let attempts = self.try_pairs(&pairs, PROBE_TIMEOUT_MS).await;
            for (pair, attempt) in pairs.into_iter().zip(attempts) {
                attempt.inspect(|it| self.campaign.record_addressing_probe(pair, it));
            }
        }
    }
}
