//! A run whose ranks this process starts over ssh. The process leads the run without being a rank,
//! so it needs no RDMA itself and writes the result where it was started.
//!
//! Each rank talks to it through ssh's standard input and output. No port is opened, nobody else
//! can join, and a rank ends as soon as its connection does.

mod lines;
mod processes;
pub mod rank;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use rdma_health_probes::signals;
use tokio::net::UnixStream;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::lines::{Greeting, Lines};
use self::processes::Processes;
pub use self::processes::Remote;
use super::campaign::RankMissing;
use super::leader::Leader;
use super::protocol::{
    Arrival, CommandResult, Coordinator, Decision, Hello, Request, Response, VERSION,
};
use super::rank::Interruptions;
use super::results::Run;
use super::switches::SwitchNames;
use super::{Options, output, rendezvous};
use crate::error::Failure;
use crate::units::hostlist::Hostlist;

/// A host as ssh is to be given it, and the switches that it is behind.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub name: String,
    pub switches: SwitchNames,
}

/// Tests the hosts, and writes the result as the options say.
pub fn run(options: &Options, hosts: &Hostlist, remote: Remote) -> Result<Decision, Failure> {
    options.outputs.clear_host_lists(None);
    let switches = switches();
    let host = |name| Host { switches: switches.get(&name).cloned().unwrap_or_default(), name };
    let hosts = hosts.iter().unique().map(host).collect_vec();
    let launcher = Launcher::new(remote)?;
    let decision = launcher.lead(options, &hosts, async |leader| leader.lead().await);
    // Dropping the runtime would wait for a write that hangs on a dead file server.
    launcher.runtime.shutdown_background();
    decision
}

/// The switches above each host. If the scheduler cannot tell, a run does without.
pub fn switches() -> HashMap<String, SwitchNames> {
    let complain =
        |why: &String| output::print_error(&format!("the switches are not known: {why}"));
    rendezvous::scheduled_switches().inspect_err(complain).unwrap_or_default()
}

/// Starts runs, one after another. Once a signal has asked the process to end, each ends at once.
pub struct Launcher {
    runtime: Runtime,
    interruptions: Interruptions,
    remote: Remote,
}

impl Launcher {
    pub fn new(remote: Remote) -> Result<Self, Failure> {
        signals::keep_exit_statuses();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let interruptions =
            runtime.block_on(async { Interruptions::watch()?.and_the_terminal() })?;
        Ok(Self { runtime, interruptions, remote })
    }

    pub fn is_interrupted(&self) -> bool {
        self.runtime.block_on(self.interruptions.is_terminated())
    }

    /// Tests the hosts, and returns the result without printing it.
    pub fn test(&self, options: &Options, hosts: &[Host]) -> Result<Run, Failure> {
        self.lead(options, hosts, async |leader| {
            let (run, may_start) = leader.test().await;
            leader.announce(Decision { status: run.status, may_start }).await;
            run
        })
    }

    fn lead<T>(
        &self,
        options: &Options,
        hosts: &[Host],
        lead: impl AsyncFnOnce(&Leader) -> T,
    ) -> Result<T, Failure> {
        let wait = options.overrides.timeout.unwrap_or(rendezvous::TIMEOUT);
        let names = Vec::from_iter(hosts.iter().map(|host| host.name.clone()));
        // ssh may hand a name to a shell, as in a ProxyCommand.
        if let Some(name) = names.iter().find(|name| rendezvous::host(name).is_none()) {
            return Err(Failure::Usage(format!("{name:?} is not a host's name or address")));
        }
        let interruptions = self.interruptions.clone();
        self.runtime.block_on(async {
            let (processes, streams) = Processes::start(&self.remote, options, wait, &names)?;
            let coordinator = Arc::new(Coordinator::for_ssh(hosts.len() as u32, wait));
            let (processes, mut relays) = (Arc::new(processes), JoinSet::new());
            for ((rank, host), stream) in (0..).zip(hosts.iter().cloned()).zip(streams) {
                let (coordinator, processes) = (coordinator.clone(), processes.clone());
                relays.spawn(relay(coordinator, processes, rank, host, stream));
            }
            let coordinator = &coordinator;
            let leader = Leader { options, coordinator, interruptions, hosts: &names, port: None };
            let result = lead(&leader).await;
            relays.shutdown().await;
            processes.stop().await;
            Ok(result)
        })
    }
}

/// Passes one rank's requests to the coordinator, and its responses back.
async fn relay(
    coordinator: Arc<Coordinator>,
    processes: Arc<Processes>,
    rank: u32,
    host: Host,
    stream: UnixStream,
) {
    let mut lines = Lines::new(stream);
    let Some(Greeting { rdma_health_protocol: version }) = lines.receive().await else {
        let status = timeout(Duration::from_secs(1), processes.exit_code(rank)).await;
        return coordinator.mark_missing(rank, RankMissing::NotStarted(status.ok().flatten()));
    };
    coordinator.admit(Hello { rank, process: 0 }, version, Arrival::FromAnotherHost);
    if version != VERSION {
        return coordinator.mark_missing(rank, RankMissing::Ended);
    }
    while let Some(mut request) = lines.receive::<Request>().await {
        if let Some(CommandResult::Examined(examination)) = &mut request.result {
            (examination.host, examination.switches) = (host.name.clone(), host.switches.clone());
        }
        let message = coordinator.respond(rank, request, true).await;
        if lines.send(&Response { message, poll_again_ms: None }).await.is_err() {
            break;
        }
    }
    coordinator.disconnect(rank);
}
