//! How a rank finds rank 0: from its flags, or from the variables of the launcher that started it.
//!
//! Each launcher has a file with a `detect` function, and is listed in [`innermost_launcher`].

mod address;
mod indexed_job;
mod intel_mpi;
mod job_kind;
mod key;
mod kubeflow;
mod open_mpi;
mod pals;
mod pmi;
mod process;
mod slurm;
mod slurm_cluster;
mod slurm_topology;
#[cfg(test)]
mod tests;
mod torch;

use std::net::IpAddr;
use std::time::Duration;

use rdma_health_probes::child::Runner;

pub use self::address::{HostPort, host};
pub use self::job_kind::JobKind;
use self::process::{LiveHost, Process};
pub use self::slurm_cluster::{scheduled_nodes, scheduled_switches};
pub use self::slurm_topology::launchers_switches;

pub const MAX_RANKS: u32 = 200_000;
pub const TIMEOUT: Duration = Duration::from_secs(60);
/// Pods start minutes apart while their images are pulled.
const POD_TIMEOUT: Duration = Duration::from_secs(300);
/// Where ranks meet if they all run on one host.
const LOOPBACK: &str = "127.0.0.1";

/// The values that the user has given in place of the launcher's.
#[derive(Default)]
pub struct Overrides {
    pub rank: Option<u32>,
    pub ranks: Option<u32>,
    pub leader: Option<HostPort>,
    pub run_id: Option<String>,
    pub timeout: Option<Duration>,
}

pub struct Rendezvous {
    pub rank: u32,
    pub ranks: u32,
    /// Names or addresses at which to look for rank 0. Each is a host of the run, but only the key
    /// proves that rank 0 was reached. The list is empty for a run of one rank.
    pub hosts: Vec<String>,
    /// Rank 0 listens on the first of these ports that is free. The other ranks try each.
    pub ports: Vec<u16>,
    /// The port on which ranks of release 0.1.0 meet first, if it is not the first of `ports`.
    /// Rank 0 listens there too, and the other ranks try it.
    pub keyed_port: Option<u16>,
    /// Where a rank that cannot reach rank 0 waits for a callback. `None` if a port was given.
    pub callback_port: Option<u16>,
    /// The only address on which rank 0 listens. With `None`, it listens on all addresses.
    pub listen_on: Option<IpAddr>,
    /// All ranks of a run derive the same key, and no other run does. It is never sent.
    pub key: Vec<u8>,
    /// Whether the key holds a secret that other users cannot learn.
    pub is_key_secret: bool,
    /// The host of each rank. Only rank 0 has this list, and only if the launcher tells it.
    pub expected_hosts: Vec<String>,
    /// Whether the ranks' hosts can be expected to share a MUNGE key.
    pub has_munge: bool,
    /// Whether other ranks know only this rank's host, and ask there for rank 0's address.
    pub redirects: bool,
    /// How long a rank may be late or silent.
    pub timeout: Duration,
    /// Why the ranks cannot meet, if their launcher does not tell them enough.
    pub error: Option<String>,
}

/// What a launcher tells this process. A field's error is ignored if a flag overrides that field.
/// The error text says only what is wrong, and the caller appends which flag would help.
struct Launcher {
    rank: Number,
    ranks: Number,
    identity: Identity,
    /// Whether `identity` has a random value that only the job knows.
    has_secret: bool,
    /// Finds the hosts on which to look for rank 0. That can be slow, so it is done only if needed.
    leader_hosts: FindHosts,
    /// Given the number of ranks, finds the host of each rank, if the launcher makes that certain.
    expected_hosts: fn(&Process, u32) -> Option<Vec<String>>,
    /// Whether the launcher fixes the number of ranks. If not, a process without flags runs alone.
    counts_ranks: bool,
    redirects: bool,
    /// Whether every rank runs in a Slurm step.
    is_under_slurm: bool,
    timeout: Duration,
    /// A port that the job itself needs, and that rank 0 must leave free.
    job_port: Option<u16>,
}

type Number = Result<u32, String>;
type FindHosts = fn(&Process, Position) -> Result<Vec<String>, String>;

impl Launcher {
    fn new(rank: Number, ranks: Number, identity: Identity, leader_hosts: FindHosts) -> Self {
        Self {
            rank,
            ranks,
            identity,
            has_secret: false,
            leader_hosts,
            expected_hosts: |_, _| None,
            counts_ranks: true,
            redirects: false,
            is_under_slurm: false,
            timeout: TIMEOUT,
            job_port: None,
        }
    }
}

#[derive(Clone, Copy)]
struct Position {
    rank: u32,
    ranks: u32,
}

/// Values that all ranks of a run share, from which its key is derived.
enum Identity {
    /// No other user's run has the same values.
    Unique(Vec<String>),
    /// Another user's run may have the same values.
    Reusable(Vec<String>),
}

/// Calls `on_rank_0` before anything that may fail or take long, unless this process is known to
/// be another rank. An error is a message about wrong usage.
pub fn find(overrides: &Overrides, on_rank_0: impl FnOnce()) -> Result<Rendezvous, String> {
    let host = LiveHost { runner: Runner::new(overrides.timeout.unwrap_or(TIMEOUT)) };
    find_for(&Process::own(&host), overrides, on_rank_0)
}

