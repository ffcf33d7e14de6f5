//! Searches for what most lines lack. Each makes a cheap test first, because `split_once`,
//! `strip_prefix` and `position` alone would spend most of `explain`'s time on finding nothing.

/// How many positions are tested together: one for each bit of a `u64`.
pub const LANES: usize = 64;
/// A test may look this far past its last position.
const AHEAD: usize = 7;
pub type Window = [u8; LANES + AHEAD];

/// Each position whose bit `test` sets. Past the end of the text, it sees spaces.
#[inline(always)]
pub fn flagged(text: &[u8], test: impl Fn(&Window) -> u64) -> impl Iterator<Item = usize> {
    let (mut next, mut found) = (0, 0);
    std::iter::from_fn(move || {
        while found == 0 {
            let rest = text.get(next..).filter(|rest| !rest.is_empty())?;
            found = if let Some(window) = rest.first_chunk() {
                test(window)
            } else {
                let mut padded = [b' '; LANES + AHEAD];
                padded[..rest.len()].copy_from_slice(rest);
                test(&padded) & u64::MAX >> LANES.saturating_sub(rest.len())
            };
            next += LANES;
        }
        let lane = found.trailing_zeros() as usize;
        found &= found - 1;
        Some(next - LANES + lane)
    })
}

/// Each position at which `test` holds for the byte there and the two after it. A test without
/// branches is compiled to vector instructions.
#[inline(always)]
pub fn positions(text: &[u8], test: impl Fn([u8; 3]) -> bool) -> impl Iterator<Item = usize> {
    flagged(text, move |window| test_each(window, &test))
}

#[inline(never)]
fn test_each(window: &Window, test: impl Fn([u8; 3]) -> bool) -> u64 {
    let mut results = [0; LANES];
    for (at, result) in results.iter_mut().enumerate() {
        *result = u8::from(test([window[at], window[at + 1], window[at + 2]]));
    }
    // The product gathers the lowest bits of eight bytes in its top byte.
    let bits = |eight| u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    results.as_chunks().0.iter().rfold(0, |found, &eight| found << 8 | bits(eight))
}

/// What follows the first `label`.
pub fn after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.contains(label).then(|| Some(text.split_once(label)?.1))?
}

/// What precedes and follows the last `label`.
pub fn around_last<'a>(text: &'a str, label: &str) -> Option<(&'a str, &'a str)> {
    text.contains(label).then(|| text.rsplit_once(label))?
}

/// What follows each of the `prefixes` that `word` starts with.
pub fn after_any<'a>(word: &'a str, prefixes: &'a [&str]) -> impl Iterator<Item = &'a str> {
    let first = word.bytes().next();
    let alike = prefixes.iter().filter(move |prefix| prefix.bytes().next() == first);
    alike.filter_map(|prefix| word.strip_prefix(prefix))
}
