//! Addresses that two hosts have, and rails that are in each other's subnets.

use super::*;

fn on(unit: u32, address: &str) -> Rail {
    let subnet = address.parse::<ipnet::IpNet>().unwrap().trunc().to_string();
    roce(unit, &[address], &[&subnet])
}

fn swapped(host: usize) -> Vec<Rail> {
    vec![on(0, &format!("10.1.0.{host}/16")), on(1, &format!("10.0.0.{host}/16"))]
}

#[test]
fn both_holders_of_an_address_are_named_in_one_finding_without_commands() {
    let other = OtherAddress {
        address: [10, 1, 0, 1].into(),
        prefix_length: Some(16),
        netdev: "eno1".into(),
    };
    for (rail, cure) in [
        (on(1, "10.1.0.1/16"), "give each other one its own"),
        (roce(1, &["10.1.0.3/16", "10.1.0.1/16"], &["10.1.0.0/16"]), "del 10.1.0.1/16 dev eth1`"),
        (
            Rail { other_addresses: vec![other], ..on(1, "10.1.0.3/16") },
            "del 10.1.0.1/16 dev eno1`",
        ),
    ] {
        let survey = with_odd(rail);
        assert_eq!(said(&survey), ["address_duplicate n[1,3]"]);
        assert!(fix(&survey).summary.contains(cure) && fix(&survey).commands.is_empty(), "{cure}");
    }
}

#[test]
fn a_duplicate_on_another_rail_of_a_shared_subnet_is_found() {
    let rails =
        |[a, b]: [u32; 2]| vec![on(0, &format!("10.0.0.{a}/24")), on(1, &format!("10.0.0.{b}/24"))];
    assert_eq!(said(&compare([[1, 2], [3, 4], [5, 1]].map(rails))), ["address_duplicate n[1,3]"]);
    // Isolated rails may reuse a subnet, with the same numbers for a host or with others.
    assert_eq!(said(&compare([[1, 1], [2, 2], [3, 3]].map(rails))), NOTHING);
    assert_eq!(said(&compare([[1, 2], [2, 3], [3, 1]].map(rails))), NOTHING);
}

#[test]
fn one_host_twice_and_separate_clusters_are_no_duplicates() {
    let said_of = |change: fn(usize, &mut Report)| {
        let mut reports = Vec::from_iter((0..6).map(|at| host(at + 1, flat(at % 3 + 1))));
        reports.iter_mut().enumerate().for_each(|(at, report)| change(at, report));
        said(&tally(reports, None, None)).len()
    };
    assert_eq!(said_of(|_, _| ()), 6);
    assert_eq!(said_of(|at, it| it.host = format!("n{}", at % 3)), 0);
    assert_eq!(said_of(|at, it| it.devices[0].node_guid = Some(format!("a:{}", at % 3))), 0);
    assert_eq!(said_of(|_, it| it.devices[0].node_guid = Some("0000:0000".into())), 6);
    assert_eq!(said_of(|at, it| it.cluster = Some(format!("c{}", at / 3))), 0);
    assert_eq!(said_of(|at, it| it.class = Some(format!("c{}", at / 3))), 0);
    assert_eq!(said_of(|_, it| it.cluster = None), 0);
}

#[test]
fn an_address_that_every_host_has_is_one_short_finding() {
    let survey = compare((0..10_000).map(|_| vec![on(0, "10.0.0.1/16")]));
    assert_eq!(said(&survey), ["address_duplicate n[1-10000]"]);
    assert!(all_findings(&survey)[0].finding.summary.contains("9996 more ports"));
}

#[test]
fn each_swapped_host_gets_its_own_commands_and_no_other_finding() {
    let survey = compare([flat(1), swapped(2), flat(3), swapped(4), flat(5)]);
    assert_eq!(said(&survey), ["rails_swapped n2", "rails_swapped n4"]);
    assert_eq!(
        fix(&survey).restart,
        [
            "ip address del 10.1.0.2/16 dev eth0",
            "ip address del 10.0.0.2/16 dev eth1",
            "ip address add 10.1.0.2/16 dev eth1",
            "ip address add 10.0.0.2/16 dev eth0",
        ]
    );
    let tied = compare([flat(1), swapped(2)]);
    assert!(words(&tied).contains("There is no majority") && fix(&tied).restart.is_empty());
}

#[test]
fn a_swap_that_routes_carry_only_informs() {
    let routed = |mut rails: Vec<Rail>| {
        rails.iter_mut().for_each(|rail| rail.routes = Some(vec!["10.0.0.0/8".into()]));
        rails
    };
    let survey = compare([flat(1), flat(2), swapped(3)].map(routed));
    let finding = &all_findings(&survey)[0].finding;
    assert_eq!((survey.status, finding.code.known()), (Status::Ok, Some(Code::RailsSwapped)));
    assert!(finding.fix.restart.is_empty(), "the commands would remove the route");
}

#[test]
fn infiniband_ports_with_each_others_prefixes_are_crossed_cables() {
    let rails = |prefixes: [&str; 2]| {
        let [first, second] = prefixes.map(|prefix| infiniband(prefix, &[0xffff]).remove(0));
        vec![first, Rail { device: "mlx5_1".into(), ..second }]
    };
    let [a, b] = ["fe80:0:0:1", "fe80:0:0:2"];
    let survey = compare([[a, b], [b, a], [a, b]].map(rails));
    assert_eq!(said(&survey), ["rails_swapped n2"]);
    assert_eq!(fix(&survey).summary, "Exchange the cables of mlx5_0 and mlx5_1.");
}
