//! Turns a diagnosis of the fabric into a finding: its code, its words and its advice.

use std::mem::discriminant;

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::{SMALL_BYTES, Stage, TransferError};

use super::conclude::finding;
use super::graph::Diagnosis;
use super::speed::Shortfall;
use super::{Aspect, Attempt, Campaign};
use crate::node::libraries::{Nccl, Ucx};
use crate::preflight::results::{Blame, JobPort, Library};
use crate::report::rail::{Gid, Transport};
use crate::report::{Code, Evidence, Finding, Fix, Severity};
use crate::text::{count, shell_word};
use crate::units::hostlist;

const MAX_PATHS_NAMED: usize = 5;
const MAX_PEERS_NAMED: usize = 64;

/// How most of a diagnosis's links fail.
pub struct Symptom {
    pub code: Code,
    pub severity: Severity,
    /// A verb phrase that follows the name of a port or rail, such as "cannot connect".
    pub does: String,
    /// Whole sentences that end the summary.
    pub detail: String,
    pub evidence: Vec<Evidence>,
    /// Takes the place of the usual advice for the code.
    pub fix: Option<Fix>,
}

impl Symptom {
    pub const fn new(code: Code, severity: Severity, does: String) -> Self {
        Self { code, severity, does, detail: String::new(), evidence: Vec::new(), fix: None }
    }
}

pub struct Describer<'a> {
    pub campaign: &'a Campaign,
    pub diagnosis: &'a Diagnosis,
    pub aspect: Aspect,
}

impl Campaign {
    /// Advises to select on every host the ports that the rank of `end` has.
    pub(super) fn select_alike(&self, end: u32) -> String {
        let end = self.end(end);
        let ports = self.examinations[end.rank as usize].iter().flat_map(|it| &it.ports);
        let list = ports.map(|it| format!("{}:{}", it.device, it.port)).join(",");
        let (name, value, more) = match end.port.library {
            Library::Nccl => (Nccl::HCA, format!("={list}"), ""),
            // Without UD, UCX can set up its connections only over such an interface.
            Library::Ucx => (Ucx::DEVICES, list, " Add any TCP interfaces that it lists now."),
        };
        format!(
            "If the hosts name their devices alike, export {name}={} on all.{more}",
            shell_word(&value)
        )
    }
}

