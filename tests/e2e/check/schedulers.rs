//! HTCondor, Flux and Torque in the layouts that the lab lacks.

use serde_json::{Value, json};

use super::{commands, debian, job_memlock, named, slurm_node, verdict};
use crate::host::Host;

const LOW: &str = "8388608/8388608";
const UNLIMITED: &str = "unlimited/unlimited";
const UNKNOWN: &str = "null/null";
const FAILS: &str = "fail, fail memlock_low node";
const CONDOR_CONFIG: &str = "/etc/condor/condor_config";

fn enable(host: &Host, unit: &str, settings: &str) {
    host.file(&format!("/lib/systemd/system/{unit}"), &format!("[Service]\n{settings}\n"));
    host.link(&format!("/etc/systemd/system/multi-user.target.wants/{unit}"), "x");
}

/// The names of the report's launchers other than ssh and systemd.
fn schedulers(report: &Value) -> String {
    let names = report["launchers"].as_array().unwrap().iter().map(|it| it["name"].as_str());
    Vec::from_iter(names.flatten().filter(|it| !["ssh", "systemd"].contains(it))).join(" ")
}

fn job<'a>(report: &'a Value, launcher: &str, resource: &str) -> &'a Value {
    &named(&report["launchers"], "name", launcher)["job"][resource]
}

#[test]
fn a_stopped_pbs_mom_lifts_its_limit_only_if_it_is_known_to_be_openpbss() {
    const TORQUE: &str = "/var/spool/torque/server_name";
    const OPENPBS: &str = "/etc/pbs.conf";
    for (unit, start, files, launcher, memlock) in [
        ("pbs.service", "/opt/pbs/libexec/pbs_init.d start", &[OPENPBS][..], "pbs", UNLIMITED),
        ("pbs.service", "/usr/sbin/pbs_mom", &[OPENPBS, TORQUE], "pbs", UNLIMITED),
        ("pbs.service", "/usr/sbin/pbs_mom", &[TORQUE], "pbs", UNKNOWN),
        ("pbs_mom.service", "/usr/local/sbin/pbs_mom -F", &[TORQUE], "torque", LOW),
        ("pbs_mom.service", "/etc/init.d/pbs_mom start", &[OPENPBS, TORQUE], "torque", LOW),
        ("torque-mom.service", "/usr/sbin/pbs_mom", &[], "torque", LOW),
        ("pbs_mom.service", "/usr/sbin/pbs_mom", &[OPENPBS], "torque", UNKNOWN),
    ] {
        let host = debian();
        enable(&host, unit, &format!("ExecStart={start}"));
        host.file(start.split(' ').next().unwrap(), "#!/bin/sh\nulimit -n 32768\n");
        files.iter().for_each(|file| host.file(file, "PBS_START_MOM=1\n"));
        let report = host.report(&[]);
        assert_eq!(schedulers(&report), launcher, "{unit} {files:?}");
        assert_eq!(job_memlock(&report, launcher), memlock, "{unit} {files:?}");
    }
}

#[test]
fn a_running_pbs_mom_has_one_verdict_under_the_name_that_fits() {
    for (command, files, launcher) in [
        ("pbs_mom", &["/var/lib/torque/server_name"][..], "torque"),
        ("pbs_mom\0-d\0/site/mom", &["/site/mom/server_name"], "torque"),
        ("/opt/torque/sbin/pbs_mom", &["/etc/pbs.conf", "/var/lib/torque/server_name"], "torque"),
        ("pbs_mom", &["/etc/pbs.conf"], "pbs"),
    ] {
        let host = debian();
        host.process(800, "pbs_mom", "8388608");
        host.file("/proc/800/cmdline", &format!("{command}\0"));
        files.iter().for_each(|file| host.file(file, ""));
        let report = host.report(&[]);
        assert_eq!((&*schedulers(&report), &*verdict(&report)), (launcher, FAILS), "{command}");
    }
}

#[test]
fn torque_still_answers_to_the_name_pbs() {
    let host = debian();
    host.service(800, "pbs_mom", "8388608", "pbs_mom.service", "");
    let fix = commands(&host.report(&[]), "memlock_low");
    assert_eq!(fix.last().unwrap(), "systemctl restart pbs_mom.service");
    assert_eq!(job_memlock(&host.report(&["--launcher=pbs"]), "pbs"), LOW);
    for (config, launchers, expected) in [
        ("job_launchers = ['pbs']", "pbs", FAILS),
        ("[[silence]]\nlauncher = 'pbs'", "pbs", "ok"),
        ("[[silence]]\nlauncher = 'torque'", "torque", "ok"),
    ] {
        host.write("config.toml", config);
        let report = host.report(&[]);
        assert_eq!((&*schedulers(&report), &*verdict(&report)), (launchers, expected), "{config}");
    }
}

#[test]
fn htcondor_makes_a_compute_node_only_with_a_startd() {
    for (conf, roles, expected) in [
        ("use ROLE : Execute", json!(["compute"]), FAILS),
        ("DAEMON_LIST = master, startd", json!(["compute"]), FAILS),
        ("use role:get_htcondor_submit", json!(["submit"]), "ok"),
        ("use ROLE : CentralManager", json!([]), "ok"),
        ("include command : /site/roles", json!([]), "unknown"),
    ] {
        let host = debian();
        enable(&host, "condor.service", "");
        host.process(800, "condor_master", "8388608");
        // An ordinary user runs this condor_startd (a glidein), so it is not the host's daemon.
        host.process(801, "condor_startd", "65536");
        host.file("/proc/801/status", "State:\tS\nPPid:\t1\nUid:\t1000\t1000\t1000\t1000\n");
        host.file(CONDOR_CONFIG, conf);
        let report = host.report(&[]);
        assert_eq!(report["roles"], roles, "{conf}");
        assert!(verdict(&report).starts_with(expected), "{conf}: {}", verdict(&report));
    }
    let host = slurm_node("unlimited", "LimitMEMLOCK=infinity", "");
    enable(&host, "condor.service", "");
    host.process(800, "condor_master", "8388608");
    host.file(CONDOR_CONFIG, "use ROLE : Submit");
    assert_eq!(verdict(&host.report(&[])), "ok");
}

