//! Looks up users by name, with a cache to spare the name service.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdma_health_probes::child::Runner;
use rdma_health_probes::users::{self, User};
use rdma_health_probes::{Reading, Root, Roots};

use crate::config::Config;
use crate::node::reader::LIFETIME;

const MAX_REMEMBERED: usize = 1024;
/// A failed lookup is cached briefly, so that a new account or a recovered service shows soon.
const LIFETIME_OF_A_MISS: Duration = Duration::from_secs(15);

type Lookup = Reading<Option<User>>;

pub struct UserCache {
    root: Root,
    timeout: Duration,
    users: Mutex<BTreeMap<String, (Lookup, Instant)>>,
}

impl UserCache {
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