impl Describer<'_> {
    fn port(&self, end: u32) -> &JobPort {
        &self.campaign.end(end).port
    }

    fn attempts(&self) -> impl Iterator<Item = (u32, &Attempt)> {
        let attempt = |&link: &u32| Some((link, &self.campaign.failures.get(&link)?.0));
        self.diagnosis.links.iter().filter_map(attempt)
    }

    pub fn symptom(&self) -> Option<Symptom> {
        use TransferError::{Efa, Refused, Silence, WrongBytes};
        if let Some(symptom) = self.partial_symptom() {
            return Some(symptom);
        }
        if self.aspect == Aspect::Speed {
            return self.campaign.shortfall_of_all(&self.diagnosis.links).map(slowness);
        }
        let errors = self.attempts().filter_map(|(_, it)| Some((it.first_error()?, it.mtu)));
        let errors = errors.sorted_unstable().collect_vec();
        // Refusals count as one kind of error, whichever reason the driver gave for each.
        let alike = errors
            .chunk_by(|(a, _), (b, _)| a.0 == b.0 && discriminant(&a.1) == discriminant(&b.1));
        let commonest = alike.max_by_key(|group| group.len())?;
        let ((stage, error), mtu) = (commonest[commonest.len() / 2].0, commonest[0].1);
        let doing = match stage {
            Stage::Connect => "connecting",
            Stage::Small | Stage::Full => "sending",
            Stage::Write => "writing remote memory",
            Stage::Read => "reading remote memory",
        };
        let (code, does) = match (stage, error) {
            (_, Efa(error)) => return Some(super::efa::symptom(*stage, *error, mtu)),
            (Stage::Connect, Silence) => (Code::PathDead, "cannot resolve a peer's address".into()),
            (Stage::Connect, _) => (Code::PathDead, "cannot connect".into()),
            (Stage::Small, Silence) => (Code::PathDead, self.dead_direction().into()),
            (_, Silence) => (Code::PathMtu, format!("passes {SMALL_BYTES} bytes but not {mtu}")),
            (_, WrongBytes) => (Code::TransferFailed, format!("gets the wrong bytes when {doing}")),
            (_, Refused(_)) => (Code::TransferFailed, format!("is refused when {doing}")),
        };
        let evidence =
            if let Refused(why) = error { vec![Evidence::new(doing, why)] } else { Vec::new() };
        Some(Symptom { evidence, ..Symptom::new(code, Severity::Fail, does) })
    }

    /// Says which way a blamed port's packets still pass, if that is the same with every partner.
    fn dead_direction(&self) -> &'static str {
        let receives_and_sends = |(link, attempt): (u32, &Attempt)| {
            let own = usize::from(self.campaign.link(link).to == self.diagnosis.ports[0]);
            [own, 1 - own].map(|side| !matches!(attempt.receiving[side], Some((Stage::Small, _))))
        };
        let is_always = |ways| self.attempts().map(receives_and_sends).all(|it| it == ways);
        match self.diagnosis.blame {
            Blame::Port if is_always([true, false]) => "receives but gets nothing out",
            Blame::Port if is_always([false, true]) => "sends but receives nothing",
            _ => "passes nothing",
        }
    }

    /// Finds a port that has a better GID than the one it uses, and fails with peers whose GIDs are
    /// of another kind. That locates the fault even in a run of only two hosts.
    pub fn mismatched_gid(&self) -> Option<(u32, Finding)> {
        let kind = |gid: &Gid| (gid.is_ipv4(), gid.is_link_local(), gid.roce_version);
        let route = |end: u32| self.port(end).route.as_ref();
        let Diagnosis { blame, ports, peers, .. } = self.diagnosis;
        let applies =
            matches!(blame, Blame::Port | Blame::Undecided) && self.aspect == Aspect::Reach;
        ports.iter().filter(|_| applies).find_map(|&end| {
            let (own, port) = (route(end)?, self.port(end));
            let theirs = route(*peers.iter().chain(ports).find(|&&other| other != end)?)?;
            let is_odd = kind(&own.gid) != kind(&theirs.gid) && theirs.better_gid_index.is_none();
            let better = own.better_gid_index.filter(|_| is_odd)?;
            let (name, index) = (port.name(), own.gid.index);
            let [own, theirs] = [&own.gid, &theirs.gid].map(gid_kind);
            let summary = format!(
                "{name} uses GID {index}, which is {own}, and cannot reach its peers, whose GIDs are {theirs}."
            );
            let advice = format!("Set {}={better} on this host, or unset it.", gid_variable(port));
            Some((end, finding(Code::GidIndexWrong, summary, &advice)))
        })
    }

    pub fn finding(&self) -> Option<Finding> {
        let (campaign, Diagnosis { blame, ports, peers, links }) = (self.campaign, self.diagnosis);
        let Symptom { code, severity, does, detail, evidence, fix } = self.symptom()?;
        let others = peers.len();
        let place = match blame {
            Blame::Port if others == 0 => ", even to itself".into(),
            Blame::Port if others == 2 => ", with both of 2 peers that reach each other".into(),
            Blame::Port => ", with each of 3 or more peers that reach each other".into(),
            Blame::Partition => {
                let other_side = match others {
                    ..=MAX_PEERS_NAMED => hostlist::fold(peers.iter().map(|&it| campaign.host(it))),
                    _ => format!("the other {others}"),
                };
                format!(" between these hosts and {other_side}, though each side reaches itself")
            }
            Blame::Path => {
                let named = links.iter().take(MAX_PATHS_NAMED).map(|&link| campaign.link(link));
                let name =
                    named.map(|it| [it.from, it.to].map(|it| campaign.host(it)).join(" and "));
                let more = links.len().saturating_sub(MAX_PATHS_NAMED);
                let paths = name.chain((more > 0).then(|| count(more, "more pair"))).join("; ");
                format!(" between {paths}, though each reaches others")
            }
            Blame::Rail if others == 0 => ", between any two hosts that were tried".into(),
            Blame::Rail => {
                let all = others + ports.len();
                format!(" on most links: at most {others} of {all} hosts reach each other")
            }
            _ => " between these two. With two hosts, it cannot be told which is at fault".into(),
        };
        let subject = match blame {
            Blame::Port => self.port(ports[0]).name(),
            _ => campaign.run.rails[campaign.end(ports[0]).rail as usize].clone(),
        };
        let summary = format!("{subject} {does}{place}. {detail}");
        let fix = fix.unwrap_or_else(|| Fix::advice(self.advice(code)));
        let finding = finding(code, summary.trim_end(), "").with_fix(fix);
        Some(finding.at_most(severity).with_evidence(evidence))
    }

    fn advice(&self, code: Code) -> String {
        let Diagnosis { blame, ports, peers, .. } = self.diagnosis;
        let (port, peer) = (self.port(ports[0]), peers.first().map(|&end| self.port(end)));
        let partition = |port: &JobPort| Some(port.route.as_ref()?.pkey?.partition());
        let better_gid = |&end: &u32| self.port(end).route.as_ref()?.better_gid_index;
        let advice = match (blame, code) {
            (_, Code::PathDead) if ports.iter().all(|end| better_gid(end).is_some()) => &format!(
                "The GID in use is not the port's first routable one: try without {}.",
                gid_variable(port)
            ),
            (_, Code::PathDead) if peer.is_some_and(|peer| partition(peer) != partition(port)) => {
                "Its peers use another partition: compare the P_Key tables and the job's PKEY setting."
            }
            (Blame::Undecided, Code::PathDead)
                if !ports.iter().map(|&end| self.port(end).name()).all_equal() =>
            {
                &format!(
                    "The two use different devices, which may be on different rails. {} Or run it again with a third host.",
                    self.campaign.select_alike(ports[0])
                )
            }
            (Blame::Undecided, Code::PathMtu) => {
                "Compare the MTU of the switches with the hosts', or run it again with a third host."
            }
            (Blame::Undecided, _) => {
                &format!("{} Run it again with a third host.", suspects(code, port))
            }
            (Blame::Path, _) => {
                "The suspect is a link between switches, or a filter for that pair. Leaving out either host avoids it."
            }
            (Blame::Port, Code::PathMtu) => match (&port.netdev, port.netdev_mtu) {
                (Some(netdev), Some(mtu)) if peer.is_some_and(|it| it.netdev_mtu == Some(mtu)) => {
                    &format!(
                        "{netdev} has MTU {mtu}, as its peers do, so the switch port is the suspect."
                    )
                }
                _ => "Compare the MTU of its switch port with its own and its peers'.",
            },
            (_, Code::PathMtu) => {
                "Compare the MTU of the switches and their uplinks with the hosts'."
            }
            (Blame::Partition, _) => {
                "The suspects are the links and routes between the two sides' switches."
            }
            (Blame::Port, Code::LinkSlow) => {
                "The suspects are its cable, its PCIe link and a rate limit; `rdma-health check` there shows errors and PCIe."
            }
            _ => suspects(code, port),
        };
        advice.to_owned()
    }
}

