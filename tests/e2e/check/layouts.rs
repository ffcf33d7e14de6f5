//! Schedulers and container engines as sites install them.

use std::os::unix::fs::PermissionsExt;

use super::{debian, job_memlock, named, slurm_node, verdict};
use crate::host::Host;

const NO_LIMIT: &str = "LimitMEMLOCK=infinity";
const UNLIMITED: &str = "unlimited/unlimited";
const SENDS_TOO_LITTLE: &str = "fail, fail slurm_propagates_low_memlock submit";
const STALE: &str = "ClusterName=old\nPropagateResourceLimitsExcept=MEMLOCK\n";

/// A head node that has no RDMA card, and whose logins get 64 KiB of memlock.
fn head() -> Host {
    let host = debian();
    std::fs::remove_dir_all(host.path("root/sys/class/infiniband")).unwrap();
    host.file("/etc/security/limits.conf", "* - memlock 64\n");
    host
}

fn with_command(host: &Host, pid: u32, command: &str) {
    host.file(&format!("/proc/{pid}/cmdline"), &format!("{}\0", command.replace(' ', "\0")));
}

#[test]
fn a_submit_host_is_found_wherever_slurm_is_installed() {
    let lua =
        "prepend_path(\"PATH\", \"/apps/s/bin\")\nsetenv(\"SLURM_CONF\", \"/apps/c/slurm.conf\")";
    for (conf, others) in [
        ("/opt/slurm/etc/slurm.conf", &[][..]),
        (
            "/usr/local/etc/slurm.conf",
            &[("/usr/local/bin/sbatch", ""), ("/etc/slurm/slurm.conf", STALE)],
        ),
        ("/site/slurm.conf", &[("/etc/environment", "SLURM_CONF=\"/site/slurm.conf\"")]),
        (
            "/a/etc/slurm.conf",
            &[
                ("/etc/profile", ". /a/env"),
                ("/a/env", "pathmunge /a/bin after"),
                ("/a/bin/sbatch", ""),
            ],
        ),
        ("/cm/shared/apps/slurm/var/etc/alpha/slurm.conf", &[]),
        (
            "/apps/c/slurm.conf",
            &[("/etc/modulefiles/slurm/24.lua", lua), ("/apps/s/bin/sbatch", "")],
        ),
        (
            "/apps/slurm/24/etc/slurm.conf",
            &[
                (
                    "/etc/profile.d/s.sh",
                    "ROOT=/apps/slurm/24\r\nexport PATH=\"${ROOT}/bin:${PATH}\"\r\n",
                ),
                ("/apps/slurm/24/bin/sbatch", ""),
                ("/etc/slurm/slurm.conf", STALE),
            ],
        ),
    ] {
        let host = head();
        host.file(conf, "ClusterName=alpha\n");
        others.iter().for_each(|(file, text)| host.file(file, text));
        assert_eq!(verdict(&host.report(&[])), SENDS_TOO_LITTLE, "{conf}");
    }
}

#[test]
fn sbatch_without_a_slurm_conf_is_unknown_unless_there_is_no_limit_to_send() {
    let host = head();
    host.file("/usr/bin/sbatch", "");
    assert_eq!(verdict(&host.report(&[])), "unknown, info source_unreadable submit");
    host.file("/etc/security/limits.conf", "* - memlock unlimited\n");
    assert_eq!(verdict(&host.report(&[])), "ok");
}

#[test]
fn what_the_configuration_requires_and_is_not_found_is_unknown() {
    for (config, scope) in [
        ("roles = ['submit']", "submit"),
        ("roles = ['compute']", "node"),
        ("job_launchers = ['pbs']", "node"),
    ] {
        let host = debian();
        host.write("config.toml", config);
        assert_eq!(verdict(&host.report(&[])), format!("unknown, info source_unreadable {scope}"));
    }
}

#[test]
fn a_login_node_whose_slurmd_takes_no_jobs_is_a_submit_host() {
    let host = head();
    host.service(812, "slurmd", "unlimited", "slurmd.service", NO_LIMIT);
    host.file(
        "/etc/slurm/slurm.conf",
        "NodeName=n[001-003]\nNodeName=n004\nPartitionName=p Nodes=n[001-003]\n",
    );
    assert_eq!(verdict(&host.report(&[])), SENDS_TOO_LITTLE);
    let asked = host.report(&["--launcher=slurm"]);
    assert_eq!((&*verdict(&asked), &*job_memlock(&asked, "slurm")), (SENDS_TOO_LITTLE, UNLIMITED));
}

