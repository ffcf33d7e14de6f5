//! Reads a host, for the daemon, `check` and `preflight` alike.
//!
//! [`Observer::observe_as`] runs the stages in order, with those for the RDMA devices in
//! `hardware.rs`. Each stage is a function of the results before it. It calls the probes through a
//! [`TimedReader`], and returns a value, a `Reading`, or a `Partial` collection.

mod background;
mod cgroups;
mod container_devices;
mod containers;
mod devices;
mod hardware;
mod holders;
mod job_settings;
pub mod job_sockets;
mod links;
mod network;
mod pcie;
mod pcie_errors;
mod presence;
pub mod process_env;
mod processes;
mod rails;
mod resource_usage;
mod rises;
mod setup;
mod site_settings;
mod user_cache;
mod wiring;

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use rdma_health_probes::{Roots, host, packages, users};

use crate::config::Config;
use crate::node::facts::process_env::ProcessEnv;
use crate::node::facts::reading::{Partial, Reading};
use crate::node::facts::{Facts, Host, Processes, Proof, Systemd};
use crate::node::launchers::predict::Node;
use crate::node::launchers::{self, Found, Listed, Observation, Presence, Sources, Survey};
use crate::node::libraries::Library;
use crate::node::reader::{Heartbeat, TimedReader};
use crate::node::state::seen::SeenStore;
use crate::report::Role;
use hardware::HardwareReader;
pub use job_settings::other_library;
pub use user_cache::UserCache;

/// The most user ids whose names are looked up in one cycle.
const MAX_NAMES: usize = 1024;

#[derive(Clone, Copy)]
pub struct CycleOptions<'a> {
    pub config: &'a Config,
    /// Whether to discard the answers cached in earlier cycles.
    pub fresh: bool,
    /// Whether this is an extra cycle, run because the kernel has announced a change.
    pub announced: bool,
    /// The launcher that `check` was asked about.
    pub named: Option<&'a str>,
}

impl<'a> CycleOptions<'a> {
    /// The options of a command that reads the host a single time.
    pub const fn once(config: &'a Config) -> Self {
        Self { config, fresh: true, announced: false, named: None }
    }
}

#[derive(Clone, Copy)]
pub enum Viewpoint<'a> {
    /// For every job that may start here.
    Host,
    /// For this very process as a job, with the library that it was told to assume. Its own
    /// settings choose the rails. Launchers and slow sources are skipped, because every rank of a
    /// large job reads its host while the job waits.
    Job { env: &'a ProcessEnv, library: Option<Library> },
}

/// The pipeline, and what its stages remember from one cycle to the next.
pub struct Observer {
    /// Reads the sources, and logs the outcome of each read. The trials add to that log too.
    pub reader: TimedReader,
    /// Whether the last cycle found, or could not rule out, that this is a submit host. Users'
    /// shells are looked for only there.
    may_submit: bool,
    processes: processes::Finder,
    hardware: HardwareReader,
    pcie_errors: pcie_errors::PcieCounters,
}

impl Observer {
    /// Only the daemon has a `heartbeat`.
    pub fn new(config: &Config, roots: Roots, heartbeat: Option<Heartbeat>) -> Self {
        let is_daemon = heartbeat.is_some();
        Self {
            may_submit: true,
            processes: processes::Finder { is_daemon, memory: Default::default() },
            hardware: HardwareReader::new(SeenStore::new(is_daemon, roots.sysfs_is_live())),
            pcie_errors: Default::default(),
            reader: TimedReader::new(roots, config.source_timeout, heartbeat.unwrap_or_default()),
        }
    }

    pub fn observe(&mut self, options: CycleOptions) -> Observation {
        self.observe_as(Viewpoint::Host, options)
    }

