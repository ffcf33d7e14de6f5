//! `rdma-health explain` as a user runs it.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

/// The exit status, and all that was printed.
fn explain(args: &[&str], input: &[u8]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdma-health"));
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).arg("explain").args(args);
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
fn a_log_that_cannot_be_read_is_not_pronounced_clean() {
    assert_eq!(explain(&["-"], b"done\n"), (0, "No known RDMA failure in 1 line.\n".into()));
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
