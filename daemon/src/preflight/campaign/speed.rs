//! Judges whether a link is slow, compared with similar links and with its ports' nominal rate.

use std::collections::HashMap;

use crate::preflight::results::{Link, Run};
use crate::report::Severity;
use crate::report::rail::Transport;

/// A link is slow below this share of its peers' speed. 0.6 catches a card with half its lanes.
const MIN_SHARE_OF_BASELINE: f32 = 0.6;
/// The share below which a software link, as of soft-RoCE, is slow. Host load makes it vary widely.
const MIN_SHARE_IN_SOFTWARE: f32 = 0.25;
/// A link is slow below this share of its nominal rate. Some cards get only half, by PCIe design.
const MIN_SHARE_OF_RATE: f32 = 0.4;
/// A link below this share of its baseline fails the run. Any other slow link only warns.
const FAILING_SHARE: f32 = 0.2;

/// The usual Gb/s of the links of each transport and nominal rate. It is their upper quartile,
/// which is still a healthy speed when half of the links are slow.
pub struct Baselines(HashMap<LinkClass, f32>);

type LinkClass = (Transport, Option<u32>);

#[derive(Clone, Copy, Debug)]
pub struct Shortfall {
    pub gbps: f32,
    pub expected: f32,
    /// Whether `expected` is the link's baseline. Otherwise it is the link's nominal rate.
    pub is_of_baseline: bool,
}

impl Shortfall {
    pub fn severity(self) -> Severity {
        let fails = self.is_of_baseline && self.gbps < FAILING_SHARE * self.expected;
        if fails { Severity::Fail } else { Severity::Warn }
    }
}

fn rate(link: &Link, run: &Run) -> Option<f32> {
    let [from, to] = run.ends_of(link).map(|end| end.port.rate_gbps);
    Some(from?.min(to?))
}

fn class(link: &Link, run: &Run) -> LinkClass {
    (run.ends_of(link)[0].port.transport, rate(link, run).map(f32::to_bits))
}

impl Baselines {
    pub fn of(run: &Run) -> Self {
        let mut measured = HashMap::<LinkClass, Vec<f32>>::new();
        for link in run.links.iter().filter(|link| link.gbps.is_some() && link.from != link.to) {
            let both_ways = link.gbps.into_iter().chain(link.gbps_back);
            measured.entry(class(link, run)).or_default().extend(both_ways);
        }
        let upper_quartile = |(class, mut all): (LinkClass, Vec<f32>)| {
            let index = all.len() * 3 / 4;
            (class, *all.select_nth_unstable_by(index, f32::total_cmp).1)
        };
        Self(measured.into_iter().map(upper_quartile).collect())
    }

    /// Judges the slower direction. A port's link to itself never leaves the card, and is skipped.
    pub fn shortfall(&self, link: &Link, run: &Run) -> Option<Shortfall> {
        let gbps = link.gbps.filter(|_| link.from != link.to)?.min(link.gbps_back?);
        let (baseline, rate) = (self.0.get(&class(link, run)).copied(), rate(link, run));
        let share = if rate.is_some() { MIN_SHARE_OF_BASELINE } else { MIN_SHARE_IN_SOFTWARE };
        let below = |expected: Option<f32>, share: f32, is_of_baseline| {
            let expected = expected.filter(|expected| gbps < share * expected)?;
            Some(Shortfall { gbps, expected, is_of_baseline })
        };
        below(baseline, share, true).or_else(|| below(rate, MIN_SHARE_OF_RATE, false))
    }
}
