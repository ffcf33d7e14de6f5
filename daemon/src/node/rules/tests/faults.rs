//! Each read of a healthy and of a broken host fails, hangs or comes back cut short, in turn. No
//! healthy host may drain, no broken one may turn ok or be resumed, and no parser may panic.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rdma_health_probes::{Root, Roots};
use rustix::fs::{CWD, Mode, OFlags, mkfifoat};

use crate::config::Config;
use crate::node::collect::{CycleOptions, Observer};
use crate::node::launchers;
use crate::node::reader::Heartbeat;
use crate::node::rules::{Judgement, Question, evaluate};
use crate::report::{SourceState, Status};

const SEED: u64 = 10791;
/// The read timeout when a file is made to hang. It is so short that a merely slow read may time
/// out too, which must not cause a wrong verdict either.
const TIMEOUT_WITH_A_HANG: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
enum Spoil {
    /// Opening the path fails, and so does testing whether it exists.
    Unopenable,
    /// Reading the file fails.
    Unreadable,
    Hangs,
    CutTo(usize),
}

/// A made-up host. `files` maps paths to contents, and content that begins with `->` is a symlink.
#[derive(Clone)]
struct Host {
    files: BTreeMap<String, String>,
    config: &'static str,
    /// The launcher that the host's hook would ask about.
    launcher: &'static str,
}

impl Host {
    /// Debian 12 with one InfiniBand card, where logins have unlimited memlock.
    fn new() -> Self {
        Self { files: BTreeMap::new(), config: "", launcher: "ssh" }
            .file("/proc/sys/kernel/hostname", "n004\n")
            .file("/proc/uptime", "86400.00 1.00\n")
            .file("/proc/meminfo", "MemTotal: 268435456 kB\n")
            .file("/proc/sys/fs/nr_open", "1048576\n")
            .file("/sys/fs/cgroup/cgroup.controllers", "rdma\n")
            .file("/etc/os-release", "ID=debian\nVERSION_ID=12\n")
            .file("/var/lib/dpkg/status", "Package: libpam-modules\nVersion: 1.5.2-6\n")
            .file("/etc/passwd", "alice:x:1000:1000::/:/bin/sh\n")
            .file("/etc/systemd/system.conf", "[Manager]\nDefaultLimitMEMLOCK=8M\n")
            .process(1, "/sbin/systemd", "34359738368")
            .service(700, "/usr/sbin/sshd -D", "8388608", "ssh.service", "")
            .file("/etc/ssh/sshd_config", "Include sshd_config.d/*.conf\n")
            .file("/etc/ssh/sshd_config.d/pam.conf", "UsePAM yes\n")
            .file("/etc/pam.d/sshd", "@include common-session\n")
            .file("/etc/pam.d/common-session", "session required pam_limits.so\n")
            .logins("* - memlock unlimited")
            .device(0, "4: ACTIVE", "InfiniBand")
    }

    fn slurm(memlock: &str, settings: &str) -> Self {
        let host =
            Self::new().service(812, "/usr/sbin/slurmd -D", memlock, "slurmd.service", settings);
        Self { launcher: "slurm", ..host.file("/etc/slurm/slurm.conf", "Include more.conf\n") }
            .file("/etc/slurm/more.conf", "ClusterName=alpha\n")
    }

    fn good_slurm() -> Self {
        Self::slurm("unlimited", "LimitMEMLOCK=infinity")
    }

    fn stopped_slurm(settings: &str) -> Self {
        let wanted = "/etc/systemd/system/multi-user.target.wants/slurmd.service";
        let mut host =
            Self::slurm("0", settings).file(wanted, "->/lib/systemd/system/slurmd.service");
        host.files.retain(|name, _| !name.starts_with("/proc/812"));
        host
    }

    fn head() -> Self {
        Self { launcher: "slurm", ..Self::new() }
            .file("/opt/slurm/23.11/bin/sbatch", "\n")
            .file("/opt/slurm/23.11/etc/slurm.conf", "ClusterName=alpha\n")
            .file("/etc/profile.d/slurm.sh", "export PATH=/opt/slurm/23.11/bin:$PATH\n")
    }

