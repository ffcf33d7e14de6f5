//! Reads the host: calls the probes with deadlines and caches, and remembers what it had.

mod background;
mod cgroups;
mod container_devices;
mod containers;
pub mod devices;
mod holders;
pub mod network;
mod own_container;
mod presence;
pub mod process_env;
mod processes;
pub mod rails;
mod resource_usage;
mod setuid;
mod source_status;
pub mod timed_reader;
mod user_cache;

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use rdma_health_probes::{Roots, host, packages, users};

use crate::config::Config;
use crate::node::facts::reading::Reading;
use crate::node::facts::{Facts, Host, Proof};
use crate::node::launchers::predict::Node;
use crate::node::launchers::{self, Found, Observation, Sources, Survey};
use crate::node::state::seen::SeenStore;
use crate::report::Role;
#[cfg(test)]
pub use rails::choose as choose_rails;
pub use source_status::{Heartbeat, SourceLog};
use timed_reader::TimedReader;
pub use user_cache::UserCache;

/// The most user ids whose names are asked for.
const MAX_NAMES: usize = 1024;

/// What is particular to one cycle.
#[derive(Clone, Copy)]
pub struct CycleOptions<'a> {
    pub config: &'a Config,
    /// Whether to forget what is kept from earlier cycles.
    pub fresh: bool,
    /// Whether it falls between the regular cycles, because the kernel has announced a change.
    pub announced: bool,
    /// The launcher that `check` was asked about.
    pub named: Option<&'a str>,
}

pub struct Observer {
    reader: TimedReader,
    /// Whether this is `check`, and not the daemon.
    is_once: bool,
    /// Shells matter on a submit host alone, which is known only after a cycle.
    may_submit: bool,
    processes: processes::Finder,
    devices: devices::Devices,
    history: SeenStore,
    loans: container_devices::Loans,
    links: rails::Links,
    census: resource_usage::ResourceUsage,
}

impl Observer {
    /// Only the daemon has a `heartbeat`.
    pub fn new(config: &Config, roots: Roots, heartbeat: Option<Heartbeat>) -> Self {
        let is_once = heartbeat.is_none();
        let log = SourceLog { heartbeat: heartbeat.unwrap_or_default(), sources: Vec::new() };
        Self {
            history: SeenStore::new(is_once, roots.sysfs_is_live()),
            reader: TimedReader::new(roots, config.source_timeout, log),
            is_once,
            may_submit: true,
            processes: processes::Finder::default(),
            devices: devices::Devices::default(),
            loans: container_devices::Loans::default(),
            links: rails::Links::default(),
            census: resource_usage::ResourceUsage::default(),
        }
    }

    pub fn roots(&self) -> &Roots {
        &self.reader.roots
    }

    /// Where the trials are noted too.
    pub const fn log(&mut self) -> &mut SourceLog {
        &mut self.reader.log
    }

