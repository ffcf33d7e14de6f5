//! Saved reports, and folders of them.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{report, summary};

/// A temporary folder whose `reports/` holds one healthy host's report.
fn workspace() -> TempDir {
    let root = tempfile::tempdir().unwrap();
    save(&root, "n1.json", report("n1"));
    root
}

fn save(root: &TempDir, name: &str, content: impl AsRef<[u8]>) {
    let path = root.path().join("reports").join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

/// The exit status, and all that was printed, on one line.
fn run_in(folder: impl AsRef<Path>, args: &[&str]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdma-health"));
    let output = command.current_dir(folder).args(args).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), printed.split_whitespace().collect::<Vec<_>>().join(" "))
}

fn failing() -> String {
    json!({"schema": 1, "host": "n2", "status": "fail", "collected_at": "2001-01-01T00:00:00Z"})
        .to_string()
}

#[test]
fn a_directory_of_reports_loads_however_an_editor_saved_them() {
    let directory = tempfile::tempdir().unwrap();
    let save = |name, text: String| std::fs::write(directory.path().join(name), text).unwrap();
    save("a.json", report("n1"));
    save("b.json", format!("\u{feff}{}\r\n", report("n2").replace(',', ",\r\n\t")));
    save("notes.txt", "not a report".into());
    let summary = summary(&[directory.path().to_str().unwrap()]);
    assert_eq!(summary["status"], "ok");
    assert_eq!(summary["passed_over"], json!([directory.path().join("notes.txt")]));
    assert_eq!(summary["groups"][0]["hosts"]["list"], "n[1-2]");
}

#[test]
fn a_report_is_read_whatever_its_name() {
    for name in ["N2.JSON", "n2.json.txt", "n2", ".n2.out", "rack7/n2/report.json"] {
        let root = workspace();
        save(&root, name, failing());
        std::os::unix::fs::symlink(".", root.path().join("reports/loop")).unwrap();
        let (status, text) = run_in(&root, &["cluster", "reports/"]);
        assert!(status == 2 && text.starts_with("2 hosts"), "{name}: {text}");
    }
}

#[test]
fn what_may_hold_a_report_and_cannot_be_read_is_named_and_is_not_ok() {
    let (cut_short, tar) = (failing().replace('}', ""), [&[0; 257][..], b"ustar"].concat());
    for (name, content, reason) in [
        ("n2.json.gz", &b"\x1f\x8b\x08\0"[..], "zcat"),
        ("n2.zst", b"\x28\xb5\x2f\xfd", "zstdcat"),
        ("n2.br", b"\x1b\x03\x80\x11\xf2\x05", "not text"),
        ("all.tar", &tar, "tar -xf"),
        ("n2.out", b"\xff\xfe{\0", "UTF-16"),
        ("n2.out", cut_short.as_bytes(), "EOF"),
        ("n2.txt", include_bytes!("../check/golden/report.txt"), "check --json"),
        ("n2.json.tmp", b"", "empty"),
    ] {
        let root = workspace();
        save(&root, name, content);
        let (status, text) = run_in(&root, &["cluster", "reports/"]);
        assert!(status == 3 && text.contains(name) && text.contains(reason), "{name}: {text}");
    }
    let root = workspace();
    std::os::unix::fs::symlink("gone", root.path().join("reports/n2")).unwrap();
    let (status, text) = run_in(&root, &["cluster", "reports/"]);
    assert!(status == 3 && text.contains("reports/n2: cannot read"), "{text}");
}

#[test]
fn a_name_that_exists_is_read_from_the_disk() {
    let root = workspace();
    save(&root, "localhost", failing());
    save(&root, "job.log", "n2: Couldn't allocate MR\n");
    let inside = root.path().join("reports");
    assert_eq!(run_in(&root, &["cluster", "reports"]).0, 2);
    assert_eq!(run_in(&inside, &["cluster", "localhost"]).0, 2);
    let (_, text) = run_in(&root, &["explain", "reports/job.log", "--cluster", "reports"]);
    assert!(text.contains("OLD n2") && text.contains("no such fault"), "{text}");

    save(&root, "localhost", "notes");
    let (status, text) = run_in(&inside, &["cluster", "localhost"]);
    assert!(status == 3 && text.contains("write NAME:10791"), "{text}");
}

