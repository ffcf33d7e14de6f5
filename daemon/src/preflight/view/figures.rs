//! Counts and medians of a run's links, and numbers as people read them.

use crate::preflight::results::{End, Link, LinkResult, Run};

/// The links between two ports, and the ports that had only themselves to send to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub ok: usize,
    pub fail: usize,
    pub unknown: usize,
    pub slow: usize,
    /// Those of `ok` that failed at first.
    pub retried: usize,
    /// Those of `ok` whose ends are on one host, so that they need no switch.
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
                    let [from, to] = ends(run, link).map(|end| host(run, end));
                    tally.ok += 1;
                    tally.slow += usize::from(link.is_slow);
                    tally.retried += usize::from(link.tries > 1);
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
    /// Of two middle values the better, so that a port is not marked down for one bad partner.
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

/// `None` for what no clock can have given.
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
    /// Median and least Gb/s, then median and greatest microseconds.
    pub fn speeds(&self) -> [String; 4] {
        let both = |spread: Option<Spread>, scale: f32| match spread {
            Some(Spread { median, worst }) => [median, worst].map(|it| rounded(it * scale)),
            None => ["-".into(), "-".into()],
        };
        let ([gbps, least], [latency, most]) = (both(self.gbps, 1.0), both(self.latency, 1e6));
        [gbps, least, latency, most]
    }
}

pub fn rails(run: &Run) -> Vec<Rail<'_>> {
    let mut links = vec![Vec::new(); run.rails.len()];
    for link in &run.links {
        links[run.ends[link.from as usize].rail as usize].push(link);
    }
    let rails = run.rails.iter().zip(links).zip(0..).map(|((name, links), index)| Rail {
        index,
        name,
        tally: Tally::of(run, links.iter().copied()),
        gbps: Spread::of_gbps(&links),
        latency: Spread::of_latency(&links),
        links,
    });
    rails.collect()
}

pub fn ends<'a>(run: &'a Run, link: &Link) -> [&'a End; 2] {
    [link.from, link.to].map(|index| &run.ends[index as usize])
}

pub fn host<'a>(run: &'a Run, end: &End) -> Option<&'a str> {
    run.ranks.get(end.rank as usize)?.host.as_deref()
}

pub fn host_or_rank(run: &Run, end: &End) -> String {
    host(run, end).map_or_else(|| format!("rank {}", end.rank), String::from)
}

/// `1,600`.
pub fn grouped(number: usize) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// `1 link`, `1,600 links`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// `392`, `39.2`, `3.92`.
pub fn rounded(value: f32) -> String {
    let decimals =
        [99.95, 9.995, 0.9995, 0.09995].into_iter().filter(|&bound| value < bound).count();
    format!("{value:.decimals$}")
}
