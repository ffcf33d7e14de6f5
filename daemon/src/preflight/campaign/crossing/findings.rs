//! Tells rails that are isolated from hosts that cannot cross, and words both.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use rdma_health_probes::verbs::traffic::Stage;

use super::{Detour, Need, Pair, Probe, has_route};
use crate::node::libraries::{Nccl, Ucx};
use crate::preflight::campaign::Campaign;
use crate::preflight::campaign::conclude::{Findings, finding};
use crate::preflight::results::{Blame, CrossRail, Crossings, Library, Pairing};
use crate::report::rail::Transport;
use crate::report::{Code, Finding, SettingEdit, Severity};
use crate::text::count;

const CONNECT_RAILS: &str =
    "Have the admin connect the rails, and give each port its routes to the others.";

/// What the links between the rails have shown.
#[derive(Default)]
struct Faults {
    isolated: BTreeSet<Pair>,
    /// Whether small messages pass between all of the isolated rails.
    is_by_size: bool,
    /// Each port that cannot cross where most can, and a partner that has passed with others.
    ports: BTreeMap<u32, u32>,
    /// Links that failed twice, although neither of their ends is known to be at fault.
    paths: Vec<Pair>,
}

impl Campaign {
    pub(in crate::preflight::campaign) fn report_crossings(&mut self, findings: &mut Findings) {
        let probes = || self.crossing.probes.values();
        self.run.crossings = Crossings {
            passed: probes().filter(|it| it.has_passed).count(),
            failed: probes().filter(|it| !it.has_passed && it.failures > 0).count(),
        };
        for probe in self.crossing.probes.values().filter(|it| !it.has_passed && it.failures > 1) {
            probe.detour.into_iter().for_each(|detour| self.report_detour(detour, findings));
        }
        let faults = self.crossing_faults();
        self.report_isolation(&faults, findings);
        let severity = Severity::fail_if(self.crossing.need == Need::Always);
        for (_, ports) in &faults.ports.into_iter().chunk_by(|(end, _)| self.host(*end)) {
            self.report_stranded(&ports.collect_vec(), severity, findings);
        }
        if let Some(&[a, b]) = faults.paths.first() {
            let [from, to] =
                [a, b].map(|it| format!("{} of {}", self.end(it).port.name(), self.host(it)));
            let all = count(faults.paths.len(), "link");
            let summary = format!(
                "{all} between two rails failed where others pass, such as from {from} to {to}."
            );
            let advice =
                "The suspects are these hosts' routes, and the switches between the two rails.";
            let ranks = faults.paths.iter().flatten().map(|&end| self.end(end).rank);
            findings.add(
                finding(Code::RailsIsolated, summary, advice).at_most(severity),
                Some(Blame::Path),
                ranks,
            );
        }
    }

    fn crossing_faults(&self) -> Faults {
        let counts = |(pair, probe): &(&Pair, &Probe)| {
            (probe.has_passed || (probe.failures > 0 && probe.detour.is_none()))
                && pair.iter().all(|&end| self.is_live(end))
        };
        let by_rails =
            self.crossing.probes.iter().filter(counts).into_group_map_by(|it| self.rails_of(*it.0));
        let mut faults = Faults { is_by_size: true, ..Faults::default() };
        for (rails, probes) in by_rails.into_iter().sorted_by_key(|it| it.0) {
            let (passed, failed): (Vec<_>, Vec<_>) =
                probes.into_iter().partition(|it| it.1.has_passed);
            let good: BTreeSet<u32> = passed.iter().flat_map(|it| *it.0).collect();
            let confirmed = || failed.iter().filter(|it| it.1.failures > 1).map(|it| *it.0);
            let in_doubt: BTreeSet<u32> =
                confirmed().flatten().filter(|it| !good.contains(it)).collect();
            let both_ways = failed.iter().flat_map(|&(&[a, b], _)| [(a, b), (b, a)]);
            let bad: BTreeMap<_, _> = both_ways
                .filter(|(own, peer)| in_doubt.contains(own) && good.contains(peer))
                .collect();
            if good.is_empty() || in_doubt.len() > good.len() {
                // A single failure is enough for a note, but not to stop the job.
                if self.crossing.need == Need::Perhaps || confirmed().next().is_some() {
                    faults.isolated.insert(rails);
                    faults.is_by_size &= failed.iter().all(|it| it.1.stage == Some(Stage::Full));
                }
                continue;
            }
            faults
                .paths
                .extend(confirmed().filter(|pair| !pair.iter().any(|it| bad.contains_key(it))));
            faults.ports.extend(bad);
        }
        // A port that is at fault between two rails explains its failures between others too.
        faults.paths.retain(|pair| !pair.iter().any(|it| faults.ports.contains_key(it)));
        faults
    }

