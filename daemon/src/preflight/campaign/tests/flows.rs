//! Runs campaigns on a fabric that kills single flows, drops classes and loses packets.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;

use rdma_health_probes::verbs::traffic::{
    Address, Class, Received, Sent, Stage, TransferError, place_of_flow, udp_source_port,
};

use super::world::{World, all_blamed, blamed, shown};
use crate::preflight::campaign::{Attempt, Campaign, Purpose};
use crate::preflight::link_flows::FirstFailure;
use crate::preflight::results::{Blame, Run, TrafficClass};
use crate::report::{SettingEdit, Status};

/// One flow of one attempt, on the only rail.
#[derive(Clone, Copy)]
struct Flow {
    ranks: [u32; 2],
    source_port: u16,
    classes: [Class; 2],
    earlier_tries: u8,
}

struct Faults<'a> {
    /// The stage at which a flow falls silent.
    stop: &'a dyn Fn(Flow) -> Option<Stage>,
    /// The share of packets that are lost from one rank to another.
    loss: &'a dyn Fn(u32, u32) -> f32,
    follows_labels: bool,
    seed: u64,
}

const NONE: Faults = Faults { stop: &|_| None, loss: &|_, _| 0.0, follows_labels: true, seed: 0 };

/// Returns the run and the number of its waves. A link that loses packets has a tenth of the speed.
fn run(world: &World, faults: &Faults) -> (Run, usize) {
    let mut campaign = Campaign::new(world.ranks.clone(), world.scope());
    let (gid, follows_labels) = (Ipv6Addr::LOCALHOST, faults.follows_labels);
    for end in 0..campaign.run().ends.len() as u32 {
        campaign.record_address(
            end,
            &Address { gid, lid: 0, mtu: 4096, is_reliable: true, srd: None, follows_labels },
        );
    }
    let (mut random, mut waves) = (fastrand::Rng::with_seed(faults.seed), 0);
    while let Some(wave) = campaign.next_wave() {
        let purpose = if wave.is_retest { Purpose::Retest } else { Purpose::FirstTest };
        for (&number, burst) in wave.links.iter().zip(campaign.burst_lengths(&wave.links)) {
            let link = *campaign.link(number);
            let ranks = [link.from, link.to].map(|end| campaign.end(end).rank);
            let (plan, mut sent) =
                (campaign.plan_link((link.from, link.to), purpose), Sent::default());
            for flow in 0..usize::from(plan.size.flows) {
                let (offset, class) = place_of_flow(flow, plan.ends[0].classes.len());
                let source_port = udp_source_port(plan.ends[0].label + offset as u16);
                let classes = plan.ends.each_ref().map(|end| end.classes[class]);
                let stop =
                    (faults.stop)(Flow { ranks, source_port, classes, earlier_tries: link.tries });
                sent.no_small |= u32::from(stop == Some(Stage::Small)) << flow;
                sent.no_full |= u32::from(stop == Some(Stage::Full)) << flow;
                if flow == 0 {
                    sent.error = stop.map(|stage| (stage, TransferError::Silence));
                }
            }
            let got = Received { error: sent.error.clone(), ..Received::default() };
            let mut attempt = Attempt::new(
                &plan,
                plan.size.flows,
                4096,
                [sent.clone(), sent],
                [got.clone(), got],
            );
            let loss = [(faults.loss)(ranks[0], ranks[1]), (faults.loss)(ranks[1], ranks[0])];
            attempt.flows.packets.sent = [burst; 2];
            attempt.flows.packets.lost = loss.map(|share| {
                (0..burst).filter(|_| share > 0.0 && random.f32() < share).count() as u16
            });
            if campaign.record_attempt(number, attempt)
                && world.with_bandwidth
                && !campaign.is_recounting()
            {
                campaign.record_speed(
                    number,
                    None,
                    loss.map(|it| if it > 0.0 { 40.0 } else { 390.0 }),
                );
            }
        }
        waves += 1;
    }
    (campaign.conclude(&[], None, None), waves)
}

