//! Whether slurm.conf lets users' jobs reach this node.
//!
//! Login nodes often run slurmd only to fetch the configuration, and are in no partition that users
//! can submit to. The rules are those of slurm.conf(5); whatever is unclear counts as reachable.

use rdma_health_probes::processes::Process;
use rdma_health_probes::slurm_conf::{Definition, SWITCHES};

use crate::units::hostlist::Hostlist;

/// How slurmd presents the node to the controller.
pub struct NodeIdentity {
    name: String,
    /// For a dynamic node, which has no line in slurm.conf: the features that it registers with.
    dynamic_features: Option<String>,
    /// Whether slurmd runs with `-F`, so that the controller assigns it a node in state FUTURE.
    is_future: bool,
}

impl NodeIdentity {
    /// Reads the identity from slurmd's options. `None` if neither `-N` nor `host` gives a name.
    pub fn of(slurmd: &Process, host: Option<&String>) -> Option<Self> {
        let name = slurmd.option_values('N', SWITCHES).pop().map(String::from).or(host.cloned())?;
        let options = || slurmd.words.iter().filter_map(|word| word.strip_prefix('-'));
        let is_switch = |c: char| SWITCHES.contains(c);
        let is_dynamic = options().any(|it| it.contains('Z') && it.chars().all(is_switch));
        let is_future = options().any(|it| it.trim_start_matches(is_switch).starts_with('F'));
        let features = slurmd.words.iter().filter_map(|word| {
            let (key, value) = word.strip_prefix("--conf=").unwrap_or(word).split_once('=')?;
            key.to_ascii_lowercase().starts_with("feature").then_some(value)
        });
        let dynamic_features = is_dynamic.then(|| features.collect::<Vec<_>>().join(","));
        Some(Self { name, dynamic_features, is_future })
    }
}

/// A `NodeName`, `NodeSet` or `PartitionName` line, with the defaults before it filled in.
#[derive(Clone, Default)]
struct Line {
    name: String,
    /// The `NodeHostname` and `NodeAddr` of a `NodeName` line.
    aliases: Vec<String>,
    nodes: String,
    features: String,
    is_for_root_only: bool,
}

#[derive(Default)]
pub struct Layout {
    nodes: Vec<Line>,
    sets: Vec<Line>,
    partitions: Vec<Line>,
    node_defaults: Line,
    partition_defaults: Line,
}

impl Layout {
    pub fn add(&mut self, definition: &Definition) {
        let Some(&(kind, name)) = definition.first() else { return };
        let (lines, defaults) = match kind.to_ascii_lowercase().as_str() {
            "nodename" => (&mut self.nodes, &mut self.node_defaults),
            "partitionname" => (&mut self.partitions, &mut self.partition_defaults),
            _ => (&mut self.sets, &mut Line::default()),
        };
        let mut line = Line { name: name.into(), ..defaults.clone() };
        for &(key, value) in definition {
            match key.to_ascii_lowercase().as_str() {
                "nodes" => line.nodes = value.into(),
                "nodehostname" | "nodeaddr" => line.aliases.push(value.into()),
                "feature" | "features" => line.features = value.into(),
                "rootonly" => {
                    line.is_for_root_only =
                        ["yes", "true", "up", "1"].contains(&&*value.to_lowercase())
                }
                _ => {}
            }
        }
        if name.eq_ignore_ascii_case("default") { *defaults = line } else { lines.push(line) }
    }

    /// Whether a `NodeName` line lists the node under exactly this name.
    pub fn lists(&self, node: &NodeIdentity) -> bool {
        let mut lists = self.nodes.iter().filter_map(|line| Hostlist::parse(&line.name).ok());
        lists.any(|list| list.contains(&node.name))
    }

    /// Whether a stopped slurmd could start here. It exits after fetching the configuration unless
    /// a line names its host or `localhost`: see _read_config in slurmd.c. This does not apply to a
    /// running slurmd, which may have found its line through DNS.
    pub fn lets_slurmd_start(&self, node: &NodeIdentity) -> bool {
        let is_ours = |name: String| {
            let short = name.split('.').next().unwrap_or_default();
            short.eq_ignore_ascii_case(&node.name) || name == node.name || short == "localhost"
        };
        let mut lists = self.nodes.iter().flat_map(|line| line.aliases.iter().chain([&line.name]));
        node.dynamic_features.is_some()
            || node.is_future
            || self.nodes.is_empty()
            || lists.any(|list| Hostlist::parse(list).map_or(true, |it| it.iter().any(is_ours)))
    }

