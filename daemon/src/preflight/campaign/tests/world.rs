//! A made-up fabric with planted faults, on which a campaign runs to its end.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::Ipv4Addr;

use rdma_health_probes::verbs::traffic::{Address, MAX_LINKS, Stage, TransferError};

use super::fabric::Fabric;
use crate::preflight::campaign::{Attempt, Campaign, RankMissing, Scope};
use crate::preflight::results::{Blame, Examination, JobPort, Pairs, Route, Run};
use crate::report::rail::{Gid, Transport};
use crate::report::{Severity, Status};

/// A rank, and the number of its device.
pub type Port = (u32, u32);
/// The code of a finding, one of its ranks, its blame and its device.
pub type Blamed = (String, u32, Option<Blame>, Option<String>);

#[derive(Default)]
pub struct World {
    pub ranks: Vec<Option<Examination>>,
    pub pairs: Pairs,
    pub with_bandwidth: bool,
    /// For each broken port, the stage of the link test at which it fails.
    pub broken: HashMap<Port, Stage>,
    /// Ports that reach only each other.
    pub cut_off: HashSet<Port>,
    pub dead_paths: HashSet<[Port; 2]>,
    /// The share of its rate that a slow port carries.
    pub slow: HashMap<Port, f32>,
    /// Ranks whose ports have a smaller MTU.
    pub small_mtu: Vec<u32>,
    pub busy: HashSet<u32>,
    /// Ranks that die after the first wave.
    pub dying: Vec<u32>,
    /// The share of first tries in which an ARP reply is late.
    pub flakiness: f32,
    pub fabric: Fabric,
}

pub fn port(rank: u32, number: u32) -> JobPort {
    let address = Ipv4Addr::from(10 << 24 | number << 16 | rank).to_ipv6_mapped();
    let gid =
        Gid { index: 3, address, roce_version: Some(2), netdev: None, prefix_length: Some(16) };
    let route = Route {
        gid,
        better_gid_index: None,
        pkey: None,
        mtu: None,
        traffic_class: 0,
        service_level: 0,
        class_setting: Some("NCCL_IB_TC".into()),
        other_classes: Vec::new(),
    };
    JobPort {
        device: format!("mlx5_{number}"),
        port: 1,
        pci_address: Some(format!("0000:{number:02x}:00.0")),
        transport: Transport::Roce,
        rate_gbps: Some(400.0),
        route: Some(route),
        ..JobPort::default()
    }
}

pub fn blamed(code: &str, (rank, number): Port, blame: Blame) -> Blamed {
    (code.into(), rank, Some(blame), (blame != Blame::Node).then(|| format!("mlx5_{number}")))
}

pub fn all_blamed(run: &Run) -> BTreeSet<String> {
    let alarms = run.findings.iter().filter(|it| it.finding.severity != Severity::Info);
    shown(alarms.flat_map(|it| {
        let blamed =
            |&rank| (it.finding.code.to_string(), rank, it.blame, it.finding.device.clone());
        it.ranks.iter().map(blamed)
    }))
}

pub fn shown(all_blamed: impl IntoIterator<Item = Blamed>) -> BTreeSet<String> {
    all_blamed.into_iter().map(|blamed| format!("{blamed:?}")).collect()
}

impl World {
    pub fn scope(&self) -> Scope {
        Scope { pairs: self.pairs, with_bandwidth: self.with_bandwidth, ..Scope::default() }
    }

    /// Each host has one rank. Each rail is a subnet that reaches no other.
    pub fn new(hosts: u32, rails: u32) -> Self {
        let examination = |rank| Examination {
            host: format!("n{rank:05}"),
            status: Status::Ok,
            ports: (0..rails).map(|number| port(rank, number)).collect(),
            ..Examination::default()
        };
        Self { ranks: (0..hosts).map(examination).map(Some).collect(), ..Self::default() }
    }

    pub fn ports(&mut self, rank: usize) -> &mut Vec<JobPort> {
        &mut self.ranks[rank].as_mut().unwrap().ports
    }

    fn stop(&self, [a, b]: [Port; 2]) -> Option<Stage> {
        let is_apart = a.1 != b.1
            || self.cut_off.contains(&a) != self.cut_off.contains(&b)
            || self.dead_paths.contains(&[a.min(b), a.max(b)]);
        let broken = [a, b].into_iter().filter_map(|port| self.broken.get(&port).copied());
        broken.chain(is_apart.then_some(Stage::Small)).chain(self.fabric.stop([a, b])).min()
    }

    /// Returns the run and the number of its waves.
    pub fn run(&self) -> (Run, usize) {
        let mut campaign = Campaign::new(self.ranks.clone(), self.scope());
        for end in 0..campaign.run().ends.len() as u32 {
            let mtu = if self.small_mtu.contains(&campaign.end(end).rank) { 1024 } else { 4096 };
            let gid = Ipv4Addr::LOCALHOST.to_ipv6_mapped();
            campaign.record_address(
                end,
                &Address { gid, lid: 0, mtu, is_reliable: true, srd: None, follows_labels: true },
            );
        }
        let (mut random, mut waves) = (fastrand::Rng::with_seed(7), 0);
        while let Some(wave) = campaign.next_wave() {
            let mut load = vec![0; campaign.run().ends.len()];
            let bursts = self.fabric.has_loss.then(|| campaign.burst_lengths(&wave.links));
            for (at, number) in wave.links.into_iter().enumerate() {
                let link = *campaign.link(number);
                let ends = [link.from, link.to];
                for end in ends {
                    load[end as usize] += 1;
                    assert!(load[end as usize] <= MAX_LINKS && campaign.is_live(end));
                }
                // The simulated fabric identifies a device by a byte of its GID, not by its name.
                let ports = ends.map(|end| {
                    let end = campaign.end(end);
                    (end.rank, end.port.route.as_ref().unwrap().gid.address.octets()[13].into())
                });
                let is_flake = link.tries == 0 && random.f32() < self.flakiness;
                let stop = self.stop(ports).or(is_flake.then_some(Stage::Connect));
                let errors = [(); 2].map(|()| stop.map(|stage| (stage, TransferError::Silence)));
                let attempt = Attempt {
                    receiving: errors.clone(),
                    sending: errors,
                    mtu: 4096,
                    flows: self.fabric.flows(
                        ports,
                        bursts.as_ref().map_or(0, |it| it[at]),
                        &mut random,
                    ),
                };
                if campaign.record_attempt(number, attempt) && self.with_bandwidth {
                    let share = ports
                        .iter()
                        .filter_map(|port| self.slow.get(port))
                        .fold(self.fabric.share(ports), |a, b| b.min(a));
                    let gbps = [(); 2].map(|()| share * (330.0 + 60.0 * random.f32()));
                    campaign.record_speed(number, Some(2e-6), gbps);
                    for (end, (rank, _)) in ends.into_iter().zip(ports).filter(|_| wave.is_retest) {
                        campaign.record_cpu_share(
                            end,
                            if self.busy.contains(&rank) { 0.3 } else { 1.0 },
                        );
                    }
                }
            }
            self.dying
                .iter()
                .for_each(|&rank| campaign.record_missing_rank(rank, RankMissing::Ended));
            waves += 1;
        }
        (campaign.conclude(&[], None, None), waves)
    }
}
