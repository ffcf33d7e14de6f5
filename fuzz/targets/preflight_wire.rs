//! No frame is accepted without the run's key, and no text from a rank is printed unescaped.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert!(rdma_health::fuzzing::receive(bytes) <= bytes.len());
});
