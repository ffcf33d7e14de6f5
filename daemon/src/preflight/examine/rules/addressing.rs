//! What rank 0 must know of a host's addresses, to say why links are dead.

use itertools::Itertools;

use crate::node::facts::Facts;
use crate::node::rules::arp;
use crate::preflight::campaign::addressing::{Addressing, ArpFault, ExtraAddress, arp_advice};
use crate::preflight::results::JobPort;
use crate::report::rail::{Rail, Transport};

const MAX_EXTRA_ADDRESSES: usize = 32;

pub fn of(facts: &Facts, ports: &[JobPort]) -> Addressing {
    let hardware = &facts.hardware;
    let ambiguities = arp::ambiguities(hardware);
    let cure = arp::cure(hardware, &ambiguities);
    let mut found = Addressing {
        // Without the boot's id, rank 0 tells machines apart by their names.
        boot_id: facts.host.boot_id.required().ok().cloned(),
        arp_advice: (!cure.is_empty()).then(|| arp_advice(&cure)),
        ..Addressing::default()
    };
    for (index, port) in (0..=u8::MAX).zip(ports).filter(|it| it.1.transport == Transport::Roce) {
        let is_its = |rail: &Rail| rail.device == port.device && rail.port == u32::from(port.port);
        let rail = hardware.rails.iter().find(|rail| is_its(rail));
        let Some((rail, route)) = rail.zip(port.route.as_ref()) else { continue };
        if let Some(it) = ambiguities.iter().find(|it| is_its(it.rail)) {
            found
                .arp
                .insert(index, if it.is_silent { ArpFault::Silent } else { ArpFault::Contested });
        }
        // A card lists a GID made from its MAC first, which the interface need not have.
        let gids = rail.gids.iter().flatten();
        let mut link_local = gids.clone().filter(|it| it.is_link_local());
        let link_local = link_local.rfind(|it| it.netdev == route.gid.netdev);
        found.link_local.extend(link_local.map(|gid| (index, gid.address)));

        let further = gids.filter(|it| !it.is_link_local() && it.address != route.gid.address);
        let further = further.unique_by(|it| it.address);
        let further = further.map(|it| (it.ip(), it.prefix_length, it.netdev.clone(), true));
        let others = rail.other_addresses.iter();
        let others =
            others.map(|it| (it.address, it.prefix_length, Some(it.netdev.clone()), false));
        found.extra.extend(further.chain(others).map(|(ip, prefix_length, netdev, is_on_port)| {
            ExtraAddress { port: index, ip, prefix_length, netdev, is_on_port }
        }));
    }
    // Temporary IPv6 addresses can be many, and are the least likely to be duplicates.
    found.extra.sort_by_key(|it| it.ip.is_ipv6());
    found.extra.truncate(MAX_EXTRA_ADDRESSES);
    found
}