    /// The observation has no trials and no sources yet.
    pub fn observe(&mut self, options: CycleOptions) -> Observation {
        let (config, reader) = (options.config, &mut self.reader);
        reader.timeout = config.source_timeout;
        if options.fresh {
            reader.forget_answers();
        }
        let host = read_host(reader.sources());
        let processes = self.processes.find(reader, options, self.may_submit, self.is_once);
        let (systemd, presences) = presence::read(reader, config, &processes);

        let mut survey = Survey {
            sources: reader.sources(),
            config,
            host: &host,
            systemd: &systemd,
            presences: &presences,
            named: options.named,
            profiles: None,
        };
        let found = |(listed, presence): (launchers::Listed, &launchers::Presence)| Found {
            launcher: (listed.read)(&mut survey, presence),
            presence: presence.clone(),
            cgroup_limits: Reading::Absent("there is no device to be limited".into()),
        };
        let mut launchers: Vec<Found> = launchers::all(config).zip(&presences).map(found).collect();
        let profiles = survey.profiles().clone();

        let mut hardware = self.devices.read(reader, config);
        let class = host.name.for_display().and_then(|name| config.class_of(name));
        rails::read(reader, config, class, &host, &mut hardware);
        let is_ours = self.history.recall(reader, config, host.own_name(), &mut hardware);
        hardware.is_containers_view = own_container::hides_the_host(&reader.roots.rootfs);
        self.loans.read(reader, &mut hardware);
        rails::choose(config, class, &mut hardware);
        network::read(reader, &mut hardware);
        let time = crate::node::state::seen::Time::now();
        hardware.time = time.wall;
        self.links.count(reader, config, time.since_boot, &mut hardware);
        if is_ours {
            self.history.note(
                reader,
                &crate::node::state::seen::CycleContext { config, host: &host, time },
                &mut hardware,
            );
        }
        rails::read_pcie(reader, &mut hardware);
        let aside = launchers.iter().filter(|found| found.launcher.is_superseded());
        let aside: Vec<&str> = aside.map(|found| found.presence.name.as_str()).collect();
        let jobs = self.census.take(reader, options, &aside, &mut hardware);
        let mut proof = Proof::default();
        if hardware.usable().next().is_some() {
            cgroups::read(reader, &mut launchers, &mut proof);
        }
        let facts = Facts {
            host,
            processes,
            systemd,
            profiles,
            hardware,
            jobs,
            user_names: BTreeMap::new(),
            proof,
        };
        let collected_at = SystemTime::now();
        let mut observation = Observation { collected_at, facts, launchers, sources: Vec::new() };

        let node = Node::new(&observation, config);
        let required_memlock = node.required_memlock;
        self.may_submit = node.is(Role::Submit) || node.role_doubt.is_some();
        observation.facts.user_names =
            name_owners(reader.sources(), &observation, required_memlock);
        observation
    }
}

fn read_host(sources: &mut dyn Sources) -> Host {
    Host {
        name: sources.read_part("host", "name", host::short_name),
        uptime_seconds: sources.read_part("host", "uptime", host::uptime_seconds),
        boot_id: sources.read_seldom("host", "boot", (), |roots, _| host::boot_id(roots)),
        memory_bytes: sources.read_part("host", "memory", host::memory_bytes),
        nr_open: sources.read_part("host", "nr_open", host::nr_open),
        max_map_count: sources.read_part("host", "max_map_count", host::max_map_count),
        nvidia_gpu: sources.read_part("host", "gpu", host::has_nvidia_gpu),
        amd_gpu: sources.read_part("host", "amd_gpu", host::has_amd_gpu),
        open_gpu_driver: sources.read_part("host", "gpu_driver", host::has_open_nvidia_driver),
        peer_memory: sources.read_part("host", "peer_memory", host::has_peer_memory),
        pam: {
            let changed =
                sources.read_part("packages", "time", |it| packages::changed_at(&it.rootfs));
            sources.read_seldom("packages", "", changed, |it, _| packages::pam_build(&it.rootfs))
        },
    }
}

/// The names of the users whose processes a report can mention. Without one it gives the id.
fn name_owners(
    sources: &mut dyn Sources,
    observation: &Observation,
    required_memlock: u64,
) -> BTreeMap<u32, String> {
    let facts = &observation.facts;
    let daemons = observation.launchers.iter().flat_map(|found| &found.presence.daemons);
    let private = daemons.map(|daemon| &daemon.process).filter(|process| process.uid != 0);
    let low_shells =
        facts.processes.shells().filter(|it| it.limits.memlock.is_below(required_memlock));
    let processes = private.chain(facts.jobs.iter().map(|job| &job.process)).chain(low_shells);
    let uids: BTreeSet<u32> = processes.map(|process| process.uid).collect();
    let uids: Vec<u32> = uids.into_iter().take(MAX_NAMES).collect();
    if uids.is_empty() {
        return BTreeMap::new();
    }
    let names = sources.read_seldom("users", "", uids.clone(), move |roots, runner| {
        users::names(&roots.rootfs, runner, &uids)
    });
    names.for_display().cloned().unwrap_or_default()
}
