//! With the switches known, a port is told from a leaf, from its uplinks and from a spine.

use std::collections::{BTreeSet, HashSet};

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::Stage;

use super::fabric::{CORE, Harm, Part, Switch, name};
use super::world::{Port, World};
use crate::preflight::results::{Blame, Pairs, Run, Suspect};
use crate::report::Status;

const DEAD: Harm = Harm::Stops(Stage::Small);

const fn leaf(number: u32) -> Switch {
    (2, number)
}

const fn spine(number: u32) -> Switch {
    (1, number)
}

/// A world, and what its run must find.
struct Case {
    world: World,
    expected: BTreeSet<String>,
    bad: BTreeSet<u32>,
}

fn of_switch(code: &str, rail: &str, name: &str, suspect: Suspect, ranks: &[u32]) -> String {
    format!("{code} {rail} {name} {suspect:?}: {} ranks from {}", ranks.len(), ranks[0])
}

fn found(run: &Run) -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    for it in run.findings.iter().filter(|it| it.finding.status() != Status::Ok) {
        let (code, device) = (it.finding.code.as_str(), it.finding.device.as_deref().unwrap_or(""));
        match &it.switch {
            Some(at) => all.extend([of_switch(code, &at.rail, &at.name, at.suspect, &it.ranks)]),
            None => all.extend(
                it.ranks.iter().map(|rank| format!("{code} {device} {:?} {rank}", it.blame)),
            ),
        }
    }
    all
}

impl Case {
    fn new(sizes: &[u32], leaves_per_spine: u32, rails: u32) -> Self {
        let world = World::with_leaves(sizes, leaves_per_spine, rails);
        Self { world, expected: BTreeSet::new(), bad: BTreeSet::new() }
    }

    fn host(&self, switch: Switch, place: usize) -> u32 {
        self.world.fabric.behind(switch)[place]
    }

    fn break_port(&mut self, port @ (rank, rail): Port) {
        self.world.broken.insert(port, Stage::Small);
        self.expected.insert(format!("path_dead mlx5_{rail} Some(Port) {rank}"));
        self.bad.insert(rank);
    }

    fn plant(&mut self, rail: u32, part: Part, harm: Harm) {
        let (switch, suspect) = match part {
            Part::Switch(switch) => (switch, Suspect::Switch),
            Part::Uplinks(switch) => (switch, Suspect::Uplinks),
        };
        self.world.fabric.faults.insert((rail, part), harm);
        self.expect(rail, harm, &name(switch), suspect, switch);
    }

    fn expect(&mut self, rail: u32, harm: Harm, name: &str, suspect: Suspect, behind: Switch) {
        let code = match harm {
            Harm::Stops(Stage::Full) => "path_mtu",
            Harm::Slows(_) => "link_slow",
            Harm::OneFlowOf(_) | Harm::Loses(_) => "path_lossy",
            _ => "path_dead",
        };
        let ranks = self.world.fabric.behind(behind);
        self.expected.insert(of_switch(code, &format!("mlx5_{rail}"), name, suspect, &ranks));
        let only_warns = matches!(harm, Harm::Loses(_));
        self.world.fabric.has_loss |= only_warns;
        if ranks.len() < self.world.ranks.len() && !only_warns {
            self.bad.extend(ranks);
        }
    }

    fn mistakes(&self, run: &Run) -> Option<String> {
        let found = found(run);
        let wrong = found.difference(&self.expected).take(5).collect_vec();
        let missed = self.expected.difference(&found).take(5).collect_vec();
        let bad = self.bad.iter().map(|rank| format!("n{rank:05}")).collect_vec();
        let is_right = wrong.is_empty() && missed.is_empty() && run.bad_hosts == bad;
        let hosts = format!("{} bad hosts for {}", run.bad_hosts.len(), bad.len());
        (!is_right).then(|| format!("wrong {wrong:?}, missed {missed:?}, {hosts}"))
    }

