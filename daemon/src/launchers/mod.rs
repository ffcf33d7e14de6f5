//! The ways in which a job gets started on a node. Each has a file or a folder that implements
//! [`Launcher`], and one line in the list below. The rest of this folder serves them all.

mod added;
mod launcher;
pub mod measured;
pub mod predict;
mod settings;
mod survey;

use crate::config::Config;
pub use launcher::{
    Daemon, Duties, Found, Kind, Launcher, Listed, NamedPaths, Observation, Presence, Profile,
    Propagating,
};
#[cfg(test)]
pub use settings::parse_config;
pub use settings::{load_config, named_paths};
pub use survey::{Answer, Key, PamSession, Read, Sources, Survey};

macro_rules! built_in {
    ($($module:ident::$launcher:ident,)+) => {
        $(mod $module;)+
        const BUILT_IN: &[fn() -> Listed<'static>] = &[$(Listed::of::<$module::$launcher>,)+];
    };
}

built_in! {
    slurm::Slurm,
    sge::GridEngine,
    pbs::Pbs,
    lsf::Lsf,
    ssh::Ssh,
    mpd::Mpd,
    containerd::Containerd,
    docker::Docker,
    systemd::Systemd,
    current::Current,
}

pub fn built_in() -> impl Iterator<Item = Profile<'static>> {
    BUILT_IN.iter().map(|list| list().profile)
}

/// The schedulers that send a submitter's limits with a job, by name.
pub fn propagating() -> impl Iterator<Item = (&'static str, &'static Propagating)> {
    built_in().filter_map(|profile| Some((profile.name, profile.propagating?)))
}

/// The built-in launchers, and those that the configuration adds.
pub fn all(config: &Config) -> impl Iterator<Item = Listed<'_>> {
    BUILT_IN.iter().map(|list| list()).chain(config.launchers.iter().map(added::listed))
}

/// Whether the daemon can be asked about a launcher of this name.
pub fn is_served(config: &Config, name: &str) -> bool {
    all(config).any(|it| it.profile.name == name && it.profile.kind != Kind::Caller)
}
