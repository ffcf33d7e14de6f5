//! Tests of what `cluster` says about the rails of peers.

mod addressing;

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::cluster::fixtures::{all_findings, node, tally};
use crate::cluster::view::Survey;
use crate::cluster::view::text::text;
use crate::report::rail::*;
use crate::report::{Code, Device, Finding, Fix, Report, Scope, Severity, Status};

/// Each address fills two entries of the GID table, one per RoCE version. `""` leaves two empty.
fn roce(unit: u32, addresses: &[&str], routes: &[&str]) -> Rail {
    let netdev = Some(format!("eth{unit}"));
    let mut gids = Vec::new();
    for (pair, text) in (0..).zip(["fe80::1/64"].iter().chain(addresses)) {
        let Some((address, length)) = text.split_once('/') else { continue };
        let address = address.parse().or_else(|_| format!("::ffff:{address}").parse()).unwrap();
        gids.extend([1, 2].map(|version| Gid {
            index: 2 * pair + u32::from(version) - 1,
            address,
            roce_version: Some(version),
            netdev: netdev.clone(),
            prefix_length: length.parse().ok(),
        }));
    }
    let rail = Rail {
        device: format!("mlx5_{unit}"),
        port: 1,
        transport: Transport::Roce,
        active: true,
        netdev,
        netdev_mtu: Some(9000),
        mtu: Some(4096),
        gids: Some(gids),
        routes: Some(routes.iter().map(|&route| route.into()).collect()),
        ..Rail::default()
    };
    let gid = rail.routable_gid().or(rail.gid(1)).cloned();
    let choice = Some(Choice { used: true, gid, ..Choice::default() });
    Rail { nccl: choice.clone(), ucx: choice, ..rail }
}

/// Gives a host two rails, each in its own isolated subnet.
fn flat(host: usize) -> Vec<Rail> {
    let rail = |n| roce(n, &[&format!("10.{n}.0.{host}/16")], &[&format!("10.{n}.0.0/16")]);
    vec![rail(0), rail(1)]
}

fn infiniband(prefix: &str, keys: &[u16]) -> Vec<Rail> {
    let address = format!("{prefix}:1:2:3:4").parse().unwrap();
    let gid = Gid { index: 0, address, roce_version: None, netdev: None, prefix_length: None };
    let pkeys: Vec<_> = (0..).zip(keys).map(|(index, &key)| PKey { index, key }).collect();
    let choice =
        |pkey: &PKey| Choice { gid: Some(gid.clone()), pkey: Some(*pkey), ..Choice::default() };
    vec![Rail {
        device: "mlx5_0".into(),
        port: 1,
        transport: Transport::Infiniband,
        active: true,
        nccl: pkeys.first().map(choice),
        ucx: pkeys.iter().find(|it| it.is_full_member()).or(pkeys.first()).map(choice),
        pkeys: Some(pkeys),
        ..Rail::default()
    }]
}

fn host(number: usize, rails: Vec<Rail>) -> Report {
    let mut report = node(&format!("n{number}"));
    let device = |(slot, rail): (usize, &Rail)| Device {
        name: rail.device.clone(),
        pci_address: Some(format!("0000:{slot:02x}:00.0")),
        ..report.devices[0].clone()
    };
    report.devices = rails.iter().enumerate().map(device).collect();
    Report { rails: Some(rails), ..report }
}

fn compare(hosts: impl IntoIterator<Item = Vec<Rail>>) -> Survey {
    tally((1..).zip(hosts).map(|(number, rails)| host(number, rails)).collect(), None, None)
}

/// Compares three hosts, of which n3 has `rail` as its second rail.
fn with_odd(rail: Rail) -> Survey {
    compare([flat(1), flat(2), vec![flat(3).remove(0), rail]])
}

fn odd(change: impl FnOnce(&mut Rail)) -> Survey {
    let mut rail = flat(3).remove(1);
    change(&mut rail);
    with_odd(rail)
}

fn said(survey: &Survey) -> Vec<String> {
    let findings = survey.faults.iter().flatten();
    let findings = findings.map(|it| format!("{} {}", it.finding.code, it.hosts.folded()));
    let differences = survey.groups.iter().flat_map(|group| {
        group.differences.iter().map(|it| format!("{} {}", it.setting, group.hosts.folded()))
    });
    let said: Vec<_> = findings.chain(differences).collect();
    assert_eq!(survey.status, if said.is_empty() { Status::Ok } else { Status::Warn });
    said
}

