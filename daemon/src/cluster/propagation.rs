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
    /// The submit hosts that have no finding about the limit that they send, by that limit as it
    /// is printed. Each entry also has the lowest of their exact limits.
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
            let (silent_senders, receivers) = Default::default();
            let scheduler = self.0.entry((report.cluster.clone(), name.into()));
            let scheduler = scheduler.or_insert(Scheduler { terms, silent_senders, receivers });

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
            // A host that sends less than its own requirement would say so, unless the site has
            // turned the finding off. That choice is respected.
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
        // One user's limit is not the host's fault, and what the host left unknown stays unknown.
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
        // A submit host that calls its limit too low may know of nodes that were not asked.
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
            // The submit host saw the fault and only warned, because it knows who is spared.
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
