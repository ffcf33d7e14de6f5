//! RoCE ports that lack their IP address, and are left with another GID such as a link-local one.
//!
//! Such a port cannot reach peers that have their addresses, so it fails and sends nothing. If the
//! port lacks its address on every host, the GIDs are of one kind again. The job then runs unless
//! a router is in the way, and only traffic can tell that.

use std::collections::HashMap;

use crate::node::rules::Verdict;
use crate::preflight::results::{Examination, JobPort};
use crate::report::{Code, Finding, Severity};

const ADVICE: &str = "Every host's port is alike, so it was tested with the GID that the library \
                      takes. Tell an admin: `rdma-health check` on the node says more.";

fn is_about(finding: &Finding, port: &JobPort) -> bool {
    finding.code == Code::RoceGidMissing
        && finding.severity == Severity::Fail
        && (finding.device.as_ref(), finding.port) == (Some(&port.device), Some(port.port.into()))
}

/// Takes the route from each port that lacks its address, unless its peers' ports all do too. In
/// that case the failure becomes a warning.
pub fn settle(examinations: &mut [Option<Examination>]) {
    let all = examinations.iter().flatten();
    if !all.clone().flat_map(|it| &it.findings).any(|it| it.code == Code::RoceGidMissing) {
        return;
    }
    // For each name of a port: the kind of GID that it is left with everywhere, its first host, and
    // whether another host has it.
    let mut shared_kinds = HashMap::new();
    for Examination { host, ports, findings, .. } in all {
        for port in ports {
            let route =
                port.route.as_ref().filter(|_| findings.iter().any(|it| is_about(it, port)));
            let kind = route.map(|it| (it.gid.family(), it.gid.roce_version));
            let (shared, first_host, has_peers) =
                shared_kinds.entry(port.name()).or_insert_with(|| (kind, host.clone(), false));
            *shared = shared.filter(|_| *shared == kind);
            *has_peers |= first_host != host;
        }
    }
    for Examination { ports, findings, status, .. } in examinations.iter_mut().flatten() {
        for port in ports {
            let Some(finding) = findings.iter_mut().find(|it| is_about(it, port)) else { continue };
            if matches!(shared_kinds[&port.name()], (Some(_), _, true)) {
                *finding = finding.clone().at_most(Severity::Warn).with_advice(ADVICE);
                *status = Verdict::of(&Vec::from_iter(&*findings)).status;
            } else {
                port.route = None;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::preflight::campaign::tests::world::World;
    use crate::report::Status;

    fn lose_address(world: &mut World, rank: usize) {
        world.ports(rank)[1].route.as_mut().unwrap().gid.address = "fe80::1".parse().unwrap();
        let finding = Finding::new(Code::RoceGidMissing, "").for_device("mlx5_1").for_port(1);
        let examination = world.ranks[rank].as_mut().unwrap();
        (examination.findings, examination.status) = (vec![finding], Status::Fail);
    }

    #[test]
    fn a_port_without_its_address_fails_unless_all_its_peers_are_alike() {
        for (hosts, losers, status) in
            [(4, 1, Status::Fail), (4, 3, Status::Fail), (1, 1, Status::Fail), (4, 4, Status::Warn)]
        {
            let mut world = World::new(hosts, 2);
            (0..losers).for_each(|rank| lose_address(&mut world, rank));
            let run = world.run().0;
            let silent = run.ends.iter().filter(|end| end.port.route.is_none()).count();
            let expected = if status == Status::Fail { losers } else { 0 };
            assert_eq!((run.status, silent), (status, expected), "{losers} of {hosts}");
        }
    }
}