fn fix(survey: &Survey) -> &Fix {
    &all_findings(survey)[0].finding.fix
}

fn words(survey: &Survey) -> String {
    text(survey).split_whitespace().collect::<Vec<_>>().join(" ")
}

const NOTHING: [&str; 0] = [];

#[test]
fn a_healthy_class_is_a_few_lines_with_its_variables() {
    let survey = compare((1..=200).map(flat));
    let text = text(&survey);
    let end = "For jobs on n[1-200]:\n  NCCL_IB_GID_INDEX=3\n  NCCL_IB_HCA==mlx5_0:1,mlx5_1:1\n  \
               UCX_NET_DEVICES=mlx5_0:1,mlx5_1:1\n";
    assert!(text.ends_with(end) && text.lines().count() <= 13, "{text}");
    assert_eq!((said(&survey).len(), survey.groups.len()), (0, 1));
}

#[test]
fn routed_designs_are_healthy() {
    let designs: [fn(usize) -> Rail; 5] = [
        |n| roce(0, &[&format!("10.0.{}.{n}/24", n / 4)], &["10.0.0.0/16", "10.0.1.0/24"]),
        |n| roce(0, &[&format!("10.0.{n}.1/31")], &[&format!("10.0.{n}.0/31"), "10.0.0.0/8"]),
        |n| roce(0, &[&format!("10.{n}.0.1/32")], &["0.0.0.0/0"]),
        |n| roce(0, &[&format!("fd00:{n}::1/64")], &["fd00::/16", "fe80::/64"]),
        |_| roce(0, &[], &[]),
    ];
    for design in designs {
        assert_eq!(said(&compare((1..12).map(|n| vec![design(n)]))), NOTHING);
    }
    let routed = ["fec0:0:11:1", "fec0:0:12:2"].map(|prefix| infiniband(prefix, &[0xffff]));
    assert_eq!(said(&compare(routed)), NOTHING);
}

#[test]
fn what_is_unknown_or_down_is_no_difference() {
    let changes: [fn(&mut Rail); 5] = [
        |rail| (rail.mtu, rail.netdev_mtu) = (None, None),
        |rail| rail.netdev_mtu = Some(4200),
        |rail| (rail.gids, rail.ucx, rail.nccl) = (None, None, None),
        |rail| rail.routes = None,
        |rail| *rail = Rail { active: false, mtu: Some(1024), ..roce(1, &[], &[]) },
    ];
    for change in changes {
        assert_eq!(said(&odd(change)), NOTHING);
    }
}

#[test]
fn ports_that_are_no_rails_and_old_reports_make_no_difference() {
    let with_spare = |number, firmware: &str| {
        let mut report = host(number, flat(number));
        let (name, firmware) = ("mlx5_9".into(), Some(firmware.into()));
        report.devices.push(Device { name, firmware, ..report.devices[0].clone() });
        report.devices[0].ports[1].state = "active".into();
        report
    };
    let old = Report { rails: None, ..with_spare(4, "28.39.1002") };
    let survey =
        tally(vec![host(1, flat(1)), host(2, flat(2)), with_spare(3, "1"), old], None, None);
    assert_eq!(said(&survey), NOTHING);
    assert!(words(&survey).contains("on n[1-3]: NCCL_IB_GID_INDEX=3"));
    assert!(words(&survey).ends_with("? not known: the rails of n4"));
}

#[test]
fn firmware_is_no_drift_where_the_class_states_its_least() {
    for (least, expected) in [(None, vec!["MT4129 firmware n3"]), (Some("28.1"), vec![])] {
        let mut hosts: Vec<_> = (1..=3).map(|n| host(n, flat(n))).collect();
        hosts[2].devices[0].firmware = Some("28.43.1".into());
        hosts.iter_mut().for_each(|it| it.class_min_firmware = least.map(String::from));
        assert_eq!(said(&tally(hosts, None, None)), expected);
    }
}

