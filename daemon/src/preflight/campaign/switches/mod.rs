//! Uses the switches that the ranks name: to choose pairs, and to tell a port from a switch from its
//! uplinks. A name may stand for one switch on each rail, so each rail is judged by itself.

mod fit;
mod pairs;
mod retest;
mod sharing;
mod survey;
mod tree;
mod wording;

use std::collections::HashSet;

use self::sharing::Sharing;
use self::survey::{Place, Survey};
use self::tree::{TOP, Tree};
use super::conclude::Findings;
use super::graph::{Diagnosis, Edge, EdgeState};
use super::retest::Retest;
use super::speed::{Reference, Shortfall, min_share_of_baseline};
use super::wording::Describer;
use super::{Aspect, Campaign};
use crate::preflight::results::{Blame, BlamedSwitch, LinkResult, Pairs, RunFinding};
use crate::report::Finding;

/// The switches of a rail whose ports are on at least two leaves.
pub struct Switches {
    tree: Tree,
    /// The pairs of each round. They are `None` if all pairs are tested.
    pub rounds: Option<Vec<Vec<(u32, u32)>>>,
    sharing: Sharing,
}

impl Campaign {
    pub(super) fn arrange_switches(&mut self) {
        for rail in &mut self.rails {
            let switches = |&end: &u32| {
                let examination =
                    self.examinations[self.run.ends[end as usize].rank as usize].as_ref();
                (examination.map_or(&[][..], |it| it.switches.names()), end)
            };
            rail.switches = Tree::new(rail.ends.iter().map(switches)).map(|tree| Switches {
                rounds: (self.run.pairs == Pairs::Ring).then(|| pairs::rounds(&tree)),
                tree,
                sharing: Sharing::default(),
            });
        }
    }

    pub(super) fn plan_retest(&self, rail: usize, aspect: Aspect, earlier: u8) -> Retest {
        let graph = self.graph(rail, aspect);
        match &self.rails[rail].switches {
            Some(Switches { tree, .. }) if graph.bad_edges().next().is_some() => {
                // A lossy uplink makes suspects of the ports behind it. Only a long burst on their
                // other links can clear them, and with them their leaf.
                let is_unsure = |edge: &&Edge| {
                    let link = self.link(edge.link);
                    aspect == Aspect::Loss
                        && edge.state == EdgeState::Unknown
                        && link.result == LinkResult::Ok
                        && link.packets.is_counted()
                };
                let unsure = Vec::from_iter(graph.edges.iter().filter(is_unsure).copied());
                retest::plan(&Survey::new(tree, &graph), earlier, &unsure)
            }
            _ => super::retest::plan(&graph, earlier),
        }
    }

    /// Adds a finding for each fault of a rail's switches, and returns all the rail's diagnoses.
    pub(super) fn diagnose(
        &self,
        rail: usize,
        aspect: Aspect,
        findings: &mut Findings,
    ) -> Vec<Diagnosis> {
        let graph = self.graph(rail, aspect);
        let switches = self.rails[rail].switches.as_ref();
        let Some(Switches { tree, .. }) = switches.filter(|_| graph.bad_edges().next().is_some())
        else {
            return graph.diagnose();
        };
        let survey = Survey::new(tree, &graph);
        let mut diagnoses = Vec::new();
        for (top, region) in survey.regions() {
            // Behind a bad switch, only a narrower fault adds to that switch's finding.
            let is_news =
                |it: &Diagnosis| top == TOP || matches!(it.blame, Blame::Port | Blame::Path);
            diagnoses.extend(region.diagnose().into_iter().filter(is_news));
        }
        let behind = |switch| Vec::from_iter(survey.behind(switch).map(|port| graph.ports[port]));
        let faults = Vec::from_iter(survey.faults.iter().filter(|fault| fault.is_confirmed()));
        let hit: HashSet<_> = faults.iter().flat_map(|it| behind(it.place.switch())).collect();
        let is_avoidable = hit.len() < survey.behind(TOP).count();
        for fault in faults {
            let (ports, links) = (behind(fault.place.switch()), fault.bad.iter().map(|it| it.link));
            let peers =
                if let Place::Between(_, other) = fault.place { behind(other) } else { Vec::new() };
            let diagnosis =
                Diagnosis { blame: Blame::Switch, ports, peers, links: links.collect() };
            let describer = Describer { campaign: self, diagnosis: &diagnosis, aspect };
            let Some(symptom) = describer.symptom() else { continue };
            let ((name, suspect), rail) =
                (wording::blamed(tree, fault.place), self.run.rails[rail].clone());
            let switch = BlamedSwitch { name, rail, suspect, is_avoidable };
            findings.all.push(RunFinding {
                finding: self
                    .on_port(wording::describe(tree, fault, &switch, symptom), diagnosis.ports[0]),
                ranks: diagnosis.ports.iter().map(|&end| self.end(end).rank).collect(),
                blame: Some(Blame::Switch),
                peers: diagnosis.peers.iter().map(|&end| self.host(end).into()).collect(),
                switch: Some(switch),
                ..RunFinding::default()
            });
            diagnoses.push(diagnosis);
        }
        diagnoses
    }

