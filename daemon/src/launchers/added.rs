//! A `[[launcher]]` of the configuration. Its jobs inherit the limits of its daemon.

use super::{Kind, Launcher, Listed, Presence, Profile, Survey};
use crate::config::AddedLauncher;

struct Added;

impl Launcher for Added {
    fn profile() -> Profile<'static> {
        Profile::new("", Kind::Scheduler, &[], &[])
    }

    fn read(_: &mut Survey, _: &Presence) -> Self {
        Self
    }
}

pub fn listed(added: &AddedLauncher) -> Listed<'_> {
    let kind = if added.any_user { Kind::Private } else { Kind::Scheduler };
    let (process, unit) = (added.process.as_deref(), added.unit.as_deref());
    let profile = Profile::new(&added.name, kind, process.as_slice(), unit.as_slice());
    Listed { profile, ..Listed::of::<Added>() }
}
