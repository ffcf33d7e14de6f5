//! The measured environment of this very process, with the likely cause of each of its limits.

use rdma_health_probes::Location;

use super::current::Current;
use super::{Kind, Launcher, Profile, Propagating, built_in};
use crate::node::facts::chain::{Chain, Chains, Remedy};
use crate::node::facts::environment::Environment;
use crate::node::facts::process_env::ProcessEnv;
use crate::report::{Bounds, PerResource, Prediction, Resource};
use crate::units;

/// The launcher that started this process, judged by its environment. Schedulers are preferred to
/// logins, because a job also inherits the variables of the login that submitted it.
pub fn launcher(own: &ProcessEnv) -> Option<Profile<'static>> {
    let has_marked =
        |it: &Profile| it.job_variable.is_some_and(|name| own.variable(name).is_some());
    let is_nearest = |it: &Profile| it.kind == Kind::Scheduler || own.container.is_none();
    built_in().filter(has_marked).filter(is_nearest).min_by_key(|it| it.kind != Kind::Scheduler)
}

/// The scheduler's own name for this host, if it exports one to its jobs.
pub fn host_name(own: &ProcessEnv) -> Option<&str> {
    built_in().find_map(|profile| own.variable(profile.host_variable?))
}

/// The launcher under which a report lists findings about the caller of `check`.
pub fn caller() -> Profile<'static> {
    Current::profile()
}

/// This process's measured environment. `predicted`, the daemon's forecast, supplies the causes.
pub fn environment(own: &ProcessEnv, predicted: Option<&PerResource<Prediction>>) -> Environment {
    let launcher = launcher(own);
    let limits = Chains::from_fn(|resource| {
        let bounds = own.limits[resource];
        let explains =
            |it: &&Prediction| it.soft.is_some() && bounds.soft <= it.soft && !it.chain.is_empty();
        match launcher.as_ref().zip(predicted.map(|all| &all[resource]).filter(explains)) {
            Some((launcher, it)) => chain_from_prediction(bounds, resource, launcher, it),
            None => chain_from_measurement(own, bounds, launcher.as_ref()),
        }
    });
    let cgroup_limits = own.cgroup_limits.clone();
    Environment { ipc_lock: own.ipc_lock, cgroup_limits, ..Environment::with(limits) }
}

/// Guesses the cause of a limit from its two values. A plain `ulimit` sets both the soft and the
/// hard limit, whereas a scheduler passes on only the submitter's soft limit.
fn chain_from_measurement(own: &ProcessEnv, bounds: Bounds, launcher: Option<&Profile>) -> Chain {
    let mut chain = Chain::default();
    if bounds.soft >= bounds.hard {
        let source = match own.container.is_some() && launcher.is_none() {
            true => "the container's hard limit is as low",
            false => {
                "the hard limit is as low, so either a `ulimit` lowered both or the job was started so"
            }
        };
        chain.set(source, None, bounds, Remedy::None);
    } else if let Some(Propagating { title, .. }) = launcher.and_then(|it| it.propagating) {
        let source = format!(
            "only the soft limit is low, as when {title} sends that of the submitting shell"
        );
        chain.set(source, None, bounds, Remedy::Submitter);
    } else {
        chain.set("only the soft limit is low", None, bounds, Remedy::Process);
    }
    chain
}

/// The predicted chain, with one more step if this process has a lower limit than predicted.
fn chain_from_prediction(
    bounds: Bounds,
    resource: Resource,
    launcher: &Profile,
    predicted: &Prediction,
) -> Chain {
    let mut chain = Chain::default();
    let mut before = Bounds::UNKNOWN;
    for step in &predicted.chain {
        let at = step.file.clone().zip(step.line).map(|(file, line)| Location { file, line });
        if step.soft == before.soft {
            chain.adjust(&step.source, at.as_ref(), step.bounds());
        } else {
            chain.set(&step.source, at.as_ref(), step.bounds(), Remedy::Launcher);
        }
        before = step.bounds();
    }
    if bounds.soft == predicted.soft {
        return chain;
    }
    let given = match predicted.soft.and_then(|limit| limit.finite()) {
        Some(_) => format!("a limit of {}", units::limit(resource, predicted.soft)),
        None => "no limit".into(),
    };
    let is_sent = predicted.from_submitter && bounds.hard >= predicted.hard;
    let (how, remedy) = match launcher.propagating.filter(|_| is_sent) {
        Some(terms) => {
            (format!("this one came from the shell that ran {}", terms.senders), Remedy::Submitter)
        }
        None if launcher.kind == Kind::Login => {
            ("a profile or a script lowered it".into(), Remedy::Process)
        }
        None => ("the job lowered it".into(), Remedy::Process),
    };
    chain.set(format!("{} get {given} here, so {how}", launcher.jobs()), None, bounds, remedy);
    chain
}
