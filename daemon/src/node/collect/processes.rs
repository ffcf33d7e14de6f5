//! Looks among the processes for the launchers' daemons, users' shells and Fabric Manager.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rdma_health_probes::processes::{self, Process, Watcher, starter};
use rdma_health_probes::reader::{Request, or_ask};
use rdma_health_probes::{Fault, FaultKind, Roots, nvswitch, process};

use super::{CycleOptions, TimedReader, containers, process_env};
use crate::node::facts::Processes;
use crate::node::facts::reading::Reading;
use crate::node::launchers;

/// As many pids as fit into one request to the privileged reader.
const PIDS_AT_ONCE: usize = 400;

pub struct Finder {
    pub memory: Arc<Mutex<(Watcher, Starters)>>,
    pub is_daemon: bool,
}

impl Finder {
    pub fn find(
        &self,
        reader: &mut TimedReader,
        options: CycleOptions,
        with_shells: bool,
    ) -> Processes {
        let shells = Processes::SHELLS.into_iter().filter(|_| with_shells);
        let daemons = launchers::all(options.config).flat_map(|listed| listed.profile.processes);
        let names = daemons.chain(shells).chain([nvswitch::MANAGER_PROCESS]);
        let names: Vec<String> = names.map(Into::into).collect();
        let (memory, fresh) = (self.memory.clone(), options.fresh);
        let init =
            reader.sources().read_part("procfs", "1", |roots| processes::inspect(&roots.procfs, 1));
        // The host may itself be a container. Pid 1's cgroup then counts as the host's own.
        let first = init.optional().unwrap_or_default().cloned();
        let found = reader.sources().read("procfs", move |roots| {
            let (watcher, starters) = &mut *memory.lock();
            if fresh {
                watcher.forget();
            }
            let mut found = watcher.find(&roots.procfs, &names).map_err(Fault::required)?;
            starters.drop_setuid(roots, &mut found.processes);
            let mut containers = BTreeMap::new();
            for process in &mut found.processes {
                let place = containers::find(&roots.procfs, process, &[], first.as_ref());
                process.contained = place.is_some();
                containers.extend(place.map(|place| (process.pid, place)));
            }
            // Drop the container processes that exited before their privileges could be read.
            let mut named = found.processes;
            named.retain(|it| containers.get(&it.pid).is_none_or(|it| !it.privileges.is_absent()));
            Ok((named, containers, found.unread))
        });
        let (named, containers, unread) =
            found.into_result().unwrap_or_else(|fault| (Vec::new(), BTreeMap::new(), Some(fault)));
        unread.iter().for_each(|fault| reader.log.note_gap("procfs", fault));
        let caller = match self.is_daemon {
            true => Reading::Absent("the daemon has no caller".into()),
            false => reader.sources().read_part("procfs", "self", caller),
        };
        Processes { named, containers, unread, init, caller }
    }
}

fn caller(roots: &Roots) -> Result<Process, Fault> {
    if !roots.procfs.join("self").is_symlink() {
        return Err(FaultKind::Absent.because("procfs is a saved copy"));
    }
    Ok(Process { limits: process::own_limits(), ..process_env::this_process()? })
}

/// By pid and start time: the uid of the user who started each of root's processes.
#[derive(Default)]
pub struct Starters(BTreeMap<(u32, Option<u64>), u64>);

impl Starters {
    /// Leaves out the processes that are root's only because a user ran a setuid program. That user
    /// chose their names and limits, so they must not count as a launcher's daemons.
    fn drop_setuid(&mut self, roots: &Roots, processes: &mut Vec<Process>) {
        let key = |process: &Process| (process.pid, process.started);
        let mut known = std::mem::take(&mut self.0);
        let of_root = || processes.iter().filter(|process| process.uid == 0);
        let new: Vec<&Process> = of_root().filter(|it| !known.contains_key(&key(it))).collect();
        for some in new.chunks(PIDS_AT_ONCE) {
            let pids: Vec<u32> = some.iter().map(|process| process.pid).collect();
            let own = starter::uids(&roots.procfs, &pids);
            let Ok(uids) = or_ask(own, roots, || Request::Starters { pids }) else { break };
            known.extend(some.iter().filter_map(|it| Some((key(it), *uids.get(&it.pid)?))));
        }
        self.0 = of_root().filter_map(|it| known.remove_entry(&key(it))).collect();
        processes.retain(|process| match self.0.get(&key(process)) {
            Some(&uid) => uid == 0,
            // If the starter is unknown, require gid 0: most setuid programs keep the user's gid.
            None => process.uid != 0 || process.gid.is_none_or(|gid| gid == 0),
        });
    }
}
