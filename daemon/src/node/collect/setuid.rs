//! Leaves out the processes that are root's only because a user ran a setuid program. That user
//! chose their names and limits, so they must not count as a launcher's daemons.

use std::collections::BTreeMap;

use rdma_health_probes::Roots;
use rdma_health_probes::processes::{Process, starter};
use rdma_health_probes::reader::{Request, or_ask};

/// As many pids as fit into one request to the privileged reader.
const PIDS_AT_ONCE: usize = 400;

/// By pid and start time: the uid of the user who started each of root's processes.
#[derive(Default)]
pub struct Starters(BTreeMap<(u32, Option<u64>), u64>);

impl Starters {
    pub fn drop_setuid(&mut self, roots: &Roots, processes: &mut Vec<Process>) {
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
            // The starter is unknown. As a weaker sign, most setuid programs keep the user's group.
            None => process.uid != 0 || process.gid.is_none_or(|gid| gid == 0),
        });
    }
}
