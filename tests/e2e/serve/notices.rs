//! What the daemon is told on its socket: the outcomes of runs, drains and mutes.

use std::os::unix::process::CommandExt;

use serde_json::{Value, json};

use super::daemon::{Daemon, Reply, eventually, exchange, is_root};
use super::history::{node, reboot, start};

const NOBODY: u32 = 65534;

fn request(notice: &Value) -> String {
    let body = notice.to_string();
    let head = "POST /v1/notice HTTP/1.1\r\nHost: n\r\nConnection: close\r\nContent-Length";
    format!("{head}: {}\r\n\r\n{body}", body.len())
}

fn tell(daemon: &Daemon, notice: &Value) -> Reply {
    exchange(daemon.socket(), &request(notice)).unwrap()
}

fn outcome(is_private: bool, passed: &[&str], faults: &[&str]) -> Value {
    let port = json!({
        "device": "mlx5_1", "port": 1, "passed": passed, "faults": faults, "is_conclusive": true,
    });
    json!({"run": {"is_private": is_private, "ports": [port]}})
}

fn verdict(daemon: &Daemon, drained_for: &str) -> String {
    let line = daemon.local(&format!("/v1/check?drained_for={drained_for}")).body;
    line.split(':').next().unwrap().into()
}

fn history(daemon: &Daemon, kind: &str) -> Vec<Value> {
    let events = daemon.local("/v1/history").json()["events"].take();
    let of_kind = events.as_array().unwrap().iter().filter(|it| it["kind"] == kind);
    of_kind.filter(|it| it["what"] != "run").map(|it| it["after"].clone()).collect()
}

fn as_root() -> bool {
    if !is_root() {
        eprintln!("SKIPPED: this test needs root");
    }
    is_root()
}

#[test]
fn a_trusted_blame_fails_the_node_across_a_reboot_until_it_is_cleared() {
    if !as_root() {
        return;
    }
    let daemon = start(node());
    assert_eq!(tell(&daemon, &outcome(true, &[], &["path_dead"])).json(), json!({"trusted": true}));
    assert_eq!(verdict(&daemon, ""), "fail path_dead");
    tell(&daemon, &json!({"drain": {"launcher": "ssh", "codes": ["path_dead"]}}));

    let daemon = reboot(daemon, |_| ());
    tell(&daemon, &outcome(false, &["reach"], &[]));
    assert_eq!(verdict(&daemon, "path_dead"), "fail path_dead");
    let series = r#"{code="path_dead",device="mlx5_1",port="1",state="confirmed"}"#;
    assert!(daemon.remote("/metrics").body.contains(series));
    tell(&daemon, &outcome(true, &["reach"], &[]));
    assert_eq!(verdict(&daemon, "path_dead"), "ok");
    tell(&daemon, &json!({"drain": {"launcher": "ssh", "codes": []}}));
    assert_eq!(history(&daemon, "preflight"), ["confirmed", "cleared"]);
    assert_eq!(history(&daemon, "drain"), [json!("path_dead"), Value::Null]);
}

#[test]
fn a_lost_or_damaged_record_resumes_nothing() {
    if !as_root() {
        return;
    }
    let daemon = start(node());
    assert_eq!(verdict(&daemon, "path_dead"), "unknown path_dead");
    let daemon = reboot(daemon, |host| host.write("state/marks.json", "{\"serial\":"));
    assert_eq!(verdict(&daemon, ""), "unknown source_unreadable");
    assert!(daemon.host.run(&["forget", "--blame", "--socket=http.sock"]).status.success());
    assert_eq!(verdict(&reboot(daemon, |_| ()), ""), "ok");
}

#[test]
fn a_record_that_came_with_a_disk_image_is_dropped() {
    if !as_root() {
        return;
    }
    let daemon = start(node());
    tell(&daemon, &outcome(true, &[], &["path_dead"]));
    let clone = reboot(daemon, |host| host.file("/proc/sys/kernel/hostname", "n005\n"));
    assert_eq!(verdict(&clone, ""), "ok");
}

