//! The limits predicted for each launcher's jobs, and how each launcher affects the status.

use std::process::Command;

use super::{commands, debian, job_memlock, named, slurm_node, verdict};
use crate::host::Host;

const UNLIMITED: &str = "unlimited/unlimited";
const NO_LIMIT: &str = "LimitMEMLOCK=infinity";

#[test]
fn where_pam_limits_starts_depends_on_the_distribution() {
    for (release, expected) in [
        ("ID=debian\nVERSION_ID=12", "34359738368/34359738368"),
        ("ID=debian\nVERSION_ID=13", "8388608/8388608"),
        ("ID=rocky\nID_LIKE=\"rhel centos\"\nVERSION_ID=9.4", "8388608/8388608"),
    ] {
        let host = debian();
        host.file("/etc/os-release", release);
        host.file("/etc/security/limits.conf", "");
        assert_eq!(job_memlock(&host.report(&[]), "ssh"), expected, "{release}");
    }
}

#[test]
fn the_wildcard_passes_root_by_on_debian_alone() {
    let host = debian();
    assert_eq!(job_memlock(&host.report(&["--user=root"]), "ssh"), "34359738368/34359738368");
    host.file("/etc/os-release", "ID=rhel\nVERSION_ID=8.10");
    assert_eq!(job_memlock(&host.report(&["--user=root"]), "ssh"), UNLIMITED);
}

#[test]
fn a_limit_above_slurmds_hard_one_is_cut_down_or_dropped_by_version() {
    let host = slurm_node("65536 1073741824", "LimitMEMLOCK=64K:1G", "");
    for (config, expected, status) in [
        ("slurm.version = '21.08.6'", "65536/1073741824", "fail"),
        ("slurm.version = '21.08.7'", "1073741824/1073741824", "warn"),
        ("", "null/1073741824", "unknown"),
    ] {
        host.write("config.toml", config);
        let report = host.report(&[]);
        assert_eq!(
            (&*job_memlock(&report, "slurm"), &report["status"]),
            (expected, &status.into())
        );
    }
}

#[test]
fn a_submitters_or_a_users_limit_is_never_the_nodes_fault() {
    let host = slurm_node("unlimited", NO_LIMIT, "");
    let report = host.report(&["--launcher=slurm", "--submitter-memlock=64KiB"]);
    assert_eq!(verdict(&report), "fail, fail memlock_low job");

    host.file("/etc/security/limits.conf", "alice - memlock 128\n* - memlock unlimited\n");
    assert_eq!(
        verdict(&host.report(&["--launcher=ssh", "--user=alice"])),
        "fail, fail memlock_low job"
    );
    assert_eq!(verdict(&host.report(&[])), "ok, warn memlock_low_for_some_users job");
    assert!(!host.serve().remote("/v1/report").body.contains("alice"));
}

#[test]
fn a_launcher_weighs_by_what_else_runs_and_by_being_named() {
    let host = debian();
    host.file("/etc/security/limits.conf", "* - memlock 64\n");
    host.service(900, "containerd", "8388608", "containerd.service", "");
    assert_eq!(verdict(&host.report(&[])), "fail, fail memlock_low node");

    host.service(812, "slurmd", "unlimited", "slurmd.service", NO_LIMIT);
    host.file("/etc/slurm/slurm.conf", "");
    assert_eq!(verdict(&host.report(&[])), "warn, warn memlock_low node");
    assert_eq!(host.report(&["--launcher=ssh"])["status"], "fail");
    assert_eq!(host.report(&["--launcher=slurm"])["status"], "ok");
    assert_eq!(host.report(&["--launcher=pbs"])["status"], "unknown");

    host.write("config.toml", "job_launchers = ['containerd']\n[[silence]]\nlauncher = 'ssh'");
    let report = host.report(&[]);
    assert_eq!(verdict(&report), "fail, fail memlock_low node");
    assert_eq!(report["findings"][0]["launcher"], "containerd");
}

