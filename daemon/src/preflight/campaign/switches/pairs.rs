//! Plans the pairs of a rail whose switches are known. A port gets at most two links at each level
//! of the tree, so the number of rounds depends on the tree's depth and not on its size.

use std::slice;

use super::tree::{TOP, Tree};
use crate::preflight::campaign::schedule::{self, into_rounds};
use crate::preflight::results::Pairs;

/// The disjoint pairs of each round.
pub fn rounds(tree: &Tree) -> Vec<Vec<(u32, u32)>> {
    let (mut pairs, mut random) = (Vec::new(), fastrand::Rng::with_seed(0));
    // Children come first here, which lets `into_rounds` fill one level's rounds after another's.
    for (index, switch) in tree.switches.iter().enumerate().rev() {
        let unnamed = tree.unnamed.iter().filter(|_| index == TOP);
        let single = switch.own.iter().chain(unnamed).map(slice::from_ref);
        let branches = switch.children.iter().map(|&child| tree.behind(child));
        let branches = Vec::from_iter(branches.chain(single));
        pairs.extend(ring(&branches));
        pairs.extend(spread(&branches, &mut random));
    }
    into_rounds(pairs, |&(from, to)| [from, to])
}

/// Links the last port of each branch to the first of the next, so that the links join all ports.
/// The branches of a leaf are its ports.
fn ring(branches: &[&[u32]]) -> Vec<(u32, u32)> {
    let size = branches.len();
    let rounds = 0..schedule::rounds(Pairs::Ring, size);
    let steps = rounds.flat_map(|round| schedule::round(Pairs::Ring, size, round));
    // Two branches of several ports need the step back too, or each would have a port left over.
    let back = (size == 2 && branches[0].len() > 1).then_some((1, 0));
    steps.chain(back).map(|(a, b)| (branches[a][branches[a].len() - 1], branches[b][0])).collect()
}

/// Gives each port that the ring leaves out a partner in another branch. The partners of one branch
/// are in many branches, so that its bad uplink does not make one of those look bad too.
fn spread(branches: &[&[u32]], random: &mut fastrand::Rng) -> Vec<(u32, u32)> {
    let (mut pairs, mut waiting) = (Vec::new(), Vec::<(usize, u32)>::new());
    let mut open = Vec::from_iter(0..branches.len());
    for place in 1.. {
        open.retain(|&branch| place + 1 < branches[branch].len());
        if open.is_empty() {
            break;
        }
        random.shuffle(&mut open);
        for &branch in &open {
            let port = branches[branch][place];
            match waiting.pop_if(|(other, _)| *other != branch) {
                Some((_, partner)) => pairs.push((partner, port)),
                None => waiting.push((branch, port)),
            }
        }
    }
    // The waiting ports are all in one branch. Each port of the other branches takes at most one.
    let Some(&(largest, _)) = waiting.first() else { return pairs };
    let others = branches.iter().enumerate().filter(|&(at, it)| at != largest && it.len() > 1);
    let mut partners = Vec::from_iter(others.flat_map(|(_, ports)| *ports).copied());
    random.shuffle(&mut partners);
    pairs.extend(waiting.iter().map(|it| it.1).zip(partners));
    pairs
}
