//! Judges whether a link is slow: against the job's floor, the links of its rail, and its rate.

use std::collections::BTreeMap;

use crate::preflight::results::{Link, Run};
use crate::report::Severity;

/// A link is slow below this share of its peers' speed. 0.6 catches a card with half its lanes.
const MIN_SHARE_OF_BASELINE: f32 = 0.6;
/// The share below which a software link, as of soft-RoCE, is slow. Host load makes it vary widely.
const MIN_SHARE_IN_SOFTWARE: f32 = 0.25;
/// A link is slow below this share of its nominal rate. Some cards get only half, by PCIe design.
const MIN_SHARE_OF_RATE: f32 = 0.4;
/// A link below this share of its baseline fails the run.
const FAILING_SHARE: f32 = 0.2;

/// The usual Gb/s of the links of each rail and nominal rate. It is their upper quartile, which is
/// still a healthy speed when half of the links are slow. Rails are kept apart, because they may
/// differ by design in their slots and switches.
pub struct Baselines(BTreeMap<LinkClass, Baseline>);

/// A rail, and the bits of a nominal rate.
type LinkClass = (u32, Option<u32>);

#[derive(Clone, Copy)]
pub struct Baseline {
    pub gbps: f32,
    /// One of the links that it is made from.
    pub link: Link,
}

/// What a link falls short of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reference {
    /// The value of `--min-gbps`.
    Floor,
    Baseline,
    Rate,
}

#[derive(Clone, Copy, Debug)]
pub struct Shortfall {
    pub gbps: f32,
    pub expected: f32,
    pub reference: Reference,
}

impl Shortfall {
    pub fn severity(self) -> Severity {
        match self.reference {
            Reference::Floor => Severity::Fail,
            Reference::Baseline if self.gbps < FAILING_SHARE * self.expected => Severity::Fail,
            Reference::Baseline | Reference::Rate => Severity::Warn,
        }
    }

    /// A verb phrase that follows the name of a port or rail.
    pub fn describe(self) -> String {
        let (gbps, expected) = (three_digits(self.gbps), three_digits(self.expected));
        match self.reference {
            Reference::Floor => {
                // Rounding must not lift the figure to the floor that it misses.
                let is_lifted = gbps.parse().is_ok_and(|it: f32| it >= self.expected);
                let gbps = if is_lifted { self.gbps.to_string() } else { gbps };
                format!("carries only {gbps} Gb/s where --min-gbps asks for {}", self.expected)
            }
            Reference::Baseline => {
                format!("carries at most {gbps} Gb/s where similar links carry {expected}")
            }
            Reference::Rate => format!("carries at most {gbps} Gb/s where its rate is {expected}"),
        }
    }
}

pub fn three_digits(gbps: f32) -> String {
    let decimals = (2.0 - gbps.max(1e-4).log10().floor()).max(0.0) as usize;
    format!("{gbps:.decimals$}")
}

/// The speed of the slower direction. A port's link to itself never leaves the card, and has none.
pub fn gbps(link: &Link) -> Option<f32> {
    Some(link.gbps.filter(|_| link.from != link.to)?.min(link.gbps_back?))
}

fn rate(link: &Link, run: &Run) -> Option<f32> {
    let [from, to] = run.ends_of(link).map(|end| end.port.rate_gbps);
    Some(from?.min(to?))
}

fn class(link: &Link, run: &Run) -> LinkClass {
    (run.ends_of(link)[0].rail, rate(link, run).map(f32::to_bits))
}

pub fn min_share_of_baseline(link: &Link, run: &Run) -> f32 {
    if rate(link, run).is_some() { MIN_SHARE_OF_BASELINE } else { MIN_SHARE_IN_SOFTWARE }
}

impl Baselines {
    pub fn of(run: &Run) -> Self {
        let mut measured = BTreeMap::<LinkClass, (Link, Vec<f32>)>::new();
        for link in run.links.iter().filter(|link| gbps(link).is_some()) {
            let (_, all) = measured.entry(class(link, run)).or_insert((*link, Vec::new()));
            all.extend(link.gbps.into_iter().chain(link.gbps_back));
        }
        let upper_quartile = |(class, (link, mut all)): (LinkClass, (Link, Vec<f32>))| {
            let index = all.len() * 3 / 4;
            (class, Baseline { gbps: *all.select_nth_unstable_by(index, f32::total_cmp).1, link })
        };
        Self(measured.into_iter().map(upper_quartile).collect())
    }

    /// Judges `gbps` as the speed of `link`.
    pub fn shortfall(&self, gbps: f32, link: &Link, run: &Run) -> Option<Shortfall> {
        let baseline = self.0.get(&class(link, run)).map(|it| it.gbps);
        let below = |expected: Option<f32>, share: f32, reference| {
            let expected = expected.filter(|expected| gbps < share * expected)?;
            Some(Shortfall { gbps, expected, reference })
        };
        below(run.min_gbps, 1.0, Reference::Floor)
            .or_else(|| below(baseline, min_share_of_baseline(link, run), Reference::Baseline))
            .or_else(|| below(rate(link, run), MIN_SHARE_OF_RATE, Reference::Rate))
    }

    /// Pairs each rail that is far slower than another of its transport, rate and model of card
    /// with the fastest such rail.
    pub fn lagging_rails(&self, run: &Run) -> Vec<[Baseline; 2]> {
        let design = |Baseline { link, .. }: &Baseline| {
            let port = &run.ends_of(link)[0].port;
            (port.transport, rate(link, run), &port.card.model)
        };
        let with_fastest = |own: &Baseline| {
            let like = self.0.values().filter(|other| design(other) == design(own));
            let fastest = like.max_by(|a, b| a.gbps.total_cmp(&b.gbps))?;
            let lags = own.gbps < min_share_of_baseline(&own.link, run) * fastest.gbps;
            lags.then_some([*own, *fastest])
        };
        self.0.values().filter_map(with_fastest).collect()
    }
}
