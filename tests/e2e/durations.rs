//! Options and settings that take a duration, given the largest possible values.

use crate::host::Host;

/// The first is one second too long for a `Duration`, and the others only just fit.
const TIMES: [&str; 4] = [
    "18446744073709551615s 1000000000ns",
    "18446744073709551615s",
    "18000000000000000000",
    "500000000000y",
];

#[test]
fn no_option_panics_on_them() {
    let host = Host::new();
    host.write("saved.json", r#"{"schema": 1, "host": "n1", "status": "ok"}"#);
    for time in TIMES {
        for (line, statuses) in [
            ("preflight --timeout", &[64][..]),
            ("cluster saved.json --timeout", &[0, 64]),
            ("cluster saved.json --max-age", &[0, 3, 64]),
            ("cluster saved.json --since", &[0, 64]),
        ] {
            let output = host.run(&line.split(' ').chain([time]).collect::<Vec<_>>());
            assert!(statuses.contains(&output.status.code().unwrap()), "{line} {time}: {output:?}");
        }
    }
}

#[test]
fn the_configuration_refuses_them() {
    let host = Host::new();
    for key in ["interval", "trial_timeout", "links.window"] {
        for time in TIMES {
            host.write("config.toml", &format!("{key} = '{time}'"));
            assert_eq!(host.check(&[]).status.code(), Some(64), "{key} = {time}");
        }
    }
}
