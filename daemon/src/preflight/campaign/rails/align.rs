//! Matches two sequences without changing the order of either.

/// Returns the pairs of indexes, in order, whose scores have the greatest sum. Sums are compared
/// by their first number, then by their second, and so on. Among equals, early items are paired.
pub fn align<const N: usize>(
    [left, right]: [usize; 2],
    score: impl Fn(usize, usize) -> [u32; N],
) -> Vec<(usize, usize)> {
    // `best[a][b]` is the greatest sum for the items from `a` and from `b` on.
    let mut best = vec![vec![[0; N]; right + 1]; left + 1];
    let paired = |best: &[Vec<[u32; N]>], a: usize, b: usize| -> [u32; N] {
        let own = score(a, b);
        std::array::from_fn(|at| own[at] + best[a + 1][b + 1][at])
    };
    for a in (0..left).rev() {
        for b in (0..right).rev() {
            best[a][b] = paired(&best, a, b).max(best[a + 1][b]).max(best[a][b + 1]);
        }
    }
    let (mut pairs, mut a, mut b) = (Vec::new(), 0, 0);
    while a < left && b < right {
        if best[a][b] == paired(&best, a, b) {
            pairs.push((a, b));
            (a, b) = (a + 1, b + 1);
        } else if best[a][b] == best[a + 1][b] {
            a += 1;
        } else {
            b += 1;
        }
    }
    pairs
}
