//! Campaigns on a made-up fabric whose cables, addresses and ARP answers can be wrong.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::TransferError;

use super::*;
use crate::preflight::campaign::Scope;
use crate::preflight::campaign::tests::world::{Port, World};
use crate::preflight::results::{Examination, Run};
use crate::report::{Code, Finding, Status};
use crate::units::hostlist;

#[derive(Default)]
struct Fabric {
    hosts: Vec<Examination>,
    /// The network of each port that is not on that of its own number.
    cables: HashMap<Port, u32>,
    /// Whether all ports are on one network.
    is_flat: bool,
    /// Whether `rp_filter` stops traffic between subnets.
    is_strict: bool,
    /// Ports whose links fail at this stage.
    broken: HashMap<Port, Stage>,
    /// Ports for whose address peers learn another port's MAC.
    misheard: HashMap<Port, Port>,
    /// A port whose links to its two neighbours fail only at their first try.
    wavering: Option<Port>,
    /// Two ports that do not resolve each other, although each reaches others.
    unresolved: Option<[Port; 2]>,
    /// How many queries and probes the last run made.
    questions: usize,
}

fn mac((rank, number): Port) -> Mac {
    [2, 0, 0, number as u8, (rank >> 8) as u8, rank as u8]
}

fn address((rank, number): Port) -> Ipv4Addr {
    (10 << 24 | number << 16 | rank).into()
}

impl Fabric {
    fn new(hosts: u32, rails: u32) -> Self {
        let mut hosts = World::new(hosts, rails).ranks.into_iter().flatten().collect_vec();
        for (number, port) in hosts.iter_mut().flat_map(|it| it.ports.iter_mut().enumerate()) {
            port.route.as_mut().unwrap().gid.netdev = Some(format!("eth{number}"));
        }
        Self { hosts, ..Self::default() }
    }

    fn gid(&mut self, (rank, number): Port) -> &mut Gid {
        &mut self.hosts[rank as usize].ports[number as usize].route.as_mut().unwrap().gid
    }

    fn cross(&mut self, rank: u32, numbers: &[u32]) {
        let networks = numbers.iter().cycle().skip(1);
        self.cables.extend(numbers.iter().zip(networks).map(|(&port, &on)| ((rank, port), on)));
    }

    fn set_arp(&mut self, ranks: std::ops::Range<usize>, fault: ArpFault) {
        for host in &mut self.hosts[ranks] {
            host.addressing.arp.insert(1, fault);
            host.addressing.arp_advice = Some("Mend ARP.".into());
            host.findings
                .push(Finding::new(Code::ArpAmbiguous, "").at_most(crate::report::Severity::Info));
        }
    }

    fn are_on_one_network(&self, ports: [Port; 2]) -> bool {
        self.is_flat || ports.iter().map(|it| self.cables.get(it).unwrap_or(&it.1)).all_equal()
    }

    fn attempt(&self, campaign: &Campaign, ends: [u32; 2]) -> Attempt {
        let ports = ends.map(|end| (campaign.end(end).rank, campaign.end(end).port_index.into()));
        let holds = |holder: u32, owner: u32| {
            let extra = campaign.addressing(holder).unwrap().extra.iter().map(|it| it.ip);
            let ip = |end| campaign.roce_gid(end).map(Gid::ip);
            ip(owner).is_some_and(|owned| extra.chain(ip(holder)).contains(&owned))
        };
        let subnets = ends.map(|end| campaign.roce_gid(end).and_then(Gid::subnet));
        let is_unresolved = !self.are_on_one_network(ports)
            || (self.is_strict && subnets[0] != subnets[1])
            || self.unresolved.is_some_and(|pair| ports.iter().all(|it| pair.contains(it)));
        let is_misled = holds(ends[0], ends[1])
            || holds(ends[1], ends[0])
            || ports.iter().any(|it| self.misheard.contains_key(it));
        let stages = ports.iter().filter_map(|it| self.broken.get(it).copied());
        let stages = stages.chain(is_unresolved.then_some(Stage::Connect));
        let stage = stages.chain(is_misled.then_some(Stage::Small)).min();
        let errors = [(); 2].map(|()| stage.map(|stage| (stage, TransferError::Silence)));
        Attempt { receiving: errors.clone(), sending: errors, mtu: 4096, ..Attempt::default() }
    }

