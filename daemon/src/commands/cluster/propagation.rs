//! Joins submit hosts with compute nodes: what a job sent from here gets there.

use std::collections::{BTreeMap, BTreeSet};

use super::findings::Findings;
use super::summary::Names;
use crate::model::report::{
    Code, Evidence, Finding, Fix, FixHost, Launcher, Limit, Report, Resource, Scope, Severity,
};
use crate::model::text;
use crate::present::cluster::{ClusterFinding, Hosts};

const SLURM: &str = "slurm";
const OWN_CODES: [Code; 2] = [Code::SlurmPropagatesLowMemlock, Code::SlurmPropagatesLimitedMemlock];

#[derive(Default)]
pub struct Propagation(BTreeMap<Option<String>, Cluster>);

#[derive(Default)]
struct Cluster {
    /// By the limit as it is shown, and by the fix.
    senders: BTreeMap<(String, Vec<String>), Senders>,
    /// Compute nodes that take the submitter's limit: by the bytes that their jobs need,
    /// and then by their hard limit.
    receivers: BTreeMap<u64, BTreeMap<Limit, Vec<usize>>>,
}

struct Senders {
    /// The first target among the members: its limit, and what it says of that itself.
    example: (usize, u64, Option<Finding>),
    members: Vec<usize>,
}

impl Propagation {
    pub fn add(&mut self, index: usize, report: &Report) {
        // A daemon whose cycle is stuck serves what it last saw, from which nothing follows.
        let is_stale = report.sources.iter().any(|s| s.name == "cycle" && s.state.is_fault());
        let Some(slurm) = report.launcher(SLURM).filter(|_| !is_stale) else { return };
        let cluster = self.0.entry(report.cluster.clone()).or_default();
        cluster.add_sender(index, report, slurm);
        let job = &slurm.job.memlock;
        if let Some(required) = report.required_memlock
            && job.from_submitter
            && report.devices.iter().any(|device| device.usable)
        {
            // Whatever an unknown hard limit is, a job gets no more than what was sent.
            let hard = job.hard.unwrap_or(Limit::Unlimited);
            cluster.receivers.entry(required).or_default().entry(hard).or_default().push(index);
        }
    }

    /// The joined findings. Each takes the place, in `own`, of what its submit hosts said alone.
    pub fn join(self, names: &Names, own: &mut Findings) -> Vec<ClusterFinding> {
        let mut joined = Vec::new();
        let mut replaced = BTreeSet::new();
        for (name, mut cluster) in self.0 {
            for senders in std::mem::take(&mut cluster.senders).into_values() {
                if let Some(finding) = cluster.join(&senders, names) {
                    joined.push(ClusterFinding { cluster: name.clone(), ..finding });
                    replaced.extend(senders.members);
                }
            }
        }
        for code in OWN_CODES {
            own.remove(code.as_str(), &replaced);
        }
        joined
    }
}

impl Cluster {
    fn add_sender(&mut self, index: usize, report: &Report, slurm: &Launcher) {
        let Some(sent) = slurm.sent_memlock().and_then(Limit::finite) else { return };
        let is_own = |finding: &&Finding| OWN_CODES.iter().any(|c| c.as_str() == finding.code);
        let own = report.findings.iter().find(is_own);
        let commands = own.map(|own| own.fix.commands.clone()).unwrap_or_default();
        let example = || (index, sent, own.cloned());
        let senders = self.senders.entry((text::bytes(sent), commands));
        let senders = senders.or_insert_with(|| Senders { example: example(), members: vec![] });
        if index < senders.example.0 {
            senders.example = example();
        }
        senders.members.push(index);
    }

    /// The nodes on which `sent` is what limits a job, by need. Where the hard limit is no higher,
    /// the fault is the node's own.
    fn lowered_by(&self, sent: u64) -> impl Iterator<Item = (u64, Vec<usize>)> {
        let lowered = self.receivers.iter().map(move |(&required, by_hard)| {
            let higher = by_hard.range(Limit::Finite(sent + 1)..);
            (required, higher.flat_map(|(_, nodes)| nodes).copied().collect::<Vec<_>>())
        });
        lowered.filter(|(_, nodes)| !nodes.is_empty())
    }

    fn join(&self, senders: &Senders, names: &Names) -> Option<ClusterFinding> {
        let (_, sent, own) = &senders.example;
        let (starved, served): (Vec<_>, Vec<_>) =
            self.lowered_by(*sent).partition(|(required, _)| sent < required);
        let (code, severity, nodes) = match own {
            _ if !starved.is_empty() => (Code::SlurmPropagatesLowMemlock, Severity::Fail, starved),
            Some(own) if own.severity == Severity::Warn => {
                (Code::SlurmPropagatesLimitedMemlock, Severity::Warn, served)
            }
            // A submit host that fails by its own measure may know of nodes that were not asked.
            _ => return None,
        };
        let (least, most) = (nodes.first()?.0, nodes.last()?.0);
        let needed = if least == most {
            text::bytes(most)
        } else {
            format!("{} to {}", text::bytes(least), text::bytes(most))
        };
        let hosts = names.of(senders.members.clone());
        let affected: Hosts = names.of(nodes.into_iter().flat_map(|(_, nodes)| nodes).collect());
        let summary = format!(
            "jobs submitted from {} get {} on {}, where they need {}{needed}{}.",
            hosts.folded(),
            text::bytes(*sent),
            affected.folded(),
            if severity == Severity::Fail { "" } else { "at least " },
            if severity == Severity::Fail { "" } else { " and may want more" },
        );
        let taken = Evidence::new("slurm.conf on the compute nodes", "MEMLOCK is propagated");
        let finding = Finding::new(code, severity, Scope::Submit, summary)
            .for_launcher(SLURM)
            .for_resource(Resource::Memlock)
            .with_evidence(own.iter().flat_map(|own| own.evidence.clone()).chain([taken]))
            .with_fix(own.as_ref().map_or_else(stop_propagation, |own| own.fix.clone()));
        let memlock = Some(Limit::Finite(*sent));
        Some(ClusterFinding { finding, cluster: None, hosts, affected, memlock })
    }
}

/// For a submit host that sees nothing wrong with its own limit, and so offers no fix.
fn stop_propagation() -> Fix {
    let advice = "Set PropagateResourceLimitsExcept=MEMLOCK in every copy of slurm.conf.";
    Fix { host: FixHost::Controller, ..Fix::advice(advice).then_restart("scontrol reconfigure") }
}
