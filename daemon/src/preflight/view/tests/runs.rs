//! Made-up runs, with planted faults.

use crate::preflight::link_flows::FirstFailure;
use crate::preflight::results::{
    Blame, BlamedSwitch, Card, Endpoint, JobPort, Link, LinkError, LinkResult, Pairs, Rank, Run,
    RunFinding, Step, Suspect,
};
use crate::report::{Evidence, Finding, Fix, Severity, Status};

pub fn name(rank: u32) -> String {
    format!("n{:03}", rank + 1)
}

fn card(rank: u32, rail: u32) -> Card {
    Card {
        model: Some("MT4129".into()),
        board_id: Some("MT_0000000838".into()),
        firmware: Some(if (rank, rail) == (2, 1) { "28.36.1010" } else { "28.39.1002" }.into()),
        node_guid: Some(format!("a088:c203:{rank:04x}:{rail:04x}")),
    }
}

/// A run with one rank on each host, in which every link passes.
pub fn healthy(hosts: u32, rails: u32, pairs: Pairs, with_bandwidth: bool) -> Run {
    let rank = |rank| Rank { rank, host: Some(name(rank)), status: Status::Ok, ..Rank::default() };
    let mut run = Run {
        status: Status::Ok,
        started_at: 1_800_000_000,
        seconds: 2.1,
        pairs,
        with_bandwidth,
        rounds: if pairs == Pairs::All { hosts - 1 } else { 2 },
        ranks: (0..hosts).map(rank).collect(),
        rails: (0..rails).map(|rail| format!("mlx5_{rail}")).collect(),
        ..Run::default()
    };
    let mut random = fastrand::Rng::with_seed(1);
    let mut near = |value: f32, spread: f32| {
        with_bandwidth.then(|| value + spread * random.i8(-10..=10) as f32 / 10.0)
    };
    for rail in 0..rails {
        let port = JobPort { device: format!("mlx5_{rail}"), port: 1, ..JobPort::default() };
        run.ends.extend((0..hosts).map(|rank| Endpoint {
            rank,
            rail,
            port: JobPort { card: card(rank, rail), ..port.clone() },
            ..Endpoint::default()
        }));
        for from in 0..hosts {
            let next = (from + 1) % hosts;
            for to in if pairs == Pairs::All { from + 1..hosts } else { next..next + 1 } {
                run.links.push(Link {
                    from: rail * hosts + from,
                    to: rail * hosts + to,
                    result: LinkResult::Ok,
                    tries: 1,
                    latency_seconds: near(2.5e-6, 0.5e-6),
                    gbps: near(385.0, 10.0),
                    gbps_back: near(385.0, 10.0),
                    ..Link::default()
                });
            }
        }
    }
    run
}

/// Changes the links of a rail whose ranks, in either order, are `wanted`.
pub fn change(
    run: &mut Run,
    rail: u32,
    wanted: impl Fn(u32, u32) -> bool,
    how: impl Fn(&mut Link),
) {
    for link in &mut run.links {
        let [from, to] = [link.from, link.to].map(|at| &run.ends[at as usize]);
        if from.rail == rail && (wanted(from.rank, to.rank) || wanted(to.rank, from.rank)) {
            how(link);
        }
    }
}

pub fn stop(result: LinkResult, step: Option<Step>, error: LinkError) -> impl Fn(&mut Link) {
    move |link| {
        let (from, to, error) = (link.from, link.to, Some(error));
        *link = Link { from, to, result, step, error, tries: 2, ..Link::default() };
    }
}

pub fn finding(code: &str, severity: Severity, summary: &str, fix: &str) -> Finding {
    let (code, summary) = (code.to_owned().into(), summary.into());
    Finding { code, severity, summary, fix: Fix::advice(fix), ..Finding::default() }
}

pub fn find(run: &mut Run, finding: Finding, ranks: &[u32], blame: Option<Blame>) {
    let hosts: Vec<_> = ranks.iter().copied().map(name).collect();
    run.status = run.status.worst(finding.status());
    if blame != Some(Blame::Path) {
        for &rank in ranks {
            let status = &mut run.ranks[rank as usize].status;
            *status = status.worst(finding.status());
        }
        run.bad_hosts.extend(hosts.iter().filter(|_| finding.status() == Status::Fail).cloned());
    }
    run.findings.push(RunFinding {
        finding,
        hosts,
        ranks: ranks.into(),
        blame,
        ..RunFinding::default()
    });
}