    fn table(&self, campaign: &Campaign, rank: u32, queries: &[(u32, Query)]) -> Table {
        let answer = |(end, query): &(u32, Query)| {
            let own = (rank, campaign.end(*end).port_index.into());
            let IpAddr::V4(ip) = query.peer else { return None };
            let peer = (ip.to_bits() & 0xffff, ip.octets()[1].into());
            let answers = self.are_on_one_network([own, peer])
                && [own, peer].iter().all(|it| self.broken.get(it) != Some(&Stage::Connect));
            let learnt = mac(*self.misheard.get(&peer).unwrap_or(&peer));
            Some(Answer { own: Some(mac(own)), peer: answers.then_some(learnt) })
        };
        let interfaces = (0..8).map(|number| (format!("eth{number}"), mac((rank, number))));
        Table { answers: queries.iter().map(answer).collect(), interfaces: interfaces.collect() }
    }

    fn run(&mut self) -> Run {
        let ranks = self.hosts.iter().cloned().map(Some).collect();
        let mut campaign = Campaign::new(ranks, Scope::default());
        while let Some(wave) = campaign.next_wave() {
            for link in wave.links {
                let ends = campaign.ends_of_link(link);
                let mut attempt = self.attempt(&campaign, ends);
                let mut ports =
                    ends.iter().map(|&end| campaign.end(end)).map(|it| (it.rank, it.rail));
                if !wave.is_retest && ports.any(|it| Some(it) == self.wavering) {
                    attempt.sending[0] = Some((Stage::Small, TransferError::Silence));
                }
                campaign.record_attempt(link, attempt);
            }
        }
        let queries = campaign.neighbour_queries();
        for (&rank, queries) in &queries {
            campaign.record_neighbours(rank, queries, self.table(&campaign, rank, queries));
        }
        let pairs = campaign.addressing_probes();
        assert!(
            pairs.iter().flat_map(|&(a, b)| [a, b]).counts().values().all(|&it| it <= MAX_LINKS)
        );
        for &(a, b) in &pairs {
            campaign.record_addressing_probe((a, b), &self.attempt(&campaign, [a, b]));
        }
        self.questions = queries.len() + pairs.len();
        campaign.conclude(&[], None, None)
    }

    /// The grade, code and hosts of each finding, and then the bad hosts.
    fn said(&mut self) -> String {
        let run = self.run();
        let short =
            |hosts: &[String]| hostlist::fold(hosts.iter().map(|it| it.replace("n0000", "n")));
        let findings = run.findings.iter();
        let findings = findings
            .map(|it| format!("{} {} {}", it.finding.grade(), it.finding.code, short(&it.hosts)));
        findings.chain([format!("without {}", short(&run.bad_hosts))]).join("; ").trim_end().into()
    }
}

#[test]
fn a_healthy_run_asks_nothing_even_if_rails_reuse_addresses() {
    let mut fabric = Fabric::new(6, 2);
    for rank in 0..6 {
        fabric.gid((rank, 1)).address = address(((rank + 1) % 6, 0)).to_ipv6_mapped();
    }
    assert_eq!((fabric.said(), fabric.questions), ("without".into(), 0));
}

#[test]
fn both_holders_are_named_and_the_hosts_that_they_misled_are_not() {
    let mut fabric = Fabric::new(8, 2);
    fabric.gid((5, 1)).address = address((1, 1)).to_ipv6_mapped();
    fabric.misheard.insert((1, 1), (5, 1));
    assert_eq!(fabric.said(), "fail address_duplicate n[1,5]; without n[1,5]");
    fabric.broken.insert((3, 0), Stage::Small);
    assert_eq!(fabric.said(), "fail address_duplicate n[1,5]; fail path_dead n3; without n[1,3,5]");
}

