//! Joins submit hosts with compute nodes: what a job sent from here gets there.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::findings::Findings;
use super::summary::Names;
use crate::cluster::view::{ClusterFinding, Hosts};
use crate::node::launchers::{self, Propagating};
use crate::report::FindingCode;
use crate::report::{
    Evidence, Finding, Fix, FixHost, Launcher, Limit, Report, Resource, Scope, Severity,
};
use crate::units;

/// For a submit host that offers no fix of its own.
fn stop_propagation(terms: &Propagating) -> Fix {
    let advice = format!("Set {}=MEMLOCK in every copy of {}.", terms.except_key, terms.file);
    Fix { host: FixHost::Controller, ..Fix::advice(advice).then_restart(terms.reconfigure) }
}

fn terms_of(launcher: &str) -> Option<&'static Propagating> {
    launchers::propagating().find(|(name, _)| *name == launcher).map(|(_, terms)| terms)
}

/// By the names of the cluster and of the launcher.
#[derive(Default)]
pub struct Propagation(BTreeMap<(Option<String>, String), Cluster>);

#[derive(Default)]
struct Cluster {
    /// By the limit as it is shown, and by the hosts' own finding.
    senders: HashMap<(String, Option<CodeSeverityAndFix>), Senders>,
    /// Compute nodes that take the submitter's limit: by the bytes that their jobs need,
    /// and then by their hard limit.
    receivers: BTreeMap<u64, BTreeMap<Limit, Vec<usize>>>,
}

type CodeSeverityAndFix = (FindingCode, Severity, Fix);

struct Senders {
    /// The first target among the members: its limit, and what it says of that itself.
    example: (usize, u64, Option<Finding>),
    members: Vec<usize>,
}

impl Propagation {
    pub fn add(&mut self, index: usize, report: &Report) {
        let is_stale = super::is_stale(report);
        for launcher in report.launchers.iter().filter(|it| it.propagation.is_some() && !is_stale) {
            let cluster =
                self.0.entry((report.cluster.clone(), launcher.name.clone())).or_default();
            cluster.add_sender(index, report, launcher);
            cluster.add_receiver(index, report, launcher);
        }
    }

    /// The joined findings. Each takes the place, in `own`, of what its submit hosts said alone.
    pub fn join(self, names: &Names, own: &mut Findings) -> Vec<ClusterFinding> {
        let mut joined = Vec::new();
        let mut replaced = BTreeMap::<String, BTreeSet<usize>>::new();
        for ((name, launcher), mut cluster) in self.0 {
            let mut all: Vec<_> = std::mem::take(&mut cluster.senders).into_values().collect();
            all.sort_by_key(|senders| senders.example.0);
            for senders in all {
                if let Some(finding) = cluster.join(&senders, &launcher, names) {
                    joined.push(ClusterFinding { cluster: name.clone(), ..finding });
                    replaced.entry(launcher.clone()).or_default().extend(senders.members);
                }
            }
        }
        for (launcher, members) in &replaced {
            for code in terms_of(launcher).into_iter().flat_map(Propagating::memlock_codes) {
                own.remove(&code.into(), launcher, members);
            }
        }
        joined
    }
}

impl Cluster {
    fn add_receiver(&mut self, index: usize, report: &Report, launcher: &Launcher) {
        let job = &launcher.job.memlock;
        if let Some(required) = report.required_memlock
            && launcher.in_verdict
            && job.from_submitter
            && report.devices.iter().any(|device| device.usable)
        {
            // Whatever an unknown hard limit is, a job gets no more than what was sent.
            let hard = job.hard.unwrap_or(Limit::Unlimited);
            self.receivers.entry(required).or_default().entry(hard).or_default().push(index);
        }
    }

    fn add_sender(&mut self, index: usize, report: &Report, launcher: &Launcher) {
        let Some(sent) = launcher.sent_memlock().and_then(Limit::finite) else { return };
        let Some(terms) = terms_of(&launcher.name) else { return };
        let own = report.findings.iter().find(|finding| {
            finding.bears_on(&launcher.name)
                && terms.memlock_codes().iter().any(|it| finding.code == *it)
        });
        let is_settled = match own {
            // One user's limit is no fault of the host's, and what the host cannot decide stays open.
            Some(own) => own.scope != Scope::Submit || own.leaves_unknown,
            // The host could see the fault alone, so its silence is the site's choice.
            None => report.required_memlock.is_some_and(|required| sent < required),
        };
        if is_settled {
            return;
        }
        let verdict = own.map(|own| (own.code.clone(), own.severity, own.fix.clone()));
        let example = || (index, sent, own.cloned());
        let senders = self.senders.entry((units::bytes(sent), verdict));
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

    fn join(&self, senders: &Senders, launcher: &str, names: &Names) -> Option<ClusterFinding> {
        let (terms, (_, sent, own)) = (terms_of(launcher)?, &senders.example);
        let (starved, served): (Vec<_>, Vec<_>) =
            self.lowered_by(*sent).partition(|(required, _)| sent < required);
        let said_too_little = own.as_ref().filter(|own| own.code == terms.low_memlock);
        let (code, severity, nodes) = match own {
            // A host that saw the fault itself has weighed it, and may know who is spared.
            _ if !starved.is_empty() => (
                terms.low_memlock,
                said_too_little.map_or(Severity::Fail, |own| own.severity),
                starved,
            ),
            Some(own) if said_too_little.is_none() => (terms.limited_memlock, own.severity, served),
            // A submit host that sends too little by its own measure may know of other nodes.
            _ => return None,
        };
        let (least, most) = (nodes.first()?.0, nodes.last()?.0);
        let needed = if least == most {
            units::bytes(most)
        } else {
            format!("{} to {}", units::bytes(least), units::bytes(most))
        };
        let hosts = names.of(senders.members.clone());
        let affected: Hosts = names.of(nodes.into_iter().flat_map(|(_, nodes)| nodes).collect());
        let get = format!(
            "jobs submitted from {} get {} on {}",
            hosts.folded(),
            units::bytes(*sent),
            affected.folded()
        );
        let summary = match said_too_little {
            Some(own) if severity != Severity::Fail => {
                format!("some {get}, where they need {needed}. {}", own.summary)
            }
            _ if code == terms.low_memlock => format!("{get}, where they need {needed}."),
            _ => format!("{get}, where they need at least {needed} and may want more."),
        };
        let taken =
            Evidence::new(format!("{} on the compute nodes", terms.file), "MEMLOCK is propagated");
        let finding = Finding { severity, scope: Scope::Submit, ..Finding::new(code, summary) }
            .for_launcher(launcher)
            .for_resource(Resource::Memlock)
            .with_evidence(own.iter().flat_map(|own| own.evidence.clone()).chain([taken]))
            .with_fix(own.as_ref().map_or_else(|| stop_propagation(terms), |own| own.fix.clone()));
        let memlock = Some(Limit::Finite(*sent));
        Some(ClusterFinding { finding, cluster: None, hosts, affected, memlock })
    }
}
