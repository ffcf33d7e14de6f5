//! The device and the refused command parsed from a kernel log record both occur in that record.

#![no_main]

use rdma_health_probes::kernel_log::parse;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for record in String::from_utf8_lossy(bytes).split('\n') {
        let refusal = parse(record);
        assert_eq!(refusal, parse(&format!("{record}\n")));
        if let Some(refusal) = refusal {
            for word in [refusal.device, refusal.command] {
                assert!(!word.is_empty() && record.contains(&word), "{word:?}");
            }
        }
    }
});
