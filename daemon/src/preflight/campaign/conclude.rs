//! Turns a campaign's results into the run's findings and status.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use humantime::format_duration;
use itertools::Itertools;

use super::{Campaign, PortError, RankMissing};
use crate::preflight::results::{Blame, Examination, Rank, Run, RunFinding};
use crate::preflight::sockets::Socket;
use crate::report::{Code, Finding, FindingCode, Fix, Scope, Status};

/// Why a run ended before it had tested everything.
#[derive(Clone, Copy, PartialEq)]
pub enum Interruption {
    Terminated,
    /// Rank 0 was suspended, so the ranks that left meanwhile are not to blame.
    Suspended,
}

/// Why ranks could not connect to rank 0. No variant is a reason to blame those ranks' hosts.
pub enum RendezvousError {
    /// The launcher does not tell where rank 0 is, or rank 0 cannot listen.
    NoPort(String),
    Munge {
        rank: u32,
        host: Option<String>,
    },
    NobodyJoined {
        port: u16,
        wait: Duration,
    },
    /// Some ranks joined only when rank 0 connected to them. `only` lists those ranks, or is `None`
    /// if no other host could reach rank 0's `port`.
    CalledBack {
        port: u16,
        only: Option<Vec<u32>>,
    },
}

impl RendezvousError {
    pub const fn leaves_ranks_out(&self) -> bool {
        !matches!(self, Self::CalledBack { .. })
    }
}

/// Makes a finding scoped to the job. A run uses the job's own settings, so it must drain no node.
pub(super) fn finding(code: Code, summary: impl Into<String>, advice: &str) -> Finding {
    Finding::new(code, summary).no_wider_than(Scope::Job).with_fix(Fix::advice(advice))
}

/// The findings of a run. Several ranks' findings are merged into one entry only if the text and
/// all fields that decide blame or status are equal, so merging only shortens the output.
#[derive(Default)]
pub(super) struct Findings {
    pub all: Vec<RunFinding>,
    indexes: HashMap<Identity, usize>,
}

type Identity = (FindingCode, Status, Option<Blame>, Option<u32>, [Option<String>; 2], [String; 2]);

impl Findings {
    pub fn add(
        &mut self,
        finding: Finding,
        blame: Option<Blame>,
        ranks: impl IntoIterator<Item = u32>,
    ) -> &mut RunFinding {
        let subject = [finding.device.clone(), finding.resource.clone()];
        let words = [finding.summary.clone(), finding.fix.summary.clone()];
        let identity =
            (finding.code.clone(), finding.status(), blame, finding.port, subject, words);
        let index = *self.indexes.entry(identity).or_insert(self.all.len());
        if index == self.all.len() {
            self.all.push(RunFinding { finding, blame, ..RunFinding::default() });
        }
        self.all[index].ranks.extend(ranks);
        &mut self.all[index]
    }

    /// Takes the findings of a code that do not fail from these ranks, which have its failure.
    pub fn withdraw_milder(&mut self, code: Code, ranks: &HashSet<u32>) {
        let mut numbers = Vec::new();
        let mut kept = 0;
        self.all.retain_mut(|it| {
            let is_milder = it.finding.code == code && it.finding.status() != Status::Fail;
            it.ranks.retain(|rank| !(is_milder && ranks.contains(rank)));
            let stays = !(is_milder && it.ranks.is_empty());
            numbers.push(stays.then_some(kept));
            kept += usize::from(stays);
            stays
        });
        self.indexes.retain(|_, index| numbers[*index].inspect(|&new| *index = new).is_some());
    }

    pub fn untested(&mut self, why: &str, advice: &str, ranks: impl IntoIterator<Item = u32>) {
        self.add(finding(Code::TrafficUntested, why, advice), None, ranks);
    }
}

impl Campaign {
    pub fn record_sockets(&mut self, (findings, sockets): (Vec<RunFinding>, Vec<Socket>)) {
        self.run.findings.extend(findings);
        self.run.sockets = sockets;
    }

