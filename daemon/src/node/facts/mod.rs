//! What one cycle read of the host, apart from the launchers' own files.

pub mod chain;
pub mod container;
pub mod environment;
pub mod process_env;
pub mod reading;
pub mod seen;
pub mod trial;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rdma_health_probes::access::Uverbs;
use rdma_health_probes::cgroup::RdmaLimit;
use rdma_health_probes::holders::Usage;
use rdma_health_probes::kernel_log::Refusal;
use rdma_health_probes::library_conf::{Flavour, Line};
use rdma_health_probes::netlink::Counts;
use rdma_health_probes::packages::{PamBuild, Version};
use rdma_health_probes::processes::Process;
use rdma_health_probes::shell::Script;
use rdma_health_probes::systemctl::LoadedUnit;
use rdma_health_probes::unit_files::{LimitSetting, Service};
use rdma_health_probes::verbs::{Caps, Load};
use rdma_health_probes::wiring::{PortWiring, Wiring};
use rdma_health_probes::{Fault, devices, pcie};

use super::facts::container::{Contained, Lent};
use super::facts::reading::{Partial, Reading};
use super::facts::seen::{Seen, SeenRail};
use super::facts::trial::{Attempt, Errno, Trial};
use crate::report::rail::{OtherPort, Rail};
use crate::report::{Bounds, Holder, Limits};

/// Lower ids belong to the system's own accounts: `UID_MIN` in login.defs(5).
pub const FIRST_USER_ID: u32 = 1000;
pub const NOBODY: u32 = 65534;

#[derive(Clone, Debug)]
pub struct Facts {
    pub host: Host,
    pub processes: Processes,
    pub systemd: Systemd,
    /// What the system's profiles do in a login shell.
    pub profiles: Reading<Script>,
    pub hardware: Hardware,
    /// The processes that hold RDMA objects. With a gap, the devices' counts are unknown too.
    pub jobs: Partial<Vec<Job>>,
    pub user_names: BTreeMap<u32, String>,
    pub proof: Proof,
}

#[derive(Clone, Debug)]
pub struct Host {
    pub name: Reading<String>,
    pub uptime_seconds: Reading<f64>,
    /// Tells one boot from another.
    pub boot_id: Reading<String>,
    pub memory_bytes: Reading<u64>,
    /// `fs.nr_open`, the ceiling of any nofile limit.
    pub nr_open: Reading<u64>,
    pub max_map_count: Reading<u64>,
    pub nvidia_gpu: Reading<bool>,
    pub amd_gpu: Reading<bool>,
    /// Whether NVIDIA's open kernel driver is loaded, which dma-buf needs.
    pub open_gpu_driver: Reading<bool>,
    /// Whether a module is loaded through which GPU memory can be registered.
    pub peer_memory: Reading<bool>,
    pub pam: Reading<PamBuild>,
}

impl Host {
    /// Whether it has a GPU that NCCL or RCCL runs on.
    pub const fn gpu(&self) -> &Reading<bool> {
        match (&self.nvidia_gpu, &self.amd_gpu) {
            (Reading::Value(false), amd) | (Reading::Fault(_), amd @ Reading::Value(true)) => amd,
            (nvidia, _) => nvidia,
        }
    }

    /// Beside an NVIDIA GPU, one of AMD's most likely drives the display.
    pub fn nccl_flavour(&self) -> Result<Flavour, &Fault> {
        match &self.amd_gpu {
            _ if self.nvidia_gpu.is_true() => Ok(Flavour::Nccl),
            Reading::Value(true) => Ok(Flavour::Rccl),
            Reading::Fault(fault) => Err(fault),
            _ => Ok(Flavour::Nccl),
        }
    }

    /// The name, unless it is one that hosts have until the network gives them their own.
    pub fn own_name(&self) -> Option<&String> {
        self.name.for_display().filter(|name| !["localhost", "(none)"].contains(&name.as_str()))
    }
}

#[derive(Clone, Debug)]
pub struct Processes {
    /// Those that have the name of a launcher's daemon or of a shell, by pid.
    pub named: Vec<Process>,
    /// By pid: where those of `named` run that are `contained`.
    pub containers: BTreeMap<u32, Contained>,
    /// Why `named` may lack some.
    pub unread: Option<Fault>,
    pub init: Reading<Process>,
    /// The process of `check` itself. Absent in the daemon.
    pub caller: Reading<Process>,
}

impl Processes {
    pub const SHELLS: [&str; 8] =
        ["bash", "zsh", "tcsh", "csh", "ksh", "fish", "tmux: server", "screen"];

    /// The shells of people who are logged in to the host itself.
    pub fn shells(&self) -> impl Iterator<Item = &Process> {
        self.named.iter().filter(|it| {
            it.uid >= FIRST_USER_ID
                && it.uid != NOBODY
                && !it.contained
                && Self::SHELLS.iter().any(|name| it.is_named(name))
        })
    }
}

