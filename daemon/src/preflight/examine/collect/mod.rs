//! Reads what bears on this process as a job, and no more: every rank of a large job does so at once.

mod ports;
mod settings;

use std::collections::BTreeMap;
use std::time::SystemTime;

use rdma_health_probes::{Roots, host};

use crate::config::Config;
use crate::node::collect::devices::{self, Devices};
use crate::node::collect::timed_reader::TimedReader;
use crate::node::collect::{SourceLog, network, rails};
use crate::node::facts::process_env::ProcessEnv;
use crate::node::facts::reading::Reading;
use crate::node::facts::{Device, Facts, Hardware, Host, Processes, Proof, Systemd};
use crate::node::launchers::Observation;
use crate::node::libraries::Ucx;
use crate::node::state::seen::{CycleContext, SeenStore, Time};
use crate::preflight::results::Library;
use crate::report::Finding;
pub use settings::other_library;

/// An observation without launchers, whose rails are the ports that the job would use.
pub struct JobView {
    pub observation: Observation,
    pub library: Library,
    /// The devices of the rails that its container was not given.
    pub withheld: Vec<String>,
    /// What the node's daemon has found, if it was asked.
    pub daemon_findings: Vec<Finding>,
}

pub fn observe(
    config: &Config,
    roots: Roots,
    own: &ProcessEnv,
    library: Option<Library>,
) -> JobView {
    let is_live = roots.sysfs_is_live();
    let reader = &mut TimedReader::new(roots, config.source_timeout, SourceLog::default());
    let host = read_host(reader);
    let class = host.name.for_display().and_then(|name| config.class_of(name));

    let mut hardware = devices::list(reader, config);
    let mut history = SeenStore::new(true, is_live);
    let is_ours = history.recall(reader, config, host.own_name(), &mut hardware);
    // The daemon's record only adds to what a job can tell by itself.
    hardware.seen.gap = None;
    if host.nvidia_gpu.is_true() {
        find_management(reader, &mut hardware);
    }
    let gap = hardware.devices.iter().filter(|it| !it.management).find_map(|it| it.doubt.clone());
    hardware.devices.gap = hardware.devices.gap.take().or(gap);
    if is_live && !hardware.devices.is_empty() {
        devices::read_access(reader, &mut hardware.devices);
    }

    let (library, gap) = settings::read(reader, own, &host, library, &mut hardware);
    let has_settings = gap.is_none();
    rails::read_wiring(reader, config, class, &mut hardware, gap.into_iter().collect());
    if library == Library::Ucx && version_matters(&hardware) {
        let version = rails::read_ucx_version(reader, &hardware, &hardware.library_files.ucx);
        hardware.library_files.ucx_version = version;
    }
    let withheld = ports::choose(config.listed_rails(class), own, library, &mut hardware);
    if has_settings {
        ports::overlook_gaps_elsewhere(library, &mut hardware);
    }
    network::read(reader, &mut hardware);
    if library == Library::Nccl && host.gpu().is_true() {
        rails::read_pcie(reader, &mut hardware);
    }
    let time = Time::now();
    hardware.time = time.wall;
    if is_ours {
        history.note(reader, &CycleContext { config, host: &host, time }, &mut hardware);
    }
    ports::forget_others(library, &mut hardware);
    JobView {
        observation: without_launchers(host, hardware),
        library,
        withheld,
        daemon_findings: Vec::new(),
    }
}

fn not_read<T>() -> Reading<T> {
    Reading::Absent("it does not bear on a job that runs".into())
}

/// Without the uptime, since a job that runs now cannot wait for the links after a boot.
fn read_host(reader: &mut TimedReader) -> Host {
    let sources = reader.sources();
    Host {
        name: sources.read_part("host", "name", host::short_name),
        boot_id: sources.read_part("host", "boot", host::boot_id),
        memory_bytes: sources.read_part("host", "memory", host::memory_bytes),
        nvidia_gpu: sources.read_part("host", "gpu", host::has_nvidia_gpu),
        amd_gpu: sources.read_part("host", "amd_gpu", host::has_amd_gpu),
        open_gpu_driver: sources.read_part("host", "gpu_driver", host::has_open_nvidia_driver),
        peer_memory: sources.read_part("host", "peer_memory", host::has_peer_memory),
        uptime_seconds: not_read(),
        nr_open: not_read(),
        max_map_count: not_read(),
        pam: not_read(),
    }
}

/// Product data are slow to read, and for root alone. So only the cards that the daemon does not
/// know for rails are asked, and one that does not answer is left to the choice by likeness.
fn find_management(reader: &mut TimedReader, hardware: &mut Hardware) {
    let is_rail = |it: &Device| hardware.seen.get(it.name()).is_some_and(|it| !it.unconfirmed);
    let asked =
        hardware.devices.iter().filter(|it| devices::could_manage_switch(it) && !is_rail(it));
    let mut asked: Vec<Device> = asked.cloned().collect();
    Devices::default().find_management(reader, &mut asked);
    for device in hardware.devices.iter_mut() {
        device.management = asked.iter().any(|it| it.management && it.name() == device.name());
    }
}

/// To learn UCX's version takes the package database, or a command.
fn version_matters(hardware: &Hardware) -> bool {
    let ports = hardware.devices.iter().flat_map(|device| device.wiring.ports.values());
    let mut addresses = ports.flat_map(|port| port.gids.iter().flatten()).map(|gid| gid.address);
    !Ucx::new(&hardware.library_files.ucx, None).suit_all_versions()
        || addresses.any(|it| !it.is_unicast_link_local() && it.to_ipv4_mapped().is_none())
}

fn without_launchers(host: Host, hardware: Hardware) -> Observation {
    let facts = Facts {
        host,
        processes: Processes {
            named: Vec::new(),
            containers: BTreeMap::new(),
            unread: None,
            init: not_read(),
            caller: not_read(),
        },
        systemd: Systemd {
            defaults: not_read(),
            default_settings: not_read(),
            units: BTreeMap::new(),
        },
        profiles: not_read(),
        hardware,
        jobs: Default::default(),
        user_names: BTreeMap::new(),
        proof: Proof::default(),
    };
    Observation {
        collected_at: SystemTime::now(),
        facts,
        launchers: Vec::new(),
        sources: Vec::new(),
    }
}
