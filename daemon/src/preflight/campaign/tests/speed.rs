//! How speeds are judged: within a rail, against a floor, and where they are no evidence.

use super::world::{World, all_blamed, blamed, shown};
use crate::preflight::campaign::{Attempt, Campaign, Scope};
use crate::preflight::results::{Blame, LinkError, LinkResult, Run};
use crate::report::{Code, Severity, Status};

/// A rank and its rail.
type Port = (u32, u32);

/// Hosts with two rails of 400 Gb/s, on which every link passes traffic.
#[derive(Clone, Default)]
struct Fabric {
    hosts: u32,
    min_gbps: Option<f32>,
    busy: Vec<u32>,
    away: Vec<u32>,
    unmeasurable: Vec<u32>,
    lossy: Option<Port>,
}

impl Fabric {
    fn new(hosts: u32, min_gbps: Option<f32>) -> Self {
        Self { hosts, min_gbps, ..Self::default() }
    }

    /// `speed` gives the Gb/s between two ports, or nothing if they cannot measure it.
    fn run(&self, mut speed: impl FnMut([Port; 2]) -> Option<f32>) -> Run {
        let ranks = World::new(self.hosts, 2).ranks;
        let mut campaign = Campaign::new(
            ranks,
            Scope { with_bandwidth: true, min_gbps: self.min_gbps, ..Scope::default() },
        );
        while let Some(wave) = campaign.next_wave() {
            let bursts = campaign.burst_lengths(&wave.links);
            for (number, sent) in wave.links.into_iter().zip(bursts) {
                let ends = [campaign.link(number).from, campaign.link(number).to];
                let ports = ends.map(|end| (campaign.end(end).rank, campaign.end(end).rail));
                let is_lossy = self.lossy.is_some_and(|port| ports.contains(&port));
                let mut attempt = Attempt::default();
                attempt.flows.packets.sent = [sent; 2];
                attempt.flows.packets.lost = [if is_lossy { sent / 100 } else { 0 }; 2];
                campaign.record_attempt(number, attempt);
                if campaign.is_recounting() {
                    continue;
                }
                for (end, (rank, _)) in ends.into_iter().zip(ports) {
                    campaign.record_placement(end, self.away.contains(&rank));
                    if self.unmeasurable.contains(&rank) {
                        campaign.record_unmeasurable(end, "ENOMEM");
                    }
                }
                let can_measure = !ports.iter().any(|port| self.unmeasurable.contains(&port.0));
                if let Some(gbps) = speed(ports).filter(|_| can_measure) {
                    campaign.record_speed(number, None, [gbps; 2]);
                }
                for (end, (rank, _)) in ends.into_iter().zip(ports) {
                    if campaign.is_slow(number) && self.busy.contains(&rank) {
                        campaign.record_cpu_share(end, 0.3);
                    }
                }
            }
        }
        campaign.conclude(&[], None, None)
    }
}

fn slow_port(port: Port, gbps: f32) -> impl Fn([Port; 2]) -> Option<f32> {
    move |ports| Some(if ports.contains(&port) { gbps } else { 390.0 })
}

fn slow_rail(gbps: f32) -> impl Fn([Port; 2]) -> Option<f32> {
    move |ports| Some(if ports[0].1 == 1 { gbps } else { 390.0 })
}

fn assert_slow(run: &Run, status: Status, blame: Blame, ports: impl IntoIterator<Item = Port>) {
    let expected = shown(ports.into_iter().map(|port| blamed("link_slow", port, blame)));
    assert_eq!((run.status, all_blamed(run)), (status, expected));
}

fn assert_unknown(run: &Run, ranks: &[u32]) {
    let unknown = run.ranks.iter().filter(|it| it.status == Status::Unknown).map(|it| it.rank);
    assert_eq!((run.status, &Vec::from_iter(unknown)[..]), (Status::Unknown, ranks));
    assert!(all_blamed(run).is_empty() && run.bad_hosts.is_empty());
}

#[test]
fn a_rail_that_is_slower_than_a_like_rail_is_noted_and_one_far_below_its_rate_warns() {
    let run = Fabric::new(6, None).run(slow_rail(190.0));
    let [note] = &run.findings[..] else { panic!("{:?}", run.findings) };
    assert_eq!((run.status, note.finding.severity), (Status::Ok, Severity::Info));
    assert!(note.finding.code == Code::LinkSlow && note.finding.summary.contains("190 Gb/s"));
    assert_eq!(note.finding.device.as_deref(), Some("mlx5_1"));

    let run = Fabric::new(6, None).run(slow_rail(40.0));
    assert_slow(&run, Status::Warn, Blame::Rail, (0..6).map(|rank| (rank, 1)));
    assert_eq!(run.findings.len(), 1);
}

#[test]
fn a_port_of_a_slower_rail_is_compared_with_that_rail() {
    let speed = |ports: [Port; 2]| match ports.contains(&(2, 1)) {
        true => Some(60.0),
        false => slow_rail(190.0)(ports),
    };
    assert_slow(&Fabric::new(6, None).run(speed), Status::Warn, Blame::Port, [(2, 1)]);
}