#[test]
fn a_login_node_whose_slurmd_only_fetches_the_file_and_ends_is_a_submit_host() {
    let host = head();
    let unit = "[Service]\nExecStart=/usr/sbin/slurmd -D --conf-server head\nLimitMEMLOCK=infinity";
    host.file("/lib/systemd/system/slurmd.service", unit);
    host.link("/etc/systemd/system/multi-user.target.wants/slurmd.service", "x");
    let conf = |nodes| format!("NodeName={nodes}\nPartitionName=p Nodes=ALL\n");
    host.file("/run/slurm/conf/slurm.conf", &conf("n[001-003]"));
    assert_eq!(verdict(&host.report(&[])), SENDS_TOO_LITTLE);
    host.file("/run/slurm/conf/slurm.conf", &conf("n[001-004]"));
    assert_eq!(host.report(&[])["roles"][0], "compute");
}

#[test]
fn slurmd_reads_the_file_that_its_prefix_options_and_unit_lead_to() {
    let options = "EnvironmentFile=/etc/default/slurmd\nExecStart=/usr/sbin/slurmd $OPTIONS";
    for (command, settings, defaults, conf) in [
        ("/opt/s/24/sbin/slurmd", "", "", "/opt/s/24/etc/slurm.conf"),
        ("/opt/s/24/sbin/slurmd", "", "", "/opt/s/etc/slurm.conf"),
        ("/opt/s/sbin/slurmd", "", "", "/run/slurm/conf/slurm.conf"),
        ("slurmd", "ExecStart=/opt/s/sbin/slurmd", "", "/opt/s/etc/slurm.conf"),
        (
            "slurmd",
            "EnvironmentFile=/etc/default/slurmd\nEnvironment=SLURM_CONF=/no",
            "SLURM_CONF=/a.conf",
            "/a.conf",
        ),
        ("", options, "OPTIONS='-f /a.conf'", "/a.conf"),
        ("", options, "OPTIONS=--conf-server=head", "/run/slurm/conf/slurm.conf"),
    ] {
        let host = slurm_node("unlimited", &format!("{NO_LIMIT}\n{settings}"), STALE);
        host.file("/etc/default/slurmd", defaults);
        host.file(conf, "ClusterName=alpha\n");
        with_command(&host, 812, command);
        if command.is_empty() {
            std::fs::remove_dir_all(host.path("root/proc/812")).unwrap();
            host.link("/etc/systemd/system/multi-user.target.wants/slurmd.service", "x");
        }
        assert_eq!(host.report(&[])["cluster"], "alpha", "{command} {settings}");
    }
}

#[test]
fn a_slurmd_in_a_container_has_its_own_files_and_fails_only_its_own_hook() {
    let host = debian();
    host.process(812, "slurmd", "65536");
    host.file("/proc/812/status", "PPid:\t1\nUid:\t0\nNSpid:\t812\t7\n");
    host.file("/proc/812/root/etc/slurm/slurm.conf", "ClusterName=pod\n");
    let report = host.report(&[]);
    assert_eq!(
        (&*verdict(&report), &report["cluster"]),
        ("warn, warn memlock_low node", &"pod".into())
    );
    assert_eq!(host.report(&["--launcher=slurm"])["status"], "fail");

    host.service(813, "slurmd", "unlimited", "slurmd.service", NO_LIMIT);
    host.file("/etc/slurm/slurm.conf", "");
    assert_eq!(verdict(&host.report(&[])), "ok");
}

#[test]
fn dockers_containers_get_containerds_limits_and_then_the_default_ulimits() {
    let host = debian();
    host.service(950, "dockerd", "unlimited", "docker.service", NO_LIMIT);
    host.service(900, "containerd", "8388608", "containerd.service", "");
    let report = host.report(&["--launcher=docker"]);
    assert_eq!(job_memlock(&report, "docker"), "8388608/8388608");
    assert_eq!(
        super::commands(&report, "memlock_low").last().unwrap(),
        "systemctl restart containerd.service"
    );

    host.file(
        "/etc/docker/daemon.json",
        r#"{"default-ulimits": {"memlock": {"name": "memlock", "soft": 1024, "HARD": -1}}}"#,
    );
    assert_eq!(job_memlock(&host.report(&[]), "docker"), "1024/unlimited");
    host.file("/etc/docker/daemon.json", "{");
    assert_eq!(host.report(&["--launcher=docker"])["status"], "unknown");
    with_command(&host, 950, "dockerd --config-file /none --default-ulimit memlock=-1:-1");
    assert_eq!(job_memlock(&host.report(&[]), "docker"), UNLIMITED);
}

