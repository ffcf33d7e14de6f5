//! Rails in words, for the text and the page. Ports that are alike are said once.

use std::collections::BTreeMap;

use crate::report::Report;
use crate::report::rail::{Choice, Rail, Setting, Transport};
use crate::units::hostlist;

/// The items that share a key, in the order in which the keys first come.
pub fn alike<T, K: PartialEq>(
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

/// `mlx5_[0-7]:1`.
fn fold<'a>(ports: impl IntoIterator<Item = (&'a String, u32)>) -> String {
    let mut by_number = BTreeMap::<_, Vec<_>>::new();
    ports.into_iter().for_each(|(device, port)| by_number.entry(port).or_default().push(device));
    let mut lists = Vec::new();
    for (port, devices) in by_number {
        lists.extend(terms(&hostlist::fold(devices)).map(|term| format!("{term}:{port}")));
    }
    lists.join(", ")
}

/// The parts of a hostlist between the commas that are outside its brackets.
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

/// `RoCE, MTU 4096`.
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

/// The ports, their link and state, and why they are rails.
pub fn taken(report: &Report) -> Vec<[String; 3]> {
    let state = |rail: &Rail| link(rail) + if rail.active { "" } else { ", not active" };
    let groups = alike(report.rails(), |rail| (state(rail), &rail.why)).into_iter();
    groups.map(|((link, why), rails)| [names(&rails), link, why.clone()]).collect()
}

/// The ports, and why they are rails.
pub fn reasons(report: &Report) -> Vec<[String; 2]> {
    let groups = alike(report.rails(), |rail| &rail.why).into_iter();
    groups.map(|(why, rails)| [names(&rails), why.clone()]).collect()
}

/// The ports, and why they are no rails.
pub fn passed_over(report: &Report) -> Vec<[String; 2]> {
    let groups = alike(&report.other_ports, |port| &port.why).into_iter();
    groups
        .map(|(why, ports)| [fold(ports.iter().map(|it| (&it.device, it.port))), why.clone()])
        .collect()
}

/// What one library would do.
pub struct Library<'a> {
    pub name: &'static str,
    /// Rails, and the choice on each of them.
    pub choices: Vec<[String; 2]>,
    /// In the order in which they are read.
    pub settings: Vec<&'a Setting>,
}

/// Those that can use any of the rails.
pub fn libraries(report: &Report) -> Vec<Library<'_>> {
    let library = |name, of: fn(&Rail) -> Option<&Choice>| {
        let groups = alike(report.rails(), |rail| of(rail).map(|it| choice(rail, it))).into_iter();
        let choices = groups.filter_map(|(choice, rails)| Some([names(&rails), choice?]));
        let chains = report.rails().iter().filter_map(of).flat_map(|choice| &choice.chain);
        let settings = alike(chains, |&setting| setting).into_iter().map(|(setting, _)| setting);
        Library { name, choices: choices.collect(), settings: settings.collect() }
    };
    let both =
        [library("NCCL", |rail| rail.nccl.as_ref()), library("UCX", |rail| rail.ucx.as_ref())];
    both.into_iter().filter(|library| !library.choices.is_empty()).collect()
}

/// The kind of a GID stands for its address, which no two rails share.
fn choice(rail: &Rail, choice: &Choice) -> String {
    if !choice.used {
        return "not used".into();
    }
    let kind = match &choice.gid {
        None if rail.gids.is_some() => " (empty)".into(),
        None => String::new(),
        Some(gid) => gid.roce_version.map_or(String::new(), |version| {
            let ipv6 = if gid.is_link_local() { "link-local" } else { "IPv6" };
            format!(" (v{version}, {})", if gid.is_ipv4() { "IPv4" } else { ipv6 })
        }),
    };
    let parts = [
        Some(choice.gid_index.map_or("GID unknown".into(), |index| format!("GID {index}{kind}"))),
        choice.pkey.map(|pkey| format!("P_Key {:#06x}", pkey.key)),
        choice.mtu.map(|mtu| format!("MTU {mtu}")),
        choice.traffic_class.map(|class| format!("traffic class {class}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// `NCCL_IB_TC=106`, and where that is set.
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