    fn docker(default_memlock: i64) -> Self {
        let ulimits = format!(
            r#"{{"default-ulimits": {{"memlock": {{"Name": "memlock", "Soft": {default_memlock}, "Hard": -1}}}}}}"#
        );
        Self { launcher: "docker", config: "job_launchers = ['docker']", ..Self::new() }
            .service(900, "/usr/bin/containerd", "8388608", "containerd.service", "")
            .service(950, "/usr/bin/dockerd", "8388608", "docker.service", "")
            .file("/etc/docker/daemon.json", &ulimits)
    }

    /// A Kubernetes node with two containerd daemons. If `is_low`, the kubelet's has a low memlock
    /// limit and Docker's has none. Otherwise it is the other way round.
    fn kubernetes(is_low: bool) -> Self {
        let [own, dockers] = if is_low { ["65536", "unlimited"] } else { ["unlimited", "65536"] };
        Self { launcher: "kubernetes", config: "kubernetes.non_root_pods = true", ..Self::new() }
            .service(900, "/usr/bin/containerd", dockers, "containerd.service", "")
            .service(960, "/opt/containerd -c /opt/c.toml", own, "own.service", "")
            .service(990, "/opt/kubelet --config=/opt/k.yaml", "65536", "kubelet.service", "")
            .file("/opt/c.toml", "version = 2\ngrpc.address = '/run/own/containerd.sock'\n")
            .file("/opt/k.yaml", "containerRuntimeEndpoint: unix:///run/own/containerd.sock\n")
    }

    fn file(mut self, name: &str, text: &str) -> Self {
        self.files.insert(name.into(), text.into());
        self
    }

    fn configured(self, config: &'static str) -> Self {
        Self { config, ..self }
    }

    fn logins(self, lines: &str) -> Self {
        self.file("/etc/security/limits.d/site.conf", lines)
    }

    fn process(self, pid: u32, command: &str, memlock: &str) -> Self {
        let name = command.split(' ').next().unwrap().rsplit('/').next().unwrap();
        let limits = format!(
            "Max open files 4096 4096 files\nMax locked memory {memlock} {memlock} bytes\n"
        );
        self.file(&format!("/proc/{pid}/status"), "State:\tS\nPPid:\t1\nUid:\t0\t0\t0\t0\n")
            .file(&format!("/proc/{pid}/comm"), &format!("{name}\n"))
            .file(&format!("/proc/{pid}/cmdline"), &format!("{}\0", command.replace(' ', "\0")))
            .file(&format!("/proc/{pid}/stat"), &format!("{pid} ({name}) S{}\n", " 1".repeat(40)))
            .file(&format!("/proc/{pid}/limits"), &limits)
    }

    fn service(self, pid: u32, command: &str, memlock: &str, unit: &str, settings: &str) -> Self {
        self.process(pid, command, memlock)
            .file(&format!("/proc/{pid}/cgroup"), &format!("0::/system.slice/{unit}\n"))
            .file(&format!("/lib/systemd/system/{unit}"), "[Service]\n")
            .file(
                &format!("/etc/systemd/system/{unit}.d/site.conf"),
                &format!("[Service]\n{settings}\n"),
            )
    }

    fn device(self, number: u32, state: &str, link_layer: &str) -> Self {
        let (pci, class) = (
            format!("/sys/devices/0000:1{number}:00.0"),
            format!("/sys/class/infiniband/mlx5_{number}"),
        );
        self.file(&format!("{pci}/vendor"), "0x15b3\n")
            .file(&format!("{pci}/vpd"), "ConnectX")
            .file(&format!("{class}/device"), &format!("->../../../devices/0000:1{number}:00.0"))
            .file(&format!("{class}/node_type"), "1: CA\n")
            .file(&format!("{class}/fw_ver"), "28.39.1002\n")
            .file(&format!("{class}/ports/1/state"), &format!("{state}\n"))
            .file(&format!("{class}/ports/1/link_layer"), &format!("{link_layer}\n"))
            .file(&format!("{class}/ports/1/rate"), "400 Gb/sec (4X NDR)\n")
    }

    fn gid(self, gid: &str) -> Self {
        self.device(0, "4: ACTIVE", "Ethernet")
            .file("/sys/class/infiniband/mlx5_0/ports/1/gids/0", gid)
    }

