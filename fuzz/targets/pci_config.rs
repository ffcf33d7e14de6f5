//! The search through a function's PCI capabilities ends, and later bytes do not change its result.

#![no_main]

use rdma_health_probes::pcie::acs_control;

libfuzzer_sys::fuzz_target!(|extended: &[u8]| {
    let config = [&[0; 0x100], extended].concat();
    if let Some(control) = acs_control(&config[..0x100 + extended.len() / 2]) {
        assert_eq!(acs_control(&config), Some(control));
    }
});
