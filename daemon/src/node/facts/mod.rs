//! What one cycle read of the host, apart from the launchers' own files.

pub mod chain;
pub mod container;
pub mod environment;
pub mod marks;
pub mod process_env;
pub mod reading;
pub mod seen;
pub mod setup;
pub mod trial;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rdma_health_probes::access::Uverbs;
use rdma_health_probes::cgroup::RdmaLimit;
use rdma_health_probes::kernel_log::Refusal;
use rdma_health_probes::library_conf::{Flavour, Line};
use rdma_health_probes::netlink::Counts;
use rdma_health_probes::network::arp::Subnets;
use rdma_health_probes::packages::{PamBuild, Version};
use rdma_health_probes::pci::Function;
use rdma_health_probes::processes::Process;
use rdma_health_probes::reader::Usage;
use rdma_health_probes::shell::Script;
use rdma_health_probes::systemctl::LoadedUnit;
use rdma_health_probes::unit_files::{LimitSetting, Service};
use rdma_health_probes::verbs::{Caps, Load};
use rdma_health_probes::wiring::{PortWiring, Wiring};
use rdma_health_probes::{Fault, devices, pcie};
use serde::{Deserialize, Serialize};

use super::facts::container::{Contained, Lent};
use super::facts::reading::{Partial, Reading};
use super::facts::seen::{Seen, SeenRail};
use super::facts::trial::{Attempt, Errno, Trial};
use crate::config::{Class, Config};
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
    pub setup: setup::Setup,
    /// The processes that hold RDMA objects. If incomplete, the per-device counts are unknown too.
    pub jobs: Partial<Vec<Job>>,
    pub user_names: BTreeMap<u32, String>,
    pub proof: Proof,
    pub marks: Partial<marks::Marks>,
}

#[derive(Clone, Debug)]
pub struct Host {
    pub name: Reading<String>,
    pub uptime_seconds: Reading<f64>,
    /// The kernel's random id of this boot.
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
    /// Whether the host has a GPU that NCCL or RCCL runs on.
    pub const fn gpu(&self) -> &Reading<bool> {
        match (&self.nvidia_gpu, &self.amd_gpu) {
            (Reading::Value(false), amd) | (Reading::Fault(_), amd @ Reading::Value(true)) => amd,
            (nvidia, _) => nvidia,
        }
    }

    /// Whether jobs use NCCL or RCCL. Beside an NVIDIA GPU, an AMD GPU most likely only drives the
    /// display. If the AMD check failed, the result is NCCL, marked as uncertain.
    pub fn nccl_flavour(&self) -> Partial<Flavour> {
        match &self.amd_gpu {
            _ if self.nvidia_gpu.is_true() => Partial::whole(Flavour::Nccl),
            Reading::Value(true) => Partial::whole(Flavour::Rccl),
            amd_gpu => Partial { known: Flavour::Nccl, gap: amd_gpu.fault().cloned() },
        }
    }

    /// The host's name, unless that is unknown or a placeholder from before the network was up.
    pub fn own_name(&self) -> Option<&String> {
        let Reading::Value(name) = &self.name else { return None };
        (!["localhost", "(none)"].contains(&name.as_str())).then_some(name)
    }

    /// The class that lists this host. The error says why the host's class cannot be told.
    pub fn class<'a>(&'a self, config: &'a Config) -> Result<Option<&'a Class>, &'a str> {
        if config.classes.is_empty() {
            return Ok(None);
        }
        match config.class_of(self.name.required()?) {
            None if self.own_name().is_none() => Err("the host has no name yet"),
            class => Ok(class),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Processes {
    /// The processes named like a launcher's daemon, a shell or Fabric Manager, in order of pid.
    pub named: Vec<Process>,
    /// By pid: the container of each process in `named` that runs in one.
    pub containers: BTreeMap<u32, Contained>,
    /// Why `named` may be incomplete.
    pub unread: Option<Fault>,
    pub init: Reading<Process>,
    /// The process of `check` itself. Absent in the daemon.
    pub caller: Reading<Process>,
}

impl Processes {
    pub const SHELLS: [&str; 8] =
        ["bash", "zsh", "tcsh", "csh", "ksh", "fish", "tmux: server", "screen"];

    pub fn skipped() -> Self {
        let (named, containers, unread) = Default::default();
        Self { named, containers, unread, init: Reading::skipped(), caller: Reading::skipped() }
    }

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
    /// The limits that the running systemd gives a service by default. Absent under another init.
    pub defaults: Reading<Limits>,
    /// The `DefaultLimit` lines of system.conf and its drop-ins.
    pub default_settings: Reading<Vec<LimitSetting>>,
    /// The launchers' units that exist, or whose files could not be read.
    pub units: BTreeMap<String, Unit>,
}

impl Systemd {
    pub fn skipped() -> Self {
        let units = BTreeMap::new();
        Self { defaults: Reading::skipped(), default_settings: Reading::skipped(), units }
    }
}

#[derive(Clone, Debug)]
pub struct Unit {
    pub files: Reading<Service>,
    pub loaded: Reading<LoadedUnit>,
}

/// The RDMA devices, and which of their ports jobs use.
#[derive(Clone, Debug, Default)]
pub struct Hardware {
    pub devices: Devices,
    /// The names of the devices that the configuration leaves out.
    pub left_out: Vec<String>,
    pub library_files: LibraryFiles,
    /// The ports that jobs are meant to use, active or not.
    pub rails: Vec<Rail>,
    pub other_ports: Vec<OtherPort>,
    /// For a job in a container: the devices of the host's rails that it was not given.
    pub withheld: Vec<String>,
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
    /// Interface and IP address pairs whose MAC the kernel can find without sending a packet.
    pub local_addresses: BTreeSet<(String, IpAddr)>,
    /// The rails' IPv4 subnets that are on other interfaces too.
    pub shared: Partial<Subnets>,
}

impl Hardware {
    pub fn usable(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| device.usable)
    }

    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.named(name)
    }

