//! Everything that one cycle read. Prediction and diagnosis are pure functions of it.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use rdma_health_probes::access::Uverbs;
use rdma_health_probes::cgroup::RdmaLimit;
use rdma_health_probes::holders::{SchedulerJob, Usage};
use rdma_health_probes::host::Host;
use rdma_health_probes::kernel_log::Refusal;
use rdma_health_probes::netlink::Counts;
use rdma_health_probes::packages::Packages;
use rdma_health_probes::processes::Process;
use rdma_health_probes::sge::ExecdParams;
use rdma_health_probes::slurm_conf::SlurmConf;
use rdma_health_probes::start_script::Ulimit;
use rdma_health_probes::systemctl::LoadedUnit;
use rdma_health_probes::unit_files::{LimitSetting, UnitFiles};
use rdma_health_probes::verbs::{Caps, Failure, Load, Outcome};
use rdma_health_probes::{Fault, Reading, devices, pam, sshd};
use serde::{Deserialize, Serialize};

use crate::launchers::{slurm, ssh};
use crate::model::report::{Bounds, Holder, Limits, Source};

/// An `Option<Reading>` is `None` where there was no reason to read.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub collected_at: Option<SystemTime>,
    pub host: Host,
    pub packages: Packages,
    pub sources: Vec<Source>,

    /// Why the daemons could not be looked for.
    pub processes_fault: Option<Fault>,
    pub init: Option<Process>,
    pub systemd: Systemd,
    /// Those of which there is any trace.
    pub launchers: Vec<Launcher>,
    pub sshd: Option<Reading<sshd::Settings>>,
    pub sshd_pam: Option<Reading<pam::Stack>>,
    pub slurm_conf: Option<Reading<SlurmConf>>,
    pub slurm_pam: Option<Reading<pam::Stack>>,
    pub sge_installed: bool,
    pub execd_params: Option<Reading<ExecdParams>>,
    /// Users' shells, on a submit host.
    pub shells: Vec<Process>,
    /// What the system's profiles may do to them.
    pub profile_ulimits: Vec<Ulimit>,

    pub devices: Vec<Device>,
    /// Those that the configuration leaves out.
    pub left_out: Vec<String>,
    /// Why `devices` may lack some.
    pub devices_fault: Option<Fault>,
    /// What jobs could use at some time since boot, by device.
    pub seen: BTreeMap<String, SeenDevice>,
    pub namespaces_exclusive: bool,
    pub refusals: Vec<Refusal>,
    pub jobs: Vec<Job>,
    pub user_names: BTreeMap<u32, String>,

    pub trials: Vec<Trial>,
    /// Why there are no trials at all.
    pub trials_off: Option<&'static str>,
    /// The limits of our own control group, which bind the trials.
    pub own_cgroup_limits: Vec<RdmaLimit>,
}

impl Facts {
    pub fn launcher(&self, name: &str) -> Option<&Launcher> {
        self.launchers.iter().find(|launcher| launcher.name == name)
    }

    /// Whether there is one, readable or not.
    pub fn has_slurm_conf(&self) -> bool {
        self.slurm_conf.as_ref().is_some_and(|conf| !conf.as_ref().is_err_and(Fault::is_absent))
    }

    /// Whether its jobs get a control group outside that of its unit.
    pub fn moves_jobs(&self, launcher: &str) -> bool {
        match launcher {
            ssh::NAME => self.sshd_pam.iter().flatten().any(|stack| stack.systemd),
            slurm::NAME => self.slurm_conf.iter().flatten().any(|conf| conf.job_cgroups),
            _ => false,
        }
    }

    pub fn usable_devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| device.usable)
    }

    pub fn trial(&self, load: &Load, device: &str) -> Option<&Trial> {
        self.trials.iter().find(|trial| trial.device == device && trial.load == *load)
    }

    /// The trial that no limit of a job held back: what the device itself can give.
    pub fn device_trial(&self, device: &str) -> Option<&Trial> {
        self.trials.iter().find(|trial| trial.unhindered && trial.device == device)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Systemd {
    /// Of the running manager.
    pub defaults: Limits,
    /// In system.conf and its drop-ins.
    pub default_settings: Vec<LimitSetting>,
    pub units: BTreeMap<String, Unit>,
    /// Why the manager or a file could not be read.
    pub fault: Option<Fault>,
}

#[derive(Clone, Debug, Default)]
pub struct Unit {
    pub files: Option<UnitFiles>,
    pub loaded: Option<LoadedUnit>,
}

#[derive(Clone, Debug, Default)]
pub struct Launcher {
    pub name: String,
    pub daemons: Vec<Daemon>,
    /// The service that would start it.
    pub unit: Option<String>,
    /// Whether it starts at boot or on a connection.
    pub enabled: bool,
    /// Those on the path of its jobs.
    pub cgroup_limits: Vec<RdmaLimit>,
}

impl Launcher {
    pub fn is_in_use(&self) -> bool {
        self.enabled || !self.daemons.is_empty()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Daemon {
    pub process: Process,
    /// `None` if it was started by hand.
    pub unit: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Device {
    pub sysfs: devices::Device,
    pub management: bool,
    pub usable: bool,
    pub access: Access,
    pub caps: Caps,
    pub in_use: Counts,
    /// Those with the most objects first.
    pub holders: Vec<Holder>,
    /// Whether jobs hold it, as against system services; `None` if that cannot be told.
    pub held: Option<bool>,
}

impl Device {
    pub fn name(&self) -> &str {
        &self.sysfs.name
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

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Access {
    #[default]
    NotChecked,
    NoUverbs,
    /// sysfs shows it, but it belongs to another network namespace.
    OtherNamespace,
    Through(Uverbs),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SeenDevice {
    pub node_guid: Option<String>,
    pub pci_address: Option<String>,
    /// The ports that were active, and whether each is InfiniBand.
    pub ports: BTreeMap<u32, bool>,
}

#[derive(Clone, Debug, Default)]
pub struct Job {
    pub process: Process,
    pub scheduled: Option<SchedulerJob>,
    pub usage: Option<Usage>,
    /// Summed over the devices.
    pub objects: Counts,
    /// How often its objects have grown in number without once shrinking.
    pub rises: u32,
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
        let all = [
            ("memlock", *pinned_bytes, finite(limits.memlock).filter(|_| !ipc_lock)),
            ("nofile", self.usage.map(|usage| usage.open_files), finite(limits.nofile)),
            ("max_map_count", self.usage.map(|usage| usage.mappings), host.max_map_count),
        ];
        all.into_iter().filter_map(|(resource, amount, limit)| {
            Some(Use { resource, amount: amount?, limit: limit? })
        })
    }
}

#[derive(Clone, Debug)]
pub struct Trial {
    pub load: Load,
    /// Whether this load is the one that stands for the device itself.
    pub unhindered: bool,
    pub device: String,
    pub outcome: Outcome,
    pub age: Duration,
    /// Whether a failure is to be believed: in the daemon, once it has repeated.
    pub confirmed: bool,
    /// Whether no job held the device at the time.
    pub idle: bool,
}

impl Trial {
    pub fn failure(&self) -> Option<&Failure> {
        match &self.outcome {
            Outcome::Finished { failure, .. } => failure.as_ref(),
            _ => None,
        }
    }

    pub fn passed(&self) -> bool {
        matches!(self.outcome, Outcome::Finished { failure: None, .. })
    }
}