#[test]
fn a_flood_of_untrusted_outcomes_fails_nothing_and_displaces_no_event() {
    let daemon = start(node());
    let firmware = "/sys/class/infiniband/mlx5_0/fw_ver";
    for version in 0..3 {
        daemon.host.file(firmware, &format!("28.40.{version}\n"));
        eventually("the change", || (history(&daemon, "device").len() > version).then_some(()));
    }
    let codes = ["path_dead", "path_mtu", "link_slow", "memlock_low", "<b>"];
    for number in 0..1500 {
        let reply = tell(&daemon, &outcome(false, &["reach"], &[codes[number % codes.len()]]));
        assert!([200, 429].contains(&reply.status), "{reply:?}");
    }
    eventually("the suspicions", || (history(&daemon, "preflight").len() == 3).then_some(()));
    let report = daemon.remote("/v1/report");
    let findings = report.json()["findings"].take();
    let grades = findings.as_array().unwrap().iter().map(|it| json!([it["severity"], it["scope"]]));
    assert_eq!(Vec::from_iter(grades), vec![json!(["info", "job"]); 3]);
    assert_eq!((verdict(&daemon, ""), history(&daemon, "device").len()), ("ok".into(), 3));
    assert!(!report.body.contains("<b>") && history(&daemon, "finding").is_empty());
}

#[test]
fn a_notice_is_refused_over_tcp_and_when_it_is_malformed() {
    let daemon = start(node());
    let dead = outcome(true, &[], &["path_dead"]);
    assert_eq!(exchange(daemon.tcp(), &request(&dead)).unwrap().status, 403);
    let huge = json!({"mute": {"seconds": 1, "reason": "x".repeat(40_000)}});
    for notice in [json!({"reboot": 1}), json!({"drain": {"launcher": "x", "codes": []}}), huge] {
        assert_eq!(tell(&daemon, &notice).status, 400);
    }
    assert_eq!(daemon.remote("/v1/report").json()["findings"], json!([]));
}

#[test]
fn only_root_mutes_and_the_mute_is_in_sight_until_it_ends() {
    if !as_root() {
        return;
    }
    let daemon = start(node());
    let mute = |daemon: &Daemon, options: &[&str]| {
        daemon.host.program(&[&["mute", "--socket=http.sock"], options].concat())
    };
    let options = ["--for", "2h", "--reason", "new <cable>"];
    // The build's folder may be closed to other users, and a descriptor is not.
    let binary = std::fs::File::open(env!("CARGO_BIN_EXE_rdma-health")).unwrap();
    let mut by_user = std::process::Command::new("/proc/self/fd/0");
    by_user.stdin(binary).uid(NOBODY).arg("mute").args(options);
    std::fs::set_permissions(
        daemon.host.path(""),
        std::os::unix::fs::PermissionsExt::from_mode(0o755),
    )
    .unwrap();
    let refused = by_user.arg("--socket").arg(daemon.host.path("http.sock")).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("only for root"), "{refused:?}");
    assert_eq!(
        mute(&daemon, &["--for=31d", "--reason=x"]).output().unwrap().status.code(),
        Some(64)
    );

    assert!(mute(&daemon, &options).output().unwrap().status.success());
    let daemon = reboot(daemon, |_| ());
    assert_eq!(daemon.remote("/v1/report").json()["mute"]["reason"], "new <cable>");
    assert!(daemon.remote("/").body.contains("new &lt;cable&gt;"));
    let series = r#"mute_end_timestamp_seconds{host="n004",reason="new <cable>"}"#;
    assert!(daemon.remote("/metrics").body.contains(series));
    let cluster = daemon.host.run(&["cluster", &daemon.address.to_string()]).stdout;
    assert!(String::from_utf8_lossy(&cluster).contains("MUTED n004 until"));

    assert!(mute(&daemon, &["--end"]).output().unwrap().status.success());
    assert_eq!(daemon.remote("/v1/report").json().get("mute"), None);
    let events = |until: &str| {
        let output =
            daemon.host.run(&["history", "--socket=http.sock", "--json", "--until", until]);
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["events"].as_array().unwrap().len()
    };
    assert_eq!([events("1h"), events("now")], [0, 2]);
}
