//! The shell from which `check` was run. Its limits are measured, not predicted.

use super::prelude::*;

pub struct Current;

impl Launcher for Current {
    fn profile() -> Profile<'static> {
        Profile::new("current", Kind::Caller, &[], &[]).starting("Programs started from this shell")
    }

    fn daemons(_: &Profile, processes: &Processes) -> Vec<Process> {
        processes.caller.for_display().cloned().into_iter().collect()
    }

    fn read(_: &mut Survey, _: &Presence) -> Self {
        Self
    }

    fn origin(&self, _: &Node, presence: &Presence) -> Option<(Chains, Option<Chains>)> {
        let caller = &presence.daemons.first()?.process;
        Some((Environment::measured(caller, "this shell has it").limits, None))
    }
}
