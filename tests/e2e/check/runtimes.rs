//! Container runtimes and Kubernetes as sites set them up.

use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use super::{commands, debian, job_memlock, named, verdict};
use crate::host::Host;

const STOCK: &str = "8388608/8388608";
const UNLIMITED: &str = "unlimited/unlimited";
const FAILS: &str = "fail, fail memlock_low node";
const UNKNOWN: &str = "unknown, info source_unreadable node";
const NOT_ROOT: &str = "kubernetes.non_root_pods = true";
const CONFIG: &str = "/etc/containerd/config.toml";
const SPEC: &str = "/etc/containerd/base.json";

pub(super) fn daemon(host: &Host, pid: u32, command: &str, unit: &str) {
    host.service(pid, command.split(' ').next().unwrap(), "8388608", unit, "");
    host.file(&format!("/proc/{pid}/cmdline"), &format!("{}\0", command.replace(' ', "\0")));
}

/// A Kubernetes node whose configuration says that pods do not run as root.
pub(super) fn kubernetes_node() -> Host {
    let host = debian();
    host.write("config.toml", NOT_ROOT);
    daemon(&host, 900, "containerd", "containerd.service");
    daemon(&host, 990, "kubelet", "kubelet.service");
    host
}

fn runtime(plugin: &str, name: &str, spec: &str) -> String {
    format!("[plugins.'{plugin}'.containerd.runtimes.{name}]\nbase_runtime_spec = '{spec}'\n")
}

