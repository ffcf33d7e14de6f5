//! Plans the flows of each link, and tells dead flows from a dropped class and from a dead link.

use rdma_health_probes::verbs::traffic::{
    Class, FlowPlan, LinkSize, MAX_CLASSES, MAX_LABELS, MEASURED_FLOWS, Received, Sent, Stage,
    StageError, TransferError, place_of_flow,
};

use super::{Attempt, Campaign};
use crate::preflight::link_flows::{FirstFailure, Flows, Packets};
use crate::preflight::results::{LinkError, Route, TrafficClass};

/// How many flows a link has if it is only asked whether it passes at all.
const FEW_FLOWS: u8 = 4;
/// A rank's ports from this one on get few flows, so that its tasks fit one frame.
const MAX_PORTS_WITH_ALL_FLOWS: u8 = 24;
/// Labels 16 to 16383 give distinct UDP source ports. Each link takes one block of them.
const LABEL_BLOCKS: u32 = 0x4000 / MAX_LABELS as u32 - 1;
/// The class that every fabric carries.
const DEFAULT_CLASS: Class = Class(0, 0);

/// Why a link is tested, which decides how many flows it gets.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Only the class of the job's data is tried, to learn whether two ports reach each other.
    Probe,
    FirstTest,
    /// The default class is tried too, so that a job's only class can be told from a dead link.
    Retest,
}

/// The flows of one link.
#[derive(Clone, Debug)]
pub struct LinkPlan {
    pub size: LinkSize,
    /// How `from` and `to` address the flows.
    pub ends: [FlowPlan; 2],
    /// How many of the classes are the job's. One more may be the default class.
    pub job_classes: usize,
    pub has_known_ports: bool,
}

/// How the flows of a link fared in one attempt.
#[derive(Clone, Debug, Default)]
pub struct FlowResults {
    pub flows: Flows,
    /// Whether every dead flow passed a small message, and failed only at the full MTU.
    pub is_only_mtu: bool,
    pub dropped: Option<DroppedClasses>,
    pub packets: Packets,
    /// A request was still unanswered after both hosts had shown that they run.
    pub has_unanswered: bool,
}

/// Classes are given by their index in [`Route::classes`].
#[derive(Clone, Debug, PartialEq)]
pub struct DroppedClasses {
    pub classes: Vec<usize>,
    pub stage: Stage,
    /// A class that passed. It is `None` for the default class, if that is not one of the job's.
    pub passed: Option<usize>,
}

/// How far a flow got in both directions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Nothing,
    Small,
    Full,
}

impl Reach {
    fn of(flow: usize, sent: &[Sent; 2]) -> Self {
        let has = |bits: fn(&Sent) -> u32| sent.iter().any(|it| bits(it) >> flow & 1 == 1);
        match (has(|it| it.no_small), has(|it| it.no_full)) {
            (true, _) => Self::Nothing,
            (_, true) => Self::Small,
            _ => Self::Full,
        }
    }
}

impl Campaign {
    pub(super) fn classes(&self, end: u32) -> Vec<TrafficClass> {
        self.end(end).port.route.iter().flat_map(Route::classes).take(MAX_CLASSES - 1).collect()
    }

    /// The same pair always gets the same labels, so that a retest takes the same paths.
    pub fn plan_link(&self, (from, to): (u32, u32), purpose: Purpose) -> LinkPlan {
        let ends = [from, to].map(|end| self.end(end));
        let is_udp = ends.iter().all(|end| {
            end.port.route.as_ref().is_some_and(|route| route.gid.roce_version == Some(2))
        });
        let has_many_ports = ends.iter().any(|end| end.port_index >= MAX_PORTS_WITH_ALL_FLOWS);
        let is_plain = from == to || ends.iter().any(|end| end.sends_datagrams);
        let labels = match purpose {
            _ if is_plain => 1,
            Purpose::FirstTest | Purpose::Retest if is_udp && !has_many_ports => MAX_LABELS,
            Purpose::FirstTest | Purpose::Retest if self.run.with_bandwidth && !has_many_ports => {
                MEASURED_FLOWS
            }
            _ if is_udp || self.run.with_bandwidth => FEW_FLOWS,
            _ => 1,
        };
        let block = 1 + from.wrapping_mul(37).wrapping_add(to) % LABEL_BLOCKS;
        let label = if is_udp { block as u16 * u16::from(MAX_LABELS) } else { 0 };
        let mut classes = [from, to].map(|end| {
            Vec::from_iter(self.classes(end).iter().map(|it| Class(it.value, it.service_level)))
        });
        let is_single = is_plain || purpose == Purpose::Probe;
        let job_classes = if is_single { 1 } else { classes[0].len().max(classes[1].len()).max(1) };
        // An end with fewer classes than its peer sends in that of its data, as its library does.
        for own in &mut classes {
            own.resize(job_classes, own.first().copied().unwrap_or_default());
        }
        let is_default = |index: usize| classes.iter().all(|own| own[index] == DEFAULT_CLASS);
        if purpose == Purpose::Retest && !is_single && !(0..job_classes).any(is_default) {
            classes.iter_mut().for_each(|own| own.push(DEFAULT_CLASS));
        }
        LinkPlan {
            size: LinkSize {
                flows: labels + classes[0].len() as u8 - 1,
                burst: 0,
                is_measured: self.run.with_bandwidth,
            },
            ends: classes.map(|classes| FlowPlan { label, classes }),
            job_classes,
            has_known_ports: is_udp && ends.iter().all(|end| end.follows_labels),
        }
    }

