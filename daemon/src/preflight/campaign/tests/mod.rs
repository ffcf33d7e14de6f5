pub mod fabric;
mod flows;
mod speed;
mod switches;
mod wording;
pub mod world;

use std::collections::BTreeSet;

use rdma_health_probes::verbs::traffic::Stage;

use self::world::{Blamed, World, all_blamed, blamed, port, shown};
use crate::preflight::results::{Blame, LinkResult, Pairs};
use crate::report::rail::Transport;
use crate::report::{Code, Status};

fn assert_blamed(world: &World, expected: impl IntoIterator<Item = Blamed>, case: &str) {
    let (found, expected) = (all_blamed(&world.run().0), shown(expected));
    let (wrong, missed) = (found.difference(&expected), expected.difference(&found));
    let (wrong, missed) = (Vec::from_iter(wrong.take(5)), Vec::from_iter(missed.take(5)));
    assert!(wrong.is_empty() && missed.is_empty(), "{case}: wrong {wrong:?}, missed {missed:?}");
}

/// Gives each of `hosts` one fault, and returns what must be blamed.
fn plant(world: &mut World, hosts: &[u32], rails: u32, random: &mut fastrand::Rng) -> Vec<Blamed> {
    let plant_one = |&rank: &u32| {
        let port = (rank, random.u32(..rails));
        match random.u8(..5) {
            0 => {
                world.broken.insert(port, Stage::Full);
                blamed("path_mtu", port, Blame::Port)
            }
            1 if rails > 1 => {
                world.broken.extend((0..rails).map(|number| ((rank, number), Stage::Small)));
                blamed("path_dead", port, Blame::Node)
            }
            2 if world.with_bandwidth => {
                world.slow.insert(port, [0.1, 0.5][random.usize(..2)]);
                blamed("link_slow", port, Blame::Port)
            }
            3 => {
                world.dying.push(rank);
                ("rank_missing".into(), rank, None, None)
            }
            _ => {
                world.broken.insert(port, Stage::Small);
                blamed("path_dead", port, Blame::Port)
            }
        }
    };
    hosts.iter().map(plant_one).collect()
}

#[test]
fn among_10_000_ranks_of_8_rails_each_planted_fault_is_blamed_and_no_healthy_host() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut world = World { with_bandwidth: true, flakiness: 0.001, ..World::new(10_000, 8) };
    // Sixteen neighbouring hosts fail together, as a rack would.
    let scattered = random.choose_multiple(0..8000, 200);
    let hosts = Vec::from_iter(scattered.into_iter().chain(8100..8116));
    let mut expected = plant(&mut world, &hosts, 8, &mut random);
    let leaf = (9000..9032).map(|rank| (rank, 5));
    world.cut_off.extend(leaf.clone());
    expected.extend(leaf.map(|port| blamed("path_dead", port, Blame::Partition)));
    let path = [(9500, 2), (9501, 2)];
    world.dead_paths.insert(path);
    expected.extend(path.map(|port| blamed("path_dead", port, Blame::Path)));
    assert_blamed(&world, expected, "10,000");
}

#[test]
fn faults_are_blamed_rightly_at_any_size() {
    for seed in 0..400 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (hosts, rails) = (random.u32(4..48), random.u32(1..4));
        let pairs = if seed % 4 == 0 { Pairs::All } else { Pairs::Ring };
        let mut world = World { pairs, with_bandwidth: random.bool(), ..World::new(hosts, rails) };
        let count = random.usize(..=hosts as usize / 4);
        let faulty = random.choose_multiple(0..hosts, count);
        let expected = plant(&mut world, &faulty, rails, &mut random);
        assert_blamed(&world, expected, &format!("seed {seed}, {hosts} hosts, {faulty:?}"));
    }
}

#[test]
fn a_link_that_fails_once_blames_nobody() {
    for hosts in [2, 3, 4, 17, 300] {
        let (run, _) = World { flakiness: 0.2, ..World::new(hosts, 4) }.run();
        assert_eq!((all_blamed(&run), run.bad_hosts), (BTreeSet::new(), vec![]), "{hosts}");
    }
}

#[test]
fn a_ring_takes_one_wave_at_any_size_and_all_pairs_one_round_less_than_the_hosts() {
    for hosts in [4, 1000] {
        let (run, waves) = World::new(hosts, 2).run();
        assert_eq!((run.status, run.rounds, waves), (Status::Ok, 2, 1));
    }
    let (run, _) = World { pairs: Pairs::All, ..World::new(40, 2) }.run();
    assert_eq!((run.status, run.rounds, run.links.len()), (Status::Ok, 39, 40 * 39));
}