#[test]
fn other_launchers_hand_down_their_lowest_daemons_limits() {
    let host = debian();
    host.process(800, "sbatchd", "unlimited");
    host.process(801, "res", "65536");
    host.process(802, "pbs_mom", "unlimited");
    host.process(803, "a-broker-with-a", "131072");
    host.write("config.toml", "[[launcher]]\nname = 'flux'\nprocess = 'a-broker-with-a-long-name'");
    let report = host.report(&[]);
    let limits = ["lsf", "pbs", "flux"].map(|launcher| job_memlock(&report, launcher));
    assert_eq!(limits, ["65536/65536", UNLIMITED, "131072/131072"]);
    assert_eq!(commands(&report, "memlock_low"), ["prlimit --pid 801 --memlock=unlimited"]);
}

#[test]
fn without_an_hca_only_what_is_sent_counts() {
    let host = debian();
    std::fs::remove_dir_all(host.path("root/sys/class/infiniband")).unwrap();
    host.file("/etc/security/limits.conf", "* - memlock 64\n");
    assert_eq!(verdict(&host.report(&[])), "ok");
    host.file("/etc/slurm/slurm.conf", "");
    assert_eq!(verdict(&host.report(&[])), "fail, fail slurm_propagates_low_memlock submit");
    host.file("/etc/slurm/slurm.conf", "PropagateResourceLimitsExcept=MEMLOCK\r\n");
    assert_eq!(verdict(&host.report(&[])), "ok");
}

#[test]
fn a_warning_does_not_hide_an_unknown() {
    for (slurm_conf, has_unknown) in [("", false), ("Include slurm.conf\n", true)] {
        let host = slurm_node("unlimited", NO_LIMIT, slurm_conf);
        host.file("/etc/security/limits.conf", "* - memlock 64\n");
        let report = host.report(&[]);
        assert_eq!(report["status"], "warn");
        assert_eq!(report["has_unknown"], has_unknown);
        host.write("saved.json", &report.to_string());
        let mut earlier = report.clone();
        earlier.as_object_mut().unwrap().retain(|key, _| key != "version" && key != "has_unknown");
        host.write("earlier.json", &earlier.to_string());
        let cluster = |file| host.run(&["cluster", file]);
        for output in [host.check(&[]), cluster("saved.json"), cluster("earlier.json")] {
            let text = String::from_utf8(output.stdout).unwrap().to_lowercase();
            assert_eq!(text.lines().next().unwrap().contains("unknown"), has_unknown, "{text}");
            assert_eq!(output.status.code(), Some(1));
        }
        let daemon = host.serve();
        assert_eq!(daemon.remote("/v1/check").body.contains("Also unknown: "), has_unknown);
        let sample = format!("\nrdma_health_has_unknown {}\n", u8::from(has_unknown));
        assert!(daemon.remote("/metrics").body.contains(&sample));
    }
}

#[test]
fn a_malformed_file_costs_its_launcher_alone() {
    let host = slurm_node("unlimited", NO_LIMIT, "Include slurm.conf\n");
    let report = host.report(&[]);
    assert_eq!(verdict(&report), "unknown, info source_unreadable node");
    assert_eq!(named(&report["sources"], "name", "slurm_conf")["state"], "malformed");
    assert_eq!(job_memlock(&report, "ssh"), UNLIMITED);

    host.file("/etc/slurm/slurm.conf", "");
    host.file("/etc/ssh/sshd_config", "Include sshd_config\n");
    assert_eq!(verdict(&host.report(&[])), "ok, info source_unreadable node");
    assert_eq!(host.report(&["--launcher=ssh"])["status"], "unknown");
}

#[test]
fn a_word_that_systemd_does_not_know_has_no_effect() {
    let host = slurm_node("8388608", "LimitMEMLOCK=unlimited", "");
    let expected = "fail, fail memlock_low node, warn setting_has_no_effect node";
    assert_eq!(verdict(&host.report(&[])), expected);
}