/// What may cause a fault that has not been located.
const fn suspects(code: Code, port: &JobPort) -> &'static str {
    match (code, port.transport) {
        (Code::LinkSlow, _) => {
            "The suspects are other jobs' traffic, the hosts' PCIe slots and flow control."
        }
        (Code::TransferFailed, _) => {
            "The suspects are the card, its firmware and the IOMMU: see the kernel's log."
        }
        (_, Transport::Roce) => {
            "The suspects are the address and routes, the switch's VLAN, and a filter on UDP port 4791."
        }
        (_, Transport::Efa) => {
            "The suspects are the security group, which must admit itself, and the subnet."
        }
        _ => "The suspects are the cabling, the partition, and the subnet manager's routes.",
    }
}

fn slowness(shortfall: Shortfall) -> Symptom {
    Symptom::new(Code::LinkSlow, shortfall.severity(), shortfall.describe())
}

const fn gid_variable(port: &JobPort) -> &'static str {
    match port.library {
        Library::Nccl => "NCCL_IB_GID_INDEX",
        Library::Ucx => "UCX_IB_GID_INDEX",
    }
}

fn gid_kind(gid: &Gid) -> String {
    let family = gid.family();
    gid.roce_version.map_or(family.into(), |version| format!("{family} on RoCE v{version}"))
}
