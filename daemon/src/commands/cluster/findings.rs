//! The hosts' own findings, each kept once.

use std::collections::{BTreeMap, BTreeSet};

use super::summary::Names;
use crate::model::report::{Finding, Limit, Report, Resource, Scope, Severity};
use crate::model::text;
use crate::present::cluster::{ClusterFinding, Hosts};

/// What equal findings share. Their words are compared without the numbers in them, or process
/// ids and counts would make each host's finding its own; the memlock limit is compared apart.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    cluster: Option<String>,
    code: String,
    grade: (Severity, Scope),
    subject: [Option<String>; 3],
    port: Option<u32>,
    limit: Option<String>,
    words: String,
}

struct Shared {
    /// That of the first target among the members, whichever answered first.
    example: (usize, Finding, Option<Limit>),
    members: Vec<usize>,
}

#[derive(Default)]
pub struct Findings(BTreeMap<Identity, Shared>);

impl Findings {
    pub fn add(&mut self, index: usize, report: &Report) {
        for finding in &report.findings {
            let limit = limit_at_fault(finding, report);
            let identity = Identity {
                cluster: report.cluster.clone(),
                code: finding.code.clone(),
                grade: (finding.severity, finding.scope),
                subject: [&finding.launcher, &finding.resource, &finding.device].map(Clone::clone),
                port: finding.port,
                // A warning about RAM/8 is one warning, whatever the RAM.
                limit: limit
                    .filter(|_| finding.severity == Severity::Fail)
                    .map(|(resource, limit)| text::limit(resource, Some(limit))),
                words: words(finding, &report.host),
            };
            let memlock = limit.filter(|(resource, _)| *resource == Resource::Memlock);
            let example = || (index, finding.clone(), memlock.map(|(_, limit)| limit));
            let shared = self.0.entry(identity);
            let shared = shared.or_insert_with(|| Shared { example: example(), members: vec![] });
            if index < shared.example.0 {
                shared.example = example();
            }
            shared.members.push(index);
        }
    }

    /// Drops a finding where every host that has it is among `members`.
    pub fn remove(&mut self, code: &str, members: &BTreeSet<usize>) {
        self.0.retain(|identity, shared| {
            identity.code != code || !shared.members.iter().all(|index| members.contains(index))
        });
    }

    pub fn finish(self, names: &Names) -> impl Iterator<Item = ClusterFinding> {
        self.0.into_iter().map(|(identity, Shared { example: (_, finding, memlock), members })| {
            ClusterFinding {
                finding,
                cluster: identity.cluster,
                hosts: names.of(members),
                affected: Hosts::default(),
                memlock,
            }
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

fn words(finding: &Finding, host: &str) -> String {
    let fix = &finding.fix;
    let texts = [&finding.summary, &fix.summary].into_iter().chain(&fix.commands);
    let mut words = String::new();
    for text in texts.chain(&fix.restart) {
        words.extend(text.replace(host, "").chars().filter(|&c| !c.is_ascii_digit() && c != '.'));
    }
    words
}
