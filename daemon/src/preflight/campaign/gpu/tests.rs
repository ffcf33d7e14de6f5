use rdma_health_probes::verbs::traffic::gpu::{Refusal, Way};

use super::*;
use crate::preflight::campaign::Scope;
use crate::preflight::campaign::tests::world::World;
use crate::preflight::results::{Library, Link, Run};
use crate::report::Status;

fn gpus(numbers: impl IntoIterator<Item = u8>) -> Listing {
    let seen = |number| SeenGpu {
        gpu: Gpu { address: format!("0000:{number:02x}:00.0"), ..Gpu::default() },
        ports: (0..2).map(|index| NearPort { index, is_too_far: false }).collect(),
    };
    Ok(numbers.into_iter().map(seen).collect())
}

/// A campaign on two rails whose ring has passed. `hosts` has the host of each rank.
fn campaign(hosts: &[u32]) -> Campaign {
    let mut known = World::new(hosts.iter().max().unwrap() + 1, 2).ranks;
    let ports = known.iter_mut().flatten().flat_map(|it| &mut it.ports);
    ports.for_each(|port| port.library = Library::Nccl);
    let ranks = hosts.iter().map(|&host| known[host as usize].clone()).collect();
    let mut campaign = Campaign::new(ranks, Scope::default());
    while let Some(wave) = campaign.next_wave() {
        for number in wave.links {
            campaign.record_attempt(number, Default::default());
        }
    }
    assert!(campaign.run.links.iter().all(|it: &Link| it.result == LinkResult::Ok));
    campaign
}

fn attempt(setback: Option<Setback>) -> GpuAttempt {
    let registration = Some(Registration { way: Some(Way::DmaBuf), ..Registration::default() });
    GpuAttempt { registration, setback, ..GpuAttempt::default() }
}

fn unregistered() -> GpuAttempt {
    let peer_memory = Some(Refusal::Failed("ibv_reg_mr failed with EFAULT".into()));
    let registration =
        Registration { way: None, dma_buf: Some(Refusal::NotOfferedByGpu), peer_memory };
    GpuAttempt { registration: Some(registration), ..GpuAttempt::default() }
}

/// Returns the run, and the trials of each round. `outcome` is given the round and the trial.
fn finish(
    mut campaign: Campaign,
    listings: Vec<Listing>,
    outcome: impl Fn(usize, &GpuTrial) -> GpuAttempt,
) -> (Run, Vec<Vec<GpuTrial>>) {
    campaign.plan_gpus((0..).zip(listings));
    let mut rounds = Vec::new();
    while let trials @ [_, ..] = &campaign.next_gpu_trials()[..] {
        trials.iter().for_each(|it| campaign.record_gpu_attempt(it, outcome(rounds.len(), it)));
        rounds.push(trials.to_vec());
    }
    (campaign.conclude(&[], None, None), rounds)
}

#[test]
fn each_gpu_is_tested_once_whichever_ranks_see_it_and_ties_are_shared_out() {
    let none = Err(ObstacleKind::NoGpu.because(""));
    let listings = vec![gpus(0..4), gpus(0..4), gpus([0, 1]), gpus([2]), gpus([3]), none];
    let (run, rounds) = finish(campaign(&[0, 0, 1, 1, 1, 1]), listings, |_, _| attempt(None));
    assert_eq!((run.status, run.findings.len(), rounds.len()), (Status::Ok, 0, 1));
    let rows = run.gpus.unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|it| it.rank)), [0, 0, 0, 0, 2, 2, 3, 4]);
    for (number, row) in rows.iter().enumerate() {
        assert_eq!(row.device, Some(format!("mlx5_{}", number % 2)));
        assert_eq!(row.peer, Some(format!("n0000{}", 1 - number / 4)));
    }
    assert!(rounds[0].iter().all(|it| it.ends[0].port_index == it.ends[1].port_index));
}

#[test]
fn a_host_alone_sends_to_itself() {
    let (run, rounds) = finish(campaign(&[0]), vec![gpus([1])], |_, _| attempt(None));
    assert_eq!((run.status, rounds[0][0].ends[0]), (Status::Ok, rounds[0][0].ends[1]));
}

