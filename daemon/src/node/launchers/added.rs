//! A `[[launcher]]` of the configuration. Its jobs inherit the limits of its daemon.

use super::Listed;
use super::prelude::*;
use crate::config::AddedLauncher;

struct Added;

impl Launcher for Added {
    fn profile() -> Profile<'static> {
        Profile::default()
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

/// Whether a site's `[[launcher]]` replaces a built-in one. This keeps the site's entry working
/// when a later version adds that launcher, and keeps one daemon from getting two verdicts.
pub fn replaces(added: &AddedLauncher, built_in: &Listed) -> bool {
    let Profile { name, processes, units, .. } = &built_in.profile;
    let is_among = |ours: &Option<String>, theirs: &[&str]| {
        ours.as_deref().is_some_and(|ours| theirs.contains(&ours))
    };
    !built_in.is_reserved
        && (added.name == *name
            || is_among(&added.process, processes)
            || is_among(&added.unit, units))
}
