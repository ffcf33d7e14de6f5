//! Keeps the number of tainted nodes within the cap, although each node decides for itself.
//!
//! A node first claims a place by setting its label, which keeps no pod away. It then counts the
//! other nodes that have the label, and sets the taint only if they are fewer than the cap. If nodes
//! race, the last to count sees the labels of all the others, so the cap is never exceeded.

use super::node::{Mark, Node};
use super::review::NodeAccess;

/// How often a node recounts the claims, while nodes whose names sort after its own withdraw.
const MAX_COUNTS: usize = 5;
/// With too many nodes tainted, those whose names sort last should untaint first. Any other node
/// waits this many rounds for that, and then removes its own taint.
const MAX_ROUNDS_OVER: usize = 3;

pub struct Cap {
    pub max_tainted: usize,
    /// For how many rounds in a row this node was tainted while the cap was exceeded.
    rounds_over: usize,
}

impl Cap {
    pub const fn new(max_tainted: usize) -> Self {
        Self { max_tainted, rounds_over: 0 }
    }

    pub fn has_room(&self, access: &mut impl NodeAccess) -> Result<bool, String> {
        Ok(rivals(access)?.len() < self.max_tainted)
    }

    /// Taints the node if the cap has room. A claim that an error leaves is removed next round.
    pub fn taint(
        &self,
        access: &mut impl NodeAccess,
        name: &str,
        code: &str,
    ) -> Result<bool, String> {
        access.set_mark(Mark::Claim)?;
        let won = self.wins_a_place(access, name);
        access.set_mark(if won == Ok(true) { Mark::Taint(code) } else { Mark::None })?;
        won
    }

    /// If there are too many claims, the nodes whose names sort last withdraw theirs.
    fn wins_a_place(&self, access: &mut impl NodeAccess, name: &str) -> Result<bool, String> {
        for _ in 0..MAX_COUNTS {
            let rivals = rivals(access)?;
            if rivals.len() < self.max_tainted {
                return Ok(true);
            }
            let is_ahead = |it: &&Node| !it.is_claiming() || it.metadata.name.as_str() < name;
            if rivals.iter().filter(is_ahead).count() >= self.max_tainted {
                break;
            }
            access.pause();
        }
        Ok(false)
    }

    /// Takes this node's taint off if too many nodes have one, as after the cap was lowered.
    /// Returns whether the taint stays.
    pub fn keeps_taint(
        &mut self,
        access: &mut impl NodeAccess,
        name: &str,
    ) -> Result<bool, String> {
        let mut tainted = access.other_marked_nodes()?;
        tainted.retain(|node| node.our_taint().is_some());
        self.rounds_over = if tainted.len() < self.max_tainted { 0 } else { self.rounds_over + 1 };
        // The nodes whose names sort last remove their taints first. The others do so only if that
        // does not happen, as when those nodes are down.
        let ahead = tainted.iter().filter(|node| node.metadata.name.as_str() < name).count();
        if ahead < self.max_tainted && self.rounds_over <= MAX_ROUNDS_OVER {
            return Ok(true);
        }
        access.set_mark(Mark::None)?;
        self.rounds_over = 0;
        Ok(false)
    }
}

/// The other nodes that count against the cap: those that are tainted or have claimed a taint.
fn rivals(access: &mut impl NodeAccess) -> Result<Vec<Node>, String> {
    let mut nodes = access.other_marked_nodes()?;
    nodes.retain(|node| !node.has_abandoned_claim());
    Ok(nodes)
}