    /// `expected_hosts` gives the hosts of ranks that never joined, where the launcher tells them.
    pub fn conclude(
        mut self,
        expected_hosts: &[String],
        interruption: Option<Interruption>,
        rendezvous_error: Option<RendezvousError>,
    ) -> Run {
        let mut findings = Findings::default();
        for (rank, examination) in (0..).zip(&mut self.examinations) {
            for finding in examination.iter_mut().flat_map(|it| it.findings.drain(..)) {
                findings.add(finding, None, [rank]);
            }
            let (host, status) = match &*examination {
                Some(Examination { host, status, .. }) => (Some(host), *status),
                None => (expected_hosts.get(rank as usize), Status::Unknown),
            };
            let switches = examination.as_ref().map(|it| it.switches.clone()).unwrap_or_default();
            self.run.ranks.push(Rank {
                rank,
                host: host.cloned(),
                status,
                switches,
                receipt: None,
            });
        }
        self.report_other_versions(&mut findings);
        if interruption != Some(Interruption::Suspended) {
            self.report_missing_ranks(&mut findings);
        }
        rendezvous_error.iter().for_each(|error| report_rendezvous_error(error, &mut findings));
        findings.all.append(&mut self.run.findings);
        self.report_port_errors(&mut findings);
        self.blame_addressing_then(&mut findings, Self::blame);
        self.report_crossings(&mut findings);
        self.report_confined_ucx(&mut findings);
        self.report_small_mtus(&mut findings);
        self.report_lagging_rails(&mut findings);
        self.report_missing_srd(&mut findings);
        self.report_gpus(&mut findings);
        const TERMINATED: &str = "the run was told to stop before it had tested everything.";
        const SUSPENDED: &str =
            "rank 0 was suspended for so long that other ranks stopped waiting.";
        match interruption {
            Some(Interruption::Terminated) => findings.untested(TERMINATED, "", []),
            Some(Interruption::Suspended) => findings.untested(SUSPENDED, "", []),
            None => self.report_gaps(&mut findings),
        }
        sum_up(&mut self.run, findings.all);
        // Without the other ranks, a fault of rank 0's host cannot be told from a fault of the job.
        if !rendezvous_error.is_some_and(|it| it.leaves_ranks_out()) {
            self.run.bad_hosts = self.bad_hosts();
        }
        self.run
    }

    fn report_missing_ranks(&self, findings: &mut Findings) {
        for (&rank, &how) in &self.missing_ranks {
            let (summary, advice) = match how {
                RankMissing::NeverJoined(wait) => (
                    format!("its rank did not join within {}.", format_duration(wait)),
                    "It was not started, cannot reach rank 0's TCP port, or has another RDMA_HEALTH_RUN_KEY: see its own output. If it is only slow to start, raise --timeout.",
                ),
                RankMissing::NotStarted(status) => {
                    findings.add(not_started(status), None, [rank]);
                    continue;
                }
                RankMissing::Silent(wait) => (
                    format!("its rank did not respond for {}.", format_duration(wait)),
                    "It is stopped, or its host hangs or has left the network.",
                ),
                RankMissing::Ended => (
                    "its rank ended before the run did.".into(),
                    "It was killed or crashed: see the job's output, and the kernel's log there.",
                ),
            };
            findings.add(finding(Code::RankMissing, summary, advice), None, [rank]);
        }
    }

    fn report_port_errors(&self, findings: &mut Findings) {
        for (&number, error) in &self.port_errors {
            let end = self.end(number);
            // A rank that has failed, or was killed along with its workers, has a finding already.
            let has_failed = self.run.ranks[end.rank as usize].status == Status::Fail;
            if has_failed || self.missing_ranks.contains_key(&end.rank) {
                continue;
            }
            let (code, why) = match error {
                PortError::Refused(why) => (Code::TrialFailed, why.clone()),
                PortError::Stuck(wait) => (
                    Code::TrialStuck,
                    format!("its driver gave no answer in {}", format_duration(*wait)),
                ),
                PortError::Crashed(how) => {
                    (Code::TrialCrashed, format!("its worker process {how}"))
                }
                PortError::NoWorker(why) => (Code::TrafficUntested, why.clone()),
            };
            let summary = format!("{} could not pass traffic: {why}.", end.port.name());
            let finding = finding(code, summary, "Have the admin run `rdma-health check` there.");
            findings.add(self.on_port(finding, number), None, [end.rank]);
        }
    }

