//! The events that any user can cause at will: runs of `preflight`, and suspicions. They have room
//! of their own, so that no number of them displaces another event. Pure.

use std::cmp::Reverse;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::report::event::Event;

const MAX_EVENTS: usize = 128;

/// Each event with the uid of the user who caused it, the oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AtWill(Vec<(u32, Event)>);

impl AtWill {
    /// Room is made at the cost of the user who has the most events, and of runs before suspicions.
    pub fn add(&mut self, uid: u32, event: Event) {
        self.0.push((uid, event));
        if self.0.len() > MAX_EVENTS {
            let counts = self.0.iter().counts_by(|(uid, _)| *uid);
            let worth = self.0.iter().map(|(uid, event)| (Reverse(counts[uid]), !event.is_run()));
            if let Some(at) = worth.position_min() {
                self.0.remove(at);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Event> {
        self.0.iter().map(|(_, event)| event)
    }
}
