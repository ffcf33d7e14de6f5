//! Child processes with a deadline.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::{Fault, FaultKind, Reading};

const MAX_OUTPUT_BYTES: usize = 4 << 20;
const TIME_TO_DIE: Duration = Duration::from_millis(500);

pub struct Output {
    pub stdout: String,
    pub stderr: String,
    /// The exit status, or a fault if the child timed out or was killed by a signal.
    pub status: Reading<ExitStatus>,
}

/// Runs one child at a time. A child that is stuck in a driver can survive SIGKILL, and no new
/// child is started until it has died.
#[derive(Clone, Debug)]
pub struct Runner {
    timeout: Duration,
    unkillable: Arc<Mutex<Option<Child>>>,
}

impl Runner {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, unkillable: Arc::default() }
    }

    /// Copies the runner with a new timeout. Neither copy starts a child while a stuck one lives.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, unkillable: self.unkillable.clone() }
    }

    /// A command that runs a hidden subcommand of this program, even if its file was replaced.
    pub fn own_program(hidden_command: &str) -> Command {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("rdma-health").arg(hidden_command);
        command
    }

    /// Runs a child and returns its output, even if it failed, crashed or timed out.
    pub fn run(&self, name: &str, command: &mut Command) -> Reading<Output> {
        self.supervise(name, command.stdin(Stdio::null()))
    }

    /// Passes `input` through a pipe, so that other users cannot see it in the command line. The
    /// input must fit into `PIPE_BUF`, since it is written before the child starts.
    pub fn run_with_input(
        &self,
        name: &str,
        command: &mut Command,
        input: &str,
    ) -> Reading<Output> {
        if input.len() > libc::PIPE_BUF {
            return Err(Fault::malformed(name, "its input is too long"));
        }
        let filled = std::io::pipe()
            .and_then(|(reader, mut writer)| writer.write_all(input.as_bytes()).map(|()| reader));
        self.supervise(name, command.stdin(filled.map_err(|error| Fault::io(name, &error))?))
    }

    fn supervise(&self, name: &str, command: &mut Command) -> Reading<Output> {
        let mut unkillable = self.unkillable.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(earlier) = unkillable.as_mut()
            && matches!(earlier.try_wait(), Ok(None))
        {
            let pid = earlier.id();
            let detail = format!("{name}: an earlier one (pid {pid}) was killed and has not died");
            return Err(FaultKind::Timeout.because(detail));
        }
        *unkillable = None;

        let deadline = Instant::now() + self.timeout;
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        // Without NOTIFY_SOCKET, a child cannot send systemd notifications in the daemon's name.
        command.env_remove("NOTIFY_SOCKET").env("LC_ALL", "C");
        let mut child = command.spawn().map_err(|error| Fault::io(name, &error))?;
        let pipes =
            [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
        let [stdout, stderr] =
            drain(pipes, deadline).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let status = match wait(&mut child, deadline) {
            Some(status) => status.signal().map_or(Ok(status), |signal| {
                Err(FaultKind::Crashed.because(format!("{name} died of signal {signal}")))
            }),
            None => {
                // Killing the group also kills whatever a wrapper script started.
                let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
                if wait(&mut child, Instant::now() + TIME_TO_DIE).is_none() {
                    *unkillable = Some(child);
                }
                Err(FaultKind::Timeout
                    .because(format!("{name} gave no answer in {:?}", self.timeout)))
            }
        };
        Ok(Output { stdout, stderr, status })
    }

    /// The standard output of a child that succeeds.
    pub fn output(&self, name: &str, command: &mut Command) -> Reading<String> {
        let Output { stdout, stderr, status } = self.run(name, command)?;
        let status = status?;
        if status.success() {
            return Ok(stdout);
        }
        let complaint = stderr.lines().chain(stdout.lines()).find(|line| !line.trim().is_empty());
        let complaint =
            complaint.map_or_else(|| status.to_string(), |line| line.chars().take(300).collect());
        Err(FaultKind::Unreadable.because(format!("{name}: {complaint}")))
    }
}

/// Reads both pipes until they close or the deadline passes. A pipe that exceeds `MAX_OUTPUT_BYTES`
/// is closed, which stops its writer.
fn drain(pipes: [Option<OwnedFd>; 2], deadline: Instant) -> [Vec<u8>; 2] {
    let mut pipes = pipes.map(|pipe| pipe.map(std::fs::File::from));
    let mut outputs = [Vec::new(), Vec::new()];
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let open: Vec<usize> = (0..2).filter(|&index| pipes[index].is_some()).collect();
        if open.is_empty() {
            break;
        }
        let mut polled: Vec<_> =
            pipes.iter().flatten().map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        // An interrupted poll reports nothing as ready, and is simply repeated.
        let _ = poll(&mut polled, Timespec::try_from(left).ok().as_ref());
        let ready = open.into_iter().zip(polled).filter(|(_, pipe)| !pipe.revents().is_empty());
        for index in ready.map(|(index, _)| index).collect::<Vec<_>>() {
            let mut buffer = [0; 4096];
            match pipes[index].as_mut().map(|pipe| pipe.read(&mut buffer)) {
                Some(Ok(count @ 1..)) if outputs[index].len() < MAX_OUTPUT_BYTES => {
                    outputs[index].extend_from_slice(&buffer[..count]);
                }
                _ => pipes[index] = None,
            }
        }
    }
    outputs
}

/// Waits for the child by polling, because RHEL 8's kernel has no pidfd.
fn wait(child: &mut Child, deadline: Instant) -> Option<ExitStatus> {
    let mut pause = Duration::from_micros(200);
    loop {
        if let Ok(Some(status)) = child.try_wait() {
            return Some(status);
        }
        std::thread::sleep(pause.min(deadline.checked_duration_since(Instant::now())?));
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(timeout_ms: u64, script: &str) -> Reading<String> {
        Runner::new(Duration::from_millis(timeout_ms))
            .output("sh", Command::new("sh").args(["-c", script]))
    }

    #[test]
    fn success_failure_crash_and_hang_are_told_apart() {
        assert_eq!(shell(20_000, "echo out; echo err >&2").unwrap(), "out\n");
        assert_eq!(shell(20_000, "echo denied >&2; exit 1").unwrap_err().detail, "sh: denied");
        assert_eq!(shell(20_000, "kill -9 $$").unwrap_err().kind, FaultKind::Crashed);
        assert_eq!(shell(50, "sleep 60").unwrap_err().kind, FaultKind::Timeout);
        assert_eq!(shell(50, "exec >&- 2>&-; sleep 60").unwrap_err().kind, FaultKind::Timeout);
    }

    #[test]
    fn endless_output_is_cut_off() {
        assert_ne!(shell(60_000, "exec yes").unwrap_err().kind, FaultKind::Timeout);
    }

    #[test]
    fn no_child_starts_behind_one_that_has_not_died() {
        let runner = Runner::new(Duration::from_secs(20));
        *runner.unkillable.lock().unwrap() = Some(Command::new("sleep").arg("60").spawn().unwrap());
        assert!(
            runner
                .output("true", &mut Command::new("true"))
                .unwrap_err()
                .detail
                .contains("has not died")
        );
        if let Some(earlier) = runner.unkillable.lock().unwrap().as_mut() {
            earlier.kill().unwrap();
            earlier.wait().unwrap();
        }
        assert_eq!(runner.output("true", &mut Command::new("true")).unwrap(), "");
    }
}
