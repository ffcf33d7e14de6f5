//! Lines are counted as grep counts them, however the log arrives, and every log is explained.

#![no_main]

use std::io::BufReader;

use rdma_health::fuzzing::{TimeZone, conclude, scan};
use rdma_health::hostlist::Hostlist;

libfuzzer_sys::fuzz_target!(|log: &[u8]| {
    let whole = scan(log, true).unwrap();
    assert_eq!(whole.lines, log.split_inclusive(|&byte| byte == b'\n').count() as u64);
    assert_eq!(whole, scan(BufReader::with_capacity(7, log), true).unwrap());
    for entry in &whole.matches {
        assert!((1..=whole.lines).contains(&entry.line));
        if !entry.hosts.is_empty() {
            let hosts = Hostlist::parse(&entry.folded_hosts()).unwrap();
            assert_eq!(entry.hosts, hosts.iter().collect());
        }
    }
    for connection in &whole.connections {
        assert!((1..=whole.lines).contains(&connection.line));
        connection.time.map(|time| time.seconds(&TimeZone::UTC, 0));
    }
    let found = !whole.matches.is_empty();
    let explanation = conclude(whole, None);
    assert_eq!(explanation.conclusion.is_some(), found);
    serde_json::to_string(&explanation).unwrap();
});
