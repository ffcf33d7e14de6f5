//! The ssh processes of a run: their command lines, their complaints, and their end.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Duration;

use clap::ValueEnum;
use itertools::Itertools;
use parking_lot::Mutex;
use rdma_health_probes::signals;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, WaitIdStatus, getrlimit,
    kill_process_group, setrlimit, waitid,
};
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep};

use super::rank::COMMAND;
use crate::error::Failure;
use crate::preflight::{Options, output};
use crate::text::shell_word;

/// The variables that are passed on to the ranks, since they choose ports, classes and sockets.
const PASSED_ON: [&str; 4] = ["NCCL_", "RCCL_", "UCX_", "GLOO_SOCKET_IFNAME"];
const MAX_COMPLAINTS: usize = 10;
const MAX_COMPLAINT_BYTES: u64 = 400;
/// How long the processes get to end by themselves, and then to die of SIGKILL.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_PAUSE: Duration = Duration::from_millis(5);

/// How to reach a host, and what to run there.
#[derive(Clone, Debug)]
pub struct Remote {
    /// The ssh program and its own options. It is not empty.
    pub ssh: Vec<String>,
    /// The words that start rdma-health on a host.
    pub program: Vec<String>,
    /// Further options for each rank.
    pub rank_options: Vec<String>,
}

impl Remote {
    /// The command is the same for all hosts, and so holds no host's name.
    fn command_line(&self, options: &Options, wait: Duration) -> String {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some(format!("{}={}", name.to_str()?, value.to_str()?))
        };
        let variables = std::env::vars_os().filter_map(text);
        let variables = variables.filter(|it| PASSED_ON.iter().any(|start| it.starts_with(start)));
        let library = options.library.and_then(|it| it.to_possible_value());
        let own = [COMMAND.into(), format!("--timeout={}ms", wait.as_millis())];
        let words = (["env".to_owned()].into_iter().chain(variables).chain(self.program.clone()))
            .chain(own)
            .chain(library.map(|it| format!("--library={}", it.get_name())))
            .chain(self.rank_options.clone());
        words.map(|word| shell_word(&word)).join(" ")
    }
}

/// Each process leads a group of its own, so that a wrapper's children end with it. None is reaped
/// before its group is killed, as the group's id could otherwise pass to a stranger.
pub struct Processes(Mutex<Vec<Child>>);

impl Processes {
    /// Starts one for each host, and returns our end of each one's input and output.
    pub fn start(
        remote: &Remote,
        options: &Options,
        wait: Duration,
        hosts: &[String],
    ) -> Result<(Self, Vec<UnixStream>), Failure> {
        let nofile = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: nofile.maximum, ..nofile });
        let (complaints, stderr) = io::pipe()?;
        std::thread::Builder::new().spawn(move || show_complaints(complaints))?;
        let line = remote.command_line(options, wait);
        // ssh takes the first value of an option, so those that the user gave come first.
        let connect_timeout = format!("-oConnectTimeout={}", (wait.as_secs() / 3).max(1));
        let defaults = ["-T", "-x", "-oBatchMode=yes", "-oLogLevel=ERROR", &connect_timeout, "--"];
        let this = Self(Mutex::default());
        let start = |host: &String| -> io::Result<UnixStream> {
            // One socket serves both directions, so that a host takes only one descriptor.
            let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
            let mut command = Command::new(&remote.ssh[0]);
            command.args(&remote.ssh[1..]).args(defaults).args([host, &line]).process_group(0);
            command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
            signals::kill_when_orphaned(command.stderr(stderr.try_clone()?));
            this.0.lock().push(command.spawn()?);
            ours.set_nonblocking(true)?;
            UnixStream::from_std(ours)
        };
        let streams = hosts.iter().map(start).collect::<io::Result<_>>().map_err(|error| {
            let hint = match error.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error()) {
                true => format!("; `ulimit -H -n` must be at least {}", hosts.len() + 24),
                false => String::new(),
            };
            Failure::Other(format!("cannot start {}: {error}{hint}", remote.ssh[0]))
        })?;
        Ok((this, streams))
    }

    fn status(&self, rank: usize) -> Option<WaitIdStatus> {
        let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.0.lock()[rank])), only_look).ok()?
    }

    /// Waits for a rank's process to end. One that a signal has killed has no code.
    pub async fn exit_code(&self, rank: u32) -> Option<u8> {
        loop {
            match self.status(rank as usize) {
                Some(status) => return status.exit_status()?.try_into().ok(),
                None => sleep(POLL_PAUSE).await,
            }
        }
    }

    /// Call this once the connections are closed, which tells the ranks to end.
    pub async fn stop(&self) {
        self.wait().await;
        self.kill();
        self.wait().await;
    }

    async fn wait(&self) {
        let (deadline, count) = (Instant::now() + EXIT_TIMEOUT, self.0.lock().len());
        for rank in 0..count {
            while self.status(rank).is_none() && Instant::now() < deadline {
                sleep(POLL_PAUSE).await;
            }
        }
    }

    fn kill(&self) {
        for child in self.0.lock().iter() {
            let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
        }
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.kill();
        self.0.lock().iter_mut().for_each(|child| drop(child.try_wait()));
    }
}

/// Prints the first few distinct lines that ssh and the hosts write to standard error.
fn show_complaints(pipe: io::PipeReader) {
    let (mut pipe, mut shown) = (BufReader::new(pipe), HashSet::new());
    let mut line = Vec::new();
    while (&mut pipe).take(MAX_COMPLAINT_BYTES).read_until(b'\n', &mut line).is_ok_and(|it| it > 0)
    {
        let text = String::from_utf8_lossy(&line).trim().to_owned();
        if !text.is_empty() && shown.len() < MAX_COMPLAINTS && shown.insert(text.clone()) {
            output::print_error(&format!("over ssh: {text}"));
        }
        line.clear();
    }
}
