//! What every launcher says of itself.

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

/// The paths that a launcher's settings name, and what each must be.
pub type NamedPaths = Vec<(String, PathKind)>;

/// A value of this trait is one launcher's settings, as read from this host. Only [`Self::read`]
/// touches the host; the methods that take `self` are pure.
///
/// With the defaults, jobs simply inherit the limits of the daemon.
pub trait Launcher: Send + Sync {
    // How to find it.

    fn profile() -> Profile<'static>
    where
        Self: Sized;

    fn daemons(profile: &Profile, processes: &Processes) -> Vec<Process>
    where
        Self: Sized,
    {
        profile.daemons_among(processes, |process| !process.contained)
    }

    /// The id of the job that a process belongs to. `ancestors` are root's, the nearest first.
    fn job_id(_process: &Process, _ancestors: &[Process]) -> Option<String>
    where
        Self: Sized,
    {
        None
    }

    // What to read.

    /// Checks the table of its name in the configuration, and returns the paths that it names.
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

    /// Whether its files show that it is installed, although no daemon or unit does.
    fn is_installed(&self) -> bool {
        false
    }

    /// Whether the host has the files or the other daemons without which its daemon would not run.
    fn is_set_up(&self) -> bool {
        true
    }

    /// Whether what runs under its name is another launcher's, or starts no jobs. It is then
    /// reported only to those who ask for it.
    fn stands_aside(&self) -> bool {
        false
    }

    /// Asked of schedulers alone.
    fn duties(&self, presence: &Presence) -> Duties {
        Duties { executes: presence.in_use(), submits: Reading::Value(false) }
    }

    fn cluster_name(&self) -> Option<&str> {
        None
    }

    /// Patterns for the folders in which its hooks look for its commands, beside `SEARCH_PATH`.
    fn command_folders(&self) -> Vec<String> {
        Vec::new()
    }

    // What a job gets.

    /// The launcher whose daemon is the real parent of its jobs.
    fn parent(&self) -> Option<&'static str> {
        None
    }

    /// The launcher that starts its jobs for it. They get what that one's jobs get, and then pass
    /// through its own [`Self::apply_to_job`].
    fn through(&self) -> Option<&'static str> {
        None
    }

    /// The socket of the daemon that it hands its jobs to, if its settings name one.
    fn socket(&self) -> Option<&str> {
        None
    }

    /// The socket on which one of its daemons takes another launcher's jobs, if that is known.
    fn listens_on(&self, _daemon: &Daemon) -> Option<&str> {
        None
    }

    /// For a launcher whose jobs do not start from a daemon's limits: what they start from now, and
    /// after a reboot.
    fn origin(&self, _node: &Node, _presence: &Presence) -> Option<(Chains, Option<Chains>)> {
        None
    }

    /// The script that this unit runs before the daemon, where the unit's files do not lead to it.
    fn start_script(&self, _unit: &str) -> Option<&Script> {
        None
    }

    /// What the daemon does to its own limits as it starts.
    fn at_start(&self, _limits: &mut Chains) {}

    /// What happens between the daemon and a job. There is no `daemon` while it is stopped.
    fn apply_to_job(
        &self,
        _node: &Node,
        _job: &Job,
        _daemon: Option<&Daemon>,
        _: &mut Environment,
    ) {
    }

    /// Where its jobs may be root with CAP_IPC_LOCK, and so free of any memlock limit: a sentence
    /// that says so.
    fn spared_by_ipc_lock(&self) -> Option<&'static str> {
        None
    }

    /// The PAM session through which its jobs pass.
    fn pam(&self, _daemon: Option<&Daemon>) -> Option<&PamSession> {
        None
    }

    /// The control group of its jobs under cgroup v2, if they leave that of the daemon.
    fn job_cgroup(&self) -> Option<&'static str> {
        None
    }

    /// Which of a submitter's limits go with a job: as this host sends them if `as_sender`, and
    /// otherwise as it takes them.
    fn propagation(&self, _as_sender: bool) -> Reading<Propagation> {
        Reading::Absent("it propagates no limit".into())
    }

    // How to fix it.

    /// Raises a limit that one of its own settings decided. A `target` of `None` is no limit.
    fn raise(&self, _resource: Resource, _target: Option<u64>, _daemon: Option<&Daemon>) -> Fix {
        Fix::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Places users' jobs on hosts, which makes those compute nodes.
    Scheduler,
    /// Lets users log in. A login's limits are also what they submit jobs with.
    Login,
    /// Run by users for themselves.
    Private,
    /// Starts RDMA jobs only at some sites, so its limits are shown and not judged.
    Other,
    /// Runs containers. It is only shown too, but a limit that would fail them is worth a word.
    Runtime,
    /// The shell from which `check` was run.
    Caller,
}

/// What is true of a launcher on every host.
#[derive(Clone, Debug)]
pub struct Profile<'a> {
    pub name: &'a str,
    /// What it starts, as the subject of a sentence. `None` is "Jobs under NAME".
    pub jobs: Option<&'a str>,
    pub kind: Kind,
    /// The names of its daemons.
    pub processes: Vec<&'a str>,
    /// Services that start it, and sockets that start those.
    pub units: Vec<&'a str>,
    /// A sentence on what a restart of its daemon does to running jobs.
    pub restart_disturbs: &'a str,
    /// Why its jobs can have a lower limit than a login.
    pub unlike_a_login: &'a str,
    /// A sentence to add wherever its jobs can pin too little.
    pub on_low_memlock: Option<&'a str>,
    /// Whether it also runs on hosts from which users submit to another scheduler.
    pub runs_on_submit_hosts: bool,
    pub propagating: Option<&'static Propagating>,
    /// A variable that is in the environment of what it starts.
    pub job_variable: Option<&'static str>,
    /// The variable in which it tells a job its own name for the host.
    pub host_variable: Option<&'static str>,
    /// The scheduler's commands with which the hooks in deploy/hooks drain and resume a node.
    pub drain_commands: &'static [&'static str],
    /// The scheduler's commands with which the hooks count blocked nodes for `MAX_DRAINED`.
    pub count_commands: &'static [&'static str],
}