#[test]
fn the_smaller_side_of_a_partition_is_blamed_however_its_hosts_are_named() {
    for (hosts, side) in [
        (4, vec![2, 3]),
        (4, vec![1, 3]),
        (9, vec![0, 8]),
        (200, Vec::from_iter(120..200)),
        (200, Vec::from_iter((1..200).step_by(2))),
        (200, Vec::from_iter((0..200).step_by(3))),
    ] {
        let mut world = World::new(hosts, 2);
        world.cut_off.extend(side.iter().map(|&rank| (rank, 1)));
        let expected = side.iter().map(|&rank| blamed("path_dead", (rank, 1), Blame::Partition));
        assert_blamed(&world, expected, &format!("{side:?} of {hosts}"));
    }
}

#[test]
fn where_it_cannot_be_told_no_host_is_to_be_left_out() {
    for (hosts, dead, blame) in
        [(2, 1, Blame::Undecided), (5, 5, Blame::Rail), (90, 90, Blame::Rail)]
    {
        let mut world = World::new(hosts, 2);
        world.broken.extend((0..dead).map(|rank| ((rank, 0), Stage::Small)));
        assert_blamed(&world, (0..hosts).map(|rank| blamed("path_dead", (rank, 0), blame)), "");
        let (run, _) = world.run();
        assert!(run.findings[0].finding.fix.summary.starts_with("The suspects are"));
        assert_eq!((run.status, run.bad_hosts), (Status::Fail, vec![]));
    }
}

#[test]
fn a_slow_host_without_a_spare_core_is_unknown() {
    let mut world = World { with_bandwidth: true, ..World::new(8, 2) };
    world.slow.extend([((3, 0), 0.1), ((3, 1), 0.1)]);
    assert_blamed(&world, [blamed("link_slow", (3, 0), Blame::Node)], "idle");
    world.busy.insert(3);
    let (run, _) = world.run();
    assert_eq!((all_blamed(&run), run.status), (BTreeSet::new(), Status::Unknown));
    assert_eq!(run.findings[0].hosts, ["n00003"]);
}

#[test]
fn a_fabric_that_is_slow_throughout_is_judged_by_its_rate() {
    let mut world = World { with_bandwidth: true, ..World::new(6, 1) };
    world.slow.extend((0..6).map(|rank| ((rank, 0), 0.1)));
    assert_blamed(&world, (0..6).map(|rank| blamed("link_slow", (rank, 0), Blame::Rail)), "");
    assert_eq!(world.run().0.status, Status::Warn);
}

#[test]
fn ports_are_paired_by_their_order_where_a_host_names_them_differently() {
    let mut world = World::new(6, 3);
    for (port, name) in world.ports(2).iter_mut().zip(["mlx5_2", "mlx5_0", "roce9"]) {
        port.device = name.into();
    }
    let (run, _) = world.run();
    assert_eq!((run.status, run.rails.len(), run.links.len()), (Status::Ok, 3, 18));
}

#[test]
fn ports_with_a_subnet_each_are_paired_by_their_order() {
    let mut world = World::new(6, 2);
    for rank in 0..6 {
        let routes = world.ports(rank).iter_mut().flat_map(|port| &mut port.route);
        routes.for_each(|route| route.gid.prefix_length = Some(32));
    }
    let (run, _) = world.run();
    assert_eq!((run.status, run.links.len()), (Status::Ok, 12));
}

#[test]
fn a_host_that_lacks_a_rail_warns_and_one_with_a_further_port_does_not() {
    let mut world = World::new(6, 2);
    world.ports(1).remove(0);
    world.ports(4).push(port(4, 2));
    assert_blamed(&world, [("rail_missing".into(), 1, None, Some("mlx5_0".into()))], "");
}

#[test]
fn ranks_of_one_host_share_its_links_and_its_blame() {
    let mut world = World::new(4, 1);
    world.ranks.extend(world.ranks.clone());
    world.broken.insert((2, 0), Stage::Full);
    assert_blamed(&world, [2, 6].map(|rank| blamed("path_mtu", (rank, 0), Blame::Port)), "");
    assert_eq!(world.run().0.bad_hosts, ["n00002"]);
}

#[test]
fn iwarp_is_said_to_be_untested() {
    let mut world = World::new(3, 1);
    for rank in 0..3 {
        let port = &mut world.ports(rank)[0];
        (port.transport, port.route) = (Transport::Iwarp, None);
    }
    let (run, _) = world.run();
    assert_eq!(run.status, Status::Unknown);
    assert!(run.links.iter().all(|link| link.result != LinkResult::Ok));
    let found = &run.findings[0];
    assert!(found.finding.code == Code::TrafficUntested && found.finding.port == Some(1));
    assert_eq!(
        (found.finding.device.as_deref(), &found.ranks[..]),
        (Some("mlx5_0"), &[0, 1, 2][..])
    );
}

#[test]
fn a_port_with_a_smaller_mtu_than_its_peers_warns() {
    for hosts in [2, 5] {
        let world = World { small_mtu: vec![1], ..World::new(hosts, 1) };
        assert_blamed(&world, [("mtu_differs".into(), 1, None, Some("mlx5_0".into()))], "");
    }
}
