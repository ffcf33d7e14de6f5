//! What an ordinary service gets: the manager's defaults, which are not the limits of PID 1.

use super::predict::start;
use super::prelude::*;

pub struct Systemd {
    is_running: bool,
}

impl Launcher for Systemd {
    fn profile() -> Profile<'static> {
        Profile::new("systemd", Kind::Other, &[], &[]).starting("Services")
    }

    fn daemons(_: &Profile, processes: &Processes) -> Vec<Process> {
        match &processes.init {
            Reading::Value(init) if init.is_named("systemd") => vec![init.clone()],
            // Even if PID 1 is unreadable, `read` below detects systemd when it answers queries.
            _ => Vec::new(),
        }
    }

    fn read(survey: &mut Survey, presence: &Presence) -> Self {
        Self { is_running: !presence.daemons.is_empty() || !survey.systemd.defaults.is_absent() }
    }

    fn is_installed(&self) -> bool {
        self.is_running
    }

    fn origin(&self, node: &Node, _: &Presence) -> Option<(Chains, Option<Chains>)> {
        self.is_running
            .then(|| (start::defaults_now(node), Some(start::defaults_after_reboot(node))))
    }
}
