//! Tests many bytes of a log at once, without a branch for each.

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
    let eights = results.as_chunks().0;
    u64::from_le_bytes(std::array::from_fn(|at| bits(eights[at]) as u8))
}

/// This has no loop, whose end the processor would have to guess for each line.
#[inline(always)]
pub const fn first_space(bytes: &[u8; 8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 0xff;
    let zero_at_spaces = u64::from_le_bytes(*bytes) ^ (ONES * b' ' as u64);
    // The first byte that is zero borrows, and so gains a top bit that it did not have.
    match zero_at_spaces.wrapping_sub(ONES) & !zero_at_spaces & (ONES << 7) {
        0 => None,
        tops => Some(tops.trailing_zeros() as usize / 8),
    }
}

#[test]
fn the_first_space_is_found_among_any_other_bytes() {
    for (filler, at) in itertools::iproduct!((0..=u8::MAX).filter(|&it| it != b' '), 0..8) {
        let mut bytes = [filler; 8];
        assert_eq!(first_space(&bytes), None);
        (bytes[at], bytes[7]) = (b' ', b' ');
        assert_eq!(first_space(&bytes), Some(at), "{filler}");
    }
}
