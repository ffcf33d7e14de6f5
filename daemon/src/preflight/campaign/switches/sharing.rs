//! Says what speed to expect of a link that leaves its switch. Uplinks are often oversubscribed by
//! design, so such a link is compared only with others that climb as high on its rail, allowing for
//! how many links shared the uplinks when they were measured.

use std::collections::HashMap;

use itertools::Itertools;

use super::survey::share_a_port;
use super::tree::Tree;
use crate::preflight::results::Link;

/// How many links share the busier of a link's two lowest sets of uplinks, and of its two highest.
type Load = [usize; 2];

#[derive(Default)]
pub struct Sharing {
    /// By the depth at which links turn and by a switch: how many such links leave that switch.
    leaving: HashMap<(usize, usize), usize>,
    /// By the depth at which links turn: each load, with the upper quartile of its links' Gb/s.
    usual: HashMap<usize, Vec<(Load, f32)>>,
}

/// The depth at which a link turns, and the switches that it leaves, if it leaves any.
fn climb(tree: &Tree, link: &Link) -> Option<(usize, Vec<usize>)> {
    let (turn, left) = tree.route([tree.home(link.from)?, tree.home(link.to)?]);
    (!left.is_empty()).then(|| (tree.switches[turn].depth, left))
}

impl Sharing {
    pub fn of<'a>(tree: &Tree, links: impl Iterator<Item = &'a Link>) -> Self {
        let measured =
            links.filter_map(|it| Some((it, it.gbps?.min(it.gbps_back?), climb(tree, it)?)));
        let by_depth = measured.into_group_map_by(|(.., (depth, _))| *depth);
        let mut sharing = Self::default();
        for (depth, links) in by_depth {
            // If one port is in all these links, they are alike because of it, and not by design.
            if share_a_port(&links.iter().map(|(it, ..)| [it.from, it.to]).collect_vec()) {
                continue;
            }
            for &switch in links.iter().flat_map(|(.., (_, left))| left) {
                *sharing.leaving.entry((depth, switch)).or_default() += 1;
            }
            let loads =
                links.iter().map(|(_, gbps, (_, left))| (sharing.load(tree, depth, left), *gbps));
            let upper_quartile = |(load, mut all): (Load, Vec<f32>)| {
                let index = all.len() * 3 / 4;
                (load, *all.select_nth_unstable_by(index, f32::total_cmp).1)
            };
            let usual = loads.into_group_map().into_iter().map(upper_quartile).collect();
            sharing.usual.insert(depth, usual);
        }
        sharing
    }

    fn load(&self, tree: &Tree, depth: usize, left: &[usize]) -> Load {
        let most = |is_wanted: &dyn Fn(usize) -> bool| {
            let wanted = left.iter().filter(|&&switch| is_wanted(switch));
            wanted.filter_map(|&it| self.leaving.get(&(depth, it))).copied().max().unwrap_or(1)
        };
        [most(&|it| tree.is_leaf(it)), most(&|it| tree.switches[it].depth == depth + 1)]
    }

    /// The Gb/s to expect of a link that shares uplinks, and how many links share the busiest.
    pub fn expected(&self, tree: &Tree, link: &Link) -> Option<(f32, usize)> {
        let (depth, left) = climb(tree, link)?;
        let own = self.load(tree, depth, &left);
        let scaled = |(load, gbps): &(Load, f32)| {
            let shares = load.iter().zip(own).map(|(&theirs, own)| theirs as f32 / own as f32);
            gbps * shares.fold(1.0, f32::min)
        };
        Some((self.usual.get(&depth)?.iter().map(scaled).reduce(f32::max)?, own[0].max(own[1])))
    }
}
