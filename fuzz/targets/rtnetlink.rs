//! The parsed data is no larger than the message, and a repeated notification is not a new change.

#![no_main]

use rdma_health_probes::netlink::messages;
use rdma_health_probes::network::announcements::ChangeFilter;
use rdma_health_probes::network::message::{address, is_of_rdma_device, link, route};

const DELETIONS: [u16; 2] = [17, 21];

libfuzzer_sys::fuzz_target!(|datagram: &[u8]| {
    assert!(!is_of_rdma_device(datagram) || datagram.len() >= "SUBSYSTEM=infiniband".len());
    for (_, body) in messages(datagram) {
        assert!(link(body).and_then(|link| link.name).is_none_or(|name| !name.contains('\0')));
        assert!(address(body).is_none_or(|it| it.ip.is_ipv6() || it.prefix_length <= 32));
        assert!(route(body).is_none_or(|it| 12 + 8 * it.interfaces.len() <= body.len()));
    }
    let (mut filter, watched) = (ChangeFilter::default(), [0, 2].into());
    filter.has_change(datagram, &watched);
    if let [(kind, _)] = Vec::from_iter(messages(datagram))[..] {
        assert!(DELETIONS.contains(&kind) || !filter.has_change(datagram, &watched));
    }
});
