//! One look at a node: whether its condition and its taint are to be set, kept or cleared.
//!
//! All that is remembered is on the Node object. The condition's message is the reason, which is
//! handed back to the daemon, so a node comes back only when `judge::mended` says so.

use super::daemon::Answer;
use super::node::{Condition, Node, State};

pub const ALL: &str = "all";

pub struct Policy {
    pub enforced: Vec<String>,
    pub max_tainted: usize,
}

/// The daemon, and the node's place in the cluster.
pub trait World {
    fn ask(&mut self, drained_for: Option<&str>, fresh: bool) -> Answer;
    fn node(&mut self) -> Result<Node, String>;
    fn set_condition(&mut self, condition: Condition) -> Result<(), String>;
    fn set_taint(&mut self, code: Option<&str>) -> Result<(), String>;
    fn others_tainted(&mut self) -> Result<usize, String>;
}

/// Returns a line for the log, which is an error if it needs attention.
pub fn review(world: &mut impl World, policy: &Policy) -> Result<String, String> {
    let node = world.node()?;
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
            if node.is_marked() {
                world.set_taint(None)?;
            }
            show(world, &node, State::False, &verdict)?;
            Ok(format!("the node has no failure: {verdict}"))
        }
        (Answer::Unknown(verdict) | Answer::OthersFault(verdict), Some(reason)) => Err(format!(
            "the node stays as it is, as {} is not proved mended: {verdict}",
            codes(reason)
        )),
        (Answer::Unknown(verdict), None) => {
            show(world, &node, State::Unknown, &verdict)?;
            Err(format!("the node's state is unknown: {verdict}"))
        }
    }
}

/// Why the node is out, if it is. Where the condition was removed, the taint still has a code.
fn reason(node: &Node) -> Option<String> {
    let condition = node.condition().filter(|condition| condition.status == State::True);
    let from_taint = || Some(format!("{}:", node.taint().filter(|_| node.is_marked())?));
    condition.map(|condition| condition.message.clone()).or_else(from_taint)
}

/// Of a verdict that has none, this is its summary.
fn codes(verdict: &str) -> &str {
    verdict.split(':').next().unwrap_or_default()
}

/// Figures in a summary change from cycle to cycle, and are not worth a write to the cluster.
fn show(world: &mut impl World, node: &Node, status: State, verdict: &str) -> Result<(), String> {
    let before = node.condition();
    if before.is_some_and(|it| it.status == status && codes(&it.message) == codes(verdict)) {
        return Ok(());
    }
    world.set_condition(Condition::new(status, verdict, before))
}

/// Returns what has become of the broken node, in words.
fn enforce(
    world: &mut impl World,
    policy: &Policy,
    node: &Node,
    verdict: &str,
    is_fresh: bool,
) -> Result<String, String> {
    let enforced = |verdict: &str| {
        let is_enforced = |code: &&str| policy.enforced.iter().any(|it| it == ALL || it == code);
        codes(verdict).split(',').find(is_enforced).map(str::to_owned)
    };
    if node.taint().is_some() {
        return Ok(if node.is_marked() { "tainted" } else { "has another's taint" }.into());
    }
    // An admin has taken the taint off, so the node must not count against the cap.
    if node.is_marked() {
        world.set_taint(None)?;
    }
    let Some(code) = enforced(verdict) else { return Ok("its finding is not enforced".into()) };
    let capped = format!("not tainted, as that would exceed the cap of {}", policy.max_tainted);
    if world.others_tainted()? >= policy.max_tainted {
        return Ok(capped);
    }
    let confirms = |it: Answer| matches!(it, Answer::Broken(it) if enforced(&it).is_some());
    if !is_fresh && !confirms(world.ask(None, true)) {
        return Ok("not tainted, as a new check does not confirm it".into());
    }
    world.set_taint(Some(&code))?;
    // Nodes that fail together all find room. Each counts again, and steps back if there is none.
    match world.others_tainted() {
        Ok(others) if others < policy.max_tainted => Ok("tainted".into()),
        counted => world.set_taint(None).and(counted).map(|_| capped),
    }
}