fn on(code: &str, ranks: impl IntoIterator<Item = u32>, blame: Blame) -> BTreeSet<String> {
    shown(ranks.into_iter().map(|rank| blamed(code, (rank, 0), blame)))
}

fn every_eighth(flow: Flow, rank: u32) -> bool {
    flow.ranks.contains(&rank) && flow.source_port.is_multiple_of(8)
}

#[test]
fn dead_flows_fail_their_port_with_their_source_ports() {
    let stop = &|flow| every_eighth(flow, 2).then_some(Stage::Small);
    for follows_labels in [true, false] {
        let (run, _) = run(&World::new(9, 1), &Faults { stop, follows_labels, ..NONE });
        assert_eq!(
            (all_blamed(&run), run.status),
            (on("path_lossy", [2], Blame::Port), Status::Fail)
        );
        for flows in run.links.iter().map(|link| link.flows).filter(|flows| flows.dead != 0) {
            let remainders = |ports: Vec<u16>| Vec::from_iter(ports.iter().map(|port| port % 8));
            assert_eq!(
                flows.dead_source_ports().map(remainders),
                follows_labels.then(|| vec![0, 0])
            );
        }
        let summary = &run.findings[0].finding.summary;
        assert!(summary.contains("2 of 16 flows"), "{summary}");
        assert_eq!(summary.contains("only if the driver"), !follows_labels, "{summary}");
    }
}

#[test]
fn dead_flows_and_a_small_mtu_are_told_apart() {
    let both = &|flow: Flow| match every_eighth(flow, 2) {
        true => Some(Stage::Small),
        false => flow.ranks.contains(&2).then_some(Stage::Full),
    };
    let one_path = &|flow| every_eighth(flow, 2).then_some(Stage::Full);
    for (stop, words) in [(both as &dyn Fn(_) -> _, "4096, with"), (one_path, "4096 on 2 of 16")] {
        let (run, _) = run(&World::new(5, 1), &Faults { stop, ..NONE });
        assert_eq!(all_blamed(&run), on("path_mtu", [2], Blame::Port));
        assert!(run.findings[0].finding.summary.contains(words));
    }
}

#[test]
fn one_dead_path_among_many_excludes_no_host_of_a_large_job() {
    for paths in [32, 64, 256] {
        let stop = &|Flow { ranks: [from, to], source_port, .. }| {
            let seed = u64::from(from) << 40 | u64::from(to) << 16 | u64::from(source_port);
            (fastrand::Rng::with_seed(seed).u32(..paths) == 0).then_some(Stage::Small)
        };
        let (run, _) = run(&World::new(2000, 1), &Faults { stop, ..NONE });
        assert_eq!((run.status, run.bad_hosts), (Status::Fail, vec![]), "{paths}");
    }
}

#[test]
fn flows_that_fail_once_each_only_warn() {
    let stop = &|flow: Flow| {
        let is_hit =
            flow.earlier_tries < 2 && flow.source_port % 16 == u16::from(flow.earlier_tries);
        (flow.ranks == [1, 2] && is_hit).then_some(Stage::Small)
    };
    let (run, _) = run(&World::new(6, 1), &Faults { stop, ..NONE });
    assert_eq!(
        (all_blamed(&run), run.status),
        (on("path_lossy", [1, 2], Blame::Path), Status::Warn)
    );
    let retried = Vec::from_iter(run.links.iter().filter_map(|link| link.retried));
    assert_eq!(retried, [FirstFailure::Lost]);
}

#[test]
fn a_software_device_that_answers_late_does_not_warn() {
    let mut world = World::new(4, 1);
    (0..4).for_each(|rank| world.ports(rank)[0].rate_gbps = None);
    let stop =
        &|flow: Flow| (flow.ranks == [1, 2] && flow.earlier_tries == 0).then_some(Stage::Small);
    let (run, _) = run(&world, &Faults { stop, ..NONE });
    let retried = Vec::from_iter(run.links.iter().filter_map(|link| link.retried));
    assert_eq!(
        (run.status, run.findings.len(), retried),
        (Status::Ok, 1, vec![FirstFailure::Late])
    );
}

