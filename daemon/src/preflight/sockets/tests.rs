//! Whole surveys of made-up hosts, whose network is a function.

use std::collections::BTreeMap;
use std::net::IpAddr;

use itertools::Itertools;
use rdma_health_probes::library_conf::{Line, parse_nccl};
use rdma_health_probes::{FaultKind, process};

use super::plan::{self, Job};
use super::*;
use crate::node::collect::job_sockets::JobSockets;
use crate::node::facts::LibraryFiles;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::facts::reading::{Partial, Reading};
use crate::node::libraries::Library;
use crate::node::libraries::sockets::tests::addresses;
use crate::preflight::results::{Examination, RunFinding};
use crate::report::SettingEdit;
use crate::units::hostlist;

const ETH1: &str = "NCCL_SOCKET_IFNAME=eth1";

/// A bridge with one address on all hosts comes first, and then the networks 10.1 and 10.2.
fn usual(host: usize) -> String {
    let own = format!("{}.{}", host / 250, host % 250 + 1);
    format!(
        "lo=127.0.0.1/8 br0=172.18.0.1/16 eth1=10.1.{own}/16 eth2=10.2.{own}/16 eth1=fe80::{host:x}/64"
    )
}

fn environment(variables: &str) -> ProcessEnv {
    let pairs = variables.split_whitespace().filter_map(|it| it.split_once('='));
    ProcessEnv {
        limits: process::own_limits(),
        ipc_lock: false,
        cgroup_limits: Reading::Value(Vec::new()),
        variables: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
        container: None,
        wrapper: None,
    }
}

fn seen(env: &ProcessEnv, file: &str, interfaces: &str) -> JobSockets {
    let exported = env.variables.iter().filter(|(name, _)| name.starts_with("NCCL_"));
    let exported = exported.map(|(name, value)| Line::exported(name, value));
    let nccl = exported.chain(parse_nccl(file, "nccl.conf")).collect();
    JobSockets {
        settings: Partial::whole(LibraryFiles { nccl, ..LibraryFiles::default() }),
        addresses: Ok(addresses(interfaces)),
        root: Ok(None),
        namespace: Some(1),
        ephemeral_ports: Some([32768, 60999]),
    }
}

fn examination(host: usize, env: &ProcessEnv, seen: &JobSockets) -> Option<Examination> {
    let job = Job { env, asked: Some(Library::Nccl), tested: Library::Nccl, has_gpu: true };
    let sockets = Plan { token: host as u64, ..plan::make(job, seen) };
    Some(Examination { host: format!("n{host}"), sockets, ..Examination::default() })
}

fn rank(host: usize, variables: &str, interfaces: &str) -> Option<Examination> {
    let env = environment(variables);
    examination(host, &env, &seen(&env, "", interfaces))
}

fn alike(hosts: usize, variables: &str) -> Vec<Option<Examination>> {
    (0..hosts).map(|host| rank(host, variables, &usual(host))).collect()
}

fn network_of(ip: IpAddr) -> u8 {
    if let IpAddr::V4(ip) = ip { ip.octets()[1] } else { 0 }
}

/// Runs a survey. `fault` gets the two hosts and the network, and says how a connection fails.
fn survey(
    ranks: &[Option<Examination>],
    mut fault: impl FnMut(u64, u64, u8) -> Option<Outcome>,
) -> (Survey, usize) {
    let (mut survey, mut rounds) = (Survey::new(ranks), 0);
    while let Some(tasks) = survey.next_tasks() {
        rounds += usize::from(!tasks.is_empty());
        for (rank, task) in tasks {
            let plan = &ranks[rank as usize].as_ref().unwrap().sockets;
            let connect = |(address, token): (Address, u64)| {
                if plan.own_addresses.contains(&address.ip) && token != plan.token {
                    return Outcome::OwnAddress;
                }
                fault(plan.token, token, network_of(address.ip)).unwrap_or(Outcome::Reached)
            };
            let answer = match task {
                Task::Offer => Answer::Offered(plan.offers.clone()),
                Task::Connect { targets, .. } => {
                    assert!(targets.len() <= 20, "rank {rank} has {} targets", targets.len());
                    Answer::Connected(targets.into_iter().map(connect).collect())
                }
            };
            survey.record(rank, Some(answer));
        }
    }
    (survey, rounds)
}

/// Each finding's grade, blame, ranks and variables.
fn verdicts(survey: &Survey) -> Vec<String> {
    let verdict = |found: &RunFinding| {
        let ranks = hostlist::fold(found.ranks.iter().map(|it| format!("n{it}")).collect_vec());
        let blame = found.blame.map_or("none", |it| it.as_str());
        let edit = match &found.finding.fix.edit {
            Some(SettingEdit::Export(all)) => {
                all.iter().map(|it| format!(" {}={}", it.0, it.1)).join("")
            }
            _ => String::new(),
        };
        format!("{} {blame} {ranks}{edit}", found.finding.grade())
    };
    survey.conclude().0.iter().map(verdict).collect()
}

