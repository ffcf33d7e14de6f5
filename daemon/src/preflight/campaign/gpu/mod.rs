//! Plans `--gpu`: which rank tests each GPU, through which port, and which peer sends to it.

#[cfg(test)]
mod tests;
mod verdict;
mod wording;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::Ipv6Addr;

use rdma_health_probes::gpu::{Gpu, Obstacle, ObstacleKind};
use rdma_health_probes::verbs::traffic::gpu::{Registration, Setback};
use serde::{Deserialize, Serialize};

use self::verdict::Verdict;
use super::Campaign;
use crate::preflight::results::{JobPort, LinkResult};

/// The most GPUs that a rank reports, and the most for which it is the source at once.
pub const MAX_GPUS: usize = 64;
/// How many of a port's partners are considered as the source for its GPUs.
const MAX_PARTNERS: usize = 4;
const MAX_ADDRESS_BYTES: usize = 16;

/// The GPUs that a rank may use.
pub type Listing = Result<Vec<SeenGpu>, Obstacle>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SeenGpu {
    pub gpu: Gpu,
    /// The rank's ports that are nearest to the GPU, all equally so.
    pub ports: Vec<NearPort>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct NearPort {
    /// An index into the ports of the rank's examination.
    pub index: u8,
    /// The job's library would copy through the host at this distance.
    pub is_too_far: bool,
}

/// A port of a rank, at one end of a trial.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TrialEnd {
    pub rank: u32,
    pub port_index: u8,
    pub gid: Ipv6Addr,
}

/// One try to put bytes into a GPU's memory.
#[derive(Clone, Copy, Debug)]
pub struct GpuTrial {
    subject: usize,
    /// The GPU's index in its rank's listing.
    pub gpu_index: u8,
    /// The GPU's port, and then the source's.
    pub ends: [TrialEnd; 2],
}

#[derive(Clone, Debug, Default)]
pub struct GpuAttempt {
    /// What kept the GPU's side and the source's from taking part.
    pub obstacles: [Option<Obstacle>; 2],
    pub registration: Option<Registration>,
    pub setback: Option<Setback>,
}

impl GpuAttempt {
    /// Whether the attempt cannot go on to another step.
    pub fn has_ended(&self) -> bool {
        self.obstacles.iter().any(Option::is_some)
            || self.setback.is_some()
            || self.registration.as_ref().is_some_and(|it| it.way.is_none())
    }
}

/// A GPU that is to be tested, and the rank that does so.
struct Subject {
    rank: u32,
    index: u8,
    gpu: Gpu,
    port: Option<NearPort>,
    /// The sources of the tries so far.
    sources: Vec<TrialEnd>,
    /// `None` before the first try.
    verdict: Option<Verdict>,
}

#[derive(Default)]
pub(super) struct GpuPlan {
    subjects: Vec<Subject>,
    /// The ranks that could list no GPU, and why.
    unlisted: BTreeMap<u32, Obstacle>,
}

fn is_pci_address(text: &str) -> bool {
    (1..=MAX_ADDRESS_BYTES).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_hexdigit() || ":.".contains(c))
}

impl Campaign {
    fn host_of_rank(&self, rank: u32) -> &str {
        self.examinations[rank as usize].as_ref().map_or("", |it| &it.host)
    }

    fn port_of_rank(&self, rank: u32, index: u8) -> Option<&JobPort> {
        self.examinations[rank as usize].as_ref()?.ports.get(usize::from(index))
    }

    fn trial_end(&self, rank: u32, port_index: u8) -> Option<TrialEnd> {
        let gid = self.port_of_rank(rank, port_index)?.route.as_ref()?.gid.address;
        Some(TrialEnd { rank, port_index, gid })
    }

