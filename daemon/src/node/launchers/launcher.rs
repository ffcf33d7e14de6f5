//! The trait that every launcher implements, and what is known about a launcher on a host.

use std::time::SystemTime;

use rdma_health_probes::Fault;
use rdma_health_probes::cgroup::RdmaLimit;
use rdma_health_probes::processes::Process;
use rdma_health_probes::shell::Script;

use super::predict::{Job, Node};
use super::{PamSession, Survey};
use crate::config::{Config, PathKind};
use crate::node::facts::chain::Chains;
use crate::node::facts::environment::Environment;
use crate::node::facts::reading::Reading;
use crate::node::facts::{Facts, Processes};
use crate::report::{Code, Fix, Propagation, Resource, Source};
use crate::text::shell_word;

/// The paths that a launcher's settings name, and the kind of file that each must be.
pub type NamedPaths = Vec<(String, PathKind)>;

/// A value of this trait is one launcher's settings, as read from this host. Only [`Self::read`]
/// touches the host; the methods that take `self` are pure.
///
/// With the default methods, jobs simply inherit the limits of the launcher's daemon.
pub trait Launcher: Send + Sync {
    // Finding the launcher and its jobs.

    fn profile() -> Profile<'static>
    where
        Self: Sized;

    fn daemons(profile: &Profile, processes: &Processes) -> Vec<Process>
    where
        Self: Sized,
    {
        profile.daemons_among(processes, |process| !process.contained)
    }

    /// The id of the job that a process belongs to. `ancestors` has only the ancestors that run as
    /// root, the nearest first.
    fn job_id(_process: &Process, _ancestors: &[Process]) -> Option<String>
    where
        Self: Sized,
    {
        None
    }

    // Reading the launcher's settings.

    /// Checks the launcher's table in the configuration, and returns the paths that it names.
    fn check_settings(config: &Config) -> Result<NamedPaths, String>
    where
        Self: Sized,
    {
        if config.has_section(Self::profile().name) {
            return Err("this launcher has no settings".into());
        }
        Ok(Vec::new())
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self
    where
        Self: Sized;

    /// Whether files show that the launcher is installed, even without a daemon or a unit.
    fn is_installed(&self) -> bool {
        false
    }

    /// Whether the host has the files, or the other daemons, that the launcher's daemon needs.
    fn is_set_up(&self) -> bool {
        true
    }

    /// Whether the daemon that was found belongs to another launcher, or starts no jobs here. This
    /// launcher is then reported only on request.
    fn is_superseded(&self) -> bool {
        false
    }

    /// What the launcher does on this host. This is called only for schedulers.
    fn duties(&self, presence: &Presence) -> Duties {
        Duties { executes: presence.in_use(), submits: Reading::Value(false) }
    }

    fn cluster_name(&self) -> Option<&str> {
        None
    }

    /// Globs for the folders in which the hooks look for its commands, besides `SEARCH_PATH`.
    fn command_folders(&self) -> Vec<String> {
        Vec::new()
    }

    // Predicting what a job gets.

    /// Another launcher whose daemon is the parent process of this launcher's jobs.
    fn parent(&self) -> Option<&'static str> {
        None
    }

