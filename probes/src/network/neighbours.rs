//! Which MAC address the kernel has learnt for a peer on an interface. It needs no privilege.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use rustix::net::{self, SendFlags};
use serde::{Deserialize, Serialize};

use super::{arp, dump, message};

/// A little longer than the second for which a QP waits for its neighbour.
const RESOLVE_TIMEOUT: Duration = Duration::from_millis(1200);
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const DISCARD_PORT: u16 = 9;
/// The interfaces of containers come last, and a host may have hundreds.
const MAX_INTERFACES: usize = 128;

pub type Mac = [u8; 6];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Query {
    pub netdev: String,
    pub peer: IpAddr,
    /// If set, the kernel is made to resolve `peer`, by an empty datagram from this address of the
    /// host. Otherwise the table is only read. An IPv4 peer is not resolved on an interface on
    /// which an earlier query has sent by IPv6.
    pub resolve_from: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    /// The MAC address of the query's interface.
    pub own: Option<Mac>,
    pub peer: Option<Mac>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// One for each query. It is `None` if the interface is missing or the datagram was refused.
    pub answers: Vec<Option<Answer>>,
    /// The host's interfaces that answer ARP.
    pub interfaces: Vec<(String, Mac)>,
}

pub fn look_up(queries: &[Query]) -> io::Result<Table> {
    let mut links = BTreeMap::new();
    dump(message::GET_LINK, message::LINK_HEADER_BYTES, |body| {
        links.extend(message::link(body).map(|it| it.index).zip(message::arp_interface(body)));
    })?;
    let answers = answers(queries, &links)?;
    let interfaces = links.into_values().filter(|it| it.does_arp);
    let interfaces = interfaces.filter_map(|it| Some((it.name, it.mac?))).take(MAX_INTERFACES);
    Ok(Table { answers, interfaces: interfaces.collect() })
}

fn answers(
    queries: &[Query],
    links: &BTreeMap<u32, arp::Interface>,
) -> io::Result<Vec<Option<Answer>>> {
    let interface = |query: &Query| {
        links.iter().find(|(_, it)| it.name == query.netdev).map(|(&index, it)| (index, it.mac))
    };
    let mut interfaces: Vec<_> = queries.iter().map(interface).collect();
    let deadline = Instant::now() + RESOLVE_TIMEOUT;
    let mut with_ipv6 = HashSet::new();
    loop {
        let mut table = HashMap::new();
        dump(message::GET_NEIGHBOURS, message::NEIGHBOUR_HEADER_BYTES, |body| {
            table.extend(message::neighbour(body));
        })?;
        let (is_late, mut is_waiting) = (Instant::now() >= deadline, false);
        for (query, interface) in queries.iter().zip(&mut interfaces).filter(|_| !is_late) {
            let Some(((index, _), from)) = interface.zip(query.resolve_from) else { continue };
            // An ARP request changes the peer's entry for `from`, so IPv6 is used where it works.
            if query.peer.is_ipv4() && with_ipv6.contains(&index) {
                continue;
            }
            if !table.contains_key(&(index, query.peer)) {
                is_waiting = true;
                interface.take_if(|_| send_empty_datagram(index, from, query.peer).is_err());
            }
            with_ipv6.extend((query.peer.is_ipv6() && interface.is_some()).then_some(index));
        }
        if !is_waiting {
            let answer = |(query, interface): (&Query, Option<_>)| {
                let (index, own) = interface?;
                Some(Answer { own, peer: table.get(&(index, query.peer)).copied() })
            };
            return Ok(queries.iter().zip(interfaces).map(answer).collect());
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Sends on the link of one interface, whatever the routes say, and never through a router.
fn send_empty_datagram(interface: u32, from: IpAddr, to: IpAddr) -> io::Result<()> {
    let (socket, to) = match to {
        IpAddr::V6(to) if to.is_unicast_link_local() => (
            UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?,
            SocketAddrV6::new(to, DISCARD_PORT, 0, interface).into(),
        ),
        IpAddr::V4(to) if !(to.is_multicast() || to.is_broadcast() || to.is_unspecified()) => {
            let socket = UdpSocket::bind((from, 0))?;
            set_outgoing_interface(&socket, interface)?;
            (socket, SocketAddr::from((to, DISCARD_PORT)))
        }
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    };
    net::sendto(&socket, &[], SendFlags::DONTROUTE | SendFlags::DONTWAIT, &to)?;
    Ok(())
}

/// Sets IP_UNICAST_IF, because SO_BINDTODEVICE needs CAP_NET_RAW before Linux 5.7.
fn set_outgoing_interface(socket: &UdpSocket, interface: u32) -> io::Result<()> {
    let index = interface.to_be();
    let (value, size) = ((&raw const index).cast(), size_of_val(&index) as libc::socklen_t);
    // SAFETY: `value` points to `size` bytes that outlive the call, and the kernel only reads them.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_IP, libc::IP_UNICAST_IF, value, size)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[test]
fn a_query_that_cannot_be_asked_has_no_answer() {
    let query = |netdev: &str, peer: &str, resolves: bool| Query {
        netdev: netdev.into(),
        peer: peer.parse().unwrap(),
        resolve_from: resolves.then_some(std::net::Ipv4Addr::LOCALHOST.into()),
    };
    let answers = look_up(&[
        query("lo", "127.0.0.2", false),
        query("no such", "127.0.0.2", true),
        query("lo", "::ffff:127.0.0.2", true),
    ]);
    let answers = answers.unwrap().answers;
    assert_eq!(answers[0].map(|it| it.own), Some(Some([0; 6])));
    assert_eq!(answers[1..], [None; 2]);
}