#[test]
fn a_holder_whose_links_pass_at_the_second_try_is_not_also_called_lossy() {
    let mut fabric = Fabric { wavering: Some((1, 1)), ..Fabric::new(4, 2) };
    assert!(fabric.said().contains("path_lossy"));
    fabric.gid((2, 1)).address = address((1, 1)).to_ipv6_mapped();
    assert_eq!(fabric.said(), "fail address_duplicate n[1-2]; without n[1-2]");
}

#[test]
fn a_second_address_fails_although_the_ring_passes() {
    let mut fabric = Fabric::new(8, 2);
    let (ip, netdev) = (address((1, 1)).into(), Some("eno1".into()));
    let extra = ExtraAddress { port: 1, ip, prefix_length: Some(16), netdev, is_on_port: false };
    fabric.hosts[5].addressing.extra.push(extra);
    assert_eq!(fabric.said(), "fail address_duplicate n[1,5]; without n[1,5]");
    for rank in [1, 5] {
        fabric.hosts[rank].addressing.boot_id = Some("one machine".into());
    }
    assert_eq!(fabric.said(), "without");
}

#[test]
fn a_holder_outside_the_job_is_named_by_its_mac() {
    let mut fabric = Fabric::new(4, 2);
    fabric.misheard.insert((2, 1), (77, 1));
    assert_eq!(fabric.said(), "fail address_duplicate n2; without");
    assert!(fabric.run().findings[0].finding.summary.contains("02:00:00:01:00:4d"));
}

#[test]
fn ports_that_do_not_answer_arp_give_one_finding() {
    for (ranks, expected) in [(0..6, "n[0-5]; without"), (2..3, "n2; without n2")] {
        let mut fabric = Fabric::new(6, 2);
        fabric.set_arp(ranks.clone(), ArpFault::Silent);
        assert_eq!(fabric.run().status, Status::Ok);
        fabric.broken.extend(ranks.map(|rank| ((rank as u32, 1), Stage::Connect)));
        assert_eq!(fabric.said(), format!("fail arp_ambiguous {expected}"));
    }
}

#[test]
fn a_port_that_does_not_answer_arp_is_named_even_if_most_peers_have_overheard_it() {
    let mut fabric = Fabric { unresolved: Some([(2, 1), (3, 1)]), ..Fabric::new(6, 2) };
    assert_eq!(fabric.said(), "fail path_dead n[2-3]; without");
    fabric.set_arp(0..6, ArpFault::Silent);
    assert_eq!(fabric.said(), "fail arp_ambiguous n[0-5]; without");
}

#[test]
fn contested_arp_is_a_suspect_of_links_that_were_dead_at_first() {
    let mut fabric = Fabric::new(4, 2);
    fabric.set_arp(0..4, ArpFault::Contested);
    assert_eq!(fabric.said(), "info arp_ambiguous n[0-3]; without");
    fabric.wavering = Some((1, 1));
    assert!(fabric.said().contains("warn arp_ambiguous n[0-3]"), "{}", fabric.said());
}

#[test]
fn arp_settings_do_not_hide_a_dead_port() {
    for fault in [ArpFault::Silent, ArpFault::Contested] {
        let mut fabric = Fabric::new(6, 2);
        fabric.set_arp(0..6, fault);
        fabric.broken.insert((3, 1), Stage::Small);
        assert_eq!(fabric.said(), "fail path_dead n3; info arp_ambiguous n[0-5]; without n3");
    }
}

