//! How a rank finds the others: from its flags, or from the launcher that started it.

mod args;
mod indexed_job;
mod intel_mpi;
mod key;
mod kubeflow;
mod open_mpi;
mod pals;
mod pmi;
mod process;
mod slurm;
#[cfg(test)]
mod tests;
mod torch;

use std::net::IpAddr;
use std::time::Duration;

pub use args::Args;
use process::Process;

use crate::error::Failure;

const MAX_RANKS: u32 = 200_000;
const PATIENCE: Duration = Duration::from_secs(60);
/// Pods start minutes apart while images are pulled.
const POD_PATIENCE: Duration = Duration::from_secs(300);

pub struct Meeting {
    pub rank: u32,
    pub ranks: u32,
    /// Names or addresses at which to look for rank 0, in order. Each is a host of the run, but
    /// only the key tells that rank 0 was reached. Empty for a process alone.
    pub hosts: Vec<String>,
    /// Rank 0 listens on the first of these that is free. The others try each.
    pub ports: Vec<u16>,
    /// Where a rank that cannot reach rank 0 listens for it. There is none beside a port that was given.
    pub call_back_port: Option<u16>,
    /// The one address that rank 0 listens on. Without it, it listens on all.
    pub listen_on: Option<IpAddr>,
    /// The same in all ranks of a run, and different in any other. Never sent.
    pub key: Vec<u8>,
    /// For rank 0, the host of each rank, where the launcher tells. Else empty.
    pub expected_hosts: Vec<String>,
    /// Whether the ranks' hosts may be expected to share a MUNGE key.
    pub has_munge: bool,
    /// Whether this rank must tell others where it has found rank 0.
    pub redirects: bool,
    /// How long a rank may be late or silent.
    pub patience: Duration,
    /// Why the ranks cannot meet, where their launcher does not tell them enough.
    pub obstacle: Option<String>,
}

/// What a launcher tells its processes. It is asked only for what no flag gives.
/// An error says what is wrong, and the caller adds the flag that mends it.
trait Launcher {
    /// Whether this process is one of its ranks.
    fn started(&self, process: &Process) -> bool;
    fn rank(&self, process: &Process) -> Result<u32, String>;
    fn ranks(&self, process: &Process) -> Result<u32, String>;
    /// Where to look for rank 0.
    fn hosts(&self, process: &Process, seat: Seat) -> Result<Vec<String>, String>;
    fn identity(&self, process: &Process) -> Identity;

    /// Whether it tells how many ranks there are. If not, a process is alone unless flags say more.
    fn counts_ranks(&self, _: &Process) -> bool {
        true
    }

    /// Whether other ranks know only this one's host, and ask there for rank 0's.
    fn has_ranks_below(&self, _: &Process) -> bool {
        false
    }

    /// Whether every rank runs in a step of Slurm's.
    fn is_under_slurm(&self, _: &Process) -> bool {
        false
    }

    fn patience(&self) -> Duration {
        PATIENCE
    }

    /// The host of each rank, if that is certain.
    fn expected_hosts(&self, _: &Process, _ranks: u32) -> Option<Vec<String>> {
        None
    }

    /// A port that the job itself needs.
    fn taken_port(&self, _: &Process) -> Option<u16> {
        None
    }
}

#[derive(Clone, Copy)]
struct Seat {
    rank: u32,
    ranks: u32,
}

/// Values that all ranks of a run share.
enum Identity {
    /// No other user's run has the same.
    Unique(Vec<String>),
    /// Another user's run may have the same.
    Reusable(Vec<String>),
}

/// For ranks that all run on one host.
const LOOPBACK: &str = "127.0.0.1";

/// `on_rank_0` is called before anything that may fail or take long, unless this is another rank.
pub fn find(
    args: &Args,
    timeout: Option<Duration>,
    on_rank_0: impl FnOnce(),
) -> Result<Meeting, Failure> {
    let host = process::LiveHost::new(timeout.unwrap_or(PATIENCE));
    let process = Process::own(&host);
    let launcher = launcher(args, &process);
    let seat = seat(args, launcher, &process);
    if !seat.as_ref().is_ok_and(|it| it.rank > 0) {
        on_rank_0();
    }
    let seat = seat.map_err(Failure::Usage)?;
    let meeting = arrange(args, launcher, &process, seat).map_err(Failure::Usage)?;
    Ok(Meeting { patience: timeout.unwrap_or(meeting.patience), ..meeting })
}

fn launcher(args: &Args, process: &Process) -> Option<&'static dyn Launcher> {
    // Ranks that are numbered by hand may each come from a different job or shell.
    let by_hand = args.rank.is_some() && args.ranks.is_some() && args.rendezvous.is_some();
    let has_peers = args.ranks.is_some_and(|it| it > 1) || args.rendezvous.is_some();
    innermost(process).filter(|it| !by_hand && (has_peers || it.counts_ranks(process)))
}

