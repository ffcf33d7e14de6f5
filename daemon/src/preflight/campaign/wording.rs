//! What a verdict on the fabric means, in words, and what to do about it.

use rdma_health_probes::verbs::traffic::{SMALL_BYTES, Stage, TransferError};

use super::codes::RunCode;
use super::graph::Verdict;
use super::speed::Shortfall;
use super::{Aspect, Attempt, Campaign, rails};
use crate::preflight::results::{Blame, JobPort, Library};
use crate::report::rail::{Gid, Transport};
use crate::report::{Evidence, Finding};
use crate::text::count;
use crate::units::hostlist;

const MAX_PATHS_NAMED: usize = 5;

/// What the links of a verdict do, which most of them agree on.
struct Symptom {
    code: RunCode,
    /// Follows the name of a port.
    does: String,
    evidence: Option<Evidence>,
}

pub struct Case<'a> {
    pub campaign: &'a Campaign,
    pub verdict: &'a Verdict,
    pub aspect: Aspect,
}

impl Case<'_> {
    fn port(&self, end: u32) -> &JobPort {
        &self.campaign.end(end).port
    }

    fn hosts(&self, ends: &[u32]) -> String {
        hostlist::fold(ends.iter().map(|&end| self.campaign.host(end)))
    }

    fn attempts(&self) -> impl Iterator<Item = (u32, &Attempt)> {
        let attempt = |&link: &u32| Some((link, &self.campaign.failures.get(&link)?.0));
        self.verdict.links.iter().filter_map(attempt)
    }

    fn symptom(&self) -> Option<Symptom> {
        if self.aspect == Aspect::Speed {
            let all = self.verdict.links.iter().filter_map(|&link| self.campaign.shortfall(link));
            return all.max_by(|a, b| a.gbps.total_cmp(&b.gbps)).map(slowness);
        }
        let with_setback = |(_, attempt)| Some((Attempt::first_setback(attempt)?, attempt.mtu));
        let mut setbacks: Vec<_> = self.attempts().filter_map(with_setback).collect();
        setbacks.sort_unstable();
        let ((stage, mishap), mtu) =
            setbacks.chunk_by(|a, b| a.0 == b.0).max_by_key(|it| it.len())?[0];
        let doing = match stage {
            Stage::Connect => "connecting",
            Stage::Small | Stage::Full => "sending",
            Stage::Write => "writing remote memory",
            Stage::Read => "reading remote memory",
        };
        let (code, does) = match (stage, mishap) {
            (Stage::Connect, TransferError::Silence) => {
                (RunCode::PathDead, "finds no neighbour".into())
            }
            (Stage::Connect, _) => (RunCode::PathDead, "cannot connect".into()),
            (Stage::Small, TransferError::Silence) => (RunCode::PathDead, self.silence().into()),
            (_, TransferError::Silence) => {
                (RunCode::PathMtu, format!("passes {SMALL_BYTES} bytes but not {mtu}"))
            }
            (_, TransferError::WrongBytes) => {
                (RunCode::TransferFailed, format!("gets the wrong bytes when {doing}"))
            }
            (_, TransferError::Refused(_)) => {
                (RunCode::TransferFailed, format!("is refused when {doing}"))
            }
        };
        let evidence = if let TransferError::Refused(why) = mishap {
            Some(Evidence::new(doing, why))
        } else {
            None
        };
        Some(Symptom { code, does, evidence })
    }

    /// Says which way packets still pass, where that is the same with each partner of one port.
    fn silence(&self) -> &'static str {
        let heard = |(link, attempt): (u32, &Attempt)| {
            let has_come = |side: usize| !matches!(attempt.received[side], Some((Stage::Small, _)));
            let own = usize::from(self.campaign.link(link).to == self.verdict.ports[0]);
            (has_come(own), has_come(1 - own))
        };
        let is_always = |way| {
            self.verdict.blame == Blame::Port && self.attempts().map(heard).all(|it| it == way)
        };
        match () {
            () if is_always((true, false)) => "receives but gets nothing out",
            () if is_always((false, true)) => "sends but receives nothing",
            () => "passes nothing",
        }
    }

    /// A port whose GID is of another kind than that of the ports it fails with, although it has a
    /// better one. That tells even two hosts apart.
    pub fn odd_gid(&self) -> Option<(u32, Finding)> {
        let kind = |gid: &Gid| (gid.is_ipv4(), gid.is_link_local(), gid.roce_version);
        let route = |end: u32| self.port(end).route.as_ref();
        let Verdict { blame, ports, peers, .. } = self.verdict;
        let is_single =
            matches!(blame, Blame::Port | Blame::Undecided) && self.aspect == Aspect::Reach;
        ports.iter().filter(|_| is_single).find_map(|&end| {
            let (own, port) = (route(end)?, self.port(end));
            let theirs = route(*peers.iter().chain(ports).find(|&&other| other != end)?)?;
            let is_odd = kind(&own.gid) != kind(&theirs.gid) && theirs.better_gid_index.is_none();
            let better = own.better_gid_index.filter(|_| is_odd)?;
            let summary = format!(
                "{} uses GID {}, which is {}, and cannot reach its peers, whose GIDs are {}.",
                rails::name(port),
                own.gid.index,
                gid_kind(&own.gid),
                gid_kind(&theirs.gid)
            );
            let advice = format!("Set {}={better} on this host, or unset it.", gid_variable(port));
            Some((end, RunCode::GidIndexWrong.raise(summary, advice)))
        })
    }

    pub fn finding(&self) -> Option<Finding> {
        let Verdict { blame, ports, peers, links } = self.verdict;
        let Symptom { code, does, evidence } = self.symptom()?;
        let rail = &self.campaign.run.rails[self.campaign.end(ports[0]).rail as usize];
        let summary = match blame {
            Blame::Port => {
                let whom = match peers.len() {
                    0 => "even to itself".into(),
                    2 => "with both of 2 peers that reach each other".into(),
                    _ => "with each of 3 or more peers that reach each other".to_owned(),
                };
                format!("{} {does}, {whom}.", rails::name(self.port(ports[0])))
            }
            Blame::Partition => format!(
                "{rail} {does} between these hosts and {}, though each side reaches itself.",
                if peers.len() <= 64 {
                    self.hosts(peers)
                } else {
                    format!("the other {}", peers.len())
                }
            ),
            Blame::Path => {
                let name = |&link: &u32| {
                    let link = self.campaign.link(link);
                    format!("{} and {}", self.campaign.host(link.from), self.campaign.host(link.to))
                };
                let mut paths: Vec<_> = links.iter().take(MAX_PATHS_NAMED).map(name).collect();
                if links.len() > MAX_PATHS_NAMED {
                    paths.push(count(links.len() - MAX_PATHS_NAMED, "more pair"));
                }
                format!("{rail} {does} between {}, though each reaches others.", paths.join("; "))
            }
            Blame::Rail if peers.is_empty() => {
                format!("{rail} {does}, between any two that were tried.")
            }
            Blame::Rail => format!(
                "{rail} {does} on most links: at most {} of {} hosts reach each other.",
                peers.len(),
                peers.len() + ports.len()
            ),
            _ => format!(
                "{rail} {does} between these two. With two hosts, it cannot be told which is at fault."
            ),
        };
        Some(code.raise(summary, self.advice(code)).with_evidence(evidence))
    }

    fn advice(&self, code: RunCode) -> String {
        let Verdict { blame, ports, peers, .. } = self.verdict;
        let (port, peer) = (self.port(ports[0]), peers.first().map(|&end| self.port(end)));
        let key = |port: &JobPort| Some(port.route.as_ref()?.pkey?.partition());
        let is_all_in_doubt = || {
            let better = |&end: &u32| self.port(end).route.as_ref()?.better_gid_index;
            ports.iter().all(|end| better(end).is_some())
        };
        let is_dead = code == RunCode::PathDead;
        match (blame, code) {
            _ if is_dead && is_all_in_doubt() => format!(
                "The GID in use is not the port's first routable one: try without {}.",
                gid_variable(port)
            ),
            _ if is_dead && peer.is_some_and(|peer| key(peer) != key(port)) => {
                "Its peers use another partition: compare the P_Key tables and the job's PKEY setting.".into()
            }
            (Blame::Undecided, _) => "Run it again with a third host.".into(),
            (Blame::Path, _) => {
                "The suspect is a link between switches, or a filter for that pair. Leaving out either host avoids it.".into()
            }
            (Blame::Port, RunCode::PathMtu) => match (&port.netdev, port.netdev_mtu) {
                (Some(netdev), Some(mtu)) if peer.is_some_and(|it| it.netdev_mtu == Some(mtu)) => {
                    format!("{netdev} has MTU {mtu}, as its peers do, so the switch port is the suspect.")
                }
                _ => "Compare the MTU of its switch port with its own and its peers'.".into(),
            },
            (_, RunCode::PathMtu) => "Compare the MTU of the switches and their uplinks with the hosts'.".into(),
            (Blame::Partition, _) => "The suspects are the links and routes between the two sides' switches.".into(),
            (Blame::Port, RunCode::LinkSlow | RunCode::LinkCrippled) => {
                "The suspects are its cable, its PCIe link and a rate limit; `rdma-health check` there shows errors and PCIe.".into()
            }
            (_, RunCode::LinkSlow | RunCode::LinkCrippled) => {
                "The suspects are other jobs' traffic, the hosts' PCIe slots and flow control.".into()
            }
            (_, RunCode::TransferFailed) => "The suspects are the card, its firmware and the IOMMU: see the kernel's log.".into(),
            _ => match port.transport {
                Transport::Roce => "The suspects are the address and routes, the switch's VLAN, and a filter on UDP port 4791.",
                Transport::Efa => "The suspects are the security group, which must admit itself, and the subnet.",
                _ => "The suspects are the cabling, the partition, and the subnet manager's routes.",
            }
            .into(),
        }
    }
}

fn slowness(shortfall: Shortfall) -> Symptom {
    let three_digits = |gbps: f32| {
        let decimals = (2.0 - gbps.max(1e-4).log10().floor()).max(0.0) as usize;
        format!("{gbps:.decimals$}")
    };
    let beside = if shortfall.is_of_like { "its like carry" } else { "its rate is" };
    let (gbps, expected) = (three_digits(shortfall.gbps), three_digits(shortfall.expected));
    Symptom {
        code: if shortfall.is_crippling() { RunCode::LinkCrippled } else { RunCode::LinkSlow },
        does: format!("carries at most {gbps} Gb/s where {beside} {expected}"),
        evidence: None,
    }
}

const fn gid_variable(port: &JobPort) -> &'static str {
    match port.library {
        Library::Nccl => "NCCL_IB_GID_INDEX",
        Library::Ucx => "UCX_IB_GID_INDEX",
    }
}

fn gid_kind(gid: &Gid) -> String {
    let family = match () {
        () if gid.is_ipv4() => "IPv4",
        () if gid.is_link_local() => "link-local",
        () => "IPv6",
    };
    gid.roce_version.map_or(family.into(), |version| format!("{family} on RoCE v{version}"))
}