#[test]
fn a_dropped_class_is_named_with_a_class_that_passed() {
    type Edit = &'static [(&'static str, u8)];
    let cases: [(&[u8], Edit); 3] = [
        (&[160], &[("NCCL_IB_FIFO_TC", 96)]),
        (&[96], &[("NCCL_IB_TC", 160)]),
        (&[96, 160], &[("NCCL_IB_TC", 0), ("NCCL_IB_FIFO_TC", 0)]),
    ];
    for (dropped, edit) in cases {
        let mut world = World::new(4, 1);
        for rank in 0..4 {
            let route = world.ports(rank)[0].route.as_mut().unwrap();
            let setting = Some("NCCL_IB_FIFO_TC".into());
            route.traffic_class = 96;
            route.other_classes = vec![TrafficClass { value: 160, service_level: 0, setting }];
        }
        let stop = &|flow: Flow| dropped.contains(&flow.classes[0].0).then_some(Stage::Small);
        let (run, _) = run(&world, &Faults { stop, ..NONE });
        assert_eq!(all_blamed(&run), on("path_dead", 0..4, Blame::Rail));
        let edit = edit.iter().map(|&(name, value)| (name.into(), value)).collect();
        assert_eq!(run.findings[0].finding.fix.edit, Some(SettingEdit::SetClass(edit)));
    }
}

#[test]
fn a_host_whose_own_class_is_dropped_is_told_its_own_setting() {
    let mut world = World::new(5, 1);
    world.ports(3)[0].route.as_mut().unwrap().service_level = 5;
    let stop = &|flow: Flow| flow.classes.contains(&Class(0, 5)).then_some(Stage::Small);
    let (run, _) = run(&world, &Faults { stop, ..NONE });
    assert_eq!(all_blamed(&run), on("path_dead", [3], Blame::Port));
    let edit = SettingEdit::SetClass(vec![("UCX_IB_SL".into(), 0)]);
    assert_eq!(run.findings[0].finding.fix.edit, Some(edit));
}

#[test]
fn one_percent_loss_warns_of_its_port_and_of_no_speed() {
    use crate::preflight::results::Pairs::{All, Ring};
    let mut missed = 0;
    for seed in 0..600 {
        let (hosts, pairs) = ([3, 4, 5, 40][seed % 4], if seed % 7 == 0 { All } else { Ring });
        let world = World { pairs, with_bandwidth: seed % 3 == 0, ..World::new(hosts, 1) };
        let loss = &|from, to| if [from, to][seed / 4 % 2] == 1 { 0.01 } else { 0.0 };
        let (run, _) = run(&world, &Faults { loss, seed: seed as u64, ..NONE });
        if run.links.iter().any(|link| link.packets.has_lost()) {
            assert_eq!(all_blamed(&run), on("path_lossy", [1], Blame::Port), "seed {seed}");
            assert!(run.status == Status::Warn && run.findings.len() == 1, "seed {seed}");
        } else {
            missed += 1;
        }
    }
    assert!(missed <= 2, "{missed}");
}

#[test]
fn a_rail_that_loses_packets_everywhere_takes_no_more_waves_when_it_is_large() {
    for hosts in [4, 500] {
        let (run, waves) = run(&World::new(hosts, 1), &Faults { loss: &|_, _| 0.01, ..NONE });
        assert_eq!(all_blamed(&run), on("path_lossy", 0..hosts, Blame::Rail));
        assert!(waves <= 4, "{hosts}: {waves}");
    }
}

#[test]
fn stray_losses_do_not_warn_and_a_clean_fabric_takes_one_wave() {
    assert_eq!(run(&World::new(300, 1), &NONE).1, 1);
    let (run, waves) = run(&World::new(300, 1), &Faults { loss: &|_, _| 5e-5, ..NONE });
    assert_eq!((run.status, run.findings.len(), waves), (Status::Ok, 0, 2));
}
