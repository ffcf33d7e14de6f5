//! Tests the rules on a made-up node, whose files are read like those of a real host. Trials, verbs
//! objects and running jobs cannot be faked by files, so they are put into the observation
//! afterwards.

mod arp;
mod containers;
mod every_code;
mod faults;
mod measured_job;
mod resume;
mod setup;
mod trials;

use std::time::Duration;

use rdma_health_probes::access::{self, Uverbs};
use rdma_health_probes::cgroup::RdmaLimit;
use rdma_health_probes::processes::Process;
use rdma_health_probes::verbs::Step;
use rdma_health_probes::{Root, Roots};

use super::evaluate::{Judgement, Question, evaluate};
use crate::config::Config;
use crate::node::collect::{CycleOptions, Observer};
use crate::node::facts::marks::Marks;
use crate::node::facts::reading::Reading;
use crate::node::facts::seen::SeenRail;
use crate::node::facts::trial::{Errno, Failure, Outcome, Trial};
use crate::node::facts::{Access, Device, Holding, Job, Scheduled};
use crate::node::launchers::predict::{self, Node};
use crate::node::launchers::{self, Observation};
use crate::report::rail::Rail;
use crate::report::{Bounds, Limit, Limits, Severity};

type Files<'a> = &'a [(&'a str, &'a str)];

const NO_LIMIT: &str = "Max locked memory unlimited unlimited bytes\nMax open files 4096 4096 files\n\
                        Max address space 18446744073709551615 18446744073709551615 bytes\n";
const SLURMD_LIMITS: &str = "/proc/812/limits";
const SLURMD_UNIT: &str = "/lib/systemd/system/slurmd.service";
const LIMITS_CONF: &str = "/etc/security/limits.conf";
/// Giving this as a file's text removes the file.
const NO_FILE: &str = "\0";

/// The files of a Slurm node with unlimited memlock and two HCAs.
const NODE: Files = &[
    ("/proc/sys/kernel/hostname", "n004\n"),
    ("/proc/uptime", "86400.00 1.00\n"),
    ("/proc/meminfo", "MemTotal: 268435456 kB\n"),
    ("/etc/os-release", "ID=debian\nVERSION_ID=13\n"),
    ("/etc/passwd", "alice:x:1000:1000::/:/bin/sh\n"),
    ("/proc/700/status", "PPid:\t1\nUid:\t0\n"),
    ("/proc/700/comm", "sshd\n"),
    ("/proc/700/limits", NO_LIMIT),
    ("/etc/ssh/sshd_config", "UsePAM yes\n"),
    ("/etc/pam.d/sshd", "session required pam_limits.so\n"),
    ("/proc/812/status", "PPid:\t1\nUid:\t0\n"),
    ("/proc/812/comm", "slurmd\n"),
    ("/proc/812/cgroup", "0::/system.slice/slurmd.service\n"),
    (SLURMD_LIMITS, NO_LIMIT),
    (SLURMD_UNIT, "[Service]\nLimitMEMLOCK=infinity\n"),
    ("/etc/slurm/slurm.conf", "ClusterName=alpha\n"),
    ("/sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n"),
    ("/sys/class/infiniband/mlx5_0/ports/1/link_layer", "InfiniBand\n"),
    ("/sys/class/infiniband/mlx5_1/ports/1/state", "4: ACTIVE\n"),
    ("/sys/class/infiniband/mlx5_1/ports/1/link_layer", "InfiniBand\n"),
];

fn observe(files: Files, config: &Config) -> Observation {
    let root = tempfile::tempdir().unwrap();
    std::fs::create_dir(root.path().join("proc")).unwrap();
    for (name, text) in files {
        let path = root.path().join(&name[1..]);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        if *text == NO_FILE { std::fs::remove_file(path) } else { std::fs::write(path, text) }
            .unwrap();
    }
    let (procfs, sysfs) = (root.path().join("proc"), root.path().join("sys"));
    let roots = Roots { rootfs: Root::new(root.path()), procfs, sysfs };
    Observer::new(config, roots, None).observe(CycleOptions {
        config,
        fresh: true,
        announced: false,
        named: None,
    })
}

/// A host with nothing on it.
pub fn bare_host() -> Observation {
    observe(&[], &Config::default())
}

/// A node with the rails mlx5_0 and mlx5_1, on which only a blame can be wrong.
pub struct HealthyNode(Rig);

