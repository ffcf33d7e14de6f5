//! Times and addresses, as logs write them.

use std::net::{IpAddr, Ipv6Addr};

use jiff::Timestamp;
use jiff::tz::TimeZone;
use proptest::prelude::*;

use crate::explain::endpoint::LoggedEndpoint;
use crate::explain::stamp;
use crate::units::hostlist::tests::seeded;

fn read(line: &str, now: &str) -> Option<String> {
    let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
    let now = now.parse::<Timestamp>().unwrap().as_second();
    let seconds = stamp::of_line(line)?.seconds(&zone, now)?;
    Some(Timestamp::from_second(seconds).unwrap().to_string())
}

#[test]
fn a_time_is_local_and_the_last_such_unless_it_says_more() {
    for (line, time) in [
        ("[1798286400.000001] [n1:7:0]", "2026-12-26T12:00"),
        ("libfabric:9:1798286400::efa:cq", "2026-12-26T12:00"),
        ("[2026-12-26 13:00:00] n1:7:9", "2026-12-26T12:00"),
        ("2026/07/01 13:00:00,123 ERROR", "2026-07-01T11:00"),
        ("2026-12-26T13:00:00.5-05:30 n1", "2026-12-26T18:30"),
        ("Sat 2026-12-26 13:00:00 UTC n1", "2026-12-26T13:00"),
        ("Dec 26 13:00:00 n1 a[7]: 2026-12-26T09:00:00Z", "2026-12-26T09:00"),
        ("Jan  2 13:00:00 n1", "2027-01-02T12:00"),
        ("Jan  9 13:00:00 n1", "2026-01-09T12:00"),
        ("Feb 29 13:00:00 n1", "2024-02-29T12:00"),
        ("[Fri Dec 26 13:00:00 2025] x", "2025-12-26T12:00"),
        ("E1231 23:00:00.104586   111 a.cpp:1]", "2026-12-31T22:00"),
        ("E20251231 23:00:00.104586   111 a.cpp:1]", "2025-12-31T22:00"),
        ("[rank0]:[E902 13:00:00.1 a.cpp:1]", "2026-09-02T11:00"),
        ("ERROR 12-26 13:00:00 [core.py:1]", "2026-12-26T12:00"),
    ] {
        assert_eq!(read(line, "2027-01-02T00:00:00Z"), Some(format!("{time}:00Z")), "{line}");
    }
    for line in ["13:00:00 x", "01/02/2026 13:00:00", "2026-02-30 13:00:00", "GID: 00:00:00:00"] {
        assert_eq!(read(line, "2027-01-02T00:00:00Z"), None, "{line}");
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_time_that_is_written_is_read_back(
        seconds in 1_000_000_000..4_000_000_000i64,
        quarters in -48..56i32,
        form in prop::sample::select(
            &["%FT%T%:z", "%F %T.123 %z", "[%F %T]", "E%m%d %T.1", "%b %e %T", "[%s.000001]"][..]
        ),
        age in 0..300 * 86_400i64,
    ) {
        let zone = jiff::tz::Offset::from_seconds(quarters * 900).unwrap().to_time_zone();
        let time = Timestamp::from_second(seconds).unwrap().to_zoned_datetime(zone.clone());
        let found = stamp::of_line(&format!("3: {} n1:10:11 [0]", time.strftime(form))).unwrap();
        let zone = if found.is_exact() { TimeZone::UTC } else { zone };
        prop_assert_eq!(found.seconds(&zone, seconds + age), Some(seconds));
    }

    #[test]
    fn no_text_near_a_time_or_an_address_panics(
        text in "((2026-|E|Jan |from peer |dgid=|\\[|é|[-+T .<@%:,]){0,2}([0-9]{1,4}|1[0-9]:00:00)){0,8}"
    ) {
        stamp::of_record(&text);
        LoggedEndpoint::peer(&text);
        let seconds = stamp::of_line(&text).and_then(|it| it.seconds(&TimeZone::UTC, 0));
        prop_assert!(seconds.is_none_or(|it| Timestamp::from_second(it).is_ok()));
    }

    #[test]
    fn a_peers_address_is_read_back_in_each_form(address in any::<IpAddr>()) {
        let address = address.to_canonical();
        prop_assume!(!address.is_unspecified());
        let gid: Ipv6Addr = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let bytes = gid.octets().map(|byte| format!("{byte:02x}")).join(":");
        for text in [
            format!("remote GID {gid}"),
            format!("localGid ::1 remoteGids{gid} hca mlx5_0"),
            format!("(dlid=49152 dgid={gid} sgid_index=3)"),
            format!("peer_gid={bytes}, peer_lid=0"),
        ] {
            prop_assert_eq!(LoggedEndpoint::peer(&text), LoggedEndpoint { gid: Some(address), ..LoggedEndpoint::default() });
        }
        for text in [format!("from peer {address}<4000> with"), format!("peer_nic: {address}:1@a,")] {
            let peer = LoggedEndpoint::peer(&text);
            prop_assert_eq!((peer.socket, peer.host), (Some(address), None));
        }
    }
}
