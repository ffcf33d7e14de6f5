//! Keeps bad luck from being blamed on a port.
//!
//! One bad path among many spoils a share of all links, whichever ports they join. In a large job
//! some healthy port then has only spoilt links.

use std::collections::HashSet;

use itertools::Itertools;

use super::graph::Diagnosis;
use super::{Aspect, Campaign};
use crate::preflight::results::{Blame, Link, LinkError, LinkResult};

/// A port is blamed only if chance would single out some port of its rail less often than this.
const MAX_CHANCE: f64 = 0.001;

impl Campaign {
    /// Turns the blame on ports and partitions that chance can explain into blame on their paths.
    pub(super) fn without_bad_luck(
        &self,
        rail: usize,
        aspect: Aspect,
        diagnoses: Vec<Diagnosis>,
    ) -> Vec<Diagnosis> {
        let is_spoilt = |link: &Link| match aspect {
            Aspect::Reach => link.error == Some(LinkError::DeadFlows),
            Aspect::Loss => link.packets.is_lossy(),
            Aspect::Speed => false,
        };
        let (partial, mut kept): (Vec<_>, Vec<_>) = diagnoses.into_iter().partition(|it| {
            matches!(it.blame, Blame::Port | Blame::Partition | Blame::Path)
                && it.links.iter().all(|&number| is_spoilt(self.link(number)))
        });
        if partial.is_empty() {
            return kept;
        }
        let ports = partial.iter().filter(|it| it.blame != Blame::Path).flat_map(|it| &it.ports);
        let ports: HashSet<u32> = ports.copied().collect();
        let explained: HashSet<u32> = kept.iter().flat_map(|it| &it.links).copied().collect();
        let links = self.rails[rail].links.iter().filter(|&number| !explained.contains(number));
        let links = links.map(|&it| self.link(it)).filter(|it| it.result != LinkResult::Unknown);
        let (near, elsewhere): (Vec<&Link>, Vec<&Link>) =
            links.partition(|link| ports.contains(&link.from) || ports.contains(&link.to));
        // The links of these ports must count too, as leaving out the unlucky would understate the
        // share. But if no other link is spoilt, nothing speaks for a bad path.
        let has_bad_path = elsewhere.iter().any(|link| is_spoilt(link));
        let spoilt = near.iter().chain(&elsewhere).filter(|link| is_spoilt(link)).count();
        let all = near.len() + elsewhere.len();
        let tried = near.iter().flat_map(|link| [link.from, link.to]).counts();
        let mut paths = Vec::new();
        for diagnosis in partial {
            let bad = diagnosis.links.len();
            let tried = tried.get(&diagnosis.ports[0]).map_or(bad, |&it| it.max(bad));
            let share = spoilt.saturating_sub(bad) as f64 / all.saturating_sub(tried).max(1) as f64;
            // This is the number of ways to choose the bad links, times the chance of each way.
            let factors =
                (0..bad).map(|chosen| share * (tried - chosen) as f64 / (bad - chosen) as f64);
            let chance = self.rails[rail].ends.len() as f64 * factors.product::<f64>();
            let stands = match diagnosis.blame {
                Blame::Port => !has_bad_path || chance < MAX_CHANCE,
                // Retests pair the unlucky ports with each other, which makes them look cut off.
                Blame::Partition => !has_bad_path,
                _ => false,
            };
            if stands {
                kept.push(diagnosis);
            } else {
                paths.extend(diagnosis.links);
            }
        }
        if !paths.is_empty() {
            kept.push(self.bad_paths(paths.into_iter().sorted_unstable().dedup().collect()));
        }
        kept
    }

    /// A diagnosis that blames these links, and none of their ports.
    pub(super) fn bad_paths(&self, links: Vec<u32>) -> Diagnosis {
        let ends = links.iter().flat_map(|&it| [self.link(it).from, self.link(it).to]);
        let ports = ends.sorted_unstable().dedup().collect();
        Diagnosis { blame: Blame::Path, ports, peers: Vec::new(), links }
    }
}
