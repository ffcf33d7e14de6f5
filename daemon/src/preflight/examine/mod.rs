//! One rank examines itself as the job: it reads its host, runs a trial, and applies the rules.

mod daemon;
mod rules;
mod trial;

use rdma_health_probes::Roots;

use crate::config::Config;
use crate::node::collect::{
    CycleOptions, Observer, Viewpoint, job_sockets, other_library, process_env,
};
use crate::node::launchers::measured;
use crate::preflight::results::{Examination, Library};
use crate::preflight::sockets::plan;

/// Changes nothing in this process, which may go on to become the job's command.
pub fn examine(config: &Config, roots: Roots, library: Option<Library>) -> Examination {
    let env = &process_env::read(config, &roots);
    let observe = |library| {
        let mut observer = Observer::new(config, roots.clone(), None);
        observer.observe_as(Viewpoint::Job { env, library }, CycleOptions::once(config))
    };
    let mut observation = observe(library);
    trial::prove(&mut observation, config, env);

    let hardware = &observation.facts.hardware;
    let lacks_root = hardware.usable().any(|device| device.has_unread_bridge);
    let of_daemon = lacks_root.then(|| daemon::report(&roots, "", None)).flatten();
    let of_daemon = of_daemon.map_or(Vec::new(), |report| report.findings);
    let mut tested = rules::examine(&observation, &of_daemon, config, env, None);
    // The daemon's prediction tells which of the launcher's settings has made a limit low.
    if tested.findings.iter().any(|finding| finding.resource.is_some())
        && let Some(launcher) = measured::launcher(env)
        && let Some(report) = daemon::report(&roots, launcher.name, env.variable("USER"))
        && let Some(predicted) = report.launcher(launcher.name)
    {
        tested = rules::examine(&observation, &of_daemon, config, env, Some(&predicted.job));
    }

    // The interfaces of this machine say nothing about a host whose sysfs was saved.
    if roots.sysfs_is_live() {
        let job = plan::Job {
            env,
            asked: library,
            tested: hardware.library_files.job_library.unwrap_or_default(),
            has_gpu: observation.facts.host.gpu().is_true(),
        };
        tested.sockets =
            plan::make(job, &job_sockets::read(config, &roots, env, &observation.facts));
    }

    let guessed = hardware.library_files.job_library.filter(|_| library.is_none());
    let Some(other) = guessed.and_then(|guessed| other_library(env, guessed)) else {
        return tested;
    };
    let untested = rules::examine(&observe(Some(other)), &[], config, env, None);
    rules::with_other_library(tested, other, untested)
}