#[derive(Clone, Debug)]
pub struct Systemd {
    /// What the running manager gives a service by default. Absent under another init.
    pub defaults: Reading<Limits>,
    /// The `DefaultLimit` lines of system.conf and its drop-ins.
    pub default_settings: Reading<Vec<LimitSetting>>,
    /// The launchers' units that exist, or may.
    pub units: BTreeMap<String, Unit>,
}

#[derive(Clone, Debug)]
pub struct Unit {
    pub files: Reading<Service>,
    pub loaded: Reading<LoadedUnit>,
}

/// The RDMA devices, and which of their ports jobs use.
#[derive(Clone, Debug, Default)]
pub struct Hardware {
    /// With a gap, a device, a port or something that a verdict needs to know of one may be missing.
    pub devices: Partial<Vec<Device>>,
    /// The names of the devices that the configuration leaves out.
    pub left_out: Vec<String>,
    pub library_files: LibraryFiles,
    /// The ports that jobs are meant to use, active or not.
    pub rails: Vec<Rail>,
    pub other_ports: Vec<OtherPort>,
    pub interfaces: Interfaces,
    /// The devices and ports that jobs could use at some time, from `seen.json`.
    pub seen: Partial<Seen>,
    /// The devices that other network namespaces have taken.
    pub lent: Partial<Vec<Lent>>,
    /// What firmware has lately refused, as far as the kernel log could be read.
    pub refusals: Vec<Refusal>,
    /// Whether the host was read from inside a container, which may lack devices that the host has.
    pub is_containers_view: bool,
    /// Whether each device is known to be visible in one network namespace only.
    pub namespaces_exclusive: bool,
    /// When the devices were read, in seconds since 1970.
    pub time: u64,
}

/// The network interfaces of the rails.
#[derive(Clone, Debug, Default)]
pub struct Interfaces {
    /// The kernel's indexes of these interfaces, and of the VLANs and bonds on top of them.
    pub indexes: BTreeSet<u32>,
    /// The rails' addresses that the kernel resolves without a packet, each with its interface.
    pub local_addresses: BTreeSet<(String, IpAddr)>,
}

impl Hardware {
    pub fn usable(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| device.usable)
    }

    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.name() == name)
    }

    pub fn is_lent(&self, key: &str) -> bool {
        self.lent.iter().any(|it| it.device == key)
    }

    /// Rails or not.
    pub fn all_ports(&self) -> impl Iterator<Item = (&Device, &devices::Port)> {
        self.devices
            .iter()
            .flat_map(|device| device.sysfs.ports.iter().map(move |port| (device, port)))
    }

    pub fn port(&self, device: &str, number: u32) -> Option<(&Device, &devices::Port)> {
        let device = self.device(device)?;
        Some((device, device.sysfs.ports.iter().find(|port| port.number == number)?))
    }

    /// The ports of the rails.
    pub fn ports(&self) -> impl Iterator<Item = (&Device, &devices::Port)> {
        self.rails.iter().filter_map(|rail| self.port(&rail.device, rail.port))
    }

    pub fn active_ports(&self) -> impl Iterator<Item = (&Device, &devices::Port)> {
        self.active_rails().filter_map(|rail| self.port(&rail.device, rail.port))
    }

    pub fn active_rails(&self) -> impl Iterator<Item = &Rail> + Clone {
        self.rails.iter().filter(|rail| rail.active)
    }

    /// What is remembered of a rail.
    pub fn record(&self, rail: &Rail) -> Option<&SeenRail> {
        self.seen.get(&rail.device)?.rails.get(&rail.port)
    }
}

/// Whether an InfiniBand port has a link, and no subnet manager has finished with it.
pub fn awaits_manager(port: &devices::Port) -> bool {
    port.is_infiniband() && matches!(port.state.as_deref(), Some("init" | "armed"))
}

/// The lines of the site's nccl.conf and ucx.conf.
#[derive(Clone, Debug, Default)]
pub struct LibraryFiles {
    pub nccl: Vec<Line>,
    /// Whose files `nccl` is from.
    pub flavour: Flavour,
    pub ucx: Vec<Line>,
    /// Of the host's own UCX. Without it, the newest one's rules are taken.
    pub ucx_version: Option<Version>,
}

/// The bridges that send traffic between a card and its GPU round by the processor.
#[derive(Clone, Debug)]
pub struct Redirect {
    pub gpu: String,
    pub bridges: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Device {
    pub sysfs: devices::Device,
    /// Empty for a device that is plainly not for jobs.
    pub wiring: Wiring,
    /// The PCIe links between the card's own and the processor.
    pub upper_links: Vec<pcie::Link>,
    /// The mode of its `/dev/hfi1_N`, on Omni-Path.
    pub psm_node: Option<Result<u32, Fault>>,
    pub redirect: Option<Redirect>,
    /// Whether a bridge on the way to its GPU could not be read, as by any user but root.
    pub has_unread_bridge: bool,
    /// Whether it manages an NVLink switch, and so carries no jobs.
    pub management: bool,
    /// Why it may not be a device for jobs after all. It can then fail no node.
    pub doubt: Option<Fault>,
    /// Whether it has an active rail.
    pub usable: bool,
    pub access: Access,
    pub caps: Caps,
    pub in_use: Counts,
    /// The processes that hold the most objects, in that order.
    pub holders: Vec<Holder>,
    pub holding: Holding,
}

/// Who uses a device. Ordered by how much a trial must keep out of the way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holding {
    /// Nobody, or only the system's services, such as a subnet manager or a file system.
    Idle,
    #[default]
    Unknown,
    /// A process that may be a job started by hand, or a daemon that never lets go.
    Unscheduled,
    /// A scheduler's job.
    Job,
}