#[test]
fn htcondors_configuration_is_found_through_its_unit_or_ours() {
    let host = debian();
    let settings = "LimitMEMLOCK=infinity\nEnvironment=CONDOR_CONFIG=/a _CONDOR_N=3000";
    host.service(800, "condor_startd", "unlimited", "condor.service", settings);
    assert_eq!(host.report(&[])["status"], "unknown");
    host.file("/a", "N = 1\nMAX_FILE_DESCRIPTORS = $(N)");
    assert_eq!(job(&host.report(&[]), "htcondor", "nofile")["soft"], 3000);
    host.file("/b", "STARTER_MAX_FILE_DESCRIPTORS = 2 * 2000");
    host.write("config.toml", "htcondor.conf = '/b'");
    let report = host.report(&[]);
    assert_eq!(
        (&job(&report, "htcondor", "nofile")["soft"], &*verdict(&report)),
        (&json!(null), "ok")
    );
}

#[test]
fn a_wrapper_that_cannot_be_followed_hides_no_low_limit_and_proves_no_good_one() {
    for (memlock, wrapper, expected) in [
        ("unlimited", "#!/bin/sh\nexec \"$@\"\n", UNLIMITED),
        ("unlimited", "#!/bin/sh\n[ -n \"$A\" ] && ulimit -l 64\nexec \"$@\"\n", UNKNOWN),
        ("unlimited", "#!/usr/bin/python3\n", UNKNOWN),
        ("8388608", "#!/usr/bin/python3\n", LOW),
    ] {
        let host = debian();
        host.process(800, "condor_startd", memlock);
        host.file(CONDOR_CONFIG, "USER_JOB_WRAPPER = /site/wrapper");
        host.file("/site/wrapper", wrapper);
        assert_eq!(job_memlock(&host.report(&[]), "htcondor"), expected, "{wrapper}");
    }
}

/// A Flux node with a systemd unit like upstream's, and a broker process with 64 KiB of memlock.
fn flux_node(conf: &str) -> Host {
    let host = debian();
    let start = "ExecStart=/bin/bash -c '\\\n A=/run/user/$UID \\\n /usr/bin/flux broker \\\n \
                 --config-path=/site/flux \\\n -Sstatedir=${STATE_DIRECTORY:-/var/lib/flux} \\\n'";
    enable(&host, "flux.service", &format!("{start}\nUser=flux\nLimitNOFILE=1024:4096"));
    host.process(900, "flux-broker-0", "65536");
    host.file("/site/flux/a.toml", "[bootstrap]\nhosts = [{host = 'm'}, {host = 'm,n00[3-9]'}]\n");
    host.file("/site/flux/b.toml", conf);
    host
}

#[test]
fn flux_takes_memlock_from_its_unit_and_the_rest_from_the_submitter() {
    let host = flux_node("");
    let report = host.report(&[]);
    assert_eq!((&*job_memlock(&report, "flux"), &*verdict(&report)), (LOW, FAILS));
    let [memlock, nofile] = ["memlock", "nofile"].map(|it| job(&report, "flux", it));
    assert_eq!([&memlock["from_submitter"], &nofile["from_submitter"]], [false, true]);
    assert_eq!(nofile["soft"], 4096);

    host.file("/etc/systemd/system/flux.service.d/a.conf", "[Service]\nLimitMEMLOCK=infinity\n");
    assert_eq!(host.report(&["--launcher=flux", "--submitter-memlock=64KiB"])["status"], "ok");
    host.file("/etc/pam.d/flux", "session required pam_limits.so\n");
    assert_eq!(host.report(&[])["status"], "unknown");
}

#[test]
fn flux_fails_no_host_that_it_excludes_or_whose_jobs_the_broker_does_not_start() {
    for (conf, status, roles) in [
        ("resource.exclude = 'm,n[003-004]'", "ok", json!(["submit"])),
        ("resource.exclude = '0,2'", "ok", json!(["submit"])),
        ("resource.exclude = '0-1,3'", "fail", json!(["compute"])),
        ("resource.exclude = 'm'", "fail", json!(["compute"])),
        ("[exec]\r\nservice = \"sdexec\"\r\n", "unknown", json!(["compute"])),
        ("[exec", "unknown", json!(["submit"])),
    ] {
        let report = flux_node(conf).report(&[]);
        assert_eq!((&report["status"], &report["roles"]), (&json!(status), &roles), "{conf}");
    }
}

#[test]
fn a_sites_own_entry_is_the_only_verdict_on_its_daemon() {
    for name in ["htcondor", "condor"] {
        let host = debian();
        host.service(800, "condor_master", "unlimited", "condor.service", "LimitMEMLOCK=infinity");
        host.process(801, "condor_startd", "65536");
        host.write(
            "config.toml",
            &format!("[[launcher]]\nname = '{name}'\nprocess = 'condor_master'"),
        );
        let report = host.report(&[]);
        assert_eq!((&*schedulers(&report), &*verdict(&report)), (name, "ok"));
    }
}
