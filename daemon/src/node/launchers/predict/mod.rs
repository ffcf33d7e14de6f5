//! Predicts the environment that a job gets from each launcher. Nothing here reads the host.

mod node;
mod origin;
pub mod pam;
pub mod start;

use rdma_health_probes::users::User;
use rdma_health_probes::verbs::Load;

use super::{Daemon, Found, Kind, Launcher, Presence, Profile};
use crate::node::facts::chain::{Chains, EachChain};
use crate::node::facts::environment::Environment;
use crate::node::facts::reading::Reading;
use crate::report::{Limit, Limits, Role};
pub use node::Node;
use origin::Origin;

/// The job to predict for. The default is an ordinary user's job whose submitter has no limits.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Job<'a> {
    pub user: Option<&'a User>,
    pub submitter_memlock: Option<Limit>,
}

/// How much a launcher's findings count for the node's status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weight {
    Full,
    /// The launcher's findings are at most warnings.
    Advisory,
    /// The launcher's findings have the scope `job`.
    Private,
    /// The launcher's limits are shown, but its findings are not.
    Shown,
    /// A scheduler to which jobs are only submitted here. They run elsewhere.
    Submitting,
}

pub struct Forecast<'a> {
    pub profile: Profile<'a>,
    pub found: &'a Found,
    pub weight: Weight,
    /// One origin for each running daemon, or else one for the next start. The origin whose jobs
    /// fare worst comes first.
    origins: Vec<Origin<'a>>,
    /// The environment of the job that was asked about.
    pub job: Environment,
}

/// A forecast for every launcher that is running, installed, required by the configuration, or
/// `named`.
pub fn forecasts<'a>(node: &Node<'a>, job: &Job, named: Option<&str>) -> Vec<Forecast<'a>> {
    let mut forecasts = Vec::new();
    for &(ref profile, found) in &node.launchers {
        let is_asked = named == Some(profile.name);
        let is_required = node.config.job_launchers.iter().any(|name| name == profile.name);
        if !(found.is_there() || is_asked || (is_required && node.runs_rdma())) {
            continue;
        }
        let mut origins = Origin::all(node, job, profile, found);
        // Put the worst origin first. With a single origin, the costly sort key is never computed.
        origins.sort_by_cached_key(|origin| {
            let Environment { limits, refusal, .. } = origin.environment(node, found, job);
            let memlock = limits.memlock.bounds();
            // Known failures sort first, then unknown limits, then the rest.
            let works = refusal.is_none() && !memlock.is_below(node.required_memlock);
            (works, memlock.soft, memlock.hard, limits.nofile.bounds().soft)
        });
        let weight = weight(node, profile, found, is_asked, is_required);
        let job = match weight {
            Weight::Submitting => Environment::with(Chains::default()),
            _ => origins[0].environment(node, found, job),
        };
        forecasts.push(Forecast { profile: profile.clone(), found, weight, origins, job });
    }
    forecasts
}

fn weight(node: &Node, profile: &Profile, found: &Found, asked: bool, required: bool) -> Weight {
    let presence = &found.presence;
    let is_idle = |reading: &Reading<bool>| *reading == Reading::Value(false);
    let duties = found.duties(node.config);
    let executes =
        if profile.kind == Kind::Scheduler { duties.executes } else { presence.in_use() };
    // If a scheduler hook asks about a running daemon, a job is about to start, so it takes jobs.
    let has_job = !presence.daemons.is_empty() && (asked || node.is(Role::Compute));
    let only_submits = is_idle(&executes) && !has_job && node.is(Role::Submit);
    let place = |daemon: &Daemon| node.facts.processes.containers.get(&daemon.process.pid);
    let in_containers = presence.daemons.iter().filter_map(place).any(|it| !it.serves_node());
    match profile.kind {
        // The daemon seems to run only to fetch the configuration, but an admin can give it jobs at
        // any time.
        Kind::Scheduler if only_submits && !presence.daemons.is_empty() => Weight::Advisory,
        Kind::Scheduler if only_submits && profile.propagating.is_some() => Weight::Submitting,
        Kind::Private => Weight::Private,
        Kind::Caller if asked || required => Weight::Private,
        _ if asked || required => Weight::Full,
        Kind::Other | Kind::Runtime | Kind::Caller => Weight::Shown,
        Kind::Scheduler if found.is_known_by_name_alone(node.config) => Weight::Advisory,
        _ if is_idle(&executes) && !has_job => Weight::Shown,
        // A scheduler in a container may serve the node, or only one user.
        Kind::Scheduler if in_containers => Weight::Advisory,
        Kind::Scheduler => Weight::Full,
        Kind::Login if node.roles.is_empty() && node.role_doubt.is_none() => Weight::Full,
        Kind::Login => Weight::Advisory,
    }
}

