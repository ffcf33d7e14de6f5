//! Reads from a message what it says about the two endpoints of a connection.

use std::net::{IpAddr, Ipv6Addr};

use super::origin::is_host_name;
use super::recognise::number_after;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LoggedEndpoint {
    pub host: Option<String>,
    pub device: Option<String>,
    /// The GID of its rail. An IPv4-mapped GID is stored as the IPv4 address.
    pub gid: Option<IpAddr>,
    pub lid: Option<u32>,
    /// The address of its TCP socket, which need not be on the rail that failed, or on any.
    pub socket: Option<IpAddr>,
}

impl LoggedEndpoint {
    pub fn local(host: Option<String>, device: Option<String>, text: &str) -> Self {
        let gid = local_gid(text).filter(|gid| !gid.is_unspecified());
        Self { host, device, gid, ..Self::default() }
    }

    pub fn peer(text: &str) -> Self {
        // NCCL writes `192.0.2.2<38560>`, and Mooncake writes `192.0.2.2:15729@mlx5_3`.
        let labels = ["from peer ", "peer_nic: ", ", peer=", "for endpoint: "];
        let word = labels.iter().find_map(|label| word_after(text, label)).unwrap_or_default();
        let (place, device) = word.split_once('@').map_or((word, None), |(a, b)| (a, Some(b)));
        let (name, _) = place.split_once('<').or(place.rsplit_once(':')).unwrap_or((place, ""));
        let gid = peer_gid(text).filter(|gid| !gid.is_unspecified());
        // RoCE has no LIDs, and UCX prints a UDP port in their place.
        let lid = ["dlid=", "peer_lid="].iter().find_map(|key| number_after(text, key));
        Self {
            host: is_host_name(name).then(|| name.into()),
            device: device.filter(|name| !name.is_empty()).map(String::from),
            gid,
            lid: lid.filter(|lid| gid.is_none() && (1..0xc000).contains(lid)).map(|it| it as u32),
            socket: address(name),
        }
    }

    /// Whether anything is known by which the host could be found.
    pub const fn is_named(&self) -> bool {
        self.host.is_some() || self.gid.is_some() || self.lid.is_some() || self.socket.is_some()
    }
}

pub fn local_gid(text: &str) -> Option<IpAddr> {
    // The last match is taken, because NCCL prints `local GID index 3` before `local GID ::`.
    let labels = [", local GID ", "localGid ", "local_gid="];
    labels.iter().find_map(|label| address(first_word(text.rsplit_once(label)?.1)))
}

pub fn peer_gid(text: &str) -> Option<IpAddr> {
    let labels = ["remote GID ", "remoteGids", "remoteGid ", "peer_gid=", "dgid="];
    labels.iter().find_map(|label| address(word_after(text, label)?))
}

/// The interface and address in NCCL's `Bootstrap : Using eth0:192.0.2.1<0>`, or after its `OOB`.
pub fn own_socket(text: &str) -> Option<(&str, IpAddr)> {
    let word = text.split_once('<')?.0.rsplit([' ', ']']).next()?;
    // The interface may have a colon of its own, as in `eth0:1`.
    word.match_indices(':').find_map(|(at, _)| Some((&word[..at], address(&word[at + 1..])?)))
}

fn word_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    Some(first_word(text.split_once(label)?.1))
}

fn first_word(text: &str) -> &str {
    text.trim_start().split([' ', ',', ')']).next().unwrap_or_default()
}

/// Parses an address as inet_ntop writes it, with any scope or brackets, or as 16 bytes in hex.
fn address(word: &str) -> Option<IpAddr> {
    let word = word.trim_matches(['[', ']']).split('%').next()?;
    let in_bytes = || {
        let bytes = word.split(':').map(|byte| u8::from_str_radix(byte, 16).ok());
        let bytes: [u8; 16] = bytes.collect::<Option<Vec<_>>>()?.try_into().ok()?;
        Some(IpAddr::V6(Ipv6Addr::from(bytes)))
    };
    word.parse().ok().or_else(in_bytes).map(|address| address.to_canonical())
}
