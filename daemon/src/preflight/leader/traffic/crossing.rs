//! Passes traffic from one rail to another.

use super::{RETEST_STEP_TIMEOUT_MS, Traffic};
use crate::preflight::leader::show_progress;

/// A healthy site whose rails are isolated in a way that no route shows waits this long in each
/// run. A link that is merely late is tried again, wherever that could change the status.
const SAMPLE_STEP_TIMEOUT_MS: u16 = 500;

impl Traffic<'_> {
    pub(super) async fn cross_rails(&mut self) {
        while let Some(wave) = self.campaign.next_crossing_wave() {
            show_progress(&format!("Testing {} links across rails", wave.pairs.len()));
            let timeout_ms =
                if wave.is_retest { RETEST_STEP_TIMEOUT_MS } else { SAMPLE_STEP_TIMEOUT_MS };
            let attempts = self.try_pairs(&wave.pairs, timeout_ms).await;
            for (pair, attempt) in wave.pairs.into_iter().zip(attempts) {
                attempt.iter().for_each(|attempt| self.campaign.record_crossing(pair, attempt));
            }
        }
    }
}