/// The terms in which to speak of a scheduler that sends the submitter's limits with a job.
#[derive(Debug)]
pub struct Propagating {
    pub title: &'static str,
    pub low_memlock: Code,
    pub limited_memlock: Code,
    pub low_nofile: Code,
    /// The file that says which limits are sent.
    pub file: &'static str,
    /// The key in it whose value, such as `MEMLOCK`, is not sent.
    pub except_key: &'static str,
    /// The command that puts that file into effect.
    pub reconfigure: &'static str,
    /// The option with which a submitter sends no limit.
    pub opt_out: &'static str,
    /// The commands that send the limits, as in "the shell that ran ...".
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
            jobs: None,
            kind,
            processes: processes.into(),
            units: units.into(),
            restart_disturbs: Self::MAY_END_JOBS,
            unlike_a_login: match kind {
                Kind::Private => "a process keeps the limit that it started with",
                _ => "limits.conf is not read on this path",
            },
            on_low_memlock: None,
            runs_on_submit_hosts: false,
            propagating: None,
            job_variable: None,
            host_variable: None,
            drain_commands: &[],
            count_commands: &[],
        }
    }

    /// Sets `jobs`.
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
        fix.summary += &format!(" {}", self.restart_disturbs);
        fix.then_restart(format!("systemctl restart {}", shell_word(unit)))
    }

    /// The processes of its name that `is_wanted` accepts. Unless it is private, only root's count.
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
        // A daemon's child has its name until it runs the job, and may have the job's limits by then.
        let is_child = |process: &Process| {
            let parent =
                candidates.binary_search_by_key(&process.parent, |candidate| candidate.pid);
            parent.is_ok_and(|parent| candidates[parent].name == process.name)
        };
        candidates.iter().copied().filter(|process| !is_child(process)).cloned().collect()
    }
}

/// A launcher before anything is read: its profile, and the functions of its [`Launcher`].
pub struct Listed<'a> {
    pub profile: Profile<'a>,
    pub daemons: fn(&Profile, &Processes) -> Vec<Process>,
    pub job_id: fn(&Process, &[Process]) -> Option<String>,
    pub check_settings: fn(&Config) -> Result<NamedPaths, String>,
    pub read: fn(&mut Survey, &Presence) -> Box<dyn Launcher>,
    /// Whether it stays beside a `[[launcher]]` of its daemon, and refuses one of its name.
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

/// What processes and units show of a launcher.
#[derive(Clone, Debug)]
pub struct Presence {
    pub name: String,
    pub daemons: Vec<Daemon>,
    /// The service that would start it.
    pub unit: Option<String>,
    /// Whether it starts at boot or on a connection.
    pub enabled: bool,
    /// Why it may be running or enabled although nothing shows that.
    pub doubt: Option<Fault>,
}

#[derive(Clone, Debug)]
pub struct Daemon {
    pub process: Process,
    /// `None` if it was started by hand.
    pub unit: Option<String>,
}

impl Presence {
    /// Whether it runs or is enabled.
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

    /// The service that runs this daemon, or else the one that would start it. A container has none.
    pub fn unit_of<'a>(&'a self, daemon: Option<&'a Daemon>) -> Option<&'a str> {
        let hosts = self.unit.as_deref().filter(|_| !daemon.is_some_and(|it| it.process.contained));
        daemon.and_then(|daemon| daemon.unit.as_deref()).or(hosts)
    }

    /// Changes when the daemon is restarted.
    pub fn run(&self) -> Option<(u32, Option<u64>)> {
        self.daemons.first().map(|daemon| (daemon.process.pid, daemon.process.started))
    }
}

/// What a scheduler does on this host.
pub struct Duties {
    /// Whether it can place users' jobs here.
    pub executes: Reading<bool>,
    /// Whether users can submit to it from here.
    pub submits: Reading<bool>,
}

/// All that was read of one launcher.
pub struct Found {
    pub presence: Presence,
    pub launcher: Box<dyn Launcher>,
    /// The rdma limits of the control groups in which its jobs start.
    pub cgroup_limits: Reading<Vec<RdmaLimit>>,
}

impl Found {
    /// Whether it is running or installed.
    pub fn is_there(&self) -> bool {
        let has_trace = self.presence.in_use().is_true()
            || self.presence.unit.is_some()
            || self.launcher.is_installed();
        has_trace && !self.launcher.stands_aside()
    }

    /// Whether nothing but the name of a process speaks for it: no unit, no file and no setting.
    pub fn is_known_by_name_alone(&self, config: &Config) -> bool {
        let Presence { name, daemons, unit, .. } = &self.presence;
        !daemons.is_empty()
            && daemons.iter().all(|daemon| daemon.unit.is_none())
            && unit.is_none()
            && !self.launcher.is_set_up()
            && !config.job_launchers.contains(name)
    }

    /// A name alone makes no compute node.
    pub fn duties(&self, config: &Config) -> Duties {
        let duties = self.launcher.duties(&self.presence);
        match self.is_known_by_name_alone(config) {
            true => Duties { executes: Reading::Value(false), ..duties },
            false => duties,
        }
    }
}

/// All that one cycle read. Everything after it is a pure function of this and the configuration.
pub struct Observation {
    pub collected_at: SystemTime,
    pub facts: Facts,
    /// One for each of [`super::all`], in that order.
    pub launchers: Vec<Found>,
    pub sources: Vec<Source>,
}
