//! What every rank does, rank 0 included: it runs commands until it is told the run's decision.

mod gpu_workers;
mod interruption;
mod port_workers;
mod worker;

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use rdma_health_probes::network::neighbours;
use rdma_health_probes::{Roots, signals};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, sleep, timeout};

use self::gpu_workers::GpuWorkers;
pub use self::interruption::Interruptions;
use self::port_workers::PortWorkers;
use super::campaign::version_differs;
use super::examine::examine;
use super::protocol::{
    Client, Command, CommandResult, Decision, Disconnect, FIRST_VERSION, Hello, Request, Response,
    RunKey, ServerMessage, VERSION,
};
use super::rendezvous::Rendezvous;
use super::results::{Examination, JobPort, Library};
use super::sockets::Listeners;
use super::switches::SwitchNames;
use super::{Options, output};
use crate::config::Config;
use crate::error::Failure;
use crate::http::DEFAULT_SOCKET;
use crate::report::notice::{Notice, RunOutcome};
use crate::report::{Code, Status};

/// After SIGTERM a rank stays connected for this long, so that rank 0 does not mistake it for the
/// rank whose death made the launcher stop the job. Open MPI sends SIGKILL after a second.
pub const LINGER: Duration = Duration::from_millis(700);

/// How long a rank waits for its daemon to take the outcome: while a job waits too, and otherwise.
const DAEMON_TIMEOUTS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(10)];

pub struct RankSetup {
    pub library: Option<Library>,
    /// This rank's switches, if they were given.
    pub switches: Option<SwitchNames>,
    /// How long a rank may be late or silent.
    pub wait: Duration,
    /// Whether no other user can pose as a rank of the run.
    pub is_private: bool,
    pub has_command: bool,
}

/// The state with which a rank runs rank 0's commands.
pub struct RankWork {
    examining: Option<JoinHandle<Examination>>,
    examination: Examination,
    workers: PortWorkers,
    listeners: Listeners,
    gpus: GpuWorkers,
    /// The Unix socket of this host's daemon, and how long to wait for it.
    daemon: (PathBuf, Duration),
    is_private: bool,
    pub interruptions: Interruptions,
}

impl RankWork {
    /// Begins the rank's examination of itself.
    pub fn start(mut config: Config, roots: Roots, setup: RankSetup) -> std::io::Result<Self> {
        let RankSetup { library, switches, wait, is_private, has_command } = setup;
        config.trial_timeout = config.trial_timeout.min(wait);
        config.source_timeout = config.source_timeout.min(wait);
        Ok(Self {
            workers: PortWorkers::new(config.trial_timeout, roots.sysfs_is_live()),
            gpus: GpuWorkers::new(wait, roots.sysfs_is_live()),
            listeners: Listeners::default(),
            daemon: (
                roots.rootfs.resolve(DEFAULT_SOCKET),
                DAEMON_TIMEOUTS[usize::from(!has_command)],
            ),
            is_private,
            examination: Examination::default(),
            examining: Some(spawn_blocking(move || {
                examine(&config, roots, library).behind(switches)
            })),
            interruptions: Interruptions::watch()?,
        })
    }

    async fn examination(&mut self) -> &Examination {
        if let Some(examining) = &mut self.examining {
            // If the examination panicked, that was logged. The default has status unknown.
            self.examination = examining.await.unwrap_or_default();
            self.examining = None;
        }
        &self.examination
    }

    pub async fn run(&mut self, command: Command) -> CommandResult {
        match command {
            Command::Examine => {
                self.examination().await;
                self.listeners.open(&mut self.examination.sockets);
                CommandResult::Examined(self.examination.clone())
            }
            Command::StartWorkers(ports) => {
                self.workers.start(&self.examination.ports, &ports);
                CommandResult::Done(Vec::new())
            }
            Command::Sockets(task) => {
                CommandResult::Sockets(self.listeners.run(&self.examination.sockets, task).await)
            }
            Command::Work(tasks) => {
                CommandResult::Done(self.workers.run(&self.examination.ports, &tasks).await)
            }
            Command::Neighbours(queries) => {
                let table = spawn_blocking(move || neighbours::look_up(&queries)).await;
                CommandResult::Neighbours(table.ok().and_then(Result::ok).unwrap_or_default())
            }
            Command::Gpu(it) => CommandResult::Gpu(self.gpus.run(&self.examination, it).await),
            Command::TellDaemon(outcome) => {
                let notice = Notice::Run(RunOutcome { is_private: self.is_private, ..outcome });
                let (socket, wait) = self.daemon.clone();
                let sent = spawn_blocking(move || notice.send(&socket, wait)).await;
                CommandResult::Told(sent.unwrap_or_else(|panic| Err(panic.to_string())))
            }
            Command::Prepare => {
                self.workers.stop().await;
                CommandResult::Prepared(!self.interruptions.is_terminated().await)
            }
        }
    }

    /// Stops the workers and restores SIGTERM's default action. Returns whether that signal has
    /// come, since the job's command must not start after a signal that was meant to end it.
    pub async fn finish(mut self) -> bool {
        self.workers.stop().await;
        self.listeners.close().await;
        self.gpus.stop().await;
        signals::restore_sigterm();
        self.interruptions.is_terminated().await
    }
}