fn on_sound_network(ranks: &[Option<Examination>]) -> Vec<String> {
    verdicts(&survey(ranks, |_, _, _| None).0)
}

fn dropping(ranks: &[Option<Examination>], drops: impl Fn(u64, u64, u8) -> bool) -> Survey {
    survey(ranks, |from, to, network| drops(from, to, network).then_some(Outcome::Silence)).0
}

#[test]
fn a_healthy_job_takes_one_round_and_a_job_on_one_host_none() {
    let (healthy, rounds) = survey(&alike(50, ETH1), |_, _, _| None);
    let (findings, sockets) = healthy.conclude();
    assert_eq!(
        (findings.len(), sockets.iter().filter(|it| it.reached).count(), rounds),
        (0, 50, 1)
    );
    let one_host = vec![rank(0, "NCCL_SOCKET_IFNAME=lo", &usual(0)); 8];
    let (alone, rounds) = survey(&one_host, |_, _, _| Some(Outcome::Silence));
    assert_eq!((verdicts(&alone).len(), alone.conclude().1.len(), rounds), (0, 8, 0));
}

#[test]
fn a_setting_that_fails_everywhere_blames_no_host_and_gets_one_that_works() {
    for (variables, words, fix) in [
        ("", "whose address other hosts have", "NCCL_SOCKET_IFNAME==eth1"),
        ("NCCL_SOCKET_IFNAME=lo", "loopback", "NCCL_SOCKET_IFNAME==eth1"),
        ("NCCL_SOCKET_IFNAME=ib0", "no usable interface", "NCCL_SOCKET_IFNAME==eth1"),
        (
            "NCCL_SOCKET_IFNAME=eth2 NCCL_SOCKET_FAMILY=AF_INET6",
            "no usable interface",
            "NCCL_SOCKET_IFNAME==eth1 NCCL_SOCKET_FAMILY=AF_INET",
        ),
        ("NCCL_SOCKET_IFNAME=eth2 GLOO_SOCKET_IFNAME=eth", "Gloo", "GLOO_SOCKET_IFNAME=eth2"),
    ] {
        for hosts in [2, 5] {
            let survey = dropping(&alike(hosts, variables), |_, _, _| false);
            assert_eq!(verdicts(&survey), [format!("fail rail n[0-{}] {fix}", hosts - 1)]);
            assert!(survey.conclude().0[0].finding.summary.contains(words), "{variables}");
        }
    }
}

#[test]
fn a_host_with_a_setting_of_its_own_is_blamed() {
    for own in ["NCCL_SOCKET_IFNAME=lo", "NCCL_SOCKET_IFNAME=ib0", ""] {
        let mut ranks = alike(4, "NCCL_SOCKET_IFNAME=eth2");
        ranks[2] = rank(2, own, &usual(2));
        assert_eq!(on_sound_network(&ranks), ["fail node n2 NCCL_SOCKET_IFNAME==eth2"], "{own}");
    }
}

#[test]
fn a_filter_is_located() {
    let eth2 = " NCCL_SOCKET_IFNAME==eth2";
    type Drops = fn(u64, u64, u8) -> bool;
    let cases: [(usize, Drops, String); 8] = [
        (4, |_, to, _| to == 0, "fail node n0".into()),
        (3, |from, _, _| from == 1, "fail node n1".into()),
        (2, |_, to, _| to == 1, "fail undecided n[0-1]".into()),
        (9, |_, to, network| to == 3 && network == 1, format!("fail node n3{eth2}")),
        (9, |from, to, _| (from, to) == (3, 4), "fail path n[3-4]".into()),
        (9, |from, to, _| (from < 3) != (to < 3), "fail partition n[0-2]".into()),
        (9, |_, _, network| network == 1, format!("fail rail n[0-8]{eth2}")),
        (9, |_, _, _| true, "fail rail n[0-8]".into()),
    ];
    for (hosts, drops, expected) in cases {
        let survey = dropping(&alike(hosts, ETH1), drops);
        assert_eq!(verdicts(&survey), [expected]);
        assert!(survey.conclude().0[0].finding.fix.summary.contains("ports 32768 to 60999"));
    }
}

#[test]
fn among_thousands_exactly_the_filtered_hosts_are_blamed() {
    let is_bad = |host: u64| (100..132).contains(&host) || host % 97 == 5;
    let findings = dropping(&alike(2000, ETH1), |_, to, _| is_bad(to)).conclude().0;
    let blamed = findings.iter().flat_map(|it| &it.ranks).map(|&it| u64::from(it)).sorted();
    assert_eq!(blamed.collect_vec(), (0..2000).filter(|&it| is_bad(it)).collect_vec());
}

#[test]
fn one_filtered_host_does_not_hide_the_setting_that_works_on_the_rest() {
    let survey = dropping(&alike(6, ""), |_, to, _| to == 4);
    assert_eq!(verdicts(&survey), ["fail rail n[0-5] NCCL_SOCKET_IFNAME==eth1"]);
    assert!(survey.conclude().0[0].finding.fix.summary.contains("but n4"));
}

