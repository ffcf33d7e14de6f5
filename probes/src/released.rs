//! Released items that the daemon has outgrown, kept for programs that were written against them.
//!
//! Each answers with a default where a read fails, or has a field for one launcher. Every module
//! here is re-exported by the one of its name, which also has what replaces it.

pub mod host {
    use crate::{Roots, host};

    #[derive(Clone, Debug, Default)]
    pub struct Host {
        pub name: String,
        pub uptime_seconds: Option<f64>,
        pub memory_bytes: Option<u64>,
        pub nr_open: Option<u64>,
        pub max_map_count: Option<u64>,
        pub nvidia_gpu: bool,
        pub peer_memory: bool,
    }

    /// The host's short name, or else that of the machine that this runs on.
    pub fn name(roots: &Roots) -> String {
        host::short_name(roots).unwrap_or_else(|_| {
            let own = rustix::system::uname().nodename().to_string_lossy().into_owned();
            own.split('.').next().unwrap_or_default().into()
        })
    }

    pub fn read(roots: &Roots) -> Host {
        Host {
            name: name(roots),
            uptime_seconds: host::uptime_seconds(roots).ok(),
            memory_bytes: host::memory_bytes(roots).ok(),
            nr_open: host::nr_open(roots).ok(),
            max_map_count: host::max_map_count(roots).ok(),
            nvidia_gpu: host::has_nvidia_gpu(roots) == Ok(true),
            peer_memory: host::has_peer_memory(roots) == Ok(true),
        }
    }
}

pub mod packages {
    use std::time::SystemTime;

    use crate::Root;
    use crate::child::Runner;
    use crate::packages::{self, Version};

    #[derive(Clone, Copy, Debug, Default, PartialEq)]
    pub struct Packages {
        /// Whether PAM carries Debian's patches.
        pub debian: bool,
        pub pam: Option<Version>,
        pub slurm: Option<Version>,
    }

    /// Changes when [`read`] would.
    pub fn stamp(root: &Root) -> Option<SystemTime> {
        packages::changed_at(root).ok()
    }

    pub fn read(root: &Root) -> Packages {
        let pam = packages::pam_build(root).ok();
        Packages {
            debian: pam.is_some_and(|pam| pam.debian),
            pam: pam.and_then(|pam| pam.version),
            slurm: packages::installed(root, "slurmd").ok(),
        }
    }

    /// What `slurmd -V` says.
    pub fn slurmd_version(runner: &Runner) -> Option<Version> {
        packages::printed_version(runner, "slurmd").ok()
    }
}

pub mod unit_files {
    use crate::start_script::Ulimit;
    use crate::unit_files::{self, LimitSetting};
    use crate::{Location, Reading, Root};

    #[derive(Clone, Debug, Default, PartialEq)]
    pub struct UnitFiles {
        pub settings: Vec<LimitSetting>,
        pub ulimits: Vec<Ulimit>,
        /// `SLURM_CONF` in the unit's environment.
        pub slurm_conf: Option<String>,
        pub private_devices: Option<Location>,
        pub closed_to_uverbs: Option<Location>,
        pub wanted: bool,
    }

    /// The file of a unit, or of its template.
    pub fn fragment(root: &Root, unit: &str) -> Option<String> {
        unit_files::find(root, unit).ok()
    }

    pub fn read_unit(root: &Root, unit: &str, fragment: &str) -> Reading<UnitFiles> {
        let service = unit_files::read_from(root, unit, fragment)?;
        Ok(UnitFiles {
            settings: service.settings,
            ulimits: service.script.map(|script| script.ulimits).unwrap_or_default(),
            slurm_conf: service.environment.ok().and_then(|mut all| all.remove("SLURM_CONF")),
            private_devices: service.private_devices,
            closed_to_uverbs: service.closed_to_uverbs,
            wanted: service.wanted,
        })
    }
}

pub mod holders {
    use std::path::Path;

    use crate::processes::{self, Process};

    #[derive(Clone, Debug, PartialEq)]
    pub struct SchedulerJob {
        /// `slurm` or `sge`.
        pub launcher: &'static str,
        pub id: String,
    }

    /// By its control group, or by the slurmstepd or sge_shepherd from which it descends.
    pub fn scheduler_job(procfs: &Path, process: &Process) -> Option<SchedulerJob> {
        if let Some(id) = &process.cgroup.slurm_job {
            return Some(SchedulerJob { launcher: "slurm", id: id.clone() });
        }
        let parent = |child: &Process| processes::read(procfs, child.parent);
        let ancestors = std::iter::successors(parent(process), parent);
        ancestors.take(32).filter(|ancestor| ancestor.uid == 0).find_map(|ancestor| {
            let (launcher, prefix) = match ancestor.name.as_str() {
                "slurmstepd" => ("slurm", "["),
                "sge_shepherd" => ("sge", "sge_shepherd-"),
                _ => return None,
            };
            Some(SchedulerJob { launcher, id: ancestor.number_after(prefix)?.into() })
        })
    }
}

pub mod processes {
    use std::path::Path;

    use crate::Reading;
    use crate::processes::{self, Process, Watcher};

    #[derive(Clone, Debug, Default)]
    pub struct Scan {
        pub init: Option<Process>,
        /// Those with a wanted name, by pid.
        pub named: Vec<Process>,
    }

    /// Finds processes by name, and leaves out those that cannot be read.
    pub fn scan(procfs: &Path, names: &[String]) -> Reading<Scan> {
        let named = Watcher::default().find(procfs, names)?.processes;
        Ok(Scan { init: read(procfs, 1), named })
    }

    /// The process that thread or process `id` belongs to, unless it has exited or cannot be read.
    pub fn read(procfs: &Path, id: u32) -> Option<Process> {
        processes::inspect(procfs, id).ok()
    }
}
