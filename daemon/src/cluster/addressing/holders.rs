//! Keeps the addresses of each report's RoCE rails, and reports those that two hosts have.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;

use itertools::Itertools;

use super::duplicates::{self, Held, Holder, must_be_unique};
use crate::cluster::builder::HostNames;
use crate::cluster::findings::Findings;
use crate::cluster::rails::short_name;
use crate::cluster::view::Peers;
use crate::report::Report;
use crate::report::network::job_gid;
use crate::report::rail::Transport;

/// Where on a host an address is. Most hosts have the same few places.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Place {
    port: Option<String>,
    netdev: Option<String>,
    prefix_length: Option<u8>,
}

struct Host {
    /// Two reports that agree in either of these hashes are of one machine.
    identities: [u64; 2],
    /// Each address, with the number of its place.
    addresses: Box<[(Held, u32)]>,
}

#[derive(Default)]
pub struct Holders {
    by_cluster: BTreeMap<Option<String>, BTreeMap<usize, Host>>,
    classes: BTreeMap<Peers, usize>,
    groups: HashMap<(usize, String), u32>,
    places: HashMap<Place, u32>,
    hasher: RandomState,
}

fn number<T: Eq + Hash>(known: &mut HashMap<T, u32>, value: T) -> u32 {
    let next = known.len() as u32;
    *known.entry(value).or_insert(next)
}

impl Holders {
    pub fn add(&mut self, index: usize, report: &Report) {
        let (mut addresses, next) = (Vec::new(), self.classes.len());
        let class = *self.classes.entry(Peers::of(report)).or_insert(next);
        for rail in report.rails().iter().filter(|it| it.active && it.transport == Transport::Roce)
        {
            let name = short_name(&rail.device, rail.port);
            let group = number(&mut self.groups, (class, name.clone()));
            let used = job_gid(rail).map(|gid| gid.ip());
            let mut add = |ip: IpAddr, place: Place| {
                let is_used = place.port.is_some() && used == Some(ip);
                let held = Held { ip, machine: index as u32, group, is_used };
                addresses.push((held, number(&mut self.places, place)));
            };
            let gids = rail.gids.iter().flatten().filter(|gid| must_be_unique(gid.ip()));
            for gid in gids.unique_by(|gid| gid.address) {
                let (netdev, prefix_length) = (gid.netdev.clone(), gid.prefix_length);
                add(gid.ip(), Place { port: Some(name.clone()), netdev, prefix_length });
            }
            for other in rail.other_addresses.iter().filter(|it| must_be_unique(it.address)) {
                let (netdev, prefix_length) = (Some(other.netdev.clone()), other.prefix_length);
                add(other.address, Place { port: None, netdev, prefix_length });
            }
        }
        if addresses.is_empty() || crate::cluster::is_stale(report) {
            return;
        }
        // A GUID of zeros, as many virtual functions have, identifies nothing.
        let guids = report.devices.iter().filter_map(|it| it.node_guid.as_deref());
        let guid = guids.filter(|it| !it.trim_matches(['0', ':']).is_empty()).min();
        let by_name = self.hasher.hash_one((guid, &report.host));
        let ips = addresses.iter().map(|it| it.0.ip).collect_vec();
        let by_addresses = guid.map_or(by_name, |guid| self.hasher.hash_one((guid, ips)));
        let host = Host { identities: [by_name, by_addresses], addresses: addresses.into() };
        self.by_cluster.entry(report.cluster.clone()).or_default().insert(index, host);
    }

    /// Adds a finding for each duplicate address. Returns the cluster and index of each holder.
    pub fn finish(
        self,
        names: &HostNames,
        findings: &mut Findings,
    ) -> Vec<(Option<String>, usize)> {
        let places: HashMap<_, _> = self.places.iter().map(|(place, &at)| (at, place)).collect();
        let mut all_holders = Vec::new();
        for (cluster, hosts) in self.by_cluster {
            let mut seen = HashSet::new();
            let distinct = hosts.into_values().filter(|host| {
                let is_new = !host.identities.iter().any(|it| seen.contains(it));
                seen.extend(host.identities);
                is_new
            });
            let (held, at): (Vec<_>, Vec<_>) = distinct.flat_map(|it| it.addresses).unzip();
            for positions in duplicates::find(&held, cluster.is_some()) {
                // Another interface is listed by each rail in whose subnet it is.
                let positions = positions.into_iter().unique_by(|&it| (held[it].machine, at[it]));
                let positions = positions.collect_vec();
                let holder = |&position: &usize| {
                    let (held, place) = (held[position], places[&at[position]]);
                    Holder {
                        host: names.one(held.machine as usize),
                        port: place.port.clone(),
                        netdev: place.netdev.as_deref(),
                        prefix_length: place.prefix_length,
                        is_used: held.is_used,
                    }
                };
                let ip = held[positions[0]].ip;
                let finding = duplicates::finding(ip, &positions.iter().map(holder).collect_vec());
                for index in positions.iter().map(|&it| held[it].machine as usize) {
                    findings.add_of_comparison(index, &cluster, Some(ip), &finding);
                    all_holders.push((cluster.clone(), index));
                }
            }
        }
        all_holders
    }
}
