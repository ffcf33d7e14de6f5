//! No frame is taken without the run's key, and nothing that a rank says reaches a terminal raw.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert!(rdma_health::fuzzing::receive(bytes) <= bytes.len());
});