    /// Three RoCE ports and a GPU. The last port has no address.
    fn gpu_node(nccl_conf: &str) -> Self {
        let mut host = Self::good_slurm().file("/sys/module/nvidia/version", "580\n");
        for number in 0..3 {
            let port = format!("/sys/class/infiniband/mlx5_{number}/ports/1");
            let start = if number < 2 {
                "0000:0000:0000:0000:0000:ffff"
            } else {
                "fe80:0000:0000:0000:0000:0000"
            };
            host = host
                .device(number, "4: ACTIVE", "Ethernet")
                .file(&format!("{port}/gids/0"), &format!("{start}:0a00:0004\n"))
                .file(&format!("{port}/gid_attrs/types/0"), "RoCE v2\n")
                .file(&format!("{port}/gid_attrs/ndevs/0"), "eth0\n");
        }
        host.file("/sys/class/net/eth0/mtu", "9000\n").file("/etc/nccl.conf", nccl_conf)
    }

    fn write(&self, root: &Path) {
        for (name, text) in &self.files {
            let path = root.join(&name[1..]);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match text.strip_prefix("->") {
                Some(target) => symlink(target, path).unwrap(),
                None => fs::write(path, text).unwrap(),
            }
        }
    }

    /// Every file and folder, with each way in which it can go wrong.
    fn spoils(&self, random: &mut fastrand::Rng) -> Vec<(PathBuf, Spoil)> {
        let mut paths: Vec<&Path> =
            self.files.keys().flat_map(|name| Path::new(&name[1..]).ancestors()).collect();
        paths.sort();
        paths.dedup();
        let mut spoils = Vec::new();
        for path in paths.into_iter().filter(|path| path.parent().is_some()) {
            let mut ways = vec![Spoil::Unopenable];
            if let Some(text) =
                self.files.get(&format!("/{}", path.display())).filter(|it| !it.starts_with("->"))
            {
                // Cut only within a record: a file cut between records would still look valid.
                let within =
                    (1..text.len()).filter(|&at| !b"\n\0".contains(&text.as_bytes()[at - 1]));
                let lengths = random.choice(Vec::from_iter(within)).into_iter().chain([0]);
                ways.extend(lengths.map(Spoil::CutTo).chain([Spoil::Unreadable, Spoil::Hangs]));
            }
            spoils.extend(ways.into_iter().map(|way| (path.to_owned(), way)));
        }
        spoils
    }
}

/// Makes `path` fail in the way that `spoil` says, runs `test`, and restores the path.
fn while_spoilt<T>(path: &Path, spoil: Spoil, test: impl FnOnce() -> T) -> T {
    let aside = tempfile::tempdir().unwrap();
    let whole = aside.path().join("whole");
    fs::rename(path, &whole).unwrap();
    match spoil {
        Spoil::Unopenable => symlink(path.file_name().unwrap(), path).unwrap(),
        Spoil::Unreadable => fs::create_dir(path).unwrap(),
        Spoil::Hangs => mkfifoat(CWD, path, Mode::RWXU).unwrap(),
        Spoil::CutTo(length) => fs::write(path, &fs::read(&whole).unwrap()[..length]).unwrap(),
    }
    let result = test();
    if matches!(spoil, Spoil::Hangs) {
        // Opening and closing the FIFO lets the stuck readers end. The open fails if there are
        // none.
        let _ =
            fs::File::options().write(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path);
    }
    fs::rename(path, aside.path().join("spoilt")).unwrap();
    fs::rename(whole, path).unwrap();
    result
}

struct Daemon {
    observer: Observer,
    config: Config,
    launcher: &'static str,
}

impl Daemon {
    fn start(host: &Host, root: &Path) -> Self {
        let config = launchers::parse_config(host.config);
        let roots =
            Roots { rootfs: Root::new(root), procfs: root.join("proc"), sysfs: root.join("sys") };
        Self {
            observer: Observer::new(&config, roots, Some(Heartbeat::default())),
            config,
            launcher: host.launcher,
        }
    }

