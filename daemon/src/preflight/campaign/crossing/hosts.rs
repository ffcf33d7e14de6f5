//! Which rails each host has, and where its ports have routes.

use std::collections::{HashMap, HashSet};

use ipnet::IpNet;
use itertools::Itertools;

use super::Pair;
use crate::preflight::campaign::Campaign;
use crate::preflight::results::{JobPort, LinkResult, Pairing};
use crate::report::rail::Transport;

pub(super) struct HostPort {
    end: u32,
    rail: u32,
    /// The port has passed on its own rail, on which no link failed. A failure across rails is then
    /// a new fault, and not one that is reported already.
    is_sound: bool,
}

/// The ports of one transport.
pub(super) struct Layout {
    /// Each host's ports, in the library's order.
    pub hosts: Vec<Vec<HostPort>>,
    /// The commonest list of rails.
    pub usual: Vec<u32>,
    host_of: HashMap<u32, usize>,
}

impl Layout {
    pub fn all(campaign: &Campaign) -> Vec<Self> {
        let run = campaign.run();
        let failed = run.links.iter().filter(|link| link.result == LinkResult::Fail);
        let broken: HashSet<u32> = failed.map(|link| campaign.end(link.from).rail).collect();
        let port = |end: u32| {
            let (rail, has_passed) =
                (campaign.end(end).rail, campaign.scores[end as usize].passed > 0);
            HostPort {
                end,
                rail,
                is_sound: has_passed && campaign.is_live(end) && !broken.contains(&rail),
            }
        };
        let layout = |transport: Transport| {
            let ends = (0..).zip(&run.ends).filter(|(_, it)| it.port.transport == transport);
            let by_host = ends.map(|(end, _)| end).chunk_by(|&end| campaign.host(end));
            let hosts =
                by_host.into_iter().map(|(_, ends)| ends.map(port).collect_vec()).collect_vec();
            let lists =
                hosts.iter().counts_by(|ports| ports.iter().map(|it| it.rail).collect_vec());
            let usual = lists.into_iter().map(|(rails, count)| (count, rails.len(), rails)).max();
            let numbered = hosts.iter().enumerate();
            let host_of =
                numbered.flat_map(|(host, ports)| ports.iter().map(move |it| (it.end, host)));
            Self { host_of: host_of.collect(), usual: usual.unwrap_or_default().2, hosts }
        };
        run.ends.iter().map(|it| it.port.transport).unique().map(layout).collect()
    }

    pub fn rails(&self, host: usize) -> impl Iterator<Item = u32> {
        self.hosts[host].iter().map(|port| port.rail)
    }

    /// The hosts form a ring, so `host` may be past the last.
    pub fn sound_end(&self, host: usize, rail: u32) -> Option<u32> {
        let ports = &self.hosts[host % self.hosts.len()];
        ports.iter().find(|it| it.rail == rail && it.is_sound).map(|it| it.end)
    }

    /// Ports of the same two rails, on a host that is unlikely to share a rack's fault with `pair`.
    pub fn far_from(&self, pair: Pair, rails: Pair) -> Option<Pair> {
        let (own, count) =
            ([*self.host_of.get(&pair[0])?, *self.host_of.get(&pair[1])?], self.hosts.len());
        let far =
            (0..3).map(|step| (own[0] + count / 2 + step) % count).find(|it| !own.contains(it))?;
        Some([self.sound_end(far, rails[0])?, self.sound_end(far, rails[1])?])
    }
}

/// Whether `from` is set up to reach `to`, as far as its library and its routes tell. The lack of a
/// route proves no fault, since Linux then looks for an IPv4 peer on the port's own link.
pub fn has_route(from: &JobPort, to: &JobPort) -> bool {
    let (Some(own), Some(theirs)) = (&from.route, &to.route) else { return true };
    let holds_peer =
        |base, length| IpNet::new(base, length).is_ok_and(|it| it.contains(&theirs.gid.ip()));
    match (from.transport, from.pairing) {
        (Transport::Roce, _) if own.gid.roce_version != Some(2) => true,
        (Transport::Roce, Pairing::BySubnet(length)) => {
            length.or(own.gid.prefix_length).is_none_or(|length| holds_peer(own.gid.ip(), length))
        }
        (Transport::Roce, _) => from
            .routes
            .as_ref()
            .is_none_or(|all| all.iter().any(|&(base, length)| holds_peer(base, length))),
        (Transport::Infiniband | Transport::OmniPath, _) => {
            let [own_gid, their_gid] = [own, theirs].map(|it| it.gid.address.segments());
            // Other subnets reach a port by the floating LID in the third group of its GID.
            (own_gid[..4] == their_gid[..4] || their_gid[2] != 0)
                && own.pkey.map(|it| it.partition()) == theirs.pkey.map(|it| it.partition())
        }
        _ => true,
    }
}
