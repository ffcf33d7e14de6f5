//! The switches of one rail as a tree, built from the names that the ranks gave.

use std::collections::HashMap;
use std::ops::Range;

use itertools::Itertools;

/// The index of the switch that all the rail's named ports are behind.
pub const TOP: usize = 0;

/// A switch with at least two of the job's ports behind it. Of several switches with the same ports
/// behind them, the tree holds only the narrowest, because no test can tell them apart.
pub struct Switch {
    /// The switch's name, after those of the switches above it. It is empty for a top without name.
    pub path: Vec<String>,
    pub parent: Option<usize>,
    pub depth: usize,
    pub children: Vec<usize>,
    /// The endpoints that are behind this switch and behind none of its children.
    pub own: Vec<u32>,
    range: Range<usize>,
}

#[derive(Default)]
pub struct Tree {
    /// Each switch comes before its children.
    pub switches: Vec<Switch>,
    /// The endpoints whose ranks named no switch.
    pub unnamed: Vec<u32>,
    /// For an endpoint that is the only one on its leaf, that leaf's name.
    pub alone: HashMap<u32, String>,
    order: Vec<u32>,
    homes: HashMap<u32, usize>,
}

type Placed<'a> = (&'a [String], u32);

impl Tree {
    /// Takes each endpoint with its switches, widest first. There is no tree below two leaves.
    pub fn new<'a>(ends: impl IntoIterator<Item = Placed<'a>>) -> Option<Self> {
        let (unnamed, mut named): (Vec<_>, Vec<_>) =
            ends.into_iter().partition(|(path, _)| path.is_empty());
        named.sort_unstable();
        (named.first()?.0 != named.last()?.0).then(|| {
            let numbers = |ends: &[Placed]| ends.iter().map(|it| it.1).collect();
            let mut tree =
                Self { unnamed: numbers(&unnamed), order: numbers(&named), ..Self::default() };
            tree.add(&named, 0, None);
            tree
        })
    }

    /// Adds the narrowest switch that all of `ends` are behind. They begin at `start` in `order`.
    fn add(&mut self, ends: &[Placed], start: usize, parent: Option<usize>) -> usize {
        let (first, last) = (ends[0].0, ends[ends.len() - 1].0);
        let level = first.iter().zip(last).take_while(|(a, b)| a == b).count();
        let index = self.switches.len();
        self.switches.push(Switch {
            path: first[..level].into(),
            parent,
            depth: parent.map_or(0, |parent| self.switches[parent].depth + 1),
            children: Vec::new(),
            own: Vec::new(),
            range: start..start + ends.len(),
        });
        let mut at = start;
        for branch in ends.chunk_by(|a, b| a.0.get(level) == b.0.get(level)) {
            if branch.len() > 1 && branch[0].0.len() > level {
                let child = self.add(branch, at, Some(index));
                self.switches[index].children.push(child);
            } else {
                for &(path, end) in branch {
                    self.switches[index].own.push(end);
                    self.homes.insert(end, index);
                    self.alone.extend(path[level..].last().map(|leaf| (end, leaf.clone())));
                }
            }
            at += branch.len();
        }
        index
    }

    /// The endpoints behind a switch.
    pub fn behind(&self, switch: usize) -> &[u32] {
        &self.order[self.switches[switch].range.clone()]
    }

    /// The narrowest switch that an endpoint is behind.
    pub fn home(&self, end: u32) -> Option<usize> {
        self.homes.get(&end).copied()
    }

    pub fn is_leaf(&self, switch: usize) -> bool {
        switch != TOP && self.switches[switch].children.is_empty()
    }

    /// A switch, and then each one above it.
    pub fn upward(&self, switch: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(switch), |&it| self.switches[it].parent)
    }

    pub fn is_within(&self, inner: usize, outer: usize) -> bool {
        self.upward(inner).any(|it| it == outer)
    }

    /// Follows a link between ports of two switches. Returns the switch at which it turns, and the
    /// switches whose uplinks it takes, with the deepest first.
    pub fn route(&self, [mut a, mut b]: [usize; 2]) -> (usize, Vec<usize>) {
        let mut left = Vec::new();
        while a != b {
            let is_a_deeper = self.switches[a].depth >= self.switches[b].depth;
            let deeper = if is_a_deeper { &mut a } else { &mut b };
            left.push(*deeper);
            *deeper = self.switches[*deeper].parent.unwrap_or(TOP);
        }
        (a, left)
    }

    /// A switch's name. Those of the switches above it are added if another switch has that name.
    pub fn name(&self, switch: usize) -> Option<String> {
        let path = &self.switches[switch].path;
        let name = path.last()?;
        let is_unique = self.switches.iter().filter(|it| it.path.last() == Some(name)).count() == 1;
        Some(if is_unique { name.clone() } else { path.iter().join(".") })
    }
}
