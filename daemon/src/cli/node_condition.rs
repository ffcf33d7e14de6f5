//! `rdma-health node-condition`: keeps a Kubernetes node's condition and taint up to date.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use crate::error::Failure;
use crate::kubernetes::{self, ALL_CODES, Api, Cap, LiveNode, Policy};
use crate::report::Code;
use crate::units::duration::second_to_day;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// This node's name in the cluster
    #[arg(long, value_name = "NAME", required_unless_present = "remove_all", value_parser = name)]
    node: Option<String>,
    /// Use the status of jobs that this launcher starts [default: the host's status]
    #[arg(long, value_name = "NAME")]
    launcher: Option<String>,
    /// The findings for which the node is also tainted, or `all` [default: none]
    #[arg(long, value_name = "CODE,...", value_delimiter = ',', value_parser = code)]
    enforce_codes: Vec<String>,
    /// How many nodes of the whole cluster may be tainted at one time
    #[arg(long, value_name = "N", default_value = "10")]
    max_tainted: usize,
    /// How often the daemon is asked
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = second_to_day)]
    interval: Duration,
    /// The daemon's Unix socket
    #[arg(long = "web.socket", value_name = "PATH", default_value = crate::http::DEFAULT_SOCKET)]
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
    let is_known = word == ALL_CODES || Code::of_hosts_named(word).is_some();
    is_known.then(|| word.into()).ok_or("neither a finding's code nor `all`")
}

pub fn run(args: Args) -> Result<ExitCode, Failure> {
    let api = Api::of_pod().ok_or_else(|| {
        Failure::Usage("this runs in a pod with a service account, as in the Helm chart".into())
    })?;
    let Some(name) = args.node else {
        return kubernetes::remove_all(&api).map(|()| ExitCode::SUCCESS).map_err(Failure::Other);
    };
    let node = LiveNode { api, name, socket: args.socket, launcher: args.launcher };
    let policy = Policy { enforced: args.enforce_codes, cap: Cap::new(args.max_tainted) };
    node.review_forever(policy, args.interval)
}
