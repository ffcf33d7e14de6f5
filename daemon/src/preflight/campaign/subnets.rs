//! Finds hosts whose ports reach each other, but which UCX's settings forbid it to connect.

use itertools::Itertools;

use super::Campaign;
use super::conclude::{Findings, finding};
use super::crossing::has_route;
use crate::node::libraries::Ucx;
use crate::preflight::results::{Blame, JobPort, Library, LinkResult, Pairing};
use crate::report::Code;
use crate::report::rail::Transport;

impl Campaign {
    /// Compares each host with the next, since two neighbours differ if any two hosts do.
    pub(super) fn report_confined_ucx(&self, findings: &mut Findings) {
        let allows = |from: &JobPort, to: &JobPort| {
            let is_confined = (from.library, from.transport) == (Library::Ucx, Transport::Roce)
                && matches!(from.pairing, Pairing::BySubnet(_));
            !is_confined || has_route(from, to)
        };
        let may_connect = |(&a, &b): (&u32, &u32)| {
            let [a, b] = [a, b].map(|end| &self.end(end).port);
            allows(a, b) && allows(b, a)
        };
        let by_host = self.live_ends().chunk_by(|&end| self.host(end));
        let hosts = by_host.into_iter().map(|(_, ends)| ends.collect_vec()).collect_vec();
        let mut neighbours = hosts.iter().tuple_windows();
        let apart = neighbours.find(|(a, b)| !a.iter().cartesian_product(*b).any(may_connect));
        // Where traffic fails, that is the fault to name, and the setting would cure nothing.
        let has_passed = self.run.links.iter().all(|link| link.result == LinkResult::Ok);
        let Some((a, b)) = apart.filter(|_| has_passed) else { return };
        let summary = format!(
            "UCX is confined to each port's own subnet, and {} shares none with {}, although traffic passes.",
            self.host(a[0]),
            self.host(b[0])
        );
        let advice = format!(
            "Export {}=n. If {} is local_subnet, set that to route.",
            Ucx::LOCAL_SUBNET,
            Ucx::REACHABILITY
        );
        let ranks = self.live_ends().map(|end| self.end(end).rank);
        findings.add(finding(Code::PathDead, summary, &advice), Some(Blame::Rail), ranks);
    }
}

#[test]
fn ucx_that_is_confined_to_subnets_fails_on_a_routed_rail() {
    use crate::report::Status;
    for (pairing, status) in [
        (Pairing::BySubnet(None), Status::Fail),
        (Pairing::BySubnet(Some(16)), Status::Ok),
        (Pairing::ByRoute, Status::Ok),
    ] {
        let mut world = super::tests::world::World::new(4, 1);
        for port in world.ranks.iter_mut().flatten().flat_map(|it| &mut it.ports) {
            (port.library, port.pairing) = (Library::Ucx, pairing);
            port.route.as_mut().unwrap().gid.prefix_length = Some(31);
        }
        let (run, _) = world.run();
        assert_eq!((run.status, run.bad_hosts), (status, vec![]));
    }
}