    /// Three judgements: without a launcher, for the hook, and for a hook that has drained the
    /// host.
    fn cycle(&mut self, drained_for: &str) -> [Judgement; 3] {
        let mut observation = self.observer.observe(CycleOptions {
            config: &self.config,
            fresh: true,
            announced: false,
            named: None,
        });
        observation.sources = std::mem::take(&mut self.observer.reader.log.sources);
        let launcher = Some(self.launcher.to_owned());
        [(None, None), (launcher.clone(), None), (launcher, Some(drained_for.into()))].map(
            |(launcher, drained_for)| {
                evaluate(
                    &observation,
                    &self.config,
                    &Question { launcher, drained_for, ..Question::default() },
                )
            },
        )
    }
}

/// Returns each way in which the host gave a wrong answer.
fn wrong_answers(name: &str, host: &Host, is_broken: bool) -> Vec<String> {
    let root = tempfile::tempdir().unwrap();
    host.write(root.path());
    let [whole, hook, _] = Daemon::start(host, root.path()).cycle("");
    assert_eq!(whole.verdict.status == Status::Fail, is_broken, "{name}: {}", whole.verdict.line());
    let line = hook.verdict.line();
    let reason = line.split_once(' ').unwrap().1;

    let (mut wrong, mut noticed) = (Vec::new(), 0);
    for (path, spoil) in host.spoils(&mut fastrand::Rng::with_seed(SEED)) {
        let mut daemon = Daemon::start(host, root.path());
        if matches!(spoil, Spoil::Hangs) {
            daemon.config.source_timeout = TIMEOUT_WITH_A_HANG;
        }
        let mut answers =
            Vec::from(while_spoilt(&root.path().join(&path), spoil, || daemon.cycle(reason)));
        let sources = &answers[0].report.sources;
        noticed += usize::from(sources.iter().any(|source| source.state.is_fault()));
        let has_crashed = sources.iter().any(|source| source.state == SourceState::Crashed);
        // A kernel file that is cut short is malformed. A shortened configuration file is merely
        // another configuration, so any verdict may be right for it.
        if matches!(spoil, Spoil::CutTo(_)) && !path.starts_with("proc") && !path.starts_with("sys")
        {
            answers.clear();
        } else if !is_broken && path.starts_with("sys") && !matches!(spoil, Spoil::Hangs) {
            // Run a cycle with the file restored: state kept from the bad read must not fail the
            // node.
            answers.extend(daemon.cycle(reason));
        }
        let is_wrong = |(index, answer): &(usize, &Judgement)| match (is_broken, index) {
            (false, _) => answer.report.findings.iter().any(|finding| finding.fails_node()),
            (true, 2) => {
                hook.verdict.drains && matches!(answer.verdict.status, Status::Ok | Status::Warn)
            }
            (true, _) => answer.verdict.status == Status::Ok,
        };
        let answer = answers.iter().enumerate().find(is_wrong).map(|(_, it)| it.verdict.line());
        let answer = answer.or(has_crashed.then(|| "a panic".into()));
        wrong.extend(answer.map(|it| format!("{name}, {} {spoil:?}: {it}", path.display())));
    }
    assert!(noticed > host.files.len(), "{name}: only {noticed} faults were noticed");
    wrong
}