    #[track_caller]
    fn check(&self) -> (Run, usize) {
        let (run, waves) = self.world.run();
        assert_eq!(self.mistakes(&run), None);
        (run, waves)
    }
}

/// Leaves of 32 hosts, and a smaller one for the rest.
fn full_leaves(hosts: u32) -> Vec<u32> {
    (0..hosts).step_by(32).map(|first| 32.min(hosts - first)).collect()
}

#[test]
fn among_10_000_ranks_each_planted_port_leaf_uplink_and_spine_is_blamed_and_no_healthy_host() {
    let mut case = Case::new(&full_leaves(10_000), 16, 2);
    case.world.flakiness = 0.001;
    let mut random = fastrand::Rng::with_seed(1);
    let mut leaves = random.choose_multiple(0..256, 48).into_iter().map(leaf);
    for harm in
        [DEAD, Harm::Stops(Stage::Full), Harm::OneWayOf(4), Harm::OneFlowOf(8), Harm::OneFlowOf(64)]
    {
        for (at, part) in [Part::Switch, Part::Uplinks, Part::Uplinks].into_iter().enumerate() {
            let switch = leaves.next().unwrap();
            case.plant(0, part(switch), harm);
            if at == 2 {
                case.break_port((case.host(switch, 7), 0));
            }
        }
    }
    leaves.for_each(|switch| {
        case.break_port((case.host(switch, random.usize(..32)), random.u32(..2)))
    });
    case.plant(0, Part::Uplinks(spine(17)), DEAD);
    case.plant(0, Part::Switch(spine(18)), Harm::OneWayOf(4));
    let (_, waves) = case.check();
    assert!(waves <= 6, "{waves} waves");
}

#[test]
fn the_rounds_do_not_grow_from_100_ranks_to_10_000_and_each_port_leaves_its_leaf() {
    let rounds =
        [(vec![25; 4], 2), (vec![25; 40], 8), (vec![25; 400], 20)].map(|(sizes, per_spine)| {
            let case = Case::new(&sizes, per_spine, 1);
            let (run, waves) = case.check();
            assert_eq!((run.status, waves), (Status::Ok, 1));
            let mut levels = HashSet::new();
            for link in &run.links {
                let ranks = run.ends_of(link).map(|end| end.rank);
                let [a, b] = ranks.map(|rank| case.world.fabric.places[rank as usize]);
                levels
                    .extend(ranks.map(|rank| (rank, (0..3).rfind(|&level| a[level] == b[level]))));
            }
            assert_eq!(levels.len(), 3 * run.ranks.len(), "each port has a link at each level");
            assert!(run.links.len() <= 21 * run.ranks.len() / 10);
            run.rounds
        });
    assert!(rounds.iter().all(|&it| it <= 6), "{rounds:?}");
}

#[test]
fn faults_are_blamed_rightly_in_fabrics_of_any_shape() {
    let mut mistakes = Vec::new();
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (per_spine, spines) = (random.u32(4..7), [1, 1, 3, 4][random.usize(..4)]);
        let sizes = (0..per_spine * spines).map(|_| random.u32(2..12)).collect_vec();
        let mut case = Case::new(&sizes, per_spine, 1);
        case.world.with_bandwidth = seed % 3 == 0;
        let count = random.usize(..3);
        for number in random.choose_multiple(0..sizes.len() as u32, count) {
            let (switch, size) = (leaf(number), sizes[number as usize]);
            let harm = [DEAD, Harm::Stops(Stage::Full)][random.usize(..2)];
            match random.u8(..5) {
                0 => case.plant(0, Part::Switch(switch), harm),
                1 => case.plant(0, Part::Uplinks(switch), harm),
                2 if size >= 8 => case.plant(0, Part::Uplinks(switch), Harm::OneWayOf(2)),
                3 if size >= 3 => {
                    case.plant(0, Part::Uplinks(switch), DEAD);
                    case.break_port((case.host(switch, 1), 0));
                }
                _ => case.break_port((case.host(switch, 0), 0)),
            }
        }
        let mistake = case.mistakes(&case.world.run().0);
        mistakes.extend(mistake.map(|it| format!("seed {seed}, {sizes:?} by {per_spine}: {it}")));
    }
    assert!(mistakes.is_empty(), "{}", mistakes.join("\n"));
}