    /// Another launcher that starts this launcher's jobs. They get what the other launcher's jobs
    /// get, and then pass through this launcher's [`Self::apply_to_job`].
    fn through(&self) -> Option<&'static str> {
        None
    }

    /// The socket to which this launcher hands its jobs, if its settings name one.
    fn socket(&self) -> Option<&str> {
        None
    }

    /// The socket on which this daemon takes another launcher's jobs, if that is known.
    fn listens_on(&self, _daemon: &Daemon) -> Option<&str> {
        None
    }

    /// For a launcher whose jobs do not start from a daemon's limits: the limits that they start
    /// from now, and those after a reboot.
    fn origin(&self, _node: &Node, _presence: &Presence) -> Option<(Chains, Option<Chains>)> {
        None
    }

    /// The script that this unit runs before the daemon, if the unit's files do not show it.
    fn start_script(&self, _unit: &str) -> Option<&Script> {
        None
    }

    /// Applies the changes that the daemon makes to its own limits as it starts.
    fn at_start(&self, _limits: &mut Chains) {}

    /// Applies the changes between the daemon's limits and a job's. `daemon` is `None` if the
    /// launcher is stopped.
    fn apply_to_job(&self, _: &Node, _: &Job, _daemon: Option<&Daemon>, _: &mut Environment) {}

    /// A sentence for the finding, if this launcher's jobs may run as root with CAP_IPC_LOCK, which
    /// exempts them from the memlock limit.
    fn spared_by_ipc_lock(&self) -> Option<&'static str> {
        None
    }

    /// The PAM session through which this daemon's jobs pass.
    fn pam(&self, _daemon: Option<&Daemon>) -> Option<&PamSession> {
        None
    }

    /// The cgroup v2 path of this launcher's jobs, if they leave the daemon's control group.
    fn job_cgroup(&self) -> Option<&'static str> {
        None
    }

    /// Which of a submitter's limits go with a job: for jobs submitted from this host if
    /// `as_sender`, and otherwise for jobs that run on it.
    fn propagation(&self, _as_sender: bool) -> Reading<Propagation> {
        Reading::Absent("it propagates no limit".into())
    }

    // Fixing a limit.

    /// The fix for a limit that one of the launcher's own settings decided. A `target` of `None`
    /// means unlimited.
    fn raise(&self, _resource: Resource, _target: Option<u64>, _daemon: Option<&Daemon>) -> Fix {
        Fix::default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    /// Places users' jobs on hosts, which makes those hosts compute nodes.
    #[default]
    Scheduler,
    /// Lets users log in. Users also submit jobs with the limits of their login.
    Login,
    /// Users start it themselves, for their own jobs.
    Private,
    /// Starts RDMA jobs only at some sites, so its limits are shown and not judged.
    Other,
    /// Runs containers. Its limits are not judged either, but a note says if RDMA would fail.
    Runtime,
    /// The shell from which `check` was run.
    Caller,
}

/// The facts about a launcher that are the same on every host.
#[derive(Clone, Debug, Default)]
pub struct Profile<'a> {
    pub name: &'a str,
    /// What the launcher starts, as the subject of a sentence. `None` means "Jobs under NAME".
    pub jobs: Option<&'a str>,
    pub kind: Kind,
    /// The process names of its daemons.
    pub processes: Vec<&'a str>,
    /// The systemd services that start it, and the socket units that start those services.
    pub units: Vec<&'a str>,
    /// A sentence on what a restart of its daemon does to running jobs.
    pub restart_disturbs: &'a str,
    /// Text for findings that explains why this launcher's jobs can have lower limits than a login.
    pub unlike_a_login: &'a str,
    /// A sentence to add to each finding that its jobs' memlock limit is too low.
    pub on_low_memlock: Option<&'a str>,
    /// Whether it also runs on hosts from which users submit to another scheduler.
    pub runs_on_submit_hosts: bool,
    pub propagating: Option<&'static Propagating>,
    /// An environment variable that every job of this launcher has.
    pub job_variable: Option<&'static str>,
    /// The environment variable in which a job gets the launcher's name for the host.
    pub host_variable: Option<&'static str>,
    /// The scheduler's commands with which the hooks in deploy/hooks drain and resume a node.
    pub drain_commands: &'static [&'static str],
    /// The scheduler's commands with which the hooks count blocked nodes for `MAX_DRAINED`.
    pub count_commands: &'static [&'static str],
}

