//! Describes rails for the text report and the status page. Ports with the same description share a
//! row.

use std::collections::BTreeMap;

use crate::report::Report;
use crate::report::rail::{Choice, Gid, Rail, Setting, Transport};
use crate::units::hostlist;

/// Groups the items by key. The groups are in the order in which their keys first appear.
pub fn group_by<T, K: PartialEq>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(K, Vec<T>)> {
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    for item in items {
        let key = key(&item);
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, members)) => members.push(item),
            None => groups.push((key, vec![item])),
        }
    }
    groups
}

/// Folds the names of ports into a list such as `mlx5_[0-7]:1`.
fn fold<'a>(ports: impl IntoIterator<Item = (&'a String, u32)>) -> String {
    let mut by_number = BTreeMap::<_, Vec<_>>::new();
    ports.into_iter().for_each(|(device, port)| by_number.entry(port).or_default().push(device));
    let mut lists = Vec::new();
    for (port, devices) in by_number {
        lists.extend(terms(&hostlist::fold(devices)).map(|term| format!("{term}:{port}")));
    }
    lists.join(", ")
}

/// Splits a hostlist at the commas that are outside its brackets.
fn terms(list: &str) -> impl Iterator<Item = &str> {
    let mut is_inside = false;
    list.split(move |c| {
        is_inside = (is_inside || c == '[') && c != ']';
        c == ',' && !is_inside
    })
}

fn names(rails: &[&Rail]) -> String {
    fold(rails.iter().map(|rail| (&rail.device, rail.port)))
}

/// Describes a rail's link, as in `RoCE, MTU 4096`.
pub fn link(rail: &Rail) -> String {
    let transport = match rail.transport {
        Transport::Infiniband => "InfiniBand",
        Transport::Roce => "RoCE",
        Transport::Iwarp => "iWARP",
        Transport::Efa => "EFA",
        Transport::OmniPath => "Omni-Path",
        Transport::Other => "other",
    };
    rail.mtu.map_or(transport.into(), |mtu| format!("{transport}, MTU {mtu}"))
}

/// Returns rows with the names of rails, their link and state, and why they count as rails.
pub fn taken(report: &Report) -> Vec<[String; 3]> {
    let state = |rail: &Rail| link(rail) + if rail.active { "" } else { ", not active" };
    let groups = group_by(report.rails(), |rail| (state(rail), &rail.why)).into_iter();
    groups.map(|((link, why), rails)| [names(&rails), link, why.clone()]).collect()
}

/// Returns rows with the names of rails, and why they count as rails.
pub fn reasons(report: &Report) -> Vec<[String; 2]> {
    let groups = group_by(report.rails(), |rail| &rail.why).into_iter();
    groups.map(|(why, rails)| [names(&rails), why.clone()]).collect()
}

/// Returns rows with the names of the other ports, and why they do not count as rails.
pub fn passed_over(report: &Report) -> Vec<[String; 2]> {
    let groups = group_by(&report.other_ports, |port| &port.why).into_iter();
    groups
        .map(|(why, ports)| [fold(ports.iter().map(|it| (&it.device, it.port))), why.clone()])
        .collect()
}

/// What NCCL or UCX would choose on this host.
pub struct Library<'a> {
    pub name: &'static str,
    /// Rows with the names of rails, and what the library would choose on those rails.
    pub choices: Vec<[String; 2]>,
    /// The settings behind the choices, in the order in which the library reads them.
    pub settings: Vec<&'a Setting>,
}

/// Returns the libraries that can use at least one of the rails.
pub fn libraries(report: &Report) -> Vec<Library<'_>> {
    let library = |name, of: fn(&Rail) -> Option<&Choice>| {
        let groups =
            group_by(report.rails(), |rail| of(rail).map(|it| choice(rail, it))).into_iter();
        let choices = groups.filter_map(|(choice, rails)| Some([names(&rails), choice?]));
        let chains = report.rails().iter().filter_map(of).flat_map(|choice| &choice.chain);
        let settings = group_by(chains, |&setting| setting).into_iter().map(|(setting, _)| setting);
        Library { name, choices: choices.collect(), settings: settings.collect() }
    };
    let both =
        [library("NCCL", |rail| rail.nccl.as_ref()), library("UCX", |rail| rail.ucx.as_ref())];
    both.into_iter().filter(|library| !library.choices.is_empty()).collect()
}

/// Shows the kind of GID and not its address, so that rails with the same choice can share a row.
fn choice(rail: &Rail, choice: &Choice) -> String {
    if !choice.used {
        return "not used".into();
    }
    let kind = match &choice.gid {
        None if rail.gids.is_some() => " (empty)".into(),
        Some(gid @ Gid { roce_version: Some(version), .. }) => {
            format!(" (v{version}, {})", gid.family())
        }
        _ => String::new(),
    };
    let parts = [
        Some(choice.gid_index.map_or("GID unknown".into(), |index| format!("GID {index}{kind}"))),
        choice.pkey.map(|pkey| format!("P_Key {:#06x}", pkey.key)),
        choice.mtu.map(|mtu| format!("MTU {mtu}")),
        choice.traffic_class.map(|class| format!("traffic class {class}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Returns the assignment, such as `NCCL_IB_TC=106`, and its file and line.
pub fn setting(setting: &Setting) -> [String; 2] {
    let Setting { name, value, file, line, in_effect, .. } = setting;
    let overridden = if *in_effect { "" } else { ", overridden" };
    [format!("{name}={value}"), format!("{file}:{line}{overridden}")]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_folded_name_has_its_port() {
        let ports = [("mlx5_0", 1), ("mlx5_1", 1), ("mlx5_4", 1), ("rxe0", 1), ("mlx4_0", 2)];
        let ports = ports.map(|(device, port)| (device.to_owned(), port));
        let folded = fold(ports.iter().map(|(device, port)| (device, *port)));
        assert_eq!(folded, "mlx5_[0-1,4]:1, rxe0:1, mlx4_0:2");
    }
}
