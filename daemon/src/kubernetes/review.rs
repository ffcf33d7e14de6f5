//! Decides, once per round, whether to set, keep or clear a node's condition and taint.
//!
//! All state is kept on the Node object. The condition's message is passed back to the daemon as
//! `drained_for`, so a node returns to service only when `node::rules::resume` allows it.

use itertools::Itertools;

use super::cap::Cap;
use super::daemon::DaemonVerdict;
use super::node::{Condition, Mark, Node, State};
use crate::report::drain_reason::DrainReason;

pub const ALL_CODES: &str = "all";

pub struct Policy {
    pub enforced: Vec<String>,
    pub cap: Cap,
}

/// What a review needs from the daemon and from the API server. Tests replace both.
pub trait NodeAccess {
    fn ask(&mut self, drained_for: Option<&str>, fresh: bool) -> DaemonVerdict;
    fn node(&mut self) -> Result<Node, String>;
    fn set_condition(&mut self, condition: Condition) -> Result<(), String>;
    fn set_mark(&mut self, mark: Mark) -> Result<(), String>;
    fn other_marked_nodes(&mut self) -> Result<Vec<Node>, String>;
    /// Waits long enough for other nodes to withdraw their claims.
    fn pause(&mut self);
}

/// Returns a line for the log, as `Err` if an admin should look at it.
pub fn review(access: &mut impl NodeAccess, policy: &mut Policy) -> Result<String, String> {
    let node = access.node()?;
    // Remove a label that has no taint, so that it does not count against the cap. An outage can
    // leave a claim behind, and an admin can remove the taint.
    if node.is_marked() && node.our_taint().is_none() {
        access.set_mark(Mark::None)?;
    }
    let reason = reason(&node);
    let reason = reason.as_deref();
    let mut answer = access.ask(reason, false);
    // Confirm a change of state with a fresh cycle: the last cycle may be outdated, and only a
    // fresh cycle is sure to run the trials.
    let is_fresh = matches!(answer, DaemonVerdict::Broken(_)) != reason.is_some();
    if is_fresh {
        answer = access.ask(reason, true);
    }
    match (answer, reason) {
        (DaemonVerdict::Broken(verdict), _) => {
            update_condition(access, &node, State::True, &verdict)?;
            let consequence = enforce(access, policy, &node, &verdict, is_fresh)?;
            Err(format!("the node is broken, and {consequence}: {verdict}"))
        }
        (DaemonVerdict::Works(verdict), _) | (DaemonVerdict::NotTheNodesFault(verdict), None) => {
            // Remove the taint first, so that a crash leaves no taint without its condition.
            if node.our_taint().is_some() {
                access.set_mark(Mark::None)?;
            }
            update_condition(access, &node, State::False, &verdict)?;
            Ok(format!("the node has no failure: {verdict}"))
        }
        (
            DaemonVerdict::Unknown(verdict) | DaemonVerdict::NotTheNodesFault(verdict),
            Some(reason),
        ) => {
            let (cap, name) = (&mut policy.cap, &node.metadata.name);
            let fate = match node.our_taint().is_some() && !cap.keeps_taint(access, name)? {
                true => format!("is {}, although", capped(cap)),
                false => "stays as it is, as".into(),
            };
            let codes = DrainReason::parse(reason).codes.iter().map(ToString::to_string).join(",");
            Err(format!("the node {fate} {codes} is not proved mended: {verdict}"))
        }
        (DaemonVerdict::Unknown(verdict), None) => {
            update_condition(access, &node, State::Unknown, &verdict)?;
            Err(format!("the node's state is unknown: {verdict}"))
        }
    }
}

/// Why the node is marked as broken, if it is. If somebody has removed the condition, the code in
/// the taint's value serves as the reason.
fn reason(node: &Node) -> Option<String> {
    let condition = node.condition().filter(|condition| condition.status == State::True);
    let from_taint = || Some(format!("{}:", node.our_taint()?));
    condition.map(|condition| condition.message.clone()).or_else(from_taint)
}

/// Sets the condition, unless only the figures in the summary differ. Those change in every cycle,
/// and are not worth a write to the API server.
fn update_condition(
    access: &mut impl NodeAccess,
    node: &Node,
    status: State,
    verdict: &str,
) -> Result<(), String> {
    let before = node.condition();
    let is_current =
        |stored| DrainReason::parse(stored).is_equivalent(&DrainReason::parse(verdict));
    if before.is_some_and(|it| it.status == status && is_current(&it.message)) {
        return Ok(());
    }
    access.set_condition(Condition::new(status, verdict, before))
}

/// Taints a broken node if the policy says so. Returns the outcome, in words for the log.
fn enforce(
    access: &mut impl NodeAccess,
    policy: &mut Policy,
    node: &Node,
    verdict: &str,
    is_fresh: bool,
) -> Result<String, String> {
    let enforced = |verdict: &str| {
        let is_enforced =
            |code: &String| policy.enforced.iter().any(|it| it == ALL_CODES || it == code);
        DrainReason::parse(verdict).codes.iter().map(ToString::to_string).find(is_enforced)
    };
    let name = &node.metadata.name;
    let capped = capped(&policy.cap);
    if node.our_taint().is_some() {
        return Ok(if policy.cap.keeps_taint(access, name)? { "tainted".into() } else { capped });
    }
    if node.taint().is_some() {
        return Ok("has a taint that somebody else set".into());
    }
    let Some(code) = enforced(verdict) else { return Ok("its finding is not enforced".into()) };
    if !policy.cap.has_room(access)? {
        return Ok(capped);
    }
    let confirms =
        |it: DaemonVerdict| matches!(it, DaemonVerdict::Broken(it) if enforced(&it).is_some());
    if !is_fresh && !confirms(access.ask(None, true)) {
        return Ok("not tainted, as a new check does not confirm it".into());
    }
    Ok(if policy.cap.taint(access, name, &code)? { "tainted".into() } else { capped })
}

fn capped(cap: &Cap) -> String {
    format!("not tainted, as that would exceed the cap of {}", cap.max_tainted)
}
