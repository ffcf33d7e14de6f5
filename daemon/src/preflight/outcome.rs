//! What a run shows about each of its hosts, for that host's daemon. Pure.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use itertools::Itertools;

use super::link_flows::FirstFailure;
use super::results::{Blame, Endpoint, Link, LinkError, LinkResult, Run, RunFinding};
use crate::report::code::TrafficTest;
use crate::report::notice::{Lane, PortOutcome, RunOutcome};
use crate::report::{Code, FindingCode, Severity};

/// The outcome for each host that has a port, by the rank that is to tell it. That rank decides
/// whether the run was private.
pub fn of_hosts(run: &Run) -> BTreeMap<u32, RunOutcome> {
    let evidence = Evidence::new(run);
    let outcome = |ends: &Vec<u32>| {
        let ports = ends.iter().map(|&end| evidence.port(end)).collect();
        let outcome = RunOutcome { is_private: false, min_gbps: run.min_gbps, ports };
        (run.ends[ends[0] as usize].rank, outcome)
    };
    evidence.ends_by_host.values().map(outcome).collect()
}

struct Evidence<'a> {
    run: &'a Run,
    ends_by_host: HashMap<&'a str, Vec<u32>>,
    /// For each endpoint, its links to other hosts, each with the endpoint at the far end.
    links: Vec<Vec<(&'a Link, u32)>>,
    /// The failures for which each endpoint is blamed.
    faults: HashMap<u32, BTreeSet<FindingCode>>,
    /// The endpoints that account for their own bad links, whether they fail or only warn.
    blamed: HashSet<u32>,
    /// For each rail and leaf, the endpoints there that have a clean link.
    working: HashMap<(u32, &'a [String]), Vec<u32>>,
    /// For each host whose GPUs were tested, whether all of them passed with another host.
    gpus: HashMap<&'a str, bool>,
}

fn is_clean(link: &Link) -> bool {
    link.result == LinkResult::Ok
        && !link.packets.is_lossy()
        && link.retried.is_none_or(|why| why == FirstFailure::Late)
}

/// The code under which a node remembers a finding. A fault of addressing leaves dead ports.
fn remembered_code(found: &RunFinding) -> Option<FindingCode> {
    match found.finding.code.known()? {
        Code::RailsSwapped | Code::ArpAmbiguous => Some(Code::PathDead.into()),
        _ => found.finding.code.traffic_test().map(|_| found.finding.code.clone()),
    }
}

impl<'a> Evidence<'a> {
    fn new(run: &'a Run) -> Self {
        let host = |end: &Endpoint| run.ranks[end.rank as usize].host.as_deref();
        let named = (0..).zip(&run.ends).filter_map(|(number, end)| Some((host(end)?, number)));
        let mut links = vec![Vec::new(); run.ends.len()];
        for link in &run.links {
            // One machine can be listed under two names, and its port then has one GID at both ends.
            let ends = run.ends_of(link);
            let [from, to] = ends.map(|end| Some(end.port.route.as_ref()?.gid.address));
            if host(ends[0]) != host(ends[1]) && from != to {
                links[link.from as usize].push((link, link.to));
                links[link.to as usize].push((link, link.from));
            }
        }
        let mut gpus = HashMap::new();
        for gpu in run.gpus.iter().flatten() {
            let has_peer = gpu.peer.as_ref().is_some_and(|peer| *peer != gpu.host);
            *gpus.entry(&*gpu.host).or_insert(true) &= gpu.result == LinkResult::Ok && has_peer;
        }
        let (faults, blamed, working) = Default::default();
        let ends_by_host = named.into_group_map();
        let mut this = Self { run, ends_by_host, links, faults, blamed, working, gpus };
        let works = |&end: &u32| this.links[end as usize].iter().any(|(link, _)| is_clean(link));
        let working = (0..run.ends.len() as u32).filter(works);
        this.working = working.into_group_map_by(|&end| this.leaf(end));
        run.findings.iter().for_each(|found| this.add_blame(found));
        this
    }

    fn leaf(&self, end: u32) -> (u32, &'a [String]) {
        let end = &self.run.ends[end as usize];
        (end.rail, self.run.ranks[end.rank as usize].switches.names())
    }

    fn add_blame(&mut self, found: &RunFinding) {
        let (finding, Some(code)) = (&found.finding, remembered_code(found)) else { return };
        let is_its_own = |host: &&String| match found.blame {
            Some(blame) => matches!(blame, Blame::Port | Blame::Node),
            None => self.run.bad_hosts.binary_search(host).is_ok(),
        };
        let hosts = found.hosts.iter().filter(|_| finding.severity != Severity::Info);
        let ends = hosts.filter(is_its_own).filter_map(|it| self.ends_by_host.get(it.as_str()));
        let is_meant = |&&end: &&u32| {
            let port = &self.run.ends[end as usize].port;
            match &finding.device {
                Some(device) => {
                    *device == port.device
                        && finding.port.is_none_or(|it| it == u32::from(port.port))
                }
                None if finding.code == code => true,
                None => self.links[end as usize].iter().any(|(link, _)| !is_clean(link)),
            }
        };
        for end in ends.flatten().filter(is_meant).copied().collect_vec() {
            self.blamed.insert(end);
            if finding.severity == Severity::Fail {
                self.faults.entry(end).or_default().insert(code.clone());
            }
        }
    }

    fn port(&self, number: u32) -> PortOutcome {
        let (end, links) = (&self.run.ends[number as usize], &self.links[number as usize]);
        // A port passes if some link does, and each link that does not is its peer's doing.
        let passes = |is_good: &dyn Fn(&Link) -> bool| {
            let is_excused = |link: &Link, peer| {
                self.blamed.contains(peer) || link.error == Some(LinkError::NotTested)
            };
            !self.blamed.contains(&number)
                && links.iter().any(|(link, _)| is_good(link))
                && links.iter().all(|(link, peer)| is_good(link) || is_excused(link, peer))
        };
        let host = self.run.ranks[end.rank as usize].host.as_deref().unwrap_or_default();
        let tests = [
            (TrafficTest::Reach, passes(&is_clean)),
            (TrafficTest::Speed, passes(&|it| is_clean(it) && it.gbps.is_some() && !it.slow)),
            (TrafficTest::Gpu, self.gpus.get(host) == Some(&true)),
        ];
        // A port that is alone on its leaf fails just as it would behind a dead switch.
        let leaf @ (_, switches) = self.leaf(number);
        let has_witness = self.working.get(&leaf).into_iter().flatten().any(|&it| it != number);
        let classes = end.port.route.iter().flat_map(|route| route.classes());
        PortOutcome {
            device: end.port.device.clone(),
            port: end.port.port.into(),
            passed: tests.into_iter().filter(|(_, has)| *has).map(|(test, _)| test).collect(),
            faults: self.faults.get(&number).into_iter().flatten().cloned().collect(),
            is_conclusive: !links.is_empty() && (switches.is_empty() || has_witness),
            classes: classes
                .map(|it| Lane { traffic_class: it.value, service_level: it.service_level })
                .collect(),
            drops_a_class: links.iter().any(|it| it.0.error == Some(LinkError::ClassDropped)),
        }
    }
}

#[cfg(test)]
mod tests {
    use rdma_health_probes::verbs::traffic::Stage;

    use super::*;
    use crate::preflight::campaign::tests::fabric::{Harm, Part};
    use crate::preflight::campaign::tests::world::World;

    /// For each host, what is said of its second port.
    fn second_ports(world: &World) -> String {
        let word = |outcome: RunOutcome| match &outcome.ports[1] {
            port if !port.faults.is_empty() && port.is_conclusive => "blamed",
            port if !port.faults.is_empty() => "doubted",
            port if port.passed.contains(&TrafficTest::Reach) => "ok",
            _ => "-",
        };
        of_hosts(&world.run().0).into_values().map(word).join(" ")
    }

    fn with_dead_port(mut world: World, rank: u32) -> World {
        world.broken.insert((rank, 1), Stage::Small);
        world
    }

    #[test]
    fn a_dead_port_is_blamed_and_its_neighbours_pass() {
        assert_eq!(second_ports(&with_dead_port(World::new(4, 2), 2)), "ok ok blamed ok");
    }

    #[test]
    fn nothing_is_proved_without_peers_that_reach_each_other() {
        assert_eq!(second_ports(&World::new(1, 2)), "-");
        assert_eq!(second_ports(&with_dead_port(World::new(1, 2), 0)), "doubted");
        assert_eq!(second_ports(&with_dead_port(World::new(2, 2), 0)), "- -");
        let mut two_names = World::new(2, 2);
        *two_names.ports(1) = two_names.ports(0).clone();
        assert_eq!(second_ports(&two_names), "- -");
    }

    #[test]
    fn no_port_is_confirmed_behind_a_dead_switch() {
        for (sizes, doubted) in [([4, 4, 4], 0), ([1, 4, 4], 1)] {
            let mut world = World::with_leaves(&sizes, 3, 2);
            world.fabric.faults.insert((1, Part::Switch((2, 0))), Harm::Stops(Stage::Small));
            let said = second_ports(&world);
            assert_eq!(
                (said.matches("blamed").count(), said.matches("doubted").count()),
                (0, doubted)
            );
        }
    }
}
