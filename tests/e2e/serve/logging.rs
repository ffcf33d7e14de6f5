//! The priorities that the journal is given.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use super::daemon::Host;

/// Names the host's log file as the journal's stream, the way that systemd does.
fn under_journal(host: &Host) -> Command {
    let log = File::create(host.path("log")).unwrap();
    let stream = log.metadata().unwrap();
    let mut command = host.command("127.0.0.1:0");
    command.env("JOURNAL_STREAM", format!("{}:{}", stream.dev(), stream.ino())).stderr(log);
    command
}

#[test]
fn each_verdict_has_its_priority() {
    let host = Host::new();
    host.device("mlx5_0", "0000:01:00.0", "4: ACTIVE");
    host.write("config.toml", "interval = '24h'");
    let command = under_journal(&host);
    let daemon = host.serve_by(command);
    daemon.await_log("\n<6>ok");

    let config = "interval = '24h'\nroles = ['compute']\njob_launchers = ['ours']\n\
                  [[launcher]]\nname = 'ours'\nprocess = 'runner'";
    daemon.host.process(70, "runner", "65536");
    daemon.reload(config);
    daemon.await_log("\n<3>fail ");

    daemon.host.file("/proc/70/limits", "cut short");
    daemon.reload(config);
    daemon.await_log("\n<4>unknown");

    daemon.reload_in_vain("'\n<0>forged");
    daemon.await_log("\n<3>reload failed");
    let log = daemon.log();
    assert!(log.lines().all(|line| ["<3>", "<4>", "<6>"].contains(&&line[..3])), "{log}");
}

#[test]
fn every_line_of_a_fatal_message_is_an_error() {
    let host = Host::new();
    host.write("config.toml", "\"a\\n<7>b\" = 1");
    for (arguments, named) in [(&[][..], "config.toml"), (&["--no-such-flag"], "--no-such-flag")] {
        assert_eq!(under_journal(&host).args(arguments).status().unwrap().code(), Some(64));
        let log = fs::read_to_string(host.path("log")).unwrap();
        assert!(log.contains(named) && log.lines().all(|line| line.starts_with("<3>")), "{log}");
    }
}

#[test]
fn a_redirected_log_has_words_for_priorities() {
    let host = Host::new();
    let mut command = host.command("127.0.0.1:0");
    command.env("JOURNAL_STREAM", "0:0");
    let daemon = host.serve_by(command);
    daemon.reload_in_vain("=");
    let log = daemon.log();
    assert!(log.starts_with(" INFO listening") && log.contains("\nERROR reload failed"), "{log}");
}
