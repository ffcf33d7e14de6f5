//! `rdma-health explain` as a user runs it.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

/// The exit status, and all that was printed.
fn explain(args: &[&str], input: &[u8]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdma-health"));
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).arg("explain").args(args);
    command.env("TZ", "EET-2");
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), printed)
}

#[test]
fn json_gives_each_matchs_line_stack_step_and_cause() {
    let log = b"starting \xff\r\n3: libibverbs: Warning: RLIMIT_MEMLOCK is 0 bytes.\r\n";
    let (status, json) = explain(&["--json"], log);
    let found = &serde_json::from_str::<Value>(&json).unwrap()["matches"][0];
    let fields = ["line", "stack", "step", "cause", "memlock"].map(|name| found[name].to_string());
    assert_eq!((status, fields.join(" ")), (1, r#"2 "libibverbs" "mr" "memlock" 0"#.into()));
}

#[test]
fn a_timeout_is_traced_to_the_peers_flap_in_saved_reports() {
    let mut report: Value =
        serde_json::from_str(include_str!("../../examples/c3/n001.json")).unwrap();
    let gids = json!([{"index": 3, "address": "::ffff:10.3.0.1"}]);
    report["rails"] = json!([{"device": "mlx5_3", "port": 1, "gids": gids}]);
    report["events"] = json!([{
        "time": "2026-01-31T01:02:11Z", "kind": "port", "device": "mlx5_3", "port": 1,
        "what": "state", "before": "active", "after": "down",
    }]);
    let saved = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&saved, report.to_string()).unwrap();
    let log = b"[2026-01-31 03:02:45] n004:7:9 [0] p2p.cc:1 NCCL WARN NET/IB: Got completion from \
                peer 10.3.0.1<4000> with status=12 opcode=0 vendor_err=129 hca mlx5_3\n";
    let (status, json) = explain(&["--json", "--cluster", saved.path().to_str().unwrap()], log);
    let found: Value = serde_json::from_str(&json).unwrap();
    let summary = "link (line 1). n001's mlx5_3 went down at 03:02:11 +02:00 on 2026-01-31.";
    assert_eq!((status, &found["conclusion"]["summary"]), (2, &json!(summary)));
    let connection = &found["connections"][0];
    assert_eq!(connection["time"], "2026-01-31T01:02:45Z");
    assert_eq!(connection["peer"]["events"][0]["after"], "down");
}

#[test]
fn a_log_that_cannot_be_read_is_not_pronounced_clean() {
    let clean = "No known RDMA failure in 1 line.\n\
                 If the job hung or was slow, `srun rdma-health preflight` tests its nodes.\n";
    assert_eq!(explain(&["-"], b"done\n"), (0, clean.into()));
    for (args, input, cause) in [
        (&[][..], &b"\x1f\x8b\x08\0"[..], "zcat"),
        (&[], b"\xff\xfeC\0o\0", "UTF-16"),
        (&[], b"BZh11AY&SY", "bzcat"),
        (&[], b"\x04\x22\x4d\x18", "lz4cat"),
        (&[], b"PK\x03\x04", "unzip"),
        (&[], b"\x78\x9c\x03\x11\xf2\x05", "not text"),
        (&[], b"done\n\x1f\x8b\x08\0", "line 2 it is compressed"),
        (&[], b"See attached.\n\nH4sIAAAAAAAAA8tIzcnJ5wIA\n", "base64 -d"),
        (&[], b"begin 644 job.log\n", "uudecode"),
        (&["no-such.log"], b"", "no-such.log: No such file"),
        (&["daemon"], b"", "Is a directory"),
    ] {
        let (status, message) = explain(args, input);
        assert!(status == 64 && message.contains(cause), "{message}");
    }
}