#[test]
fn the_one_end_that_ucx_would_not_connect_is_named() {
    let version_1 = |rail: &mut Rail| rail.ucx.as_mut().unwrap().gid = rail.gid(2).cloned();
    let cases = [
        (with_odd(roce(1, &["10.7.0.3/16"], &["10.7.0.0/16"])), "no route to 10.1.0.1 of n1"),
        (with_odd(roce(1, &["10.7.0.3/16"], &["0.0.0.0/0"])), "leads here from 2 of 2 peers"),
        (with_odd(roce(1, &["10.1.0.3/32"], &["::/0"])), "no route leads to 2 of 2 peers"),
        (with_odd(roce(1, &["fd00::3/64"], &["::/0"])), "of IPv6 here; 2 peers have"),
        (with_odd(roce(1, &[], &[])), "a link-local GID here"),
        (odd(version_1), "a RoCE v1 GID here"),
        (odd(|rail| rail.transport = Transport::Infiniband), "the transport infiniband here"),
    ];
    for (survey, expected) in cases {
        assert_eq!(said(&survey), ["rails_unreachable n3"]);
        assert_eq!(survey.faults[0][0].finding.device.as_deref(), Some("mlx5_1"));
        assert!(words(&survey).contains(expected), "{}", text(&survey));
        assert!(text(&survey).starts_with("3 hosts: WARN (3 ok, 1 unlike peers)"));
    }
}

#[test]
fn hosts_that_are_unreachable_for_different_reasons_each_have_their_finding() {
    let with = |number, rail| vec![flat(number).remove(0), rail];
    let (link_local, ipv6) = (|| roce(1, &[], &[]), roce(1, &["fd00::3/64"], &["::/0"]));
    let odd = [with(4, link_local()), with(5, link_local()), with(6, ipv6)];
    let survey = compare((1..=3).map(flat).chain(odd));
    assert_eq!(said(&survey), ["rails_unreachable n[4-5]", "rails_unreachable n6"]);
}

#[test]
fn of_two_leaves_without_a_route_the_smaller_is_named() {
    let on =
        |leaf, n| vec![roce(0, &[&format!("fd0{leaf}::a{n}/64")], &[&format!("fd0{leaf}::/64")])];
    let survey = compare((1..=50).map(|n| on(u8::from(n > 30), n)));
    assert_eq!(said(&survey), ["rails_unreachable n[31-50]"]);
    assert_eq!(said(&compare([on(0, 1), on(1, 2)])), ["rails_unreachable n[1-2]"]);
}

#[test]
fn partitions_and_subnets_are_compared_on_infiniband() {
    const DEFAULT: &str = "fe80:0:0:0";
    type Keys = &'static [u16];
    let cases: [(Keys, &str, Keys, &[&str]); 8] = [
        (&[0xffff], DEFAULT, &[0x7fff], &[]),
        (&[0xffff], DEFAULT, &[0xffff, 0x8002], &[]),
        (&[0x7fff], DEFAULT, &[0xffff], &["rails_unreachable n[1-2]"]),
        (&[0x8001], DEFAULT, &[0x8002], &["rails_unreachable n3"]),
        (&[0xffff], "fec0:0:0:1", &[0xffff], &["rails_unreachable n3"]),
        (&[0xffff], "fec0:0:9:1", &[0xffff], &["rails_unreachable n3"]),
        (&[0xffff, 0x8002], DEFAULT, &[0xffff], &["pkey_unlike_peers n3"]),
        (&[0x8001, 0x7fff], DEFAULT, &[0x7fff, 0x8001], &["pkey_unlike_peers n3"]),
    ];
    for (usual, prefix, keys, expected) in cases {
        let usual = || infiniband(DEFAULT, usual);
        assert_eq!(said(&compare([usual(), usual(), infiniband(prefix, keys)])), expected);
    }
    let mut told = infiniband(DEFAULT, &[0xffff, 0x8002]);
    let untold = told.clone();
    told[0].nccl.as_mut().unwrap().pkey = Some(PKey { index: 1, key: 0x8002 });
    let survey = compare([told.clone(), untold, told]);
    assert_eq!(said(&survey), ["pkey_unlike_peers n2"]);
    assert!(words(&survey).contains("No NCCL_IB_GID_INDEX: InfiniBand needs none."));
}

