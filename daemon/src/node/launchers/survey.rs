//! How a launcher reads the host. `node::collect` supplies the deadlines and the cache.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use rdma_health_probes::child::Runner;
use rdma_health_probes::limits_conf::{Action, Domain, Entry};
use rdma_health_probes::processes::Process;
use rdma_health_probes::reader::{self, Request};
use rdma_health_probes::shell::Script;
use rdma_health_probes::unit_files::Service;
use rdma_health_probes::{Fault, FaultKind, Optional, Roots, pam, start_script, users};

use super::{Daemon, Presence};
use crate::config::Config;
use crate::node::facts::reading::Reading;
use crate::node::facts::{FIRST_USER_ID, Host, NOBODY, Systemd};
use crate::report::Resource;

/// At most this many of the user names in limits.conf are looked up.
const MAX_LOOKUPS: usize = 8;

pub type AnyValue = Arc<dyn Any + Send + Sync>;
/// A read of one source. It is given that source's runner for helper commands.
pub type ReadFn = Box<dyn FnOnce(&Roots, &Runner) -> Result<AnyValue, Fault> + Send>;

/// A cached value is reused only while its key stays equal.
pub trait CacheKey: Any + Send {
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: PartialEq + Any + Send> CacheKey for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

/// Runs each read with a deadline, and records the outcome under the name of its source.
pub trait Sources {
    /// With a `key`, the last value of this source and part may be returned from the cache.
    fn run(
        &mut self,
        source: &'static str,
        part: &str,
        key: Option<Box<dyn CacheKey>>,
        read: ReadFn,
    ) -> Reading<AnyValue>;
}

impl dyn Sources + '_ {
    pub fn read<T: Clone + Send + Sync + 'static>(
        &mut self,
        source: &'static str,
        read: impl FnOnce(&Roots) -> Result<T, Fault> + Send + 'static,
    ) -> Reading<T> {
        self.read_part(source, "", read)
    }

    /// Reads one part of a source, such as one device, so that its failure spares the other parts.
    pub fn read_part<T: Clone + Send + Sync + 'static>(
        &mut self,
        source: &'static str,
        part: &str,
        read: impl FnOnce(&Roots) -> Result<T, Fault> + Send + 'static,
    ) -> Reading<T> {
        let read: ReadFn = Box::new(|roots, _| Ok(Arc::new(read(roots)?)));
        self.run(source, part, None, read).and_then(typed)
    }

    /// A costly read, whose value is cached for some minutes while `key` stays the same.
    pub fn read_cached<T: Clone + Send + Sync + 'static>(
        &mut self,
        source: &'static str,
        part: &str,
        key: impl CacheKey,
        read: impl FnOnce(&Roots, &Runner) -> Result<T, Fault> + Send + 'static,
    ) -> Reading<T> {
        let read: ReadFn = Box::new(|roots, runner| Ok(Arc::new(read(roots, runner)?)));
        self.run(source, part, Some(Box::new(key)), read).and_then(typed)
    }
}

fn typed<T: Clone + Send + Sync + 'static>(answer: AnyValue) -> Reading<T> {
    let clash = |_| FaultKind::Crashed.because("two reads of different types use one source name");
    answer.downcast().map(Arc::unwrap_or_clone).map_err(clash).into()
}

/// What a launcher may look at as it reads its settings.
pub struct Survey<'a> {
    pub sources: &'a mut dyn Sources,
    pub config: &'a Config,
    pub host: &'a Host,
    pub systemd: &'a Systemd,
    /// The presence of every launcher, including this one.
    pub presences: &'a [Presence],
    /// The launcher that `check` was asked about.
    pub named: Option<&'a str>,
    /// The cache of [`Self::profiles`].
    pub profiles: Option<Reading<Script>>,
}

#[derive(Clone, Debug)]
pub struct PamSession {
    pub service: String,
    pub session: Reading<pam::Session>,
    /// The names with a memlock line in limits.conf that are system accounts, or do not exist.
    pub not_people: BTreeSet<String>,
}

impl PamSession {
    /// The lines of limits.conf that the session reads, or none if its files are unread.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        let calls = self.session.required().into_iter().flat_map(|it| &it.limits);
        calls.flat_map(|call| &call.entries)
    }
}

impl<'a> Survey<'a> {
    /// What /etc/profile and its scripts do in a login shell. They are read at most once a cycle.
    pub fn profiles(&mut self) -> &Reading<Script> {
        let read = |roots: &Roots| start_script::profiles(&roots.rootfs);
        self.profiles.get_or_insert_with(|| self.sources.read("profiles", read))
    }

    /// Whether the named launcher is running or enabled, or a failed read leaves that open.
    pub fn may_use(&self, name: &str) -> bool {
        self.presences.iter().any(|it| it.name == name && it.in_use() != Reading::Value(false))
    }

    /// The files of the unit that runs a launcher's first daemon, or that would start it.
    pub fn service(&self, presence: &Presence) -> Reading<&'a Service> {
        let unit = presence.daemons.first().map_or(presence.unit.as_ref(), |it| it.unit.as_ref());
        match unit.and_then(|unit| self.systemd.units.get(unit)) {
            Some(unit) => unit.files.as_ref(),
            None => Reading::Absent(format!("{} has no unit", presence.name)),
        }
    }

    /// The daemon's process. Without a daemon, it is a stand-in that has only the command line
    /// with which the launcher's unit would start one, or no words if there is no such unit.
    pub fn process(&self, presence: &Presence, daemon: Option<&Daemon>) -> Result<Process, Fault> {
        if let Some(daemon) = daemon {
            return Ok(daemon.process.clone());
        }
        let words = self.service(presence).into_result().and_then(Service::command_line);
        Ok(Process { words: words.optional()?.unwrap_or_default(), ..Process::default() })
    }

    pub fn pam_session(&mut self, service: &str) -> PamSession {
        let name = service.to_owned();
        let session = self.sources.read_part("pam", service, move |roots| {
            let request = || Request::PamSession { service: name.clone() };
            reader::or_ask(pam::read_session(&roots.rootfs, &name), roots, request)
        });
        let mut pam = PamSession { service: service.into(), session, not_people: BTreeSet::new() };
        let is_about_memlock = |entry: &&Entry| match &entry.action {
            Action::Set(setting) => setting.resource == Resource::Memlock,
            action => *action == Action::Exempt,
        };
        let domains = pam.entries().filter(is_about_memlock).map(|entry| entry.domain.clone());
        let names = domains.filter(|it| it != "root" && Domain::parse(it) == Some(Domain::Name));
        let names: Vec<String> = names.sorted().dedup().take(MAX_LOOKUPS).collect();
        if !names.is_empty() {
            let key = names.clone();
            let found = self.sources.read_cached("users", service, key, |roots, runner| {
                let mut found = Vec::new();
                for name in names {
                    let user = users::by_name(&roots.rootfs, runner, &name)?;
                    if user.is_none_or(|user| user.uid < FIRST_USER_ID || user.uid == NOBODY) {
                        found.push(name);
                    }
                }
                Ok(found)
            });
            // If the lookup fails, every name is treated as a person's.
            pam.not_people.extend(found.into_result().unwrap_or_default());
        }
        pam
    }
}
