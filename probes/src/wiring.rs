//! A device's kind of function, and its ports' interfaces and GID and P_Key tables. The files are
//! those of Linux's drivers/infiniband/core/sysfs.c.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv6Addr;
use std::path::Path;

use rustix::io::Errno;

use crate::devices::{self, Device, Port};
use crate::netdev::{self, Netdev};
use crate::root::read_text;
use crate::{Fault, Optional, Reading, access, attribute};

/// A RoCE GID scan stops after this many empty entries in a row, as Linux fills low ones first.
const ROCE_GID_GAP: u32 = 16;
/// An InfiniBand GID or P_Key scan stops after this many empty entries, as P_Key reads are slow.
const INFINIBAND_GAP: u32 = 4;
const MAX_ENTRIES: u32 = 2048;
const GID_CHARACTERS: usize = 39;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wiring {
    /// `enum rdma_node_type`: 4 is iWARP, 5 and 6 are usNIC, and 7 is EFA's.
    pub node_type: Option<u32>,
    pub subfunction: bool,
    /// Whether this device has no uverbs node while another device of its PCI function has one.
    pub sub_device: bool,
    /// The total number of user contexts, which only hfi1 and qib report.
    pub user_contexts: Option<u64>,
    /// The wiring of each port, by the port's number.
    pub ports: BTreeMap<u32, PortWiring>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortWiring {
    pub netdev: Option<Netdev>,
    /// Whether the port is not active because its interface is not up.
    pub is_set_down: bool,
    /// The GID table's entries that are set, or `None` if sysfs shows no table.
    pub gids: Option<Vec<Gid>>,
    /// Whether this is an Ethernet port without a GID table, which offers only raw packet queues.
    pub raw_only: bool,
    /// Index and key of the entries that are set, on an active InfiniBand port.
    pub pkeys: Option<Vec<(u32, u16)>>,
    pub lid: Option<u32>,
    /// The traffic class that NVIDIA's out-of-tree driver forces on the port's RoCE traffic.
    pub traffic_class: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Gid {
    pub index: u32,
    pub address: Ipv6Addr,
    pub roce_version: Option<u8>,
    pub netdev: Option<String>,
}

/// The GID and P_Key entries that NCCL or UCX settings name, which are read even past empty ones.
#[derive(Clone, Debug, Default)]
pub struct Wanted {
    pub gid_indexes: Vec<u32>,
    pub pkey_index: Option<u32>,
    /// The low 15 bits of the P_Key that UCX is told to use.
    pub partition: Option<u16>,
    /// The same for NCCL.
    pub nccl_partition: Option<u16>,
}

/// Must not be called for a card that manages an NVLink switch, as its firmware rejects the reads.
pub fn read(sysfs: &Path, device: &Device, wanted: &Wanted) -> Reading<Wiring> {
    let directory = devices::directory(sysfs, &device.name);
    let port = |port: &Port| Ok((port.number, read_port(sysfs, device, port, wanted)?));
    Ok(Wiring {
        node_type: attribute::value(&directory.join("node_type"))
            .optional()?
            .and_then(|text| text.split(':').next()?.parse().ok()),
        subfunction: attribute::exists(&directory.join("device/sfnum"))?,
        sub_device: is_sub_device(&directory, &device.name)?,
        user_contexts: attribute::number(&directory.join("nctxts")).optional()?,
        ports: device.ports.iter().map(port).collect::<Reading<_>>()?,
    })
}

/// Detects a subnet-management sub-device, which ib_uverbs_add_one (uverbs_main.c) gives no node.
fn is_sub_device(directory: &Path, name: &str) -> Reading<bool> {
    let offered = access::uverbs_entries(&directory.join("device/infiniband_verbs"))?;
    Ok(!offered.is_empty() && offered.iter().all(|(_, device)| device != name))
}

fn read_port(sysfs: &Path, device: &Device, port: &Port, wanted: &Wanted) -> Reading<PortWiring> {
    let device_directory = devices::directory(sysfs, &device.name);
    let directory = device_directory.join(format!("ports/{}", port.number));
    let mut wiring = PortWiring::default();
    if !port.is_ethernet() {
        wiring.gids = gids(&directory, port, INFINIBAND_GAP, &wanted.gid_indexes)?;
        if port.is_infiniband() && port.is_active() {
            wiring.pkeys = pkeys(&directory.join("pkeys"), wanted)?;
            wiring.lid = hexadecimal(&directory.join("lid")).optional()?;
        }
        return Ok(wiring);
    }
    wiring.gids = gids(&directory, port, ROCE_GID_GAP, &wanted.gid_indexes)?;
    // Read the whole table before concluding that an active port has no address.
    let has_address = |all: &Vec<Gid>| all.iter().any(|it| !it.address.is_unicast_link_local());
    if port.is_active() && wiring.gids.as_ref().is_some_and(|all| !has_address(all)) {
        wiring.gids = gids(&directory, port, MAX_ENTRIES, &[])?;
    }
    if let Some(gids) = &mut wiring.gids {
        for gid in std::mem::take(gids) {
            gids.extend(is_in_this_namespace(sysfs, &gid)?.then_some(gid));
        }
    }
    // If both tables are missing, this is a saved tree that omits them, not a raw-only port.
    wiring.raw_only = wiring.gids.is_none()
        && (attribute::exists(&directory.join("gids"))?
            || attribute::exists(&directory.join("pkeys"))?);
    let of_first_gid = wiring.gids.iter().flatten().find_map(|gid| gid.netdev.clone());
    let name = match of_first_gid.filter(|_| wiring.gids.iter().flatten().any(|it| it.index == 0)) {
        Some(name) => Some(name),
        None => netdev::of_port(&device_directory, device.ports.len(), port.number)?,
    };
    wiring.is_set_down =
        !port.is_active() && name.as_ref().is_some_and(|it| netdev::is_set_down(sysfs, it));
    wiring.netdev = name.map(|name| netdev::read(sysfs, name)).transpose()?;
    let forced =
        attribute::text(&device_directory.join(format!("tc/{}/traffic_class", port.number)));
    wiring.traffic_class = forced.ok().and_then(|text| {
        text.strip_prefix("Global tclass=")?.split_whitespace().next()?.parse().ok()
    });
    Ok(wiring)
}

/// Containers' interfaces on a port add entries to its GID table, which host jobs cannot use.
fn is_in_this_namespace(sysfs: &Path, gid: &Gid) -> Reading<bool> {
    let Some(name) = &gid.netdev else { return Ok(true) };
    let interfaces = sysfs.join("class/net");
    Ok(attribute::exists(&interfaces.join(name))? || !attribute::exists(&interfaces)?)
}

enum Entry<T> {
    Set(T),
    Empty,
    PastTheEnd,
}

/// Reads an entry of a table. The attributes of an unset GID cannot be read, and on older kernels
/// neither can the GID itself, so those errors mean that the entry is empty.
fn entry(path: &Path) -> Reading<Entry<String>> {
    match read_text(path) {
        Ok(text) if text.trim().is_empty() => Err(attribute::cut_short(path)),
        Ok(text) => Ok(Entry::Set(text.trim().into())),
        Err(error) => match Errno::from_io_error(&error) {
            Some(Errno::INVAL | Errno::AGAIN | Errno::NODATA | Errno::NODEV) => Ok(Entry::Empty),
            Some(Errno::NOENT) => Ok(Entry::PastTheEnd),
            _ => Err(Fault::io(path.display(), &error)),
        },
    }
}

/// Reads until `gap` entries in a row are empty, and then the indexes in `also`. Returns `None` if
/// there is no table.
fn table<T>(
    gap: u32,
    also: &[u32],
    read: impl Fn(u32) -> Reading<Entry<T>>,
) -> Reading<Option<Vec<T>>> {
    let (mut set, mut next, mut end) = (Vec::new(), 0, gap);
    while next < end.min(MAX_ENTRIES) {
        match read(next)? {
            Entry::Set(value) => {
                set.push(value);
                end = next + 1 + gap;
            }
            Entry::Empty => {}
            Entry::PastTheEnd => return Ok((next > 0).then_some(set)),
        }
        next += 1;
    }
    let further = BTreeSet::from_iter(also.iter().filter(|&&it| it >= next));
    for &index in further {
        if let Entry::Set(value) = read(index)? {
            set.push(value);
        }
    }
    Ok(Some(set))
}

fn gids(directory: &Path, port: &Port, gap: u32, also: &[u32]) -> Reading<Option<Vec<Gid>>> {
    table(gap, also, |index| {
        let file = directory.join(format!("gids/{index}"));
        let text = match entry(&file)? {
            Entry::Set(text) => text,
            Entry::Empty => return Ok(Entry::Empty),
            Entry::PastTheEnd => return Ok(Entry::PastTheEnd),
        };
        if text.len() < GID_CHARACTERS {
            return Err(attribute::cut_short(&file));
        }
        let address: Ipv6Addr = text.parse().map_err(|it| Fault::malformed(file.display(), it))?;
        // On InfiniBand an unset entry still has the subnet prefix, but its GUID half is zero.
        let [high, low] = [address.to_bits() >> 64, address.to_bits() & u128::from(u64::MAX)];
        if low == 0 && (port.is_infiniband() || high == 0 || high >> 54 == 0xfe80 >> 6) {
            return Ok(Entry::Empty);
        }
        let attribute = |name: &str| -> Reading<Option<String>> {
            let text = entry(&directory.join(format!("gid_attrs/{name}/{index}")))?;
            Ok(if let Entry::Set(text) = text { Some(text) } else { None })
        };
        let netdev = attribute("ndevs")?;
        // An InfiniBand GID has the same type text as RoCE v1, and differs by having no interface.
        let kind = if netdev.is_some() { attribute("types")? } else { None };
        let roce_version = kind.and_then(|kind| kind.rsplit_once(" v")?.1.parse().ok());
        Ok(Entry::Set(Gid { index, address, roce_version, netdev }))
    })
}

fn pkeys(directory: &Path, wanted: &Wanted) -> Reading<Option<Vec<(u32, u16)>>> {
    let read = |index| {
        Ok(match hexadecimal(&directory.join(format!("{index}"))).optional()? {
            // The top bit only marks full membership, so the entry is empty if the rest is zero.
            Some(key) if key & 0x7fff != 0 => Entry::Set((index, key as u16)),
            Some(_) => Entry::Empty,
            None => Entry::PastTheEnd,
        })
    };
    let first = table(INFINIBAND_GAP, wanted.pkey_index.as_slice(), read)?;
    let suffices = |&(_, key): &(u32, u16)| {
        wanted.partition.map_or(key & 0x8000 != 0, |partition| key & 0x7fff == partition)
    };
    let suffices_for_nccl =
        |&(_, key): &(u32, u16)| wanted.nccl_partition.is_none_or(|it| key & 0x7fff == it);
    let lacks_any =
        |keys: &[(u32, u16)]| !keys.iter().any(suffices) || !keys.iter().any(suffices_for_nccl);
    match &first {
        Some(keys) if lacks_any(keys) => table(MAX_ENTRIES, &[], read),
        _ => Ok(first),
    }
}

fn hexadecimal(path: &Path) -> Reading<u32> {
    let text = attribute::lines(path)?;
    u32::from_str_radix(text.trim().trim_start_matches("0x"), 16)
        .map_err(|why| Fault::malformed(path.display(), why))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tree;

    const ZERO: &str = "0000:0000:0000:0000:0000:0000:0000:0000\n";
    const LINK_LOCAL: &str = "fe80:0000:0000:0000:0000:0000:0000:0001\n";
    const ADDRESS: &str = "0000:0000:0000:0000:0000:ffff:0a00:0001\n";

    /// Reads a mock port whose `table` has 100 entries: those in `set`, and `empty` for the rest.
    fn port(
        layer: &str,
        table: &str,
        empty: &str,
        set: &[(u32, &str)],
        wanted: &Wanted,
    ) -> PortWiring {
        let names: Vec<_> =
            (0..100).map(|index| format!("class/infiniband/d/ports/1/{table}/{index}")).collect();
        let text = |index| set.iter().find(|it| it.0 == index).map_or(empty, |it| it.1);
        let files: Vec<_> = (0..).zip(&names).map(|(at, name)| (name.as_str(), text(at))).collect();
        let (directory, _) = tree(&files);
        let (state, link_layer) = (Some("active".into()), Some(layer.into()));
        let ports = vec![Port { number: 1, state, link_layer, ..Port::default() }];
        let device = Device { name: "d".into(), ports, ..Device::default() };
        read(directory.path(), &device, wanted).unwrap().ports.remove(&1).unwrap()
    }

    #[test]
    fn a_gid_past_a_long_gap_is_found_if_it_is_asked_for_or_is_the_only_address() {
        let indexes = |set: &[(u32, &str)], gid_indexes: &[u32]| {
            let wanted = Wanted { gid_indexes: gid_indexes.into(), ..Wanted::default() };
            let gids = port("ethernet", "gids", ZERO, set, &wanted).gids.unwrap();
            Vec::from_iter(gids.iter().map(|gid| gid.index))
        };
        let crowded = [(0, LINK_LOCAL), (10, ADDRESS), (90, ADDRESS)];
        assert_eq!(indexes(&crowded, &[]), [0, 10]);
        assert_eq!(indexes(&crowded, &[90, 90, 500]), [0, 10, 90]);
        assert_eq!(indexes(&[(0, LINK_LOCAL), (90, ADDRESS)], &[]), [0, 90]);
    }

    #[test]
    fn a_gid_without_a_lower_half_is_empty_on_infiniband_alone() {
        const PREFIX: &str = "2001:0db8:0000:0001:0000:0000:0000:0000\n";
        for (layer, expected) in [("infiniband", 1), ("ethernet", 2)] {
            let set = [(0, LINK_LOCAL), (1, PREFIX)];
            let gids = port(layer, "gids", ZERO, &set, &Wanted::default()).gids.unwrap();
            assert_eq!(gids.len(), expected, "{layer}");
        }
    }

    #[test]
    fn a_pkey_past_a_gap_is_found_if_those_before_it_would_not_do() {
        let keys = |first: &str, partition| {
            let set = [(0, first), (1, "0x8000\n"), (50, "0x8123\n")];
            let wanted = Wanted { partition, ..Wanted::default() };
            port("infiniband", "pkeys", "0x0000\n", &set, &wanted).pkeys.unwrap()
        };
        assert_eq!(keys("0xffff\n", None), [(0, 0xffff)]);
        assert_eq!(keys("0xffff\n", Some(0x123)), [(0, 0xffff), (50, 0x8123)]);
        assert_eq!(keys("0x7fff\n", None), [(0, 0x7fff), (50, 0x8123)]);
    }
}