    /// Gives each GPU of a host to the first rank that sees it. Where several ports are equally near
    /// to a GPU, it gets the one that has the fewest GPUs so far.
    pub fn plan_gpus(&mut self, listings: impl IntoIterator<Item = (u32, Listing)>) {
        let (mut plan, mut taken) = (GpuPlan::default(), HashSet::new());
        let mut load = HashMap::<(&str, String), u32>::new();
        for (rank, listing) in listings {
            let host = self.host_of_rank(rank);
            let seen = match listing {
                Ok(seen)
                    if !seen.is_empty()
                        && seen.iter().all(|it| is_pci_address(&it.gpu.address)) =>
                {
                    seen
                }
                other => {
                    let unfit = ObstacleKind::Other.because("the driver gave no PCI address");
                    plan.unlisted.insert(rank, verdict::bounded(other.err().unwrap_or(unfit)));
                    continue;
                }
            };
            for (index, SeenGpu { gpu, ports }) in (0..MAX_GPUS as u8).zip(seen) {
                if !taken.insert((host, gpu.address.clone())) {
                    continue;
                }
                let named = ports.into_iter().filter_map(|near| {
                    let port = self.port_of_rank(rank, near.index).filter(|it| it.route.is_some());
                    Some((near, (host, port?.name())))
                });
                let (port, key) = named.min_by_key(|(_, key)| load.get(key).copied()).unzip();
                key.into_iter().for_each(|key| *load.entry(key).or_default() += 1);
                let verdict = match port {
                    _ if gpu.lacks_gpu_direct => Some(Verdict::NotCapable),
                    None => Some(Verdict::NoPort),
                    Some(_) => None,
                };
                plan.subjects.push(Subject {
                    rank,
                    index,
                    gpu,
                    port,
                    sources: Vec::new(),
                    verdict,
                });
            }
        }
        self.gpus = Some(plan);
    }

    /// For each port, by its host and name, some ports of other hosts with which it has passed.
    fn proven_partners(&self) -> HashMap<(&str, String), Vec<TrialEnd>> {
        let mut by_end = HashMap::<u32, Vec<TrialEnd>>::new();
        for link in self.run.links.iter().filter(|link| link.result == LinkResult::Ok) {
            for (own, other) in [(link.from, link.to), (link.to, link.from)] {
                let partners = by_end.entry(own).or_default();
                if partners.len() < MAX_PARTNERS
                    && self.is_live(other)
                    && self.host(own) != self.host(other)
                {
                    partners
                        .extend(self.trial_end(self.end(other).rank, self.end(other).port_index));
                }
            }
        }
        let named = |(end, partners)| ((self.host(end), self.end(end).port.name()), partners);
        by_end.into_iter().map(named).collect()
    }

    /// The trials to run next, all at once. A second try has another source, if there is one. A port
    /// that has passed with no other host sends to itself.
    pub fn next_gpu_trials(&self) -> Vec<GpuTrial> {
        let subjects = self.gpus.iter().flat_map(|plan| plan.subjects.iter().enumerate());
        let is_due = |it: &Subject| match &it.verdict {
            None => true,
            Some(verdict) => verdict.deserves_retry() && it.sources.len() < 2,
        };
        let due = Vec::from_iter(subjects.filter(|(_, subject)| is_due(subject)));
        if due.is_empty() {
            return Vec::new();
        }
        let (partners, mut load) = (self.proven_partners(), HashMap::<u32, usize>::new());
        let trial = |(number, subject): (usize, &Subject)| {
            let (rank, port) = (subject.rank, subject.port?.index);
            let own = self.trial_end(rank, port)?;
            let key = (self.host_of_rank(rank), self.port_of_rank(rank, port)?.name());
            let load_of = |end: &TrialEnd| load.get(&end.rank).copied().unwrap_or(0);
            let free = partners.get(&key).into_iter().flatten().filter(|it| load_of(it) < MAX_GPUS);
            let best = free.min_by_key(|it| (subject.sources.contains(it), load_of(it)));
            let source = *best.unwrap_or(&own);
            *load.entry(source.rank).or_default() += 1;
            Some(GpuTrial { subject: number, gpu_index: subject.index, ends: [own, source] })
        };
        due.into_iter().filter_map(trial).collect()
    }

    pub fn record_gpu_attempt(&mut self, trial: &GpuTrial, attempt: GpuAttempt) {
        if let Some(plan) = &mut self.gpus {
            let subject = &mut plan.subjects[trial.subject];
            subject.sources.push(trial.ends[1]);
            subject.verdict = Some(Verdict::of(attempt, subject.verdict.take()));
        }
    }
}
