//! From a campaign's results to the run's findings and status.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::codes::RunCode;
use super::{Absence, Campaign, Loss, Unreached, rails};
use crate::node::rules::Verdict;
use crate::preflight::results::{Blame, Examination, Rank, Run, RunFinding};
use crate::report::FindingCode;
use crate::report::{Finding, Severity, Status};

/// A finding's code and resource. Its words also hold values, which may differ from host to host.
type Kind = (FindingCode, Option<String>);

fn kind(finding: &Finding) -> Kind {
    (finding.code.clone(), finding.resource.clone())
}

/// Findings in the same words become one.
#[derive(Default)]
pub struct Findings {
    pub all: Vec<RunFinding>,
    places: HashMap<(FindingCode, String, String, Option<String>), usize>,
}

impl Findings {
    pub fn add(
        &mut self,
        finding: Finding,
        ranks: impl IntoIterator<Item = u32>,
    ) -> &mut RunFinding {
        let Finding { code, summary, fix, device, .. } = &finding;
        let words = (code.clone(), summary.clone(), fix.summary.clone(), device.clone());
        let place = *self.places.entry(words).or_insert(self.all.len());
        if place == self.all.len() {
            self.all.push(RunFinding { finding, ..RunFinding::default() });
        }
        self.all[place].ranks.extend(ranks);
        &mut self.all[place]
    }

    pub fn untested(
        &mut self,
        why: impl Into<String>,
        advice: &str,
        ranks: impl IntoIterator<Item = u32>,
    ) {
        self.add(RunCode::TrafficUntested.raise(why.into(), advice), ranks);
    }

    pub fn has_failure(&self) -> bool {
        self.all.iter().any(|it| it.finding.severity == Severity::Fail)
    }
}

impl Campaign {
    /// `expected_hosts` name the ranks that did not say where they are. `cut_short` says why the
    /// waves did not come to their end.
    pub fn conclude(mut self, expected_hosts: &[String], cut_short: Option<&str>) -> Run {
        let (mut findings, shared) = (Findings::default(), self.shared_faults());
        for (rank, examination) in (0..).zip(&mut self.examinations) {
            for finding in examination.iter_mut().flat_map(|it| it.findings.drain(..)) {
                findings.add(finding, [rank]);
            }
        }
        if !self.are_absent_excused {
            self.name_the_absent(&mut findings);
        }
        self.name_the_unreached(&mut findings);
        self.name_lost_ports(&mut findings);
        self.blame(&mut findings);
        self.name_small_mtus(&mut findings);
        match cut_short {
            Some(why) => findings.untested(why, "", []),
            None => self.name_gaps(&mut findings),
        }
        let rank = |(rank, examination): (u32, Option<Examination>)| {
            let status = examination.as_ref().map_or(Status::Unknown, |it| it.status);
            let expected = || expected_hosts.get(rank as usize).cloned();
            Rank { rank, host: examination.map(|it| it.host).or_else(expected), status }
        };
        self.run.ranks = (0..).zip(self.examinations).map(rank).collect();
        let run = sum_up(self.run, findings.all, &shared);
        // Without the others, a fault of rank 0's host cannot be told from one of the job.
        let is_cut_off = self.unreached.is_some_and(|it| it.leaves_ranks_out());
        if is_cut_off { Run { bad_hosts: Vec::new(), ..run } } else { run }
    }

    /// Leaving hosts out cures nothing where all of them have the same fault, or none joined rank 0.
    fn shared_faults(&self) -> HashSet<Kind> {
        let mut hosts_with = HashMap::<Kind, HashSet<&str>>::new();
        let mut hosts = HashSet::new();
        for examination in self.examinations.iter().flatten() {
            hosts.insert(&examination.host);
            for finding in examination.findings.iter().filter(|it| it.severity == Severity::Fail) {
                hosts_with.entry(kind(finding)).or_default().insert(&examination.host);
            }
        }
        hosts_with.retain(|_, with| hosts.len() > 1 && with.len() == hosts.len());
        let mut shared: HashSet<_> = hosts_with.into_keys().collect();
        if hosts.len() == 1 && self.absent.values().all(|it| matches!(it, Absence::NeverCame(_))) {
            shared.insert(kind(&RunCode::RankMissing.raise(String::new(), "")));
        }
        shared
    }

