//! One look at a node: whether its condition and its taint are to be set, kept or cleared.
//!
//! All that is remembered is on the Node object. The condition's message is the reason, which is
//! handed back to the daemon, so a node comes back only when `judge::mended` says so.

use super::cap::Cap;
use super::daemon::Answer;
use super::node::{Condition, Mark, Node, State};
use crate::node::rules::resume;

pub const ALL_CODES: &str = "all";

pub struct Policy {
    pub enforced: Vec<String>,
    pub cap: Cap,
}

impl Policy {
    pub const fn new(enforced: Vec<String>, max_tainted: usize) -> Self {
        Self { enforced, cap: Cap::new(max_tainted) }
    }
}

/// The daemon, and the node's place in the cluster.
pub trait World {
    fn ask(&mut self, drained_for: Option<&str>, fresh: bool) -> Answer;
    fn node(&mut self) -> Result<Node, String>;
    fn set_condition(&mut self, condition: Condition) -> Result<(), String>;
    fn set_mark(&mut self, mark: Mark) -> Result<(), String>;
    fn other_marked_nodes(&mut self) -> Result<Vec<Node>, String>;
    /// Gives other nodes the time for a write.
    fn pause(&mut self);
}

/// Returns a line for the log, which is an error if it needs attention.
pub fn review(world: &mut impl World, policy: &mut Policy) -> Result<String, String> {
    let node = world.node()?;
    // A claim that an outage left behind, or the label of a taint that an admin took off, must not
    // count against the cap.
    if node.is_marked() && node.our_taint().is_none() {
        world.set_mark(Mark::None)?;
    }
    let reason = reason(&node);
    let reason = reason.as_deref();
    let mut answer = world.ask(reason, false);
    // The last cycle may be from before a repair, and only a new one runs the trials that prove it.
    let is_fresh = matches!(answer, Answer::Broken(_)) != reason.is_some();
    if is_fresh {
        answer = world.ask(reason, true);
    }
    match (answer, reason) {
        (Answer::Broken(verdict), _) => {
            show(world, &node, State::True, &verdict)?;
            let consequence = enforce(world, policy, &node, &verdict, is_fresh)?;
            Err(format!("the node is broken, and {consequence}: {verdict}"))
        }
        (Answer::Works(verdict), _) | (Answer::OthersFault(verdict), None) => {
            // In this order, so that no taint is left without its reason.
            if node.our_taint().is_some() {
                world.set_mark(Mark::None)?;
            }
            show(world, &node, State::False, &verdict)?;
            Ok(format!("the node has no failure: {verdict}"))
        }
        (Answer::Unknown(verdict) | Answer::OthersFault(verdict), Some(reason)) => {
            let loses_taint = node.our_taint().is_some()
                && !policy.cap.keeps_taint(world, &node.metadata.name)?;
            let fate = if loses_taint {
                format!("is {}, although", capped(&policy.cap))
            } else {
                "stays as it is, as".into()
            };
            Err(format!("the node {fate} {} is not proved mended: {verdict}", codes(reason)))
        }
        (Answer::Unknown(verdict), None) => {
            show(world, &node, State::Unknown, &verdict)?;
            Err(format!("the node's state is unknown: {verdict}"))
        }
    }
}

/// Why the node is out, if it is. Where the condition was removed, the taint still has a code.
fn reason(node: &Node) -> Option<String> {
    let condition = node.condition().filter(|condition| condition.status == State::True);
    let from_taint = || Some(format!("{}:", node.our_taint()?));
    condition.map(|condition| condition.message.clone()).or_else(from_taint)
}

/// Of a verdict that has none, this is its summary.
fn codes(verdict: &str) -> &str {
    verdict.split(':').next().unwrap_or_default()
}

/// Figures in a summary change from cycle to cycle, and are not worth a write to the cluster.
fn show(world: &mut impl World, node: &Node, status: State, verdict: &str) -> Result<(), String> {
    let before = node.condition();
    if before.is_some_and(|it| it.status == status && resume::asks_the_same(&it.message, verdict)) {
        return Ok(());
    }
    world.set_condition(Condition::new(status, verdict, before))
}

/// Returns what has become of the broken node, in words.
fn enforce(
    world: &mut impl World,
    policy: &mut Policy,
    node: &Node,
    verdict: &str,
    is_fresh: bool,
) -> Result<String, String> {
    let enforced = |verdict: &str| {
        let is_enforced =
            |code: &&str| policy.enforced.iter().any(|it| it == ALL_CODES || it == code);
        codes(verdict).split(',').find(is_enforced).map(str::to_owned)
    };
    let name = &node.metadata.name;
    let capped = capped(&policy.cap);
    if node.our_taint().is_some() {
        return Ok(if policy.cap.keeps_taint(world, name)? { "tainted".into() } else { capped });
    }
    if node.taint().is_some() {
        return Ok("has another's taint".into());
    }
    let Some(code) = enforced(verdict) else { return Ok("its finding is not enforced".into()) };
    if !policy.cap.has_room(world)? {
        return Ok(capped);
    }
    let confirms = |it: Answer| matches!(it, Answer::Broken(it) if enforced(&it).is_some());
    if !is_fresh && !confirms(world.ask(None, true)) {
        return Ok("not tainted, as a new check does not confirm it".into());
    }
    Ok(if policy.cap.taint(world, name, &code)? { "tainted".into() } else { capped })
}

fn capped(cap: &Cap) -> String {
    format!("not tainted, as that would exceed the cap of {}", cap.max_tainted)
}
