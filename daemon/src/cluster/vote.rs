//! Finds the commonest of some values, which is taken for the right one among peers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// How many hosts have the commonest value.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Majority {
    pub count: usize,
    /// Whether another value is just as common.
    pub is_tied: bool,
}

/// Takes each value with its number of votes. In a tie, the value of the highest `rank` wins, and
/// then the value that came first.
pub fn commonest<T: Ord, R: Ord>(
    votes: impl IntoIterator<Item = (T, usize)>,
    rank: impl Fn(&T) -> R,
) -> Option<(T, Majority)> {
    let mut counts = BTreeMap::new();
    for (position, (value, votes)) in votes.into_iter().enumerate() {
        counts.entry(value).or_insert((0, Reverse(position))).0 += votes;
    }
    let count = counts.values().map(|it| it.0).max()?;
    counts.retain(|_, it| it.0 == count);
    let is_tied = counts.len() > 1;
    let (winner, _) = counts.into_iter().max_by_key(|(value, it)| (rank(value), it.1))?;
    Some((winner, Majority { count, is_tied }))
}
