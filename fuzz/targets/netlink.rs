//! The parsed data is no larger than the datagram, and truncation changes no earlier message.

#![no_main]

use rdma_health_probes::netlink::{CHEAP_KINDS, COSTLY_KINDS, messages, owners, summary};

libfuzzer_sys::fuzz_target!(|datagram: &[u8]| {
    let all: Vec<_> = messages(datagram).collect();
    assert!(all.iter().map(|(_, body)| 16 + body.len()).sum::<usize>() <= datagram.len());
    assert!(all.starts_with(&Vec::from_iter(messages(&datagram[..datagram.len() / 2]))));
    for (_, body) in all {
        if let Some((name, summary)) = summary(body) {
            assert!(!name.contains('\0'));
            assert!(summary.in_use.len() * 20 <= body.len());
        }
        for kind in CHEAP_KINDS.into_iter().chain(COSTLY_KINDS) {
            assert!(owners(body, kind).count() * 12 <= body.len());
        }
    }
});
