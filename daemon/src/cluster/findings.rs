//! Merges the hosts' findings, so that a fault which many hosts share is listed once.
//!
//! Only a finding's fields decide what it is merged with. Its sentences name hosts, pids and
//! counts, and differ between releases, so they are just carried along as an example.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use super::builder::HostNames;
use super::rails::mismatch::{self, Mismatch, RailFault};
use super::view::{ClusterFinding, Fault, Peers};
use crate::report::{Finding, FindingCode, FixHost, Limit, Report, Resource, Scope, Severity};
use crate::units;

/// The fields in which findings must agree to be the same fault.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    cluster: Option<String>,
    code: FindingCode,
    grade: (Severity, bool, Scope),
    /// The launcher, the resource, the device and the step.
    subject: [Option<String>; 4],
    port: Option<u32>,
    /// For a finding that `cluster` raises itself: the name of each rail, and how it differs.
    rails: Vec<(String, Mismatch)>,
    /// The address that several hosts have.
    address: Option<IpAddr>,
    /// The limit at fault, rounded as it is printed.
    limit: Option<String>,
    /// How many earlier findings of the same report have these fields and the same commands.
    /// This keeps apart, for example, two sources that one host could not read.
    repeat: usize,
}

impl Identity {
    fn of(finding: &Finding, cluster: &Option<String>) -> Self {
        let Finding { launcher, resource, device, step, .. } = finding;
        Self {
            cluster: cluster.clone(),
            code: finding.code.clone(),
            grade: (finding.severity, finding.leaves_unknown, finding.scope),
            subject: [launcher, resource, device, step].map(Clone::clone),
            port: finding.port,
            rails: Vec::new(),
            address: None,
            limit: None,
            repeat: 0,
        }
    }
}

/// Where a fix is run, its commands and its restart commands. Hosts are merged only if all three
/// match, because a pid, line number or device name in a command may be wrong on another host.
type Commands = (FixHost, Vec<String>, Vec<String>);

fn commands(Finding { fix, .. }: &Finding) -> Commands {
    (fix.host, fix.commands.clone(), fix.restart.clone())
}

/// Hosts that have the same fault, commands and advice.
struct Merged {
    /// The lowest target index among the hosts, that host's finding, and its memlock limit.
    example: (usize, Finding, Option<Limit>),
    /// Whether some host's summary or evidence differs from the example's.
    details_differ: bool,
    indices: Vec<usize>,
}

/// The hosts by fault, then by commands, and then, only for printing, by the text of the advice.
#[derive(Default)]
pub struct Findings(BTreeMap<Identity, HashMap<Commands, HashMap<String, Merged>>>);

impl Findings {
    pub fn add_report(&mut self, index: usize, report: &Report) {
        let mut earlier = BTreeMap::<Identity, Vec<Commands>>::new();
        for finding in &report.findings {
            let limit = limit_at_fault(finding, report);
            // Warnings merge whatever their limit, which often just follows the host's RAM size. A
            // submit host's limit is kept apart, to be compared with what the nodes need.
            let value_matters =
                finding.severity == Severity::Fail || finding.scope == Scope::Submit;
            let shown = limit.filter(|_| value_matters).map(|it| units::limit(it.0, Some(it.1)));
            let mut identity = Identity { limit: shown, ..Identity::of(finding, &report.cluster) };
            // Findings about running jobs get no `repeat` number, so that dozens merge into one.
            if !finding.is_about_other_jobs() {
                let (earlier, own) =
                    (earlier.entry(identity.clone()).or_default(), commands(finding));
                identity.repeat = earlier.iter().filter(|it| **it == own).count();
                earlier.push(own);
            }
            let memlock = limit.filter(|it| it.0 == Resource::Memlock).map(|it| it.1);
            self.add(identity, index, finding, memlock);
        }
    }

    pub fn add_for_rails(&mut self, index: usize, peers: &Peers, faults: &[RailFault]) {
        let finding = mismatch::finding(faults);
        let rails = faults.iter().map(RailFault::identity).collect();
        let identity = Identity { rails, ..Identity::of(&finding, &peers.cluster) };
        self.add(identity, index, &finding, None);
    }

    pub fn add_of_comparison(
        &mut self,
        index: usize,
        cluster: &Option<String>,
        address: Option<IpAddr>,
        finding: &Finding,
    ) {
        self.add(Identity { address, ..Identity::of(finding, cluster) }, index, finding, None);
    }

    fn add(&mut self, identity: Identity, index: usize, finding: &Finding, memlock: Option<Limit>) {
        let example = || (index, finding.clone(), memlock);
        let new = || Merged { example: example(), details_differ: false, indices: Vec::new() };
        let by_advice = self.0.entry(identity).or_default().entry(commands(finding)).or_default();
        let merged = by_advice.entry(finding.fix.summary.clone()).or_insert_with(new);
        merged.details_differ |= merged.example.1 != *finding;
        if index < merged.example.0 {
            merged.example = example();
        }
        merged.indices.push(index);
    }

    pub fn finish(self, names: &HostNames) -> Vec<Fault> {
        let fault = |(identity, by_commands): (Identity, HashMap<_, _>)| {
            let merge = |by_advice| merge_advice(by_advice, &identity.cluster, names);
            let mut fault: Vec<_> = by_commands.into_values().map(merge).collect();
            fault.sort_by_cached_key(commonest_first);
            fault
        };
        self.0.into_iter().map(fault).collect()
    }
}

/// Makes one finding of all the hosts that have the same fault and commands.
fn merge_advice(
    by_advice: HashMap<String, Merged>,
    cluster: &Option<String>,
    names: &HostNames,
) -> ClusterFinding {
    let hosts = names.of(by_advice.values().flat_map(|it| &it.indices).copied().collect());
    let named =
        |Merged { example: (first, finding, memlock), details_differ, indices }| ClusterFinding {
            finding,
            cluster: cluster.clone(),
            hosts: names.of(indices),
            memlock,
            example_host: details_differ.then(|| names.one(first).into()),
            ..ClusterFinding::default()
        };
    let mut by_advice: Vec<_> = by_advice.into_values().map(named).collect();
    if by_advice.len() == 1 {
        return by_advice.remove(0);
    }
    by_advice.sort_by_cached_key(commonest_first);
    let example = by_advice[0].clone();
    ClusterFinding { hosts, example_host: example.hosts.0.first().cloned(), by_advice, ..example }
}

/// Sorts findings with more hosts first. The host name and the fix make the order repeatable.
fn commonest_first(ClusterFinding { hosts, finding, .. }: &ClusterFinding) -> impl Ord + use<> {
    let fix = finding.fix.clone();
    (Reverse(hosts.0.len()), hosts.0.first().cloned(), fix.commands, fix.restart, fix.summary)
}

/// The soft limit that a finding is about, if it names a launcher and a resource.
fn limit_at_fault(finding: &Finding, report: &Report) -> Option<(Resource, Limit)> {
    let resource = finding.resource.as_deref()?;
    let resource = Resource::ALL.into_iter().find(|known| known.name() == resource)?;
    let launcher = report.launcher(finding.launcher.as_deref()?)?;
    let limits = launcher.submit.as_ref().filter(|_| finding.scope == Scope::Submit);
    let prediction = &limits.unwrap_or(&launcher.job)[resource];
    Some((resource, prediction.soft.or(prediction.hard)?))
}
