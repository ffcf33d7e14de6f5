//! Counts and medians of a run's links, and numbers as people read them.

use crate::preflight::results::{Endpoint, Link, LinkResult, Run};

/// Counts links by their result. A port that could only be linked to itself counts as `alone`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub ok: usize,
    pub fail: usize,
    pub unknown: usize,
    pub slow: usize,
    /// How many of the `ok` links lose packets.
    pub lossy: usize,
    /// How many of the `ok` links failed at first.
    pub retried: usize,
    /// How many of the `ok` links have both ends on one host, and so may have crossed no switch.
    pub within_host: usize,
    pub alone: usize,
    pub alone_ok: usize,
}

impl Tally {
    pub fn of<'a>(run: &Run, links: impl IntoIterator<Item = &'a Link>) -> Self {
        let mut tally = Self::default();
        for link in links {
            if link.from == link.to {
                tally.alone += 1;
                tally.alone_ok += usize::from(link.result == LinkResult::Ok);
                continue;
            }
            match link.result {
                LinkResult::Fail => tally.fail += 1,
                LinkResult::Unknown => tally.unknown += 1,
                LinkResult::Ok => {
                    let [from, to] = run.ends_of(link).map(|end| host(run, end));
                    tally.ok += 1;
                    tally.slow += usize::from(link.slow);
                    tally.lossy += usize::from(link.packets.is_lossy());
                    tally.retried += usize::from(link.retried.is_some());
                    tally.within_host += usize::from(from == to);
                }
            }
        }
        tally
    }

    pub const fn links(&self) -> usize {
        self.ok + self.fail + self.unknown
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    /// With an even count, the better middle value, so that one bad partner cannot skew it.
    pub median: f32,
    pub worst: f32,
}

impl Spread {
    /// Each link counts with its slower direction.
    pub fn of_gbps(links: &[&Link]) -> Option<Self> {
        let slower = |link: &Link| {
            [link.gbps, link.gbps_back].into_iter().filter_map(measured).reduce(f32::min)
        };
        Self::of(links, slower, f32::total_cmp)
    }

    pub fn of_latency(links: &[&Link]) -> Option<Self> {
        Self::of(links, |link| measured(link.latency_seconds), |a, b| b.total_cmp(a))
    }

    fn of(
        links: &[&Link],
        value: impl Fn(&Link) -> Option<f32>,
        worst_first: fn(&f32, &f32) -> std::cmp::Ordering,
    ) -> Option<Self> {
        let between_two = links.iter().filter(|link| link.from != link.to);
        let mut values: Vec<f32> = between_two.filter_map(|link| value(link)).collect();
        let worst = values.iter().copied().min_by(worst_first)?;
        let middle = values.len() / 2;
        Some(Self { median: *values.select_nth_unstable_by(middle, worst_first).1, worst })
    }
}

/// Drops a value that cannot be a real measurement: one that is negative or not finite.
pub fn measured(value: Option<f32>) -> Option<f32> {
    value.filter(|value| value.is_finite() && *value >= 0.0)
}

pub struct Rail<'a> {
    pub index: u32,
    pub name: &'a str,
    pub links: Vec<&'a Link>,
    pub tally: Tally,
    pub gbps: Option<Spread>,
    pub latency: Option<Spread>,
}

impl Rail<'_> {
    /// The median and least bandwidth in Gb/s, then the median and greatest latency in µs.
    pub fn speeds(&self) -> [String; 4] {
        let both = |spread: Option<Spread>, scale: f32| match spread {
            Some(Spread { median, worst }) => [median, worst].map(|it| rounded(it * scale)),
            None => ["-".into(), "-".into()],
        };
        let ([gbps, least], [latency, most]) = (both(self.gbps, 1.0), both(self.latency, 1e6));
        [gbps, least, latency, most]
    }
}

pub fn rails<'a>(run: &'a Run) -> Vec<Rail<'a>> {
    let mut links = vec![Vec::new(); run.rails.len()];
    for link in &run.links {
        links[run.ends[link.from as usize].rail as usize].push(link);
    }
    let rail = |(index, (name, links)): (u32, (&'a String, Vec<&'a Link>))| {
        let tally = Tally::of(run, links.iter().copied());
        let (gbps, latency) = (Spread::of_gbps(&links), Spread::of_latency(&links));
        Rail { index, name, links, tally, gbps, latency }
    };
    (0..).zip(run.rails.iter().zip(links)).map(rail).collect()
}

pub fn host<'a>(run: &'a Run, end: &Endpoint) -> Option<&'a str> {
    run.ranks.get(end.rank as usize)?.host.as_deref()
}

pub fn host_or_rank(run: &Run, end: &Endpoint) -> String {
    host(run, end).map_or_else(|| format!("rank {}", end.rank), String::from)
}

/// Writes a number with thousands separators, as in `1,600`.
pub fn grouped(number: usize) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Writes a number and its noun, as in `1 link` or `1,600 links`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// Rounds to three significant digits, as in `392`, `39.2` or `3.92`.
pub fn rounded(value: f32) -> String {
    let decimals =
        [99.95, 9.995, 0.9995, 0.09995].into_iter().filter(|&bound| value < bound).count();
    format!("{value:.decimals$}")
}
