//! Chooses the retests of a rail whose switches are known: those of each region, and those that
//! confirm or clear a suspected switch.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use itertools::Itertools;

use super::survey::{Fault, Place, Survey};
use super::tree::{TOP, Tree};
use crate::preflight::campaign::graph::{Edge, EdgeState};
use crate::preflight::campaign::retest::{self, Planner, Retest};

/// A switch with this many bad links needs no more of them.
const ENOUGH_BAD_LINKS: usize = 8;
/// How many links out of a switch are added in one retest, while too few have been bad.
const LINKS_PER_SWITCH: usize = 24;
/// With how many sound partners a port is tried before its leaf's fault, or its own, is believed.
const PARTNERS_PER_PORT: usize = 3;
/// Later retests add no links out of a switch, because a bad link must still be repeated.
const WIDENING_RETESTS: u8 = 3;

/// `earlier` counts the retests that the rail has had. The links in `unsure` are repeated first.
pub fn plan(survey: &Survey, earlier: u8, unsure: &[Edge]) -> Retest {
    let mut planner = Planner::new(survey.graph, earlier);
    unsure.iter().for_each(|edge| planner.repeat(edge));
    let regions = survey.regions();
    regions.iter().for_each(|(_, region)| planner.adopt(retest::plan(region, earlier)));
    for fault in &survey.faults {
        let wanted = ENOUGH_BAD_LINKS.min(fault.bad.len().div_ceil(2));
        if earlier == 0 || !fault.is_confirmed() || fault.repeated().count() < wanted {
            let once = fault.bad.iter().filter(|edge| edge.state == EdgeState::BadOnce);
            once.for_each(|edge| planner.repeat(edge));
        }
    }
    let mut widening = Widening::new(survey, planner, earlier);
    if earlier <= WIDENING_RETESTS {
        widening.try_ports_of_bad_leaves();
    }
    if earlier < WIDENING_RETESTS {
        widening.leave_switches();
    }
    widening.planner.finish()
}

struct Widening<'a> {
    survey: &'a Survey<'a>,
    planner: Planner<'a>,
    random: fastrand::Rng,
    /// Whether each port is alive, and behind no switch whose fault has been located.
    is_sound: Vec<bool>,
}

/// Whether more links could not move the blame.
fn is_located(tree: &Tree, fault: &Fault) -> bool {
    let may_be_narrower = match fault.place {
        Place::Switch(switch) => !tree.is_leaf(switch) && fault.bad.len() < fault.tried,
        Place::Uplinks(_) => false,
        Place::Between(..) => true,
    };
    fault.bad.len() >= ENOUGH_BAD_LINKS && !may_be_narrower
}

impl<'a> Widening<'a> {
    fn new(survey: &'a Survey<'a>, planner: Planner<'a>, earlier: u8) -> Self {
        let mut is_sound = (0..survey.homes.len()).map(|it| survey.is_alive(it)).collect_vec();
        for fault in survey
            .faults
            .iter()
            .filter(|it| is_located(survey.tree, it) && it.place.switch() != TOP)
        {
            survey.behind(fault.place.switch()).for_each(|port| is_sound[port] = false);
        }
        Self { survey, planner, random: fastrand::Rng::with_seed(earlier.into()), is_sound }
    }

    /// Adds up to `wanted` links from `ports`, in turn, to sound ports outside `switch`. Every other
    /// partner is behind the next switch up, which tells the uplinks of the two apart.
    fn add_outside(&mut self, ports: &[usize], switch: usize, wanted: usize) {
        let Survey { tree, graph, homes, .. } = self.survey;
        let (parent, mut added) = (tree.switches[switch].parent.unwrap_or(TOP), 0);
        for (step, &port) in ports.iter().cycle().take(wanted * 16).enumerate() {
            let all = tree.behind(if (step + step / ports.len()).is_multiple_of(2) {
                TOP
            } else {
                parent
            });
            let Ok(partner) = graph.ports.binary_search(&all[self.random.usize(..all.len())])
            else {
                continue;
            };
            let is_outside = homes[partner].is_some_and(|home| !tree.is_within(home, switch));
            if added < wanted && is_outside && self.is_sound[partner] {
                added += usize::from(self.planner.add(port, partner));
            }
        }
    }

    /// A healthy port looks dead if all its partners are. So each port of a suspected leaf is tried
    /// with sound partners.
    fn try_ports_of_bad_leaves(&mut self) {
        let survey = self.survey;
        let mut tried = vec![0; survey.homes.len()];
        for &Edge { ends: [a, b], .. } in &survey.graph.edges {
            tried[a] += usize::from(self.is_sound[b]);
            tried[b] += usize::from(self.is_sound[a]);
        }
        for fault in &survey.faults {
            let Place::Switch(leaf) = fault.place else { continue };
            for port in survey.behind(leaf).filter(|_| survey.tree.is_leaf(leaf)) {
                self.add_outside(&[port], leaf, PARTNERS_PER_PORT.saturating_sub(tried[port]));
            }
        }
    }

    /// One dead uplink of many spoils few links. So more links are sent out of each switch that a
    /// bad link leaves, and out of each port at an end of one, until the fault has been located.
    fn leave_switches(&mut self) {
        let survey = self.survey;
        let (mut switches, mut explained) = (BTreeSet::new(), HashSet::new());
        for fault in &survey.faults {
            match fault.place {
                _ if is_located(survey.tree, fault) => {}
                Place::Uplinks(switch) => switches.extend([switch]),
                Place::Between(one, other) => switches.extend([one, other]),
                Place::Switch(leaf) if survey.tree.is_leaf(leaf) => continue,
                Place::Switch(switch) => switches.extend(&survey.tree.switches[switch].children),
            }
            explained.extend(fault.bad.iter().map(|edge| edge.link));
        }
        // For each port at an end of an unexplained link: how many of them it has.
        let mut ports = BTreeMap::<usize, usize>::new();
        for edge in survey.graph.bad_edges().filter(|edge| !explained.contains(&edge.link)) {
            let left = survey.left_by(edge);
            if !left.is_empty() && edge.ends.iter().all(|&port| self.is_sound[port]) {
                switches.extend(left);
                edge.ends.iter().for_each(|&port| *ports.entry(port).or_default() += 1);
            }
        }
        for (port, bad) in ports {
            if let Some(home) = survey.homes[port].filter(|_| bad <= PARTNERS_PER_PORT) {
                self.add_outside(&[port], home, PARTNERS_PER_PORT);
            }
        }
        for switch in switches {
            let mut ports = survey.behind(switch).filter(|&it| self.is_sound[it]).collect_vec();
            self.random.shuffle(&mut ports);
            self.add_outside(&ports, switch, LINKS_PER_SWITCH);
        }
    }
}
