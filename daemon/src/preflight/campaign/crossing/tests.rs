use std::collections::HashMap;
use std::net::Ipv4Addr;

use rdma_health_probes::verbs::traffic::{MAX_LINKS, Stage, TransferError};

use crate::preflight::campaign::tests::world::{Port, World, all_blamed, blamed, shown};
use crate::preflight::campaign::{Attempt, Campaign, Scope};
use crate::preflight::results::{Blame, CrossRail, JobPort, Library, Pairing, Run};
use crate::report::{SettingEdit, Status};

const CODE: &str = "rails_isolated";

/// Each port has a route to its own rail, and to the others if `is_routed` says so.
fn world(hosts: u32, rails: u32, pairing: Pairing, is_routed: impl Fn(Port) -> bool) -> World {
    let mut world = World::new(hosts, rails);
    for rank in 0..hosts {
        for (number, port) in (0..).zip(world.ports(rank as usize)) {
            let length = if is_routed((rank, number)) { 8 } else { 16 };
            port.routes = Some(vec![(Ipv4Addr::new(10, number as u8, 0, 0).into(), length)]);
            (port.pairing, port.library) = (pairing, Library::Nccl);
        }
    }
    world
}

/// Returns the run, and how many links each wave across the rails had. Every rail is healthy.
fn run(
    world: &World,
    asked: CrossRail,
    mut crosses: impl FnMut([Port; 2]) -> bool,
) -> (Run, Vec<usize>) {
    let mut campaign =
        Campaign::new(world.ranks.clone(), Scope { cross_rail: asked, ..Scope::default() });
    while let Some(wave) = campaign.next_wave() {
        for link in wave.links {
            campaign.record_attempt(link, Attempt::default());
        }
    }
    let mut waves = Vec::new();
    while let Some(wave) = campaign.next_crossing_wave() {
        let mut load = HashMap::<u32, usize>::new();
        for &(from, to) in &wave.pairs {
            let ports = [from, to].map(|end| {
                *load.entry(end).or_default() += 1;
                let network =
                    |port: &JobPort| port.route.as_ref().unwrap().gid.address.octets()[13];
                (campaign.end(end).rank, network(&campaign.end(end).port).into())
            });
            assert!(ports[0].0 != ports[1].0 && ports[0].1 != ports[1].1);
            let error = (!crosses(ports)).then_some((Stage::Small, TransferError::Silence));
            campaign.record_crossing(
                (from, to),
                &Attempt { sending: [error, None], ..Attempt::default() },
            );
        }
        assert!(load.values().all(|&links| links <= MAX_LINKS));
        waves.push(wave.pairs.len());
    }
    (campaign.conclude(&[], None, None), waves)
}

#[test]
fn rails_without_routes_are_a_note_that_costs_no_traffic() {
    let (run, waves) =
        run(&world(4, 8, Pairing::PrefersRail, |_| false), CrossRail::Auto, |_| false);
    assert_eq!((run.status, waves, run.findings.len()), (Status::Ok, vec![], 1));
    let edit = SettingEdit::StayOnRails { name: "NCCL_CROSS_NIC", value: "0" };
    assert_eq!(run.findings[0].finding.fix.edit, Some(edit));
}

#[test]
fn a_job_that_stays_on_its_rails_tests_and_says_nothing() {
    for (pairing, asked, is_routed) in [
        (Pairing::SameRail, CrossRail::Auto, true),
        (Pairing::AnyRail, CrossRail::No, true),
        (Pairing::ByRoute, CrossRail::Auto, false),
        (Pairing::BySubnet(None), CrossRail::Auto, true),
    ] {
        let (run, waves) = run(&world(4, 2, pairing, |_| is_routed), asked, |_| false);
        assert!(waves.is_empty() && run.findings.is_empty(), "{pairing:?}");
    }
}

#[test]
fn isolated_rails_fail_only_a_job_that_will_cross_them_and_exclude_no_host() {
    for (hosts, rails) in [(2, 2), (3, 8), (4, 2), (100, 8)] {
        for (pairing, asked, status, count) in [
            (Pairing::PrefersRail, CrossRail::Auto, Status::Ok, 1),
            (Pairing::AnyRail, CrossRail::Auto, Status::Fail, 2),
            (Pairing::SameRail, CrossRail::Yes, Status::Fail, 2),
        ] {
            let (run, waves) = run(&world(hosts, rails, pairing, |_| true), asked, |_| false);
            assert_eq!((run.status, waves.len(), run.findings.len()), (status, count, 1));
            assert!(run.findings[0].finding.code.to_string() == CODE && run.bad_hosts.is_empty());
        }
    }
}