    pub fn port_of(&self, rail: &Rail) -> Option<(&Device, &devices::Port)> {
        self.devices.port(&rail.device, rail.port)
    }

    /// The ports of the rails.
    pub fn ports(&self) -> impl Iterator<Item = (&Device, &devices::Port)> {
        self.rails.iter().filter_map(|rail| self.port_of(rail))
    }

    pub fn active_ports(&self) -> impl Iterator<Item = (&Device, &devices::Port)> {
        self.active_rails().filter_map(|rail| self.port_of(rail))
    }

    pub fn active_rails(&self) -> impl Iterator<Item = &Rail> + Clone {
        self.rails.iter().filter(|rail| rail.active)
    }

    /// Whether a card with an active rail has the same PCI ids as `function`, which is one of `all`.
    pub fn has_rail_like(&self, function: &Function, all: &[Function]) -> bool {
        let mut like = all.iter().filter(|it| (it.vendor, it.id) == (function.vendor, function.id));
        like.any(|it| self.usable().any(|device| device.pci_address() == Some(&it.address)))
    }

    /// What `seen.json` remembers of a rail.
    pub fn record(&self, rail: &Rail) -> Option<&SeenRail> {
        self.seen.get(&rail.device)?.rails.get(&rail.port)
    }
}

/// The RDMA devices. If `gap` is set, a device, a port or a needed attribute may be missing.
pub type Devices = Partial<Vec<Device>>;

impl Devices {
    pub fn named(&self, name: &str) -> Option<&Device> {
        self.iter().find(|device| device.name() == name)
    }

    /// Every port, whether it is a rail or not.
    pub fn ports(&self) -> impl Iterator<Item = (&Device, &devices::Port)> {
        self.iter().flat_map(|device| device.sysfs.ports.iter().map(move |port| (device, port)))
    }

    pub fn port(&self, device: &str, number: u32) -> Option<(&Device, &devices::Port)> {
        let device = self.named(device)?;
        Some((device, device.sysfs.ports.iter().find(|port| port.number == number)?))
    }

    /// Whether `device` is a virtual function whose physical function cannot do RDMA itself, as in
    /// switchdev mode: Linux's drivers/infiniband/hw/mlx5/ib_rep.c.
    pub fn is_above_switch(&self, device: &Device) -> bool {
        let physical = device.sysfs.pci.as_ref().and_then(|pci| pci.physical_function.as_deref());
        physical.is_some() && self.iter().any(|it| it.pci_address() == physical && it.lacks_roce(1))
    }
}