    /// Adds to a port's finding that its leaf may be the cause, if no other port can clear the leaf.
    pub(super) fn with_lone_leaf(&self, mut finding: Finding, end: u32) -> Finding {
        let switches = self.rails[self.end(end).rail as usize].switches.as_ref();
        if let Some(leaf) = switches.and_then(|it| it.tree.alone.get(&end)) {
            finding.fix.summary += &format!(
                " The job has no other host on {leaf}, so that switch and its uplinks are suspects too."
            );
        }
        finding
    }

    /// Notes how fast the links between switches were, before any of them is measured again.
    pub(super) fn note_sharing(&mut self) {
        for rail in &mut self.rails {
            if let Some(Switches { tree, sharing, .. }) = &mut rail.switches {
                *sharing =
                    Sharing::of(tree, rail.links.iter().map(|&it| &self.run.links[it as usize]));
            }
        }
    }

    /// Judges a slow link again, against the links that share uplinks as it does.
    pub(super) fn allow_for_sharing(&self, number: u32, shortfall: Shortfall) -> Option<Shortfall> {
        let link = self.link(number);
        let switches = self.rails[self.end(link.from).rail as usize].switches.as_ref();
        let Some((expected, sharers)) = switches.and_then(|it| it.sharing.expected(&it.tree, link))
        else {
            return Some(shortfall);
        };
        let is_slow = shortfall.gbps < min_share_of_baseline(link, &self.run) * expected;
        if shortfall.reference == Reference::Floor {
            // No design excuses uplinks on which all links together stay below the floor.
            return (is_slow || shortfall.gbps * (sharers as f32) < shortfall.expected)
                .then_some(shortfall);
        }
        is_slow.then_some(Shortfall { expected, reference: Reference::Baseline, ..shortfall })
    }

    /// A link that shared uplinks hold back says nothing of its ports' speed. So it does not speak
    /// for a port that has slow links and no fast one.
    pub(super) fn discount_shared(&self, ports: usize, edges: &mut [Edge]) {
        let is_held_back = |edge: &Edge| {
            edge.state == EdgeState::Good && self.shortfall_at(edge.link, 1.0).is_some()
        };
        let held_back = Vec::from_iter(edges.iter().map(is_held_back));
        let (mut has_slow, mut has_fast) = (vec![false; ports], vec![false; ports]);
        for (edge, is_held_back) in edges.iter().zip(&held_back) {
            for port in edge.ends {
                has_slow[port] |= edge.state.is_bad();
                has_fast[port] |= edge.state == EdgeState::Good && !is_held_back;
            }
        }
        for (edge, is_held_back) in edges.iter_mut().zip(held_back) {
            if is_held_back && edge.ends.iter().any(|&port| has_slow[port] && !has_fast[port]) {
                edge.state = EdgeState::Unknown;
            }
        }
    }
}