/// A port that drops full frames, a dead path, a low limit, a slow port and a link that needed a
/// second try. The run needs at least four hosts and two rails.
pub fn faulty(hosts: u32, rails: u32, pairs: Pairs, with_bandwidth: bool) -> Run {
    let mut run = healthy(hosts, rails, pairs, with_bandwidth);
    let (small_mtu, slow, low_limit, path) = (hosts / 4, hosts * 3 / 4, hosts / 2, hosts / 8);
    let dropped = stop(LinkResult::Fail, Some(Step::FullMtu), LinkError::NoAnswer);
    change(&mut run, 0, |rank, _| rank == small_mtu, dropped);
    let summary = "mlx5_0 passes 64 bytes but not 4096, to each of 3 peers that reach each other.";
    let fix = "eth0 has MTU 9000, as its peers do, so the switch port is the suspect.";
    let found = finding("path_mtu", Severity::Fail, summary, fix).for_device("mlx5_0");
    find(&mut run, found, &[small_mtu], Some(Blame::Port));

    let far = if pairs == Pairs::All { hosts - 1 } else { path + 1 };
    let dead = stop(LinkResult::Fail, Some(Step::Small), LinkError::NoAnswer);
    change(&mut run, 1, |a, b| (a, b) == (path, far), dead);
    let summary = "nothing passes between them on mlx5_1, though each reaches others.";
    let found = finding("path_dead", Severity::Fail, summary, "Check the switches between them.");
    find(&mut run, found.for_device("mlx5_1"), &[path, far], Some(Blame::Path));

    let summary = "this job can pin 64 KiB; it needs 384 MiB.";
    let fix = "The job lowered it: look for `ulimit -l` in its script and in ~/.bashrc.";
    let evidence = [
        Evidence::new("the job's soft limit", "64 KiB").expecting("384 MiB"),
        Evidence::new("its hard limit", "8 MiB").expecting("384 MiB"),
    ];
    let found = finding("memlock_low", Severity::Fail, summary, fix).with_evidence(evidence);
    find(&mut run, found, &[low_limit], None);
    for rail in 0..rails {
        let untested = stop(LinkResult::Unknown, None, LinkError::NotTested);
        change(&mut run, rail, |rank, _| rank == low_limit, untested);
    }

    if with_bandwidth {
        let throttle = |link: &mut Link| {
            if link.result == LinkResult::Ok {
                (link.gbps, link.slow) = (Some(98.5), true);
            }
        };
        change(&mut run, 1, |rank, _| rank == slow, throttle);
        let summary = "mlx5_1 carries 98.5 Gb/s, where similar links carry 385.";
        let found = finding("link_slow", Severity::Warn, summary, "Check its cable and PCIe link.");
        find(&mut run, found.for_device("mlx5_1"), &[slow], Some(Blame::Port));
    }
    change(
        &mut run,
        0,
        |a, b| (a, b) == (hosts - 1, 0),
        |link| (link.tries, link.retried) = (2, Some(FirstFailure::Late)),
    );
    run
}

/// A faulty run with `size` hosts on each leaf, in which the uplinks of the second leaf are dead.
pub fn with_leaves(hosts: u32, size: u32, pairs: Pairs) -> Run {
    let mut run = faulty(hosts, 2, pairs, false);
    for rank in &mut run.ranks {
        rank.switches = vec!["spine1".into(), format!("leaf{}", rank.rank / size + 1)].into();
    }
    let dead = stop(LinkResult::Fail, Some(Step::Small), LinkError::NoAnswer);
    change(&mut run, 0, |a, b| a / size == 1 && b / size != 1, dead);
    let summary = "the way out of leaf2 passes nothing, on 2 of 2 links.";
    let found = finding("path_dead", Severity::Fail, summary, "An uplink is the suspect.");
    find(
        &mut run,
        found.for_device("mlx5_0"),
        &Vec::from_iter(size..2 * size),
        Some(Blame::Switch),
    );
    let (name, rail, suspect) = ("leaf2".into(), "mlx5_0".into(), Suspect::Uplinks);
    run.findings.rotate_right(1);
    run.findings[0].switch = Some(BlamedSwitch { name, rail, suspect, is_avoidable: true });
    run
}

/// A run whose first rail is partitioned into two halves.
pub fn split(hosts: u32, pairs: Pairs) -> Run {
    let mut run = healthy(hosts, 2, pairs, false);
    let dead = stop(LinkResult::Fail, Some(Step::Small), LinkError::NoAnswer);
    change(&mut run, 0, |a, b| a < hosts / 2 && b >= hosts / 2, dead);
    let summary = "on mlx5_0 these reach each other, but not the other hosts.";
    let found = finding("path_dead", Severity::Fail, summary, "Check the links between switches.");
    let half: Vec<_> = (hosts / 2..hosts).collect();
    find(&mut run, found.for_device("mlx5_0"), &half, Some(Blame::Partition));
    run.findings[0].peers = (0..hosts / 2).map(name).collect();
    run
}
