//! What Slurm knows of the whole cluster, for a run that Slurm does not start.

use std::collections::{HashMap, HashSet};
use std::process::Command;
use std::time::Duration;

use itertools::Itertools;
use rdma_health_probes::child::Runner;
use rdma_health_probes::{Fault, Optional};

use crate::preflight::switches::SwitchNames;
use crate::units::hostlist::Hostlist;

/// Returns `None` where Slurm is not installed.
fn ask(program: &str, arguments: &[&str]) -> Result<Option<String>, Fault> {
    let runner = Runner::new(Duration::from_secs(20));
    runner.output(program, Command::new(program).args(arguments)).optional()
}

/// The scheduler's nodes as hostlists, whatever their state.
pub fn scheduled_nodes() -> Result<Vec<String>, String> {
    match ask("sinfo", &["--all", "--noheader", "--format=%N"]).map_err(|fault| fault.detail)? {
        Some(lists) if !lists.trim().is_empty() => Ok(lists.lines().map(Into::into).collect()),
        _ => Err("Slurm lists no nodes here".into()),
    }
}

/// The switches above each of the scheduler's nodes. It is empty without a topology.
pub fn scheduled_switches() -> Result<HashMap<String, SwitchNames>, String> {
    let shown = ask("scontrol", &["show", "topology"]).map_err(|fault| fault.detail)?;
    Ok(parse(&shown.unwrap_or_default()))
}

/// Reads the lines of `_print_topo_record` in topology_tree.c and topology_block.c. Each lists all
/// the nodes below its switch. Where a node has several switches at one level, the first counts.
fn parse(shown: &str) -> HashMap<String, SwitchNames> {
    fn record(line: &str) -> Option<(u32, &str, Hostlist)> {
        let field = |name| line.split_whitespace().find_map(|word| word.strip_prefix(name));
        let name = field("SwitchName=").or_else(|| field("BlockName="))?;
        let level = field("Level=").map_or(Some(0), |level| level.parse().ok())?;
        Some((level, name, Hostlist::parse(field("Nodes=")?).ok()?))
    }
    let (mut above, mut placed) = (HashMap::<String, Vec<String>>::new(), HashSet::new());
    let widest_first = shown.lines().filter_map(record).sorted_by_key(|it| std::cmp::Reverse(it.0));
    for (level, name, nodes) in widest_first {
        for node in nodes.iter().filter(|node| placed.insert((level, node.clone()))) {
            above.entry(node).or_default().push(name.into());
        }
    }
    above.into_iter().map(|(node, names)| (node, names.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_gets_its_switches_with_the_widest_first() {
        let tree = parse(
            "SwitchName=leaf1 Level=0 LinkSpeed=1 Nodes=n[1-2]\n\
             SwitchName=leaf2 Level=0 LinkSpeed=1 Nodes=n3\n\
             SwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-3] Switches=leaf[1-2]\n\
             SwitchName=spare Level=1 LinkSpeed=1 Nodes=n[1-3] Switches=leaf[1-2]\n",
        );
        assert_eq!([tree["n2"].names(), tree["n3"].names()], [["top", "leaf1"], ["top", "leaf2"]]);
        let blocks = parse("BlockName=b1 BlockIndex=0 Nodes=n[1-2] BlockSize=2\n");
        assert_eq!(blocks["n1"].names(), ["b1"]);
        assert!(parse("No topology information available\n").is_empty());
    }
}
