//! Keeps the measurements of speed, and decides which of them are evidence against a port.

use std::collections::{BTreeMap, HashSet};

use super::Campaign;
use super::conclude::{Findings, finding};
use super::graph::EdgeState;
use super::speed::{self, Baselines, Reference, Shortfall, three_digits};
use crate::preflight::results::{Blame, Link, LinkError, LinkResult};
use crate::report::{Code, Severity, Status};

/// A host counts as busy if a spinning thread gets less than this share of a core.
const MIN_CPU_SHARE: f32 = 0.7;
/// A link is clearly fast if it would not be slow even at this share of its speed.
const CLEAR_SHARE: f32 = 0.8;
const MAX_REASON_CHARS: usize = 200;

#[derive(Default)]
pub struct Measurements {
    /// Set when the links that pass traffic are known. No link is slow before then.
    baselines: Option<Baselines>,
    /// The links that were measured again once the baselines were known.
    repeated: HashSet<u32>,
    busy_hosts: HashSet<String>,
    /// The endpoints that could not set up a measurement, and why.
    unmeasurable: BTreeMap<u32, String>,
}

impl Campaign {
    /// Keeps a link's best measurement, since noise only ever slows a link down.
    pub fn record_speed(&mut self, number: u32, latency: Option<f32>, gbps: [f32; 2]) {
        let link = &mut self.run.links[number as usize];
        if link.gbps.is_some() && self.measurements.baselines.is_some() {
            self.measurements.repeated.insert(number);
        }
        for (best, now) in [&mut link.gbps, &mut link.gbps_back].into_iter().zip(gbps) {
            *best = Some(best.unwrap_or(0.0).max(now));
        }
        link.latency_seconds = latency.into_iter().chain(link.latency_seconds).reduce(f32::min);
    }

    pub fn record_cpu_share(&mut self, end: u32, share: f32) {
        if share < MIN_CPU_SHARE {
            self.measurements.busy_hosts.insert(self.host(end).into());
        }
    }

    pub fn record_placement(&mut self, end: u32, is_away_from_card: bool) {
        self.run.ends[end as usize].is_away_from_card = is_away_from_card;
    }

    pub fn record_unmeasurable(&mut self, end: u32, why: &str) {
        self.measurements.unmeasurable.insert(end, why.chars().take(MAX_REASON_CHARS).collect());
    }

    pub(super) fn fix_baselines(&mut self) {
        if self.measurements.baselines.is_none() {
            self.measurements.baselines = Some(Baselines::of(&self.run));
            self.note_sharing();
        }
    }

    pub fn is_slow(&self, link: u32) -> bool {
        self.shortfall(link).is_some()
    }

    /// Judges a link as if it carried `share` of its measured speed.
    pub(super) fn shortfall_at(&self, number: u32, share: f32) -> Option<Shortfall> {
        let (link, baselines) = (self.link(number), self.measurements.baselines.as_ref()?);
        let shortfall = baselines.shortfall(share * speed::gbps(link)?, link, &self.run)?;
        // Lost packets have a finding of their own, but it only warns, so the floor still holds.
        (shortfall.reference == Reference::Floor || !self.is_slowed_by_loss(link))
            .then_some(shortfall)
    }

    fn shortfall(&self, link: u32) -> Option<Shortfall> {
        self.allow_for_sharing(link, self.shortfall_at(link, 1.0)?)
    }

    fn is_below_floor(&self, link: u32) -> bool {
        self.shortfall(link).is_some_and(|it| it.reference == Reference::Floor)
    }

    pub(super) fn ends_below_floor(&self, links: &[u32]) -> HashSet<u32> {
        let links =
            links.iter().filter(|&&it| self.run.min_gbps.is_some() && self.is_below_floor(it));
        links.flat_map(|&it| [self.link(it).from, self.link(it).to]).collect()
    }

    /// The shortfall that stands for a diagnosis's links. It is the mildest, unless one of the links
    /// has missed the floor twice.
    pub(super) fn shortfall_of_all(&self, links: &[u32]) -> Option<Shortfall> {
        let ranked = |&link: &u32| {
            let fails = self.is_below_floor(link) && self.measurements.repeated.contains(&link);
            Some((fails, self.shortfall(link)?))
        };
        let all = links.iter().filter_map(ranked);
        all.max_by(|a, b| a.0.cmp(&b.0).then(a.1.gbps.total_cmp(&b.1.gbps))).map(|it| it.1)
    }

    pub(super) fn speed_state(&self, number: u32) -> EdgeState {
        let link = self.link(number);
        match self.is_slow(number) {
            _ if link.result != LinkResult::Ok || link.gbps.is_none() => EdgeState::Unknown,
            true if self.measurements.repeated.contains(&number) => EdgeState::BadTwice,
            true => EdgeState::BadOnce,
            false if link.packets.is_lossy() => EdgeState::Unknown,
            false => EdgeState::Good,
        }
    }

    /// The endpoints of `links` whose slowness is no evidence, each with the reason. A worker that
    /// is away from its card is no reason if it has clearly been fast on some link.
    pub(super) fn hindered_ends(
        &self,
        links: impl Iterator<Item = u32>,
    ) -> BTreeMap<u32, LinkError> {
        let (mut hindered, mut fast) = (BTreeMap::new(), HashSet::new());
        for number in links {
            let Link { from, to, .. } = *self.link(number);
            for end in [from, to] {
                if self.measurements.busy_hosts.contains(self.host(end)) {
                    hindered.insert(end, LinkError::HostBusy);
                } else if self.end(end).is_away_from_card {
                    match self.speed_state(number) {
                        EdgeState::BadTwice => drop(hindered.insert(end, LinkError::AwayFromCard)),
                        EdgeState::Good if self.shortfall_at(number, CLEAR_SHARE).is_none() => {
                            fast.insert(end);
                        }
                        _ => {}
                    }
                }
            }
        }
        hindered.retain(|end, _| !fast.contains(end));
        hindered
    }

