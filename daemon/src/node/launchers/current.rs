//! The shell from which `check` was run. Its limits are measured, not predicted.

use super::prelude::*;

pub struct Current;

impl Launcher for Current {
    fn profile() -> Profile<'static> {
        Profile::new("current", Kind::Caller, &[], &[]).starting("Programs started from this shell")
    }

    fn daemons(_: &Profile, processes: &Processes) -> Vec<Process> {
        // If the calling shell is unreadable, no process is returned, so its limits are unknown.
        let Reading::Value(caller) = &processes.caller else { return Vec::new() };
        vec![caller.clone()]
    }

    fn read(_: &mut Survey, _: &Presence) -> Self {
        Self
    }

    fn origin(&self, _: &Node, presence: &Presence) -> Option<(Chains, Option<Chains>)> {
        let caller = &presence.daemons.first()?.process;
        Some((Environment::measured(caller, "this shell has it").limits, None))
    }
}
