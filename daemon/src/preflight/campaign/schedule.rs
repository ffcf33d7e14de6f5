//! Plans which ports of a rail are paired in each round, before any result is known.

use crate::preflight::results::Pairs;

/// How many rounds `size` ports take. With an odd number, one port sits out each round.
pub const fn rounds(pairs: Pairs, size: usize) -> usize {
    match (pairs, size) {
        (_, 0..=2) => (size > 0) as usize,
        (Pairs::Ring, _) => 2 + size % 2,
        (Pairs::All, _) => size - 1 + size % 2,
    }
}

/// The disjoint pairs of one round. A port without any partner is paired with itself.
pub fn round(pairs: Pairs, size: usize, round: usize) -> Vec<(usize, usize)> {
    match (pairs, size) {
        _ if round >= rounds(pairs, size) => Vec::new(),
        (_, 1 | 2) => vec![(0, size - 1)],
        (Pairs::Ring, _) if round == 2 => vec![(size - 1, 0)],
        (Pairs::Ring, _) => {
            let firsts = (round..size - size % 2).step_by(2);
            firsts.map(|first| (first, (first + 1) % size)).collect()
        }
        // As in a round-robin tournament: one port stays fixed, and the others rotate in a circle.
        (Pairs::All, _) => {
            let circle = rounds(pairs, size);
            let across = |step| ((round + step) % circle, (round + circle - step) % circle);
            let with_the_fixed = (circle < size).then_some((round, circle));
            let all = (1..=circle / 2).map(across).chain(with_the_fixed);
            all.map(|(a, b)| (a.min(b), a.max(b))).collect()
        }
    }
}

/// Sorts links into rounds in which no endpoint occurs twice.
pub fn into_rounds<T>(links: Vec<T>, ends: impl Fn(&T) -> [u32; 2]) -> Vec<Vec<T>> {
    // For each endpoint, one bit for each round in which it is taken.
    let (mut taken, mut rounds) = (std::collections::HashMap::<u32, u64>::new(), Vec::new());
    for link in links {
        let [from, to] = ends(&link).map(|end| taken.get(&end).copied().unwrap_or(0));
        let round = (from | to).trailing_ones() as usize;
        ends(&link).into_iter().for_each(|end| *taken.entry(end).or_default() |= 1 << round);
        rounds.resize_with(rounds.len().max(round + 1), Vec::new);
        rounds[round].push(link);
    }
    rounds
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn all_of(pairs: Pairs, size: usize) -> Vec<(usize, usize)> {
        let each_round = (0..=rounds(pairs, size)).map(|number| round(pairs, size, number));
        let is_disjoint = |round: &Vec<(usize, usize)>| {
            let ends: BTreeSet<_> = round.iter().flat_map(|&(a, b)| [a, b]).collect();
            assert_eq!(ends.len(), 2 * round.len(), "{pairs:?} of {size}");
        };
        each_round.inspect(is_disjoint).flatten().collect()
    }

    #[test]
    fn all_pairs_come_once_in_the_fewest_rounds() {
        for size in 2..40 {
            let mut pairs = all_of(Pairs::All, size);
            pairs.sort_unstable();
            let expected: Vec<_> =
                (0..size).flat_map(|a| (a + 1..size).map(move |b| (a, b))).collect();
            assert_eq!(pairs, expected);
            assert_eq!(rounds(Pairs::All, size), if size % 2 == 0 { size - 1 } else { size });
        }
    }

    #[test]
    fn a_ring_joins_each_port_to_the_next_in_three_rounds_at_most() {
        for size in (3..40).chain([10_000, 10_001]) {
            let mut pairs = all_of(Pairs::Ring, size);
            let sorted = into_rounds(pairs.clone(), |&(a, b)| [a as u32, b as u32]);
            assert_eq!((sorted.len(), rounds(Pairs::Ring, size)), (2 + size % 2, 2 + size % 2));
            pairs.sort_unstable();
            assert!(pairs.into_iter().eq((0..size).map(|port| (port, (port + 1) % size))));
        }
        assert_eq!(round(Pairs::Ring, 1, 0), [(0, 0)]);
        assert_eq!(all_of(Pairs::Ring, 2), [(0, 1)]);
    }
}