    fn report_isolation(&self, faults: &Faults, findings: &mut Findings) {
        let all: BTreeSet<_> = faults.isolated.union(&self.crossing.unrouted).collect();
        let Some(&&[a, b]) = all.first() else { return };
        let [a_name, b_name] = [a, b].map(|rail| &self.run.rails[rail as usize]);
        let more = match all.len() - 1 {
            0 => String::new(),
            more => format!(", and {} of rails,", count(more, "more pair")),
        };
        let state = match faults.is_by_size {
            _ if faults.isolated.is_empty() => "have no route to each other",
            true => "pass small messages to each other, but none of the full MTU",
            false => "do not reach each other",
        };
        let fact = format!("{a_name} and {b_name}{more} {state}");
        let (library, edit) = self.setting_to_stay_on(a);
        let stay = edit.as_ref().map_or(
            format!("Give each rank the ports of one rail in {}.", Ucx::DEVICES),
            SettingEdit::for_user,
        );
        let (summary, advice) = match (self.crossing.need, self.crossing.asked) {
            (_, CrossRail::Yes) => {
                (format!("{fact}, which `--cross-rail yes` requires."), CONNECT_RAILS.into())
            }
            (Need::Always, _) => {
                (format!("{fact}, but {}=1 tells NCCL to cross rails.", Nccl::CROSS_NIC), stay)
            }
            // The text view shows no advice for a note, so its summary has it too.
            _ => (format!("{fact}, and {library} may cross rails. {stay}"), stay),
        };
        let mut found = finding(Code::RailsIsolated, summary, &advice);
        found.fix.edit = edit.filter(|_| self.crossing.asked != CrossRail::Yes);
        match self.crossing.need {
            Need::Always => {
                let ranks = self.live_ends().map(|end| self.end(end).rank);
                findings.add(found, Some(Blame::Rail), ranks)
            }
            _ => findings.add(found.at_most(Severity::Info), None, []),
        };
    }

    /// The job's library, and the setting that keeps it on its rails, if it has one that works.
    fn setting_to_stay_on(&self, rail: u32) -> (Library, Option<SettingEdit>) {
        let ports = || self.run.ends.iter().map(|it| &it.port).filter(|it| it.route.is_some());
        let library = self
            .run
            .ends
            .iter()
            .find(|it| it.rail == rail)
            .map(|it| it.port.library)
            .unwrap_or_default();
        if library == Library::Nccl {
            return (library, Some(SettingEdit::StayOnRails { name: Nccl::CROSS_NIC, value: "0" }));
        }
        // Confining UCX to subnets would break a rail that has several, and not part rails that share one.
        let subnets = self
            .run
            .ends
            .iter()
            .filter_map(|it| Some((it.rail, it.port.route.as_ref()?.gid.subnet())));
        let subnets = subnets.unique().collect_vec();
        let suits = ports().all(|it| {
            it.transport == Transport::Roce && !matches!(it.pairing, Pairing::BySubnet(_))
        }) && subnets.iter().map(|it| it.0).all_unique()
            && subnets.iter().map(|it| it.1).all_unique();
        (library, suits.then_some(SettingEdit::StayOnRails { name: Ucx::LOCAL_SUBNET, value: "y" }))
    }

    /// `ports` are those of one host, each with a partner that it cannot reach.
    fn report_stranded(&self, ports: &[(u32, u32)], severity: Severity, findings: &mut Findings) {
        let port = |end: u32| &self.end(end).port;
        let names = ports.iter().map(|&(end, _)| port(end).name()).join(", ");
        let unrouted = ports.iter().filter(|&&(end, peer)| !has_route(port(end), port(peer)));
        let route = |&(end, peer): &(u32, u32)| {
            let own =
                port(end).route.as_ref()?.gid.netdev.as_ref().or(port(end).netdev.as_ref())?;
            Some(format!("from {own} to the rail {}", self.run.rails[self.end(peer).rail as usize]))
        };
        let advice = match unrouted.filter_map(route).join(", and ") {
            none if none.is_empty() => {
                "The suspects are the host's gateways, routing rules and rp_filter, and its switch's uplinks.".into()
            }
            routes => format!("Have the admin add the route that the other hosts have {routes}."),
        };
        let summary = format!("{names} cannot reach another rail, as the other hosts' ports do.");
        let found: Finding = finding(Code::RailsIsolated, summary, &advice).at_most(severity);
        let ranks = ports.iter().map(|&(end, _)| self.end(end).rank);
        match ports {
            [(end, _)] => findings.add(self.on_port(found, *end), Some(Blame::Port), ranks),
            _ => findings.add(found, Some(Blame::Node), ranks),
        };
    }

    fn report_detour(
        &self,
        Detour { end, missing_rail, severity }: Detour,
        findings: &mut Findings,
    ) {
        let (port, rail) = (&self.end(end).port, &self.run.rails[missing_rail as usize]);
        let verb = if severity == Severity::Fail { "connects" } else { "may connect" };
        let summary = format!(
            "it has other rails than its peers, so {} {verb} its {} to their {rail}, which it does not reach.",
            port.library,
            port.name()
        );
        let advice = format!(
            "Run on other hosts, or select the same rails on every host. {}",
            self.select_alike(end)
        );
        let found = finding(Code::RailsIsolated, summary, &advice).at_most(severity);
        findings.add(found, Some(Blame::Node), [self.end(end).rank]);
    }
}
