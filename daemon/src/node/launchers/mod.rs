//! The ways in which a job gets started on a node. Each launcher has a file or a folder that
//! implements [`Launcher`], and one line in the list below. The other files are shared.

mod added;
mod launcher;
pub mod measured;
pub mod predict;
mod prelude;
mod runtime;
mod settings;
mod survey;

use crate::config::Config;
use crate::report::{self, Report, Status};
pub use launcher::{
    Daemon, Duties, Found, Kind, Launcher, Listed, Observation, Presence, Profile, Propagating,
};
#[cfg(test)]
pub use settings::parse_config;
pub use settings::{config_from_text, load_config, named_paths};
pub use survey::{AnyValue, CacheKey, PamSession, ReadFn, Sources, Survey};

macro_rules! built_in {
    ($($module:ident::$launcher:ident $(.$mark:ident())?,)+) => {
        $(mod $module;)+
        const BUILT_IN: &[fn() -> Listed<'static>] =
            &[$(|| Listed::of::<$module::$launcher>()$(.$mark())?,)+];
    };
}

// `reserved` bars sites from using the name in a `[[launcher]]`, so do not add it to new entries.
built_in! {
    slurm::Slurm.reserved(),
    sge::GridEngine.reserved(),
    pbs::Pbs.reserved(),
    torque::Torque,
    lsf::Lsf.reserved(),
    htcondor::HtCondor,
    flux::Flux,
    kubernetes::Kubernetes,
    ssh::Ssh.reserved(),
    mpd::Mpd.reserved(),
    containerd::Containerd.reserved(),
    crio::Crio,
    docker::Docker.reserved(),
    podman::Podman,
    systemd::Systemd.reserved(),
    current::Current.reserved(),
}

pub fn built_in() -> impl Iterator<Item = Profile<'static>> {
    BUILT_IN.iter().map(|list| list().profile)
}

/// The schedulers that send a submitter's limits with a job, by name.
pub fn propagating() -> impl Iterator<Item = (&'static str, &'static Propagating)> {
    built_in().filter_map(|profile| Some((profile.name, profile.propagating?)))
}

/// The container runtimes in a report under which RDMA would fail, but which the verdict leaves
/// out.
pub fn failing_runtimes(
    report: &Report,
) -> impl Iterator<Item = (Profile<'static>, &report::Launcher)> {
    let failing = report.launchers.iter().filter(|it| !it.in_verdict && it.status == Status::Fail);
    let runtime = |name: &str| built_in().find(|it| it.name == name && it.kind == Kind::Runtime);
    failing.filter_map(move |launcher| Some((runtime(&launcher.name)?, launcher)))
}

/// The built-in launchers that the configuration does not replace, and those that it adds.
pub fn all(config: &Config) -> impl Iterator<Item = Listed<'_>> {
    let stays = |listed: &Listed| !config.launchers.iter().any(|it| added::replaces(it, listed));
    let built_in = BUILT_IN.iter().map(|list| list()).filter(stays);
    built_in.chain(config.launchers.iter().map(added::listed))
}

/// Whether the daemon can be asked about a launcher of this name.
pub fn is_served(config: &Config, name: &str) -> bool {
    all(config).any(|it| it.profile.name == name && it.profile.kind != Kind::Caller)
}