/// Most of the time goes on waiting for hung reads, so the hosts are tried side by side.
fn assert_right(hosts: &[(&str, Host)], are_broken: bool) {
    let wrong: Vec<String> = std::thread::scope(|scope| {
        let start = |(name, host)| scope.spawn(move || wrong_answers(name, host, are_broken));
        let threads: Vec<_> = hosts.iter().map(|(name, host)| (*name, host)).map(start).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

const LOW_LOGINS: &str = "* - memlock 64";
const DOWN: &str = "1: DOWN";
const SCRIPT: &str =
    "LimitMEMLOCK=1G\nEnvironmentFile=/etc/default/slurmd\nExecStart=/etc/init.d/slurmd start";
const TWO_FAST_PORTS: &str =
    "[[class]]\nname = 'gpu'\nhosts = 'n004'\nactive_ports = 2\nrate_gbps = 400";
const TWO_LISTED_RAILS: &str =
    "[[class]]\nname = 'gpu'\nhosts = 'n004'\nrails = ['mlx5_0', 'mlx5_1']";
const RDMA_MAX: &str = "/sys/fs/cgroup/system.slice/rdma.max";

fn with_script(ulimit: &str) -> Host {
    Host::stopped_slurm(SCRIPT)
        .file("/etc/default/slurmd", "SLURM_CONF=/etc/slurm/more.conf\n")
        .file("/etc/init.d/slurmd", &format!("#!/bin/sh\nulimit -l {ulimit}\n"))
}

#[test]
fn no_fault_of_a_read_drains_a_healthy_host() {
    let by_class = "[[class]]\nname = 'small'\nhosts = 'n004'\nrequired_memlock = '1MiB'";
    let nvswitch = Host::slurm("67108864", "LimitMEMLOCK=64M").device(1, "4: ACTIVE", "InfiniBand");
    let hosts = [
        ("stock logins", Host::new().logins("")),
        ("a range for people", Host::new().logins("* - memlock 64\n1000: - memlock unlimited\n")),
        (
            "a node with low logins",
            Host::good_slurm().logins(LOW_LOGINS).device(1, DOWN, "InfiniBand"),
        ),
        ("a stopped slurmd", with_script("unlimited").logins(LOW_LOGINS)),
        ("a class with modest needs", Host::slurm("8388608", "").configured(by_class)),
        (
            "a class of two ports",
            Host::good_slurm().device(1, "4: ACTIVE", "InfiniBand").configured(TWO_FAST_PORTS),
        ),
        (
            "a switch's function",
            nvswitch
                .file("/sys/devices/0000:11:00.0/vpd", "\u{fffd}ConnectX-7 SMDL=SW_MNG RV")
                .logins(""),
        ),
        (
            "RoCE",
            Host::good_slurm().gid("0000:0000:0000:0000:0000:ffff:0a00:0004\n").device(
                1,
                "2: INIT",
                "InfiniBand",
            ),
        ),
        (
            "a booting node",
            Host::good_slurm().device(0, DOWN, "InfiniBand").file("/proc/uptime", "20.00 1.00\n"),
        ),
        (
            "rails in one subnet",
            super::arp::files(&super::arp::strict()).iter().fold(
                Host::good_slurm().device(1, "4: ACTIVE", "Ethernet"),
                |host, (name, text)| host.file(name, text),
            ),
        ),
        ("an uncabled head", Host::head().device(0, DOWN, "InfiniBand")),
        ("Docker", Host::docker(-1)),
        ("Kubernetes", Host::kubernetes(false)),
        ("a spare port that the class leaves out", Host::gpu_node("").configured(TWO_LISTED_RAILS)),
        ("a spare port that NCCL leaves out", Host::gpu_node("NCCL_IB_HCA=^mlx5_2\n")),
    ];
    assert_right(&hosts, false);
}

#[test]
fn no_fault_of_a_read_passes_or_resumes_a_broken_host() {
    let slow = Host::good_slurm().device(1, "4: ACTIVE", "InfiniBand").configured(TWO_FAST_PORTS);
    let denied = Host::good_slurm().file("/etc/slurm/more.conf", "UsePAM=1\n");
    let hosts = [
        ("low logins", Host::new().logins(LOW_LOGINS)),
        ("a low slurmd", Host::slurm("65536", "LimitMEMLOCK=64K")),
        ("a low start script", with_script("64")),
        (
            "a closed cgroup",
            Host::good_slurm().file(RDMA_MAX, "mlx5_0 hca_handle=0 hca_object=max \n"),
        ),
        ("a missing card", Host::good_slurm().configured(TWO_FAST_PORTS)),
        (
            "a slow port",
            slow.file("/sys/class/infiniband/mlx5_1/ports/1/rate", "100 Gb/sec (1X NDR)\n"),
        ),
        ("no link", Host::good_slurm().device(0, DOWN, "InfiniBand")),
        ("no GID", Host::good_slurm().gid("0000:0000:0000:0000:0000:0000:0000:0000\n")),
        ("PAM denies", denied.file("/etc/pam.d/other", "session required pam_deny.so\n")),
        ("a low head", Host::head().logins(LOW_LOGINS)),
        ("Docker", Host::docker(65536)),
        ("Kubernetes", Host::kubernetes(true)),
        ("an empty GID entry", Host::gpu_node("NCCL_IB_HCA=^mlx5_2\nNCCL_IB_GID_INDEX=3\n")),
    ];
    assert_right(&hosts, true);
}
