//! Puts identical hosts into groups, and finds how each group differs from its peers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::builder::HostNames;
use super::view::{Difference, Group, Hosts, Peers};
use super::{settings, vote};
use crate::report::{Report, Role, Status};

/// Each group's hosts, by their position among the hosts asked. `finish` completes the groups.
#[derive(Default)]
pub struct Groups(HashMap<Group, Vec<usize>>);

impl Groups {
    pub fn add(&mut self, index: usize, report: &Report) {
        let usable = report.devices.iter().filter(|device| device.usable).count();
        // Reports of 0.1.0 lack `has_unknown`, so it is inferred from their launchers' statuses.
        let judged = report.launchers.iter().filter(|it| it.in_verdict && report.version.is_none());
        let mut statuses = judged.map(|it| it.status).chain([report.status]);
        let has_unknown = report.has_unknown || statuses.any(|it| it == Status::Unknown);
        let unreadable = report.sources.iter().filter(|it| has_unknown && it.state.is_fault());
        let group = Group {
            peers: Peers::of(report),
            status: report.status,
            has_unknown,
            unreadable: unreadable.map(|it| format!("{} ({})", it.name, it.state)).collect(),
            usable_devices: settings::devices_known(report).then_some(usable),
            memlock_column: settings::memlock_column(report),
            settings: settings::of(report),
            has_rails: report.rails.is_some() && report.roles != [Role::Submit],
            ..Group::default()
        };
        self.0.entry(group).or_default().push(index);
    }

    pub fn cluster_of_each_host(&self) -> BTreeMap<usize, &Option<String>> {
        let groups = self.0.iter();
        groups.flat_map(|(group, all)| all.iter().map(|&it| (it, &group.peers.cluster))).collect()
    }

    pub fn finish(self, names: &HostNames) -> Vec<Group> {
        let named = |(group, indices)| Group { hosts: names.of(indices), ..group };
        let mut groups: Vec<Group> = self.0.into_iter().map(named).collect();
        groups.sort_by(|a, b| sort_key(a).cmp(&sort_key(b)));
        groups.chunk_by_mut(|a, b| a.peers == b.peers).for_each(find_differences);
        groups
    }
}

fn sort_key(group: &Group) -> impl Ord {
    let Group { peers: Peers { cluster, roles, class }, hosts: Hosts(hosts), status, .. } = group;
    (cluster, Reverse(roles), class, Reverse(hosts.len()), status.exit_code(), hosts)
}

/// Compares each setting with its commonest value. In a tie, the earlier, healthier group wins.
fn find_differences(peers: &mut [Group]) {
    // A report that lists rails counts only rails as its devices and ports, while other reports
    // count all. So these counts are compared only among reports of the same kind.
    let poll = |setting: &str, has_rails: bool| {
        (setting.to_owned(), has_rails && settings::INVENTORY.contains(&setting))
    };
    let mut votes = BTreeMap::<_, Vec<_>>::new();
    for Group { settings, has_rails, hosts, .. } in peers.iter() {
        for (setting, value) in settings {
            votes.entry(poll(setting, *has_rails)).or_default().push((value, hosts.0.len()));
        }
    }
    let winner = |(poll, votes): (_, Vec<(&String, usize)>)| {
        let (value, majority) = vote::commonest(votes, |_| ())?;
        Some((poll, (value.clone(), majority.count)))
    };
    let usual: BTreeMap<_, _> = votes.into_iter().filter_map(winner).collect();
    for group in peers {
        for (setting, value) in &group.settings {
            let (usual, usual_count) = usual[&poll(setting, group.has_rails)].clone();
            if *value != usual {
                let (setting, value) = (setting.clone(), value.clone());
                group.differences.push(Difference { setting, value, usual, usual_count });
            }
        }
    }
}
