//! Chooses the paths with which a trial takes a QP to RTR, and keeps their results. Does no I/O.

use std::collections::BTreeMap;

use rdma_health_probes::verbs::{Connections, Path};

use crate::node::facts::Hardware;
use crate::node::facts::trial::{Attempt, Chooser, Errno};
use crate::report::rail::{Choice, Gid, Rail, Transport};

/// The paths to try on each device, by the device's name.
pub type Paths = BTreeMap<String, Vec<(Chooser, Path)>>;

/// Chooses each active rail's default path and those that NCCL and UCX would use. A path with an
/// empty GID entry, a missing P_Key or a lost address is left out, since the rules report those.
pub fn choose(hardware: &Hardware) -> Paths {
    let mut paths = Paths::new();
    for rail in hardware.rails.iter().filter(|rail| rail.active) {
        let of_library = |choice: &Option<Choice>| {
            let choice = choice.as_ref().filter(|choice| choice.used)?;
            let pkey_index = choice.pkey.map(|pkey| pkey.index);
            path(hardware, rail, rail.gid(choice.gid_index?)?, pkey_index, choice.mtu)
        };
        let all = [
            (Chooser::Port, default_path(hardware, rail)),
            (Chooser::Nccl, of_library(&rail.nccl)),
            (Chooser::Ucx, of_library(&rail.ucx)),
        ];
        for (chooser, path) in all.into_iter().filter_map(|(by, path)| Some((by, path?))) {
            let chosen = paths.entry(rail.device.clone()).or_default();
            if chosen.iter().all(|(_, other)| *other != path) {
                chosen.push((chooser, path));
            }
        }
    }
    paths
}

/// The path that needs no library setting, and that any working port accepts.
fn default_path(hardware: &Hardware, rail: &Rail) -> Option<Path> {
    let gid = if rail.transport == Transport::Roce { rail.routable_gid() } else { rail.gid(0) };
    let pkeys = rail.pkeys.iter().flatten().filter(|pkey| pkey.partition() != 0);
    let pkey = pkeys.min_by_key(|pkey| (!pkey.is_full_member(), pkey.index));
    path(hardware, rail, gid?, pkey.map(|pkey| pkey.index), rail.mtu)
}

fn path(
    hardware: &Hardware,
    rail: &Rail,
    gid: &Gid,
    pkey_index: Option<u32>,
    mtu: Option<u32>,
) -> Option<Path> {
    let pkey_index = match rail.transport {
        Transport::Infiniband | Transport::OmniPath => pkey_index?,
        Transport::Roce if resolves_locally(hardware, gid) => pkey_index.unwrap_or(0),
        Transport::Efa => 0,
        // On iWARP only the connection manager can change a QP's state, and it uses TCP for that.
        Transport::Roce | Transport::Iwarp | Transport::Other => return None,
    };
    let (port, gid_index) = (rail.port.try_into().ok()?, gid.index.try_into().ok()?);
    Some(Path { port, gid_index, gid: gid.address, pkey_index: pkey_index.try_into().ok()?, mtu })
}

/// Whether the kernel can find the MAC for this GID at RTR without sending a packet. A port has a
/// GID derived from its MAC even if its interface lacks that address, so this must be checked.
fn resolves_locally(hardware: &Hardware, gid: &Gid) -> bool {
    let is_local = |netdev| hardware.interfaces.local_addresses.contains(&(netdev, gid.ip()));
    // For a link-local RoCE v1 GID, ib_resolve_unicast_gid_dmac takes the MAC from the GID itself.
    (gid.roce_version == Some(1) && gid.is_link_local()) || gid.netdev.clone().is_some_and(is_local)
}

struct PathResult {
    path: Path,
    /// The result is `None` if the trial ended before it tried this path.
    result: Option<Result<(), Errno>>,
    /// How many trials in a row have refused this path.
    refusals: u32,
}

/// The results of the paths on one device, as of its last trial.
#[derive(Default)]
pub struct PathHistory {
    paths: Vec<PathResult>,
    /// The active MTU in bytes, by port number.
    pub mtus: BTreeMap<u8, u32>,
    pub dma_buf: Option<bool>,
}

impl PathHistory {
    fn result_of(&self, path: &Path) -> Option<&PathResult> {
        self.paths.iter().find(|answer| answer.path == *path)
    }

    pub fn record(&mut self, asked: &[(Chooser, Path)], found: &Connections) {
        let answer = |&(_, path): &(Chooser, Path)| {
            let refusal = found.paths.iter().find(|it| it.0 == path).map(|it| it.1.clone());
            let result = refusal.map(|it| it.map_or(Ok(()), Err));
            let before = self.result_of(&path).map_or(0, |answer| answer.refusals);
            let refusals =
                if matches!(result, Some(Err(_))) { before.saturating_add(1) } else { 0 };
            PathResult { path, result, refusals }
        };
        let paths = asked.iter().map(answer).collect();
        *self = Self { paths, mtus: found.mtus.clone(), dma_buf: found.dma_buf };
    }