    fn name_the_unreached(&self, findings: &mut Findings) {
        const OPEN: &str =
            "Have the admin open that port on rank 0's host; the default ones are 10792 to 10823.";
        const STARTS: &str = "A command starts on every rank, whatever each found in itself.";
        let (summary, advice, ranks) = match &self.unreached {
            None => return,
            Some(Unreached::NoRendezvous(why)) => (format!("{why}."), STARTS.into(), None),
            Some(Unreached::ByAll { port, wait }) => {
                let wait = humantime::format_duration(*wait);
                let summary = format!(
                    "no rank of another host joined at rank 0's TCP port {port} within {wait}."
                );
                (
                    summary,
                    format!(
                        "{OPEN} If the ranks are only slow to start, raise --timeout. {STARTS}"
                    ),
                    None,
                )
            }
            Some(Unreached::CalledBack { port, only }) => {
                let who = if only.is_some() {
                    "its rank did not reach"
                } else {
                    "no rank of another host reached"
                };
                let summary = format!(
                    "{who} rank 0's TCP port {port}, so the job's own connections to that host may fail too."
                );
                (
                    summary,
                    format!("Rank 0 connected the other way, and ran the test. {OPEN}"),
                    only.clone(),
                )
            }
        };
        findings
            .add(RunCode::RendezvousUnreachable.raise(summary, advice), ranks.unwrap_or_default());
    }

    fn name_the_absent(&self, findings: &mut Findings) {
        let time = humantime::format_duration;
        for (&rank, &absence) in &self.absent {
            let (summary, advice) = match absence {
                Absence::NeverCame(wait) => (
                    format!("did not come within {}.", time(wait)),
                    "It was not started, cannot reach rank 0's TCP port, or has another release of rdma-health or another RDMA_HEALTH_RUN_KEY: see its own output. If it is only slow to start, raise --timeout.",
                ),
                Absence::Silent(wait) => (
                    format!("gave no sign for {}.", time(wait)),
                    "It is stopped, or its host hangs or has left the network.",
                ),
                Absence::Ended => (
                    "ended before the run did.".into(),
                    "It was killed or crashed: see the job's output, and the kernel's log there.",
                ),
            };
            findings.add(RunCode::RankMissing.raise(format!("its rank {summary}"), advice), [rank]);
        }
    }

    fn name_lost_ports(&self, findings: &mut Findings) {
        for (&number, loss) in &self.lost {
            let end = self.end(number);
            // A rank that has failed, or was killed with its children, has said enough.
            let has_failed = self.examination(number).is_some_and(|it| it.status == Status::Fail);
            if has_failed || self.absent.contains_key(&end.rank) {
                continue;
            }
            let (code, why) = match loss {
                Loss::Refused(why) => (RunCode::TrialFailed, why.clone()),
                Loss::Stuck(wait) => {
                    let wait = humantime::format_duration(*wait);
                    (RunCode::TrialStuck, format!("its driver gave no answer in {wait}"))
                }
                Loss::Crashed(how) => {
                    (RunCode::TrialCrashed, format!("the process that drove it {how}"))
                }
                Loss::NotDriven(why) => (RunCode::TrafficUntested, why.clone()),
            };
            let summary = format!("{} could not pass traffic: {why}.", rails::name(&end.port));
            let finding = code.raise(summary, "Have the admin run `rdma-health check` there.");
            findings.add(self.on_port(finding, number), [end.rank]);
        }
    }

    pub(super) fn on_port(&self, finding: Finding, end: u32) -> Finding {
        let port = &self.end(end).port;
        finding.for_device(&port.device).for_port(port.port.into())
    }
}

fn sum_up(mut run: Run, mut findings: Vec<RunFinding>, shared: &HashSet<Kind>) -> Run {
    let mut on_host = HashMap::<String, Vec<u32>>::new();
    for rank in &run.ranks {
        rank.host.iter().for_each(|host| on_host.entry(host.clone()).or_default().push(rank.rank));
    }
    let mut bad_hosts = BTreeSet::new();
    for found in &mut findings {
        let hosts = found.ranks.iter().filter_map(|&rank| run.ranks[rank as usize].host.clone());
        found.hosts = hosts.collect::<BTreeSet<_>>().into_iter().collect();
        // One rank speaks for a port that all on its host would use.
        if found.blame.is_some() {
            found.ranks = found.hosts.iter().flat_map(|host| &on_host[host]).copied().collect();
        }
        found.ranks.sort_unstable();
        found.ranks.dedup();
        for &rank in &found.ranks {
            let status = &mut run.ranks[rank as usize].status;
            *status = status.worst(found.finding.status());
        }
        let is_placed = !matches!(found.blame, Some(Blame::Path | Blame::Rail | Blame::Undecided));
        // What every rank finds in itself comes with the job, and would follow it to other hosts.
        let is_on_all = on_host.len() > 1 && found.hosts.len() == on_host.len();
        let is_common =
            found.blame.is_none() && (is_on_all || shared.contains(&kind(&found.finding)));
        if is_placed && !is_common && found.finding.severity == Severity::Fail {
            bad_hosts.extend(found.hosts.iter().cloned());
        }
    }
    findings.sort_by_key(|it| {
        (it.finding.severity, !it.finding.leaves_unknown, it.ranks.first().copied())
    });
    let verdict = Verdict::of(&findings.iter().map(|it| &it.finding).collect::<Vec<_>>());
    run.status = run.ranks.iter().fold(verdict.status, |status, rank| status.worst(rank.status));
    Run { findings, bad_hosts: bad_hosts.into_iter().collect(), ..run }
}