#[test]
fn what_misses_the_floor_fails_as_a_port_a_pair_or_a_rail() {
    for hosts in [4, 5, 300] {
        let fabric = Fabric::new(hosts, Some(350.0));
        let run = fabric.run(slow_port((2, 1), 350.0));
        assert_eq!((run.status, run.findings.len()), (Status::Ok, 0));

        let run = fabric.run(slow_port((2, 1), 349.99));
        assert_slow(&run, Status::Fail, Blame::Port, [(2, 1)]);
        assert_eq!(run.bad_hosts, ["n00002"]);
        assert!(run.findings[0].finding.summary.contains("349.99 Gb/s"));

        let pair = [(1, 0), (2, 0)];
        let run = fabric.run(|ports| Some(if ports == pair { 300.0 } else { 390.0 }));
        assert_slow(&run, Status::Fail, Blame::Path, pair);

        let run = fabric.run(slow_rail(300.0));
        assert_slow(&run, Status::Fail, Blame::Rail, (0..hosts).map(|rank| (rank, 1)));
        assert!(run.bad_hosts.is_empty());
    }
    let run = Fabric::new(2, Some(350.0)).run(slow_rail(300.0));
    assert_slow(&run, Status::Fail, Blame::Undecided, [(0, 1), (1, 1)]);
}

#[test]
fn a_link_that_misses_the_floor_once_passes() {
    let mut speeds = [100.0].into_iter();
    let run = Fabric::new(4, Some(350.0)).run(|_| speeds.next().or(Some(390.0)));
    assert_eq!((run.status, run.findings.len()), (Status::Ok, 0));
}

#[test]
fn no_link_below_the_floor_hides_behind_a_warning() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let hosts = random.u32(2..24);
        let speeds = [390.0, 390.0, 390.0, 200.0, 170.0];
        let ports = Vec::from_iter((0..hosts).map(|_| speeds[random.usize(..5)]));
        let speed = |[(a, _), (b, _)]: [Port; 2]| {
            let loss = if (a + b) % 5 == 0 { 30.0 } else { 0.0 };
            Some(f32::min(ports[a as usize], ports[b as usize]) - loss)
        };
        let run = Fabric::new(hosts, Some(165.0)).run(speed);
        let mut below = run.links.iter().filter(|link| link.gbps < Some(165.0));
        assert_eq!(run.status == Status::Fail, below.clone().any(|it| it.slow), "seed {seed}");
        assert!(below.all(|it| it.slow || it.result == LinkResult::Unknown), "seed {seed}");
    }
}

#[test]
fn a_link_that_was_not_measured_does_not_pass_the_floor() {
    assert_unknown(&Fabric::new(3, Some(1.0)).run(|_| None), &[0, 1, 2]);
    assert_unknown(&Fabric::new(1, Some(1.0)).run(|_| Some(390.0)), &[0]);
    assert_eq!(Fabric::new(3, None).run(|_| None).status, Status::Ok);
    for min_gbps in [None, Some(1.0)] {
        let fabric = Fabric { unmeasurable: vec![1], ..Fabric::new(5, min_gbps) };
        assert_unknown(&fabric.run(|_| Some(390.0)), &[1]);
    }
}

#[test]
fn a_slow_port_that_is_busy_or_away_from_its_card_is_unknown() {
    for min_gbps in [None, Some(300.0)] {
        let free = Fabric::new(8, min_gbps);
        for (fabric, why) in [
            (Fabric { busy: vec![3], ..free.clone() }, LinkError::HostBusy),
            (Fabric { away: vec![3], ..free.clone() }, LinkError::AwayFromCard),
            (Fabric { away: (0..8).collect(), ..free.clone() }, LinkError::AwayFromCard),
        ] {
            let run = fabric.run(slow_port((3, 0), 50.0));
            assert_unknown(&run, &[3]);
            assert!(run.links.iter().any(|link| link.error == Some(why)));
            assert_eq!(fabric.run(|_| Some(390.0)).status, Status::Ok);
        }
    }
}

#[test]
fn lost_packets_excuse_a_slow_port_but_not_from_the_floor() {
    for hosts in [4, 40] {
        let run = |min_gbps| {
            let fabric = Fabric { lossy: Some((3, 0)), ..Fabric::new(hosts, min_gbps) };
            fabric.run(slow_port((3, 0), 50.0))
        };
        let [lossy, slow] = ["path_lossy", "link_slow"].map(|it| blamed(it, (3, 0), Blame::Port));
        for run in [run(None), run(Some(40.0))] {
            assert_eq!((all_blamed(&run), run.findings.len()), (shown([lossy.clone()]), 1));
        }
        let run = run(Some(300.0));
        assert_eq!((run.status, all_blamed(&run)), (Status::Fail, shown([lossy, slow])));
        assert_eq!(run.bad_hosts, ["n00003"]);
    }
}

#[test]
fn partners_that_are_fast_while_away_from_their_cards_bear_witness() {
    let fabric = Fabric { away: vec![0, 1, 2, 4, 5], ..Fabric::new(6, None) };
    assert_slow(&fabric.run(slow_port((3, 0), 50.0)), Status::Fail, Blame::Port, [(3, 0)]);
}
