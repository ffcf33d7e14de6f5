//! Every setting in nccl.conf and ucx.conf has the right line number, and CRLF changes no setting.

#![no_main]

use rdma_health_fuzz::with_crlf;
use rdma_health_probes::library_conf::{parse_nccl, parse_ucx};

/// UCX cuts long lines. CRLF is compared only for lines up to this length, which stay whole.
const UNCUT_BYTES: usize = 197;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes).replace('\r', "");
    let lines: Vec<&str> = text.split('\n').collect();
    let is_uncut = lines.iter().all(|line| line.len() <= UNCUT_BYTES);
    for parse in [parse_nccl, parse_ucx] {
        let read = |text: &str| {
            Vec::from_iter(parse(text, "f").into_iter().map(|it| (it.name, it.value, it.at.line)))
        };
        let settings = read(&text);
        for (_, value, number) in &settings {
            let line = lines[*number as usize - 1];
            assert!(!is_uncut || line.contains(value), "{value:?} is not in {line:?}");
        }
        assert!(!is_uncut || settings == read(&with_crlf(&text)));
    }
});