#[test]
fn only_evidence_against_a_gpu_fails_its_host() {
    let [lost, no_link] =
        [Setback::Request, Setback::Link].map(|kind| attempt(Some(kind("x".into()))));
    let hindered = |side: usize| {
        let mut attempt = attempt(None);
        attempt.obstacles[side] = Some(ObstacleKind::Interrupted.because("x".repeat(9000)));
        attempt
    };
    let mut second_choice = attempt(None);
    let dma_buf = Some(Refusal::Failed("x".into()));
    second_choice.registration =
        Some(Registration { way: Some(Way::PeerMemory), dma_buf, peer_memory: None });
    for (tries, status) in [
        (vec![unregistered()], Status::Fail),
        (vec![attempt(Some(Setback::WrongBytes))], Status::Fail),
        (vec![lost.clone(), lost.clone()], Status::Fail),
        (vec![lost.clone(), attempt(None)], Status::Warn),
        (vec![second_choice], Status::Warn),
        (vec![lost.clone(), no_link.clone()], Status::Unknown),
        (vec![no_link.clone(), lost], Status::Unknown),
        (vec![no_link.clone(), no_link], Status::Unknown),
        (vec![hindered(0)], Status::Unknown),
        (vec![hindered(1), attempt(None)], Status::Ok),
    ] {
        let outcome = |round: usize, trial: &GpuTrial| match trial.ends[0].rank {
            2 => tries[round].clone(),
            _ => attempt(None),
        };
        let (run, rounds) = finish(campaign(&[0, 1, 2, 3]), vec![gpus([7]); 4], outcome);
        assert_eq!((run.status, rounds.len()), (status, tries.len()), "{tries:?}");
        assert_eq!(run.bad_hosts, Vec::from_iter((status == Status::Fail).then_some("n00002")));
        for found in &run.findings {
            let summary = &found.finding.summary;
            assert!(
                summary.starts_with("GPU 0000:07:00.0 through mlx5_0: ") && summary.len() < 500
            );
            assert_eq!(found.ranks, [2]);
        }
        assert!(rounds.get(1).is_none_or(|again| again[0].ends[1] != rounds[0][2].ends[1]));
    }
}

#[test]
fn a_path_that_nccl_avoids_fails_no_job_and_data_direct_keeps_its_acs() {
    let run = |change: fn(&mut SeenGpu), outcome: GpuAttempt| {
        let mut listing = gpus([1]);
        listing.iter_mut().flatten().for_each(change);
        finish(campaign(&[0]), vec![listing], |_, _| outcome.clone()).0
    };
    let far: fn(&mut SeenGpu) = |it| it.ports.iter_mut().for_each(|it| it.is_too_far = true);
    assert_eq!(run(far, unregistered()).status, Status::Warn);
    let passed = run(far, attempt(None));
    assert_eq!((passed.status, passed.findings.len()), (Status::Ok, 1));
    assert_eq!(run(|it| it.gpu.lacks_gpu_direct = true, unregistered()).status, Status::Unknown);
    assert_eq!(run(|it| it.gpu.address = "$(x)".into(), unregistered()).status, Status::Unknown);
    let advice = |change| {
        run(change, attempt(Some(Setback::WrongBytes))).findings.remove(0).finding.fix.summary
    };
    assert!(advice(|_| ()).contains("turn off ACS"));
    assert!(!advice(|it| it.gpu.is_coherent = true).contains("turn off ACS"));
}

#[test]
fn a_large_run_takes_one_round_and_a_fault_of_every_host_is_one_finding() {
    let (hosts, mut listings) = (Vec::from_iter(0..1000), vec![gpus(0..8); 1000]);
    let (run, rounds) = finish(campaign(&hosts), listings.clone(), |_, _| unregistered());
    assert_eq!((rounds.len(), run.findings.len(), run.bad_hosts.len()), (1, 1, 0));
    let sources = itertools::Itertools::counts(rounds[0].iter().map(|it| it.ends[1].rank));
    assert!(sources.values().all(|&count| count <= 16));

    listings[5] = gpus(0..7);
    let (run, _) = finish(campaign(&hosts), listings, |_, _| attempt(None));
    let [found] = &run.findings[..] else { panic!("{:?}", run.findings) };
    assert_eq!((run.status, &found.ranks[..]), (Status::Ok, &[5][..]));
    assert_eq!(found.finding.code, crate::report::Code::GpuCountDiffers);
}
