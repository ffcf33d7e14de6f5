//! The trace that a silence leaves, and where and until when it holds.

use serde_json::json;

use crate::host::Host;

fn with_silence(keys: &str) -> Host {
    let host = Host::with_rails(1);
    host.process(700, "sshd", "65536");
    let silence = format!("[[silence]]\ncode = 'memlock_low'\n{keys}");
    host.write("config.toml", &format!("roles = ['compute']\njob_launchers = ['ssh']\n{silence}"));
    host
}

#[test]
fn a_silence_holds_on_its_hosts_until_its_date_and_says_what_it_hides() {
    for (keys, holds) in [
        ("", true),
        ("hosts = 'n[001-004]'\nuntil = 2999-01-01", true),
        ("until = '2999-01-01 18:00'", true),
        ("until = 2999-01-01T18:00:00+01:00", true),
        ("hosts = 'n[005-008]'", false),
        ("until = 2020-01-01", false),
    ] {
        let host = with_silence(keys);
        let report = host.report(&[]);
        let text = String::from_utf8(host.check(&[]).stdout).unwrap();
        assert_eq!(report["status"], if holds { "ok" } else { "fail" }, "{keys}");
        assert_eq!(
            report["silences"][0]["hides"],
            json!(holds.then_some(["memlock_low"])),
            "{keys}"
        );
        assert_eq!(text.contains("SILENCED memlock_low"), holds, "{keys}");
    }
}

#[test]
fn an_end_that_would_move_with_each_reading_is_refused() {
    for until in ["'2h'", "'today'", "'18:00'", "'2027-02-30'", "5"] {
        let output = with_silence(&format!("until = {until}")).check(&[]);
        assert_eq!(output.status.code(), Some(64), "{until}");
    }
}

#[test]
fn a_host_without_a_name_neither_fails_nor_passes_by_a_silence_for_some_hosts() {
    let host = with_silence("hosts = 'n004'");
    host.file("/proc/sys/kernel/hostname", "localhost\n");
    assert_eq!(host.report(&[])["status"], "unknown");
}
