//! Compares each rail of a host with the same rail on its peers.
//!
//! `host_rail` is what is kept of one rail of one host. `compare` and `routes` find the rails that
//! differ, `mismatch` makes findings of them, and `variables` finds settings for NCCL and UCX.

mod compare;
mod host_rail;
pub mod mismatch;
mod readdress;
mod routes;
mod swapped;
mod variables;

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;

pub use self::host_rail::short_name;
use self::host_rail::{HostRail, Interner};
use super::builder::HostNames;
use super::findings::Findings;
use super::view::{Libraries, Peers};
use super::vote;
use crate::report::{Report, Role, Severity};

#[derive(Default)]
pub struct Rails {
    by_peers: BTreeMap<Peers, Class>,
    interner: Interner,
}

#[derive(Default)]
struct Class {
    /// The rails of each target, in the order of their PCI addresses, in which NCCL numbers them.
    hosts: BTreeMap<usize, Box<[HostRail]>>,
    /// The targets whose rails are unknown.
    unknown: Vec<usize>,
}

/// The same rail on every peer on which that rail is active.
type PeerRails<'a> = Vec<&'a HostRail>;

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
        let rails = rails.iter().sorted_by_key(|it| (slots.get(&it.device), &it.device, it.port));
        let reduce = |rail| HostRail::new(index, rail, &report.findings, &mut self.interner);
        class.hosts.insert(index, rails.map(reduce).collect());
    }

    /// Adds one finding for each host and code. Returns the cluster and target index of each such
    /// finding, and the library settings for each class.
    pub fn finish(
        self,
        names: &HostNames,
        findings: &mut Findings,
    ) -> (Vec<(Option<String>, usize)>, Vec<Libraries>) {
        let (mut unlike_peers, mut libraries) = (Vec::new(), Vec::new());
        for (peers, class) in self.by_peers {
            // A rail that is cut off by a swap would differ from its peers in other ways too.
            let mut left_out = HashSet::new();
            for swapped::Swapped { host, rails, finding } in swapped::find(&class) {
                findings.add_of_comparison(host, &peers.cluster, None, &finding);
                if finding.severity != Severity::Info {
                    left_out.extend(rails.iter().map(|rail| (host, rail.name())));
                    unlike_peers.push((peers.cluster.clone(), host));
                }
            }
            let compared = class.match_rails().update(|rails| {
                rails.retain(|rail| !left_out.contains(&(rail.host, rail.name())));
            });
            let mut faults: Vec<_> = compared.flat_map(|it| compare::faults(it, names)).collect();
            let key = |it: &mismatch::RailFault| (it.rail.host, it.mismatch.code());
            faults.sort_by_key(key);
            for faults in faults.chunk_by(|a, b| key(a) == key(b)) {
                let index = faults[0].rail.host;
                findings.add_for_rails(index, &peers, faults);
                unlike_peers.push((peers.cluster.clone(), index));
            }
            libraries.extend(variables::of(peers, &class, names));
        }
        (unlike_peers, libraries)
    }
}

impl Class {
    /// Matches the hosts' rails by name. If a host has the usual number of rails under other
    /// names, its rails are matched by their order.
    fn match_rails(&self) -> impl Iterator<Item = PeerRails<'_>> {
        let usual = vote::commonest(self.hosts.values().map(|it| (rail_names(it), 1)), |_| ());
        let usual = usual.map(|it| it.0).unwrap_or_default();
        let model = self.hosts.values().find(|rails| rail_names(rails) == usual);
        let mut by_name = BTreeMap::<_, PeerRails>::new();
        for rails in self.hosts.values() {
            let is_renamed = rails.len() == usual.len() && rail_names(rails) != usual;
            let named = model.filter(|_| is_renamed).unwrap_or(rails);
            for (rail, named) in rails.iter().zip(named).filter(|it| it.0.config.active) {
                by_name.entry(named.name()).or_default().push(rail);
            }
        }
        by_name.into_values()
    }
}

fn rail_names(rails: &[HostRail]) -> Vec<(&str, u32)> {
    rails.iter().map(HostRail::name).sorted_unstable().collect()
}

#[cfg(test)]
mod tests;