fn find_for(
    process: &Process,
    given: &Overrides,
    on_rank_0: impl FnOnce(),
) -> Result<Rendezvous, String> {
    // With rank, size and rendezvous all given as flags, the ranks may come from unrelated jobs.
    let by_hand = given.rank.is_some() && given.ranks.is_some() && given.leader.is_some();
    let has_peers = given.ranks.is_some_and(|it| it > 1) || given.leader.is_some();
    let launcher =
        innermost_launcher(process).filter(|it| !by_hand && (has_peers || it.counts_ranks));
    let has_launcher = launcher.is_some();
    let launcher = launcher.unwrap_or_else(|| no_launcher(given));
    let position = position(given, &launcher);
    if !position.as_ref().is_ok_and(|it| it.rank > 0) {
        on_rank_0();
    }
    let position @ Position { rank, ranks } = position?;
    let hosts = match &given.leader {
        _ if ranks == 1 => Ok(Vec::new()),
        Some(leader) => Ok(vec![leader.host.clone()]),
        None => (launcher.leader_hosts)(process, position),
    };
    let hosts = hosts.map_err(|why| format!("{why}: give rank 0's host with --rendezvous HOST"));
    let (hosts, error) = match hosts {
        Err(why) if has_launcher => (Vec::new(), Some(why)),
        hosts => (hosts?, None),
    };
    let (key, port_offset) =
        key::derive(process, launcher.identity, given.run_id.as_deref(), ranks);
    let (ports, callback_port) = key::ports(port_offset, given.leader.as_ref(), launcher.job_port)?;
    let (keyed_ports, _) = key::ports(key[0].into(), given.leader.as_ref(), launcher.job_port)?;
    let keyed_port = Some(keyed_ports[0]).filter(|&port| port != ports[0]);
    let listen_on = match &given.leader {
        Some(leader) => leader.host.parse().ok(),
        None => LOOPBACK.parse().ok().filter(|_| hosts == [LOOPBACK]),
    };
    let is_leader = rank == 0 && launcher.rank == Ok(0);
    let expected_hosts = is_leader.then(|| (launcher.expected_hosts)(process, ranks)).flatten();
    let needs_secret = ranks > 1 && !process.has(key::VARIABLE);
    Ok(Rendezvous {
        rank,
        ranks,
        hosts,
        ports,
        keyed_port,
        callback_port: callback_port.filter(|&port| Some(port) != keyed_port),
        listen_on,
        key,
        is_key_secret: launcher.has_secret || process.has(key::VARIABLE),
        expected_hosts: expected_hosts.filter(|it| it.len() == ranks as usize).unwrap_or_default(),
        has_munge: needs_secret && launcher.is_under_slurm && slurm::uses_munge(process),
        redirects: given.leader.is_none() && launcher.redirects,
        timeout: given.timeout.unwrap_or(launcher.timeout),
        error,
    })
}

/// A process inherits the variables of every launcher around it. So the launchers are tried in the
/// order in which they can nest, from the inside out.
fn innermost_launcher(process: &Process) -> Option<Launcher> {
    let detectors = [open_mpi::detect, pals::detect, intel_mpi::detect, pmi::detect, slurm::detect];
    let torch = || torch::detect(process);
    match detectors.into_iter().find_map(|detect| detect(process)) {
        Some(outer) => torch().filter(|it| torch::is_inside(process, it, &outer)).or(Some(outer)),
        None => kubeflow::detect(process).or_else(torch).or_else(|| indexed_job::detect(process)),
    }
}

/// Without a launcher, a process is the only rank unless its flags speak of others.
fn no_launcher(given: &Overrides) -> Launcher {
    let is_alone = given.rank.is_none_or(|rank| rank == 0) && given.leader.is_none();
    let ranks = is_alone.then_some(1).ok_or("no launcher tells how many ranks there are".into());
    let has_one_rank = given.ranks.unwrap_or(1) == 1;
    let rank = has_one_rank.then_some(0).ok_or("no launcher tells which rank this is".into());
    let hosts: FindHosts = |_, _| Err("no launcher tells where rank 0 runs".into());
    Launcher::new(rank, ranks, Identity::Reusable(Vec::new()), hosts)
}

fn position(given: &Overrides, launcher: &Launcher) -> Result<Position, String> {
    let ranks = given.ranks.map_or(launcher.ranks.clone(), Ok);
    let ranks = ranks.map_err(|why| format!("{why}: give the number of ranks with --ranks N"))?;
    let rank = given.rank.map_or(launcher.rank.clone(), Ok);
    let rank = rank.map_err(|why| format!("{why}: give this process's rank with --rank N"))?;
    if rank >= ranks {
        let source = |flag, given: Option<u32>| if given.is_some() { flag } else { "the launcher" };
        return Err(format!(
            "rank {rank} (from {}) is not below the number of ranks, {ranks} (from {}): \
             --rank counts from 0 and stays below --ranks",
            source("--rank", given.rank),
            source("--ranks", given.ranks),
        ));
    }
    Ok(Position { rank, ranks })
}
