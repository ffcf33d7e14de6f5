//! What needs Kubernetes' API: `rdma-health node-condition`, and the targets of `cluster`.

mod api;
mod cap;
#[cfg(test)]
mod cluster_tests;
mod daemon;
mod node;
mod review;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use crate::error::Failure;
use crate::report::Code;
use crate::units;
use api::Api;
use cap::Cap;
use daemon::Answer;
use node::{Condition, Mark, Node};
use review::{Policy, World};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// This node's name in the cluster
    #[arg(long, value_name = "NAME", required_unless_present = "remove_all", value_parser = name)]
    node: Option<String>,
    /// Go by the fate of a job started this way [default: the host's status]
    #[arg(long, value_name = "NAME")]
    launcher: Option<String>,
    /// The findings for which the node is also tainted, or `all` [default: none]
    #[arg(long, value_name = "CODE,...", value_delimiter = ',', value_parser = code)]
    enforce_codes: Vec<String>,
    /// The most nodes that are kept tainted, in the whole cluster
    #[arg(long, value_name = "N", default_value = "10")]
    max_tainted: usize,
    /// How often the daemon is asked
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = interval)]
    interval: Duration,
    /// The daemon's Unix socket
    #[arg(long = "web.socket", value_name = "PATH", default_value = "/run/rdma-health/http.sock")]
    socket: PathBuf,
    /// Take the condition and the taint off every node, and exit
    #[arg(long, conflicts_with = "node")]
    remove_all: bool,
}

fn name(word: &str) -> Result<String, &'static str> {
    let is_name = word.starts_with(|c: char| c.is_ascii_alphanumeric())
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    is_name.then(|| word.into()).ok_or("not a node's name")
}

fn code(word: &str) -> Result<String, &'static str> {
    let is_known = word == review::ALL || Code::of_hosts_named(word).is_some();
    is_known.then(|| word.into()).ok_or("neither a finding's code nor `all`")
}

fn interval(word: &str) -> Result<Duration, &'static str> {
    let interval = units::parse_duration(word).filter(|it| (1..=86_400).contains(&it.as_secs()));
    interval.ok_or("expected a time from 1s to 1d")
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let api = Api::of_pod().ok_or_else(|| {
        Failure::Usage("this runs in a pod with a service account, as the Helm chart has it".into())
    })?;
    let Some(name) = args.node else {
        return remove_all(&api).map(|()| ExitCode::SUCCESS).map_err(Failure::Other);
    };
    let mut policy = Policy { enforced: args.enforce_codes, cap: Cap::new(args.max_tainted) };
    let mut world = Live { api, name, socket: args.socket, launcher: args.launcher };
    let mut said = String::new();
    loop {
        let outcome = review::review(&mut world, &mut policy);
        let (Ok(line) | Err(line)) = &outcome;
        if *line != said {
            log::log!(if outcome.is_ok() { log::Level::Info } else { log::Level::Warn }, "{line}");
            said.clone_from(line);
        }
        // Nodes that fail together must not keep meeting at the cap.
        std::thread::sleep(args.interval.mul_f64(0.75 + fastrand::f64() / 2.0));
    }
}

/// Goes on after a node that fails.
fn remove_all(api: &Api) -> Result<(), String> {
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

struct Live {
    api: Api,
    name: String,
    socket: PathBuf,
    launcher: Option<String>,
}

impl World for Live {
    fn ask(&mut self, drained_for: Option<&str>, fresh: bool) -> Answer {
        daemon::ask(&self.socket, self.launcher.as_deref(), drained_for, fresh)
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