    /// Runs the pipeline once. The caller adds the trials and the statuses of the sources.
    pub fn observe_as(&mut self, viewpoint: Viewpoint, options: CycleOptions) -> Observation {
        let (config, reader) = (options.config, &mut self.reader);
        let is_host = matches!(viewpoint, Viewpoint::Host);
        reader.timeout = config.source_timeout;
        if options.fresh {
            reader.forget_answers();
        }
        let host = read_host(reader.sources(), is_host);
        let (processes, systemd, profiles, mut launchers) = if is_host {
            let processes = self.processes.find(reader, options, self.may_submit);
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
            let read = |(listed, presence): (Listed, &Presence)| Found {
                launcher: (listed.read)(&mut survey, presence),
                presence: presence.clone(),
                cgroup_limits: Reading::Absent("there is no device to be limited".into()),
            };
            let launchers = launchers::all(config).zip(&presences).map(read).collect();
            let profiles = survey.profiles().clone();
            (processes, systemd, profiles, launchers)
        } else {
            (Processes::skipped(), Systemd::skipped(), Reading::skipped(), Vec::new())
        };
        let (mut hardware, jobs) =
            self.hardware.read(reader, viewpoint, options, &host, &launchers);
        let setup = setup::read(reader, &mut self.pcie_errors, options, &host, &mut hardware);
        let mut proof = Proof::default();
        if is_host && hardware.usable().next().is_some() {
            for found in launchers.iter_mut().filter(|found| found.is_there()) {
                found.cgroup_limits = cgroups::of_launcher(reader, found);
            }
            if reader.roots.sysfs_is_live() {
                proof.own_cgroup_limits = cgroups::of_this_process(reader).into();
            }
        }
        let (user_names, marks) = Default::default();
        let facts = Facts {
            host,
            processes,
            systemd,
            profiles,
            hardware,
            setup,
            jobs,
            user_names,
            proof,
            marks,
        };
        let collected_at = SystemTime::now();
        let mut observation = Observation { collected_at, facts, launchers, sources: Vec::new() };

        let node = Node::new(&observation, config);
        self.may_submit = node.is(Role::Submit) || node.role_doubt.is_some();
        observation.facts.user_names = read_user_names(reader.sources(), &node);
        observation
    }
}

fn read_host(sources: &mut dyn Sources, is_host: bool) -> Host {
    Host {
        name: sources.read_part("host", "name", host::short_name),
        uptime_seconds: sources.read_part("host", "uptime", host::uptime_seconds),
        boot_id: sources.read_cached("host", "boot", (), |roots, _| host::boot_id(roots)),
        memory_bytes: sources.read_part("host", "memory", host::memory_bytes),
        nr_open: sources.read_part("host", "nr_open", host::nr_open),
        max_map_count: sources.read_part("host", "max_map_count", host::max_map_count),
        nvidia_gpu: sources.read_part("host", "gpu", host::has_nvidia_gpu),
        amd_gpu: sources.read_part("host", "amd_gpu", host::has_amd_gpu),
        open_gpu_driver: sources.read_part("host", "gpu_driver", host::has_open_nvidia_driver),
        peer_memory: sources.read_part("host", "peer_memory", host::has_peer_memory),
        // PAM's build is looked up in the package database, and only launchers' predictions need it.
        pam: if is_host {
            let changed =
                sources.read_part("packages", "time", |it| packages::changed_at(&it.rootfs));
            sources.read_cached("packages", "", changed, |it, _| packages::pam_build(&it.rootfs))
        } else {
            Reading::skipped()
        },
    }
}

/// The names of the users whose processes a report can mention. Where a name cannot be looked up,
/// the report gives the uid.
fn read_user_names(sources: &mut dyn Sources, node: &Node) -> BTreeMap<u32, String> {
    let daemons = node.launchers.iter().flat_map(|(_, found)| &found.presence.daemons);
    let private = daemons.map(|daemon| &daemon.process).filter(|process| process.uid != 0);
    let shells = node.facts.processes.shells();
    let low_shells = shells.filter(|it| it.limits.memlock.is_below(node.required_memlock));
    let processes = private.chain(node.facts.jobs.iter().map(|job| &job.process)).chain(low_shells);
    let uids: BTreeSet<u32> = processes.map(|process| process.uid).collect();
    let uids: Vec<u32> = uids.into_iter().take(MAX_NAMES).collect();
    if uids.is_empty() {
        return BTreeMap::new();
    }
    let asked = uids.clone();
    let read = move |roots: &Roots, runner: &_| users::names(&roots.rootfs, runner, &asked);
    Partial::from(sources.read_cached("users", "", uids, read)).known
}

#[cfg(test)]
pub mod tests;
