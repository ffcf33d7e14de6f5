//! Looks among the processes for the launchers' daemons and for users' shells.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rdma_health_probes::processes::{self, Process, Watcher};
use rdma_health_probes::{Fault, FaultKind, Roots, process};

use super::setuid::Starters;
use super::{CycleOptions, TimedReader, containers, process_env};
use crate::node::facts::Processes;
use crate::node::facts::reading::Reading;
use crate::node::launchers;

pub struct Finder {
    memory: Arc<Mutex<(Watcher, Starters)>>,
    is_daemon: bool,
}

impl Finder {
    pub fn new(is_daemon: bool) -> Self {
        Self { memory: Arc::default(), is_daemon }
    }

    pub fn find(
        &self,
        reader: &mut TimedReader,
        options: CycleOptions,
        with_shells: bool,
    ) -> Processes {
        let shells = Processes::SHELLS.into_iter().filter(|_| with_shells);
        let daemons = launchers::all(options.config).flat_map(|listed| listed.profile.processes);
        let names: Vec<String> = daemons.chain(shells).map(Into::into).collect();
        let (memory, fresh) = (self.memory.clone(), options.fresh);
        let init =
            reader.sources().read_part("procfs", "1", |roots| processes::inspect(&roots.procfs, 1));
        // If the host is itself a container, pid 1 shows which control group to disregard.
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
            // A contained process whose privileges are absent has just ended.
            let mut named = found.processes;
            named.retain(|it| containers.get(&it.pid).is_none_or(|it| !it.privileges.is_absent()));
            Ok((named, containers, found.unread))
        });
        let (named, containers, unread) = match found.into_result() {
            Ok(found) => found,
            Err(fault) => (Vec::new(), BTreeMap::new(), Some(fault)),
        };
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
