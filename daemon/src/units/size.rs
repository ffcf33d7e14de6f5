//! Sizes and resource limits, as people read and write them.

use rdma_health_probes::limit::{Bounds, Limit, Resource};

const UNITS: [(&str, u32); 4] = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];

/// Formats a size as `64 KiB` or `245.6 MiB`. Rounds down, so that a limit never looks larger than
/// it is.
pub fn bytes(count: u64) -> String {
    let Some((unit, shift)) = UNITS.into_iter().find(|(_, shift)| count >> shift > 0) else {
        return format!("{count} B");
    };
    let tenths = (u128::from(count) * 10) >> shift;
    if count.is_multiple_of(1 << shift) {
        format!("{} {unit}", count >> shift)
    } else {
        format!("{}.{} {unit}", tenths / 10, tenths % 10)
    }
}

pub fn limit(resource: Resource, limit: Option<Limit>) -> String {
    match limit {
        None => "unknown".into(),
        Some(Limit::Unlimited) => "unlimited".into(),
        Some(Limit::Finite(count)) if resource.counts_bytes() => bytes(count),
        Some(Limit::Finite(count)) => count.to_string(),
    }
}

/// Formats the limits as `soft/hard`, or as one value if the two are equal.
pub fn bounds(resource: Resource, bounds: Bounds) -> String {
    let [soft, hard] = [bounds.soft, bounds.hard].map(|it| limit(resource, it));
    if bounds.soft == bounds.hard { soft } else { format!("{soft}/{hard}") }
}

/// Reads `65536`, `64KiB` or `1 GiB`. `64K` and `64KB` are refused, because tools disagree on what
/// they mean.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let number = text[..text.len() - unit.len()].parse::<u64>().ok();
    let mut units = UNITS.into_iter().chain([("B", 0), ("", 0)]);
    units
        .find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()))
        .and_then(|(_, shift)| number?.checked_mul(1 << shift))
        .ok_or_else(|| format!("{text:?} is not a whole number of bytes, KiB, MiB, GiB or TiB"))
}

/// Reads a size as [`parse_bytes`] does, or the word `unlimited`.
pub fn parse_limit(text: &str) -> Result<Limit, String> {
    if text.trim().eq_ignore_ascii_case("unlimited") {
        return Ok(Limit::Unlimited);
    }
    parse_bytes(text).map(Limit::from_raw).map_err(|error| error + ", nor \"unlimited\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_round_down_and_say_when_they_are_inexact() {
        let shown =
            [0, 1023, 65536, 64_000_000, 257_581_056, (48 << 20) - 1, (1 << 30) + 1].map(bytes);
        assert_eq!(
            shown,
            ["0 B", "1023 B", "64 KiB", "61.0 MiB", "245.6 MiB", "47.9 MiB", "1.0 GiB"]
        );
    }

    #[test]
    fn sizes_need_an_unambiguous_unit() {
        assert_eq!(parse_limit("65536"), Ok(Limit::Finite(65536)));
        assert_eq!(parse_limit(" 96 mib"), Ok(Limit::Finite(96 << 20)));
        assert_eq!(parse_limit("Unlimited"), Ok(Limit::Unlimited));
        assert_eq!(parse_limit("18446744073709551615"), Ok(Limit::Unlimited));
        for refused in ["", "64K", "64MB", "-1", "1.5GiB", "99999999999TiB"] {
            assert!(parse_limit(refused).is_err(), "{refused}");
        }
    }
}