/// Whether an InfiniBand port has a link, but no subnet manager has activated it.
pub fn awaits_manager(port: &devices::Port) -> bool {
    port.is_infiniband() && matches!(port.state.as_deref(), Some("init" | "armed"))
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Library {
    Nccl,
    #[default]
    Ucx,
}

/// The NCCL and UCX settings: those in the site's files or, inside a job, all that the job reads.
#[derive(Clone, Debug, Default)]
pub struct LibraryFiles {
    pub nccl: Vec<Line>,
    /// Whether `nccl` holds the settings of NCCL or of RCCL.
    pub flavour: Flavour,
    pub ucx: Vec<Line>,
    /// The version of the host's UCX. If it is unknown, UCX is assumed to be the newest.
    pub ucx_version: Option<Version>,
    /// Inside a job, the library that the job uses. The other library's settings are left empty.
    pub job_library: Option<Library>,
}

/// The PCIe bridges whose ACS redirect sends traffic between a card and its GPU via the processor.
#[derive(Clone, Debug)]
pub struct Redirect {
    pub gpu: String,
    pub bridges: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Device {
    pub sysfs: devices::Device,
    /// The kernel's number for the device, by which libibverbs orders its list. Only a job reads it.
    pub kernel_index: Option<u32>,
    /// Not read for a device that manages an NVLink switch, or a virtual function meant for a VM.
    pub wiring: Wiring,
    /// The PCIe links above the card's own link, up to the processor.
    pub upper_links: Vec<pcie::Link>,
    /// On Omni-Path, the file mode of the device's `/dev/hfi1_N`.
    pub psm_node: Option<Result<u32, Fault>>,
    pub redirect: Option<Redirect>,
    /// Whether the ACS settings of a bridge on the way to the GPU could not be read. Only root can.
    pub has_unread_bridge: bool,
    /// Whether the device manages an NVLink switch, and so carries no jobs.
    pub management: bool,
    /// Why it is unknown whether jobs use this device. A device in doubt cannot fail the node.
    pub doubt: Option<Fault>,
    /// Whether the device has an active rail.
    pub usable: bool,
    pub access: Access,
    pub caps: Caps,
    pub in_use: Counts,
    /// The few processes that hold the most objects, largest first.
    pub holders: Vec<Holder>,
    pub holding: Holding,
}

/// Who uses a device. The later the variant, the more a trial must avoid disturbing that user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holding {
    /// Nobody, or only the system's services, such as a subnet manager or a file system.
    Idle,
    #[default]
    Unknown,
    /// A process that may be a job started by hand, or a daemon that holds the device for good.
    Unscheduled,
    /// A scheduler's job.
    Job,
}

impl Device {
    pub fn name(&self) -> &str {
        &self.sysfs.name
    }

    pub fn pci_address(&self) -> Option<&str> {
        self.sysfs.pci.as_ref().map(|pci| pci.address.as_str())
    }

    /// Whether it is a virtual function or a subfunction.
    pub const fn is_virtual(&self) -> bool {
        self.sysfs.virtual_function || self.wiring.subfunction
    }

    pub fn port_wiring(&self, number: u32) -> Option<&PortWiring> {
        self.wiring.ports.get(&number)
    }

    /// Whether the port has only raw Ethernet queues, as with RoCE off or in switchdev mode.
    pub fn lacks_roce(&self, number: u32) -> bool {
        self.port_wiring(number).is_some_and(|port| port.raw_only)
    }

    /// The most objects of a kind, such as `qp`, that the device says it can hold.
    pub fn cap(&self, kind: &str) -> Option<u64> {
        self.caps.get(&format!("max_{kind}")).copied()
    }

    /// mlx5 lets programs make objects through DEVX, which the kernel does not count.
    pub fn counts_are_lower_bounds(&self) -> bool {
        self.is_mlx5()
    }

    pub fn is_mlx5(&self) -> bool {
        self.sysfs.driver.as_deref().is_some_and(|driver| driver.starts_with("mlx5"))
    }
}

/// Whether and how a program can reach a device.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Access {
    /// sysfs is a saved copy, which says nothing of /dev.
    #[default]
    NotChecked,
    Unread(Fault),
    NoUverbs,
    /// sysfs shows the device, but it belongs to another network namespace.
    OtherNamespace,
    Through(Uverbs),
}

/// A process that holds RDMA objects.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub process: Process,
    pub scheduled: Option<Scheduled>,
    pub container: Option<Contained>,
    pub usage: Option<Usage>,
    /// Its objects by kind, summed over the devices.
    pub objects: Counts,
    /// How often its object count has risen since it last fell. Many rises suggest a leak.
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
        // An unknown limit is left out, so nothing warns that a job is close to it.
        let max_map_count = host.max_map_count.optional().unwrap_or_default().copied();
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

/// The latest trial results: one for each device and each set of limits (`Load`) tried on it.
#[derive(Clone, Debug, Default)]
pub struct Proof {
    pub trials: Vec<Trial>,
    /// By device: the attempts to take a QP to RTR, one for each path, ordered by port.
    pub attempts: BTreeMap<String, Vec<Attempt>>,
    /// Whether memory can be registered by dma-buf, for each device that has answered.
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

    /// The error of a port of the device on which no path takes a QP to RTR, if there is one.
    pub fn dead_port(&self, device: &str) -> Option<&Errno> {
        let mut ports = self.attempts_on(device).chunk_by(Attempt::shares_port);
        ports.find(|attempts| Attempt::none_works(attempts))?.first()?.refusal()
    }

    /// Whether each port of the device has been tried, and none has refused every path.
    pub fn connects(&self, device: &str) -> bool {
        let mut ports = self.attempts_on(device).chunk_by(Attempt::shares_port);
        ports.all(|port| port.iter().any(|it| it.result.is_some()))
            && self.dead_port(device).is_none()
    }

    pub fn under(&self, load: &Load, device: &str) -> Option<&Trial> {
        self.trials.iter().find(|trial| trial.device == device && trial.load == *load)
    }

    /// The trial that no job's limit restricted, which shows what the device itself can do.
    pub fn of_device(&self, device: &str) -> Option<&Trial> {
        self.trials.iter().find(|trial| trial.unhindered && trial.device == device)
    }
}
