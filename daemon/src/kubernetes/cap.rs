//! Keeps the number of tainted nodes within the cap, although each node decides for itself.
//!
//! A node first claims a place with its label, which keeps no pod away. It takes the taint only
//! when it then counts fewer other marks than the cap. Of nodes that race, the last to count sees
//! the marks of all the others, so together they cannot exceed the cap.

use super::node::{Mark, Node};
use super::review::World;

/// How often a claimant counts while it waits for those behind it to withdraw.
const MAX_COUNTS: usize = 5;
/// The rounds for which a node that may keep its taint waits for the others to give theirs up.
const MAX_ROUNDS_OVER: usize = 3;

pub struct Cap {
    pub max_tainted: usize,
    /// The rounds in a row in which this node was one of too many.
    rounds_over: usize,
}

impl Cap {
    pub const fn new(max_tainted: usize) -> Self {
        Self { max_tainted, rounds_over: 0 }
    }

    pub fn has_room(&self, world: &mut impl World) -> Result<bool, String> {
        Ok(rivals(world)?.len() < self.max_tainted)
    }

    /// Taints the node if it wins a place. A claim that cannot be withdrawn goes in the next round.
    pub fn taint(&self, world: &mut impl World, name: &str, code: &str) -> Result<bool, String> {
        world.set_mark(Mark::Claim)?;
        let won = self.wins_a_place(world, name);
        world.set_mark(if won == Ok(true) { Mark::Taint(code) } else { Mark::None })?;
        won
    }

    /// Where there are too many claims, those that come last by name withdraw.
    fn wins_a_place(&self, world: &mut impl World, name: &str) -> Result<bool, String> {
        for _ in 0..MAX_COUNTS {
            let rivals = rivals(world)?;
            if rivals.len() < self.max_tainted {
                return Ok(true);
            }
            let is_ahead = |it: &&Node| !it.is_claiming() || it.metadata.name.as_str() < name;
            if rivals.iter().filter(is_ahead).count() >= self.max_tainted {
                break;
            }
            world.pause();
        }
        Ok(false)
    }

    /// Takes this node's taint off if too many nodes have one, as after the cap was lowered.
    /// Returns whether the taint stays.
    pub fn keeps_taint(&mut self, world: &mut impl World, name: &str) -> Result<bool, String> {
        let mut tainted = world.other_marked_nodes()?;
        tainted.retain(|node| node.our_taint().is_some());
        self.rounds_over = if tainted.len() < self.max_tainted { 0 } else { self.rounds_over + 1 };
        // The last by name go first. The others go only if those do not, as when they are down.
        let ahead = tainted.iter().filter(|node| node.metadata.name.as_str() < name).count();
        if ahead < self.max_tainted && self.rounds_over <= MAX_ROUNDS_OVER {
            return Ok(true);
        }
        world.set_mark(Mark::None)?;
        self.rounds_over = 0;
        Ok(false)
    }
}

/// The other nodes that hold or claim a place.
fn rivals(world: &mut impl World) -> Result<Vec<Node>, String> {
    let mut nodes = world.other_marked_nodes()?;
    nodes.retain(|node| !node.has_abandoned_claim());
    Ok(nodes)
}
