//! Whether a link is slow, beside its like and beside its rate.

use std::collections::HashMap;

use crate::preflight::results::{End, Link};
use crate::report::rail::Transport;

/// Half the PCIe lanes give half the speed, and must be caught.
const SHARE_OF_LIKE: f32 = 0.6;
/// A device in software is as fast as its host happens to be.
const SHARE_OF_LIKE_IN_SOFTWARE: f32 = 0.25;
/// Cards are sold for slots that carry half of their rate.
const SHARE_OF_RATE: f32 = 0.4;
/// Below this share of its like, a link fails the run.
const CRIPPLED: f32 = 0.2;

type Kind = (Transport, Option<u32>);

/// What links of each transport and rate carry: the upper quartile, so that it holds even where
/// every other link is slow.
#[derive(Default)]
pub struct Likes(HashMap<Kind, f32>);

#[derive(Clone, Copy, Debug)]
pub struct Shortfall {
    pub gbps: f32,
    pub expected: f32,
    /// Or else of its rate.
    pub is_of_like: bool,
}

impl Shortfall {
    pub fn is_crippling(self) -> bool {
        self.is_of_like && self.gbps < CRIPPLED * self.expected
    }
}

fn rate(link: &Link, ends: &[End]) -> Option<f32> {
    let [from, to] = [link.from, link.to].map(|end| ends[end as usize].port.rate_gbps);
    Some(from?.min(to?))
}

fn kind(link: &Link, ends: &[End]) -> Kind {
    (ends[link.from as usize].port.transport, rate(link, ends).map(f32::to_bits))
}

impl Likes {
    pub fn of(links: &[Link], ends: &[End]) -> Self {
        let mut measured = HashMap::<Kind, Vec<f32>>::new();
        for link in links.iter().filter(|link| link.gbps.is_some() && link.from != link.to) {
            let both_ways = link.gbps.into_iter().chain(link.gbps_back);
            measured.entry(kind(link, ends)).or_default().extend(both_ways);
        }
        let upper_quartile = |(kind, mut all): (Kind, Vec<f32>)| {
            let place = all.len() * 3 / 4;
            (kind, *all.select_nth_unstable_by(place, f32::total_cmp).1)
        };
        Self(measured.into_iter().map(upper_quartile).collect())
    }

    /// Of its slower direction. A port's link to itself never leaves the card, and is not judged.
    pub fn shortfall(&self, link: &Link, ends: &[End]) -> Option<Shortfall> {
        let gbps = link.gbps.filter(|_| link.from != link.to)?.min(link.gbps_back?);
        let rate = rate(link, ends);
        let share = if rate.is_some() { SHARE_OF_LIKE } else { SHARE_OF_LIKE_IN_SOFTWARE };
        let below = |expected: Option<f32>, share: f32, is_of_like| {
            let expected = expected.filter(|expected| gbps < share * expected)?;
            Some(Shortfall { gbps, expected, is_of_like })
        };
        let like = self.0.get(&kind(link, ends)).copied();
        below(like, share, true).or_else(|| below(rate, SHARE_OF_RATE, false))
    }
}
