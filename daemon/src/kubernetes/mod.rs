//! The uses of Kubernetes' API: `rdma-health node-condition`, and finding the targets of `cluster`.

mod api;
mod cap;
#[cfg(test)]
mod cluster_tests;
mod daemon;
#[cfg(test)]
pub mod fixtures;
mod node;
mod review;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;

pub use api::Api;
pub use cap::Cap;
use daemon::DaemonVerdict;
use node::{Condition, Mark, Node};
use review::NodeAccess;
pub use review::{ALL_CODES, Policy};

/// Removes our condition, taint and label from every node, even if some nodes give an error.
pub fn remove_all(api: &Api) -> Result<(), String> {
    let clear = |node: &Node| {
        let name = &node.metadata.name;
        if node.is_marked() {
            node::set_mark(api, name, Mark::None)?;
        }
        node.condition().map_or(Ok(()), |_| node::set_condition(api, name, None))
    };
    let faults: Vec<_> = node::list(api, "")?.iter().filter_map(|it| clear(it).err()).collect();
    if faults.is_empty() { Ok(()) } else { Err(faults.join("\n")) }
}

/// The name and the address of each node that a label selector matches.
pub fn addresses(selector: &str) -> Result<Vec<(String, String)>, String> {
    let nodes = node::list(&Api::of_pod().unwrap_or(Api::Kubectl), selector)?;
    Ok(nodes.iter().map(|node| (node.metadata.name.clone(), node.address().into())).collect())
}

/// The node that this pod runs on, reached through the real API server and the real daemon.
pub struct LiveNode {
    pub api: Api,
    pub name: String,
    pub socket: PathBuf,
    pub launcher: Option<String>,
}

impl LiveNode {
    /// Logs the outcome of a review only if it differs from the last one.
    pub fn review_forever(mut self, mut policy: Policy, interval: Duration) -> ! {
        let mut logged = String::new();
        loop {
            let outcome = review::review(&mut self, &mut policy);
            let level = if outcome.is_ok() { log::Level::Info } else { log::Level::Warn };
            let (Ok(line) | Err(line)) = outcome;
            if line != logged {
                log::log!(level, "{line}");
                logged = line;
            }
            // The jitter keeps nodes that failed together from competing for a taint in each round.
            std::thread::sleep(interval.mul_f64(0.75 + fastrand::f64() / 2.0));
        }
    }
}

impl NodeAccess for LiveNode {
    fn ask(&mut self, drained_for: Option<&str>, fresh: bool) -> DaemonVerdict {
        daemon::ask(self, drained_for, fresh)
    }

    fn node(&mut self) -> Result<Node, String> {
        node::get(&self.api, &self.name)
    }

    fn set_condition(&mut self, condition: Condition) -> Result<(), String> {
        node::set_condition(&self.api, &self.name, Some(condition))
    }

    fn set_mark(&mut self, mark: Mark) -> Result<(), String> {
        node::set_mark(&self.api, &self.name, mark)
    }

    fn other_marked_nodes(&mut self) -> Result<Vec<Node>, String> {
        let mut marked = node::list(&self.api, node::MARK)?;
        marked.retain(|node| node.metadata.name != self.name);
        Ok(marked)
    }

    fn pause(&mut self) {
        std::thread::sleep(Duration::from_secs(1));
    }
}