#[test]
fn one_dead_uplink_of_many_is_blamed_with_its_source_ports_though_most_links_miss_it() {
    let mut mistakes = Vec::new();
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let sizes = (0..random.u32(4..12)).map(|_| random.u32(24..33)).collect_vec();
        let mut case = Case::new(&sizes, 99, 1);
        let part = if seed % 3 == 0 { Part::Switch(spine(0)) } else { Part::Uplinks(leaf(1)) };
        case.plant(0, part, Harm::OneFlowOf(random.u64(2..48)));
        let (run, _) = case.world.run();
        mistakes.extend(case.mistakes(&run).map(|it| format!("seed {seed}, {sizes:?}: {it}")));
        assert!(run.findings[0].finding.summary.contains("UDP source port"), "seed {seed}");
    }
    assert!(mistakes.is_empty(), "{}", mistakes.join("\n"));
}

#[test]
fn a_leaf_or_uplink_that_loses_packets_warns_and_hides_no_dead_port() {
    for part in [Part::Uplinks(leaf(2)), Part::Switch(leaf(2))] {
        for size in [3, 4, 16] {
            let mut case = Case::new(&[size; 5], 9, 1);
            case.plant(0, part, Harm::Loses(0.01));
            assert_eq!(case.check().0.status, Status::Warn);
        }
        let mut case = Case::new(&[16; 5], 9, 1);
        case.plant(0, part, Harm::Loses(0.01));
        let rank = case.host(leaf(2), 5);
        case.world.broken.insert((rank, 0), Stage::Small);
        let (run, _) = case.world.run();
        assert_eq!((run.findings.len(), run.bad_hosts), (2, vec![format!("n{rank:05}")]));
    }
}

#[test]
fn with_two_leaves_the_way_between_is_blamed_and_the_smaller_side_left_out() {
    for (sizes, smaller) in [([2, 2], 1), ([3, 30], 0), ([32, 20], 1)] {
        for pairs in [Pairs::Ring, Pairs::All] {
            let mut case = Case::new(&sizes, 2, 2);
            case.world.pairs = pairs;
            case.world.fabric.faults.insert((1, Part::Uplinks(leaf(0))), DEAD);
            case.expect(1, DEAD, "leaf[0-1]", Suspect::Between, leaf(smaller));
            let (run, _) = case.check();
            assert_eq!(run.findings[0].peers.len() as u32, sizes[1 - smaller as usize]);
        }
    }
}

#[test]
fn with_two_leaves_a_port_is_still_a_port_and_a_leaf_a_leaf() {
    for (number, place) in (0..2).cartesian_product(0..2) {
        let mut case = Case::new(&[2, 2], 2, 1);
        case.break_port((case.host(leaf(number), place), 0));
        case.check();
        let mut case = Case::new(&[2, 2], 2, 1);
        case.plant(0, Part::Switch(leaf(number)), DEAD);
        case.check();
    }
}

#[test]
fn a_fault_that_all_leaves_share_is_the_spines_and_excludes_no_host() {
    for (leaves, size, harm) in [(3, 2, DEAD), (20, 16, DEAD), (20, 16, Harm::OneWayOf(4))] {
        let mut case = Case::new(&vec![size; leaves], 99, 1);
        case.plant(0, Part::Switch(spine(0)), harm);
        assert_eq!(case.check().0.status, Status::Fail);
    }
    let mut case = Case::new(&[8; 12], 3, 1);
    case.plant(0, Part::Switch(CORE), DEAD);
    case.break_port((case.host(leaf(4), 2), 0));
    case.check();
}