/// Runs a fix's edits on the made-up host's files.
fn edit_as_told(host: &Host, code: &str, options: &[&str]) {
    let edits =
        commands(&host.report(options), code).into_iter().filter(|it| !it.starts_with("systemctl"));
    for command in edits {
        let mut shell = Command::new("sh");
        shell.current_dir(host.path("")).args(["-ec", &command.replace("/etc/", "root/etc/")]);
        assert!(shell.status().unwrap().success(), "{command}");
    }
    assert!(!host.path("ran").exists(), "a name from the host ran as a command");
}

#[test]
fn fixes_outrank_the_lines_that_they_mend() {
    for (file, lines) in [
        ("limits.conf", "alice -\n"),
        ("limits.conf", "alice soft memlock 64\n:1000 hard memlock 64"),
        ("limits.d/zzz.conf", "* - memlock 64\n"),
        ("limits.d/zzz $(touch ran) 'x.conf", "alice - memlock 64\n"),
    ] {
        let host = debian();
        host.file(&format!("/etc/security/{file}"), lines);
        edit_as_told(&host, "memlock_low", &["--user=alice"]);
        assert_eq!(job_memlock(&host.report(&["--user=alice"]), "ssh"), UNLIMITED, "{lines}");
    }
}

#[test]
fn a_ulimit_in_a_start_script_is_blamed_and_mended() {
    let host = slurm_node("65536", &format!("{NO_LIMIT}\nExecStart=/etc/init.d/slurmd start"), "");
    host.file("/etc/init.d/slurmd", "#!/bin/sh\nulimit -n 4096; ulimit -l 64 && bash -l x\n");
    let summary = host.report(&[])["findings"][0]["summary"].to_string();
    assert!(summary.contains("/etc/init.d/slurmd:2"), "{summary}");
    edit_as_told(&host, "memlock_low", &[]);
    let script = std::fs::read_to_string(host.path("root/etc/init.d/slurmd")).unwrap();
    assert!(script.ends_with("ulimit -l unlimited && bash -l x\n"), "{script}");
    let report = host.report(&[]);
    let next = &named(&report["launchers"], "name", "slurm")["next_start"];
    assert_eq!(
        (&next["memlock"]["soft"], &next["nofile"]["soft"]),
        (&"unlimited".into(), &4096.into())
    );
    assert_eq!(
        commands(&report, "memlock_low").last().unwrap(),
        "systemctl restart slurmd.service"
    );
}

#[test]
fn a_ulimit_in_a_profile_warns_either_way_since_it_may_not_be_reached() {
    let host = debian();
    host.file("/etc/slurm/slurm.conf", "");
    host.file("/etc/profile.d/site.sh", "ulimit -S -l 64\n");
    assert_eq!(verdict(&host.report(&[])), "warn, warn submit_shell_memlock_low submit");
    edit_as_told(&host, "submit_shell_memlock_low", &[]);
    assert_eq!(verdict(&host.report(&[])), "ok");

    let sent = |hard: &str| {
        host.file(
            "/etc/security/limits.conf",
            &format!("* soft memlock 64\n* hard memlock {hard}"),
        );
        named(&host.report(&[])["findings"], "code", "slurm_propagates_low_memlock")["severity"]
            .clone()
    };
    assert_eq!([sent("unlimited"), sent("64")], ["warn", "fail"]);
}

#[test]
fn wrong_usage_exits_with_64_and_names_the_cause() {
    let host = debian();
    for (option, named) in [
        ("--launcher=slrum", "slrum"),
        ("--user=mallory", "mallory"),
        ("--submitter-memlock=64K", "64K"),
    ] {
        let output = host.check(&[option]);
        assert_eq!(output.status.code(), Some(64), "{option}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(named), "{output:?}");
    }
}
