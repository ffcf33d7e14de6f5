use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rdma_health_probes::netlink::{
    CHEAP_KINDS, COSTLY_KINDS, Counts, Summary, messages, owners, summary,
};

/// The netlink attribute type of each object kind's table. Its entries have that type plus one.
const TABLES: &[(&str, u16)] = &[("ctx", 86), ("pd", 46), ("cq", 35), ("qp", 19), ("mr", 40)];
const NESTED: u16 = 0x8000;

fn padded(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    padded([&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat())
}

pub fn string(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, format!("{text}\0").as_bytes())
}

pub fn message(kind: u16, body: &[u8]) -> Vec<u8> {
    let length = 16 + body.len() as u32;
    padded([&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 10], body].concat())
}

/// Adds padding and unknown attributes, such as a later kernel might send.
pub fn unknown() -> impl Strategy<Value = Vec<u8>> {
    let one = (prop_oneof![Just(0), 200..300_u16], vec(any::<u8>(), 0..7));
    vec(one.prop_map(|(kind, value)| attribute(kind, &value)), 0..3).prop_map(|all| all.concat())
}

prop_compose! {
    fn device()(
        name in "[a-z0-9_]{1,12}",
        index: u32,
        in_use in btree_map("[a-z_]{2,5}", any::<u64>(), 0..7),
        flag in select(&[0, NESTED][..]),
        unknown in unknown(),
    ) -> (Vec<u8>, (String, Summary)) {
        let in_use: Counts = in_use;
        let entries = in_use.iter().flat_map(|(kind, count)| {
            let fields = [string(17, kind), unknown.clone(), attribute(18, &count.to_ne_bytes())];
            attribute(16 | flag, &fields.concat())
        });
        let table = attribute(15 | flag, &Vec::from_iter(entries));
        let body = [attribute(1, &index.to_ne_bytes()), string(2, &name), unknown, table].concat();
        (body, (name, Summary { index, in_use }))
    }
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn summaries_are_read_back(devices in vec(device(), 0..4)) {
        let (bodies, written): (Vec<_>, Vec<_>) = devices.into_iter().unzip();
        let datagram = Vec::from_iter(bodies.iter().flat_map(|body| message(5129, body)));
        prop_assert_eq!(Vec::from_iter(messages(&datagram).filter_map(|(_, body)| summary(body))), written);
    }

    #[test]
    fn a_datagram_cut_short_gives_its_whole_messages(
        written in vec((any::<u16>(), vec(any::<u8>(), 0..9)), 1..5),
        cut: Index,
    ) {
        let (mut datagram, mut ends) = (Vec::new(), Vec::new());
        for (kind, body) in &written {
            ends.push(datagram.len() + 16 + body.len());
            datagram.extend(message(*kind, body));
        }
        let cut = cut.index(datagram.len() + 1);
        let read = Vec::from_iter(messages(&datagram[..cut]).map(|(kind, body)| (kind, body.to_vec())));
        prop_assert_eq!(&read[..], &written[..ends.partition_point(|&end| end <= cut)]);
    }

    #[test]
    fn owners_are_read_from_their_own_table_without_the_kernels(
        (name, table) in select(TABLES),
        threads in vec(any::<Option<u32>>(), 0..20),
        unknown in unknown(),
    ) {
        let entries = threads.iter().flat_map(|thread| {
            let owner = thread.map_or(string(29, "ib_core"), |id| attribute(28, &id.to_ne_bytes()));
            attribute(table + 1, &[unknown.clone(), owner].concat())
        });
        let body = [string(2, "mlx5_0"), attribute(table, &Vec::from_iter(entries))].concat();
        for kind in CHEAP_KINDS.into_iter().chain(COSTLY_KINDS) {
            let expected = threads.iter().flatten().copied().filter(|_| kind.name == name);
            prop_assert_eq!(Vec::from_iter(owners(&body, kind)), Vec::from_iter(expected));
        }
    }

    #[test]
    fn a_wrong_byte_adds_no_counts((mut body, (_, written)) in device(), at: Index, byte: u8) {
        *at.get_mut(&mut body) = byte;
        prop_assert!(summary(&body).is_none_or(|(_, read)| read.in_use.len() <= written.in_use.len()));
    }
}