#[test]
fn a_wrong_neighbour_entry_proves_that_another_interface_answers() {
    let mut fabric = Fabric::new(6, 2);
    fabric.misheard.insert((3, 1), (3, 0));
    assert_eq!(fabric.said(), "fail arp_ambiguous n3; without n3");
    let cure = "`sysctl -w net/ipv4/conf/{eth0,eth1}/{arp_announce=2,arp_ignore=1}`";
    assert!(fabric.run().findings[0].finding.fix.summary.contains(cure));
    fabric.set_arp(0..6, ArpFault::Contested);
    assert_eq!(fabric.said(), "fail arp_ambiguous n[0-5]; without");
}

#[test]
fn crossed_cables_are_proved_with_and_without_a_strict_filter() {
    for (is_strict, ports, cure) in [
        (false, &[1, 3][..], "Exchange the cables of eth1 and eth3."),
        (true, &[1, 3], "Exchange the cables of eth1 and eth3."),
        (
            true,
            &[0, 1, 2],
            "Move the cables from eth0 to eth1, from eth1 to eth2, from eth2 to eth0.",
        ),
    ] {
        let mut fabric = Fabric { is_strict, ..Fabric::new(6, 4) };
        fabric.cross(4, ports);
        assert_eq!(fabric.said(), "fail rails_swapped n4; without n4");
        assert!(fabric.run().findings[0].finding.fix.summary.starts_with(cure));
    }
}

#[test]
fn crossed_cables_are_proved_on_infiniband() {
    let mut fabric = Fabric::new(4, 2);
    for port in fabric.hosts.iter_mut().flat_map(|it| &mut it.ports) {
        port.transport = Transport::Infiniband;
    }
    fabric.cross(0, &[0, 1]);
    assert_eq!(fabric.said(), "fail rails_swapped n0; without n0");
}

#[test]
fn of_two_hosts_neither_is_left_out_for_a_swap() {
    let mut fabric = Fabric::new(2, 2);
    fabric.cross(0, &[0, 1]);
    assert_eq!(fabric.said(), "fail rails_swapped n[0-1]; without");
}

#[test]
fn a_host_whose_ports_are_all_dead_is_not_swapped() {
    for (is_flat, stage) in itertools::iproduct!([false, true], [Stage::Connect, Stage::Small]) {
        let mut fabric = Fabric { is_flat, ..Fabric::new(5, 2) };
        fabric.broken.extend([((2, 0), stage), ((2, 1), stage)]);
        assert_eq!(fabric.said(), "fail path_dead n2; without n2");
    }
}

#[test]
fn subnets_in_each_others_places_fail_only_if_the_links_are_dead() {
    let mut fabric = Fabric { is_flat: true, ..Fabric::new(4, 2) };
    fabric.gid((2, 0)).address = address((2, 1)).to_ipv6_mapped();
    fabric.gid((2, 1)).address = address((2, 0)).to_ipv6_mapped();
    assert_eq!(fabric.said(), "info rails_swapped n2; without");
    fabric.is_flat = false;
    fabric.cross(2, &[0, 1]);
    assert_eq!(fabric.said(), "fail rails_swapped n2; without n2");
    assert!(fabric.run().findings[0].finding.fix.summary.contains("and their addresses too"));
}

#[test]
fn among_10_000_ranks_each_fault_is_named_and_no_other_host() {
    let mut fabric = Fabric { is_strict: true, ..Fabric::new(10_000, 4) };
    let swapped = [17, 18, 5000, 9999];
    swapped.iter().for_each(|&rank| fabric.cross(rank, &[0, 3]));
    fabric.gid((700, 2)).address = address((8000, 2)).to_ipv6_mapped();
    let run = fabric.run();
    let named = run
        .findings
        .iter()
        .flat_map(|it| it.ranks.iter().map(|&rank| (it.finding.code.known(), rank)));
    let expected = swapped.map(|rank| (Some(Code::RailsSwapped), rank)).into_iter();
    let expected = expected.chain([700, 8000].map(|rank| (Some(Code::AddressDuplicate), rank)));
    assert_eq!(named.collect::<HashSet<_>>(), expected.collect());
}
