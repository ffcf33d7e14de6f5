//! The blame, the statuses and the bad hosts never depend on a sentence, or on a figure in one.

use rdma_health_probes::verbs::traffic::{Stage, TransferError};

use super::world::{World, all_blamed};
use crate::preflight::campaign::{Attempt, Campaign, PortError, RankMissing, Scope};
use crate::preflight::results::{Pairs, Run};
use crate::report::{Code, Finding, Severity, Status};

/// Calls `run` twice: with one text for all ranks' findings, and with a different text per rank.
/// Asserts that both give the same rank statuses and bad hosts, and returns those two lists.
fn decided(run: impl Fn(&dyn Fn(u32) -> String) -> Run) -> (Vec<Status>, Vec<String>) {
    let [same, different] =
        [run(&|_| "64 KiB".into()), run(&|rank| format!("{rank} KiB"))].map(|run| {
            let statuses: Vec<_> = run.ranks.iter().map(|rank| rank.status).collect();
            (run.status, all_blamed(&run), (statuses, run.bad_hosts))
        });
    assert_eq!(same, different);
    same.2
}

#[test]
fn a_ranks_own_findings_are_judged_by_their_fields() {
    use Severity::{Fail, Warn};
    for (severities, bad) in [([Fail; 3], vec![]), ([Warn, Fail, Warn], vec!["n00001"])] {
        let (statuses, bad_hosts) = decided(|words| {
            let mut world = World::new(3, 1);
            for ((rank, examination), severity) in (0..).zip(&mut world.ranks).zip(severities) {
                let finding = Finding::new(Code::MemlockLow, words(rank)).at_most(severity);
                examination.as_mut().unwrap().findings.push(finding);
            }
            world.run().0
        });
        assert_eq!(statuses, severities.map(Severity::status));
        assert_eq!(bad_hosts, bad);
    }
}

#[test]
fn ports_that_are_refused_on_every_host_exclude_none_whatever_each_driver_says() {
    for (refused, bad) in [(0..3, vec![]), (1..3, vec!["n00001", "n00002"])] {
        let (_, bad_hosts) = decided(|words| {
            let mut campaign = Campaign::new(World::new(3, 1).ranks, Scope::default());
            for end in refused.clone() {
                campaign.record_port_error(end, PortError::Refused(words(end)));
            }
            campaign.conclude(&[], None, None)
        });
        assert_eq!(bad_hosts, bad);
    }
}

#[test]
fn refusals_outvote_another_error_whatever_their_reasons() {
    let (_, bad_hosts) = decided(|words| {
        let mut campaign =
            Campaign::new(World::new(4, 1).ranks, Scope { pairs: Pairs::All, ..Scope::default() });
        while let Some(wave) = campaign.next_wave() {
            for number in wave.links {
                let error = match (campaign.link(number).from, campaign.link(number).to) {
                    (0, 1) => Some((Stage::Full, TransferError::Silence)),
                    (0, to) => Some((Stage::Small, TransferError::Refused(words(to)))),
                    _ => None,
                };
                campaign.record_attempt(
                    number,
                    Attempt { sending: [error, None], ..Attempt::default() },
                );
            }
        }
        let run = campaign.conclude(&[], None, None);
        assert_eq!(run.findings[0].finding.code, Code::TransferFailed);
        run
    });
    assert_eq!(bad_hosts, ["n00000"]);
}

#[test]
fn speeds_that_round_to_one_figure_keep_their_own_grades() {
    // A link fails below 80 Gb/s, a fifth of 400. Both 79.99 and 80.01 are printed as 80.0.
    let mut campaign =
        Campaign::new(World::new(20, 1).ranks, Scope { with_bandwidth: true, ..Scope::default() });
    while let Some(wave) = campaign.next_wave() {
        for number in wave.links {
            let has = |end| campaign.link(number).from == end || campaign.link(number).to == end;
            let gbps =
                [(12, 79.99), (3, 80.01)].into_iter().find(|it| has(it.0)).map_or(400.0, |it| it.1);
            campaign.record_attempt(number, Attempt::default());
            campaign.record_speed(number, None, [gbps; 2]);
        }
    }
    let run = campaign.conclude(&[], None, None);
    assert_eq!([3, 12].map(|rank| run.ranks[rank].status), [Status::Warn, Status::Fail]);
    assert_eq!((run.status, run.bad_hosts), (Status::Fail, vec!["n00012".to_owned()]));
}

#[test]
fn missing_ranks_exclude_their_hosts_unless_all_hosts_lost_one_or_none_joined() {
    let hosts = ["n00000", "n00001", "n00000", "n00001"].map(String::from);
    let never = RankMissing::NeverJoined(std::time::Duration::from_secs(1));
    for (missing, bad) in [
        (vec![(3, never)], vec!["n00001"]),
        (vec![(1, never), (3, never)], vec![]),
        (vec![(2, RankMissing::Ended), (3, RankMissing::Ended)], vec![]),
        (vec![(2, RankMissing::Ended), (3, never)], vec!["n00000", "n00001"]),
    ] {
        let mut ranks = [World::new(2, 1).ranks, World::new(2, 1).ranks].concat();
        missing.iter().filter(|it| it.1 == never).for_each(|it| ranks[it.0 as usize] = None);
        let mut campaign = Campaign::new(ranks, Scope::default());
        missing.iter().for_each(|&(rank, how)| campaign.record_missing_rank(rank, how));
        assert_eq!(campaign.conclude(&hosts, None, None).bad_hosts, bad, "{missing:?}");
    }
}