impl HealthyNode {
    pub fn new() -> Self {
        Self(Rig::healthy())
    }

    pub fn judge(&mut self, marks: &Marks, drained_for: Option<&str>) -> Judgement {
        self.0.observation.facts.marks.known = marks.clone();
        self.0.ask(None, drained_for)
    }
}

struct Rig {
    config: Config,
    observation: Observation,
}

impl Rig {
    /// [`NODE`] with these files in place of its own, on which every trial has passed.
    fn new(files: Files, config: &str) -> Self {
        let config = launchers::parse_config(config);
        let mut observation = observe(&[NODE, files].concat(), &config);
        let loads = predict::loads(&Node::new(&observation, &config), &Default::default(), None);
        let facts = &mut observation.facts;
        for device in facts.hardware.devices.iter_mut() {
            let node = Ok(access::Node { mode: 0o666, uid: 0, gid: 0, has_acl: false });
            device.access = Access::Through(Uverbs { path: "/dev/x".into(), numbers: None, node });
            (device.holding, device.sysfs.driver) = (Holding::Idle, Some("mlx5_core".into()));
            facts.proof.trials.extend(loads.iter().filter(|_| device.usable).map(|&load| Trial {
                load,
                unhindered: load == loads[0],
                device: device.name().into(),
                outcome: Outcome::Finished { failure: None, pinned_bytes: 0 },
                age: Duration::ZERO,
                confirmed: true,
                idle: true,
            }));
        }
        Self { config, observation }
    }

    fn healthy() -> Self {
        Self::new(&[], "")
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// The second device, which is the one that tests break.
    fn device(&mut self) -> &mut Device {
        &mut self.observation.facts.hardware.devices[1]
    }

    fn rail(&mut self) -> &mut Rail {
        self.observation.facts.hardware.rails.last_mut().unwrap()
    }

    fn record(&mut self) -> &mut SeenRail {
        self.observation.facts.hardware.seen.get_mut("mlx5_1").unwrap().rails.get_mut(&1).unwrap()
    }

    /// The last trial on the second device.
    fn trial(&mut self) -> &mut Trial {
        self.observation.facts.proof.trials.last_mut().unwrap()
    }

    fn untried(&mut self) {
        self.observation.facts.proof.trials.pop();
    }

    fn refuse(&mut self, step: Step, errno: Errno) {
        self.trial().outcome =
            Outcome::Finished { failure: Some(Failure { step, errno }), pinned_bytes: 0 };
    }

    fn fill(&mut self, qps: u64) {
        self.device().caps.insert("max_qp".into(), 1000);
        self.device().in_use.insert("qp".into(), qps);
    }

    fn limit_cgroup(&mut self, max: u64, current: u64) {
        let (file, device, key) = ("rdma.max".into(), "mlx5_1".into(), "hca_object".into());
        let limits = vec![RdmaLimit { file, device, key, max, current }];
        self.observation.launchers[0].cgroup_limits = Reading::Value(limits);
    }

    fn run_job(&mut self, memlock: Limit) -> &mut Job {
        let limits = Limits { memlock: Bounds::both(memlock), ..Limits::default() };
        let process = Process { pid: 4242, uid: 1000, limits, ..Process::default() };
        let scheduled = Some(Scheduled { launcher: "slurm".into(), id: Some("42".into()) });
        self.observation.facts.jobs.known = vec![Job { process, scheduled, ..Job::default() }];
        &mut self.observation.facts.jobs[0]
    }

    fn ask(&self, launcher: Option<&str>, drained_for: Option<&str>) -> Judgement {
        let (launcher, drained_for) = (launcher.map(Into::into), drained_for.map(Into::into));
        evaluate(
            &self.observation,
            &self.config,
            &Question { launcher, drained_for, ..Question::default() },
        )
    }

    /// The status that Slurm's prolog would get, followed by the code and scope of each finding
    /// that is more than information.
    fn verdict(&self) -> String {
        let Judgement { report, verdict, .. } = self.ask(Some("slurm"), None);
        let grave =
            report.findings.iter().filter(|it| it.severity != Severity::Info || it.leaves_unknown);
        let status = if verdict.drains { "drain".into() } else { verdict.status.to_string() };
        grave.fold(status, |text, it| format!("{text}, {} {}", it.code, it.scope))
    }
}

fn verdict(change: impl FnOnce(&mut Rig)) -> String {
    Rig::healthy().with(change).verdict()
}