fn narrow(host: usize) -> Vec<Rail> {
    let narrow = |rail| Rail { mtu: Some(1024), netdev_mtu: Some(1500), ..rail };
    flat(host).into_iter().map(narrow).collect()
}

#[test]
fn an_mtu_comes_with_the_commands_for_the_odd_host() {
    let survey = compare([narrow(1), flat(2), flat(3)]);
    assert_eq!(said(&survey), ["mtu_unlike_peers n1"]);
    assert_eq!(fix(&survey).restart, ["ip link set eth0 mtu 9000", "ip link set eth1 mtu 9000"]);
    let summary = "mlx5_0, mlx5_1: the RDMA MTU is 1024 (interface 1500); 2 peers have 4096";
    assert!(words(&survey).contains(summary), "{}", text(&survey));

    for (pair, low) in [([narrow(1), flat(2)], "n1"), ([flat(1), narrow(2)], "n2")] {
        let survey = compare(pair);
        assert_eq!(said(&survey), [format!("mtu_unlike_peers {low}")]);
        assert!(words(&survey).contains("no majority") && fix(&survey).restart.len() == 2);
    }

    let survey = compare([narrow(1), narrow(2), flat(3)]);
    assert_eq!(fix(&survey).restart[0], "ip link set eth0 mtu 1500");

    let vlan = odd(|rail| (rail.mtu, rail.netdev) = (Some(1024), Some("a b;".into())));
    assert_eq!(fix(&vlan).restart, ["ip link set 'a b;' mtu 9000", "ip link set eth1 mtu 9000"]);
}

#[test]
fn a_mended_host_is_not_told_to_follow_peers_that_call_their_own_mtu_wrong() {
    let unmended = |number| {
        let mut report = host(number, vec![flat(number).remove(0), narrow(number).remove(1)]);
        let own = Finding {
            severity: Severity::Warn,
            scope: Scope::Node,
            ..Finding::new(Code::MtuDiffers, "It is low.")
        };
        (report.status, report.findings) =
            (Status::Warn, vec![own.for_device("mlx5_1").for_port(1)]);
        report
    };
    let survey = tally(vec![unmended(1), unmended(2), host(3, flat(3))], None, None);
    assert_eq!(said(&survey), ["mtu_differs n[1-2]"]);
}

#[test]
fn a_fixed_index_that_ipv6_has_taken_is_unreachable_and_has_its_fix() {
    let mut rail = roce(1, &["fd00::3/64", "10.1.0.3/16"], &["10.1.0.0/16"]);
    let fixed = Some(Choice { gid: rail.gid(3).cloned(), ..Choice::default() });
    (rail.nccl, rail.ucx) = (fixed.clone(), fixed);
    let survey = with_odd(rail);
    assert_eq!(said(&survey), ["gid_index_unlike_peers n3", "rails_unreachable n3"]);
    assert_eq!(fix(&survey).restart.len(), 4);
}

#[test]
fn a_gid_index_comes_with_commands_only_where_they_restore_everything() {
    let (own, subnet) = ("10.1.0.3/16", "10.1.0.0/16");
    let cases: [(&[&str], &[&str], &[&str]); 5] = [
        (&["", own], &[subnet, "fe80::/64"], &["del 10.1.0.3/16", "add 10.1.0.3/16"]),
        (
            &["fd00::3/64", own],
            &[subnet, "fd00::/64"],
            &["del 10.1.0.3/16", "del fd00::3/64", "add 10.1.0.3/16", "add fd00::3/64"],
        ),
        (&["", own], &[subnet, "10.0.0.0/8"], &[]),
        (&["", own, "10.1.0.33/16"], &[subnet], &[]),
        (&["fd00::3/", own], &[subnet], &[]),
    ];
    for (addresses, routes, steps) in cases {
        let survey = with_odd(roce(1, addresses, routes));
        assert_eq!(said(&survey), ["gid_index_unlike_peers n3"]);
        let commands: Vec<_> = steps.iter().map(|it| format!("ip address {it} dev eth1")).collect();
        assert_eq!(fix(&survey).restart, commands);
        let why = "No NCCL_IB_GID_INDEX: some rails have the address at 3, but there is the \
                   address at 5 on mlx5_1 of n3.";
        assert!(words(&survey).contains(why), "{}", text(&survey));
    }
}