    /// Records what a link's flows did, before the attempt itself is recorded. `before` is the
    /// link's previous attempt, if that failed. Returns whether both attempts show the same fault.
    pub(super) fn record_flows(
        &mut self,
        number: u32,
        now: &Attempt,
        before: Option<&Attempt>,
    ) -> bool {
        let ends = self.run.ends_of(self.link(number));
        let is_hardware = ends.iter().all(|end| end.port.rate_gbps.is_some());
        let link = &mut self.run.links[number as usize];
        link.flows = now.flows.flows;
        if now.flows.packets.is_counted() {
            link.packets = now.flows.packets;
        }
        let Some(before) = before else { return false };
        if now.has_passed() {
            link.retried = link.retried.max(Some(before.first_failure(is_hardware)));
        }
        // Without known source ports, a new QP may take another path under the same label.
        if now.has_only_dead_flows() && before.has_only_dead_flows() && link.flows.has_known_ports {
            let in_both = link.flows.dead & before.flows.flows.dead;
            link.flows.dead = if in_both == 0 { link.flows.dead } else { in_both };
            return in_both != 0;
        }
        true
    }
}

impl Attempt {
    /// Judges a link on which `tried` flows were tested. The link itself has an error only as far
    /// as its best flow has one, so a dead flow hides no fault of the MTU, and mimics none.
    pub fn new(plan: &LinkPlan, tried: u8, mtu: u16, sent: [Sent; 2], got: [Received; 2]) -> Self {
        let (classes, tried) = (plan.ends[0].classes.len(), usize::from(tried));
        let labelled = (0..tried).filter(|&flow| place_of_flow(flow, classes).1 == 0);
        let labelled: Vec<Reach> = labelled.map(|flow| Reach::of(flow, &sent)).collect();
        let best = labelled.iter().copied().max().unwrap_or(Reach::Full);
        let dead = labelled.iter().rev().fold(0, |bits, &it| bits << 1 | u16::from(it < best));
        let (first_label, has_known_ports) = (plan.ends[0].label, plan.has_known_ports);
        let flows = FlowResults {
            flows: Flows { tried: labelled.len() as u8, dead, first_label, has_known_ports },
            is_only_mtu: !labelled.contains(&Reach::Nothing),
            dropped: dropped_classes(plan, tried.min(classes), best, &sent),
            packets: Packets::default(),
            has_unanswered: got.iter().any(|it| it.has_unanswered),
        };
        let of_best_flow = |error: Option<StageError>| match error {
            Some((_, TransferError::Silence)) if dead & 1 == 1 => {
                (best == Reach::Small).then_some((Stage::Full, TransferError::Silence))
            }
            error => error,
        };
        let sending = sent.map(|it| of_best_flow(it.error));
        Self { sending, receiving: got.map(|it| of_best_flow(it.error)), mtu, flows }
    }

    /// The stage at which the link failed, and how.
    pub(super) fn failure(&self) -> Option<(Stage, LinkError)> {
        let FlowResults { flows, is_only_mtu, dropped, .. } = &self.flows;
        match (self.first_error(), dropped) {
            (Some((stage, TransferError::WrongBytes)), _) => Some((*stage, LinkError::WrongBytes)),
            (Some((stage, TransferError::Refused(_))), _) => Some((*stage, LinkError::Refused)),
            (Some((stage, TransferError::Efa(error))), _) => {
                Some((*stage, super::efa::link_error(*error)))
            }
            (_, Some(dropped)) => Some((dropped.stage, LinkError::ClassDropped)),
            (Some((stage, TransferError::Silence)), _) => Some((*stage, LinkError::NoAnswer)),
            _ if flows.dead == 0 => None,
            _ => {
                Some((if *is_only_mtu { Stage::Full } else { Stage::Small }, LinkError::DeadFlows))
            }
        }
    }

    pub fn has_passed(&self) -> bool {
        self.failure().is_none()
    }

    fn has_only_dead_flows(&self) -> bool {
        matches!(self.failure(), Some((_, LinkError::DeadFlows)))
    }

    /// A card answers without its host's CPU, so only a software device can be late without loss.
    /// A late ARP reply is common in a large fabric, and a neighbour's address is then asked again.
    fn first_failure(&self, is_hardware: bool) -> FirstFailure {
        match self.failure() {
            Some((_, LinkError::Refused | LinkError::WrongBytes)) => FirstFailure::Error,
            Some((Stage::Connect, _)) => FirstFailure::Late,
            _ if is_hardware || self.flows.has_unanswered => FirstFailure::Lost,
            _ => FirstFailure::Late,
        }
    }
}

/// Compares the `tried` classes. `best` is how far the best flow in the class of the data got.
fn dropped_classes(
    plan: &LinkPlan,
    tried: usize,
    best: Reach,
    sent: &[Sent; 2],
) -> Option<DroppedClasses> {
    let reach = |class| if class == 0 { best } else { Reach::of(class, sent) };
    // The other classes share the first flow's label. If that path is dead, they show nothing.
    let on_first_label = (0..tried).map(|class| Reach::of(class, sent)).max()?;
    let is_dropped = |&class: &usize| reach(class) < on_first_label;
    let classes: Vec<usize> = (0..tried.min(plan.job_classes)).filter(is_dropped).collect();
    let worst = classes.iter().map(|&class| reach(class)).min()?;
    let stage = if worst == Reach::Nothing { Stage::Small } else { Stage::Full };
    let passed = (0..tried.min(plan.job_classes)).find(|class| !is_dropped(class));
    Some(DroppedClasses { classes, stage, passed })
}