/// Polls rank 0 through `send`. While a command runs, a request goes out every `heartbeat`.
pub async fn run_commands(
    heartbeat: Duration,
    mut send: impl AsyncFnMut(Request) -> Result<Response, Disconnect>,
    mut run: impl AsyncFnMut(Command) -> CommandResult,
) -> Result<Decision, Disconnect> {
    let (mut last_command, mut result, mut idle_since) = (0, None, Instant::now());
    loop {
        let response = send(Request { last_command, result: result.take() }).await?;
        match (response.message, response.poll_again_ms) {
            (ServerMessage::End(decision), _) => return Ok(decision),
            (ServerMessage::Nothing, None) => {}
            (ServerMessage::Nothing, Some(least_ms)) => {
                // The pauses grow, so that a long wait costs rank 0 few requests.
                let pause = (idle_since.elapsed() / 2).min(heartbeat);
                sleep(pause.max(Duration::from_millis(least_ms.into()))).await;
            }
            (ServerMessage::Command(number, command), _) => {
                let mut running = pin!(run(command));
                result = loop {
                    if let Ok(result) = timeout(heartbeat, &mut running).await {
                        break Some(result);
                    }
                    let response = send(Request { last_command: number, result: None }).await?;
                    if let ServerMessage::End(decision) = response.message {
                        return Ok(decision);
                    }
                };
                (last_command, idle_since) = (number, Instant::now());
            }
        }
    }
}

/// A rank 0 of release 0.1.0 does not notice another version, so this rank reports that itself. Its
/// ports are listed without routes, so that rank 0 neither tests them nor misses them.
fn for_first_version(own: Examination) -> Examination {
    let ports = own.ports.into_iter().map(|port| JobPort { route: None, ..port }).collect();
    let findings = vec![version_differs(VERSION, FIRST_VERSION)];
    Examination { status: Status::Unknown, findings, ports, ..own }
}

/// Takes part as a rank other than 0. A rank that has no connection to rank 0 decides for itself.
pub async fn follow(
    options: &Options,
    rendezvous: &Rendezvous,
    key: RunKey,
    work: &mut RankWork,
) -> Result<Decision, Failure> {
    let (hello, interruptions) = (Hello::new(rendezvous.rank)?, work.interruptions.clone());
    let following = async {
        let mut client = Client::join(rendezvous, key, hello).await?;
        let (heartbeat, leader_version) = (client.heartbeat, client.leader_version);
        // Another user can pose as a rank 0 of release 0.1.0, which has no MUNGE secret.
        work.is_private &= leader_version == VERSION;
        let send = async |request| client.send(request).await;
        let run = async |command| match (work.run(command).await, leader_version) {
            (CommandResult::Examined(own), FIRST_VERSION) => {
                CommandResult::Examined(for_first_version(own))
            }
            (result, _) => result,
        };
        run_commands(heartbeat, send, run).await
    };
    let disconnect = match interruptions.until_terminated(LINGER, following).await {
        Some(Ok(decision)) => return Ok(decision),
        Some(Err(disconnect)) if !interruptions.is_terminated().await => disconnect,
        _ => return Ok(Decision { status: Status::Unknown, may_start: false }),
    };
    // An unreachable rank 0 lets the job start, unless we were suspended and may have missed it.
    let may_start = matches!(disconnect, Disconnect::Unreachable(_) | Disconnect::NoRendezvous(_))
        && !interruptions.was_suspended(rendezvous.timeout);
    let Examination { host, findings, .. } = work.examination().await;
    if matches!(disconnect, Disconnect::Unreachable(_) | Disconnect::NotFound(_)) {
        options.outputs.clear_host_lists(Some(host));
    }
    let time = humantime::format_duration(rendezvous.timeout);
    let at = rendezvous.hosts.first().map_or(String::new(), |host| format!(" on {host}"));
    let why = match disconnect {
        Disconnect::NoRendezvous(why) => why,
        Disconnect::Unreachable(why) => format!("rank 0{at} was not reached within {time}: {why}"),
        Disconnect::NotFound(why) => format!("rank 0{at} was not found within {time}: {why}"),
        Disconnect::Ended => format!("rank 0{at} ended before the run did"),
        Disconnect::Silent => format!("rank 0{at} did not respond for {time}"),
        Disconnect::Refused(why) => format!("rank 0{at} refused this rank: {why}"),
    };
    let say = |line| output::print_error(&format!("rank {} on {host}: {line}", rendezvous.rank));
    say(match may_start {
        true => format!("UNKNOWN {}: {why}", Code::RendezvousUnreachable),
        false => format!("FAIL {}: {why}", Code::RankMissing),
    });
    // Rank 0 cannot report this rank's own failure, so the rank prints it itself.
    let failure = findings.iter().find(|finding| finding.status() == Status::Fail);
    failure.inspect(|it| say(format!("FAIL {}: {}", it.code, it.summary)));
    let status = if may_start && failure.is_none() { Status::Unknown } else { Status::Fail };
    Ok(Decision { status, may_start })
}