#[test]
fn a_node_fails_only_if_it_does_for_every_ordinary_user() {
    const SPARED: &str = "warn, warn memlock_low node";
    const FAILS: &str = "fail, fail memlock_low node";
    for (more, expected) in [
        ("1000: - memlock unlimited", "ok"),
        ("5000:5999 - memlock unlimited", SPARED),
        ("@hpc - memlock unlimited", SPARED),
        ("@1000: - memlock unlimited", SPARED),
        ("alice - memlock unlimited", SPARED),
        ("@hpc hard memlock unlimited", FAILS),
        ("root - memlock unlimited\nslurm - memlock unlimited\n0:999 - memlock unlimited", FAILS),
        ("* - memlock unlimited\n1000: - memlock 64", FAILS),
        ("* - memlock unlimited\n1000:60000 - memlock 64", SPARED),
    ] {
        let host = debian();
        host.file("/etc/security/limits.conf", &format!("* - memlock 64\n{more}\n"));
        assert_eq!(verdict(&host.report(&[])), expected, "{more}");
    }
}

#[test]
fn each_sshd_is_judged_by_its_own_file() {
    for pid in [600, 800] {
        let host = debian();
        host.process(pid, "sshd", "65536");
        with_command(&host, pid, "sshd: /usr/sbin/sshd -D -o UsePAM no [listener] 0 of 10");
        let report = host.report(&[]);
        assert_eq!(
            (&*verdict(&report), &*job_memlock(&report, "ssh")),
            ("warn, warn memlock_low node", "65536/65536")
        );
    }
}

#[test]
fn a_carriage_return_spoils_a_word_from_pam_1_6() {
    for (release, expected) in [("12", UNLIMITED), ("13", "8388608/8388608")] {
        let host = debian();
        host.file("/etc/os-release", &format!("ID=debian\nVERSION_ID={release}"));
        host.file("/etc/security/limits.conf", "* - memlock unlimited\r\n");
        assert_eq!(job_memlock(&host.report(&[]), "ssh"), expected);
    }
}

#[test]
fn roles_follow_the_daemons_that_a_scheduler_starts_here() {
    let host = debian();
    host.file("/lib/systemd/system/pbs.service", "[Service]\n");
    host.link("/etc/systemd/system/multi-user.target.wants/pbs.service", "x");
    for (conf, role) in
        [("PBS_START_MOM=0\n", "submit"), ("PBS_START_MOM=0\r\nPBS_START_MOM=\"1\"\r\n", "compute")]
    {
        host.file("/etc/pbs.conf", conf);
        assert_eq!(host.report(&[])["roles"][0], role);
    }
    let host = debian();
    host.file("/etc/profile.d/site.sh", ". /lsf/conf/profile.lsf\n");
    host.file("/lsf/conf/profile.lsf", "LSF_ENVDIR=/lsf/conf\n");
    assert_eq!(host.report(&[])["roles"][0], "submit");
    host.process(900, "broker", "unlimited");
    host.write("config.toml", "[[launcher]]\nname = 'flux'\nprocess = 'broker'");
    assert_eq!(host.report(&[])["roles"][0], "compute");
}

#[test]
fn qconf_is_given_the_cell_and_the_port_of_the_installation() {
    let host = debian();
    host.process(911, "sge_execd", "65536");
    with_command(&host, 911, "/apps/ge/bin/lx-amd64/sge_execd");
    host.file("/apps/ge/prod/common/act_qmaster", "head\n");
    host.file(
        "/apps/ge/prod/common/settings.sh",
        "SGE_QMASTER_PORT=536; export SGE_QMASTER_PORT\n",
    );
    host.write("qconf", "#!/bin/sh\n[ $SGE_CELL$SGE_QMASTER_PORT = prod536 ] && echo execd_params H_MEMORYLOCKED=1G\n");
    std::fs::set_permissions(host.path("qconf"), PermissionsExt::from_mode(0o755)).unwrap();
    let output = host.check_command(&["--json"]).env("PATH", host.path("")).output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(job_memlock(&report, "sge"), "1073741824/1073741824");
    assert_eq!(named(&report["sources"], "name", "qconf")["state"], "ok");
}

