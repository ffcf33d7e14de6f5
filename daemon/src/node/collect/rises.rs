//! How much a counter has risen within a window of time.

use std::collections::VecDeque;

/// The window is cut into this many slots. A counter's rises within one slot are added up, which
/// bounds the memory that they take.
const SLOTS: u64 = 60;

/// The time of each rise, and its size. Times and windows are in seconds.
#[derive(Default)]
pub struct Rises(VecDeque<(u64, u64)>);

impl Rises {
    pub fn add(&mut self, rise: u64, now: u64, window: u64) {
        match self.0.back_mut().filter(|(time, _)| now.abs_diff(*time) < window.div_ceil(SLOTS)) {
            Some((_, size)) => *size = size.saturating_add(rise),
            None => self.0.push_back((now, rise)),
        }
    }

    /// Forgets the rises before the window, and adds up the others.
    pub fn within(&mut self, now: u64, window: u64) -> u64 {
        self.0.retain(|(time, _)| now.abs_diff(*time) < window);
        self.0.iter().fold(0, |sum, it| it.1.saturating_add(sum))
    }
}