#[test]
fn an_old_report_keeps_its_exit_status_unless_a_limit_is_given() {
    let root = workspace();
    save(&root, "n1.json", failing().replace("fail", "ok"));
    let (status, json) = run_in(&root, &["cluster", "--json", "reports"]);
    let old = &serde_json::from_str::<Value>(&json).unwrap()["old"][0];
    assert_eq!((status, &old["collected_at"]), (0, &json!("2001-01-01T00:00:00Z")));
    assert!(old["age_seconds"].as_u64() > Some(20 * 365 * 86_400));
    assert_eq!(run_in(&root, &["cluster", "--max-age=2d", "reports"]).0, 3);
}

#[test]
fn rails_and_events_are_read_from_saved_reports_and_an_old_report_is_unknown() {
    let root = workspace();
    for (host, mtu, second) in [("n2", 4096, 11), ("n3", 4096, 30), ("n4", 1024, 12)] {
        let mut report: Value = serde_json::from_str(&report(host)).unwrap();
        // The MTU is written as a float, as some JSON tools rewrite integers.
        report["rails"] = json!([{"device": "mlx5_3", "port": 1, "transport": "roce",
            "active": true, "mtu": f64::from(mtu)}]);
        report["events"] = json!([{"time": format!("2001-01-01T03:02:{second}Z"), "kind": "port",
            "device": "mlx5_3", "port": 1, "what": "state", "before": "active", "after": "down"}]);
        save(&root, host, report.to_string());
    }
    let folder = root.path().join("reports");
    let summary = summary(&[folder.to_str().unwrap(), "--since", "2001-01-01T03:02:12Z"]);
    assert_eq!(summary["status"], "warn");
    assert_eq!(summary["findings"][0]["code"], "mtu_unlike_peers");
    assert_eq!(summary["findings"][0]["hosts"]["list"], "n4");
    assert_eq!(summary["libraries"][0]["variables"]["NCCL_IB_HCA"]["value"], "=mlx5_3:1");
    assert_eq!(summary["libraries"][0]["unknown"]["list"], "n1");
    assert_eq!(summary["events"][0]["hosts"]["list"], "n[3-4]");
    assert_eq!(summary["events"][0]["last_time"], "2001-01-01T03:02:30Z");
    assert_eq!(summary["without_events"]["list"], "n1");

    let (_, text) = run_in(&root, &["cluster", "--since", "2001-01-01 03:00 UTC", "reports"]);
    assert!(text.contains("n[2-4]: mlx5_3 went down"), "{text}");
    assert!(!run_in(&root, &["cluster", "reports"]).1.contains("went down"));
    let (status, text) = run_in(&root, &["cluster", "--since", "teatime", "reports"]);
    assert!(status != 0 && text.contains("\"teatime\" is not a time"), "{text}");
}

#[test]
fn a_fleet_of_several_versions_is_shown_and_is_no_fault() {
    let root = workspace();
    assert!(!run_in(&root, &["cluster", "reports"]).1.contains("versions"));
    for host in ["n2", "n3"] {
        let mut newer: Value = serde_json::from_str(&report(host)).unwrap();
        newer["version"] = json!("0.9.0+20300101000000.gabcdef0");
        save(&root, host, newer.to_string());
    }
    let (status, text) = run_in(&root, &["cluster", "reports"]);
    let listed = "2 versions of rdma-health: 0.9.0+20300101000000.gabcdef0: n[2-3] 0.1.0: n1";
    assert!(status == 0 && text.contains(listed), "{text}");
    let versions = &summary(&[root.path().join("reports").to_str().unwrap()])["versions"];
    assert_eq!(versions[1], json!({"version": null, "hosts": {"list": "n1", "count": 1}}));
}