    /// Marks the slow links, given those that a diagnosis accounts for. Any other slow link fails
    /// by itself if it has missed the floor twice, and otherwise becomes unknown.
    pub(super) fn settle_slow_links(
        &mut self,
        is_explained: impl Fn(u32, &Link) -> bool,
        findings: &mut Findings,
    ) {
        if !self.run.with_bandwidth {
            return;
        }
        let all = 0..self.run.links.len() as u32;
        let hindered = self.hindered_ends(all.clone());
        let failures = findings.all.iter().filter(|it| it.finding.code == Code::LinkSlow);
        let failures = failures.filter(|it| it.finding.severity == Severity::Fail);
        let failed: HashSet<u32> = failures.flat_map(|it| &it.ranks).copied().collect();
        for number in all {
            let mut link = *self.link(number);
            let shortfall = self.shortfall(number).filter(|_| link.result == LinkResult::Ok);
            let Some(shortfall) = shortfall else { continue };
            let ends = [link.from, link.to];
            let ranks = ends.map(|end| self.end(end).rank);
            // A finding that only warns does not account for a link below the floor.
            let owes_failure = shortfall.reference == Reference::Floor
                && !ranks.iter().any(|rank| failed.contains(rank));
            let hindrances = ends.map(|end| Some((end, *hindered.get(&end)?)));
            if is_explained(number, &link) && !owes_failure {
                link.slow = true;
            } else if let Some(&(_, why)) = hindrances.iter().flatten().next() {
                hindrances.into_iter().flatten().for_each(|it| self.report_hindrance(it, findings));
                (link.result, link.error) = (LinkResult::Unknown, Some(why));
            } else if owes_failure && self.measurements.repeated.contains(&number) {
                let rail = &self.run.rails[self.end(link.from).rail as usize];
                let summary = format!("{rail} {} between these two.", shortfall.describe());
                let found = finding(Code::LinkSlow, summary, "Run it again with `--pairs all`.");
                findings.add(self.on_port(found, link.from), Some(Blame::Undecided), ranks);
                link.slow = true;
            } else {
                self.leave_unconfirmed(&mut link, findings);
            }
            self.run.links[number as usize] = link;
        }
    }

    fn report_hindrance(&self, (end, why): (u32, LinkError), findings: &mut Findings) {
        const BUSY: &str =
            "its links were slow while it had no core to spare, so their speed is not known.";
        let (name, rank) = (self.end(end).port.name(), [self.end(end).rank]);
        if why == LinkError::HostBusy {
            return findings.untested(BUSY, "Measure again when the host is idle.", rank);
        }
        let summary = format!(
            "{name} was slow while measured away from the CPUs or the memory of its NUMA node, so its speed is not known."
        );
        let advice = "Give the job the whole host, as `srun --exclusive` does, and measure again.";
        let found = finding(Code::TrafficUntested, summary, advice);
        findings.add(self.on_port(found, end), None, rank);
    }

    /// Reports the ports that could not be measured, and with a floor every link that was not.
    pub(super) fn report_unmeasured(&self, findings: &mut Findings) {
        let unmeasurable = &self.measurements.unmeasurable;
        let mut add = |end: u32, why: &str, advice: &str| {
            let summary = format!("{} was not measured: {why}.", self.end(end).port.name());
            let found = self.on_port(finding(Code::TrafficUntested, summary, advice), end);
            findings.add(found, None, [self.end(end).rank]);
        };
        for (&end, why) in unmeasurable {
            add(end, why, "Have the admin run `rdma-health check` there.");
        }
        let links = self.run.links.iter().filter(|_| self.run.min_gbps.is_some());
        for link in links.filter(|it| it.result == LinkResult::Ok && speed::gbps(it).is_none()) {
            let ends = [link.from, link.to];
            let why = match link.from == link.to {
                _ if ends.iter().any(|it| !self.is_live(*it) || unmeasurable.contains_key(it)) => {
                    continue;
                }
                // The link was only added to locate lost packets.
                _ if link.packets.is_long() => continue,
                true => "it had no partner",
                false => "it has no reliable connections",
            };
            ends.into_iter().for_each(|end| add(end, why, "So --min-gbps could not be checked."));
        }
    }

    /// Notes a whole rail that is far slower than a like rail. The run cannot tell a fault from a
    /// design, so the note neither warns nor blames.
    pub(super) fn report_lagging_rails(&self, findings: &mut Findings) {
        let Some(baselines) = &self.measurements.baselines else { return };
        for [own, fastest] in baselines.lagging_rails(&self.run) {
            let [rail, other] = [own, fastest].map(|it| self.end(it.link.from).rail as usize);
            let is_reported = findings.all.iter().any(|it| {
                (it.finding.code == Code::LinkSlow || it.finding.code == Code::PathLossy)
                    && it.finding.status() != Status::Ok
                    && it.finding.device.as_ref() == Some(&self.end(own.link.from).port.device)
            });
            let [gbps, expected] = [own, fastest].map(|it| three_digits(it.gbps));
            let (rail, other) = (&self.run.rails[rail], &self.run.rails[other]);
            let summary = format!(
                "the links of {rail} carry about {gbps} Gb/s, where those of {other} carry {expected} with like cards."
            );
            let advice = "Unless it was built so, compare the two rails' PCIe slots and switches. --min-gbps makes it fail.";
            let found = finding(Code::LinkSlow, summary, advice).at_most(Severity::Info);
            if !is_reported {
                findings.add(self.on_port(found, own.link.from), None, []);
            }
        }
    }
}
