//! Compares the memlock limit that submit hosts send with what jobs need on the compute nodes.

use std::collections::BTreeMap;

use super::builder::HostNames;
use super::view::{ClusterFinding, Fault};
use crate::node::launchers::{self, Propagating};
use crate::report::{Evidence, Finding, Fix, FixHost, Limit, Report, Resource, Scope, Status};
use crate::units;

/// The hosts of each scheduler, by the names of the cluster and of the launcher.
#[derive(Default)]
pub struct Propagation(BTreeMap<(Option<String>, String), Scheduler>);

struct Scheduler {
    terms: &'static Propagating,
    has_submit_host: bool,
    /// The submit hosts that raised no finding about the memlock limit that they send. The key is
    /// that limit as printed. The value is the lowest exact limit and the hosts' target indices.
    silent_senders: BTreeMap<String, (u64, Vec<usize>)>,
    /// The compute nodes that take the submitter's limit, by the bytes that their jobs need and
    /// then by their hard limit.
    receivers: BTreeMap<u64, BTreeMap<Limit, Vec<usize>>>,
}

impl Propagation {
    pub fn add(&mut self, index: usize, report: &Report) {
        for (name, terms) in launchers::propagating().filter(|_| !super::is_stale(report)) {
            let launcher = report.launcher(name).filter(|it| it.propagation.is_some());
            let Some(launcher) = launcher else { continue };
            let (has_submit_host, silent_senders, receivers) = Default::default();
            let scheduler = self.0.entry((report.cluster.clone(), name.into()));
            let scheduler = scheduler.or_insert(Scheduler {
                terms,
                has_submit_host,
                silent_senders,
                receivers,
            });
            scheduler.has_submit_host |= launcher.submit.is_some();

            if let Some(required) = report.required_memlock
                && launcher.in_verdict
                && launcher.job.memlock.from_submitter
                && report.devices.iter().any(|device| device.usable)
            {
                // Even if the hard limit is unknown, a job gets no more than what was sent.
                let hard = launcher.job.memlock.hard.unwrap_or(Limit::Unlimited);
                let by_hard = scheduler.receivers.entry(required).or_default();
                by_hard.entry(hard).or_default().push(index);
            }
            // A host that sends less than its own requirement, yet has no finding, must have had
            // that finding silenced by the site. It is skipped, so the finding stays silent.
            if let Some(sent) = launcher.sent_memlock().and_then(Limit::finite)
                && report.required_memlock.is_none_or(|required| sent >= required)
                && !report.findings.iter().any(|it| scheduler.is_about_sent_memlock(it))
            {
                let entry = scheduler.silent_senders.entry(units::bytes(sent));
                let (lowest, senders) = entry.or_insert((sent, Vec::new()));
                *lowest = sent.min(*lowest);
                senders.push(index);
            }
        }
    }

    pub fn lacks_submit_host(&self) -> bool {
        self.0.values().any(|it| !it.has_submit_host && !it.receivers.is_empty())
    }

    /// Rewrites the submit hosts' findings to name the nodes that they affect, and adds findings
    /// for limits that only the nodes show to be too low. Returns the gravest status of these.
    pub fn join(self, names: &HostNames, faults: &mut Vec<Fault>) -> Status {
        for ((cluster, launcher), scheduler) in self.0 {
            let is_senders = |it: &&mut ClusterFinding| {
                it.cluster == cluster && scheduler.is_about_sent_memlock(&it.finding)
            };
            for own in faults.iter_mut().flatten().filter(is_senders) {
                scheduler.join(own, names);
            }
            for (sent, senders) in scheduler.silent_senders.values() {
                let mut added = ClusterFinding {
                    finding: scheduler.finding_for_silent_senders().for_launcher(&launcher),
                    cluster: cluster.clone(),
                    hosts: names.of(senders.clone()),
                    memlock: Some(Limit::Finite(*sent)),
                    ..ClusterFinding::default()
                };
                scheduler.join(&mut added, names);
                if added.finding.code == scheduler.terms.low_memlock {
                    faults.push(vec![added]);
                }
            }
        }
        let joined = faults.iter().flatten().filter(|it| !it.affected.0.is_empty());
        joined.map(|it| it.finding.status()).fold(Status::Ok, Status::worst)
    }
}

impl Scheduler {
    fn is_about_sent_memlock(&self, finding: &Finding) -> bool {
        self.terms.memlock_codes().iter().any(|code| finding.code == *code)
    }

    /// Stands in for the finding that a submit host did not raise, until `join` rewrites it.
    fn finding_for_silent_senders(&self) -> Finding {
        let Propagating { except_key, file, reconfigure, limited_memlock, .. } = *self.terms;
        let advice = Fix::advice(format!("Set {except_key}=MEMLOCK in every copy of {file}."));
        let fix = Fix { host: FixHost::Controller, ..advice.then_restart(reconfigure) };
        Finding::new(limited_memlock, "").with_fix(fix)
    }

    /// Rewrites one finding of submit hosts, if the nodes' reports add something to it.
    fn join(&self, senders: &mut ClusterFinding, names: &HostNames) {
        senders.by_advice.iter_mut().for_each(|some| self.join(some, names));
        let own = &senders.finding;
        // Findings about a single user's limit, or about an unknown limit, are not rewritten.
        let is_hosts_fault = own.scope == Scope::Submit && !own.leaves_unknown;
        let Some(Limit::Finite(sent)) = senders.memlock.filter(|_| is_hosts_fault) else { return };
        // A node whose hard limit is no higher than `sent` is left out, as the fault is its own.
        let limited = self.receivers.iter().filter_map(|(&required, by_hard)| {
            let higher = by_hard.range(Limit::Finite(sent + 1)..);
            let nodes: Vec<usize> = higher.flat_map(|(_, nodes)| nodes).copied().collect();
            (!nodes.is_empty()).then_some((required, nodes))
        });
        let (starved, served): (Vec<_>, Vec<_>) = limited.partition(|&(need, _)| sent < need);
        let (is_low, says_low) = (!starved.is_empty(), own.code == self.terms.low_memlock);
        // If the host calls its limit too low, nodes that need less must not soften that finding.
        let nodes = if is_low || says_low { starved } else { served };
        let (Some((least, _)), Some((most, _))) = (nodes.first(), nodes.last()) else { return };
        let mut needed = units::bytes(*least);
        needed.extend((least != most).then(|| format!(" to {}", units::bytes(*most))));
        senders.affected = names.of(nodes.into_iter().flat_map(|(_, nodes)| nodes).collect());

        let (from, on) = (senders.hosts.folded(), senders.affected.folded());
        let jobs_get = format!("jobs submitted from {from} get {} on {on}", units::bytes(sent));
        let joined = if !is_low {
            let summary =
                format!("{jobs_get}, where they need at least {needed} and may want more.");
            Finding::new(self.terms.limited_memlock, summary).at_most(own.severity)
        } else if says_low && own.status() != Status::Fail {
            // The submit host only warned, as some jobs escape the low limit. Keep its severity.
            let summary = format!("some {jobs_get}, where they need {needed}. {}", own.summary);
            Finding::new(self.terms.low_memlock, summary).at_most(own.severity)
        } else {
            Finding::new(self.terms.low_memlock, format!("{jobs_get}, where they need {needed}."))
        };
        let source = format!("{} on the compute nodes", self.terms.file);
        senders.finding = Finding { launcher: own.launcher.clone(), ..joined }
            .for_resource(Resource::Memlock)
            .with_evidence(own.evidence.clone())
            .with_evidence([Evidence::new(source, "MEMLOCK is propagated")])
            .with_fix(own.fix.clone());
    }
}
