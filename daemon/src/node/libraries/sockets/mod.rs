//! The address on which NCCL or Gloo will listen for TCP connections from the job's other ranks.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use itertools::Itertools;
use rdma_health_probes::ifaddrs::Address;
use rdma_health_probes::library_conf::Quirk;

use super::{Conf, place, text};

pub const IFNAME: &str = "NCCL_SOCKET_IFNAME";
pub const FAMILY: &str = "NCCL_SOCKET_FAMILY";
pub const COMM_ID: &str = "NCCL_COMM_ID";
pub const GLOO_IFNAME: &str = "GLOO_SOCKET_IFNAME";
/// NCCL reads at most this many names of a list (MAX_IFS).
pub const MAX_NAMES: usize = 16;

/// Since 2.28, NCCL passes over interfaces without a carrier, and takes libvirt's bridges last.
/// Since 2.30, it drops the carriage return at the end of a line of its files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    Older,
    Newer,
}

/// The host in `NCCL_COMM_ID`, where NCCL's rank 0 listens.
#[derive(Clone, Debug, PartialEq)]
pub enum Root {
    /// An address, and the interface that is named after its `%`.
    Address(IpAddr, Option<String>),
    Name(String),
    Malformed,
}

impl Root {
    /// As in ncclSocketGetAddrFromString in src/misc/socket.cc.
    pub fn parse(value: &str) -> Self {
        if let Some(rest) = value.strip_prefix('[') {
            let Some((host, _)) = rest.split_once(']') else { return Self::Malformed };
            let (ip, scope) = host.split_once('%').map_or((host, None), |it| (it.0, Some(it.1)));
            let address = |ip: Ipv6Addr| Self::Address(ip.into(), scope.map(Into::into));
            return ip.parse().map_or(Self::Malformed, address);
        }
        match names(value).next().filter(|_| value.len() > 1) {
            Some(host) => {
                host.parse().map_or_else(|_| Self::Name(host.into()), |ip| Self::Address(ip, None))
            }
            None => Self::Malformed,
        }
    }

    /// The first address whose subnet holds the root, as in ncclFindInterfaceMatchSubnet. NCCL's
    /// bootstrap listens there, whatever the other settings say.
    pub fn neighbour<'a>(&self, addresses: &'a [Address]) -> Option<&'a Address> {
        let Self::Address(root, scope) = self else { return None };
        addresses.iter().find(|it| {
            IpNet::new(it.ip, it.prefix_length).is_ok_and(|subnet| subnet.contains(root))
                && (it.scope_id != 0).then_some(&it.interface) == scope.as_ref()
        })
    }
}

/// The values that decide which address NCCL takes.
#[derive(Clone, Debug)]
pub struct NcclSockets {
    pub ifname: Option<String>,
    pub family: Option<String>,
    pub root: Option<Root>,
    pub release: Release,
}

impl NcclSockets {
    /// `root` is that of `NCCL_COMM_ID`, with its name resolved.
    pub fn new(conf: Conf, root: Option<Root>, release: Release) -> Self {
        let value = |name| {
            let line = conf.get(name)?;
            let keeps_end = release == Release::Older && line.quirk == Some(Quirk::CarriageReturn);
            Some(line.value.clone() + if keeps_end { "\r" } else { "" })
        };
        Self { ifname: value(IFNAME), family: value(FAMILY), root, release }
    }

    /// As in ncclFindInterfaces in src/misc/socket.cc.
    pub fn choose<'a>(&self, addresses: &'a [Address]) -> Option<&'a Address> {
        let first = |list: &str| self.first_in(list, addresses);
        if let Some(list) = self.ifname.as_deref().filter(|it| is_obeyed(it)) {
            return first(list);
        }
        // NCCL tries these lists in turn.
        let lists = match self.release {
            Release::Older => "^docker,lo docker lo",
            Release::Newer => "^docker,lo,virbr docker lo virbr",
        };
        let by_root = || self.root.as_ref()?.neighbour(addresses);
        first("ib").or_else(by_root).or_else(|| lists.split(' ').find_map(first))
    }

    /// As in ncclOsFindInterfaces in src/os/linux.cc. The order of the host's addresses decides,
    /// and the order of the list does not.
    fn first_in<'a>(&self, list: &str, addresses: &'a [Address]) -> Option<&'a Address> {
        let is_listed = filter(list);
        addresses.iter().find(|it| {
            let has_family = match self.family.as_deref() {
                Some("AF_INET") => it.ip.is_ipv4(),
                Some("AF_INET6") => it.ip.is_ipv6(),
                _ => true,
            };
            is_listed(&it.interface)
                && has_family
                && it.ip != Ipv6Addr::LOCALHOST
                && (it.is_running || self.release == Release::Older)
        })
    }
}

/// NCCL ignores a list of interfaces that has only one character.
pub const fn is_obeyed(list: &str) -> bool {
    list.len() > 1
}

/// Tells whether NCCL's list of interfaces takes one by its name.
pub fn filter(list: &str) -> impl Fn(&String) -> bool {
    let excluded = list.strip_prefix('^');
    let list = excluded.unwrap_or(list);
    let exact = list.strip_prefix('=');
    let listed = names(exact.unwrap_or(list)).take(MAX_NAMES).collect_vec();
    move |interface| {
        let matches = |name: &&str| match exact {
            Some(_) => interface == name,
            None => interface.starts_with(name),
        };
        (listed.is_empty() || listed.iter().any(matches)) != excluded.is_some()
    }
}

/// The names in a list of `name[:port]`, as parseStringList in src/misc/utils.cc reads it.
fn names(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').filter_map(|entry| entry.split(':').next()).filter(|name| !name.is_empty())
}

/// Says which of these settings are set, to what and where. `None` if none is.
pub fn describe(conf: Conf, names: &[&str]) -> Option<String> {
    let mut lines = names.iter().filter_map(|name| conf.get(name)).peekable();
    lines.peek()?;
    Some(lines.map(|line| format!("{} in {}", text(line), place(line))).join(" and "))
}

/// The interfaces in `GLOO_SOCKET_IFNAME`. PyTorch gives Gloo a device on each, and ignores a value
/// of one character.
pub fn gloo_interfaces(value: &str) -> impl Iterator<Item = &str> {
    value.split(',').filter(move |name| value.len() > 1 && !name.is_empty())
}

/// As in lookupAddrForIface in gloo/transport/tcp/device.cc, which knows no prefixes.
pub fn gloo_choice<'a>(interface: &str, addresses: &'a [Address]) -> Option<&'a Address> {
    addresses.iter().find(|it| it.interface == interface)
}

#[cfg(test)]
pub mod tests;