/// A process inherits the variables of every launcher around it. These are in the order in which
/// they nest, from the inside.
fn innermost(process: &Process) -> Option<&'static dyn Launcher> {
    let launchers: [&dyn Launcher; 5] =
        [&open_mpi::OpenMpi, &pals::Pals, &intel_mpi::IntelMpi, &pmi::Pmi, &slurm::Srun];
    let launcher = launchers.into_iter().find(|it| it.started(process));
    if launcher.is_none() && kubeflow::Kubeflow.started(process) {
        return Some(&kubeflow::Kubeflow);
    }
    if torch::Variables.started(process)
        && launcher.is_none_or(|outer| torch::is_inside(process, outer))
    {
        return Some(&torch::Variables);
    }
    let job: &dyn Launcher = &indexed_job::IndexedJob;
    launcher.or_else(|| job.started(process).then_some(job))
}

fn is_in_step(process: &Process) -> bool {
    slurm::Srun.started(process)
}

fn arrange(
    args: &Args,
    launcher: Option<&dyn Launcher>,
    process: &Process,
    seat: Seat,
) -> Result<Meeting, String> {
    let Seat { rank, ranks } = seat;
    let hosts = match (&args.rendezvous, launcher) {
        _ if ranks == 1 => Ok(Vec::new()),
        (Some(rendezvous), _) => Ok(vec![rendezvous.host.clone()]),
        (None, Some(launcher)) => launcher.hosts(process, seat),
        (None, None) => Err("no launcher tells where rank 0 runs".into()),
    };
    let hosts = hosts.map_err(|why| format!("{why}: give rank 0's host with --rendezvous HOST"));
    let (hosts, obstacle) = match hosts {
        Err(why) if launcher.is_some() => (Vec::new(), Some(why)),
        hosts => (hosts?, None),
    };
    let identity = launcher.map_or(Identity::Reusable(Vec::new()), |it| it.identity(process));
    let (key, port_offset) = key::derive(process, identity, args.run_id.as_deref(), ranks);
    let taken = launcher.and_then(|it| it.taken_port(process));
    let (ports, call_back_port) = key::ports(port_offset, args.rendezvous.as_ref(), taken)?;
    let listen_on = match &args.rendezvous {
        Some(rendezvous) => rendezvous.host.parse().ok(),
        None => LOOPBACK.parse().ok().filter(|_| hosts == [LOOPBACK]),
    };
    let expected_hosts = launcher
        .filter(|it| rank == 0 && it.rank(process) == Ok(0))
        .and_then(|it| it.expected_hosts(process, ranks))
        .filter(|hosts| hosts.len() == ranks as usize)
        .unwrap_or_default();
    let has_munge = ranks > 1
        && !process.has(key::VARIABLE)
        && launcher.is_some_and(|it| it.is_under_slurm(process))
        && slurm::uses_munge(process);
    let patience = launcher.map_or(PATIENCE, |it| it.patience());
    Ok(Meeting {
        rank,
        ranks,
        hosts,
        ports,
        call_back_port,
        listen_on,
        key,
        expected_hosts,
        has_munge,
        redirects: args.rendezvous.is_none()
            && launcher.is_some_and(|it| it.has_ranks_below(process)),
        patience,
        obstacle,
    })
}

fn seat(args: &Args, launcher: Option<&dyn Launcher>, process: &Process) -> Result<Seat, String> {
    let is_alone = args.rank.is_none_or(|rank| rank == 0) && args.rendezvous.is_none();
    let ranks = match (args.ranks, launcher) {
        (Some(ranks), _) => Ok(ranks),
        (None, Some(launcher)) => launcher.ranks(process),
        (None, None) if is_alone => Ok(1),
        (None, None) => Err("no launcher tells how many ranks there are".into()),
    };
    let ranks = ranks.map_err(|why| format!("{why}: give the number of ranks with --ranks N"))?;
    let rank = match (args.rank, launcher) {
        (Some(rank), _) => Ok(rank),
        (None, Some(launcher)) => launcher.rank(process),
        (None, None) if ranks == 1 => Ok(0),
        (None, None) => Err("no launcher tells which rank this is".into()),
    };
    let rank = rank.map_err(|why| format!("{why}: give this process's rank with --rank N"))?;
    if rank >= ranks {
        let source = |flag, given: Option<u32>| if given.is_some() { flag } else { "the launcher" };
        return Err(format!(
            "rank {rank} (from {}) is not below the number of ranks, {ranks} (from {}): \
             --rank counts from 0 and stays below --ranks",
            source("--rank", args.rank),
            source("--ranks", args.ranks),
        ));
    }
    Ok(Seat { rank, ranks })
}
