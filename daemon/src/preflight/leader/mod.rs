//! The leader's part, which is rank 0's unless the ranks were started over ssh. It gathers the
//! ranks, has them pass traffic, writes the result, and decides for all of them whether the job's
//! command starts.

mod addressing;
mod gpu;
mod meeting_port;
mod remember;
mod sockets;
mod speed;
mod traffic;

use std::io::{IsTerminal, Write, stderr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use self::meeting_port::MeetingPort;
use super::campaign::{Campaign, Interruption, OtherVersion, RendezvousError};
use super::protocol::{
    Arrival, Command, CommandResult, Coordinator, Decision, Hello, Listener, Response, RunKey,
    VERSION,
};
use super::rank::{Interruptions, LINGER, RankWork, run_commands};
use super::rendezvous::Rendezvous;
use super::results::Run;
use super::sockets::Survey;
use super::{Options, output, slurm_requeue};
use crate::error::Failure;
use crate::report::Status;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// mpirun stops every rank once one has died. After the signal, rank 0 waits this long for the dead
/// rank's connection to close, so that it can name that rank.
const DEAD_RANK_WAIT: Duration = Duration::from_millis(150);
/// How long rank 0 goes on writing its result after SIGTERM.
const WRITE_GRACE: Duration = Duration::from_secs(3);

pub struct Leader<'a> {
    pub options: &'a Options,
    pub coordinator: &'a Coordinator,
    pub interruptions: Interruptions,
    /// The host of each rank, if the launcher tells them.
    pub hosts: &'a [String],
    /// `None` if the ranks do not join over TCP.
    pub port: Option<MeetingPort<'a>>,
}

/// Leads the run, and meanwhile runs rank 0's own commands like any other rank.
pub async fn run(
    options: &Options,
    rendezvous: &Rendezvous,
    key: RunKey,
    work: &mut RankWork,
) -> Result<Decision, Failure> {
    let coordinator = &Arc::new(Coordinator::new(rendezvous.ranks, rendezvous.timeout));
    coordinator.admit(Hello::new(0)?, VERSION, Arrival::FromThisHost);
    let nofile = getrlimit(Resource::Nofile);
    let listener = &Listener::new(coordinator.clone(), key, nofile.current.unwrap_or(u64::MAX));
    let port = Some(MeetingPort::open(listener, rendezvous)?);
    let (hosts, interruptions) = (&rendezvous.expected_hosts, work.interruptions.clone());
    let leader = Leader { options, coordinator, interruptions, hosts, port };
    let send = async |request| {
        Ok(Response { message: coordinator.respond(0, request, true).await, poll_again_ms: None })
    };
    let run_command = async |command| {
        let result = work.run(command).await;
        // The descriptor limit is raised only after the examination, which must see the job's own.
        if matches!(result, CommandResult::Examined(_))
            && setrlimit(Resource::Nofile, Rlimit { current: nofile.maximum, ..nofile }).is_ok()
        {
            listener.raise_limit(nofile.maximum.unwrap_or(u64::MAX));
        }
        result
    };
    let own_work = async {
        let _ = run_commands(coordinator.heartbeat(), send, run_command).await;
        std::future::pending().await
    };
    let decision =
        tokio::select! { decision = leader.lead() => decision, never = own_work => never };
    // The job's command must inherit the limit that this process was given.
    setrlimit(Resource::Nofile, nofile).map_err(std::io::Error::from)?;
    Ok(decision)
}