pub(super) fn with_spec(host: &Host, rlimits: &[(&str, &str)]) {
    let rlimit = |(name, value): &(&str, &str)| {
        format!("{{\n \"type\": \"RLIMIT_{name}\",\n \"hard\": {value},\n \"soft\": {value}\n}}")
    };
    let rlimits: Vec<_> = rlimits.iter().map(rlimit).collect();
    host.file(SPEC, &format!(r#"{{"process": {{"rlimits": [{}]}}}}"#, rlimits.join(",")));
    host.file(
        CONFIG,
        &format!("version = 2\n{}", runtime("io.containerd.grpc.v1.cri", "runc", SPEC)),
    );
}

/// Runs the fix's edit on the made-up host, and returns its other commands.
fn edit(host: &Host, report: &Value, code: &str) -> Vec<String> {
    let mut commands = commands(report, code);
    let (sed, file) = commands[0].rsplit_once(" /").unwrap();
    let command = format!("{sed} {}", host.path("root").join(file).display());
    assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    commands.split_off(1)
}

#[test]
fn pods_get_their_runtimes_limit_and_not_the_kubelets() {
    let host = kubernetes_node();
    host.service(990, "kubelet", "unlimited", "kubelet.service", "LimitMEMLOCK=infinity");
    let report = host.report(&[]);
    assert_eq!((verdict(&report).as_str(), &report["roles"][0]), (FAILS, &"compute".into()));
    assert_eq!(job_memlock(&report, "kubernetes"), STOCK);
    assert_eq!(commands(&report, "memlock_low")[3], "systemctl restart containerd.service");
    assert!(report["findings"][0]["summary"].as_str().unwrap().contains("IPC_LOCK"));
}

#[test]
fn a_low_limit_fails_the_node_only_where_the_site_says_that_its_pods_are_not_root() {
    let host = kubernetes_node();
    for config in ["", "kubernetes.non_root_pods = false", "job_launchers = ['kubernetes']"] {
        host.write("config.toml", config);
        for options in [&[][..], &["--launcher=kubernetes"]] {
            let report = host.report(options);
            assert_eq!(verdict(&report), "warn, warn memlock_low node", "{config}");
            assert_eq!(commands(&report, "memlock_low")[3], "systemctl restart containerd.service");
        }
    }
    let of_alice = host.report(&["--launcher=kubernetes", "--user=alice"]);
    assert_eq!(verdict(&of_alice), "fail, fail memlock_low job, warn memlock_low node");
    let mut as_in_the_chart = host.check_command(&[]);
    as_in_the_chart.env("RDMA_HEALTH_KUBERNETES__NON_ROOT_PODS", "true");
    assert_eq!(as_in_the_chart.output().unwrap().status.code(), Some(2));

    // The runtime cannot set an unlimited NOFILE, so no pod starts, whatever its capabilities.
    with_spec(&host, &[("MEMLOCK", "18446744073709551615"), ("NOFILE", "18446744073709551615")]);
    assert_eq!(verdict(&host.report(&[])), "fail, fail session_denied node");
}

#[test]
fn a_runtimes_low_limit_fails_the_node_only_where_the_site_runs_jobs_under_it() {
    let host = debian();
    daemon(&host, 920, "dockerd", "docker.service");
    assert_eq!(verdict(&host.report(&["--launcher=docker"])), "fail, fail memlock_low job");
    host.write("config.toml", "job_launchers = ['docker']");
    assert_eq!(verdict(&host.report(&["--launcher=docker"])), FAILS);
}

#[test]
fn of_two_containerds_a_client_uses_the_one_at_its_socket() {
    let host = kubernetes_node();
    host.file("/own.toml", "version = 2\n[grpc]\naddress = '/run/own/containerd.sock'\n");
    for (options, socket, memlock) in [
        ("-c /own.toml", "/run/own/containerd.sock", UNLIMITED),
        ("-c /own.toml", "/var/run/own/containerd.sock", UNLIMITED),
        ("-c /own.toml", "/run/containerd/containerd.sock", STOCK),
        ("-c /own.toml --address=/b/containerd.sock", "/b/containerd.sock", UNLIMITED),
        ("-c /own.toml -a /b/containerd.sock", "/run/own/containerd.sock", "null/null"),
        ("-c /missing.toml", "/run/own/containerd.sock", "null/null"),
    ] {
        daemon(&host, 980, &format!("containerd {options}"), "own.service");
        host.service(980, "containerd", "unlimited", "own.service", "LimitMEMLOCK=infinity");
        let kubelet = format!("kubelet --container-runtime-endpoint=unix://{socket}");
        daemon(&host, 990, &kubelet, "kubelet.service");
        daemon(&host, 920, &format!("dockerd --containerd={socket}"), "docker.service");
        let report = host.report(&[]);
        assert_eq!(job_memlock(&report, "kubernetes"), memlock, "{options}: {socket}");
        if !options.contains("missing") {
            assert_eq!(job_memlock(&report, "docker"), memlock, "{options}: {socket}");
        }
    }
    std::fs::remove_dir_all(host.path("root/proc/920")).unwrap();
    daemon(&host, 990, "kubelet --config=/missing.yaml", "kubelet.service");
    assert_eq!(job_memlock(&host.report(&[]), "kubernetes"), "null/null");
}

#[test]
fn a_kubelet_leaves_a_submit_host_one() {
    let host = kubernetes_node();
    host.file("/etc/slurm/slurm.conf", "");
    host.file("/etc/security/limits.conf", "* - memlock 64\n");
    let report = host.report(&[]);
    assert_eq!(report["roles"], serde_json::json!(["compute", "submit"]));
    named(&report["findings"], "code", "slurm_propagates_low_memlock");
}

#[test]
fn the_kubelet_chooses_among_runtimes() {
    let host = kubernetes_node();
    daemon(&host, 910, "crio --default-ulimits memlock=-1", "crio.service");
    daemon(&host, 920, "dockerd --default-ulimit=memlock=1024", "docker.service");
    host.file("/k.yaml", "containerRuntimeEndpoint: unix:///run/crio/crio.sock\r\n");
    host.file("/k.d/1.conf", r#"{"containerRuntimeEndpoint": "unix:///run/cri-dockerd.sock"}"#);
    for (options, memlock) in [
        ("", STOCK),
        (" --config=/k.yaml", UNLIMITED),
        (" --config /k.yaml --config-dir /k.d", "1024/1024"),
        (" --config=/k.yaml --container-runtime-endpoint=/run/containerd/containerd.sock", STOCK),
        (" --container-runtime-endpoint=/run/other.sock", "null/null"),
        (" --config=/missing.yaml", "null/null"),
    ] {
        daemon(&host, 990, &format!("kubelet{options}"), "kubelet.service");
        assert_eq!(job_memlock(&host.report(&[]), "kubernetes"), memlock, "{options}");
    }
}

#[test]
fn a_distributions_own_containerd_is_told_from_dockers() {
    let host = kubernetes_node();
    daemon(&host, 980, "containerd -c /rke2.toml", "rke2-agent.service");
    daemon(&host, 990, "kubelet", "rke2-agent.service");
    with_spec(&host, &[("MEMLOCK", "18446744073709551615")]);
    std::fs::rename(host.path(&format!("root{CONFIG}")), host.path("root/rke2.toml")).unwrap();
    let report = host.report(&[]);
    assert_eq!(["kubernetes", "containerd"].map(|it| job_memlock(&report, it)), [UNLIMITED, STOCK]);
}

#[test]
fn a_base_spec_decides_for_pods_and_not_for_docker() {
    let host = kubernetes_node();
    daemon(&host, 920, "dockerd", "docker.service");
    with_spec(&host, &[("NOFILE", "1024"), ("MEMLOCK", "65536")]);
    let report = host.report(&[]);
    assert_eq!(verdict(&report), format!("{FAILS}, warn nofile_low node"));
    assert!(report["findings"][1]["summary"].as_str().unwrap().contains("ctr oci spec"));
    assert_eq!(edit(&host, &report, "memlock_low"), ["systemctl restart containerd.service"]);
    edit(&host, &report, "nofile_low");
    let report = host.report(&[]);
    assert_eq!((verdict(&report).as_str(), job_memlock(&report, "docker").as_str()), ("ok", STOCK));

    with_spec(&host, &[("MEMLOCK", "-1")]);
    assert_eq!(verdict(&host.report(&[])), UNKNOWN);
    with_spec(&host, &[("MEMLOCK", "18446744073709551615"), ("NOFILE", "18446744073709551615")]);
    assert_eq!(verdict(&host.report(&[])), "fail, fail session_denied node");
    std::fs::remove_file(host.path(&format!("root{SPEC}"))).unwrap();
    assert_eq!(verdict(&host.report(&[])), UNKNOWN);
}

#[test]
fn containerds_files_are_merged_as_its_release_does() {
    let (old, new) = ("io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime");
    let imports = "version = 2\nimports = ['conf.d/*.toml']\n";
    let nvidia = format!("[plugins.'{old}'.containerd]\ndefault_runtime_name = 'nvidia'\n");
    for (release, main, imported, memlock) in [
        ("", format!("version = 3\n{}", runtime(new, "runc", SPEC)), "", UNLIMITED),
        ("", format!("version = 3\n{}", runtime(old, "runc", SPEC)), "", STOCK),
        ("", format!("version = 2\n{}", runtime(old, "kata", SPEC)), "", STOCK),
        ("", format!("version = 2\n{nvidia}{}", runtime(old, "runc", SPEC)), "", STOCK),
        ("", imports.into(), &runtime(old, "runc", SPEC), UNLIMITED),
        ("1.7.24", runtime(old, "runc", SPEC), "", STOCK),
        ("2.0.5", runtime(old, "runc", SPEC), "", UNLIMITED),
        ("1.7.24", imports.to_owned() + &runtime(old, "runc", SPEC), &runtime(old, "b", ""), STOCK),
        (
            "2.0.5",
            imports.to_owned() + &runtime(old, "runc", SPEC),
            &runtime(old, "b", ""),
            UNLIMITED,
        ),
        ("", imports.to_owned() + &runtime(old, "runc", SPEC), &runtime(old, "b", ""), "null/null"),
    ] {
        let host = kubernetes_node();
        with_spec(&host, &[("MEMLOCK", "18446744073709551615")]);
        host.file(CONFIG, &main);
        host.file("/etc/containerd/conf.d/more.toml", imported);
        if !release.is_empty() {
            host.file(
                "/var/lib/dpkg/status",
                &format!("Package: containerd\nVersion: {release}\n"),
            );
        }
        assert_eq!(job_memlock(&host.report(&[]), "kubernetes"), memlock, "{release} {main}");
    }
}

#[test]
fn crio_takes_the_last_list_of_any_file_in_its_directory() {
    let host = debian();
    host.write("config.toml", NOT_ROOT);
    daemon(&host, 910, "crio", "crio.service");
    daemon(&host, 990, "kubelet", "kubelet.service");
    assert_eq!(job_memlock(&host.report(&[]), "kubernetes"), STOCK);
    let list =
        |items| format!("[crio.runtime]\r\n# \"memlock=1\"\r\ndefault_ulimits = [{items}]\r\n");
    host.file("/etc/crio/crio.conf", &list("'memlock=-1:-1'"));
    assert_eq!(verdict(&host.report(&[])), "ok");
    host.file("/etc/crio/crio.conf.d/10-site.conf", &list("'nofile=4096'"));
    assert_eq!(verdict(&host.report(&[])), FAILS);
    host.file("/etc/crio/crio.conf.d/old/site.bak", &list("'nofile=4096', \"memlock=1:2\""));
    let report = host.report(&[]);
    assert_eq!(job_memlock(&report, "crio"), "1/2");
    assert_eq!(edit(&host, &report, "memlock_low"), ["systemctl restart crio.service"]);
    assert_eq!(verdict(&host.report(&[])), "ok");
    host.service(
        910,
        "crio",
        "8388608",
        "crio.service",
        "Environment=CONTAINER_DEFAULT_ULIMITS=memlock=7",
    );
    assert_eq!(job_memlock(&host.report(&[]), "crio"), "7/7");
}

#[test]
fn root_is_freed_only_where_its_container_has_ipc_lock() {
    let host = debian();
    daemon(&host, 910, "crio", "crio.service");
    let summary = |user| {
        let report = host.report(&["--launcher=crio", user]);
        let findings = report["findings"].as_array().unwrap().iter();
        findings.map(|it| it["summary"].as_str().unwrap()).collect::<String>()
    };
    assert!(!summary("--user=root").contains("root itself is not held"));
    host.file("/etc/crio/crio.conf", "crio.runtime.default_capabilities = ['CHOWN', 'IPC_LOCK']");
    assert!(summary("--user=root").contains("root itself is not held"));
    assert!(!summary("--user=alice").contains("root itself is not held"));
}

#[test]
fn an_edit_counts_only_once_the_daemon_has_read_it() {
    let host = kubernetes_node();
    with_spec(&host, &[("MEMLOCK", "18446744073709551615")]);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    host.file("/proc/stat", &format!("btime {}\n", (now - Duration::from_secs(1000)).as_secs()));
    let start_after = |seconds: u32| {
        host.file(
            "/proc/900/stat",
            &format!("900 (containerd) S{} {seconds}00 0\n", " 0".repeat(18)),
        );
        host.report(&[])
    };
    let report = start_after(500);
    assert_eq!(verdict(&report), UNKNOWN);
    assert_eq!(commands(&report, "source_unreadable"), ["systemctl restart containerd.service"]);
    assert_eq!(verdict(&start_after(9000)), "ok");

    std::fs::remove_file(host.path(&format!("root{CONFIG}"))).unwrap();
    assert_eq!(verdict(&start_after(500)), UNKNOWN);
    assert_eq!(verdict(&start_after(9000)), FAILS);
}

#[test]
fn the_soft_nofile_that_a_go_daemon_gave_itself_is_not_handed_down() {
    let host = kubernetes_node();
    host.service(900, "containerd", "8388608", "containerd.service", "LimitNOFILE=1024:524288");
    host.file(
        "/proc/900/limits",
        "Max locked memory 1 1 bytes\nMax open files 524287 524288 files\n",
    );
    let soft = || {
        named(&host.report(&[])["launchers"], "name", "kubernetes")["job"]["nofile"]["soft"].clone()
    };
    assert_eq!(soft(), 1024);
    host.file("/proc/900/cgroup", "0::/user.slice\n");
    assert_eq!(soft(), Value::Null);
}

#[test]
fn podman_starts_from_a_login() {
    let host = debian();
    host.file("/usr/bin/podman", "");
    host.file("/etc/security/limits.conf", "* - memlock 64\n");
    let conf = "/etc/containers/containers.conf";
    for (items, of_alice, of_root) in [
        ("", "65536/65536", "34359738368/34359738368"),
        ("'memlock=-1'", "65536/65536", UNLIMITED),
        ("'memlock=1:-1'", "1/65536", "1/unlimited"),
        ("'RLIMIT_MEMLOCK=1'", "null/null", "null/null"),
        ("'memlock=unlimited'", "null/null", "null/null"),
    ] {
        host.file(conf, &format!("[containers]\ndefault_ulimits = [{items}]"));
        let memlock = |user| job_memlock(&host.report(&[user]), "podman");
        assert_eq!(["--user=alice", "--user=root"].map(memlock), [of_alice, of_root], "{items}");
    }
    host.file(conf, "[containers]\ndefault_ulimits = ['memlock=1024']");
    host.write("config.toml", "job_launchers = ['podman']\n[[silence]]\nlauncher = 'ssh'");
    let others = edit(&host, &host.report(&[]), "memlock_low");
    assert!(others.last().unwrap().contains("limits.d"), "{others:?}");
    host.file("/etc/security/limits.conf", "* - memlock unlimited\n");
    assert_eq!(verdict(&host.report(&[])), "ok");
}

#[test]
fn check_points_to_a_runtime_that_is_only_shown_and_would_fail() {
    let host = debian();
    let printed = || String::from_utf8(host.check(&[]).stdout).unwrap();
    daemon(&host, 920, "dockerd", "docker.service");
    assert!(printed().contains("--launcher docker"), "{}", printed());
    daemon(&host, 920, "dockerd --default-ulimit memlock=-1", "docker.service");
    assert!(!printed().contains("--launcher"), "{}", printed());
}

#[test]
fn explain_points_to_such_a_runtime_where_it_fits_the_log() {
    let host = debian();
    let explained = |writer: &str, kibibytes: u32| {
        let mut report = host.report(&[]);
        report["host"] = "n1".into();
        host.write("n1.json", &report.to_string());
        let line = format!(
            "[1.0] [{writer}:7:0] ib_iface.c:1 UCX ERROR ibv_create_cq(cqe=4096) failed: Cannot \
             allocate memory : Please set max locked memory (ulimit -l) to 'unlimited' (current: \
             {kibibytes} kbytes)"
        );
        host.write("job.log", &line);
        let [log, saved] = ["job.log", "n1.json"].map(|it| host.path(it).display().to_string());
        let printed = host.run(&["explain", "--json", &log, "--cluster", &saved]).stdout;
        serde_json::from_slice::<Value>(&printed).unwrap()["conclusion"]["summary"].to_string()
    };
    daemon(&host, 920, "dockerd", "docker.service");
    assert!(explained("n1", 8192).contains("docker gives 8 MiB on n1"));
    assert!(explained("n1", 64).contains("No report shows that limit"));
    assert!(explained("n2", 8192).contains("no report from n2"));
    daemon(&host, 920, "dockerd --default-ulimit memlock=-1", "docker.service");
    assert!(explained("n1", 8192).contains("No report shows that limit"));
}

#[test]
fn podman_is_not_called_stopped() {
    let host = debian();
    host.file("/usr/bin/podman", "");
    let printed = String::from_utf8(host.check(&[]).stdout).unwrap();
    let row = printed.lines().find(|line| line.starts_with("podman")).unwrap();
    assert_eq!(row.split_whitespace().nth(2), Some("-"), "{printed}");
}
