//! A cluster without an API server, on which other features' tests run the real review and cap.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::cap::Cap;
use super::daemon::DaemonVerdict;
use super::node::{Condition, Mark, Node};
use super::review::{ALL_CODES, NodeAccess, Policy, review};
use crate::node::rules::Verdict;

pub fn patched(number: usize, node: &Node, mark: Mark) -> Node {
    let mut patch: Value = node.mark_patch(mark);
    patch["metadata"]["labels"].as_object_mut().unwrap().retain(|_, it| !it.is_null());
    patch["metadata"]["name"] = json!(format!("n{number:04}"));
    serde_json::from_value(patch).unwrap()
}

pub struct Taints {
    nodes: Vec<Node>,
    cap: usize,
}

/// Gives a node's verdict, for the reason for which it is out of service.
type Daemon<'a> = &'a mut dyn FnMut(Option<&str>) -> Verdict;

impl Taints {
    pub fn new(nodes: usize, cap: usize) -> Self {
        Self {
            nodes: (0..nodes).map(|it| patched(it, &Node::default(), Mark::None)).collect(),
            cap,
        }
    }

    /// The code for which a node is tainted.
    pub fn of(&self, number: usize) -> Option<&str> {
        self.nodes[number].our_taint()
    }

    pub fn review(&mut self, number: usize, daemon: Daemon) {
        let mut policy = Policy { enforced: vec![ALL_CODES.into()], cap: Cap::new(self.cap) };
        let _ = review(&mut Access { nodes: &mut self.nodes, number, daemon }, &mut policy);
    }
}

struct Access<'a, 'b> {
    nodes: &'a mut [Node],
    number: usize,
    daemon: Daemon<'b>,
}

impl NodeAccess for Access<'_, '_> {
    fn ask(&mut self, drained_for: Option<&str>, _: bool) -> DaemonVerdict {
        let verdict = (self.daemon)(drained_for);
        let status = if verdict.drains { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
        DaemonVerdict::parse(status, &verdict.line())
    }

    fn node(&mut self) -> Result<Node, String> {
        Ok(self.nodes[self.number].clone())
    }

    fn set_condition(&mut self, _: Condition) -> Result<(), String> {
        Ok(())
    }

    fn set_mark(&mut self, mark: Mark) -> Result<(), String> {
        self.nodes[self.number] = patched(self.number, &self.nodes[self.number], mark);
        Ok(())
    }

    fn other_marked_nodes(&mut self) -> Result<Vec<Node>, String> {
        let others = self.nodes.iter().enumerate().filter(|it| it.0 != self.number);
        Ok(others.map(|it| it.1).filter(|node| node.is_marked()).cloned().collect())
    }

    fn pause(&mut self) {}
}