/// The finding codes and wording for a scheduler that sends the submitter's limits with a job.
#[derive(Debug)]
pub struct Propagating {
    pub title: &'static str,
    pub low_memlock: Code,
    pub limited_memlock: Code,
    pub low_nofile: Code,
    /// The file that says which limits are sent.
    pub file: &'static str,
    /// The key in that file that lists the limits, such as `MEMLOCK`, that are not sent.
    pub except_key: &'static str,
    /// The command that puts that file into effect.
    pub reconfigure: &'static str,
    /// The option with which a submitter sends no limit.
    pub opt_out: &'static str,
    /// The submit commands that send limits, worded to complete "the shell that ran ...".
    pub senders: &'static str,
}

impl Propagating {
    pub const fn memlock_codes(&self) -> [Code; 2] {
        [self.low_memlock, self.limited_memlock]
    }
}

impl<'a> Profile<'a> {
    pub const MAY_END_JOBS: &'static str =
        "The restart may end what it is running, so drain the node first.";

    pub fn new(name: &'a str, kind: Kind, processes: &[&'a str], units: &[&'a str]) -> Self {
        Self {
            name,
            kind,
            processes: processes.into(),
            units: units.into(),
            restart_disturbs: Self::MAY_END_JOBS,
            unlike_a_login: match kind {
                Kind::Private => "a process keeps the limit that it started with",
                _ => "limits.conf is not read on this path",
            },
            ..Self::default()
        }
    }

    /// Sets what reports call this launcher's jobs, such as "Pods".
    pub fn starting(self, jobs: &'a str) -> Self {
        Self { jobs: Some(jobs), ..self }
    }

    pub const fn has_no_daemon(&self) -> bool {
        self.processes.is_empty() && self.units.is_empty()
    }

    pub fn jobs(&self) -> String {
        self.jobs.map_or_else(|| format!("Jobs under {}", self.name), Into::into)
    }

    pub fn then_restart(&self, mut fix: Fix, unit: &str) -> Fix {
        fix.restart_effect = Some(self.restart_disturbs.into());
        fix.then_restart(format!("systemctl restart {}", shell_word(unit)))
    }

    /// The processes that have a daemon's name and that `is_wanted` accepts. Only root's processes
    /// count, unless the launcher is private.
    pub fn daemons_among(
        &self,
        processes: &Processes,
        is_wanted: impl Fn(&Process) -> bool,
    ) -> Vec<Process> {
        let is_candidate = |process: &&Process| {
            self.processes.iter().any(|name| process.is_named(name))
                && (process.uid == 0 || self.kind == Kind::Private)
                && is_wanted(process)
        };
        let candidates: Vec<&Process> = processes.named.iter().filter(is_candidate).collect();
        // A forked child keeps the daemon's name until it runs the job, and may already have the
        // job's limits.
        let is_child = |process: &Process| {
            let parent =
                candidates.binary_search_by_key(&process.parent, |candidate| candidate.pid);
            parent.is_ok_and(|parent| candidates[parent].name == process.name)
        };
        candidates.iter().copied().filter(|process| !is_child(process)).cloned().collect()
    }
}

/// A launcher before the host is read: its profile, and the static functions of its [`Launcher`].
pub struct Listed<'a> {
    pub profile: Profile<'a>,
    pub daemons: fn(&Profile, &Processes) -> Vec<Process>,
    pub job_id: fn(&Process, &[Process]) -> Option<String>,
    pub check_settings: fn(&Config) -> Result<NamedPaths, String>,
    pub read: fn(&mut Survey, &Presence) -> Box<dyn Launcher>,
    /// Whether no `[[launcher]]` in the configuration can replace this one, or take its name.
    pub is_reserved: bool,
}

impl Listed<'static> {
    pub fn of<L: Launcher + 'static>() -> Self {
        Self {
            profile: L::profile(),
            daemons: L::daemons,
            job_id: L::job_id,
            check_settings: L::check_settings,
            read: |survey, presence| Box::new(L::read(survey, presence)),
            is_reserved: false,
        }
    }

    pub fn reserved(self) -> Self {
        Self { is_reserved: true, ..self }
    }
}

