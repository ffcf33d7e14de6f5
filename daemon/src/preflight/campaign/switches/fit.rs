//! Finds the few parts of a fabric that best account for its bad links.
//!
//! A bad part need not spoil every link through it: of several uplinks, only one may be dead. So a
//! part is chosen if its links are bad so much more often than the rest that chance is unlikely. The
//! measure is the description length, in nats, of which links are bad. Naming a part adds to that
//! length, and judging its links apart from the rest takes from it.

use std::collections::HashMap;

use itertools::Itertools;

/// What a part must save in addition, if bad links are left that it does not account for. Without
/// this margin, a part could be chosen because it met a wider fault more often than others did.
const MARGIN: f64 = 4.0;
/// The search ends after this many parts in a row that saved nothing.
const MAX_FRUITLESS: usize = 4;

/// A link with a result, and the parts that it passes through.
pub struct Sample {
    pub parts: Vec<usize>,
    pub is_bad: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub bad: usize,
    pub all: usize,
}

impl Tally {
    pub fn share(self) -> f64 {
        self.bad as f64 / self.all.max(1) as f64
    }

    fn length(self) -> f64 {
        let term =
            |n: usize| if n == 0 { 0.0 } else { n as f64 * (self.all as f64 / n as f64).ln() };
        term(self.bad) + term(self.all - self.bad)
    }

    const fn without(self, other: Self) -> Self {
        Self { bad: self.bad - other.bad, all: self.all - other.all }
    }
}

/// The samples that no part has taken yet, counted for each part.
pub struct Pool<'a> {
    samples: &'a [Sample],
    is_open: Vec<bool>,
    through: Vec<Vec<usize>>,
    tallies: Vec<Tally>,
    rest: Tally,
}

impl<'a> Pool<'a> {
    /// Pools the samples whose indexes are `chosen`. Parts are numbered below `parts`.
    pub fn new(samples: &'a [Sample], chosen: &[usize], parts: usize) -> Self {
        let (mut is_open, mut rest) = (vec![false; samples.len()], Tally::default());
        let (mut through, mut tallies) = (vec![Vec::new(); parts], vec![Tally::default(); parts]);
        for &index in chosen {
            let bad = usize::from(samples[index].is_bad);
            (is_open[index], rest) = (true, Tally { bad: rest.bad + bad, all: rest.all + 1 });
            for &part in &samples[index].parts {
                through[part].push(index);
                tallies[part].bad += bad;
                tallies[part].all += 1;
            }
        }
        Self { samples, is_open, through, tallies, rest }
    }

    pub fn tally(&self, part: usize) -> Tally {
        self.tallies[part]
    }

    pub fn through(&self, part: usize) -> Vec<usize> {
        self.through[part].iter().copied().filter(|&index| self.is_open[index]).collect()
    }

    pub fn take(&mut self, part: usize) -> Vec<usize> {
        let taken = self.through(part);
        for &index in &taken {
            let one = Tally { bad: self.samples[index].is_bad.into(), all: 1 };
            (self.is_open[index], self.rest) = (false, self.rest.without(one));
            for &part in &self.samples[index].parts {
                self.tallies[part] = self.tallies[part].without(one);
            }
        }
        taken
    }

    /// Chooses the parts that stand out, each with its samples. Also says if bad samples are left.
    fn split(mut self, ports: usize) -> (Vec<(usize, Vec<usize>)>, bool) {
        let present = (0..self.tallies.len()).filter(|&part| self.tallies[part].all > 0);
        let of_kind: HashMap<bool, usize> = present.counts_by(|part| part < ports);
        let [for_switch, for_port] =
            [false, true].map(|kind| (of_kind.get(&kind).copied().unwrap_or(1) as f64).ln());
        let naming = |part: usize| if part < ports { for_port } else { for_switch };
        let mut candidates = Vec::from_iter(0..self.tallies.len());
        let (mut chosen, mut saved, mut fruitless) = (Vec::new(), 0.0, 0);
        let (mut best_count, mut best_saving, mut has_rest) = (0, 0.0, self.rest.bad > 0);
        while fruitless < MAX_FRUITLESS {
            candidates.retain(|&part| self.tallies[part].bad >= 2);
            let whole = self.rest.length();
            let saving = |&part: &usize| {
                let (own, others) = (self.tallies[part], self.rest.without(self.tallies[part]));
                let stands_out = others.all > 0 && own.share() > others.share();
                stands_out.then(|| (whole - own.length() - others.length() - naming(part), part))
            };
            let best = candidates.iter().filter_map(saving).max_by(|a, b| a.0.total_cmp(&b.0));
            let Some((saving, part)) = best else { break };
            chosen.push((part, self.take(part)));
            (saved, fruitless) = (saved + saving, if saving > 0.0 { 0 } else { fruitless + 1 });
            let margin = if self.rest.bad > 2 { MARGIN * chosen.len() as f64 } else { 0.0 };
            if saved - margin > best_saving {
                (best_count, best_saving) = (chosen.len(), saved - margin);
                has_rest = self.rest.bad > 0;
            }
        }
        chosen.truncate(best_count);
        (chosen, has_rest)
    }
}

/// Returns the parts that account for the bad samples. Those numbered below `ports` are ports. A
/// switch is left out if narrower parts account for all its bad samples.
pub fn likeliest(samples: &[Sample], ports: usize, parts: usize) -> Vec<usize> {
    let mut found = Vec::new();
    let mut pending = vec![(None, Vec::from_iter(0..samples.len()))];
    while let Some((whole, chosen)) = pending.pop() {
        let (narrower, has_rest) = Pool::new(samples, &chosen, parts).split(ports);
        found.extend(whole.filter(|_| has_rest));
        for (part, own) in narrower {
            if part < ports {
                found.push(part);
            } else {
                pending.push((Some(part), own));
            }
        }
    }
    found.into_iter().unique().collect()
}