impl<'a> Forecast<'a> {
    pub const fn presence(&self) -> &'a Presence {
        &self.found.presence
    }

    /// This launcher, followed by the launcher that starts its jobs for it, if there is one.
    pub fn launchers(&self) -> impl Iterator<Item = &'a dyn Launcher> {
        [self.found].into_iter().chain(self.origins[0].through).map(|found| &*found.launcher)
    }

    /// Whether the launcher is a scheduler that places no job here, even if its daemon runs.
    pub fn places_no_jobs(&self) -> bool {
        let executes = self.found.launcher.duties(self.presence()).executes;
        self.profile.kind == Kind::Scheduler && executes == Reading::Value(false)
    }

    /// The launcher's daemon. If it has several, this is the one whose jobs fare worst.
    pub fn daemon(&self) -> Option<&'a Daemon> {
        self.origins[0].daemon
    }

    /// The limits that [`Self::daemon`] would have after a restart.
    pub fn next_start(&self) -> Option<&Chains> {
        self.origins[0].next_start.as_ref()
    }

    /// Whether the launcher counts in the node's status, so that RDMA is tried under its limits. A
    /// launcher that a user runs does not count, or users could trigger those trials at will.
    pub fn is_in_verdict(&self, named: Option<&str>) -> bool {
        matches!(self.weight, Weight::Full | Weight::Advisory) || named == Some(self.profile.name)
    }

    pub fn for_job(&self, node: &Node, job: &Job) -> Environment {
        self.origins[0].environment(node, self.found, job)
    }

    /// What the same job would get from each of the other daemons.
    pub fn under_other_daemons(&self, node: &Node, job: &Job) -> impl Iterator<Item = Environment> {
        self.origins[1..].iter().map(move |it| it.environment(node, self.found, job))
    }

    pub fn after_restart(&self, node: &Node, job: &Job) -> Option<Environment> {
        let mut restarted = self.origins[0].clone();
        restarted.limits = Ok(self.next_start()?.clone());
        Some(restarted.environment(node, self.found, job))
    }

    /// The limits under which the launcher's trial runs. Limits too high to affect a trial are left
    /// out, so that more launchers can share one trial.
    pub fn load(&self, node: &Node) -> Option<Load> {
        load(node, &self.job.limits.bounds())
    }
}

pub fn load(node: &Node, limits: &Limits) -> Option<Load> {
    Some(Load {
        memlock: limits.memlock.soft?,
        nofile: limits.nofile.soft.filter(|limit| limit.is_below(1024)),
        address_space: limits.address_space.soft.filter(|it| it.finite().is_some()),
        ..bare_load(node)
    })
}

/// A trial load with just enough memlock for a job, and no other limit.
fn bare_load(node: &Node) -> Load {
    Load {
        memlock: Limit::Finite(node.required_memlock),
        nofile: None,
        address_space: None,
        bytes_per_device: node.required_per_device(),
    }
}

/// The sets of limits under which RDMA resources are allocated as a trial. The first set restricts
/// nothing that a job needs, so it shows what the devices themselves can do.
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