impl Leader<'_> {
    pub async fn lead(&self) -> Decision {
        let Self { options, coordinator, interruptions, .. } = self;
        let (run, mut may_start) = self.test().await;
        let mut status = run.status;
        let requeue = options.requeue.filter(|_| status == Status::Fail && !may_start);
        let requeue = requeue.map(|tries| (run.bad_hosts.clone(), tries));
        // The result is written before the other ranks hear the decision, because a launcher may
        // kill all ranks as soon as one has exited.
        let writing = options.outputs.write(run, !options.has_command, coordinator.timeout);
        let is_written = interruptions.until_terminated(WRITE_GRACE, writing).await == Some(true);
        if !is_written && !options.has_command {
            status = status.worst(Status::Unknown);
        }
        // This too comes before the decision, since a job that has ended cannot be requeued. A job
        // that is being cancelled must not come back.
        if let Some((bad_hosts, tries)) = requeue
            && !interruptions.is_terminated().await
        {
            let requeuing = move || output::print_note(&slurm_requeue::requeue(&bad_hosts, tries));
            let _ = spawn_blocking(requeuing).await;
        }
        // Check readiness last, since a rank may have been stopped while the result was written.
        if may_start && options.has_command {
            let unready = interruptions.unless_terminated(self.unready_rank()).await;
            if let Some((rank, why)) = unready.unwrap_or(Some((0, "was told to stop"))) {
                let message = format!("no rank starts the command, since rank {rank} {why}");
                output::print_error(&message);
                may_start = false;
            }
        }
        let decision = Decision { status, may_start };
        self.announce(decision).await;
        decision
    }

    pub async fn announce(&self, decision: Decision) {
        let Self { coordinator, interruptions, .. } = self;
        let announcing = interruptions.until_terminated(LINGER, coordinator.announce(decision));
        let _ = timeout(coordinator.timeout, announcing).await;
    }

    /// Returns the run's result, and whether that result lets the job's command start.
    pub async fn test(&self) -> (Run, bool) {
        let Self { coordinator, interruptions, .. } = self;
        let started_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let (start, ranks) = (Instant::now(), 0..coordinator.ranks());
        let is_gathered = interruptions.unless_terminated(self.gather()).await.is_some();
        let examination = |rank| coordinator.take_result(rank)?.try_as_examined();
        let mut examinations: Vec<_> = ranks.clone().map(examination).collect();
        let other_version = |rank: u32| {
            let version = coordinator.presence(rank).other_version?;
            let host = examinations[rank as usize].take().map(|it| it.host);
            Some((rank, OtherVersion { version, host }))
        };
        let other_versions = ranks.clone().filter_map(other_version).collect();
        let mut survey = Survey::new(&examinations);
        let mut campaign = Campaign::new(examinations, self.options.scope);
        campaign.record_other_versions(other_versions);
        if interruptions.was_suspended(coordinator.timeout) {
            // Connections from ranks that gave up meanwhile are still queued. Each takes the
            // runtime several turns to accept, so one long sleep would not do.
            for _ in 0..20 {
                sleep(Duration::from_millis(10)).await;
            }
        }
        // Check for missing ranks before the traffic test, as they stop trying to join about now.
        let error = self.port.as_ref().and_then(|port| port.error(coordinator, self.hosts));
        let mut interruption = None;
        let mut test = async || {
            traffic::start_workers(coordinator, &campaign).await;
            sockets::run(coordinator, &mut survey).await;
            traffic::run(coordinator, &mut campaign).await;
            if self.options.gpu {
                gpu::run(coordinator, &mut campaign).await;
            }
        };
        if !is_gathered || interruptions.unless_terminated(test()).await.is_none() {
            interruption = Some(Interruption::Terminated);
            sleep(DEAD_RANK_WAIT).await;
        }
        show_progress("");
        let is_cut_off = error.as_ref().is_some_and(RendezvousError::leaves_ranks_out);
        let missing = ranks.filter(|&rank| !(is_cut_off && self.never_joined(rank)));
        let missing = missing.filter(|&rank| self.has_our_version(rank));
        let how = |rank| Some((rank, coordinator.presence(rank).missing?));
        let missing = missing.filter_map(how).collect_vec();
        if !missing.is_empty() && interruptions.was_suspended(coordinator.timeout) {
            interruption = Some(Interruption::Suspended);
        } else {
            missing.into_iter().for_each(|(rank, how)| campaign.record_missing_rank(rank, how));
        }
        survey.forget(|rank| coordinator.presence(rank).missing.is_some());
        campaign.record_sockets(survey.conclude());
        let mut run = campaign.conclude(self.hosts, interruption, error);
        if interruption.is_none() {
            interruptions.unless_terminated(remember::run(coordinator, &mut run)).await;
        }
        // Ranks cut off from rank 0 start the job's command on their own, so the rest must too.
        let may_start = interruption.is_none() && (is_cut_off || run.status != Status::Fail);
        (Run { started_at, seconds: start.elapsed().as_secs_f64(), ..run }, may_start)
    }

    /// Waits until each rank has sent its examination, or has been marked as missing.
    async fn gather(&self) {
        let (coordinator, ranks) = (self.coordinator, self.coordinator.ranks());
        (0..ranks).for_each(|rank| coordinator.send(rank, Command::Examine));
        if self.port.as_ref().is_some_and(MeetingPort::is_closed) {
            coordinator.mark_silent_ranks(Duration::ZERO);
        }
        while timeout(PROGRESS_INTERVAL, coordinator.wait_for_results()).await.is_err() {
            show_progress(&format!("Waiting for {} of {ranks} ranks", coordinator.awaited()));
        }
    }

    fn has_our_version(&self, rank: u32) -> bool {
        self.coordinator.has_version(rank, VERSION)
    }

    fn never_joined(&self, rank: u32) -> bool {
        self.coordinator.presence(rank).never_joined()
    }

    /// Asks each rank whether it can start the command. Returns the first that cannot, and why.
    async fn unready_rank(&self) -> Option<(u32, &'static str)> {
        let coordinator = self.coordinator;
        let joined = (0..coordinator.ranks()).filter(|&it| !self.never_joined(it));
        let joined = joined.filter(|&it| self.has_our_version(it)).collect_vec();
        joined.iter().for_each(|&rank| coordinator.send(rank, Command::Prepare));
        coordinator.wait_for_results().await;
        joined.into_iter().find_map(|rank| match coordinator.take_result(rank) {
            _ if coordinator.presence(rank).missing.is_some() => {
                Some((rank, "has ended or fallen silent"))
            }
            Some(CommandResult::Prepared(true)) => None,
            _ => Some((rank, "was told to stop")),
        })
    }
}

/// Replaces the line that says how far the run has come, if standard error is a capable terminal.
fn show_progress(line: &str) {
    if stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb") {
        let _ = write!(stderr(), "\r\x1b[K{}", crate::text::printable(line));
    }
}
