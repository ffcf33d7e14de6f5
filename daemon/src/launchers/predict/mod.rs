//! The limits that a job gets from each launcher. Pure: facts in, chains of settings out.

mod chain;
mod node;
pub mod pam;
mod start;

use rdma_health_probes::users::User;
use rdma_health_probes::verbs::Load;

use crate::launchers::{self, Kind, Launcher, slurm};
use crate::model::facts::{self, Daemon};
use crate::model::report::{Limit, Role};
pub use chain::{Chain, Chains, EachChain, Oddity, PamRemedy, Remedy};
pub use node::Node;

/// The job that is asked about. By default, an ordinary user's, submitted with no limit.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Job<'a> {
    pub user: Option<&'a User>,
    pub submitter_memlock: Option<Limit>,
}

/// How far a launcher's troubles are the node's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weight {
    Full,
    /// It warns at most.
    Advisory,
    /// Its findings have the scope `job`.
    Private,
    /// It yields no finding.
    Shown,
    /// Slurm, where it only takes jobs in.
    Submitting,
}

pub struct Forecast<'a> {
    pub launcher: Launcher<'a>,
    pub seen: Option<&'a facts::Launcher>,
    pub weight: Weight,
    /// Of several, the one whose jobs fare worst.
    pub daemon: Option<&'a Daemon>,
    /// The daemon's limits after a restart.
    pub next_start: Option<Chains>,
    /// What the daemon hands down.
    inherited: Chains,
    pub job: Chains,
}

/// Every launcher of which there is a trace, or that is named.
pub fn forecasts<'a>(node: &Node<'a>, job: &Job, named: Option<&str>) -> Vec<Forecast<'a>> {
    let forecast = |launcher: Launcher<'a>| {
        let seen = node.facts.launcher(launcher.name);
        let is_named = named == Some(launcher.name)
            || node.config.job_launchers.iter().any(|name| name == launcher.name);
        (seen.is_some() || named == Some(launcher.name))
            .then(|| Forecast::new(node, job, weight(node, &launcher, seen, is_named), launcher))
    };
    launchers::all(node.config).filter_map(forecast).collect()
}

fn weight(node: &Node, launcher: &Launcher, seen: Option<&facts::Launcher>, named: bool) -> Weight {
    let in_use = seen.is_some_and(facts::Launcher::is_in_use);
    match launcher.kind {
        _ if launcher.name == slurm::NAME && !in_use && node.is(Role::Submit) => Weight::Submitting,
        _ if launcher.name == launchers::CURRENT && named => Weight::Private,
        Kind::Private => Weight::Private,
        _ if named => Weight::Full,
        _ if !in_use => Weight::Shown,
        Kind::Scheduler | Kind::Added => Weight::Full,
        Kind::Login if node.roles.is_empty() => Weight::Full,
        Kind::Login => Weight::Advisory,
        Kind::Other => Weight::Shown,
    }
}

impl<'a> Forecast<'a> {
    fn new(node: &Node<'a>, job: &Job, weight: Weight, launcher: Launcher<'a>) -> Self {
        let seen = node.facts.launcher(launcher.name);
        let serves = |daemon: &&Daemon| {
            launcher.kind != Kind::Private
                || daemon.process.uid == 0
                || job.user.is_none_or(|user| user.uid == daemon.process.uid)
        };
        let daemons = seen.into_iter().flat_map(|seen| &seen.daemons).filter(serves);
        let daemon = daemons.min_by_key(|daemon| {
            let limits = &daemon.process.limits;
            (limits.memlock.soft, limits.memlock.hard, limits.nofile.soft)
        });
        let mut forecast = Self {
            launcher,
            seen,
            weight,
            daemon,
            next_start: None,
            inherited: Chains::default(),
            job: Chains::default(),
        };
        forecast.next_start = match forecast.unit() {
            _ if forecast.is_systemd() => Some(start::defaults_after_reboot(node)),
            unit => unit.map(|unit| start::next(node, &forecast.launcher, unit)),
        };
        forecast.inherited = forecast.inherited(node);
        if weight != Weight::Submitting {
            forecast.job = forecast.for_job(node, job);
        }
        forecast
    }

    /// Whether its status counts, so that its limits get a trial. A user's own launcher must not be
    /// able to start trials.
    pub fn is_in_verdict(&self, named: Option<&str>) -> bool {
        matches!(self.weight, Weight::Full | Weight::Advisory) || named == Some(self.launcher.name)
    }

    fn is_systemd(&self) -> bool {
        self.launcher.name == launchers::SYSTEMD && self.seen.is_some()
    }

    /// The service that runs it, or else the one that would start it.
    pub fn unit(&self) -> Option<&'a str> {
        self.daemon.and_then(|daemon| daemon.unit.as_deref()).or(self.seen?.unit.as_deref())
    }

    fn inherited(&self, node: &Node) -> Chains {
        let unknown = |reason: &str| {
            let mut chains = Chains::default();
            chains.lose(reason);
            chains
        };
        match (self.daemon, &node.facts.processes_fault, &self.next_start) {
            _ if self.is_systemd() => start::defaults_now(node),
            (Some(daemon), _, next) => start::live(&self.launcher, daemon, next.as_ref()),
            (None, Some(fault), _) => unknown(&fault.detail),
            (None, None, Some(next)) => next.clone(),
            (None, None, None) => unknown(&format!("{} does not run here", self.launcher.name)),
        }
    }

    pub fn for_job(&self, node: &Node, job: &Job) -> Chains {
        self.hand_down(node, job, &self.inherited)
    }

    pub fn after_restart(&self, node: &Node, job: &Job) -> Option<Chains> {
        Some(self.hand_down(node, job, self.next_start.as_ref()?))
    }

    fn hand_down(&self, node: &Node, job: &Job, daemons: &Chains) -> Chains {
        let mut chains = daemons.clone();
        if self.daemon.is_some() || self.next_start.is_some() {
            (self.launcher.for_job)(node, job, &mut chains);
        }
        chains
    }

    /// The limits under which its trial runs. Those that cannot bind are left out, so that more
    /// launchers share one.
    pub fn load(&self, node: &Node) -> Option<Load> {
        Some(Load {
            memlock: self.job.memlock.bounds().soft?,
            nofile: self.job.nofile.bounds().soft.filter(|limit| limit.is_below(1024)),
            address_space: self.job.address_space.bounds().soft.filter(|it| it.finite().is_some()),
            ..bare_load(node)
        })
    }
}

/// Just enough for a job, and no other limit.
fn bare_load(node: &Node) -> Load {
    Load {
        memlock: Limit::Finite(node.required_memlock),
        nofile: None,
        address_space: None,
        bytes_per_device: node.required_per_device(),
    }
}

/// The trials to run. The first is held back by no limit, and so stands for the devices themselves.
pub fn loads(node: &Node, job: &Job, named: Option<&str>) -> Vec<Load> {
    let forecasts = forecasts(node, job, named);
    let tried = forecasts.iter().filter(|forecast| forecast.is_in_verdict(named));
    let wanted: Vec<Load> = tried.filter_map(|forecast| forecast.load(node)).collect();
    let bare = bare_load(node);
    let ample = |load: &&Load| {
        load.memlock >= bare.memlock && Load { memlock: bare.memlock, ..**load } == bare
    };
    let mut loads =
        vec![*wanted.iter().filter(ample).max_by_key(|load| load.memlock).unwrap_or(&bare)];
    for load in wanted {
        if !loads.contains(&load) {
            loads.push(load);
        }
    }
    loads
}
