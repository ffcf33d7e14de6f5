//! The switches that Slurm's topology gives a task.

use crate::node::facts::process_env::ProcessEnv;
use crate::preflight::switches::SwitchNames;

/// Reads the variables that slurmstepd gives each task on `host`.
pub fn launchers_switches(own: &ProcessEnv, host: &str) -> Option<SwitchNames> {
    let pattern = own.variable("SLURM_TOPOLOGY_ADDR_PATTERN")?;
    parse(own.variable("SLURM_TOPOLOGY_ADDR")?, pattern, host)
}

/// Reads an address such as `spine[1-2].leaf4.n097` by a pattern such as `switch.switch.node` or
/// `block.node`: see `topology_p_get_node_addr` in Slurm's topology_tree.c and topology_block.c.
/// mpirun may have passed on another host's address, so it counts only if it names `host`.
fn parse(address: &str, pattern: &str, host: &str) -> Option<SwitchNames> {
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
            let names = parse(address, pattern, host).unwrap_or_default();
            assert_eq!(names.names(), expected, "{address} on {host}");
        }
    }
}