#[test]
fn the_variables_of_a_kubernetes_service_are_not_settings() {
    let status = |name: &str| {
        debian().check_command(&[]).env(name, "tcp://x").output().unwrap().status.code()
    };
    for name in ["SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT", "METRICS_PORT_80_TCP_ADDR"] {
        assert_eq!(status(&format!("RDMA_HEALTH_{name}")), Some(0), "{name}");
    }
    assert_eq!(status("RDMA_HEALTH_RUN_KEY"), Some(0), "preflight's own");
    assert_eq!(status("RDMA_HEALTH_INTERVALL"), Some(64));
}

#[test]
fn check_config_looks_for_the_paths_that_the_configuration_names() {
    let host = Host::new();
    let folder = host.path("root").display().to_string();
    for (config, status) in [
        (format!("slurm.conf = '{folder}/../config.toml'\nsge.root = '{folder}'"), 0),
        (format!("slurm.conf = '{folder}'"), 64),
        (format!("sge.root = '{folder}'\nsge.cell = 'none'"), 64),
        ("slurm.conf = 'config.toml'".into(), 64),
    ] {
        host.write("config.toml", &config);
        let output = host.run(&["check-config", "--config=config.toml"]);
        assert_eq!(output.status.code(), Some(status), "{config}: {output:?}");
    }
}

#[test]
fn a_slurmd_that_seems_to_take_no_jobs_still_warns_and_its_hook_still_drains() {
    let host =
        slurm_node("65536", "", "NodeName=n001\nNodeName=n004\nPartitionName=p Nodes=n001\n");
    assert_eq!(verdict(&host.report(&[])), "warn, warn memlock_low node");
    host.service(812, "slurmd", "unlimited", "slurmd.service", NO_LIMIT);
    host.file("/sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN");
    assert_eq!(verdict(&host.report(&["--launcher=slurm"])), "fail, fail no_active_port node");
}

#[test]
fn a_namesake_beside_the_daemon_of_the_unit_is_not_the_launcher() {
    let host = slurm_node("unlimited", NO_LIMIT, "");
    host.process(600, "slurmd", "65536");
    assert_eq!(verdict(&host.report(&[])), "ok");
}

#[test]
fn a_stopped_daemon_is_unknown_where_its_start_script_cannot_be_followed() {
    const UNKNOWN: &str = "unknown, info source_unreadable node";
    for (script, expected) in [
        ("ulimit -l 64", "fail, fail memlock_low node"),
        ("L=unlimited\nulimit -l $L", "ok"),
        ("ulimit -l unlimited || ulimit -l 64", UNKNOWN),
        ("exec prlimit --memlock=unlimited slurmd", UNKNOWN),
    ] {
        let host = slurm_node("unlimited", "ExecStart=/opt/start", "");
        host.file("/opt/start", &format!("#!/bin/sh\n{script}\n"));
        if expected == UNKNOWN {
            assert_eq!(verdict(&host.report(&[])), "ok", "while it runs: {script}");
        }
        std::fs::remove_dir_all(host.path("root/proc/812")).unwrap();
        host.link("/etc/systemd/system/multi-user.target.wants/slurmd.service", "x");
        assert_eq!(verdict(&host.report(&[])), expected, "{script}");
    }
}

#[test]
fn a_profile_that_changes_a_logins_limit_warns_either_way() {
    for (soft, profile, has_command) in [
        ("64", "ulimit -l unlimited", true),
        ("unlimited", "ulimit -l 64", true),
        ("unlimited", "if [ $USER = guest ]; then ulimit -l 64; fi", false),
    ] {
        let host = debian();
        host.file(
            "/etc/security/limits.conf",
            &format!("* soft memlock {soft}\n* hard memlock unlimited"),
        );
        host.file("/etc/bashrc", profile);
        let report = host.report(&[]);
        assert_eq!(verdict(&report), "warn, warn memlock_low node", "{profile}");
        assert_eq!(!super::commands(&report, "memlock_low").is_empty(), has_command, "{profile}");
    }
}

#[test]
fn check_config_remarks_on_an_enforced_code_that_never_drains() {
    let host = Host::new();
    host.write("hooks.conf", "ENFORCE_CODES=memlock_low,memlock_limited");
    let output = host.run(&["check-config", "--config=config.toml"]);
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(
        printed.contains("enforces memlock_limited") && !printed.contains("memlock_low"),
        "{printed}"
    );
}
