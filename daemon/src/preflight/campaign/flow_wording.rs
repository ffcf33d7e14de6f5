//! The words for dead flows, lost packets and links that passed only at a retry.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::{LOSS_COUNTERS, SMALL_BYTES, udp_source_port};

use super::conclude::{Findings, finding};
use super::graph::Diagnosis;
use super::wording::{Describer, Symptom};
use super::{Aspect, Campaign};
use crate::preflight::link_flows::FirstFailure;
use crate::preflight::results::{Blame, Link, LinkError, LinkResult, Step};
use crate::report::{Code, Evidence, Fix, Severity};
use crate::text::count;

const MAX_PAIRS_NAMED: usize = 5;

/// The dead flows of some links, in words.
pub struct DeadFlows {
    /// How many are dead on a typical link, as in `2 of 16 flows`.
    pub share: String,
    /// A sentence that names that link and the UDP source ports of its dead flows.
    pub proof: String,
    /// The link's MTU, if its dead flows do pass small messages.
    pub failing_mtu: Option<u16>,
}

/// Lists items as in `1, 2 and 3`.
pub fn and_list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let mut items: Vec<String> = items.into_iter().map(|it| it.to_string()).collect();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}

impl Campaign {
    fn pair_name(&self, link: &Link) -> String {
        [link.from, link.to].map(|end| self.host(end)).join(" and ")
    }

    /// Those of `links` that failed with `error`, if they are at least half of them.
    pub(super) fn mostly(&self, links: &[u32], error: LinkError) -> Option<Vec<u32>> {
        let alike = links.iter().copied().filter(|&it| self.link(it).error == Some(error));
        Some(alike.collect_vec()).filter(|it| !it.is_empty() && it.len() * 2 >= links.len())
    }

    /// Describes the dead flows of `links`, unless most of those links failed in another way.
    pub(super) fn dead_flows(&self, links: &[u32]) -> Option<DeadFlows> {
        let mut links = self.mostly(links, LinkError::DeadFlows)?;
        links.sort_by_key(|&number| self.link(number).flows.dead_count());
        let number = links[links.len() / 2];
        let (link, flows) = (self.link(number), self.link(number).flows);
        let (pair, dead) = (self.pair_name(link), flows.dead_count());
        let (s, verb_s) = if dead == 1 { ("", "s") } else { ("s", "") };
        let ports = and_list(flows.dead_labels().map(udp_source_port));
        let proof = match flows.first_label {
            0 => String::new(),
            _ if flows.has_known_ports => {
                format!("UDP source port{s} {ports} show{verb_s} it between {pair}.")
            }
            _ => format!(
                "Flow label{s} {} show{verb_s} it between {pair}. That means UDP source port{s} {ports} only if the driver follows the label, which is not known of this one.",
                and_list(flows.dead_labels())
            ),
        };
        let mtu = self.failures.get(&number).map(|(attempt, _)| attempt.mtu);
        let failing_mtu = mtu.filter(|_| link.step == Some(Step::FullMtu));
        Some(DeadFlows { share: format!("{dead} of {} flows", flows.tried), proof, failing_mtu })
    }

    /// Reports the lossy links that no diagnosis accounts for, the links that passed only at a
    /// retry, and the ports that were short of QPs. `ends` and `links` are blamed already.
    pub(super) fn report_flows(
        &self,
        ends: &HashSet<u32>,
        links: &HashSet<u32>,
        findings: &mut Findings,
    ) {
        let mut groups = BTreeMap::<_, Vec<u32>>::new();
        for (number, link) in (0..).zip(&self.run.links) {
            let is_blamed =
                links.contains(&number) || ends.contains(&link.from) || ends.contains(&link.to);
            let is_lossy = link.packets.is_lossy();
            if link.result == LinkResult::Ok && (is_lossy || link.retried.is_some()) && !is_blamed {
                let retried = link.retried.filter(|_| !is_lossy);
                groups.entry((self.end(link.from).rail, retried)).or_default().push(number);
            }
        }
        for ((_, retried), links) in groups {
            let diagnosis = self.bad_paths(links);
            match retried {
                Some(failure) => self.report_retries(diagnosis, failure, findings),
                None => {
                    let describer =
                        Describer { campaign: self, diagnosis: &diagnosis, aspect: Aspect::Loss };
                    let Some(finding) = describer.finding() else { continue };
                    let ranks = diagnosis.ports.iter().map(|&end| self.end(end).rank);
                    findings.add(
                        self.on_port(finding, diagnosis.ports[0]),
                        Some(Blame::Path),
                        ranks,
                    );
                }
            }
        }
        for &end in self.losses.short_of_qps.iter().filter(|&&end| self.is_live(end)) {
            let name = self.end(end).port.name();
            let why = format!("{name} had no room for the QPs to test every link in every class.");
            let advice = "Raise the job's limit on locked memory, or on RDMA objects.";
            let finding = self.on_port(finding(Code::TrafficUntested, why, advice), end);
            findings.add(finding, None, [self.end(end).rank]);
        }
    }

