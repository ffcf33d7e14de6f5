//! The switches that a rank's host is behind, as `--switches` or Slurm names them.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::node::facts::process_env::ProcessEnv;

/// Each level gives a port up to two links, and all of them should fit into one wave.
const MAX_LEVELS: usize = 6;
const MAX_NAME_BYTES: usize = 200;

/// The names of a host's switches, with the widest first and the leaf last. Both their number and
/// their length are bounded, also when they come from another rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Vec<String>")]
pub struct SwitchNames(Vec<String>);

impl From<Vec<String>> for SwitchNames {
    fn from(mut names: Vec<String>) -> Self {
        names.retain(|name| !name.is_empty());
        names.drain(..names.len().saturating_sub(MAX_LEVELS));
        for name in names.iter_mut().filter(|name| name.len() > MAX_NAME_BYTES) {
            let end = (0..=MAX_NAME_BYTES).rfind(|&at| name.is_char_boundary(at));
            name.truncate(end.unwrap_or(0));
        }
        Self(names)
    }
}

impl FromStr for SwitchNames {
    type Err = std::convert::Infallible;

    /// Commas separate the levels, except within brackets, as in `spine[1,3],leaf4`. A level may be
    /// empty, so that a launcher can pass on a label that some hosts lack.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut in_brackets = false;
        let names = text.split(|c| {
            in_brackets = c == '[' || (in_brackets && c != ']');
            c == ',' && !in_brackets
        });
        Ok(Vec::from_iter(names.map(|name| name.trim().to_owned())).into())
    }
}

impl SwitchNames {
    pub fn names(&self) -> &[String] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Reads the variables that slurmstepd gives each task on `host`.
    pub fn from_slurm(own: &ProcessEnv, host: &str) -> Self {
        let variables =
            own.variable("SLURM_TOPOLOGY_ADDR").zip(own.variable("SLURM_TOPOLOGY_ADDR_PATTERN"));
        variables
            .and_then(|(address, pattern)| parse_slurm(address, pattern, host))
            .unwrap_or_default()
    }
}

/// Reads an address such as `spine[1-2].leaf4.n097` by a pattern such as `switch.switch.node` or
/// `block.node`: see `topology_p_get_node_addr` in Slurm's topology_tree.c and topology_block.c.
/// mpirun may have passed on another host's address, so it counts only if it names `host`.
fn parse_slurm(address: &str, pattern: &str, host: &str) -> Option<SwitchNames> {
    let kinds = Vec::from_iter(pattern.strip_suffix(".node")?.split('.'));
    if !kinds.iter().all(|kind| ["switch", "block"].contains(kind)) {
        return None;
    }
    let mut parts = Vec::from_iter(address.splitn(kinds.len() + 1, '.').map(String::from));
    let node = parts.pop().filter(|_| parts.len() == kinds.len())?;
    let is_short_for = |short: &str, long: &str| long.split('.').next() == Some(short);
    if node == host || is_short_for(&node, host) || is_short_for(host, &node) {
        return Some(parts.into());
    }
    // The switches' names have dots, which hide the levels. Together they still identify the leaf.
    Some(vec![address.strip_suffix(host)?.strip_suffix('.')?.to_owned()].into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_address_is_read_by_its_pattern_and_only_for_this_host() {
        let tree = "switch.switch.node";
        for (address, pattern, host, expected) in [
            ("top.leaf4.n1", tree, "n1", &["top", "leaf4"][..]),
            ("s[1-2,4].leaf[1-8].n1", tree, "n1", &["s[1-2,4]", "leaf[1-8]"]),
            ("top..leaf4.n1", "switch.switch.switch.node", "n1", &["top", "leaf4"]),
            ("..n1", tree, "n1", &[]),
            ("b8.n1", "block.node", "n1", &["b8"]),
            ("top.leaf4.n1.site.org", tree, "n1.site.org", &["top", "leaf4"]),
            ("top.leaf4.n1", tree, "n1.site.org", &["top", "leaf4"]),
            ("top.leaf4.n1.site.org", tree, "n1", &["top", "leaf4"]),
            ("top.leaf4.ib.n1", tree, "n1", &["top.leaf4.ib"]),
            ("top.leaf4.n1.a", tree, "n1.b", &[]),
            ("top.leaf4.n11", tree, "n1", &[]),
            ("top.leaf4.n1", tree, "n2", &[]),
            ("leaf4.n1", tree, "n1", &[]),
            ("n1", "node", "n1", &[]),
            ("r0.n1", "ring.node", "n1", &[]),
        ] {
            let names = parse_slurm(address, pattern, host).unwrap_or_default();
            assert_eq!(names.names(), expected, "{address} on {host}");
        }
    }

    #[test]
    fn given_names_are_split_outside_brackets_and_those_of_other_ranks_are_bounded() {
        let Ok(given) = "spine[1,3], ,leaf4".parse::<SwitchNames>();
        assert_eq!(given.names(), ["spine[1,3]", "leaf4"]);
        let sent = serde_json::to_string(&vec!["€".repeat(999); 99]).unwrap();
        let names: SwitchNames = serde_json::from_str(&sent).unwrap();
        assert_eq!(names.names(), vec!["€".repeat(MAX_NAME_BYTES / 3); MAX_LEVELS]);
    }
}
