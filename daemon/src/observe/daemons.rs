//! Finds the launchers' real daemons, and users' shells, among the processes.

use rdma_health_probes::processes::{self, Process, Scan};
use rdma_health_probes::{process, sshd};

use super::Cycle;
use crate::launchers::{self, Kind, Launcher, ssh};
use crate::model::facts::{self, Daemon};

const SHELLS: [&str; 8] = ["bash", "zsh", "tcsh", "csh", "ksh", "fish", "tmux: server", "screen"];
const FIRST_USER_ID: u32 = 1000;
const NOBODY: u32 = 65534;

pub fn is_a_persons(process: &Process) -> bool {
    process.uid >= FIRST_USER_ID
}

/// Leaves an entry for every launcher; [`super::settings`] drops those of which there is no trace.
pub fn find(cycle: &mut Cycle, with_shells: bool) {
    let config = cycle.config;
    let shells = SHELLS.into_iter().filter(|_| with_shells);
    let names = launchers::all(config).flat_map(|it| it.processes).chain(shells);
    let names: Vec<String> = names.map(Into::into).collect();
    let scan = cycle.guard.read("procfs", move |roots| processes::scan(&roots.procfs, &names));
    let facts = &mut cycle.facts;
    let Scan { init, named } = scan.unwrap_or_else(|fault| {
        facts.processes_fault = Some(fault);
        Scan::default()
    });
    let sees_itself = cycle.once.is_some() && cycle.guard.roots.procfs.join("self").exists();
    for launcher in launchers::all(config) {
        let found: Vec<Process> = match launcher.name {
            launchers::SYSTEMD => {
                init.iter().filter(|it| it.is_named("systemd")).cloned().collect()
            }
            launchers::CURRENT => sees_itself.then(caller).into_iter().collect(),
            _ => daemons(&launcher, &named),
        };
        let daemons = found.into_iter().map(|process| Daemon { process, unit: None }).collect();
        facts.launchers.push(facts::Launcher {
            name: launcher.name.into(),
            daemons,
            ..Default::default()
        });
    }
    let is_shell = |it: &Process| {
        is_a_persons(it)
            && it.uid != NOBODY
            && !it.contained
            && SHELLS.iter().any(|name| it.is_named(name))
    };
    facts.shells = named.into_iter().filter(is_shell).collect();
    facts.init = init;
}

fn daemons(launcher: &Launcher, named: &[Process]) -> Vec<Process> {
    let is_candidate = |process: &&Process| {
        launcher.processes.iter().any(|name| process.is_named(name))
            && (process.uid == 0 || launcher.kind == Kind::Private)
            && !process.contained
            && (launcher.name != ssh::NAME || sshd::is_listener(process))
    };
    let candidates: Vec<&Process> = named.iter().filter(is_candidate).collect();
    // A daemon's child has its name until it runs the job, and may have the job's limits by then.
    let is_child = |process: &Process| {
        let parent = candidates.binary_search_by_key(&process.parent, |candidate| candidate.pid);
        parent.is_ok_and(|parent| candidates[parent].name == process.name)
    };
    candidates.iter().copied().filter(|process| !is_child(process)).cloned().collect()
}

fn caller() -> Process {
    let pid = std::process::id();
    let own = processes::read("/proc".as_ref(), pid).unwrap_or_default();
    Process { pid, limits: process::own_limits(), ..own }
}
