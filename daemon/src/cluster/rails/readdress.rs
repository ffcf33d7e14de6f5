//! The commands that move an address to a lower GID index.
//!
//! The kernel gives a new address the first free entries, one for each RoCE version: see find_gid
//! in Linux's drivers/infiniband/core/cache.c.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use crate::report::rail::{Gid, Rail};
use crate::text::shell_word;

/// A rail's GID table, cut off after the entry that jobs should use.
pub struct GidTable(Box<[Entry]>);

struct Entry {
    index: u32,
    address: IpAddr,
    /// `None` if the address cannot be moved: it is on another interface, or its prefix is unknown.
    prefix_length: Option<u8>,
}

impl GidTable {
    /// Returns `None` if the address already has the lowest possible index, or if removing it would
    /// also remove what the commands do not restore: gateway routes or secondary addresses.
    pub fn of(rail: &Rail, wanted: &Gid) -> Option<Self> {
        let all = rail.gids.as_ref()?;
        let before = || all.iter().filter(|gid| gid.index <= wanted.index);
        let fixed = before().filter(|gid| gid.is_link_local() || gid.address == wanted.address);
        if fixed.count() > wanted.index as usize {
            return None;
        }
        let on_netdev = all.iter().filter(|gid| gid.netdev == wanted.netdev);
        if on_netdev.clone().any(|gid| gid.is_ipv4() && gid.address != wanted.address) {
            return None;
        }
        let subnets: Vec<_> = on_netdev.filter_map(Gid::subnet).collect();
        let comes_back = |route: &String| {
            route.parse::<IpNet>().is_ok_and(|net| {
                let is_on_link = matches!(net.addr(), IpAddr::V6(it) if it.is_unicast_link_local());
                is_on_link || net.addr().is_multicast() || subnets.contains(&net.trunc())
            })
        };
        if !rail.routes.as_ref()?.iter().all(comes_back) {
            return None;
        }
        let entry = |gid: &Gid| Entry {
            index: gid.index,
            address: gid.ip(),
            prefix_length: gid.prefix_length.filter(|_| gid.netdev == wanted.netdev),
        };
        let mut entries: Box<[Entry]> = before().map(entry).collect();
        entries.sort_by_key(|entry| entry.index);
        Some(Self(entries))
    }

    /// Returns the commands that put the address at the index `target`, if any can.
    pub fn commands(&self, netdev: &str, target: u32) -> Option<Vec<String>> {
        let own = self.0.last().filter(|own| own.index > target)?;
        let versions = self.0.iter().filter(|it| it.address == own.address).count() as u32;
        let first = (target + 1).checked_sub(versions)?;
        let in_the_way = self.0.iter().filter(|it| (first..=target).contains(&it.index));
        let moved: Vec<_> =
            itertools::chain([own], in_the_way).unique_by(|it| it.address).collect();
        let stays = |entry: &&Entry| moved.iter().all(|it| it.address != entry.address);
        if self.0.iter().filter(stays).filter(|it| it.index < first).count() != first as usize {
            return None;
        }
        let command = |verb: &str, entry: &Entry| {
            let (address, length) = (entry.address, entry.prefix_length?);
            Some(format!("ip address {verb} {address}/{length} dev {}", shell_word(netdev)))
        };
        let each = |verb| moved.iter().map(move |entry| command(verb, entry));
        each("del").chain(each("add")).collect()
    }
}