#[test]
fn an_index_that_differs_between_rails_alike_on_all_hosts_only_rules_out_the_variable() {
    let rails =
        |n| vec![flat(n).remove(0), roce(1, &["", &format!("10.1.0.{n}/16")], &["10.1.0.0/16"])];
    let survey = compare([rails(1), rails(2)]);
    assert_eq!(said(&survey), NOTHING);
    assert_eq!(survey.libraries[0].variables["NCCL_IB_GID_INDEX"].value, None);
}

#[test]
fn rails_under_other_names_are_shown_and_still_compared_in_pci_order() {
    for names in [["rocep9s0", "rocep10s0"], ["mlx5_1", "mlx5_2"]] {
        let renamed = |rails: Vec<Rail>| {
            rails
                .into_iter()
                .zip(names)
                .map(|(it, name)| Rail { device: name.into(), ..it })
                .collect()
        };
        let survey = compare([flat(1), flat(2), renamed(flat(3))]);
        assert_eq!(said(&survey), ["rail names n3"]);
        assert!(words(&survey).contains("No UCX_NET_DEVICES: the rails have other names on n3."));
        let survey = compare([flat(1), flat(2), renamed(narrow(3))]);
        assert_eq!(said(&survey), ["mtu_unlike_peers n3", "rail names n3"]);
    }
}

#[test]
fn a_missing_rail_does_not_shift_the_others() {
    let survey = compare([flat(1), flat(2), flat(3).split_off(1)]);
    assert_eq!(said(&survey), ["active ports n3", "devices n3", "rail names n3"]);
}

#[test]
fn efa_has_neither_names_nor_variables() {
    let efa = |name: &str| {
        vec![Rail { device: name.into(), port: 1, transport: Transport::Efa, ..Rail::default() }]
    };
    let survey = compare([efa("rdmap16s27"), efa("rdmap0s6")]);
    assert_eq!((said(&survey).len(), survey.libraries.len()), (0, 0));
}

#[test]
fn classes_are_compared_apart_and_a_name_never_becomes_a_command() {
    let mut hosts = vec![host(1, flat(1)), host(2, flat(2)), host(3, narrow(3))];
    hosts[2].class = Some("old".into());
    hosts[2].rails.as_mut().unwrap()[0].device = "$(reboot)".into();
    let survey = tally(hosts, None, None);
    assert_eq!((said(&survey).len(), survey.libraries.len()), (0, 2));
    assert!(survey.libraries[1].variables["UCX_NET_DEVICES"].value.is_none());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::with_cases(200) })]

    /// Checks the result against UCX's rule, applied to every pair of hosts.
    #[test]
    fn each_broken_pair_has_a_named_host_and_no_other_host_is_named(
        hosts in prop::collection::vec(
            (0..8_u8, prop::option::weighted(0.9, prop::collection::vec((0..8_u8, 28..=32_u8), 0..4))),
            1..14,
        ),
    ) {
        let reaches = |from: usize, to: usize| {
            let covers = |&(net, length): &(u8, u8)| (net ^ hosts[to].0) >> (32 - length) == 0;
            from == to || hosts[from].1.as_ref().is_none_or(|routes| routes.iter().any(covers))
        };
        let survey = compare(hosts.iter().map(|(address, routes)| {
            let route = |(net, length): &(u8, u8)| format!("10.0.0.{net}/{length}");
            let routes = routes.as_ref().map(|routes| routes.iter().map(route).collect());
            vec![Rail { routes, ..roce(0, &[&format!("10.0.0.{address}/32")], &[]) }]
        }));
        let named = survey.faults.iter().flatten().filter(|it| it.finding.code == Code::RailsUnreachable);
        let named = named.flat_map(|it| &it.hosts.0);
        let named: BTreeSet<usize> = named.map(|it| it[1..].parse::<usize>().unwrap() - 1).collect();
        for one in 0..hosts.len() {
            let mut broken = (0..hosts.len()).filter(|&it| !reaches(one, it) || !reaches(it, one));
            if named.contains(&one) {
                prop_assert!(broken.next().is_some());
            } else {
                prop_assert!(broken.all(|other| named.contains(&other)));
            }
        }
    }
}