#[test]
fn hosts_that_name_one_network_differently_get_a_list() {
    let host = |host| {
        let names = if host < 2 { ["eno1", "eno2"] } else { ["ens5", "ens6"] };
        rank(host, "", &usual(host).replace("eth1", names[0]).replace("eth2", names[1]))
    };
    let ranks = (0..4).map(host).collect_vec();
    assert_eq!(on_sound_network(&ranks), ["fail rail n[0-3] NCCL_SOCKET_IFNAME==eno1,ens5"]);
}

#[test]
fn mixed_families_harm_gloo_always_and_nccl_only_without_a_route() {
    let ranks = |variables: &str| {
        let mut ranks = alike(4, variables);
        ranks[3] = rank(3, variables, "eth2=10.2.0.4/16 eth1=fd00::4/64");
        ranks
    };
    assert!(on_sound_network(&ranks(ETH1)).is_empty());
    let gloo = ranks("NCCL_SOCKET_IFNAME=eth2 GLOO_SOCKET_IFNAME=eth1");
    assert_eq!(on_sound_network(&gloo), ["fail node n3 GLOO_SOCKET_IFNAME=eth2"]);
    let unrouted =
        survey(&ranks(ETH1), |_, _, network| (network == 0).then_some(Outcome::NoRoute)).0;
    assert_eq!(verdicts(&unrouted), ["fail node n3 NCCL_SOCKET_IFNAME==eth2"]);
    assert!(unrouted.conclude().0[0].finding.summary.contains("IPv6 on others"));
}

#[test]
fn a_fault_of_only_one_release_of_nccl_warns() {
    let host = |host| rank(host, "", &format!("virbr0=192.168.122.1/24 eth1=10.1.0.{host}/24"));
    let ranks = (0..3).map(host).collect_vec();
    assert_eq!(on_sound_network(&ranks), ["warn rail n[0-2] NCCL_SOCKET_IFNAME==eth1"]);
}

#[test]
fn pods_of_one_host_do_not_share_a_loopback() {
    let mut pods = vec![rank(0, "NCCL_SOCKET_IFNAME=lo", "lo=127.0.0.1/8"); 2];
    let second = &mut pods[1].as_mut().unwrap().sockets;
    (second.namespace, second.token) = (Some(2), 1);
    assert_eq!(on_sound_network(&pods), ["fail rail n[0-1]"]);
}

#[test]
fn one_lost_connection_a_busy_rank_a_dead_one_or_a_failed_read_blames_nobody() {
    let mut tries = BTreeMap::new();
    let first_is_lost = |from, to, network| {
        tries
            .insert((from, to, network), ())
            .is_none()
            .then_some(Outcome::Silence)
            .filter(|_| (from, to) == (1, 2))
    };
    let mut ranks = alike(4, ETH1);
    assert!(verdicts(&survey(&ranks, first_is_lost).0).is_empty());
    let busy = survey(&ranks, |from, to, _| ((from, to) == (1, 2)).then_some(Outcome::Untested)).0;
    assert_eq!(verdicts(&busy), ["unknown none n[1-2]"]);
    let mut dead = dropping(&ranks, |_, to, _| to == 2);
    dead.forget(|rank| rank == 2);
    assert!(verdicts(&dead).is_empty());
    let env = environment(ETH1);
    let addresses = Err(FaultKind::Timeout.because("getifaddrs gave no answer"));
    ranks[1] = examination(1, &env, &JobSockets { addresses, ..seen(&env, "", "") });
    assert_eq!(on_sound_network(&ranks), ["unknown none n1"]);
}

#[test]
fn only_a_job_that_uses_nccl_is_stopped_for_its_sockets() {
    use Certainty::{Assumed, Doubtful, Known};
    use Library::{Nccl, Ucx};
    for (variables, file, asked, tested, has_gpu, expected) in [
        ("", "", Some(Nccl), Nccl, false, Some(Known)),
        (ETH1, "", Some(Ucx), Ucx, true, None),
        ("NCCL_DEBUG=INFO OMPI_COMM_WORLD_RANK=0", "", None, Nccl, false, Some(Known)),
        ("MASTER_ADDR=n0 UCX_TLS=rc", "", None, Ucx, true, Some(Known)),
        ("MASTER_ADDR=n0", "", None, Ucx, false, None),
        ("", "", None, Nccl, true, Some(Assumed)),
        ("OMPI_COMM_WORLD_RANK=0", ETH1, None, Nccl, true, Some(Doubtful)),
        ("NCCL_DEBUG=INFO UCX_TLS=rc", "", None, Ucx, false, Some(Doubtful)),
        ("", ETH1, None, Ucx, false, Some(Doubtful)),
        ("UCX_TLS=rc", ETH1, None, Ucx, true, None),
        ("", "", None, Ucx, false, None),
    ] {
        let env = &environment(variables);
        let plan = plan::make(Job { env, asked, tested, has_gpu }, &seen(env, file, &usual(0)));
        assert_eq!(plan.choices.first().map(|it| it.certainty), expected, "{variables} {file}");
    }
}
