//! Two RoCE rails in one subnet, under each kind of ARP settings.

use rdma_health_probes::network::arp::{Interface, SAVED_FILE, Settings, SharedAddress, Subnets};

use super::*;
use crate::report::{Code, Finding};

/// eth0 and eth1 with the kernel's defaults. The route to the subnet leaves by eth0.
fn defaults() -> Subnets {
    let interface = |number: u8| Interface {
        name: format!("eth{number}"),
        mac: Some([2, 0, 0, 0, 0, number]),
        does_arp: true,
        ..Interface::default()
    };
    let address = |number: u8| SharedAddress {
        interface: number.into(),
        ip: [10, 0, 0, number + 1].into(),
        prefix_length: 24,
        route_back: Some(vec![0]),
    };
    let interfaces = [(0, interface(0)), (1, interface(1))].into();
    Subnets { all: Settings::default(), interfaces, addresses: vec![address(0), address(1)] }
}

pub fn strict() -> Subnets {
    Subnets { all: Settings { rp_filter: 1, ..Settings::default() }, ..defaults() }
}

/// What a bundle of such a host holds.
pub fn files(subnets: &Subnets) -> Vec<(String, String)> {
    let mut files = vec![(format!("/sys/{SAVED_FILE}"), serde_json::to_string(subnets).unwrap())];
    for (number, interface) in &subnets.interfaces {
        let gid = format!("0000:0000:0000:0000:0000:ffff:0a00:000{}", number + 1);
        let port = [
            ("link_layer", "Ethernet"),
            ("gids/0", &gid),
            ("gid_attrs/types/0", "RoCE v2"),
            ("gid_attrs/ndevs/0", &interface.name),
        ];
        files.extend(port.map(|(file, text)| {
            (format!("/sys/class/infiniband/mlx5_{number}/ports/1/{file}"), format!("{text}\n"))
        }));
    }
    files
}

fn rig_of(files: &[(String, String)], config: &str) -> Rig {
    Rig::new(&Vec::from_iter(files.iter().map(|(name, text)| (&**name, &**text))), config)
}

pub fn rig(subnets: &Subnets) -> Rig {
    rig_of(&files(subnets), "")
}

fn finding(subnets: &Subnets) -> Option<Finding> {
    rig(subnets)
        .ask(None, None)
        .report
        .findings
        .into_iter()
        .find(|it| it.code == Code::ArpAmbiguous)
}

/// The settings are in the order arp_ignore, arp_announce, arp_filter and rp_filter.
fn with(all: [i32; 4], each: [i32; 4]) -> Subnets {
    let settings = |[arp_ignore, arp_announce, arp_filter, rp_filter]: [i32; 4]| Settings {
        arp_ignore,
        arp_announce,
        arp_filter,
        rp_filter,
    };
    let mut subnets = Subnets { all: settings(all), ..defaults() };
    subnets.interfaces.values_mut().for_each(|it| it.settings = settings(each));
    subnets
}

fn changed(mut subnets: Subnets, change: impl FnOnce(&mut Subnets, &mut Interface)) -> Subnets {
    let mut second = subnets.interfaces[&1].clone();
    change(&mut subnets, &mut second);
    subnets.interfaces.insert(1, second);
    subnets
}

fn by_source(subnets: Subnets) -> Subnets {
    changed(subnets, |it, _| it.addresses[1].route_back = Some(vec![1]))
}

#[test]
fn a_rail_that_does_not_answer_warns_and_one_that_may_lose_the_race_informs() {
    let multipath = |it: &mut Subnets, _: &mut _| it.addresses[1].route_back = Some(vec![0, 1]);
    for (case, subnets, expected) in [
        ("the defaults", defaults(), "info"),
        ("strict", strict(), "warn"),
        ("strict, with arp_ignore", with([1, 0, 0, 0], [0, 0, 0, 1]), "warn"),
        ("arp_filter of all", with([1, 0, 1, 0], [0; 4]), "warn"),
        ("loose over strict", with([0, 0, 0, 1], [1, 0, 0, 2]), "none"),
        ("arp_ignore 3 of all over 1", with([3, 0, 0, 0], [1, 0, 0, 0]), "info"),
        ("OCI's hosts", with([2, 1, 0, 2], [0; 4]), "none"),
        ("OCI's pods", by_source(with([0; 4], [1, 2, 1, 0])), "none"),
        ("strict, with rules by source", by_source(strict()), "none"),
        ("strict, with a route by both", changed(with([1, 0, 0, 1], [0; 4]), multipath), "none"),
        ("a VRF", changed(strict(), |_, second| second.master = Some(9)), "none"),
        ("no link", changed(strict(), |_, second| second.does_arp = false), "none"),
        ("a /32", changed(strict(), |it, _| it.addresses[1].prefix_length = 32), "none"),
    ] {
        assert_eq!(finding(&subnets).as_ref().map_or("none", Finding::grade), expected, "{case}");
    }
}

#[test]
fn an_interface_that_is_no_rail_can_take_the_route() {
    let rig = rig_of(&files(&strict()), "rails = ['mlx5_1']");
    assert_eq!(rig.verdict(), "warn, arp_ambiguous node");
}

#[test]
fn settings_that_cannot_be_read_are_unknown() {
    let mut files = files(&strict());
    files[0].1.truncate(20);
    assert_eq!(rig_of(&files, "").verdict(), "unknown, source_unreadable node");
}

#[test]
fn the_fix_cures_every_mix_of_settings() {
    let values = || itertools::iproduct!([0, 1, 3], [0, 1], 0..3).map(|(a, b, c)| [a, 0, b, c]);
    let mut rig = rig(&changed(defaults(), |_, second| second.name = "eth1.7".into()));
    for (all, each) in itertools::iproduct!(values(), values()) {
        let mut subnets = changed(with(all, each), |_, second| second.name = "eth1.7".into());
        let mut fix = |subnets: &Subnets| {
            rig.observation.facts.hardware.interfaces.shared.known = subnets.clone();
            rig.ask(None, None).report.findings.into_iter().find(|it| it.code == Code::ArpAmbiguous)
        };
        let Some(found) = fix(&subnets) else { continue };
        for word in shlex::split(&found.fix.commands[0]).unwrap() {
            let Some(key) = word.strip_prefix("net/ipv4/conf/") else { continue };
            let [name, setting, value] = *Vec::from_iter(key.split(['/', '='])) else {
                panic!("{key}")
            };
            let interface = subnets.interfaces.values_mut().find(|it| it.name == name);
            let settings = interface.map_or(&mut subnets.all, |it| &mut it.settings);
            *match setting {
                "arp_ignore" => &mut settings.arp_ignore,
                "arp_announce" => &mut settings.arp_announce,
                "arp_filter" => &mut settings.arp_filter,
                _ => &mut settings.rp_filter,
            } = value.parse().unwrap();
        }
        assert_eq!(fix(&subnets), None, "{all:?} {each:?}");
    }
}
