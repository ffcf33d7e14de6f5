//! Compares each rail among peers.
//!
//! `end` is what is kept of one host's rail. `reach` applies UCX's rule to the ends of a rail,
//! `drift` finds the values that differ, and `variables` says what a job can be told.

mod drift;
mod end;
mod reach;
mod readdress;
mod variables;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

pub use self::end::short_name;
use self::end::{End, Pool};
use super::summary::Names;
use crate::cluster::view::{Libraries, Peers};
use crate::report::Code;
use crate::report::FindingCode;
use crate::report::{Evidence, Finding, Fix, Report, Role, Scope, Severity};

#[derive(Default)]
pub struct Rails {
    by_peers: BTreeMap<Peers, Class>,
    pool: Pool,
}

#[derive(Default)]
struct Class {
    hosts: Vec<Host>,
    /// The targets whose rails are not known.
    unknown: Vec<usize>,
}

struct Host {
    index: usize,
    /// In the order of their PCI addresses, in which NCCL numbers them.
    ends: Box<[End]>,
}

/// The active ends of one rail, each with the index of its target.
type Column<'a> = Vec<(usize, &'a End)>;

/// A finding for the target of that index.
pub struct Remark {
    pub index: usize,
    pub cluster: Option<String>,
    /// The names of all the rails that it is about.
    pub rails: Vec<String>,
    pub finding: Finding,
}

impl Rails {
    pub fn add(&mut self, index: usize, report: &Report) {
        if report.roles == [Role::Submit] {
            return;
        }
        let class = self.by_peers.entry(Peers::of(report)).or_default();
        let Some(rails) = report.rails.as_ref().filter(|_| !super::is_stale(report)) else {
            return class.unknown.push(index);
        };
        let slots: HashMap<_, _> =
            report.devices.iter().map(|it| (&it.name, &it.pci_address)).collect();
        let mut rails: Vec<_> = rails.iter().collect();
        rails.sort_by_key(|rail| (slots.get(&rail.device), &rail.device, rail.port));
        let ends = rails
            .into_iter()
            .map(|rail| End::new(rail, &report.findings, &mut self.pool))
            .collect();
        class.hosts.push(Host { index, ends });
    }

    pub fn finish(self, names: &Names) -> (Vec<Remark>, Vec<Libraries>) {
        let (mut remarks, mut libraries) = (Vec::new(), Vec::new());
        for (peers, mut class) in self.by_peers {
            class.hosts.sort_unstable_by_key(|host| host.index);
            let mut faults = Faults::default();
            for column in columns(&class.hosts) {
                let alike = reach::judge(column, names, &mut faults);
                drift::judge(&alike, &mut faults);
            }
            remarks.extend(faults.into_remarks(&peers.cluster));
            libraries.extend(variables::of(peers, class, names));
        }
        (remarks, libraries)
    }
}

impl Host {
    fn rail_names(&self) -> Vec<(&str, u32)> {
        let mut names: Vec<_> = self.ends.iter().map(|end| end.shape.name()).collect();
        names.sort_unstable();
        names
    }
}

/// Ends of one name are one rail. A host that has the usual number of rails under other names is
/// matched by their order.
fn columns(hosts: &[Host]) -> impl Iterator<Item = Column<'_>> {
    let usual = Vote::among(hosts.iter().map(Host::rail_names), |_| ());
    let model = usual.as_ref().and_then(|it| hosts.iter().find(|h| h.rail_names() == it.winner));
    let mut columns = BTreeMap::<_, Column>::new();
    for host in hosts {
        let is_renamed = |model: &&Host| {
            model.ends.len() == host.ends.len() && model.rail_names() != host.rail_names()
        };
        let named = model.filter(is_renamed).unwrap_or(host);
        for (end, named) in host.ends.iter().zip(&named.ends).filter(|it| it.0.shape.active) {
            columns.entry(named.shape.name()).or_default().push((host.index, end));
        }
    }
    columns.into_values()
}