    fn report_retries(&self, diagnosis: Diagnosis, failure: FirstFailure, findings: &mut Findings) {
        let Diagnosis { ports, links, .. } = diagnosis;
        let links = links.iter().map(|&number| self.link(number)).collect_vec();
        let is_in_all = |end: &u32| links.iter().all(|it| it.from == *end || it.to == *end);
        let common = [links[0].from, links[0].to].into_iter().find(is_in_all);
        let (blame, ports, place) = match common.filter(|_| links.len() >= 2) {
            Some(end) => (Blame::Port, vec![end], format!("with {}", count(links.len(), "peer"))),
            None => {
                let named = links.iter().take(MAX_PAIRS_NAMED).map(|link| self.pair_name(link));
                let more = links.len().saturating_sub(MAX_PAIRS_NAMED);
                let pairs = named.chain((more > 0).then(|| count(more, "more pair"))).join("; ");
                (Blame::Path, ports, format!("between {pairs}"))
            }
        };
        let (name, why) = (self.end(ports[0]).port.name(), failure.describe());
        let summary = format!("{name} passed only when tried again, {place}. At first, {why}.");
        const FLAPS: &str = "The suspects are a link that flaps, a route that changed, and a long pause of flow control.";
        const CARD: &str = "The suspects are the card and its firmware: see the kernel's log.";
        let finding = match failure {
            FirstFailure::Late => finding(Code::PathLossy, summary, "").at_most(Severity::Info),
            FirstFailure::Lost => finding(Code::PathLossy, summary, FLAPS),
            FirstFailure::Error => finding(Code::TransferFailed, summary, CARD),
        };
        let finding = self.on_port(finding.at_most(Severity::Warn), ports[0]);
        let blame = (failure != FirstFailure::Late).then_some(blame);
        findings.add(finding, blame, ports.iter().map(|&end| self.end(end).rank));
    }
}

impl Describer<'_> {
    /// The symptom of a diagnosis whose links pass some of their traffic.
    pub(super) fn partial_symptom(&self) -> Option<Symptom> {
        match self.aspect {
            Aspect::Reach => self.dropped_class().or_else(|| self.some_flows_dead()),
            Aspect::Loss => Some(self.loss()),
            Aspect::Speed => None,
        }
    }

    fn some_flows_dead(&self) -> Option<Symptom> {
        let DeadFlows { share, proof, failing_mtu } =
            self.campaign.dead_flows(&self.diagnosis.links)?;
        let (code, does) = match failing_mtu {
            Some(mtu) => {
                (Code::PathMtu, format!("passes {SMALL_BYTES} bytes but not {mtu} on {share}"))
            }
            None => (Code::PathLossy, format!("passes nothing on {share}")),
        };
        let advice = match (code, self.diagnosis.blame) {
            (Code::PathMtu, _) => {
                "Compare the MTU of each link between the switches with the hosts'."
            }
            (_, Blame::Port) => {
                "The suspects are a member of its bond or of its switch's uplinks, and a filter on those ports."
            }
            _ => {
                "Switches choose a path by the UDP source port, so the suspect is one of several equal links between them."
            }
        };
        Some(Symptom {
            detail: proof,
            fix: Some(Fix::advice(advice)),
            ..Symptom::new(code, Severity::Fail, does)
        })
    }

    fn loss(&self) -> Symptom {
        let (campaign, Diagnosis { blame, ports, links, .. }) = (self.campaign, self.diagnosis);
        let links = links.iter().map(|&number| campaign.link(number)).collect_vec();
        let sum = |is_wanted: &dyn Fn(u32) -> bool| {
            let ways =
                links.iter().flat_map(|it| [(it.from, it.packets, 0), (it.to, it.packets, 1)]);
            ways.filter(|(sender, ..)| is_wanted(*sender)).fold(
                [0_u64; 2],
                |[lost, sent], (_, it, way)| {
                    [lost + u64::from(it.lost[way]), sent + u64::from(it.sent[way])]
                },
            )
        };
        let detail = if *blame == Blame::Port {
            let ([lost_out, out], [lost_in, into]) =
                (sum(&|it| it == ports[0]), sum(&|it| it != ports[0]));
            format!(
                "Of the test's own packets, {lost_in} of {into} were lost on the way to it, and {lost_out} of {out} on the way from it."
            )
        } else {
            let [lost, sent] = sum(&|_| true);
            format!("Of the test's own packets, {lost} of {sent} were lost.")
        };
        let advice = match blame {
            Blame::Port => {
                "The suspects are its cable, its transceivers and its switch port; `rdma-health check` there shows any errors that the card has counted."
            }
            Blame::Undecided => {
                "The suspects are the two cables, their transceivers and the switches between them. Run it again with a third host."
            }
            _ => {
                "The suspects are the links between switches, and congestion in a class without flow control."
            }
        };
        let ends = links.iter().flat_map(|link| [link.from, link.to]).unique();
        let (own, peers): (Vec<u32>, Vec<u32>) =
            ends.partition(|end| ports.binary_search(end).is_ok());
        let whose = if *blame == Blame::Port { "its hw_counters" } else { "their hw_counters" };
        let evidence = [(whose, own), ("the peers' hw_counters", peers)];
        Symptom {
            detail,
            evidence: evidence
                .iter()
                .filter_map(|(source, ends)| self.counters(source, ends))
                .collect(),
            fix: Some(Fix::advice(advice)),
            ..Symptom::new(Code::PathLossy, Severity::Warn, "loses packets".into())
        }
    }

    /// The loss counters that rose on these endpoints while the packets were counted.
    fn counters(&self, source: &str, ends: &[u32]) -> Option<Evidence> {
        let rises = || ends.iter().filter_map(|end| self.campaign.losses.rises.get(end));
        let risen = LOSS_COUNTERS.iter().enumerate().filter_map(|(index, name)| {
            let rise: u64 = rises().map(|it| u64::from(it[index])).sum();
            (rise > 0).then(|| format!("{name} rose by {rise}"))
        });
        let seen = Some(risen.format(", ").to_string()).filter(|it| !it.is_empty())?;
        Some(Evidence::new(source, seen).expecting("no rise"))
    }
}
