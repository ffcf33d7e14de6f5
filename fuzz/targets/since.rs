//! A time that `--since` takes can be printed, and typed again.

#![no_main]

use rdma_health::fuzzing::{local_time, parse_since};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(time) = parse_since(text) {
        assert_eq!(parse_since(&local_time(time)), Ok(time));
    }
});
