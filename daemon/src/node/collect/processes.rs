//! Looks among the processes for the launchers' daemons and for users' shells.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rdma_health_probes::processes::{self, Process, Watcher};
use rdma_health_probes::{Fault, FaultKind, Roots, process};

use super::setuid::Starters;
use super::timed_reader::TimedReader;
use super::{CycleOptions, containers};
use crate::node::facts::Processes;
use crate::node::facts::reading::Reading;
use crate::node::launchers;

#[derive(Default)]
pub struct Finder(Arc<Mutex<(Watcher, Starters)>>);

impl Finder {
    pub fn find(
        &self,
        reader: &mut TimedReader,
        options: CycleOptions,
        with_shells: bool,
        is_once: bool,
    ) -> Processes {
        let shells = Processes::SHELLS.into_iter().filter(|_| with_shells);
        let daemons = launchers::all(options.config).flat_map(|listed| listed.profile.processes);
        let names: Vec<String> = daemons.chain(shells).map(Into::into).collect();
        let (memory, fresh) = (self.0.clone(), options.fresh);
        let init =
            reader.sources().read_part("procfs", "1", |roots| processes::inspect(&roots.procfs, 1));
        let first = init.for_display().cloned();
        let found = reader.sources().read("procfs", move |roots| {
            let (watcher, starters) = &mut *memory.lock();
            if fresh {
                watcher.forget();
            }
            let mut found = watcher.find(&roots.procfs, &names).map_err(Fault::required)?;
            starters.keep_roots_own(roots, &mut found.processes);
            let mut places = BTreeMap::new();
            for process in &mut found.processes {
                let place = containers::place(&roots.procfs, process, &[], first.as_ref());
                process.contained = place.is_some();
                places.extend(place.map(|place| (process.pid, place)));
            }
            // Its privileges can no longer be read if it has just ended.
            found
                .processes
                .retain(|it| places.get(&it.pid).is_none_or(|it| !it.privileges.is_absent()));
            Ok((found, places))
        });
        let (named, containers, unread) = match found.into_result() {
            Ok((found, places)) => (found.processes, places, found.unread),
            Err(fault) => (Vec::new(), BTreeMap::new(), Some(fault)),
        };
        unread.iter().for_each(|fault| reader.log.note_gap("procfs", fault));
        let sources = reader.sources();
        Processes {
            named,
            containers,
            unread,
            init,
            caller: match is_once {
                true => sources.read_part("procfs", "self", caller),
                false => Reading::Absent("the daemon has no caller".into()),
            },
        }
    }
}

fn caller(roots: &Roots) -> Result<Process, Fault> {
    if !roots.procfs.join("self").is_symlink() {
        return Err(FaultKind::Absent.because("procfs is a saved copy"));
    }
    let own = processes::inspect("/proc".as_ref(), std::process::id())?;
    Ok(Process { limits: process::own_limits(), ..own })
}
