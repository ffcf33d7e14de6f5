//! The commands that move an address to a lower GID index.
//!
//! The kernel gives a new address the first free entries, one for each RoCE version: Linux's
//! drivers/infiniband/core/cache.c, find_gid.

use std::net::IpAddr;

use super::end::{network, span};
use crate::report::rail::{Gid, Rail};
use crate::text::shell_word;

/// The GID table up to the entry that jobs should use, which is the last.
pub struct Table(Box<[Entry]>);

struct Entry {
    index: u32,
    address: IpAddr,
    /// `None` for an address that cannot be put back as it was.
    prefix_length: Option<u8>,
}

impl Table {
    /// `None` where the address is as low as it can be, or where removing it would take away more
    /// than the commands put back: routes through a gateway, or secondary addresses.
    pub fn of(rail: &Rail, wanted: &Gid) -> Option<Self> {
        let all = rail.gids.as_ref()?;
        let before = || all.iter().filter(|gid| gid.index <= wanted.index);
        let fixed = before().filter(|gid| gid.is_link_local() || gid.address == wanted.address);
        if fixed.count() > wanted.index as usize {
            return None;
        }
        let beside = all.iter().filter(|gid| gid.netdev == wanted.netdev);
        if beside.clone().any(|gid| gid.is_ipv4() && gid.address != wanted.address) {
            return None;
        }
        let subnets: Vec<_> = beside.filter_map(|gid| span(gid.ip(), gid.prefix_length?)).collect();
        let comes_back = |route: &String| {
            network(route).is_some_and(|(address, length)| {
                let is_on_link = matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
                is_on_link
                    || address.is_multicast()
                    || span(address, length).is_some_and(|it| subnets.contains(&it))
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

    /// `None` unless they would put the address at `target`.
    pub fn commands(&self, netdev: &str, target: u32) -> Option<Vec<String>> {
        let own = self.0.last().filter(|own| own.index > target)?;
        let versions = self.0.iter().filter(|it| it.address == own.address).count() as u32;
        let first = (target + 1).checked_sub(versions)?;
        let mut moved = vec![own];
        for entry in self.0.iter().filter(|it| (first..=target).contains(&it.index)) {
            if moved.iter().all(|it| it.address != entry.address) {
                moved.push(entry);
            }
        }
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
