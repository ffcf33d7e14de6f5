//! One cycle: observe, then prove. All of the daemon's reading of the host starts here.

mod background;
mod cache;
mod census;
mod daemons;
mod devices;
mod directory;
mod guard;
mod history;
mod prover;
mod settings;
mod units;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use rdma_health_probes::child::Runner;
use rdma_health_probes::{Root, Roots, host, start_script};

use crate::commands::cli::Failure;
use crate::config::Config;
use crate::judge::verdict::Question;
use crate::launchers::predict::Node;
use crate::model::facts::Facts;
use crate::model::report::Role;
pub use directory::Directory;
use guard::Guard;

#[derive(Debug, clap::Args)]
pub struct PathArgs {
    /// Where the host's / is
    #[arg(long = "path.rootfs", value_name = "DIRECTORY", default_value = "/")]
    rootfs: PathBuf,
    /// Where the host's /proc is
    #[arg(long = "path.procfs", value_name = "DIRECTORY", default_value = "/proc")]
    procfs: PathBuf,
    /// Where the host's /sys is; with a copy, trials and access checks are skipped
    #[arg(long = "path.sysfs", value_name = "DIRECTORY", default_value = "/sys")]
    sysfs: PathBuf,
}

impl PathArgs {
    pub fn roots(&self) -> Result<Roots, Failure> {
        let directory = |option: &str, path: &PathBuf| {
            let found = path.read_dir().and_then(|_| path.canonicalize());
            found.map_err(|error| {
                Failure::Usage(format!("--path.{option}: {}: {error}", path.display()))
            })
        };
        Ok(Roots {
            rootfs: Root::new(directory("rootfs", &self.rootfs)?),
            procfs: directory("procfs", &self.procfs)?,
            sysfs: directory("sysfs", &self.sysfs)?,
        })
    }
}

/// When the cycle last made progress, by a clock that nobody sets.
#[derive(Clone)]
pub struct Heartbeat(Arc<Mutex<Instant>>);

impl Default for Heartbeat {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }
}

impl Heartbeat {
    pub fn beat(&self) {
        *self.0.lock() = Instant::now();
    }

    pub fn age(&self) -> Duration {
        self.0.lock().elapsed()
    }
}

pub enum Mode {
    Daemon {
        heartbeat: Heartbeat,
    },
    /// Trials are for the job that is asked about, and one failure is believed.
    Once(Question),
}

/// What the parts of a cycle share.
struct Cycle<'a> {
    config: &'a Arc<Config>,
    guard: &'a mut Guard,
    facts: Facts,
    /// Whether to forget what is kept from earlier cycles.
    fresh: bool,
    /// The question of `check`; `None` in the daemon.
    once: Option<&'a Question>,
    sysfs_is_live: bool,
}

pub struct Collector {
    config: Arc<Config>,
    once: Option<Question>,
    guard: Guard,
    /// Shells matter on a submit host alone, which is known only after a cycle.
    may_submit: bool,
    units: units::Units,
    settings: settings::Settings,
    devices: devices::Devices,
    history: history::History,
    census: census::Census,
    prover: prover::Prover,
    names: (directory::Names, Runner),
}

/// A helper command is ended a little before the read that waits for it is given up.
fn helper_runner(config: &Config) -> Runner {
    Runner::new(config.source_timeout.mul_f64(0.9))
}

impl Collector {
    pub fn new(config: Arc<Config>, roots: Roots, mode: Mode) -> Self {
        let (heartbeat, once) = match mode {
            Mode::Daemon { heartbeat } => (heartbeat, None),
            Mode::Once(question) => (Heartbeat::default(), Some(question)),
        };
        Self {
            history: history::History::new(once.is_some(), roots.sysfs_is_live()),
            guard: Guard::new(roots, config.source_timeout, heartbeat),
            once,
            may_submit: true,
            units: units::Units::new(&config),
            settings: settings::Settings::new(&config),
            devices: devices::Devices::default(),
            census: census::Census::default(),
            prover: prover::Prover::new(&config),
            names: (directory::Names::default(), helper_runner(&config)),
            config,
        }
    }

    /// Keeps the devices seen, the reads that are stuck and the results of trials.
    pub fn reconfigure(&mut self, config: Arc<Config>) {
        self.guard.set_timeout(config.source_timeout);
        self.prover.reconfigure(&self.config, &config);
        // Its cached answers depend on the configuration.
        self.settings = settings::Settings::new(&config);
        if config.source_timeout != self.config.source_timeout {
            self.units = units::Units::new(&config);
            self.names.1 = helper_runner(&config);
        }
        self.may_submit = true;
        self.config = config;
    }

    pub fn directory(&self) -> Arc<Directory> {
        Directory::new(&self.guard.roots, &self.config).into()
    }

    pub fn collect(&mut self, fresh: bool) -> Facts {
        let mut cycle = Cycle {
            config: &self.config,
            sysfs_is_live: self.guard.roots.sysfs_is_live(),
            guard: &mut self.guard,
            facts: Facts::default(),
            fresh,
            once: self.once.as_ref(),
        };
        cycle.facts.host =
            cycle.guard.read("host", |roots| Ok(host::read(roots))).unwrap_or_default();
        daemons::find(&mut cycle, self.may_submit);
        self.units.read(&mut cycle);
        self.settings.read(&mut cycle);
        self.may_submit = Node::new(&cycle.facts, cycle.config).is(Role::Submit);
        if self.may_submit {
            let found =
                cycle.guard.read("profiles", |roots| start_script::in_profiles(&roots.rootfs));
            cycle.facts.profile_ulimits = found.unwrap_or_default();
        }
        self.devices.read(&mut cycle);
        self.history.update(&mut cycle);
        self.census.take(&mut cycle);
        devices::read_cgroups(&mut cycle);
        self.prover.prove(&mut cycle);

        let mut facts = cycle.facts;
        let daemons = facts.launchers.iter().flat_map(|it| &it.daemons).map(|it| &it.process);
        let owned =
            daemons.filter(|it| it.uid != 0).chain(facts.jobs.iter().map(|job| &job.process));
        let required = Node::new(&facts, &self.config).required_memlock;
        let low_shells = facts.shells.iter().filter(|it| it.limits.memlock.is_below(required));
        let mut uids: Vec<u32> = owned.chain(low_shells).map(|process| process.uid).collect();
        uids.sort_unstable();
        uids.dedup();
        facts.user_names = self.names.0.of(&mut self.guard, &self.names.1, &uids);
        facts.sources = self.guard.take_sources();
        facts.collected_at = Some(SystemTime::now());
        facts
    }
}