    pub fn may_place_jobs_on(&self, node: &NodeIdentity) -> bool {
        let lists = |nodes: &str| {
            let is_all = nodes.split(',').any(|word| word.eq_ignore_ascii_case("all"));
            is_all
                || (!nodes.is_empty()
                    && Hostlist::parse(nodes).map_or(true, |it| it.contains(&node.name)))
        };
        let open = || self.partitions.iter().filter(|partition| !partition.is_for_root_only);
        if open().next().is_none() || open().any(|partition| lists(&partition.nodes)) {
            return true;
        }
        let own_line = self.nodes.iter().find(|line| lists(&line.name));
        let Some(features) = node.dynamic_features.as_ref().or(own_line.map(|it| &it.features))
        else {
            // No line lists this host, so Slurm may know it by another name. Assume it gets jobs.
            return true;
        };
        let has = |wanted: &str| !wanted.is_empty() && features.split(',').any(|it| it == wanted);
        let own_sets: Vec<&Line> =
            self.sets.iter().filter(|set| lists(&set.nodes) || has(&set.features)).collect();
        let includes = |partition: &Line| {
            lists(&partition.nodes)
                || partition.nodes.split(',').any(|it| own_sets.iter().any(|set| set.name == it))
        };
        // Being in no partition is not enough, since scontrol can add a node to one. The node must
        // also be in a root-only partition, have a `login` feature, or share its line with no node
        // of an open partition.
        let is_set_apart = self.partitions.iter().any(includes)
            || features.contains("login")
            || own_line.is_some_and(|line| !has_member_among(&line.name, open()));
        open().any(includes) || !is_set_apart
    }
}

/// Whether any of the partitions lists one of the first 16 hosts of `nodes`.
fn has_member_among<'a>(nodes: &str, partitions: impl Iterator<Item = &'a Line>) -> bool {
    let Ok(nodes) = Hostlist::parse(nodes) else { return true };
    let mut lists = partitions.filter_map(|partition| Hostlist::parse(&partition.nodes).ok());
    lists.any(|list| nodes.iter().take(16).any(|name| list.contains(&name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login_node(conf: &str, options: &str) -> (Layout, NodeIdentity) {
        let mut layout = Layout::default();
        for line in conf.split("; ") {
            layout.add(&line.split(' ').filter_map(|it| it.split_once('=')).collect::<Vec<_>>());
        }
        let slurmd =
            Process { words: options.split(' ').map(Into::into).collect(), ..Process::default() };
        (layout, NodeIdentity::of(&slurmd, Some(&"login".into())).unwrap())
    }

    fn reaches(conf: &str, options: &str) -> bool {
        let (layout, node) = login_node(conf, options);
        layout.may_place_jobs_on(&node)
    }

    #[test]
    fn slurmd_starts_only_on_a_host_that_has_a_line_or_needs_none() {
        for (conf, options, expected) in [
            ("NodeName=n[1-8]", "slurmd", false),
            ("NodeName=n[1-8] NodeAddr=10.0.0.[1-8]", "slurmd --conf-server Front", false),
            ("NodeName=n[1-8],login", "slurmd", true),
            ("NodeName=n1 NodeHostname=login.example.org", "slurmd", true),
            ("NodeName=localhost", "slurmd", true),
            ("NodeName=n[1-8]", "slurmd -N n3", true),
            ("NodeName=n[1-8]", "slurmd -DZ", true),
            ("NodeName=n[1-8] State=FUTURE", "slurmd -DFgpu", true),
            ("NodeName=n[1-", "slurmd", true),
            ("PartitionName=p Nodes=ALL", "slurmd", true),
        ] {
            let (layout, node) = login_node(conf, options);
            assert_eq!(layout.lets_slurmd_start(&node), expected, "{conf}: {options}");
        }
    }

    #[test]
    fn a_node_is_out_of_reach_only_where_the_file_says_so() {
        const BATCH: &str = "NodeName=n[1-8]; PartitionName=batch Nodes=n[1-8]";
        for (more, options, expected) in [
            ("NodeName=login", "slurmd", false),
            ("NodeName=login; PartitionName=admin Nodes=login RootOnly=YES", "slurmd", false),
            ("NodeName=login; PartitionName=debug Nodes=login", "slurmd", true),
            ("NodeName=login; PartitionName=DEFAULT Nodes=ALL; PartitionName=all", "slurmd", true),
            (
                "NodeName=login Features=a,b; NodeSet=s Feature=b; PartitionName=p Nodes=s",
                "slurmd",
                true,
            ),
            ("NodeName=alias NodeHostname=login", "slurmd", true),
            ("NodeName=login", "slurmd -N n3", true),
            (
                "NodeSet=s Feature=gpu; PartitionName=p Nodes=s",
                "slurmd -DZ --conf Feature=gpu",
                true,
            ),
            (
                "NodeSet=s Feature=gpu; PartitionName=p Nodes=s",
                "slurmd -Z --conf=Feature=login",
                false,
            ),
            (
                "NodeSet=s Feature=x; PartitionName=p Nodes=s RootOnly=YES",
                "slurmd -Z --conf=Feature=x",
                false,
            ),
            ("NodeSet=s Feature=gpu", "slurmd -Z", true),
            ("NodeName=m[1-4]; PartitionName=p Nodes=m[1-3]", "slurmd -N m4", true),
        ] {
            assert_eq!(reaches(&format!("{BATCH}; {more}"), options), expected, "{more}");
        }
        assert!(reaches("NodeName=login", "slurmd"), "partitions can be made with scontrol");
    }
}