/// The commonest of some values.
struct Vote<T> {
    winner: T,
    count: usize,
    /// Whether another value is as common.
    is_tied: bool,
}

impl<T: Ord> Vote<T> {
    /// Of values that are equally common, the one of the highest `rank` wins, or else the first.
    fn among<R: Ord>(values: impl IntoIterator<Item = T>, rank: impl Fn(&T) -> R) -> Option<Self> {
        let mut counts = BTreeMap::new();
        for (position, value) in values.into_iter().enumerate() {
            counts.entry(value).or_insert((0, Reverse(position))).0 += 1;
        }
        let count = counts.values().map(|it| it.0).max()?;
        counts.retain(|_, it| it.0 == count);
        let is_tied = counts.len() > 1;
        let (winner, _) = counts.into_iter().max_by_key(|(value, it)| (rank(value), it.1))?;
        Some(Self { winner, count, is_tied })
    }

    /// `3 peers have`, or words that admit a tie.
    fn peers_have(&self) -> String {
        let peers = if self.count == 1 {
            "1 peer has".into()
        } else {
            format!("{} peers have", self.count)
        };
        if self.is_tied { format!("there is no majority, and {peers}") } else { peers }
    }
}

/// What is wrong with one end.
struct Fault {
    code: Code,
    /// Goes on from the rail's name and a colon.
    what: String,
    /// For what is one host's own, such as its address.
    evidence: Option<Evidence>,
    fix: Fix,
}

impl Fault {
    fn new(code: Code, what: String, fix: Fix) -> Self {
        Self { code, what, evidence: None, fix }
    }
}

/// With its rail's device and port.
type PlacedFault = (String, u32, Fault);

/// By target and code.
#[derive(Default)]
struct Faults(BTreeMap<(usize, FindingCode), Vec<PlacedFault>>);

impl Faults {
    /// The text names so many of one host's differing faults of one code.
    const SHOWN: usize = 2;

    fn add(&mut self, index: usize, end: &End, fault: Fault) {
        let (device, port) = end.shape.name();
        self.0.entry((index, fault.code.into())).or_default().push((device.into(), port, fault));
    }

    /// One finding for all the rails of a host that have a fault of one code.
    fn into_remarks(self, cluster: &Option<String>) -> impl Iterator<Item = Remark> {
        self.0.into_iter().map(|((index, code), all)| {
            let mut fix = Fix::default();
            let mut alike = Vec::<(&str, Vec<String>)>::new();
            let mut others = Vec::new();
            for (device, port, fault) in &all {
                let name = short_name(device, *port);
                match alike.iter().position(|(what, _)| *what == fault.what) {
                    Some(at) => alike[at].1.push(name),
                    None if alike.len() < Self::SHOWN => alike.push((&fault.what, vec![name])),
                    None => others.push(name),
                }
                if !fix.summary.contains(&fault.fix.summary) {
                    fix.summary = format!("{} {}", fix.summary, fault.fix.summary).trim().into();
                }
                fix.commands.extend_from_slice(&fault.fix.commands);
                fix.restart.extend_from_slice(&fault.fix.restart);
            }
            let sentences = alike.iter().map(|(what, on)| format!("{}: {what}", on.join(", ")));
            let more = (!others.is_empty()).then(|| format!("Also {}.", others.join(", ")));
            let mut rails: Vec<_> = all.iter().map(|it| short_name(&it.0, it.1)).collect();
            rails.dedup();
            let only = all.first().filter(|_| rails.len() == 1);
            let evidence = all.iter().filter_map(|(.., fault)| fault.evidence.clone());
            let finding = Finding {
                code,
                severity: Severity::Warn,
                scope: Scope::Node,
                device: only.map(|(device, ..)| device.clone()),
                port: only.map(|&(_, port, _)| port),
                summary: sentences.chain(more).collect::<Vec<_>>().join(" "),
                evidence: evidence.take(Self::SHOWN).collect(),
                fix,
                ..Finding::default()
            };
            Remark { index, cluster: cluster.clone(), rails, finding }
        })
    }
}

#[cfg(test)]
mod tests;
