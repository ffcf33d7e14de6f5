//! Like hosts in groups, and how each group differs from its peers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::settings::{self, Settings};
use super::summary::Names;
use crate::model::report::{Report, Status};
use crate::present::cluster::{Difference, Group, Hosts, Peers};

#[derive(PartialEq, Eq, Hash)]
struct Profile {
    peers: Peers,
    status: Status,
    unreadable: Vec<String>,
    usable_devices: Option<usize>,
    headline: Vec<String>,
    settings: Settings,
}

#[derive(Default)]
pub struct Groups(HashMap<Profile, Vec<usize>>);

impl Groups {
    pub fn add(&mut self, index: usize, report: &Report) {
        let mut roles = report.roles.clone();
        roles.sort_unstable();
        let usable = report.devices.iter().filter(|device| device.usable).count();
        let faults = report.sources.iter().filter(|source| source.state.is_fault());
        let faults = faults.filter(|_| report.status == Status::Unknown);
        let profile = Profile {
            peers: Peers { cluster: report.cluster.clone(), roles, class: report.class.clone() },
            status: report.status,
            unreadable: faults
                .map(|source| format!("{} ({})", source.name, source.state))
                .collect(),
            usable_devices: settings::devices_known(report).then_some(usable),
            headline: settings::headline(report),
            settings: settings::of(report),
        };
        self.0.entry(profile).or_default().push(index);
    }

    pub fn members_by_cluster(&self) -> impl Iterator<Item = Vec<usize>> {
        let mut clusters = HashMap::<_, Vec<usize>>::new();
        for (profile, members) in &self.0 {
            clusters.entry(&profile.peers.cluster).or_default().extend(members);
        }
        clusters.into_values().map(|mut members| {
            members.sort_unstable();
            members
        })
    }

    pub fn finish(self, names: &Names) -> Vec<Group> {
        let group = |(profile, members): (Profile, _)| Group {
            hosts: names.of(members),
            peers: profile.peers,
            status: profile.status,
            unreadable: profile.unreadable,
            usable_devices: profile.usable_devices,
            headline: profile.headline,
            settings: profile.settings,
            differences: Vec::new(),
        };
        let mut groups: Vec<Group> = self.0.into_iter().map(group).collect();
        groups.sort_by(|a, b| place(a).cmp(&place(b)));
        groups.chunk_by_mut(|a, b| a.peers == b.peers).for_each(compare);
        groups
    }
}

fn place(group: &Group) -> impl Ord {
    let Group { peers: Peers { cluster, roles, class }, hosts: Hosts(hosts), status, .. } = group;
    (cluster, Reverse(roles), class, Reverse(hosts.len()), status.exit_code(), hosts)
}

/// Of values that are equally common, the usual one is that of the earlier, healthier group.
fn compare(peers: &mut [Group]) {
    let mut votes = BTreeMap::<&str, HashMap<&str, (usize, Reverse<usize>)>>::new();
    for (position, group) in peers.iter().enumerate() {
        for (setting, value) in &group.settings {
            let vote = votes.entry(setting).or_default().entry(value);
            vote.or_insert((0, Reverse(position))).0 += group.hosts.0.len();
        }
    }
    let commonest = |(setting, values): (&str, HashMap<&str, (usize, _)>)| {
        let (value, (count, _)) = values.into_iter().max_by_key(|&(_, vote)| vote)?;
        Some((setting.to_owned(), (value.to_owned(), count)))
    };
    let usual: BTreeMap<_, _> = votes.into_iter().filter_map(commonest).collect();
    for group in peers {
        for (setting, value) in &group.settings {
            let (usual, usual_count) = usual[setting].clone();
            if *value != usual {
                let (setting, value) = (setting.clone(), value.clone());
                group.differences.push(Difference { setting, value, usual, usual_count });
            }
        }
    }
}
