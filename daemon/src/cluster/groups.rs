//! Like hosts in groups, and how each group differs from its peers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::settings::{self, Settings};
use super::summary::Names;
use crate::cluster::view::{Difference, Group, Hosts, Peers};
use crate::report::{Report, Role, Status};

#[derive(PartialEq, Eq, Hash)]
struct Profile {
    peers: Peers,
    status: Status,
    has_unknown: bool,
    unreadable: Vec<String>,
    usable_devices: Option<usize>,
    headline: Vec<String>,
    settings: Settings,
    has_rails: bool,
}

#[derive(Default)]
pub struct Groups(HashMap<Profile, Vec<usize>>);

impl Groups {
    pub fn add(&mut self, index: usize, report: &Report) {
        let usable = report.devices.iter().filter(|device| device.usable).count();
        let faults = report.sources.iter().filter(|source| source.state.is_fault());
        // A report of 0.1.0 has only these to tell.
        let judged = report.launchers.iter().filter(|it| it.in_verdict && report.version.is_none());
        let mut statuses = judged.map(|it| it.status).chain([report.status]);
        let has_unknown = report.has_unknown || statuses.any(|it| it == Status::Unknown);
        let faults = faults.filter(|_| has_unknown);
        let profile = Profile {
            peers: Peers::of(report),
            status: report.status,
            has_unknown,
            unreadable: faults
                .map(|source| format!("{} ({})", source.name, source.state))
                .collect(),
            usable_devices: settings::devices_known(report).then_some(usable),
            headline: settings::headline(report),
            settings: settings::of(report),
            has_rails: report.rails.is_some() && report.roles != [Role::Submit],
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
        let group = |(profile, members): (Profile, _)| {
            (
                Group {
                    hosts: names.of(members),
                    peers: profile.peers,
                    status: profile.status,
                    has_unknown: profile.has_unknown,
                    unreadable: profile.unreadable,
                    usable_devices: profile.usable_devices,
                    headline: profile.headline,
                    settings: profile.settings,
                    differences: Vec::new(),
                },
                profile.has_rails,
            )
        };
        let mut groups: Vec<(Group, bool)> = self.0.into_iter().map(group).collect();
        groups.sort_by(|a, b| place(&a.0).cmp(&place(&b.0)));
        groups.chunk_by_mut(|a, b| a.0.peers == b.0.peers).for_each(compare);
        groups.into_iter().map(|(group, _)| group).collect()
    }
}

fn place(group: &Group) -> impl Ord {
    let Group { peers: Peers { cluster, roles, class }, hosts: Hosts(hosts), status, .. } = group;
    (cluster, Reverse(roles), class, Reverse(hosts.len()), status.exit_code(), hosts)
}

/// Of values that are equally common, the usual one is that of the earlier, healthier group.
///
/// Beside each group stands whether its reports have rails. Those that have none count every port
/// in their inventory, so the two kinds vote on it apart.
fn compare(peers: &mut [(Group, bool)]) {
    let poll = |setting: &str, has_rails: bool| {
        (setting.to_owned(), has_rails && settings::INVENTORY.contains(&setting))
    };
    let mut votes = BTreeMap::<_, HashMap<&str, (usize, Reverse<usize>)>>::new();
    for (position, (group, has_rails)) in peers.iter().enumerate() {
        for (setting, value) in &group.settings {
            let vote = votes.entry(poll(setting, *has_rails)).or_default().entry(value);
            vote.or_insert((0, Reverse(position))).0 += group.hosts.0.len();
        }
    }
    let commonest = |(setting, values): (_, HashMap<&str, (usize, _)>)| {
        let (value, (count, _)) = values.into_iter().max_by_key(|&(_, vote)| vote)?;
        Some((setting, (value.to_owned(), count)))
    };
    let usual: BTreeMap<_, _> = votes.into_iter().filter_map(commonest).collect();
    for (group, has_rails) in peers {
        for (setting, value) in &group.settings {
            let (usual, usual_count) = usual[&poll(setting, *has_rails)].clone();
            if *value != usual {
                let (setting, value) = (setting.clone(), value.clone());
                group.differences.push(Difference { setting, value, usual, usual_count });
            }
        }
    }
}