#[test]
fn a_rail_that_is_dead_throughout_blames_no_switch() {
    let mut case = Case::new(&[8; 6], 3, 1);
    case.world.broken.extend((0..48).map(|rank| ((rank, 0), Stage::Small)));
    case.expected.extend((0..48).map(|rank| format!("path_dead mlx5_0 Some(Rail) {rank}")));
    case.check();
}

#[test]
fn the_only_host_on_a_leaf_is_blamed_as_a_port_and_its_leaf_is_named() {
    for sizes in [&[1, 4][..], &[1; 5], &[1, 8, 1, 2]] {
        let mut case = Case::new(sizes, 9, 1);
        case.break_port((case.host(leaf(0), 0), 0));
        case.world.broken.clear();
        case.world.fabric.faults.insert((0, Part::Uplinks(leaf(0))), DEAD);
        assert!(case.check().0.findings[0].finding.fix.summary.contains("no other host on leaf0"));
    }
}

#[test]
fn a_healthy_port_among_dead_ones_clears_its_leaf() {
    let mut case = Case::new(&[16; 4], 9, 1);
    (1..16).for_each(|place| case.break_port((case.host(leaf(2), place), 0)));
    case.check();
}

#[test]
fn ports_that_reach_only_their_own_leaf_are_blamed_and_not_its_uplinks() {
    let mut case = Case::new(&[16; 4], 9, 1);
    for place in [3, 9] {
        let rank = case.host(leaf(1), place);
        case.break_port((rank, 0));
        let others = [0, 2, 3].into_iter().flat_map(|it| case.world.fabric.behind(leaf(it)));
        let paths = others.map(|it| [(it.min(rank), 0), (it.max(rank), 0)]).collect_vec();
        case.world.dead_paths.extend(paths);
    }
    case.world.broken.clear();
    case.check();
}

#[test]
fn a_partition_that_the_names_do_not_explain_blames_no_switch() {
    let mut case = Case::new(&[16; 4], 9, 1);
    for rank in case.world.fabric.behind(leaf(1)).into_iter().take(8) {
        case.world.cut_off.insert((rank, 0));
        case.expected.insert(format!("path_dead mlx5_0 {:?} {rank}", Some(Blame::Partition)));
        case.bad.insert(rank);
    }
    case.check();
}

#[test]
fn hosts_without_names_are_tested_beside_the_others() {
    let mut case = Case::new(&[6; 5], 9, 1);
    for rank in case.world.fabric.behind(leaf(4)) {
        case.world.ranks[rank as usize].as_mut().unwrap().switches = Vec::new().into();
    }
    case.break_port((case.host(leaf(4), 2), 0));
    case.plant(0, Part::Uplinks(leaf(1)), DEAD);
    case.check();
}

#[test]
fn links_that_fail_once_blame_no_switch() {
    for sizes in [&[2, 2][..], &[2; 9], &[16; 12]] {
        let mut case = Case::new(sizes, 3, 4);
        case.world.flakiness = 0.2;
        let (run, _) = case.world.run();
        assert!(run.findings.iter().all(|it| it.blame.is_none()) && run.bad_hosts.is_empty());
    }
}

#[test]
fn uplinks_that_are_all_oversubscribed_are_fine_and_one_that_is_slower_is_not() {
    for oversubscribed in [None, Some(0.25)] {
        let new = || {
            let mut case = Case::new(&[8; 6], 9, 1);
            (case.world.with_bandwidth, case.world.fabric.oversubscribed) = (true, oversubscribed);
            case
        };
        assert_eq!(new().check().0.status, Status::Ok);
        for part in [Part::Uplinks(leaf(2)), Part::Switch(leaf(2))] {
            let mut case = new();
            case.plant(0, part, Harm::Slows(0.1));
            case.check();
        }
        let mut case = new();
        let rank = case.host(leaf(3), 4);
        case.world.slow.insert((rank, 0), 0.5);
        case.expected.insert(format!("link_slow mlx5_0 Some(Port) {rank}"));
        case.check();
    }
}
