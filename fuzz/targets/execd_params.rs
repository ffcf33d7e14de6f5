//! Grid Engine's `execd_params` unwraps to one line, and each limit in it parses back once printed.

#![no_main]

use rdma_health_fuzz::with_crlf;
use rdma_health_probes::limit::Limit;
use rdma_health_probes::sge::{ExecdParams, params_line, parse_value};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let line = params_line(&text);
    assert_eq!(line, params_line(&with_crlf(&text)));
    assert!(!line.as_ref().is_some_and(|line| line.contains(['\n', '\r'])));
    let params = ExecdParams::supplied(line.as_deref().unwrap_or(&text));
    for (key, value) in params.words().filter_map(|word| word.split_once('=')).take(32) {
        assert!(params.value(&key.to_ascii_uppercase()).is_some());
        if let Some(Limit::Finite(bytes)) = parse_value(value) {
            assert_eq!(parse_value(&bytes.to_string()), Some(Limit::Finite(bytes)));
            assert!(value.chars().all(|c| c.is_ascii_alphanumeric() || c == '.'), "{value}");
        }
    }
});
