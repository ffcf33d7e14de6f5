//! Users by name and by id, remembered so as to spare the name service.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdma_health_probes::child::Runner;
use rdma_health_probes::users::{self, User};
use rdma_health_probes::{Reading, Root, Roots};

use super::cache::LIFETIME;
use super::guard::Guard;
use crate::config::Config;

const MAX_REMEMBERED: usize = 1024;
/// A new account, or a name service that is back, shows this soon.
const LIFETIME_OF_A_MISS: Duration = Duration::from_secs(15);

type Lookup = Reading<Option<User>>;

pub struct Directory {
    root: Root,
    timeout: Duration,
    users: Mutex<BTreeMap<String, (Lookup, Instant)>>,
}

impl Directory {
    pub fn new(roots: &Roots, config: &Config) -> Self {
        Self { root: roots.rootfs.clone(), timeout: config.source_timeout, users: Mutex::default() }
    }

    /// Blocks for up to the source timeout.
    pub fn user(&self, name: &str) -> Lookup {
        if let Some((found, _)) = self.users.lock().get(name).filter(|it| Instant::now() < it.1) {
            return found.clone();
        }
        let found = users::by_name(&self.root, &Runner::new(self.timeout), name);
        let lifetime = if matches!(found, Ok(Some(_))) { LIFETIME } else { LIFETIME_OF_A_MISS };
        let mut users = self.users.lock();
        if users.len() >= MAX_REMEMBERED {
            users.clear();
        }
        users.insert(name.into(), (found.clone(), Instant::now() + lifetime));
        found
    }
}

/// The names of the owners of processes. An id is asked about once in a lifetime, found or not.
#[derive(Default)]
pub struct Names {
    known: BTreeMap<u32, Option<String>>,
    since: Option<Instant>,
}

impl Names {
    pub fn of(
        &mut self,
        guard: &mut Guard,
        runner: &Runner,
        uids: &[u32],
    ) -> BTreeMap<u32, String> {
        if self.since.is_none_or(|since| since.elapsed() > LIFETIME) {
            *self = Self { known: BTreeMap::new(), since: Some(Instant::now()) };
        }
        let new = uids.iter().copied().filter(|uid| !self.known.contains_key(uid));
        let new: Vec<u32> = new.take(MAX_REMEMBERED).collect();
        if !new.is_empty() {
            let (runner, asked) = (runner.clone(), new.clone());
            let names =
                guard.read("users", move |roots| users::names(&roots.rootfs, &runner, &asked));
            let mut names = names.unwrap_or_default();
            self.known.extend(new.into_iter().map(|uid| (uid, names.remove(&uid))));
        }
        uids.iter().filter_map(|uid| Some((*uid, self.known.get(uid)?.clone()?))).collect()
    }
}
