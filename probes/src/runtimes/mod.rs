//! The default limits and capabilities that container runtimes give to containers.

mod containerd;
mod crio;
mod docker;
mod document;
mod kubelet;
mod microk8s;
mod podman;

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::limit::{Bounds, Limit, Resource};
use crate::processes::{self, Process};
use crate::shell::Script;
use crate::{Fault, FaultKind, Optional, Reading, Roots, attribute};
use document::Files;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Program {
    Containerd,
    Crio,
    Dockerd,
    Kubelet,
    Podman,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The default limits, at most one for each resource.
    pub ulimits: Vec<Ulimit>,
    /// Whether containers that run as root have CAP_IPC_LOCK by default.
    pub ipc_lock: bool,
    /// An error in the settings because of which no container would start.
    pub refusal: Option<String>,
    /// A note on the containers to which these settings do not apply.
    pub caveat: Option<String>,
    /// The socket of the runtime that this program delegates to, as kubelet does to containerd.
    pub socket: Option<String>,
    /// The socket on which this runtime listens.
    pub listens_on: Option<String>,
    /// The script that starts this runtime, if its systemd unit does not show that script.
    pub start_script: Option<Script>,
    /// A file that has changed since the running daemon read it.
    pub changed: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ulimit {
    pub resource: Resource,
    pub bounds: Bounds,
    /// The file that sets the limit, or `None` if the command line does.
    pub file: Option<String>,
}

impl Settings {
    pub fn ulimit(&self, resource: Resource) -> Option<&Ulimit> {
        self.ulimits.iter().find(|it| it.resource == resource)
    }

    /// Sets the limit called `name`, such as `memlock`. Resources that we do not check are ignored.
    fn set(&mut self, name: &str, bounds: Bounds, file: Option<&str>) {
        if let Some(resource) = Resource::ALL.into_iter().find(|it| it.name() == name) {
            self.ulimits.retain(|it| it.resource != resource);
            self.ulimits.push(Ulimit { resource, bounds, file: file.map(Into::into) });
        }
    }

    /// Sets a limit written as `NAME=SOFT[:HARD]`, as ParseUlimit in go-units reads it.
    fn set_from_text(&mut self, ulimit: &str, file: Option<&str>) -> Reading<()> {
        let parsed = ulimit.split_once('=').and_then(|(name, bounds)| {
            let (soft, hard) = bounds.split_once(':').unwrap_or((bounds, bounds));
            let (soft, hard) = (limit(soft.parse().ok()?), limit(hard.parse().ok()?));
            (is_rlimit(name) && soft <= hard).then_some((name, Bounds::new(soft, hard)))
        });
        let (name, bounds) = parsed.ok_or_else(|| {
            let problem = format!(
                "the ulimit {ulimit:?} is not NAME=SOFT:HARD, in bytes or -1, with SOFT at most HARD"
            );
            Fault::malformed(file.unwrap_or("the command line"), problem)
        })?;
        self.set(name, bounds, file);
        Ok(())
    }
}

/// The runtimes cast a limit to an unsigned number, so -1 means unlimited.
fn limit(number: i64) -> Limit {
    Limit::from_raw(number.cast_unsigned())
}

/// Whether Linux has a limit of this name, in lower case and without its prefix.
fn is_rlimit(name: &str) -> bool {
    "as core cpu data fsize locks memlock msgqueue nice nofile nproc rss rtprio rttime sigpending stack"
        .split(' ')
        .any(|known| known == name)
}

fn has_ipc_lock<'a>(capabilities: impl IntoIterator<Item = &'a str>) -> bool {
    let matches = |name: &str| ["IPC_LOCK", "CAP_IPC_LOCK"].contains(&&*name.to_ascii_uppercase());
    capabilities.into_iter().any(matches)
}

/// The values of a Go program's option, as `--name=VALUE` or `-name VALUE`.
fn option<'a>(words: &'a [String], names: &'a [&str]) -> impl Iterator<Item = &'a str> {
    words.iter().enumerate().filter_map(move |(index, word)| {
        let option = word.strip_prefix('-')?.trim_start_matches('-');
        let value = match option.split_once('=') {
            Some((name, value)) => names.contains(&name).then_some(value),
            None => words.get(index + 1).filter(|_| names.contains(&option)).map(String::as_str),
        };
        value.map(|value| value.trim_matches(['"', '\'']))
    })
}

/// Normalises a socket's address, by removing `unix://` and resolving the link /var/run.
fn socket_path(address: &str) -> String {
    let path = address.strip_prefix("unix://").unwrap_or(address);
    path.strip_prefix("/var").filter(|rest| rest.starts_with("/run/")).unwrap_or(path).into()
}

/// Reads a runtime's settings. For a stopped runtime, `daemon` holds only its start command.
pub fn read(roots: &Roots, program: Program, daemon: &Process) -> Reading<Settings> {
    let mut files = Files::new(&roots.rootfs);
    let mut settings = match program {
        Program::Containerd => containerd::read(&mut files, daemon),
        Program::Crio => crio::read(&mut files, &daemon.words),
        Program::Dockerd => docker::read(&mut files, &daemon.words),
        Program::Kubelet => kubelet::read(&mut files, &daemon.words),
        Program::Podman => podman::read(&mut files),
    }
    .map_err(Fault::required)?;
    if let Some(started) = start_time(roots, daemon)? {
        settings.changed = files.changed_since(started)?;
    }
    Ok(settings)
}

/// Reads a runtime's settings for the reader service, whose client supplies only the daemon's pid.
pub(crate) fn read_by_pid(roots: &Roots, program: Program, pid: Option<u32>) -> Reading<Settings> {
    let Some(pid) = pid else { return read(roots, program, &Process::default()) };
    let daemon = processes::inspect(&roots.procfs, pid).map_err(Fault::required)?;
    let matches = daemon.is_named(&program.to_string())
        || (program == Program::Kubelet && daemon.is_named(microk8s::KUBELET));
    if daemon.uid != 0 || daemon.contained || !matches {
        return Err(FaultKind::Denied.because(format!("process {pid} is no {program}")));
    }
    read(roots, program, &daemon)
}

/// When the daemon started, plus a margin of two seconds. The kernel rounds the boot time down, so
/// a file written just before the start could otherwise seem to have changed after it.
fn start_time(roots: &Roots, daemon: &Process) -> Reading<Option<SystemTime>> {
    const TICKS_PER_SECOND: u64 = 100;
    let Some(ticks) = daemon.started else { return Ok(None) };
    let path = roots.procfs.join("stat");
    let Some(stat) = attribute::text(&path).optional()? else { return Ok(None) };
    let booted = stat.lines().find_map(|line| line.strip_prefix("btime ")?.parse::<u32>().ok());
    let booted = booted.ok_or_else(|| Fault::malformed(path.display(), "it has no btime"))?;
    let seconds = u64::from(booted) + ticks / TICKS_PER_SECOND + 2;
    Ok(Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)))
}

#[cfg(test)]
mod tests;