/// What the host's processes and systemd units show of a launcher.
#[derive(Clone, Debug)]
pub struct Presence {
    pub name: String,
    pub daemons: Vec<Daemon>,
    /// The service that would start the launcher's daemon.
    pub unit: Option<String>,
    /// Whether the daemon starts at boot, or on a connection to its socket.
    pub enabled: bool,
    /// A failed read that may have hidden a running daemon or an enabled unit.
    pub doubt: Option<Fault>,
}

#[derive(Clone, Debug)]
pub struct Daemon {
    pub process: Process,
    /// The service in which the daemon runs, or `None` if it was started by hand.
    pub unit: Option<String>,
}

impl Presence {
    /// Whether the launcher is running or enabled.
    pub fn in_use(&self) -> Reading<bool> {
        match &self.doubt {
            _ if self.enabled || !self.daemons.is_empty() => Reading::Value(true),
            Some(fault) => Reading::Fault(fault.clone()),
            None => Reading::Value(false),
        }
    }

    pub const fn may_be_installed(&self) -> bool {
        !self.daemons.is_empty() || self.unit.is_some() || self.doubt.is_some()
    }

    /// Each running daemon, or else one `None` for the next start of an installed launcher.
    pub fn daemons_or_next_start(&self) -> impl Iterator<Item = Option<&Daemon>> {
        let is_stopped = self.daemons.is_empty() && self.may_be_installed();
        self.daemons.iter().map(Some).chain(is_stopped.then_some(None))
    }

    /// The service that runs this daemon, or else the one that would start it. The host's service
    /// does not apply to a daemon in a container.
    pub fn unit_of<'a>(&'a self, daemon: Option<&'a Daemon>) -> Option<&'a str> {
        let hosts = self.unit.as_deref().filter(|_| !daemon.is_some_and(|it| it.process.contained));
        daemon.and_then(|daemon| daemon.unit.as_deref()).or(hosts)
    }

    /// The first daemon's pid and start time, as a cache key that changes with each restart.
    pub fn run(&self) -> Option<(u32, Option<u64>)> {
        self.daemons.first().map(|daemon| (daemon.process.pid, daemon.process.started))
    }
}

/// What a scheduler does on this host.
pub struct Duties {
    /// Whether the scheduler can place users' jobs on this host.
    pub executes: Reading<bool>,
    /// Whether users can submit jobs to the scheduler from this host.
    pub submits: Reading<bool>,
}

/// Everything that was read about one launcher.
pub struct Found {
    pub presence: Presence,
    pub launcher: Box<dyn Launcher>,
    /// The rdma limits of the control groups in which its jobs start.
    pub cgroup_limits: Reading<Vec<RdmaLimit>>,
}

impl Found {
    /// Whether the launcher is running or installed.
    pub fn is_there(&self) -> bool {
        let has_trace = self.presence.in_use().is_true()
            || self.presence.unit.is_some()
            || self.launcher.is_installed();
        has_trace && !self.launcher.is_superseded()
    }

    /// Whether a process name is the only sign of the launcher, with no unit, file or setting.
    pub fn is_known_by_name_alone(&self, config: &Config) -> bool {
        let Presence { name, daemons, unit, .. } = &self.presence;
        !daemons.is_empty()
            && daemons.iter().all(|daemon| daemon.unit.is_none())
            && unit.is_none()
            && !self.launcher.is_set_up()
            && !config.job_launchers.contains(name)
    }

    /// The launcher's duties, except that a process name alone does not make a compute node.
    pub fn duties(&self, config: &Config) -> Duties {
        let duties = self.launcher.duties(&self.presence);
        match self.is_known_by_name_alone(config) {
            true => Duties { executes: Reading::Value(false), ..duties },
            false => duties,
        }
    }
}

/// Everything that one cycle read. The report is a pure function of this and the configuration.
pub struct Observation {
    pub collected_at: SystemTime,
    pub facts: Facts,
    /// One entry for each launcher of [`super::all`], in that order.
    pub launchers: Vec<Found>,
    pub sources: Vec<Source>,
}