impl Device {
    pub fn name(&self) -> &str {
        &self.sysfs.name
    }

    pub fn port_wiring(&self, number: u32) -> Option<&PortWiring> {
        self.wiring.ports.get(&number)
    }

    /// Whether the port has raw Ethernet queues alone, as with RoCE turned off or in switchdev mode.
    pub fn lacks_roce(&self, number: u32) -> bool {
        self.port_wiring(number).is_some_and(|port| port.raw_only)
    }

    /// The most objects of a kind, such as `qp`, that it claims to hold.
    pub fn cap(&self, kind: &str) -> Option<u64> {
        self.caps.get(&format!("max_{kind}")).copied()
    }

    /// mlx5 lets programs make objects through DEVX, which the kernel does not count.
    pub fn counts_are_lower_bounds(&self) -> bool {
        self.sysfs.driver.as_deref().is_some_and(|driver| driver.starts_with("mlx5"))
    }
}

/// The way from a program to a device.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Access {
    /// sysfs is a saved copy, which says nothing of /dev.
    #[default]
    NotChecked,
    Unread(Fault),
    NoUverbs,
    /// sysfs shows it, but it belongs to another network namespace.
    OtherNamespace,
    Through(Uverbs),
}

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub process: Process,
    pub scheduled: Option<Scheduled>,
    pub container: Option<Contained>,
    pub usage: Option<Usage>,
    /// Summed over the devices.
    pub objects: Counts,
    /// How often its objects have grown in number without once shrinking.
    pub rises: u32,
}

/// The scheduler's job that a process belongs to.
#[derive(Clone, Debug, PartialEq)]
pub struct Scheduled {
    pub launcher: String,
    pub id: Option<String>,
}

/// How much of one finite limit a process has used.
pub struct Use {
    pub resource: &'static str,
    pub amount: u64,
    pub limit: u64,
}

impl Use {
    pub fn share(&self) -> f64 {
        self.amount as f64 / self.limit.max(1) as f64
    }
}

impl Job {
    pub fn uses(&self, host: &Host) -> impl Iterator<Item = Use> + use<> {
        let Process { limits, pinned_bytes, ipc_lock, .. } = &self.process;
        let finite = |bounds: Bounds| bounds.soft?.finite();
        let max_map_count = host.max_map_count.for_display().copied();
        let all = [
            ("memlock", *pinned_bytes, finite(limits.memlock).filter(|_| !ipc_lock)),
            ("nofile", self.usage.map(|usage| usage.open_files), finite(limits.nofile)),
            ("max_map_count", self.usage.map(|usage| usage.mappings), max_map_count),
        ];
        all.into_iter().filter_map(|(resource, amount, limit)| {
            Some(Use { resource, amount: amount?, limit: limit? })
        })
    }
}

/// The last trial of each load on each device.
#[derive(Clone, Debug, Default)]
pub struct Proof {
    pub trials: Vec<Trial>,
    /// By device: the paths with which its QPs are taken to RTR, those of one port together.
    pub attempts: BTreeMap<String, Vec<Attempt>>,
    /// Whether memory can be registered by dma-buf, for each device that has said.
    pub dma_buf: BTreeMap<String, bool>,
    /// Why there are no trials at all.
    pub off: Option<&'static str>,
    /// The limits of our own control group, which bind the trials.
    pub own_cgroup_limits: Partial<Vec<RdmaLimit>>,
}

impl Proof {
    pub fn attempts_on(&self, device: &str) -> &[Attempt] {
        self.attempts.get(device).map_or(&[], Vec::as_slice)
    }

    /// What a port of the device answers, if it takes no QP to RTR at all.
    pub fn dead_port(&self, device: &str) -> Option<&Errno> {
        let mut ports = self.attempts_on(device).chunk_by(Attempt::shares_port);
        ports.find(|attempts| Attempt::none_works(attempts))?.first()?.refusal()
    }

    /// Whether no port of the device refuses every path, or has yet to be asked.
    pub fn connects(&self, device: &str) -> bool {
        let mut ports = self.attempts_on(device).chunk_by(Attempt::shares_port);
        ports.all(|port| port.iter().any(|it| it.result.is_some()))
            && self.dead_port(device).is_none()
    }

    pub fn under(&self, load: &Load, device: &str) -> Option<&Trial> {
        self.trials.iter().find(|trial| trial.device == device && trial.load == *load)
    }

    /// The trial that no limit of a job held back: what the device itself can give.
    pub fn of_device(&self, device: &str) -> Option<&Trial> {
        self.trials.iter().find(|trial| trial.unhindered && trial.device == device)
    }
}
