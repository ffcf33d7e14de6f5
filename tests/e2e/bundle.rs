//! `rdma-health bundle`, unpacked by the system's tar and replayed.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::host::Host;

const PORT: &str = "/sys/class/infiniband/mlx5_1/ports/1";

fn bundle(host: &Host) {
    let output = host.look(&["bundle", "b.tar.gz"]);
    assert!(output.status.success(), "{output:?}");
    let unpacked = Command::new("tar").current_dir(host.path("")).args(["xf", "b.tar.gz"]).status();
    assert!(unpacked.unwrap().success());
}

/// Replaces the host's sysfs by what its bundle holds of it.
pub fn replay(host: &Host) {
    bundle(host);
    fs::remove_dir_all(host.path("root/sys")).unwrap();
    fs::rename(host.path("rdma-health-bundle/sys"), host.path("root/sys")).unwrap();
}

fn hardware(report: &Value) -> Value {
    let findings = report["findings"].as_array().unwrap().iter();
    let findings: Vec<_> =
        findings.map(|it| [&it["code"], &it["severity"], &it["device"], &it["summary"]]).collect();
    serde_json::json!([
        report["status"],
        report["devices"],
        report["rails"],
        report["other_ports"],
        findings
    ])
}

#[test]
fn a_replay_finds_what_the_host_had() {
    fn without(host: &Host, file: &str) -> std::path::PathBuf {
        let path = host.path(&format!("root{file}"));
        fs::remove_file(&path).unwrap();
        path
    }
    type Change = fn(&Host);
    let cases: [(&str, Change); 6] = [
        ("ok", |host| drop(host.roce_card(9, "MT4127", 25))),
        ("ok", |host| {
            host.link(&format!("{}/physfn", host.roce_card(9, "MT4126", 400)), "../gone")
        }),
        ("warn", |host| host.file(&format!("{PORT}/state"), "1: DOWN\n")),
        ("warn", |host| host.file(&format!("{PORT}/../../device/current_link_width"), "4\n")),
        ("unknown", |host| fs::create_dir(without(host, &format!("{PORT}/state"))).unwrap()),
        // A saved tree may have absolute links.
        ("ok", |host| {
            let link = host.path("root/sys/class/infiniband/mlx5_1");
            let target = link.canonicalize().unwrap();
            std::os::unix::fs::symlink(target, without(host, "/sys/class/infiniband/mlx5_1"))
                .unwrap();
        }),
    ];
    for (status, change) in cases {
        let host = Host::with_rails(4);
        change(&host);
        let live = host.report(&[]);
        assert_eq!(live["status"], status, "{:#}", live["findings"]);
        replay(&host);
        assert_eq!(hardware(&host.report(&[])), hardware(&live));
    }
}

#[test]
fn the_readme_replays_it_on_a_host_without_the_sites_settings() {
    let host = Host::with_rails(4);
    host.write("config.toml", "roles = ['compute']\ndevices.exclude = ['mlx5_3']");
    host.file("/etc/nccl.conf", "NCCL_IB_HCA=mlx5_0,mlx5_1\n");
    host.file(&format!("{PORT}/state"), "1: DOWN\n");
    bundle(&host);
    let readme = fs::read_to_string(host.path("rdma-health-bundle/README")).unwrap();
    let words = shlex::split(readme.lines().last().unwrap()).unwrap();
    let elsewhere = Host::with_rails(0);
    elsewhere.write("config.toml", "");
    fs::remove_dir_all(elsewhere.path("root/sys")).unwrap();
    fs::rename(host.path("rdma-health-bundle/sys"), elsewhere.path("root/sys")).unwrap();
    let mut check = elsewhere.check_command(&["--json"]);
    check.envs(words[..2].iter().map(|word| word.split_once('=').unwrap()));
    let replay: Value = serde_json::from_slice(&check.output().unwrap().stdout).unwrap();
    assert_eq!(replay["devices"], host.report(&[])["devices"]);
    assert_eq!(
        (&replay["status"], &replay["findings"][0]["device"]),
        (&"fail".into(), &"mlx5_1".into())
    );
    assert_eq!(replay["rails"].as_array().unwrap().len(), 2);
}

#[test]
fn it_holds_nothing_of_etc_or_of_users_and_no_file_that_was_not_read() {
    let host = Host::with_rails(2);
    host.write("config.toml", "cluster = 'secret'\n[[class]]\nname = 'secret'\nhosts = 'n004'\n");
    host.file("/etc/passwd", "secret:x:1000:1000::/:/bin/sh\n");
    host.file("/etc/nccl.conf", "NCCL_IB_HCA=mlx5,secret\nexport NCCL_IB_TC=secret\n");
    host.file("/etc/ssh/sshd_config", "UsePAM yes\n");
    host.file("/etc/pam.d/sshd", "session required pam_limits.so\n");
    host.file("/etc/security/limits.d/secret.conf", "* - memlock 64\nsecret - memlock 32\n");
    host.file("/proc/700/cgroup", "0::/secret.slice\n");
    host.file("/sys/fs/cgroup/cgroup.controllers", "rdma\n");
    host.file("/sys/fs/cgroup/secret.slice/rdma.max", "mlx5_0 hca_handle=max hca_object=max\n");
    host.file(&format!("{PORT}/counters/port_xmit_data"), "secret\n");
    host.file("/sys/class/infiniband/mlx5_1/device/net/eth1/ifalias", "secret\n");
    assert!(host.report(&[]).to_string().matches("secret").count() > 5);
    bundle(&host);

    let tar = Command::new("gzip").current_dir(host.path("")).args(["-dc", "b.tar.gz"]).output();
    let tar = String::from_utf8_lossy(&tar.unwrap().stdout).into_owned();
    assert!(tar.contains("28.39.1002") && !tar.contains("secret") && !tar.contains("/etc/"));
    let report = fs::read(host.path("rdma-health-bundle/report.json")).unwrap();
    let report: Value = serde_json::from_slice(&report).unwrap();
    assert_eq!(report["rails"][1]["gids"], host.report(&[])["rails"][1]["gids"]);
    assert_eq!(report["rails"][1]["netdev"], "eth1");
}

#[test]
fn it_follows_no_link_out_of_sysfs_and_overwrites_nothing() {
    let host = Host::with_rails(1);
    host.file("/etc/motd", "secret\n");
    host.link("/sys/class/infiniband/mlx5_0/device/vpd", "../../../../../etc/motd");
    bundle(&host);
    let vpd = host.path("rdma-health-bundle/sys/class/infiniband/mlx5_0/device/vpd");
    assert!(host.path("root/sys/class/infiniband/mlx5_0/device/vpd").exists() && !vpd.exists());

    host.write("kept", "mine");
    assert_eq!(host.look(&["bundle", "kept"]).status.code(), Some(3));
    assert_eq!(fs::read_to_string(host.path("kept")).unwrap(), "mine");
}
