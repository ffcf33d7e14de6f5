//! Which events stay: none that is too old, and of the rest as many as there is room for. Pure.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use super::state::Entry;
use crate::report::event::EventKind;
use crate::report::rail::Rail;

/// Rises of one counter within this time are merged into one event.
const MERGED_WITHIN: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Copy)]
pub struct Retention {
    pub events: usize,
    /// Events older than this are dropped, whatever they are about.
    pub old_after: Duration,
}

/// Appends `new`. A counter's rise is merged with its last rise, if that began a short while ago.
/// Flaps are not merged, since each has killed jobs at its own time.
pub fn add(entries: &mut Vec<Entry>, mut new: Entry) {
    let event = &new.event;
    let is_continued = |Entry { event: last, .. }: &Entry| {
        let began = humantime::parse_rfc3339(last.earliest.as_ref().unwrap_or(&last.time)).ok();
        let span = event.noticed().zip(began).and_then(|(to, from)| to.duration_since(from).ok());
        (last.kind, &last.device, last.port, &last.what, &last.after)
            == (event.kind, &event.device, event.port, &event.what, &event.before)
            && span.is_some_and(|span| span <= MERGED_WITHIN)
    };
    if event.kind == EventKind::Counter
        && event.what != Rail::FLAPS
        && let Some(at) = entries.iter().rposition(is_continued)
    {
        let last = entries.remove(at).event;
        (new.event.before, new.event.earliest) = (last.before, last.earliest.or(Some(last.time)));
    }
    entries.push(new);
}

impl Retention {
    /// For each of `entries`, whether it stays.
    ///
    /// The events form a tree: by kind, then by device, then by what changed. While there are too
    /// many, the oldest event of the largest branch is dropped, choosing the largest at each level.
    /// So a flapping port evicts only its own events.
    pub fn choose(self, entries: &[Entry], now: SystemTime) -> Vec<bool> {
        let mut stays = vec![true; entries.len()];
        let recent_from = now.checked_sub(self.old_after).unwrap_or(now);
        let mut tree = Branch::default();
        for (at, entry) in entries.iter().enumerate() {
            stays[at] = entry.event.is_since(recent_from);
            if stays[at] {
                tree.insert(&path(entry), at);
            }
        }
        let excess = tree.indexes.len().saturating_sub(self.events);
        for at in (0..excess).filter_map(|_| tree.take()) {
            stays[at] = false;
        }
        stays
    }
}

fn path(Entry { event, is_minor }: &Entry) -> [&str; 3] {
    let (device, what) = (event.device.as_deref().unwrap_or_default(), event.what.as_str());
    match event.kind {
        kind if *is_minor => ["minor", kind.as_str(), what],
        // Findings are grouped by code first, since one cause can raise a code on many devices.
        EventKind::Finding => [event.kind.as_str(), what, device],
        kind => [kind.as_str(), device, what],
    }
}

#[derive(Default)]
struct Branch<'a> {
    /// The indexes of all the branch's events, oldest first.
    indexes: std::collections::VecDeque<usize>,
    children: BTreeMap<&'a str, Branch<'a>>,
}

impl<'a> Branch<'a> {
    fn insert(&mut self, path: &[&'a str], at: usize) {
        self.indexes.push_back(at);
        if let Some((first, rest)) = path.split_first() {
            self.children.entry(first).or_default().insert(rest, at);
        }
    }

    fn take(&mut self) -> Option<usize> {
        let fullest_then_oldest = |fork: &&mut Self| {
            (fork.indexes.len(), std::cmp::Reverse(fork.indexes.front().copied()))
        };
        let Some(fork) = self.children.values_mut().max_by_key(fullest_then_oldest) else {
            return self.indexes.pop_front();
        };
        let at = fork.take()?;
        self.indexes.remove(self.indexes.binary_search(&at).ok()?)
    }
}