    /// Whether one of `paths` is new, or has been refused, but fewer than `retries` times.
    pub fn want_trial(&self, paths: &[(Chooser, Path)], retries: u32) -> bool {
        let is_unsettled = |answer: &PathResult| (1..retries).contains(&answer.refusals);
        paths.iter().any(|(_, path)| self.result_of(path).is_none_or(is_unsettled))
    }

    /// Returns results only for the paths chosen now, so a change of GID ends a refusal at once.
    pub fn attempts(&self, paths: &[(Chooser, Path)], is_once: bool) -> Vec<Attempt> {
        let attempt = |&(chooser, path): &(Chooser, Path)| Attempt {
            chooser,
            path,
            result: self.result_of(&path).and_then(|answer| answer.result.clone()),
            confirmed: is_once || self.result_of(&path).is_some_and(|it| it.refusals > 1),
        };
        paths.iter().map(attempt).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::facts::Interfaces;
    use crate::report::rail::PKey;

    /// The chooser, GID index and P_Key index of each path, where NCCL takes `gid_index`.
    fn chosen(transport: Transport, gid_index: u32, pkey: Option<PKey>) -> String {
        let table = [("fe80::1", 1), ("fe80::1", 2), ("::ffff:192.0.2.1", 2), ("2001:db8::1", 2)];
        let gid = |((address, version), index): ((&str, u8), u32)| Gid {
            index,
            address: address.parse().unwrap(),
            roce_version: Some(version),
            netdev: Some("eth1".into()),
            prefix_length: None,
        };
        let gid_index = Some(gid_index);
        let rail = Rail {
            transport,
            active: true,
            gids: Some(table.into_iter().zip(0..).map(gid).collect()),
            pkeys: pkey.map(|pkey| vec![pkey, PKey { index: 3, key: 0x8001 }]),
            nccl: Some(Choice { used: true, gid_index, pkey, ..Choice::default() }),
            ..Rail::default()
        };
        let local = ["192.0.2.1", "2001:db8::1"].map(|ip| ("eth1".into(), ip.parse().unwrap()));
        let hardware = Hardware {
            rails: vec![rail],
            interfaces: Interfaces { local_addresses: local.into(), ..Interfaces::default() },
            ..Hardware::default()
        };
        let words =
            |(by, it): (Chooser, Path)| format!("{by:?} {} {}", it.gid_index, it.pkey_index);
        Vec::from_iter(choose(&hardware).into_values().flatten().map(words)).join(", ")
    }

    #[test]
    fn each_path_is_tried_once_and_none_that_would_send_a_packet() {
        let limited = Some(PKey { index: 1, key: 0x7fff });
        for (transport, gid_index, pkey, expected) in [
            (Transport::Roce, 2, None, "Port 2 0"),
            (Transport::Roce, 3, None, "Port 2 0, Nccl 3 0"),
            (Transport::Roce, 0, None, "Port 2 0, Nccl 0 0"),
            (Transport::Roce, 1, None, "Port 2 0"),
            (Transport::Roce, 9, None, "Port 2 0"),
            (Transport::Infiniband, 0, limited, "Port 0 3, Nccl 0 1"),
            (Transport::Infiniband, 0, None, ""),
            (Transport::Efa, 0, None, "Port 0 0"),
            (Transport::Iwarp, 0, None, ""),
        ] {
            assert_eq!(chosen(transport, gid_index, pkey), expected, "{transport:?} {gid_index}");
        }
    }

    #[test]
    fn a_refusal_is_confirmed_by_a_second_and_ends_with_its_gid() {
        let at = |gid: &str| {
            [(
                Chooser::Port,
                Path { port: 1, gid_index: 1, gid: gid.parse().unwrap(), pkey_index: 0, mtu: None },
            )]
        };
        let (old, new) = (at("2001:db8::1"), at("2001:db8::2"));
        let (mut history, mut refused) = (PathHistory::default(), Connections::default());
        refused.paths.push((old[0].1, Some("EINVAL".into())));
        for (confirmed, is_retried) in [(false, true), (true, true), (true, false)] {
            history.record(&old, &refused);
            assert_eq!(history.attempts(&old, false)[0].confirmed, confirmed);
            assert_eq!(history.want_trial(&old, 3), is_retried);
        }
        assert!(history.attempts(&new, false)[0].result.is_none() && history.want_trial(&new, 3));
    }
}