    pub(super) fn on_port(&self, finding: Finding, end: u32) -> Finding {
        let port = &self.end(end).port;
        finding.for_device(&port.device).for_port(port.port.into())
    }
}

/// A host that cannot be logged in to has not been tested, and so is not blamed.
fn not_started(status: Option<u8>) -> Finding {
    const NOT_FOUND: u8 = 127;
    const SSH_FAILED: u8 = 255;
    let advice = match status {
        None => "The host or its login hangs. If it is only slow, allow it more time.",
        Some(SSH_FAILED) => "See that `ssh HOST true` works and asks nothing, or give --ssh.",
        Some(NOT_FOUND) => "Install rdma-health there, or give --remote-program.",
        Some(_) => "Its rdma-health may be too old, or refuse its configuration.",
    };
    let how = status.map_or("gave no answer".into(), |it| format!("ended with status {it}"));
    let summary = format!("its rank was not started, since ssh {how}.");
    finding(Code::RankMissing, summary, advice).undecided()
}

fn report_rendezvous_error(error: &RendezvousError, findings: &mut Findings) {
    const OPEN: &str =
        "Have the admin open that port on rank 0's host; the default ones are 10792 to 10823.";
    const STARTS: &str = "The command starts on every rank, whatever each found on its own host.";
    let mut add = |summary: String, advice: &str, ranks: &[u32]| {
        findings.add(finding(Code::RendezvousUnreachable, summary, advice), None, ranks.to_vec());
    };
    match error {
        RendezvousError::NoPort(why) => add(format!("{why}."), STARTS, &[]),
        RendezvousError::Munge { rank, host } => {
            let host = host.as_ref().map_or(String::new(), |host| format!(" on {host}"));
            let summary = format!(
                "rank {rank}{host} could not join, since MUNGE does not work between it and rank 0. Make `munge` and `unmunge` work on all nodes, or set RDMA_HEALTH_RUN_KEY."
            );
            add(summary, STARTS, &[]);
        }
        RendezvousError::NobodyJoined { port, wait } => {
            let (wait, slow) = (format_duration(*wait), "If the ranks are only slow to start");
            let summary = format!(
                "no rank of another host joined at rank 0's TCP port {port} within {wait}."
            );
            add(summary, &format!("{OPEN} {slow}, raise --timeout. {STARTS}"), &[]);
        }
        RendezvousError::CalledBack { port, only } => {
            let who = match only {
                Some(_) => "its rank did not reach",
                None => "no rank of another host reached",
            };
            let summary = format!(
                "{who} rank 0's TCP port {port}, so the job's own connections to that host may fail too."
            );
            let advice = format!("Rank 0 connected the other way, and ran the test. {OPEN}");
            add(summary, &advice, only.as_deref().unwrap_or_default());
        }
    }
}

/// Gives each finding its hosts, and each rank and the run their status.
fn sum_up(run: &mut Run, mut findings: Vec<RunFinding>) {
    let on_host = run.ranks.iter().filter_map(|it| Some((it.host.clone()?, it.rank)));
    let on_host = on_host.into_group_map();
    for found in &mut findings {
        let hosts = found.ranks.iter().filter_map(|&rank| run.ranks[rank as usize].host.clone());
        found.hosts = hosts.sorted().dedup().collect();
        // Only one rank tested the port, but the fault hits every rank on the port's host.
        if found.blame.is_some() {
            found.ranks = found.hosts.iter().flat_map(|host| &on_host[host]).copied().collect();
        }
        found.ranks.sort_unstable();
        found.ranks.dedup();
        for &rank in &found.ranks {
            let status = &mut run.ranks[rank as usize].status;
            *status = status.worst(found.finding.status());
        }
    }
    findings.sort_by_key(|it| {
        (it.finding.severity, !it.finding.leaves_unknown, it.ranks.first().copied())
    });
    let statuses = findings.iter().map(|it| it.finding.status());
    run.status =
        statuses.chain(run.ranks.iter().map(|it| it.status)).fold(Status::Ok, Status::worst);
    run.findings = findings;
}
