//! The hosts' findings: each fault once, with each of its fixes once.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::rails::Remark;
use super::summary::Names;
use crate::cluster::view::{ClusterFinding, Hosts};
use crate::report::FindingCode;
use crate::report::{Finding, Fix, Limit, Report, Resource, Scope, Severity};
use crate::units;

/// What makes findings one fault. Summaries are compared without their numbers, or process ids
/// and counts would make each host's fault its own; a limit that fails is compared apart.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    cluster: Option<String>,
    code: FindingCode,
    grade: (Severity, Scope),
    subject: [Option<String>; 3],
    port: Option<u32>,
    rails: Vec<String>,
    limit: Option<String>,
    words: String,
}

impl Identity {
    fn of(finding: &Finding, host: &str, cluster: Option<String>) -> Self {
        Self {
            cluster,
            code: finding.code.clone(),
            grade: (finding.severity, finding.scope),
            subject: [&finding.launcher, &finding.resource, &finding.device].map(Clone::clone),
            port: finding.port,
            rails: Vec::new(),
            limit: None,
            words: without_numbers(&finding.summary.replace(host, "")),
        }
    }
}

struct Shared {
    /// That of the first target among the members, whichever answered first.
    example: (usize, Finding, Option<Limit>),
    members: Vec<usize>,
}

/// Only hosts whose fixes are the same to the letter share one: a pid, a line number or a device's
/// name means something else on another host.
#[derive(Default)]
pub struct Findings(BTreeMap<Identity, HashMap<Fix, Shared>>);

impl Findings {
    pub fn add(&mut self, index: usize, report: &Report) {
        for finding in &report.findings {
            let limit = limit_at_fault(finding, report);
            let identity = Identity {
                // A warning about RAM/8 is one warning, whatever the RAM.
                limit: limit
                    .filter(|_| finding.severity == Severity::Fail)
                    .map(|(resource, limit)| units::limit(resource, Some(limit))),
                ..Identity::of(finding, &report.host, report.cluster.clone())
            };
            let memlock = limit.filter(|(resource, _)| *resource == Resource::Memlock);
            self.join(identity, index, finding, memlock.map(|(_, limit)| limit));
        }
    }

    pub fn add_remark(&mut self, host: &str, Remark { index, cluster, rails, finding }: Remark) {
        let identity = Identity { rails, ..Identity::of(&finding, host, cluster) };
        self.join(identity, index, &finding, None);
    }

    fn join(
        &mut self,
        identity: Identity,
        index: usize,
        finding: &Finding,
        memlock: Option<Limit>,
    ) {
        let example = || (index, finding.clone(), memlock);
        let shared = self.0.entry(identity).or_default().entry(finding.fix.clone());
        let shared = shared.or_insert_with(|| Shared { example: example(), members: vec![] });
        if index < shared.example.0 {
            shared.example = example();
        }
        shared.members.push(index);
    }

    /// Drops a finding where every host that has it is among `members`.
    pub fn remove(&mut self, code: &FindingCode, launcher: &str, members: &BTreeSet<usize>) {
        for (identity, by_fix) in &mut self.0 {
            if identity.code == *code && identity.subject[0].as_deref() == Some(launcher) {
                by_fix.retain(|_, shared| !shared.members.iter().all(|it| members.contains(it)));
            }
        }
        self.0.retain(|_, by_fix| !by_fix.is_empty());
    }

    /// For each fault, one finding for each fix, the commonest first.
    pub fn finish(self, names: &Names) -> impl Iterator<Item = Vec<ClusterFinding>> {
        self.0.into_iter().map(|(identity, by_fix)| {
            let mut all: Vec<Shared> = by_fix.into_values().collect();
            all.sort_by_cached_key(|Shared { example: (first, finding, _), members }| {
                (
                    Reverse(members.len()),
                    *first,
                    finding.fix.summary.clone(),
                    finding.fix.commands.clone(),
                )
            });
            let named = |Shared { example: (_, finding, memlock), members }| ClusterFinding {
                finding,
                cluster: identity.cluster.clone(),
                hosts: names.of(members),
                affected: Hosts::default(),
                memlock,
            };
            all.into_iter().map(named).collect()
        })
    }
}

/// The soft limit that a finding of the host's settings is about.
fn limit_at_fault(finding: &Finding, report: &Report) -> Option<(Resource, Limit)> {
    let resource = finding.resource.as_deref()?;
    let resource = Resource::ALL.into_iter().find(|known| known.name() == resource)?;
    let launcher = report.launcher(finding.launcher.as_deref()?)?;
    let limits = launcher.submit.as_ref().filter(|_| finding.scope == Scope::Submit);
    let prediction = &limits.unwrap_or(&launcher.job)[resource];
    Some((resource, prediction.soft.or(prediction.hard)?))
}

fn without_numbers(text: &str) -> String {
    text.chars().filter(|&c| !c.is_ascii_digit() && c != '.').collect()
}