#[test]
fn rails_that_cross_without_routes_pass_and_so_do_links_that_fail_once() {
    let mut tries = 0;
    let flaky = |_| {
        tries += 1;
        tries > 5
    };
    let (run, _) = run(&world(6, 4, Pairing::AnyRail, |_| false), CrossRail::Auto, flaky);
    assert!(run.findings.is_empty() && run.crossings.passed >= 24 && run.crossings.failed == 0);
}

#[test]
fn two_planes_are_isolation_and_no_hosts_fault() {
    for hosts in [2, 4, 9, 200] {
        let world = world(hosts, 8, Pairing::PrefersRail, |_| true);
        let (run, _) = run(&world, CrossRail::Auto, |[a, b]| a.1 / 4 == b.1 / 4);
        assert_eq!((run.status, run.findings.len()), (Status::Ok, 1), "{hosts}");
    }
}

#[test]
fn a_host_that_cannot_cross_where_others_do_is_blamed() {
    for (hosts, rails) in [(3, 2), (4, 2), (4, 8), (5, 3), (40, 8)] {
        for (pairing, status, bad_hosts) in [
            (Pairing::PrefersRail, Status::Warn, vec![]),
            (Pairing::AnyRail, Status::Fail, vec!["n00001".to_owned()]),
        ] {
            for blame in [Blame::Port, Blame::Node] {
                let is_sound = |port: Port| port.0 != 1 || (blame == Blame::Port && port.1 != 1);
                let world = world(hosts, rails, pairing, is_sound);
                let (run, _) =
                    run(&world, CrossRail::Auto, |ports| ports.into_iter().all(is_sound));
                assert_eq!(
                    all_blamed(&run),
                    shown([blamed(CODE, (1, 1), blame)]),
                    "{hosts} {rails}"
                );
                assert_eq!((run.status, &run.bad_hosts), (status, &bad_hosts));
            }
        }
    }
}

#[test]
fn among_10_000_hosts_a_rack_is_blamed_with_one_link_for_each_port() {
    let is_sound = |port: Port| !(5000..5032).contains(&port.0);
    let world = world(10_000, 8, Pairing::AnyRail, |_| true);
    let (run, waves) = run(&world, CrossRail::Auto, |ports| ports.into_iter().all(is_sound));
    assert_eq!(
        all_blamed(&run),
        shown((5000..5032).map(|rank| blamed(CODE, (rank, 0), Blame::Node)))
    );
    assert_eq!((waves.len(), waves[0]), (2, 80_000));
}

#[test]
fn a_host_that_lacks_a_rail_makes_the_library_cross() {
    for (lacking, crosses, status) in
        [(0, false, Status::Fail), (2, false, Status::Warn), (0, true, Status::Warn)]
    {
        let mut world = world(4, 3, Pairing::SameRail, |_| false);
        world.ports(1).remove(lacking);
        let (run, _) = run(&world, CrossRail::Auto, |_| crosses);
        let found = run.findings.iter().filter(|it| it.finding.code.to_string() == CODE);
        let hosts = Vec::from_iter(found.flat_map(|it| it.hosts.clone()));
        assert_eq!(
            (run.status, hosts),
            (status, Vec::from_iter((!crosses).then(|| "n00001".to_owned())))
        );
    }
}

#[test]
fn ucx_is_told_to_keep_to_subnets_only_where_each_rail_is_one() {
    for (prefix_length, has_setting) in [(16, true), (32, false)] {
        let mut world = world(3, 2, Pairing::PrefersRail, |_| false);
        for port in world.ranks.iter_mut().flatten().flat_map(|it| &mut it.ports) {
            port.library = Library::Ucx;
            port.route.as_mut().unwrap().gid.prefix_length = Some(prefix_length);
        }
        let (run, _) = run(&world, CrossRail::Auto, |_| false);
        assert_eq!(run.findings[0].finding.fix.edit.is_some(), has_setting);
    }
}
