//! Whether slurm.conf lets users' jobs reach this node.
//!
//! Login nodes often run slurmd only to fetch the configuration, and are in no partition that users
//! can submit to. The rules are those of slurm.conf(5); whatever is unclear counts as reachable.

use rdma_health_probes::processes::Process;
use rdma_health_probes::slurm_conf::Definition;

use crate::model::hostlist::Hostlist;

/// How slurmd presents the node to the controller.
pub struct NodeIdentity {
    name: String,
    /// For a dynamic node, which has no line in slurm.conf: the features that it registers with.
    dynamic_features: Option<String>,
}

impl NodeIdentity {
    /// `None` where the node's name is not known.
    pub fn of(slurmd: &Process, switches: &str, host: Option<&String>) -> Option<Self> {
        let name = slurmd.option_values('N', switches).pop().map(String::from).or(host.cloned())?;
        let is_dynamic = slurmd.words.iter().any(|word| {
            word.strip_prefix('-')
                .is_some_and(|it| it.contains('Z') && it.chars().all(|c| switches.contains(c)))
        });
        let features = slurmd.words.iter().filter_map(|word| {
            let (key, value) = word.strip_prefix("--conf=").unwrap_or(word).split_once('=')?;
            key.to_ascii_lowercase().starts_with("feature").then_some(value)
        });
        Some(Self {
            name,
            dynamic_features: is_dynamic.then(|| features.collect::<Vec<_>>().join(",")),
        })
    }
}

/// A `NodeName`, `NodeSet` or `PartitionName` line, with the defaults before it filled in.
#[derive(Clone, Default)]
struct Line {
    name: String,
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
            // Slurm knows this host by another name.
            return true;
        };
        let has = |wanted: &str| !wanted.is_empty() && features.split(',').any(|it| it == wanted);
        let own_sets: Vec<&Line> =
            self.sets.iter().filter(|set| lists(&set.nodes) || has(&set.features)).collect();
        let includes = |partition: &Line| {
            lists(&partition.nodes)
                || partition.nodes.split(',').any(|it| own_sets.iter().any(|set| set.name == it))
        };
        // Being in no partition proves little, since scontrol can add a node to one.
        let is_set_apart = self.partitions.iter().any(includes)
            || features.contains("login")
            || own_line.is_some_and(|line| !has_member_among(&line.name, open()));
        open().any(includes) || !is_set_apart
    }
}

/// Whether one of the partitions lists one of the first few of these nodes.
fn has_member_among<'a>(nodes: &str, partitions: impl Iterator<Item = &'a Line>) -> bool {
    let Ok(nodes) = Hostlist::parse(nodes) else { return true };
    let mut lists = partitions.filter_map(|partition| Hostlist::parse(&partition.nodes).ok());
    lists.any(|list| nodes.iter().take(16).any(|name| list.contains(&name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reaches(conf: &str, options: &str) -> bool {
        let mut layout = Layout::default();
        for line in conf.split("; ") {
            layout.add(&line.split(' ').filter_map(|it| it.split_once('=')).collect::<Vec<_>>());
        }
        let slurmd =
            Process { words: options.split(' ').map(Into::into).collect(), ..Process::default() };
        layout.may_place_jobs_on(&NodeIdentity::of(&slurmd, "DZ", Some(&"login".into())).unwrap())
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
